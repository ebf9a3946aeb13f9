import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import click
import msgspec

from ci_toolkit.commands.wiring import options
from ci_toolkit.commands.wiring.output import say, stdout_screen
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


class _Tally:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def over(self, records: Iterator[Record]) -> Iterator[Case | Timing]:
        for record in records:
            if isinstance(record, Counts):
                self._counts.update(msgspec.structs.asdict(record))
                continue
            if isinstance(record, Case):
                self._counts[record.status] += 1
            yield record

    @property
    def counts(self) -> Counts:
        return Counts(**self._counts)


def _as_text(records: Iterator[Record]) -> None:
    screen, tally = stdout_screen(is_result=True), _Tally()
    for record in tally.over(records):
        if isinstance(record, Timing):
            screen.line(f"{record.elapsed:>8g}s {record.file}")
        elif record.red:
            first_line = record.message.partition("\n")[0][:200]
            screen.line(
                f"{record.status:<9} {record.id}{': ' if first_line else ''}{first_line}", "red"
            )
    screen.line(str(tally.counts) or "no tests", "bold")


def _as_json(records: Iterator[Record]) -> None:
    """Through temporary files, so that memory stays flat and an error leaves no half of a JSON."""
    tally, encode, out = _Tally(), msgspec.json.Encoder().encode, sys.stdout.buffer
    with tempfile.TemporaryFile() as cases, tempfile.TemporaryFile() as timings:
        for record in tally.over(records):
            if isinstance(record, Case):
                cases.write(b",\n" + encode(record))
            else:
                fields = msgspec.structs.asdict(record)
                del fields["modified"]
                timings.write(b",\n" + encode(fields))
        out.write(b'{"counts": ' + encode(tally.counts))
        for name, listed in ((b"cases", cases), (b"timings", timings)):
            out.write(b',\n"%s": [' % name)
            listed.seek(1)
            shutil.copyfileobj(listed, out)
            out.write(b"]")
        out.write(b"}\n")
        out.flush()
