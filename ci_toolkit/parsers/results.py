"""Reads our own results.json."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from ci_toolkit.model.errors import InputError, UnknownFormat
from ci_toolkit.model.result import RESULTS_FORMAT, Run
from ci_toolkit.parsers.inputs import inputs
from ci_toolkit.parsers.records import ForeignFile, Record, Timing, epoch
from ci_toolkit.parsers.released import upgraded_run
from ci_toolkit.repo.reading import as_utf8

LARGEST = 2**30


class _Header(msgspec.Struct):
    format: object = None
    results: msgspec.Raw = msgspec.Raw()


class RunOfPart(Run, frozen=True, kw_only=True):
    """With the plan left undecoded, since every part of a large run repeats it."""

    planned: msgspec.Raw = msgspec.Raw(b"{}")  # type: ignore[assignment]


R = TypeVar("R", bound=Run)


def load_run(path: Path, kind: type[R]) -> R:
    """The run in a results.json, or in the folder that holds one."""
    for source in inputs(path / "results.json" if path.is_dir() else path):
        return _decode(source.name, as_utf8(source.blocks), kind)
    raise ForeignFile(f"{path} is an empty archive. Name a run's --out folder.")


def read_results(name: str, blocks: Iterable[bytes]) -> Iterator[Record]:
    run = _decode(name, blocks, Run)
    for result in run.results:
        yield from result.reported_cases()
        if result.narrowed or not result.attempts:
            continue
        run_id = result.run_id or run.run_id
        facts = (result.suite, result.measured_on, result.timing_status, run_id)
        at = epoch(run.started)
        if result.file:
            times = (result.duration_s, result.est_time)
            peaks = result.peaks or None
            yield Timing(result.file, *times, *facts, at=at, memory=result.memory, peaks=peaks)
        elif run.kind == "lane":
            files = result.seconds_by_file().items()
            yield from (
                Timing(file, seconds, None, *facts, at=at) for file, seconds in files if file
            )


def _decode(name: str, blocks: Iterable[bytes], kind: type[R]) -> R:
    data = bytearray()
    for block in blocks:
        data += block
        if len(data) > LARGEST:
            raise InputError(f"{name} is over 1 GiB, too large for a results.json. Check the path.")
    try:
        header = msgspec.json.decode(data, type=_Header)
        if not isinstance(header.format, int) or not header.results:
            raise ForeignFile(f"{name} is JSON, but not ci-toolkit's results.json. Name a report.")
        if header.format > RESULTS_FORMAT:
            raise UnknownFormat(name, header.format)
        return upgraded_run(msgspec.json.decode(data, type=kind))
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"{name} is damaged: {error}. Fetch it again.") from error
