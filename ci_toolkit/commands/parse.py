import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import click
import msgspec

from ci_toolkit.commands import options
from ci_toolkit.commands.output import say, stdout_screen
from ci_toolkit.model.result import Case, Counts
from ci_toolkit.parsers import Record, Timing, read_records


@click.command("parse")
@click.argument("files", nargs=-1, required=True, type=Path)
@options.as_json
def command(files: tuple[Path, ...], as_json: bool) -> int:
    """Read JUnit XML, pytest and unittest output, timing lines and results.json.

    Folders, .gz and .zip are read too. The exit status says whether the files could be read, not
    whether their tests passed.

    \b
    Example:
      ci-toolkit parse reports/ job.log.gz --json
    """
    records = read_records(files, lambda name: say(f"passed over {name}: no test results in it"))
    (_as_json if as_json else _as_text)(records)
    return 0


def _counted(records: Iterator[Record], tally: Counter[str]) -> Iterator[Case | Timing]:
    """Adds every test to `tally`, and passes on the cases and timings."""
    for record in records:
        if isinstance(record, Counts):
            tally.update(msgspec.structs.asdict(record))
            continue
        if isinstance(record, Case):
            tally[record.status] += 1
        yield record


def _as_text(records: Iterator[Record]) -> None:
    screen, tally = stdout_screen(is_result=True), Counter[str]()
    for record in _counted(records, tally):
        if isinstance(record, Timing):
            screen.line(f"{record.elapsed:>8g}s {record.file}")
        elif record.red:
            first_line = record.message.partition("\n")[0][:200]
            screen.line(
                f"{record.status:<9} {record.id}{': ' if first_line else ''}{first_line}", "red"
            )
    screen.line(str(Counts(**tally)) or "no tests", "bold")


def _as_json(records: Iterator[Record]) -> None:
    """Through temporary files, so that memory stays flat and an error leaves no half of a JSON."""
    tally, encode, out = Counter[str](), msgspec.json.Encoder().encode, sys.stdout.buffer
    with tempfile.TemporaryFile() as cases, tempfile.TemporaryFile() as timings:
        for record in _counted(records, tally):
            if isinstance(record, Case):
                cases.write(b",\n" + encode(record))
            else:
                fields = msgspec.structs.asdict(record)
                del fields["modified"]
                fields = {k: v for k, v in fields.items() if v or k not in ("memory", "peaks")}
                timings.write(b",\n" + encode(fields))
        out.write(b'{"counts": ' + encode(Counts(**tally)))
        for name, listed in ((b"cases", cases), (b"timings", timings)):
            out.write(b',\n"%s": [' % name)
            listed.seek(1)
            shutil.copyfileobj(listed, out)
            out.write(b"]")
        out.write(b"}\n")
        out.flush()
