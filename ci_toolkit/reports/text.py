"""Small pieces of wording that every report shares."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec.structs import asdict, replace

from ci_toolkit.model.result import MERGED, CacheUse, Case, Counts, Result, Run, Status

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]")
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#@!\"]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)")
_MOST_ALIKE = 3


def printable(text: str) -> str:
    """Without colour codes, and without the characters that XML forbids or a terminal obeys."""
    if text.isprintable():
        return text
    return _UNPRINTABLE.sub("\ufffd", _COLOUR.sub("", text.replace("\r\n", "\n")))


def one_line(text: str) -> str:
    return printable(text).replace("\n", " ")


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m{rest:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"


def tally(results: Iterable[Result]) -> str:
    counts = Counter(result.status for result in results)
    return ", ".join(f"{counts[s]} {s}" for s in Status if counts[s]) or "nothing to run"


def tally_of_tests(results: Sequence[Result]) -> str:
    """As in pytest, an expected failure is no skip. A quarantined one is not counted as failed."""
    tally = Counter(asdict(sum((result.counts for result in results), Counts())))
    for case in (case for result in results for case in result.cases):
        if kind := _special_kind(case):
            tally.update({case.status: -1, kind: 1})
    return ", ".join(f"{count} {kind}" for kind, count in tally.items() if count)


def _special_kind(case: Case) -> str:
    if case.failing:
        return "quarantined" if case.quarantined else ""
    if case.status == "skipped":
        return "xfailed" if case.message.startswith("expected failure") else ""
    return "xpassed" if case.message == "unexpected pass" else ""


def collapsed(results: Sequence[Result]) -> list[Result]:
    """With one row for the jobs that did not start, where several have the same reason."""
    alike = Counter((r.status, r.reason) for r in results if not r.attempts)
    rows, seen = [], set()
    for result in results:
        key = (result.status, result.reason)
        if result.attempts or alike[key] <= _MOST_ALIKE:
            rows.append(result)
        elif key not in seen:
            seen.add(key)
            rows.append(replace(result, id=f"{result.id} and {alike[key] - 1} more"))
    return rows


def title(run: Run) -> str:
    name = run.title or run.name
    return name if run.part in ("1/1", MERGED) else f"{name}, part {run.part}"


def columns(rows: Sequence[Sequence[str]], align: str) -> list[str]:
    """Rows as lines. `align` has a < or > for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    forms = [f"{side}{width}" for side, width in zip(align, widths, strict=False)]
    return ["  ".join(map(format, row, forms)).rstrip() for row in rows]


def markdown(text: str) -> str:
    """One line that stays text in GitHub's Markdown, also in a table cell or inside HTML."""
    return _MARKUP.sub(lambda found: f"&#{ord(found[0])};", one_line(text))


def cache_use(use: CacheUse) -> str:
    sizes = f"holds {megabytes(use.size_mb)}, and this run added {megabytes(use.added_mb)}"
    if not (use.hits or use.misses):
        return sizes
    hits = f"{use.hits:,} hit{'s' * (use.hits != 1)}"
    misses = f"{use.misses:,} miss{'es' * (use.misses != 1)}"
    return f"had {hits} and {misses}, with {use.compile_s:.1f} s of compiling; it {sizes}"


def megabytes(count: float) -> str:
    return f"{count:.1f} MB" if count >= 0.1 or not count else f"{count * 1024:.0f} kB"
