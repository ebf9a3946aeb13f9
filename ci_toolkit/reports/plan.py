"""Says what a run is about to do."""

import shlex
from collections.abc import Callable

from ci_toolkit.model.job import Step, Work
from ci_toolkit.model.result import Cause
from ci_toolkit.reports.screen import Screen
from ci_toolkit.reports.text import columns, duration

_MOST_ROWS = 20


def show_plan(work: Work, screen: Screen, commands: bool, hide: Callable[[str], str]) -> None:
    running = [job for job in work.jobs if job.skip is None]
    skips = [(job.skip.cause, f"{job.id}: {job.skip.text}") for job in work.jobs if job.skip]
    reused = [line for cause, line in skips if cause is Cause.PASSED_BEFORE]
    skipped = [line for cause, line in skips if cause is not Cause.PASSED_BEFORE]
    total = duration(sum(job.est_time for job in running))
    heading = f"{work.name}, part {work.part}"
    if not work.jobs:
        screen.line(work.why_empty or f"{heading} is empty: there is nothing to run in it", "bold")
    elif work.coordinator:  # Its tests are not known yet.
        if commands or work.part != "1/1":
            screen.line(heading, "bold")
        running = running if commands else []
    else:
        counts = f"{len(running)} to run ({total} estimated), {len(skipped)} skipped"
        screen.line(f"{heading}: {counts}{f', {len(reused)} reused' if reused else ''}", "bold")
    for job in work.setup:
        screen.line(f"  first {hide(job.id)}")
        if commands and job.steps[0].shown not in job.id:
            _show_command(job.steps[0], screen, hide)
    rows = [("  run ", "" if work.coordinator else f"{job.est_time:g}s", job.id) for job in running]
    lines = columns(rows, "<><")
    for job, row in zip(running, lines, strict=True) if commands else ():
        screen.line("  ".join([row, *job.notes]))
        for step in job.steps:
            _show_command(step, screen, hide)
    _show_folded([] if commands else lines, "to run", screen, commands)
    _show_folded([f"  skip  {line}" for line in skipped], "skipped", screen, commands)
    _show_folded([f"  reuse {line}" for line in reused], "reused", screen, commands)
    used = {step.pool for job in work.jobs for step in job.steps}
    has_slots = commands or not work.coordinator  # Else a note counts the workers.
    for pool in (pool for pool in work.pools if pool.name in used and (pool.backend or has_slots)):
        ids = ",".join(device.id for device in pool.devices)
        screen.line(
            f"{pool.name} devices: {ids}"
            if pool.backend
            else f"{pool.name} slots: {len(pool.devices)}"
        )
    screen.lines(work.notes)
    for warning in work.warnings:
        screen.line(f"warning: {warning}", "yellow")


def _show_folded(lines: list[str], what: str, screen: Screen, whole: bool) -> None:
    shown = lines if whole or len(lines) <= _MOST_ROWS else lines[: _MOST_ROWS // 2]
    screen.lines(shown)
    if rest := lines[len(shown) :]:
        title = f"        and {len(rest)} more {what}"
        if not screen.github:
            screen.line(f"{title}; --dry-run lists them")
            return
        with screen.block(title):
            screen.lines(rest)


def _show_command(step: Step, screen: Screen, hide: Callable[[str], str]) -> None:
    # Later lines are not indented, so that the whole can be pasted.
    screen.lines(f"          {hide(step.shown or shlex.join(step.argv))}".split("\n"))
