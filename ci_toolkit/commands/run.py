import os
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from ci_toolkit.commands import options
from ci_toolkit.commands.options import setting
from ci_toolkit.commands.options.out_folder import RunCommand
from ci_toolkit.commands.output import stdout_screen, warn
from ci_toolkit.commands.running import caches, reuse
from ci_toolkit.commands.running.execution import Destination, run_work, with_destination
from ci_toolkit.commands.running.history import earlier_run, history_of, recent_records
from ci_toolkit.config import load_config
from ci_toolkit.config.named_files import named_files
from ci_toolkit.config.no_effect import without_effect
from ci_toolkit.devices.pools import DevicePools
from ci_toolkit.history.doubts import doubt_of, has_failed_outside_tests
from ci_toolkit.history.records import records_in
from ci_toolkit.model.errors import InputError
from ci_toolkit.model.result import Run
from ci_toolkit.partition import Part
from ci_toolkit.plan import PlanRequest, plan
from ci_toolkit.repo.changes import Changes
from ci_toolkit.repo.paths import interpreter
from ci_toolkit.reports.rates import failure_rates
from ci_toolkit.rules.quarantine import in_force
from ci_toolkit.suites.coverage import CoverageLimit
from ci_toolkit.suites.items import Targets, find_files
from ci_toolkit.suites.jobs import Host, SuiteJobs
from ci_toolkit.suites.overrides import for_debugging, for_repeats

#: The flags that choose the files or say when to stop, which a rerun of one file leaves out.
_CHOOSING = (
    *("suites", "backend", "nightly", "strict", "part", "keyword", "durations_file", "jobs"),
    *("auto_partition_id", "auto_partition_size", "continue_on_error", "kill_on_failure"),
    *("runner_label", "lease_timeout", "session_suites", "with_nightly", "labels"),
    "summary_block",
)


class _Command(RunCommand):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Words after `--` are for the tests. With no target before it, they are the targets."""
        own = args[: args.index("--")] if "--" in args else args
        if own is not args and not ctx.resilient_parsing:
            given = self.make_context(ctx.info_name, list(own), resilient_parsing=True).params
            if any(map(given.get, ("targets", "suites", "session_suites"))):
                ctx.meta["arguments"], args = args[len(own) + 1 :], own
        return super().parse_args(ctx, args)


@click.command("run", cls=_Command)
@click.argument(
    "targets",
    nargs=-1,
    metavar="(SUITE... | FILE[::TEST]...) [-- ARGS]",
    shell_complete=options.complete_suite,
)
@click.option(
    "--suite",
    "suites",
    multiple=True,
    help="Run this suite. With files, run them under this suite's settings.",
)
@click.option("--session-suite", "session_suites", multiple=True, hidden=True)
@options.suite_selection
@options.part
@options.keyword
@options.failed
@options.failed_from
@options.durations_file
@options.interactive
@click.option(
    "--repeat",
    type=click.IntRange(1, 10_000),
    metavar="N",
    help="Run each file N times, and show how often each test failed.",
)
@click.option(
    "--runner-label", envvar="CI_RUNNER_LABEL", help="This runner's label, for disabled_on_runners."
)
@options.device_ids
@with_destination
@setting(
    "--devices-per-file",
    "devices_per_file",
    type=int,
    help="Run files side by side, each with this many devices.",
)
@setting("--jobs", type=int, help="Run at most this many files at once.")
@options.allow_cpu
@options.container
@options.changed_since
@setting("--python", help="The interpreter that runs the files.")
@setting(
    "--preload",
    multiple=True,
    metavar="MODULE",
    help="Import this module once, and fork each file.",
)
@setting("--fast-exit/--no-fast-exit", help="With --preload, skip the teardown of modules at exit.")
@setting(
    "--timeout-per-file",
    "timeout",
    type=float,
    help="Seconds for each file.  [default: 1800, or twice the estimate]",
)
@options.lease_timeout
@options.unrun_and_exit_wait
@setting("--continue-on-error/--no-continue-on-error", help="Keep starting files after a failure.")
@setting("--kill-on-failure/--no-kill-on-failure", help="Stop running files at the first failure.")
@options.max_fail
@options.reuse
@options.compile_cache
@options.retry
@setting(
    "--retry-timeouts/--no-retry-timeouts", help="With retry, also retry a file that timed out."
)
@setting(
    "--summary-block/--no-summary-block",
    help="End with SGLang's Test Summary block.  [default: on with --suite]",
)
@setting(
    "--retry-timeout-increase",
    type=float,
    help="Seconds added to the time limit when retry is on.  [default: 600]",
)
@click.option("--auto-partition-id", type=int, cls=options.Alias, help="As --part, from 0.")
@click.option("--auto-partition-size", type=int, cls=options.Alias, help="The number of parts.")
def command(
    targets: tuple[str, ...],
    suites: tuple[str, ...],
    session_suites: tuple[str, ...],
    backend: str | None,
    nightly: bool,
    with_nightly: bool,
    labels: str | None,
    strict: bool,
    part: str | None,
    keyword: str | None,
    failed: bool,
    failed_from: Path | None,
    durations_file: Path | None,
    interactive: bool,
    repeat: int | None,
    runner_label: str | None,
    device_ids: str | None,
    to: Destination,
    changed_since: str | None,
    auto_partition_id: int | None,
    auto_partition_size: int | None,
    reuse_audit: bool,
    **flags: Any,
) -> int:
    """Run test files, each in its own process. ARGS go to the tests.

    \b
    Example:
      ci-toolkit run runtime-1gpu --part 1/2
    """
    own_part = _part(part, auto_partition_id, auto_partition_size)
    files = [target for target in targets if target.partition("::")[0].endswith(".py")]
    names = [*session_suites, *suites, *(target for target in targets if target not in files)]
    if not files and not names:
        raise InputError("name a suite or a file to run. `ci-toolkit list` shows them.")
    config = options.with_durations_file(load_config(), durations_file, names or [""])
    arguments = click.get_current_context().meta.get("arguments", ())
    interactive = interactive or options.opens_a_debugger(arguments)
    pools = DevicePools(device_ids, os.environ, to.only_plans, config.settings)
    wanted = Targets(
        suites=names,
        files=files,
        backend=backend,
        nightly=nightly,
        with_nightly=with_nightly,
        labels=options.labels_asked_for(labels, config),
        strict=strict,
        usual_backend=lambda: pools.accelerator(config.settings.defaults.env),
    )
    found = find_files(config, wanted).repeated(repeat or 1)
    settings = {
        name: options.override(config.settings.suite(name), _as_keys(flags))
        for name in {registration.suite for registration in found.by_id.values()}
    }
    pools.warnings += without_effect(config, settings, options.typed_flags())
    if repeat:
        settings = {name: for_repeats(name, suite) for name, suite in settings.items()}
    if interactive:
        settings = {name: for_debugging(suite, to.submits) for name, suite in settings.items()}
    changes = Changes(config.root, changed_since, warn)
    unchanged = {
        name: changes.why_skip(suite.paths, named_files(config, suite))
        for name, suite in settings.items()
    }
    items = found.items(runner_label, unchanged.get)
    # Under Slurm, each task decides on its own node.
    is_whole = not (found.tests or arguments or interactive or repeat or to.submits)
    passes = reuse.session(config, "suite", settings, pools, to.out, reuse_audit, is_whole)
    request = PlanRequest(
        keyword=keyword,
        if_none=f"-k {keyword!r} matches no file of {found.name}. See `ci-toolkit list`.",
        part=own_part,
        failed=failed or bool(failed_from),
        chunk=to.chunk,
        decide=passes.decide if passes else None,
        edited=changes.recent() if len(items) > 1 else (),
    )
    again = options.rerun_flags(*_CHOOSING)
    quarantine = in_force(config.settings.quarantine)
    host = Host(
        config.root, pools, config.settings.containers, again, arguments, interactive, quarantine
    )
    if any(suite.pack_by_memory for suite in settings.values()):
        host = replace(host, figures=history_of(config.root).figures())
    if passes:
        host = replace(host, trace_of=passes.trace_of)
    jobs = SuiteJobs(found, settings, host)
    if failed_from:
        earlier = earlier_run(failed_from, found.name)
        records = records_in(earlier)
        doubts = [doubt_of(earlier)] if has_failed_outside_tests(earlier) else []
    else:
        records = recent_records(config.root, items)
        doubts = history_of(config.root).doubts_about(settings.keys()) if failed else []
    request = replace(request, doubts=doubts)
    planned = plan(items, request, records, jobs.order)
    note = f"--failed: {len(planned.items)} file(s) did not pass last time"
    work = jobs.work(planned, [note] if request.failed and not to.task else [])
    # Scrapers expect the block after the old runners' command lines.
    if suites and not files and flags["summary_block"] is None:
        work = replace(work, summary_block=True)
    width = max((settings[item.suite].devices or 1 for item in planned.items), default=1)
    pythons = [interpreter(suite.python, config.root, suite.env) for suite in settings.values()]
    has_all = not (files or keyword or arguments or request.failed or wanted.labels)
    is_part = own_part.count > 1 or bool(to.task)
    work = replace(work, conclude=CoverageLimit(config.root, pythons, has_all, is_part))
    has_fewer = len(planned.items) < len(planned.planned[planned.part])
    work = replace(work, narrowed=bool(found.narrowed or keyword or arguments or has_fewer))
    work = caches.added_to(reuse.listening(work, passes), config, settings, pools, to.out, passes)
    return run_work(work, config, to, _show_rates if repeat else lambda run, folder: None, width)


def _show_rates(run: Run, folder: Path) -> None:
    stdout_screen().lines(failure_rates(run))


def _part(part: str | None, index: int | None, count: int | None) -> Part:
    if index is None and count is None:
        return Part.parse(part)
    if index is None or count is None or part is not None:
        raise InputError(
            "give both --auto-partition-id and --auto-partition-size, or --part alone."
        )
    if not 0 <= index < count:
        raise InputError(
            f"--auto-partition-id counts from 0 and must be below {count}, not {index}."
        )
    return Part(index + 1, count)


def _as_keys(flags: dict[str, Any]) -> dict[str, Any]:
    keys = dict(flags, devices=flags["devices_per_file"])
    del keys["devices_per_file"]
    keys["preload"] = tuple(
        name for listed in flags["preload"] or () for name in listed.split(",") if name
    )
    if "/" in (flags["python"] or ""):
        keys["python"] = os.path.abspath(flags["python"])
    return keys
