"""Options that several commands share, and how flags override the config."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import click
import msgspec
from click.core import ParameterSource
from msgspec.structs import replace

from ci_toolkit.commands.output import warn
from ci_toolkit.model.config import Config
from ci_toolkit.model.errors import InputError
from ci_toolkit.registry.labels import PR_LABELS_VARIABLE, Labels
from ci_toolkit.repo.durations import read_durations

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T", bound=msgspec.Struct)

#: Flags that choose what one run does or where it goes, and that its rerun must not repeat.
_ONCE = (
    *("out", "dry_run", "slurm", "detach", "resume", "changed_since", "failed", "failed_from"),
    *("store", "shell", "repeat", "reuse", "reuse_audit", "max_fail"),
)


class WithAliases(click.Option):
    """Only its first spelling is shown by --help."""

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        record = super().get_help_record(ctx)
        return record and (record[0].replace(", ".join(self.opts), self.opts[0]), record[1])


class Alias(click.Option):
    """Left out of --help. Unlike a hidden option, it is still a flag of its invoke task."""

    def get_help_record(self, ctx: click.Context) -> None:
        return None


def setting(*names: str, help: str, **details: Any) -> Callable[[F], F]:
    """A flag that stands for the config key of its last name, as CI_TOOLKIT_<KEY> does too."""
    key = names[-1].partition("/")[0].lstrip("-").replace("-", "_")
    return click.option(
        *names, default=None, envvar=f"CI_TOOLKIT_{key.upper()}", help=help, **details
    )


def override(settings: T, flags: Mapping[str, Any]) -> T:
    """`settings` with each flag that was given in place of its key."""
    given = {key: value for key, value in flags.items() if value is not None and value != ()}
    try:
        return msgspec.convert(msgspec.structs.asdict(settings) | given, type(settings))
    except msgspec.ValidationError as error:
        problem, _, key = str(error).partition(" - at `$.")
        raise InputError(f"wrong value for {key.rstrip('`')}: {problem}. See --help.") from error


def typed_flags() -> dict[str, str]:
    """The flags on the command line, by the names of their parameters."""
    context = click.get_current_context()
    return {
        option.name: option.opts[0]
        for option in context.command.params
        if option.name and context.get_parameter_source(option.name) is ParameterSource.COMMANDLINE
    }


def rerun_flags(*left_out: str) -> list[str]:
    """This command's flags that a rerun needs, whether they were typed or came from variables."""
    context, words = click.get_current_context(), []
    for option in context.command.params:
        name, flag = option.name or "", min(option.opts, key=lambda opt: not opt.startswith("--"))
        given = context.get_parameter_source(name) not in (None, ParameterSource.DEFAULT)
        if not given or not isinstance(option, click.Option) or name in (*_ONCE, *left_out):
            continue
        value = context.params[name]
        if option.is_flag:
            words += [flag] if value else option.secondary_opts
        else:
            words += (
                w for one in (value if option.multiple else [value]) for w in (flag, str(one))
            )
    return words


def together(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def apply(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def opens_a_debugger(arguments: Iterable[str]) -> bool:
    return not {"--pdb", "--trace"}.isdisjoint(arguments)


def with_durations_file(config: Config, path: Path | None, suites: Iterable[str | None]) -> Config:
    """Applies --durations-file. The file is often downloaded, so a bad one is only a warning."""
    if not path:
        return config
    try:
        if not path.is_file():
            raise InputError(f"{path} is not a file.")
        for suite in suites:
            read_durations(path, suite)
    except InputError as error:
        warn(f"{error} The parts are made without it, and `merge` will tell if they disagree.")
        return config
    return replace(config, durations=path.absolute())


def labels_asked_for(typed: str | None, config: Config) -> Labels | None:
    """The labels from --labels, or else from the pull request that the workflow runs for."""
    prefix = config.settings.workflow.label_prefix
    if typed is not None:
        names = re.findall(r"[^,\s]+", typed)
        return Labels(frozenset(name.removeprefix(prefix or "") for name in names), typed=True)
    if prefix is None or not (listed := os.environ.get(PR_LABELS_VARIABLE)):
        return None
    try:
        names = msgspec.json.decode(listed, type=list[str] | None) or []
    except msgspec.DecodeError as error:
        raise InputError(f"{PR_LABELS_VARIABLE} must be a JSON list of names ({error}).") from error
    own = (name.removeprefix(prefix) for name in names if name.startswith(prefix))
    return Labels(frozenset(own), typed=False)


def complete_suite(context: click.Context, parameter: click.Parameter, begun: str) -> list[str]:
    from ci_toolkit.config import load_config
    from ci_toolkit.registry.configured import scan_configured

    try:
        config = load_config()
        found = scan_configured(config).registrations
    except InputError:
        return []
    return sorted({r.suite for r in found if r.suite and r.suite.startswith(begun)})


as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON only.")
dry_run = click.option("--dry-run", is_flag=True, help="Show what would be done, and do nothing.")
part = click.option("--part", metavar="I/N", help="Run part I of N, counting from 1.")
keyword = click.option(
    "-k",
    "--keyword",
    metavar="PATTERN",
    help="Select only the names that contain this text or match this glob.",
)
failed = click.option(
    "--failed", is_flag=True, help="Run only what did not pass last time in this checkout."
)
failed_from = click.option(
    "--failed-from", type=Path, metavar="DIR", help="Run only what did not pass in these results."
)
interactive = click.option(
    "--interactive", is_flag=True, help="Give the tests the terminal, for breakpoint() and --pdb."
)
durations_file = click.option(
    *("--durations-file", "--partition-model-file", "durations_file"),
    cls=WithAliases,
    type=Path,
    metavar="FILE",
    help="Use the measured times in this file instead of the estimates.",
)
out = click.option(
    "--out",
    type=Path,
    metavar="DIR",
    help="Folder for results and logs.  [default: a new one under .ci-toolkit/runs]",
)
changed_since = click.option(
    "--changed-since",
    metavar="REF",
    help="Skip the run if no file in its `paths` has changed since the merge base with REF.",
)
container = click.option(
    "--container", metavar="NAME", help="Run in this container. An empty name runs on the host."
)
device_ids = click.option(
    *("--devices", "device_ids"),
    metavar="0,1",
    envvar="CI_TOOLKIT_DEVICES",
    help="The devices to use, or `none`.  [default: CUDA_VISIBLE_DEVICES or the like, else all]",
)
allow_cpu = setting("--allow-cpu/--no-allow-cpu", help="With no accelerator, run on the CPU.")
max_fail = setting("--max-fail", type=int, metavar="N", help="Start nothing more after N failures.")
lease_timeout = setting(
    "--lease-timeout", type=float, help="Seconds to wait for other runs.  [default: 3600]"
)
retry = together(
    setting("--enable-retry/--no-enable-retry", help="Retry failed assertions and TimeoutErrors."),
    setting("--max-attempts", type=int, help="The most attempts, with retry.  [default: 2]"),
    setting("--retry-wait-seconds", type=float, help="The pause before a retry.  [default: 60]"),
)
reuse = together(
    setting(
        "--reuse",
        type=click.Choice(["off", "exact", "traced"]),
        help="Skip files that have passed: `traced` if no change can affect them, `exact` if "
        "nothing has changed.",
    ),
    click.option(
        "--reuse-audit", is_flag=True, help="Run everything, and say what reuse would skip."
    ),
)
compile_cache = setting(
    "--compile-cache/--no-compile-cache",
    help="Also keep what ccache compiles, or keep nothing.  "
    "[default: keep JAX's, Triton's and Inductor's]",
)
only_unrun = click.option(
    "--only-unrun",
    is_flag=True,
    help="Exit 1 only where tests would run nowhere. The rest is a warning.",
)
unrun_and_exit_wait = together(
    setting(
        "--fail-on-unrun/--no-fail-on-unrun",
        help="Fail on any test that did not run, or only warn.  [default: if it cannot run]",
    ),
    setting(
        "--exit-wait",
        type=float,
        help="Seconds for a process to exit after its tests; 0 is no limit.  [default: 120]",
    ),
)
suite_selection = together(
    click.option(
        *("--device", "--backend", "--hw", "backend"),
        cls=WithAliases,
        metavar="BACKEND",
        help="Select the files of this backend, such as cuda, amd or npu.",
    ),
    click.option("--nightly", is_flag=True, help="Select only the nightly files."),
    click.option("--with-nightly", is_flag=True, help="Select the nightly files too."),
    click.option(
        "--labels",
        metavar="A,B",
        help="Select the files that have no label or one of these. `all` selects every file.",
    ),
    click.option("--strict", is_flag=True, help="Fail if a test file is not registered."),
)
