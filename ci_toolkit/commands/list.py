import click
import msgspec

from ci_toolkit.commands import options
from ci_toolkit.commands.output import print_json, stdout_screen, warn
from ci_toolkit.config import load_config
from ci_toolkit.registry.configured import scan_configured
from ci_toolkit.registry.select import in_suite, of_one_backend, why_skipped
from ci_toolkit.reports.text import columns


@click.command("list")
@click.argument("suite", required=False)
@options.suite_selection
@options.as_json
def command(
    suite: str | None,
    backend: str | None,
    nightly: bool,
    with_nightly: bool,
    labels: str | None,
    strict: bool,
    as_json: bool,
) -> int:
    """List the registrations: all of them, or one suite's.

    \b
    Example:
      ci-toolkit list runtime-1gpu --json
    """
    config = load_config()
    registry = config.settings.registry
    found = scan_configured(config).checked(strict or registry.strict)
    asked = options.labels_asked_for(labels, config)
    for warning in asked.check(found) if asked else ():
        warn(warning)
    if suite is not None:
        found = in_suite(found, suite)
    if backend is not None and found:
        found = of_one_backend(found, backend, f"suite {suite!r}" if suite else "this repository")
    if not with_nightly and (nightly or asked):  # With labels, it lists what `run` would select.
        found = [
            r for r in found if r.nightly == (nightly or config.settings.suite(r.suite).nightly)
        ]
    found = asked.select(found) if asked else found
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
    if_none = "No file is selected." if asked else "No file is registered."
    stdout_screen(is_result=True).lines(columns(rows, "<<><<") or [if_none])
    return 0
