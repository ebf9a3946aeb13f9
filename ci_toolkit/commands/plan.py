import click

from ci_toolkit.commands import options
from ci_toolkit.commands.execution import stdout_screen
from ci_toolkit.config import load_config
from ci_toolkit.registry.select import skip_reason
from ci_toolkit.reports.text import columns, duration
from ci_toolkit.suites.choose import Wanted, choose


@click.command("plan")
@click.argument("suite")
@click.option("--parts", type=int, default=1, help="The number of parts.")
@options.suite_selection
@options.as_json
def command(
    suite: str, parts: int, backend: str | None, nightly: bool, strict: bool, as_json: bool
) -> int:
    """Show how a suite splits into parts. The split is the same on every host.

    \b
    Example:
      ci-toolkit plan runtime-1gpu --parts 4
    """
    chosen = choose(
        load_config(), Wanted(suites=[suite], backend=backend, nightly=nightly, strict=strict)
    )
    plan = chosen.plan(parts)
    if as_json:
        listed = [
            {"part": name, "est_time": plan.est_times[name], "files": ids}
            for name, ids in plan.parts.items()
        ]
        options.print_json({"plan": plan.fingerprint, "parts": listed})
        return 0
    screen = stdout_screen()
    screen.line(f"{chosen.name}, plan {plan.fingerprint}", "bold")
    for name, ids in plan.parts.items():
        screen.line(f"part {name}: {len(ids)} file(s), {duration(plan.est_times[name])} estimated")
        files = [chosen.by_id[id] for id in ids]
        rows = [(f"{r.est_time:g}s", r.file, skip_reason(r, None) or "") for r in files]
        for line in columns(rows, "><<"):
            screen.line(f"  {line}")
    for note in chosen.notes:
        screen.line(note)
    return 0
