"""Reads what a test asks of the devices from its marks and its fixtures."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from ci_toolkit.inside.probing import record


def register(config: Any) -> None:
    lines = ["devices(count): it needs this many devices.", "serial: it has its device to itself."]
    lines += (f"{name}: it needs {count} devices." for name, count in record.settings.device_marks)
    known = {line.split(":")[0].split("(")[0].strip() for line in config.getini("markers")}
    for line in lines:
        if line.split(":")[0].split("(")[0] not in known:
            config.addinivalue_line("markers", line)


def needs_of(items: Sequence[Any]) -> list[tuple[int, int, bool]]:
    """For each test that asks for anything: its position, its devices, and whether it is serial."""
    own, found = dict(record.settings.device_marks), []
    for position, item in enumerate(items):
        marks = list(item.iter_markers())
        count = max(_counts(marks, own), default=0) if marks else 0
        is_serial = "benchmark" in getattr(item, "fixturenames", ()) and _measures(item.config)
        if (is_serial := is_serial or any(mark.name == "serial" for mark in marks)) or count > 1:
            found.append((position, count, is_serial))
    return found


def skipped_among(items: Sequence[Any]) -> list[int]:
    return [position for position, item in enumerate(items) if item.get_closest_marker("skip")]


def has_chosen(item: Any) -> bool:
    """Whether a mark says how many devices the test gets."""
    return any(_counts(list(item.iter_markers()), dict(record.settings.device_marks)))


def _measures(config: Any) -> bool:
    return not getattr(getattr(config, "_benchmarksession", None), "disabled", True)


def _counts(marks: Sequence[Any], own: dict[str, int]) -> Iterator[int]:
    """`multi_gpu` is CuPy's mark, and `distributed` is vLLM's."""
    for mark in marks:
        if mark.name in own:
            yield own[mark.name]
        elif mark.name in ("devices", "multi_gpu", "distributed"):
            given = [*mark.args[:1], *map(mark.kwargs.get, ("count", "gpu_num", "num_gpus"))]
            yield from (count for count in given if type(count) is int)
