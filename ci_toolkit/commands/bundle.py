import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from ci_toolkit.bundle import Entry, list_entries, write_zip
from ci_toolkit.commands import options
from ci_toolkit.commands.output import stdout_screen
from ci_toolkit.config import load_config
from ci_toolkit.model.config import Bundle, BundleFile, Config
from ci_toolkit.model.errors import InputError, named

flags: Callable[[Any], Any] = options.together(
    click.option("--test", "variant", help="The variant to pack, or all."),
    click.option(
        "--set",
        "assignments",
        multiple=True,
        metavar="KEY=VALUE",
        help="Give the value for <<KEY>>.",
    ),
    click.option("--pkg-dir", metavar="DIR", help="The same as --set PKG_DIR=DIR."),
    click.option("--model-url", metavar="URL", help="The same as --set MODEL_URL=URL."),
)


@click.command("bundle")
@click.argument("name", required=False)
@click.option("--results", type=Path, metavar="DIR", help="Pack a run's results and logs instead.")
@click.option("--out", type=Path, metavar="FILE", required=True, help="The zip to write.")
@flags
@options.dry_run
def command(name: str | None, results: Path | None, out: Path, dry_run: bool, **chosen: Any) -> int:
    """Pack a build with its tests as a zip that is the same for the same input.

    \b
    Example:
      ci-toolkit bundle phone --test bench --set MODEL_URL=... --out phone.zip
    """
    if name and not results:
        entries = entries_of(load_config(), name, out, **chosen)
    elif results and not name and (results / "results.json").is_file():
        whole = Bundle(files=(BundleFile(source=".", to=""),))
        entries = list_entries(whole, results.absolute(), None, {}, out)
    else:
        raise InputError("name a bundle, or give --results a folder that has a results.json.")
    screen = stdout_screen()
    if dry_run:
        screen.lines(f"{entry.size:>12}  {entry.path}" for entry in entries)
    else:
        pack(entries, out)
        screen.line(f"wrote {out}: {len(entries)} file(s), {out.stat().st_size / 1e6:.1f} MB")
    return 0


def entries_of(
    config: Config,
    name: str,
    out: Path | None,
    variant: str | None,
    assignments: Sequence[str],
    pkg_dir: str | None,
    model_url: str | None,
) -> list[Entry]:
    if any("=" not in assignment for assignment in assignments):
        raise InputError("--set takes KEY=VALUE.")
    values = dict(assignment.split("=", 1) for assignment in assignments)
    old = {"PKG_DIR": pkg_dir and os.path.abspath(pkg_dir), "MODEL_URL": model_url}
    values |= {key: value for key, value in old.items() if value}
    return list_entries(
        named("bundle", name, config.settings.bundles), config.root, variant, values, out
    )


def pack(entries: Sequence[Entry], out: Path) -> None:
    total = sum(entry.size for entry in entries)
    bar: Any = click.progressbar(
        length=total, label=f"packing {total / 1e6:.1f} MB", file=sys.stderr
    )
    with bar:
        write_zip(entries, out, bar.update)
