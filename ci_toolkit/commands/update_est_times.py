import difflib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from ci_toolkit.commands import options
from ci_toolkit.commands.output import say, stdout_screen, warn
from ci_toolkit.commands.running.history import history_of
from ci_toolkit.config import load_config
from ci_toolkit.est_time import Estimate, Samples, durations_files, estimate, rewritten
from ci_toolkit.est_time.report import console_lines, pull_request_body
from ci_toolkit.lanes.plain import PLAIN_NAME
from ci_toolkit.model.config import Config, EstTimes
from ci_toolkit.model.errors import HostError, InputError
from ci_toolkit.model.result import SHARED
from ci_toolkit.model.test_ids import file_of
from ci_toolkit.parsers import Timing, read_records
from ci_toolkit.parsers.records import epoch
from ci_toolkit.registry.configured import scan_configured
from ci_toolkit.repo.reading import decode, read_bytes
from ci_toolkit.repo.writing import write_whole


@click.command("update-est-times")
@click.argument("more_paths", nargs=-1, type=Path, metavar="")
@click.option(
    "--from",
    "paths",
    multiple=True,
    type=Path,
    metavar="PATH...",
    help="Read times from these logs, results, JUnit files, archives or folders.",
)
@click.option("--local", is_flag=True, help="Use this checkout's timing history.")
@click.option(
    "--repo", metavar="OWNER/NAME", help="Read GitHub's logs.  [default: the origin remote]"
)
@click.option("--workflow", help="The name or file of the workflow to read.  [default: PR Test]")
@click.option("--branch", help="Read the runs on this branch.  [default: main]")
@click.option("--event", help="Read the runs for this event.  [default: schedule]")
@click.option("--max-runs", type=int, help="The most usable runs to read.  [default: 20]")
@click.option("--window", type=int, help="How many of the newest samples count.  [default: 10]")
@click.option(
    "--min-samples", type=int, help="The fewest samples that change an estimate.  [default: 3]"
)
@click.option("--min-change", type=float, metavar="PCT", help="Ignore a change of fewer percent.")
@click.option("--min-change-seconds", type=float, help="Ignore a change of fewer seconds.")
@click.option("--parts", type=int, help="The part count for which the gain is shown.  [default: 2]")
@click.option(
    "--check", is_flag=True, help="Change nothing, and exit 1 if an estimate would change."
)
@click.option("--markdown", type=Path, metavar="FILE", help="Write a pull request's body.")
@options.dry_run
def command(
    more_paths: tuple[Path, ...],
    paths: tuple[Path, ...],
    local: bool,
    check: bool,
    markdown: Path | None,
    dry_run: bool,
    **flags: Any,
) -> int:
    """Rewrite each est_time as the median of its newest passing runs.

    \b
    Example:
      ci-toolkit update-est-times --from results/ logs.zip --dry-run
    """
    config = load_config()
    rules = options.override(config.settings.est_times, flags)
    if rules.min_samples > rules.window:
        raise InputError(f"--window {rules.window} is below --min-samples. Change one of them.")
    samples = Samples([*scan_configured(config).checked(), *durations_files.lane_files(config)])
    other_lanes = {PLAIN_NAME, *config.settings.lanes} - samples.suites

    def is_wanted(timing: Timing) -> bool:
        return timing.suite not in other_lanes

    for record in read_records((*paths, *more_paths)):
        if isinstance(record, Timing) and is_wanted(record):
            samples.add(record)
    for timing in filter(is_wanted, _remembered(config.root) if local else ()):
        samples.add(timing)
    if flags["repo"] or not (paths or more_paths or local):
        _from_github(samples, rules, config.root)
    estimates = estimate(samples, rules, fine=lambda r: durations_files.place_of(r, config))
    edits = [*_edits(estimates, config), *durations_files.edits(estimates, config, samples)]
    screen = stdout_screen()
    for file, old, new in edits:
        if dry_run:
            sides = (decode(old).splitlines(), decode(new).splitlines())
            screen.lines(difflib.unified_diff(*sides, f"a/{file}", f"b/{file}", n=0, lineterm=""))
        elif not check:
            write_whole(config.root / file, new)
    screen.lines(console_lines(estimates, samples, rules))
    if markdown:
        write_whole(markdown, pull_request_body(estimates, rules).encode())
    if check and not any(len(e.samples) >= rules.min_samples for e in estimates):
        raise InputError(
            "--check found no file with enough samples, so it checked nothing. Give more runs."
        )
    screen.line(f"{len(edits)} file(s) {'would be ' if check or dry_run else ''}rewritten")
    return int(check and bool(edits))


def _remembered(root: Path) -> Iterator[Timing]:
    history = history_of(root)
    shared, by_job = history.shared_runs(), history.records()
    # A run under allow_cpu has the backend of its files, but has held no device.
    on_devices = {
        (key.suite, key.backend, record.run_id)
        for key, records in by_job.items()
        for record in records
        if record.device_s
    }
    for key, records in by_job.items():
        for record in records if key.job.endswith(".py") else ():
            backend = key.backend if (*key[1:], record.run_id) in on_devices else "cpu"
            has_shared = record.status.succeeded and (key, record.run_id) in shared
            facts = (key.suite, backend, SHARED if has_shared else record.status.value)
            at = epoch(record.started)
            yield Timing(key.job, record.duration_s, None, *facts, record.run_id, at=at)
    for key, figures in history.figures().items():
        for figure in figures:
            yield Timing(key.job, 0, None, key.suite, key.backend, "untimed", memory=figure)
    for (suite, test), megabytes in history.test_peaks().items():
        yield Timing(file_of(test), 0, None, suite, None, "untimed", peaks={test: megabytes})


def _from_github(samples: Samples, rules: EstTimes, root: Path) -> None:
    from ci_toolkit.est_time.from_github import Fetched, Gatherer
    from ci_toolkit.services.github.actions import connected

    def progress(so_far: Fetched) -> None:
        if sys.stderr.isatty():
            click.echo(
                f"run {so_far.runs} of up to {rules.max_runs}: {so_far.logs} logs\r",
                nl=False,
                err=True,
            )
        elif so_far.logs and so_far.logs % 100 == 0:
            say(f"run {so_far.runs} of up to {rules.max_runs}: {so_far.logs} logs")

    with connected(rules.repo, root, rules.max_wait, say) as (actions, cache):
        fetched = Gatherer(actions, cache, samples, rules).gather(progress)
    say(f"read {fetched.logs} log(s) of {fetched.runs} run(s), {fetched.cached} from the cache")
    if fetched.unknown_jobs:
        say(
            "jobs that name no suite (see [est_times] jobs): "
            + ", ".join(sorted(fetched.unknown_jobs))
        )
    for cause, jobs in fetched.unread.items():
        warn(f"{len(jobs)} log(s) could not be read, as {cause}: {', '.join(jobs)}")
    if fetched.cut_short:
        warn(f"older runs were not read: {fetched.cut_short}")
    if not fetched.logs:
        raise HostError(
            f"no log of {rules.workflow!r} on branch {rules.branch!r} for event {rules.event!r} "
            "could be read. Check --workflow, --branch, --event and [est_times] jobs."
        )


def _edits(estimates: Sequence[Estimate], config: Config) -> Iterator[tuple[str, bytes, bytes]]:
    by_file: dict[str, dict[tuple[str, str], float]] = {}
    without_place = set()
    for one in estimates:
        r = one.registration
        if not one.changed or durations_files.place_of(r, config):
            continue
        if r.spans:
            by_file.setdefault(r.file, {})[r.suite, r.backend] = one.new
        else:
            without_place.add(r.suite)
    for suite in sorted(without_place):
        warn(f"some files of {suite} have no marker to rewrite. Give the suite a `durations` file.")
    for file, values in by_file.items():
        old = read_bytes(config.root / file)
        yield file, old, rewritten(file, old, values)
