import click

from ci_toolkit.commands.wiring import options
from ci_toolkit.commands.wiring.history import history_of
from ci_toolkit.commands.wiring.output import print_json, stdout_screen
from ci_toolkit.config import load_config
from ci_toolkit.history.trends import costs, flaky_tests, largest_files, recovered_tests, trends
from ci_toolkit.inside.probing.id_patterns import matcher
from ci_toolkit.kinds.suites.packing_savings import packing_savings
from ci_toolkit.reports.text import columns, duration


@click.command("history")
@click.argument("suite", required=False, shell_complete=options.complete_suite)
@click.option("--top", type=click.IntRange(1), default=10, help="The number of rows in each list.")
@options.as_json
def command(suite: str | None, top: int, as_json: bool) -> int:
    """Show the slow, flaky and slowing files and tests of this checkout, and each suite's cost.

    \b
    Example:
      ci-toolkit history runtime-1gpu --top 5
    """
    config = load_config()
    history = history_of(config.root)
    records = history.records([suite] if suite else None)
    outcomes = {
        key: own for key, own in history.test_outcomes().items() if suite in (None, key.suite)
    }
    quarantined = matcher(tuple(entry.test for entry in config.settings.quarantine))
    flaky = flaky_tests(outcomes)[:top]
    recovered = [trend for trend in recovered_tests(outcomes) if quarantined(trend.test)][:top]
    held = [run for run in history.device_time() if suite in (None, run.suite)]
    jobs, spent = trends(records), costs(records, held)
    timed = (j for j in jobs if j.recent_s is not None)
    slowest = sorted(timed, key=lambda j: -(j.recent_s or 0))[:top]
    flakiest = sorted((j for j in jobs if j.flakes), key=lambda j: -j.flakes / j.runs)[:top]
    slowing = sorted((j for j in jobs if j.slowing), key=lambda j: -j.slowing)[:top]
    figures = {key: own for key, own in history.figures().items() if suite in (None, key.suite)}
    largest = largest_files(figures)[:top]
    savings = packing_savings(figures, records, history.shared_runs(), config.settings)
    if as_json:
        lists = {"slowest": slowest, "flakiest": flakiest, "slowing": slowing}
        by_job = {name: [job._asdict() for job in listed] for name, listed in lists.items()}
        tests = {"flaky_tests": flaky, "passing_in_quarantine": recovered}
        by_job["largest"] = [file._asdict() for file in largest]
        by_job["packing"] = [saving._asdict() for saving in savings]
        by_job |= {name: [test._asdict() for test in listed] for name, listed in tests.items()}
        by_job["suites"] = [
            {"suite": c.suite, "runs": c.runs, "device_hours": c.device_hours} for c in spent
        ]
        print_json(by_job | {"since": {cost.suite: cost.since for cost in spent}})
        return 0
    tables = {
        "slowest": [(duration(j.recent_s or 0), j.suite, j.job) for j in slowest],
        "flakiest": [(f"{j.flakes} of {j.runs} runs", j.suite, j.job) for j in flakiest],
        "flaky tests": [(f"{t.times} time(s)", t.suite, t.test) for t in flaky],
        "passing in quarantine": [(f"{t.times} in a row", t.suite, t.test) for t in recovered],
        "slowing": [
            (f"{duration(j.earlier_s or 0)} to {duration(j.recent_s or 0)}", j.suite, j.job)
            for j in slowing
        ],
        "device-hours": [
            (f"{c.device_hours:.2f}", c.suite, f"in {c.runs} run(s) since {c.since}") for c in spent
        ],
    }
    if largest:
        tables["largest"] = [
            (f"{f.peak_mb:.0f} MB", f.suite, f"{f.job} on {f.model}") for f in largest
        ]
        tables["packing on one device, if sharers do not slow each other"] = [
            (
                f"{duration(s.alone_s)} to {duration(s.packed_s)}",
                s.suite,
                f"{s.files} file(s) on {s.model}",
            )
            for s in savings
        ]
    screen = stdout_screen(is_result=True)
    if not (records or outcomes):
        screen.line(f"No run{f' of {suite}' if suite else ''} is recorded in this checkout yet.")
    for heading, rows in tables.items() if records or outcomes else ():
        screen.line(heading, "bold")
        screen.lines(columns(rows, "><<") or ["none"], "  ")
    return 0
