"""Tells each input's format from its content, and hands it to its parser."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from ci_toolkit.model.result import Case, Counts
from ci_toolkit.parsers.inputs import inputs
from ci_toolkit.parsers.junit import read_junit
from ci_toolkit.parsers.log import read_log
from ci_toolkit.parsers.records import ForeignFile, Record, Timing
from ci_toolkit.parsers.results import read_results
from ci_toolkit.repo.reading import as_utf8

_XML = re.compile(rb"[\xef\xbb\xbf\xfe\xff]*\s*<(?:\?xml|!--|!DOCTYPE|(?:\w+:)?test(?:suite|case))")
_RESULTS = re.compile(rb'\s*\{(?=.*"(?:format|run_id|results)"\s*:)\s*"', re.S)
#: In GitHub's log archives: "3_job name.txt", or "job name/3_step name.txt".
_STEP_LOG = re.compile(r"([^/:]+)/\d+_[^/]*\.txt$")
_JOB_LOG = re.compile(r"(?:^|[/:])(?:\d+_)?([^/:]+?)(?:\.txt|\.log)?(?:\.gz)?$", re.I)


class Parsed(Struct, frozen=True):
    counts: Counts
    cases: list[Case]
    timings: list[Timing]


def parse(*paths: str | Path) -> Parsed:
    """Everything in the given reports, logs, archives and folders."""
    records = list(read_records(map(Path, paths)))
    cases = [record for record in records if isinstance(record, Case)]
    counts = sum((record for record in records if isinstance(record, Counts)), Counts.of(cases))
    return Parsed(counts, cases, [record for record in records if isinstance(record, Timing)])


def read_records(
    paths: Iterable[Path], passed_over: Callable[[str], None] = lambda name: None
) -> Iterator[Record]:
    """As `parse`, a record at a time. In a folder or archive, other files are passed over."""
    seen = set()
    for path in paths:
        recognised = False
        for source in inputs(path):
            if (identity := Path(source.name).resolve()) in seen:
                recognised = True
                continue
            try:
                for record in read_stream(source.name, source.blocks):
                    if isinstance(record, Timing):
                        job = record.job or _job_of(source.name)
                        record = replace(record, job=job, modified=source.modified)
                    yield record
            except ForeignFile:
                if not source.found:
                    raise
                passed_over(source.name)
            else:
                recognised = True
                seen.add(identity)
        if not recognised:
            raise ForeignFile(f"{path} holds no test report or log. Name one that does.")


def read_stream(name: str, blocks: Iterable[bytes]) -> Iterator[Record]:
    start, rest = _peek(blocks)
    # XML may state its own encoding, so its parser gets the bytes. In UTF-16 every other one is 0.
    if _XML.match(start.replace(b"\0", b"")):
        return read_junit(name, rest)
    head, whole = _peek(as_utf8(rest))
    if _RESULTS.match(head[:4096]) and not re.match(rb"[^\n]*\}\r?\n\s*\S", head):
        return read_results(name, whole)
    return read_log(name, whole)


def _peek(blocks: Iterable[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """The first block, and the whole stream."""
    rest = iter(blocks)
    first = next(rest, b"")
    return first, chain([first], rest)


def _job_of(name: str) -> str | None:
    found = _STEP_LOG.search(name) if ".zip:" in name else None
    found = found or _JOB_LOG.search(name)
    return found[1] if found else None
