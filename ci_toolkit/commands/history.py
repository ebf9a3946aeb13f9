import click

from ci_toolkit.commands.wiring import options
from ci_toolkit.commands.wiring.history import history_of
from ci_toolkit.commands.wiring.output import print_json, stdout_screen
from ci_toolkit.config import load_config
from ci_toolkit.history.trends import costs, trends
from ci_toolkit.reports.text import columns, duration


@click.command("history")
@click.argument("suite", required=False, shell_complete=options.complete_suite)
@click.option("--top", type=click.IntRange(1), default=10, help="Rows in each list.")
@options.as_json
def command(suite: str | None, top: int, as_json: bool) -> int:
    """Show the slowest, flakiest and slowing files of this checkout's runs, and each suite's cost.

    \b
    Example:
      ci-toolkit history runtime-1gpu --top 5
    """
    records = history_of(load_config().root).records([suite] if suite else None)
    jobs, spent = trends(records), costs(records)
    timed = (j for j in jobs if j.recent_s is not None)
    slowest = sorted(timed, key=lambda j: -(j.recent_s or 0))[:top]
    flakiest = sorted((j for j in jobs if j.flakes), key=lambda j: -j.flakes / j.runs)[:top]
    slowing = sorted((j for j in jobs if j.slowing), key=lambda j: -j.slowing)[:top]
    if as_json:
        lists = {"slowest": slowest, "flakiest": flakiest, "slowing": slowing}
        by_job = {name: [job._asdict() for job in listed] for name, listed in lists.items()}
        print_json(by_job | {"suites": [cost._asdict() for cost in spent]})
        return 0
    tables = {
        "slowest": [(duration(j.recent_s or 0), j.suite, j.job) for j in slowest],
        "flakiest": [(f"{j.flakes} of {j.runs} runs", j.suite, j.job) for j in flakiest],
        "slowing": [
            (f"{duration(j.earlier_s or 0)} to {duration(j.recent_s or 0)}", j.suite, j.job)
            for j in slowing
        ],
        "device-hours": [(f"{c.device_hours:.2f}", c.suite, f"in {c.runs} run(s)") for c in spent],
    }
    screen = stdout_screen(is_result=True)
    if not records:
        screen.line(f"No run{f' of {suite}' if suite else ''} is recorded in this checkout yet.")
    for heading, rows in tables.items() if records else ():
        screen.line(heading, "bold")
        for line in columns(rows, "><<") or ["none"]:
            screen.line(f"  {line}")
    return 0
