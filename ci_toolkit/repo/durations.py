"""Reads and writes the committed files of durations, which decide the parts.

A suite's or a lane's file has the seconds of each test file. A pipeline's has those of each step.
"""

from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from ci_toolkit.model.config import Seconds
from ci_toolkit.model.errors import InputError, UnknownFormat
from ci_toolkit.model.memory import MemoryProfile
from ci_toolkit.model.test_ids import file_of
from ci_toolkit.repo.reading import read_text

FORMAT = 1
T = TypeVar("T")
Profiles = Mapping[str, list[MemoryProfile]]


class _FileTimes(msgspec.Struct, omit_defaults=True):
    format: int
    files: dict[str, float]
    memory: dict[str, list[MemoryProfile]] = {}
    #: The megabytes of device memory of a lane's large tests, which are named from the root.
    peaks: dict[str, float] = {}


class _StepTimes(msgspec.Struct):
    format: int
    steps: dict[str, Annotated[list[Seconds], msgspec.Meta(max_length=1000)]]


def read_durations(path: Path, suite: str | None = None) -> dict[str, float]:
    """Seconds by file or by test: our own format, either of pytest-split's, or SGLang's model."""
    return {name: max(seconds, 0.0) for name, seconds in _read(path, suite).files.items()}


def read_profiles(path: Path) -> Profiles:
    return _read(path, suite="").memory


def read_peaks(path: Path) -> dict[str, float]:
    return _read(path, suite="").peaks


def is_ours(path: Path) -> bool:
    """Whether the file has our format, or would get it."""
    return not path.exists() or (
        isinstance(content := _decoded(path), dict) and "format" in content
    )


def with_times(
    path: Path,
    seconds: Mapping[str, float],
    profiles: Profiles,
    only: Container[str] | None = None,
    peaks: Mapping[str, float | None] | None = None,
) -> bytes:
    """The file's content with new times, and with the newest profile for each model of device.

    Entries for other files are kept, unless they are not among `only`.
    """
    times: dict[str, float] = {}
    for test, time in read_durations(path).items():
        file = _located(test, only or seconds) or file_of(test)
        times[file] = times.get(file, 0) + time
    times |= seconds
    memory = dict(read_profiles(path))
    for file, new in profiles.items():
        by_age = sorted([*memory.get(file, ()), *new], key=lambda profile: profile.at)
        memory[file] = list({profile.model: profile for profile in by_age}.values())
    files = {file: round(times[file], 3) for file in sorted(times) if only is None or file in only}
    large = {test: mb for test, mb in sorted({**read_peaks(path), **(peaks or {})}.items()) if mb}
    return _encoded(_FileTimes(FORMAT, files, dict(sorted(memory.items())), large))


def with_test_times(path: Path, seconds: Mapping[str, float]) -> bytes:
    """The same in pytest-split's format, which has the seconds of each test."""
    files = set(map(file_of, seconds))
    kept = {name: time for name, time in read_durations(path).items() if name not in files}
    return msgspec.json.format(msgspec.json.encode(kept | dict(seconds), order="sorted"), indent=4)


def read_step_times(path: Path) -> dict[str, list[float]]:
    try:
        return _ours(_decoded(path), _StepTimes, path).steps if path.exists() else {}
    except msgspec.DecodeError as error:
        raise InputError(
            f"{path} is not a pipeline's durations file: {error}. Name a file that only this "
            "pipeline uses, or delete it and write it again with --store-durations."
        ) from error


def with_step_times(path: Path, steps: Mapping[str, list[float]], only: Collection[str]) -> bytes:
    times = {**read_step_times(path), **steps}
    return _encoded(_StepTimes(FORMAT, {id: times[id] for id in sorted(only) if id in times}))


def located(
    durations: Iterable[tuple[str, float]], files: Container[str]
) -> Iterator[tuple[str, str, float]]:
    """The file, the names and the seconds of each entry that belongs to one of `files`."""
    for test, seconds in durations:
        if file := _located(test, files):
            yield file, test.partition("::")[2], seconds


def by_file(durations: Iterable[tuple[str, float]], files: Iterable[str]) -> dict[str, float]:
    totals: dict[str, float] = {}
    for file, _, seconds in located(durations, set(files)):
        totals[file] = totals.get(file, 0) + seconds
    return totals


def _located(test: str, files: Container[str]) -> str | None:
    """pytest's rootdir may lie above the lane's folder, so an entry's path may be longer."""
    parts = file_of(test).split("/")
    suffixes = ("/".join(parts[n:]) for n in range(len(parts)))
    return next((suffix for suffix in suffixes if suffix in files), None)


def _read(path: Path, suite: str | None) -> _FileTimes:
    try:
        content = _decoded(path) if path.exists() else {}
        if isinstance(content, dict) and isinstance(content.get("est"), dict):
            if suite is None:
                raise InputError(
                    f"{path} is a partition model, which only a suite can read and which is "
                    "never written. Name another file."
                )
            content = content["est"].get(suite, {})
        if isinstance(content, dict) and "format" in content:
            return _ours(content, _FileTimes, path)
        if isinstance(content, list):
            content = dict(msgspec.convert(content, list[tuple[str, float]]))
        return _FileTimes(FORMAT, msgspec.convert(content, dict[str, float]))
    except msgspec.DecodeError as error:
        raise InputError(
            f"{path}: {error}. Delete it, and write it again with --store-durations or "
            "update-est-times."
        ) from error


def _decoded(path: Path) -> Any:
    return msgspec.json.decode(read_text(path))


def _ours(content: Any, kind: type[T], path: Path) -> T:
    if isinstance(content, dict) and content.get("format", FORMAT) != FORMAT:
        raise UnknownFormat(path, content["format"])
    return msgspec.convert(content, kind)


def _encoded(content: msgspec.Struct) -> bytes:
    return msgspec.json.format(msgspec.json.encode(content), indent=1) + b"\n"
