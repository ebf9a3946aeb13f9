"""Reads a text log: timing lines, pytest and unittest, with or without a CI's decoration."""

import re
from collections.abc import Iterable, Iterator

from ci_toolkit.parsers.old_runner_text import OldRunnerText
from ci_toolkit.parsers.pytest_text import PytestText
from ci_toolkit.parsers.records import ForeignFile, Record, Timing, epoch
from ci_toolkit.parsers.unittest_text import UnittestText

LONGEST_LINE = 64 * 1024
_COLOUR = re.compile(rb"\x1b\[[0-9;?]*[ -/]*[@-~]")
#: `gh run view --log` puts the job and the step before GitHub's own timestamp.
#: Buildkite puts its own in brackets, or in an escape sequence that may stand anywhere in a line.
_DECORATION = re.compile(r"(?:([^\t]*)\t[^\t]*\t)?\ufeff?\[?(\d{4}-\d\d-\d\dT[\d:.]+Z)\]? ?")
_BUILDKITE_TIME = re.compile(r"\x1b_bk;t=(\d{1,15})\x07")
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_TIMING = re.compile(rf"filename=({_QUOTED}), (?:shared_)?elapsed=(\d{{1,9}}(?:\.\d+)?),(.*)")
_FIELD = re.compile(rf"(\w+)=({_QUOTED}|\d{{1,9}}(?:\.\d+)?)")
_TIMING_CUES = (b"filename=", *OldRunnerText.CUES)
#: Only lines that hold one of these are decoded, which is what makes a gigabyte quick.
_CUES = (*_TIMING_CUES, *PytestText.CUES, *UnittestText.CUES)


def read_log(name: str, blocks: Iterable[bytes]) -> Iterator[Record]:
    readers = (PytestText(), UnittestText())
    runner, timed = OldRunnerText(), False
    for job, stamp, line in _lines(blocks, _CUES):
        if timing := _timing(line, job, stamp):
            timed = True
            yield from runner.add(timing)
        else:
            runner.read(line)
            for reader in readers:
                yield from reader.read(line)
    yield from runner.finish()
    for reader in readers:
        yield from reader.finish()
    if not timed and not any(reader.recognised for reader in readers):
        raise ForeignFile(
            f"{name} holds no test results: it is not JUnit XML, results.json, or a log with "
            "pytest, unittest or timing lines. Check that it is the right file, and complete."
        )


def read_timings(blocks: Iterable[bytes]) -> Iterator[Timing]:
    """A log's timing lines alone."""
    runner = OldRunnerText()
    for job, stamp, line in _lines(blocks, _TIMING_CUES):
        if timing := _timing(line, job, stamp):
            yield from runner.add(timing)
        else:
            runner.read(line)
    yield from runner.finish()


def _lines(
    blocks: Iterable[bytes], cues: tuple[bytes, ...]
) -> Iterator[tuple[str | None, float | str | None, str]]:
    """(job, timestamp, text) of each line with a cue."""
    for lines in _whole_lines(blocks):
        spans = set()
        for cue in cues:
            end = 0
            while (at := lines.find(cue, end)) >= 0:
                end = lines.find(b"\n", at + len(cue) - 1) + 1
                spans.add((lines.rfind(b"\n", 0, at) + 1, end))
        for start, end in sorted(spans):
            line = lines[max(start, end - LONGEST_LINE) : end].decode(errors="replace")
            hidden = _BUILDKITE_TIME.search(line) if "\x1b" in line else None
            line = (_BUILDKITE_TIME.sub("", line) if hidden else line).rstrip()
            if decorated := _DECORATION.match(line):
                yield decorated[1], decorated[2], line[decorated.end() :]
            else:
                yield None, int(hidden[1]) / 1000 if hidden else None, line


def _whole_lines(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Whole lines, without colour. Of an endless line, only its end is kept."""
    held = b""
    for block in blocks:
        text = held + (
            block.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in block else block
        )
        cut = text.rfind(b"\n") + 1
        held = text[cut:][-LONGEST_LINE:]
        yield _COLOUR.sub(b"", text[:cut])
    yield _COLOUR.sub(b"", held) + b"\n"


def _timing(line: str, job: str | None, stamp: float | str | None) -> Timing | None:
    found = _TIMING.search(line) if "filename=" in line else None
    if not found:
        return None
    fields = {name: _unquoted(value) for name, value in _FIELD.findall(found[3])}
    estimate = fields.get("estimated_time", "")
    run = fields.get("run")
    return Timing(
        _unquoted(found[1]),
        float(found[2]),
        float(estimate) if re.fullmatch(r"\d+(\.\d+)?", estimate) else None,
        fields.get("suite"),
        fields.get("backend"),
        fields.get("status"),
        run,
        job,
        # Our run ids begin with their time.
        (stamp if isinstance(stamp, float) else epoch(stamp))
        or epoch((run or "").partition("-")[0]),
    )


def _unquoted(value: str) -> str:
    return re.sub(r"\\(.)", r"\1", value[1:-1]) if value[0] in "'\"" else value
