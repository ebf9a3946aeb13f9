import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from typing import Any

import click
import tomli_w

from ci_toolkit.commands import options
from ci_toolkit.commands.output import print_json, stdout_screen
from ci_toolkit.commands.running.history import history_of
from ci_toolkit.config import load_config
from ci_toolkit.history import History, by_test
from ci_toolkit.history.hours import Hours
from ci_toolkit.history.outcomes import RunOfTests
from ci_toolkit.history.trends import (
    TestTrend,
    costs,
    flaky_tests,
    largest_files,
    recovered_tests,
    trends,
)
from ci_toolkit.inside.probing.id_patterns import matcher
from ci_toolkit.model.config import Config
from ci_toolkit.model.errors import InputError
from ci_toolkit.model.result import timestamp
from ci_toolkit.reports.history import BY, tables_of
from ci_toolkit.reports.hours import hours_lines
from ci_toolkit.reports.text import columns
from ci_toolkit.suites.packing_savings import packing_savings

_IN_PYPROJECT = "tool.ci-toolkit.quarantine"
_HOURS = {"h": 1, "d": 24, "w": 168}
#: A quarantine that has no end is forgotten.
_QUARANTINE = timedelta(days=30)


@click.command("history")
@click.argument("suite", required=False, shell_complete=options.complete_suite)
@click.argument("more_paths", nargs=-1, type=Path, metavar="")
@click.option(
    *("--from", "paths"),
    multiple=True,
    type=Path,
    metavar="DIR...",
    help="Read the results in these folders instead.",
)
@click.option("--github", is_flag=True, help="Read the results that the workflow has uploaded.")
@click.option("--since", metavar="AGE", help="Count only newer runs, as in 7d, 12h or 2026-01-31.")
@click.option("--by", type=click.Choice(list(BY)), help="Show only the lists with such rows.")
@click.option("--top", type=click.IntRange(1), default=10, help="The number of rows in each list.")
@options.as_json
def command(
    suite: str | None,
    more_paths: tuple[Path, ...],
    paths: tuple[Path, ...],
    github: bool,
    since: str | None,
    by: str | None,
    top: int,
    as_json: bool,
) -> int:
    """Show the slow, flaky and failing tests, the devices' records, and each suite's cost.

    \b
    Example:
      ci-toolkit history --github --since 7d
    """
    config, start = load_config(), _start_of(since)
    if paths and suite and _has_results(Path(suite)):
        paths, suite = (*paths, Path(suite)), None
    if (more_paths and not paths) or (paths and github):
        raise InputError("give one suite at most, and either --from DIR... or --github.")
    if paths or github:
        from ci_toolkit.commands.running.history_sources import from_folders, from_github

        folders = [*paths, *more_paths]
        history = from_github(config, start) if github else from_folders(folders, config.root)
    else:
        history = history_of(config.root)
    runs = history.runs_by_test([suite] if suite else None, start)
    lists = _lists(history, runs, config, suite, start, top)
    hours = sum((run.hours for run in runs if run.hours), Hours())
    entries = _quarantine_entries(lists["flaky_tests"], config)
    if as_json:
        found: dict[str, Any] = {k: [row._asdict() for row in rows] for k, rows in lists.items()}
        found["since"] = {row["suite"]: row.pop("since") for row in found["suites"]}
        print_json(found | {"quarantine": entries, "hours": hours})
        return 0
    screen = stdout_screen(is_result=True)
    if not any(lists.values()):
        where = "was found" if paths or github or since else "is recorded in this checkout yet"
        screen.line(f"No run{f' of {suite}' if suite else ''} {where}.")
        return 0
    for heading, rows in tables_of(lists, by).items():
        screen.line(heading, "bold")
        screen.lines(columns(rows, "><<"), "  ")
    if entries and by in (None, "test"):
        screen.line("to quarantine the flaky tests, add this to the config", "bold")
        name = "quarantine" if not config.file or config.file.name == "ci.toml" else _IN_PYPROJECT
        for entry in entries:
            screen.lines([f"[[{name}]]", *tomli_w.dumps(entry).splitlines()])
    if hours.split.total_s and by != "test":
        screen.line("where the hours go", "bold")
        screen.lines(hours_lines(hours, by_event=True), "  ")
    return 0


def _lists(
    history: History,
    runs: Sequence[RunOfTests],
    config: Config,
    suite: str | None,
    since: str,
    top: int,
) -> dict[str, Sequence[Any]]:
    """By their keys in --json."""
    suites = [suite] if suite else None
    records = {
        key: recent
        for key, own in history.records(suites).items()
        if (recent := [record for record in own if record.started >= since])
    }
    outcomes = {
        k: own for k, own in history.test_outcomes(since).items() if suite in (None, k.suite)
    }
    held = [r for r in history.device_time() if suite in (None, r.suite) and r.started >= since]
    figures = {key: own for key, own in history.figures().items() if suite in (None, key.suite)}
    contradicted = by_test.contradictions(runs)
    jobs, quarantined = trends(records, contradicted.jobs), _quarantined(config)
    ranked: dict[str, Sequence[Any]] = {
        "slowest": sorted(
            (j for j in jobs if j.recent_s is not None), key=lambda j: -(j.recent_s or 0)
        ),
        "flakiest": sorted((j for j in jobs if j.flakes), key=lambda j: -j.flakes / j.runs),
        "slowing": sorted((j for j in jobs if j.slowing), key=lambda j: -j.slowing),
        "largest": largest_files(figures),
        "flaky_tests": flaky_tests(outcomes, contradicted.tests),
        "passing_in_quarantine": [t for t in recovered_tests(outcomes) if quarantined(t.test)],
        "slowest_tests": by_test.slowest(runs),
        "failing_tests": by_test.most_failing(runs),
        "always_skipped": by_test.always_skipped(runs),
    }
    return {name: rows[:top] for name, rows in ranked.items()} | {
        "packing": packing_savings(figures, records, history.shared_runs(), config.settings),
        "suites": costs(records, held),
        "devices": by_test.by_device(runs),
    }


def _quarantined(config: Config) -> Callable[[str], object]:
    return matcher(tuple(entry.test for entry in config.settings.quarantine))


def _quarantine_entries(flaky: Sequence[TestTrend], config: Config) -> list[dict[str, object]]:
    until, is_listed = datetime.now(UTC).date() + _QUARANTINE, _quarantined(config)
    times = {trend.test: trend.times for trend in reversed(flaky) if not is_listed(trend.test)}
    return [
        {"test": test, "reason": f"flaky in {count} run(s)", "until": until}
        for test, count in reversed(times.items())
    ]


def _has_results(path: Path) -> bool:
    """A suite may well have the name of a folder."""
    return path.is_file() or any(path.rglob("results.json"))


def _start_of(since: str | None) -> str:
    if not since:
        return ""
    if age := re.fullmatch(r"(\d{1,4})([hdw])", since):
        return timestamp(datetime.now(UTC) - timedelta(hours=int(age[1]) * _HOURS[age[2]]))
    with suppress(ValueError):
        return date.fromisoformat(since).isoformat()
    raise InputError(f"--since takes an age such as 12h, 7d or 2w, or a date, not {since!r}.")
