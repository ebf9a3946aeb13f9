import click
import msgspec

from ci_toolkit.commands.wiring import options
from ci_toolkit.commands.wiring.output import print_json, stdout_screen
from ci_toolkit.config import load_config
from ci_toolkit.registry.configured import scan_configured
from ci_toolkit.registry.select import in_suite, of_one_backend, why_skipped
from ci_toolkit.reports.text import columns


@click.command("list")
@click.argument("suite", required=False)
@options.suite_selection
@options.as_json
def command(
    suite: str | None, backend: str | None, nightly: bool, strict: bool, as_json: bool
) -> int:
    """List the registrations: all of them, or one suite's.

    \b
    Example:
      ci-toolkit list runtime-1gpu --json
    """
    config = load_config()
    registry = config.settings.registry
    found = scan_configured(config).checked(strict or registry.strict)
    if suite is not None:
        found = in_suite(found, suite)
    if backend is not None and found:
        found = of_one_backend(found, backend, f"suite {suite!r}" if suite else "this repository")
    found = [registration for registration in found if registration.nightly or not nightly]
    if as_json:
        entries = map(msgspec.structs.asdict, found)
        print_json([{k: v for k, v in entry.items() if k != "spans"} for entry in entries])
        return 0
    rows = [
        (
            r.suite or "-",
            r.backend,
            f"{r.est_time:g}s",
            f"{r.file}:{r.line}",
            skip.text if (skip := why_skipped(r)) else "nightly" if r.nightly else "",
        )
        for r in sorted(found, key=lambda r: (r.suite, r.backend, r.file))
    ]
    screen = stdout_screen(is_result=True)
    for line in columns(rows, "<<><<") or ["No file is registered."]:
        screen.line(line)
    return 0
