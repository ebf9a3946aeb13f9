"""Says what an update changes and gains, for the console and for a pull request."""

from collections.abc import Iterator, Sequence

from ci_toolkit.est_time.estimate import Estimate, gains
from ci_toolkit.est_time.samples import Samples
from ci_toolkit.model.config import EstTimes
from ci_toolkit.reports.text import columns, duration, markdown

_HEAD = ("file", "suite", "backend", "old", "new", "samples", "spread")
_MOST_LISTED = 20
#: GitHub takes 65,536 characters for a pull request's body.
_LONGEST_BODY = 60_000


def console_lines(
    estimates: Sequence[Estimate], samples: Samples, rules: EstTimes
) -> Iterator[str]:
    if rows := _rows(estimates):
        yield from columns([_HEAD, *rows], "<<<>>>>")
    yield from _remarks(estimates, rules)
    for (path, why), count in sorted(samples.unused.items()):
        yield f"not used: {count} timing(s) of {path}: {why}"
    yield _totals(estimates, rules)


def pull_request_body(estimates: Sequence[Estimate], rules: EstTimes) -> str:
    lines = [f"{_totals(estimates, rules)}. Each is the median of its newest passing runs.", ""]
    lines += [f"- {markdown(remark)}" for remark in _remarks(estimates, rules)]
    rows = _rows(estimates)
    if rows:
        lines += ["", f"| {' | '.join(_HEAD)} |", "|---|---|---|--:|--:|--:|--:|"]
    size = sum(map(len, lines))
    for position, row in enumerate(rows):
        line = f"| {' | '.join(map(markdown, row))} |"
        if (size := size + len(line) + 1) > _LONGEST_BODY:
            lines += ["", f"{len(rows) - position} smaller changes are in the diff only."]
            break
        lines.append(line)
    return "\n".join(lines) + "\n"


def _changes(estimates: Sequence[Estimate]) -> list[Estimate]:
    return sorted((e for e in estimates if e.changed), key=lambda e: -abs(e.new - e.old))


def _rows(estimates: Sequence[Estimate]) -> list[tuple[str, ...]]:
    return [
        (
            *(e.registration.file, e.registration.suite, e.registration.backend),
            *(f"{e.old:g}", f"{e.new:g}", str(len(e.samples))),
            f"{min(e.samples):.0f}-{max(e.samples):.0f}",
        )
        for e in _changes(estimates)
    ]


def _remarks(estimates: Sequence[Estimate], rules: EstTimes) -> Iterator[str]:
    for e in [e for e in _changes(estimates) if e.much_slower][:_MOST_LISTED]:
        yield f"much slower: {e.registration.file} took {e.old:g} s and now takes {e.new:g} s"
    for gain in gains(estimates, rules.parts):
        yield (
            f"{gain.suite} ({gain.backend}): the longest of {rules.parts} parts takes "
            f"{duration(gain.before)} before and {duration(gain.after)} after"
        )


def _totals(estimates: Sequence[Estimate], rules: EstTimes) -> str:
    changed = sum(e.changed for e in estimates)
    few = sum(len(e.samples) < rules.min_samples for e in estimates)
    return (
        f"{changed} estimate(s) drifted, {len(estimates) - changed - few} hold, "
        f"{few} have fewer than {rules.min_samples} samples"
    )
