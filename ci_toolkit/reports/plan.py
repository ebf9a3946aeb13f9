"""Says what a run is about to do."""

import shlex
from collections.abc import Callable

from ci_toolkit.model.job import Step, Work
from ci_toolkit.reports.screen import Screen
from ci_toolkit.reports.text import columns, duration


def show_plan(work: Work, screen: Screen, commands: bool, hide: Callable[[str], str]) -> None:
    running = [job for job in work.jobs if job.skip is None]
    skipped = [job for job in work.jobs if job.skip is not None]
    total = duration(sum(job.est_time for job in running))
    heading = f"{work.name}, part {work.part}"
    if not work.jobs:
        screen.line(f"{heading} is empty: there is nothing to run in it", "bold")
    elif work.coordinator:  # Its tests are not known yet.
        screen.line(heading, "bold")
        running = running if commands else []
    else:
        screen.line(
            f"{heading}: {len(running)} to run ({total} estimated), {len(skipped)} skipped", "bold"
        )
    for job in work.setup:
        screen.line(f"  first {hide(job.id)}")
        if commands and job.steps[0].shown:
            _show_command(job.steps[0], screen, hide)
    rows = [("  run ", f"{job.est_time:g}s", job.id) for job in running]
    for job, row in zip(running, columns(rows, "<><"), strict=True):
        screen.line(row)
        for step in job.steps if commands else ():
            _show_command(step, screen, hide)
    for job in skipped:
        screen.line(f"  skip  {job.id}: {job.skip}")
    used = {step.pool for job in work.jobs for step in job.steps}
    for pool in (pool for pool in work.pools if pool.name in used):
        ids = ",".join(device.id for device in pool.devices)
        screen.line(
            f"{pool.name} devices: {ids}"
            if pool.backend
            else f"{pool.name} slots: {len(pool.devices)}"
        )
    for note in work.notes:
        screen.line(note)
    for warning in work.warnings:
        screen.line(f"warning: {warning}", "yellow")


def _show_command(step: Step, screen: Screen, hide: Callable[[str], str]) -> None:
    # Later lines are not indented, so that the whole can be pasted.
    for line in f"          {hide(step.shown or shlex.join(step.argv))}".split("\n"):
        screen.line(line)
