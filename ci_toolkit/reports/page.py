"""The HTML report: one file that loads nothing. The template escapes all that a run gives."""

import base64
import hashlib
from collections import Counter
from pathlib import Path

import jinja2

from ci_toolkit.model.result import Result, Run, Status
from ci_toolkit.repo.reading import tail
from ci_toolkit.reports import charts
from ci_toolkit.reports.groups import groups_of, may_gain_from_triage
from ci_toolkit.reports.hours import time_lines
from ci_toolkit.reports.text import duration, printable, tally, tally_of_tests, title

_ASSETS = Path(__file__).with_name("assets")
_MOST_TAILS = 200
_MOST_MISSES = 8


def render_page(run: Run, out: Path) -> str:
    def log_tail(log: str | None) -> str:
        return tail(out / log, 60, most_bytes=12_000) if log else ""

    def worst_first(entry: tuple[int, Result]) -> tuple[bool, bool, float]:
        return entry[1].status.green, not entry[1].status.at_fault, -entry[1].duration_s

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_ASSETS),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters["duration"] = duration
    script = (_ASSETS / "report.js").read_text("utf-8")
    points, axis = charts.scatter(run.results)
    numbered = sorted(enumerate(run.results), key=worst_first)
    groups = groups_of(run)
    return environment.get_template("report.html").render(
        run=run,
        title=title(run),
        tally=tally(run.results),
        tests=tally_of_tests(run.results),
        rows=[_row(n, r) for n, r in numbered],
        distinct_points={(round(p.x * 2), round(p.y * 2)): p for p in points}.values(),
        groups=groups,
        groups_in=Counter(result.id for group in groups for result in group.results),
        suggests_triage=may_gain_from_triage(run, groups),
        numbers={r.id: n for n, r in numbered},
        time_lines=list(time_lines(run)),
        flaky=[(n, r) for n, r in numbered if r.status is Status.FLAKY],
        quarantined=[(n, r) for n, r in numbered if r.status is Status.QUARANTINED],
        with_artifacts=[r for r in run.results if r.artifacts],
        most_tails=_MOST_TAILS,
        log_tail=log_tail,
        timeline=charts.timeline(run),
        points=points,
        axis=axis,
        misses=sorted((p.result for p in points), key=lambda r: -abs(r.duration_s - r.est_time))[
            :_MOST_MISSES
        ],
        statuses=[status for status in Status if any(r.status is status for r in run.results)],
        style=(_ASSETS / "report.css").read_text("utf-8"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _row(number: int, result: Result) -> tuple[int, list[str], float, float]:
    """For the table, which the page's script builds: its number, its cells, and its two times."""
    where = (result.part, result.host, result.backend, ",".join(result.devices))
    cells = [
        printable(result.id),
        result.status.value,
        duration(result.duration_s) if result.attempts else "",
        duration(result.est_time) if result.est_time else "",
        " ".join(filter(None, where)),
        printable(result.reason),
    ]
    return number, cells, result.duration_s, result.est_time
