"""A committed file of durations, which decides the parts of a lane or a suite."""

from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import Path

import msgspec

from ci_toolkit.model.errors import InputError, UnknownFormat
from ci_toolkit.model.memory import Figure
from ci_toolkit.repo.reading import read_text

FORMAT = 1


class _Ours(msgspec.Struct, omit_defaults=True):
    format: int
    files: dict[str, float]
    memory: dict[str, list[Figure]] = {}


def read_durations(path: Path, suite: str | None = None) -> dict[str, float]:
    """Seconds by file or by test: our own format, either of pytest-split's, or SGLang's model."""
    if not path.exists():
        return {}
    try:
        content = msgspec.json.decode(read_text(path))
        if isinstance(content, dict) and isinstance(content.get("est"), dict):
            if suite is None:
                raise InputError(
                    f"{path} is a partition model, which only a suite can read and which is "
                    "never written. Name another file."
                )
            content = content["est"].get(suite, {})
        if isinstance(content, dict) and "format" in content:
            if content["format"] != FORMAT:
                raise UnknownFormat(path, content["format"])
            content = msgspec.convert(content, _Ours).files
        if isinstance(content, list):
            content = dict(msgspec.convert(content, list[tuple[str, float]]))
        return {k: max(v, 0.0) for k, v in msgspec.convert(content, dict[str, float]).items()}
    except msgspec.DecodeError as error:
        raise InputError(
            f"{path}: {error}. Delete it, and write it again with --store-durations or "
            "update-est-times."
        ) from error


def read_figures(path: Path) -> dict[str, list[Figure]]:
    """The memory figures by file. Errors are ignored here, since `read_durations` reports them."""
    try:
        return msgspec.json.decode(read_text(path), type=_Ours).memory if path.exists() else {}
    except (msgspec.DecodeError, InputError):
        return {}


def located(
    durations: Iterable[tuple[str, float]], files: Container[str]
) -> Iterator[tuple[str, str, float]]:
    """Each entry's file, names and seconds. pytest's rootdir may lie above the lane's folder."""
    for test, seconds in durations:
        path, _, names = test.partition("::")
        parts = path.split("/")
        suffixes = ("/".join(parts[n:]) for n in range(len(parts)))
        if file := next((suffix for suffix in suffixes if suffix in files), None):
            yield file, names, seconds


def by_file(durations: Iterable[tuple[str, float]], files: Iterable[str]) -> dict[str, float]:
    totals: dict[str, float] = {}
    for file, _, seconds in located(durations, set(files)):
        totals[file] = totals.get(file, 0) + seconds
    return totals


def encode_durations(
    seconds: Mapping[str, float], figures: Mapping[str, list[Figure]] | None = None
) -> bytes:
    files = {file: round(seconds[file], 3) for file in sorted(seconds)}
    content = _Ours(FORMAT, files, dict(sorted((figures or {}).items())))
    return msgspec.json.format(msgspec.json.encode(content), indent=1) + b"\n"
