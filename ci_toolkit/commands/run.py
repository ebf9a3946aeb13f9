import os
from pathlib import Path
from typing import Any

import click

from ci_toolkit.commands.wiring import options, slurm
from ci_toolkit.commands.wiring.history import recent_records
from ci_toolkit.commands.wiring.options import setting
from ci_toolkit.commands.wiring.out_folder import RunCommand
from ci_toolkit.commands.wiring.output import warn
from ci_toolkit.config import load_config
from ci_toolkit.devices.pools import DevicePools
from ci_toolkit.kinds.suites.items import Targets, find_files
from ci_toolkit.kinds.suites.jobs import Host, SuiteJobs
from ci_toolkit.model.errors import InputError
from ci_toolkit.partition import Part
from ci_toolkit.plan import PlanRequest, plan
from ci_toolkit.repo.changes import Changes


@click.command("run", cls=RunCommand)
@click.argument(
    "targets", nargs=-1, metavar="(SUITE... | FILE...)", shell_complete=options.complete_suite
)
@click.option(
    "--suite", "suites", multiple=True, help="A suite; with files, the one they run under."
)
@options.suite_selection
@options.part
@options.keyword
@options.failed
@click.option("--runner-label", envvar="CI_RUNNER_LABEL", help="Matched with disabled_on_runners.")
@options.device_ids
@slurm.flags
@options.out
@options.dry_run
@setting(
    "--devices-per-file",
    "devices_per_file",
    type=int,
    help="Run files side by side, each with this many.",
)
@setting("--jobs", type=int, help="The most files at once.")
@options.allow_cpu
@options.container
@options.changed_since
@setting("--python", help="The interpreter that runs the files.")
@setting("--preload", multiple=True, metavar="MODULE", help="Import once, and fork each file.")
@setting("--fast-exit/--no-fast-exit", help="Forked files skip module teardown.")
@setting("--timeout-per-file", "timeout", type=float, help="[default: 1800, or twice the estimate]")
@options.lease_timeout
@options.unrun_and_exit_wait
@setting("--continue-on-error/--no-continue-on-error", help="Keep starting files after a failure.")
@setting("--kill-on-failure/--no-kill-on-failure", help="Stop running files at the first failure.")
@setting("--enable-retry/--no-enable-retry", help="Retry failed assertions and TimeoutErrors.")
@setting("--max-attempts", type=int, help="With retry.  [default: 2]")
@setting("--retry-wait-seconds", type=float, help="With retry.  [default: 60]")
@setting(
    "--retry-timeout-increase", type=float, help="Added to the limit with retry.  [default: 600]"
)
@click.option("--auto-partition-id", type=int, help="As --part, but counting from 0.")
@click.option(
    "--auto-partition-size", type=int, help="The number of parts, with --auto-partition-id."
)
def command(
    targets: tuple[str, ...],
    suites: tuple[str, ...],
    backend: str | None,
    nightly: bool,
    strict: bool,
    part: str | None,
    keyword: str | None,
    failed: bool,
    runner_label: str | None,
    device_ids: str | None,
    out: Path | None,
    dry_run: bool,
    cluster: slurm.SlurmOptions,
    changed_since: str | None,
    auto_partition_id: int | None,
    auto_partition_size: int | None,
    **flags: Any,
) -> int:
    """Run registered test files, each in its own process.

    \b
    Example:
      ci-toolkit run runtime-1gpu --part 1/2
    """
    own_part = _part(part, auto_partition_id, auto_partition_size)
    files = [target for target in targets if target.endswith(".py")]
    names = [*suites, *(target for target in targets if target not in files)]
    if not files and not names:
        raise InputError("name a suite or a file to run. `ci-toolkit list` shows them.")
    config = load_config()
    found = find_files(
        config, Targets(suites=names, files=files, backend=backend, nightly=nightly, strict=strict)
    )
    settings = {
        name: options.override(config.settings.suite(name), _as_keys(flags))
        for name in {registration.suite for registration in found.by_id.values()}
    }
    changes = Changes(config.root, changed_since, warn)
    unchanged = {name: changes.why_skip(suite.paths) for name, suite in settings.items()}
    items = found.items(runner_label, unchanged.get)
    request = PlanRequest(
        keyword=keyword,
        if_none=f"-k {keyword!r} matches no file of {found.name}. See `ci-toolkit list`.",
        part=own_part,
        failed=failed,
        share=cluster.share,
    )
    pools = DevicePools(device_ids, os.environ, dry_run or cluster.submitting)
    host = Host(config.root, pools, config.settings.containers, _rerun_flags(device_ids, flags))
    jobs = SuiteJobs(found, settings, host)
    planned = plan(items, request, recent_records(config.root, items), jobs.order)
    note = f"--failed: {len(planned.items)} file(s) did not pass last time"
    work = jobs.work(planned, [note] if failed and not cluster.task else [])
    width = max((settings[item.suite].devices or 1 for item in planned.items), default=1)
    return cluster.run_work(work, config, out, dry_run, width)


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


def _rerun_flags(device_ids: str | None, flags: dict[str, Any]) -> list[str]:
    given = {
        "--devices": device_ids,
        "--devices-per-file": flags["devices_per_file"],
        "--python": flags["python"],
        "--container": flags["container"],
        "--timeout-per-file": flags["timeout"],
    }
    return options.repeated(given, flags["allow_cpu"])
