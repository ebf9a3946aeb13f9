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
    yield from _unused(samples)
    yield _totals(estimates, rules)
    if why := _why_nothing_was_learnt(estimates, samples, rules):
        yield f"Nothing was learnt: {why}."


def _unused(samples: Samples) -> Iterator[str]:
    paths: dict[str, list[tuple[str, int]]] = {}
    for (path, why), count in sorted(samples.unused.items()):
        paths.setdefault(why, []).append((path, count))
    for why, listed in paths.items():
        for path, count in listed[:_MOST_LISTED]:
            yield f"not used: {count} timing(s) of {path}: {why}"
        if len(listed) > _MOST_LISTED:
            yield f"not used: those of {len(listed) - _MOST_LISTED} more file(s): {why}"


def _why_nothing_was_learnt(
    estimates: Sequence[Estimate], samples: Samples, rules: EstTimes
) -> str:
    most = max((len(e.samples) for e in estimates), default=0)
    if any(len(e.samples) >= rules.min_samples and not e.in_doubt for e in estimates):
        return ""
    if most >= rules.min_samples:
        return "every time was measured on a shared device"
    if most:
        return (
            f"no file has more than {most} passing run(s), and {rules.min_samples} are needed. "
            "Run the tests again, or lower --min-samples"
        )
    if samples.unused:
        return "no timing belongs to an estimate, for the reasons above"
    if samples.not_passed:
        return f"none of the {samples.not_passed} timing(s) is from a pass of a whole file"
    return "no timing of a test file was found. Run the tests first"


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
    if doubtful := [e.registration.file for e in estimates if e.in_doubt]:
        yield (
            f"{len(doubtful)} file(s), such as {doubtful[0]}, ran only on a shared device, which "
            "may be why they took longer. One run with jobs_per_device = 1 would tell"
        )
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
