"""The GitHub step summary. One byte over its limit loses all of it, so the least useful goes first.

Every item is one line of Markdown or HTML, so any can be left out without breaking the rest.
"""

import html
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from ci_toolkit.model.errors import HostError
from ci_toolkit.model.result import Cause, Result, Run, Status
from ci_toolkit.repo.reading import tail
from ci_toolkit.repo.writing import writing
from ci_toolkit.reports.groups import Group, groups_of, may_gain_from_triage, shortened
from ci_toolkit.reports.hours import time_lines
from ci_toolkit.reports.text import (
    cache_use,
    collapsed,
    duration,
    markdown,
    one_line,
    printable,
    tally,
    tally_of_tests,
    title,
)

LIMIT = 2**20
_ROOM_FOR_NOTE = 600
_LONGEST_NAME = 300
_MOST_IDS = 50
_TRIAGE = (
    "\nTo find the cause by experiment, download this run's results, and run "
    "`ci-toolkit triage FOLDER` in your checkout.\n"
)


class _Section(NamedTuple):
    name: str
    #: Sections with a lower rank are kept first.
    rank: int
    size: int
    items: Iterator[str]
    columns: tuple[str, ...] = ()
    #: Its share of the room that is left when its turn comes.
    share: float = 1.0


def append_summary(run: Run, out: Path, path: Path) -> None:
    with writing(path), path.open("ab") as file:
        text = summary(run, out, LIMIT - file.tell())
        if not text:
            raise HostError("the step summary is already full, so this run is not in it.")
        file.write(text.encode())


def summary(run: Run, out: Path, room: int) -> str:
    head = _head(run)
    room -= len(head.encode()) + _ROOM_FOR_NOTE
    if room < 0:
        return ""
    sections = [section for section in _sections(run, out) if section.size]
    texts, dropped = {}, []
    for section in sorted(sections, key=lambda section: section.rank):
        texts[section.name], kept = _fit(section, int(room * section.share))
        room -= len(texts[section.name].encode())
        if kept < section.size:
            dropped.append(f"{section.size - kept} of {section.size} in {section.name}")
    note = f"\nLeft out to fit GitHub's limit: {'; '.join(dropped)}. See results.json.\n"
    return head + "".join(texts[section.name] for section in sections) + (note if dropped else "")


def _head(run: Run) -> str:
    verdict = "✅ Passed" if run.passed else "❌ Failed"
    tests = tally_of_tests(run.results)
    facts = f"Jobs: {tally(run.results)}." + (f" Tests: {tests}." if tests else "")
    facts += f" Wall time: {duration(run.duration_s)}."
    facts += f" Reuse spared {duration(run.spared_s)}." if run.spared_s else ""
    facts += f" The compile cache {cache_use(run.compile_cache)}." if run.compile_cache else ""
    return f"\n\n## {verdict}: {_cell(title(run))}\n\n{facts}\n"


def _fit(section: _Section, room: int) -> tuple[str, int]:
    """As many items as fit, and their number."""
    opening = f"\n### {section.name}\n\n"
    if section.columns:
        opening += _row(*section.columns) + "|---" * len(section.columns) + "|\n"
    room -= len(opening)
    kept = []
    for item in section.items:
        if (room := room - len(item.encode())) < 0:
            break
        kept.append(item)
    return (opening + "".join(kept) if kept else ""), len(kept)


def _sections(run: Run, out: Path) -> Iterator[_Section]:
    def having(*statuses: Status) -> list[Result]:
        return [result for result in run.results if result.status in statuses]

    def reasons(name: str, rank: int, results: list[Result]) -> _Section:
        rows = (_row(r.id, r.status, "; ".join([r.reason, *r.notes])) for r in results)
        return _Section(name, rank, len(results), rows, ("Job", "Status", "Reason"), 0.4)

    remarks = [remark for remark in (run.reason, *run.problems, *run.warnings) if remark]
    yield _Section(
        "Notes", 0, len(remarks), (f"- <span>{_cell(r)}</span>\n" for r in remarks), share=0.2
    )
    groups = groups_of(run)
    advice = [_TRIAGE] * may_gain_from_triage(run, groups)
    items = chain(map(_group, groups), advice)
    yield _Section("Failures", 1, len(groups) + len(advice), items, share=0.8)
    yield reasons("Flaky", 3, having(Status.FLAKY))
    yield reasons("Quarantined", 3, having(Status.QUARANTINED))
    yield reasons("Reused", 5, collapsed(having(Status.REUSED)))
    yield reasons(
        "Skipped or not run", 5, collapsed(having(Status.SKIPPED, Status.CANCELLED, Status.PENDING))
    )
    kept = [(result.id, path) for result in run.results for path in result.artifacts]
    yield _Section(
        "Artifacts", 6, len(kept), (_row(*row) for row in kept), ("Job", "In the results"), 0.2
    )
    slowest = sorted((r for r in run.results if r.attempts), key=lambda r: -r.duration_s)[:10]
    times = (_row(r.id, duration(r.duration_s), duration(r.est_time)) for r in slowest)
    yield _Section("Slowest", 6, len(slowest), times, ("Job", "Time", "Estimate"))
    parts = list(time_lines(run))
    yield _Section("Where the time went", 6, len(parts), (f"- {_cell(one)}\n" for one in parts))
    devices = [use for use in run.device_use if use.pool.rpartition(" ")[2] != "cpu"]
    use = (_row(f"{u.pool} {u.device}", duration(u.busy_s), duration(u.idle_s)) for u in devices)
    yield _Section("Device use", 7, len(devices), use, ("Device", "Busy", "Idle"), 0.3)
    firsts = (group.first.result for group in groups)
    logs = list({result.id: result.log for result in firsts if result.log}.items())
    yield _Section("Log tails", 4, len(logs), _tails(logs, out, 100), share=0.6)
    if run.kind == "cloud":
        others = [(result, case) for result in run.results for case in result.cases if not case.red]
        rows = (
            _row(case.id, result.id, case.status, duration(case.duration_s))
            for result, case in others
        )
        yield _Section(
            "Other tests", 8, len(others), rows, ("Test", "Device", "Status", "Time"), 0.5
        )
    files = [(f"{r.id}: {Path(path).name}", path) for r in run.results for path in r.attachments]
    yield _Section("Device logs", 9, len(files), _tails(files, out, 1000))


def _tails(logs: Iterable[tuple[str, str]], out: Path, lines: int) -> Iterator[str]:
    return (_folded(name, tail(out / path, lines, most_bytes=lines * 100)) for name, path in logs)


def _group(group: Group) -> str:
    ids, first = group.ids[:_MOST_IDS], group.first
    ids += [f"and {more} more in results.json"] if (more := len(group.ids) - len(ids)) else []
    is_told = not first.case or first.result.cause is Cause.TESTS_FAILED
    notes = [group.known, *([] if is_told else [first.result.reason]), *first.result.notes]
    pieces = [
        f"<p><b>{_text(group.heading)}</b></p>",
        _block("\n".join(shortened(one, _LONGEST_NAME) for one in ids)),
        _folded("More of the message", group.details).rstrip() if group.details else "",
        f"<p>{'<br/>'.join(_text(shortened(note, _LONGEST_NAME)) for note in notes)}</p>",
        _block(rerun) if (rerun := group.rerun) else "",
    ]
    return f"<div>{''.join(pieces)}</div>\n"


def _cell(text: str) -> str:
    return markdown(shortened(text, _LONGEST_NAME))


def _row(*cells: str) -> str:
    return f"| {' | '.join(map(_cell, cells))} |\n"


def _text(text: str) -> str:
    # No line break, as a blank line would end the HTML block and let Markdown in.
    return html.escape(printable(text)).replace("\n", "&#10;")


def _block(text: str) -> str:
    return f"<pre>{_text(text)}</pre>"


def _folded(name: str, text: str) -> str:
    label = _text(one_line(shortened(name, _LONGEST_NAME)))
    return f"<details><summary>{label}</summary>{_block(text)}</details>\n"
