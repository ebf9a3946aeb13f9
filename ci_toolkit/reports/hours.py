"""Says where a run's time went, or the device time of many runs."""

from collections.abc import Iterator

from msgspec.structs import astuple

from ci_toolkit.history.hours import Hours, hours_of
from ci_toolkit.model.result import Run, TimeSplit
from ci_toolkit.reports.text import duration

_PARTS = ("set-up", "start and collection", "compiling", "tests", "idle")


def time_lines(run: Run) -> Iterator[str]:
    if run.split and (parts := _parts(run.split)):
        yield f"wall time {duration(run.duration_s)}: {parts}"
    if hours := hours_of(run, run.results):
        yield from hours_lines(hours, by_event=False)


def hours_lines(hours: Hours, by_event: bool) -> Iterator[str]:
    total = hours.split.total_s
    yield f"device time {duration(total)}: {_parts(hours.split)}"
    if by_event:
        events = {"pull requests": hours.pull_requests_s, "pushes": total - hours.pull_requests_s}
        yield ", ".join(
            f"{name} {duration(seconds)} ({seconds / total:.0%})"
            for name, seconds in events.items()
            if seconds >= total / 1000
        )
    if hours.off_device:
        share = (
            f"{hours.off_device:,} of {hours.tests:,} tests ({hours.off_device / hours.tests:.0%})"
        )
        yield f"{share} never used the device, and held it for {duration(hours.off_device_s)}"
    if change := hours.best_change():
        yield f"to save up to {duration(change[1])} ({change[1] / total:.0%}), {change[0]}"


def _parts(split: TimeSplit) -> str:
    parts = zip(_PARTS, astuple(split), strict=True)
    return ", ".join(f"{name} {duration(seconds)}" for name, seconds in parts if seconds >= 0.05)
