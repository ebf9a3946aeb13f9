"""The estimates that live in a file of durations, and not in a marker call."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from ci_toolkit.est_time.estimate import Estimate
from ci_toolkit.est_time.samples import ANY_BACKEND, NEEDS_DEVICES, Samples
from ci_toolkit.lanes.items import files_if_known
from ci_toolkit.model.config import Config, Lane
from ci_toolkit.model.memory import MemoryProfile
from ci_toolkit.model.registration import Registration
from ci_toolkit.repo.durations import by_file, is_ours, read_durations, with_times
from ci_toolkit.repo.paths import shown
from ci_toolkit.repo.reading import read_bytes


def lane_files(config: Config) -> Iterator[Registration]:
    """The files of the lanes that use durations, each as if it were registered in its lane."""
    for name, lane in config.settings.lanes.items():
        path = config.root / lane.cwd / lane.durations
        if lane.template or not (
            lane.spread or lane.durations != Lane().durations or path.exists()
        ):
            continue
        files = files_if_known(lane, config.root)
        seconds = by_file(read_durations(path).items(), files)
        extra = {NEEDS_DEVICES: True} if lane.needs_devices else {}
        for file in files:
            from_root = os.path.normpath(f"{lane.cwd}/{file}")
            yield Registration(from_root, 1, ANY_BACKEND, name, seconds.get(file, 0), extra=extra)


def place_of(registration: Registration, config: Config) -> tuple[Path, Path] | None:
    """The file of durations that has its estimate, and the folder that it names files from."""
    if registration.backend == ANY_BACKEND:
        lane = config.settings.lanes[registration.suite]
        return config.root / lane.cwd / lane.durations, config.root / lane.cwd
    path = config.settings.suite(registration.suite).durations
    return (config.root / path, config.root) if path else None


def edits(
    estimates: Sequence[Estimate], config: Config, samples: Samples
) -> Iterator[tuple[str, bytes, bytes]]:
    """Each file's name, and its old and new content. Entries for other files are kept."""
    changes: dict[Path, dict[str, float]] = {}
    for one in estimates:
        if one.changed and (place := place_of(one.registration, config)):
            name = os.path.relpath(config.root / one.registration.file, place[1])
            changes.setdefault(place[0], {})[name] = one.new
    measured: dict[Path, dict[str, list[MemoryProfile]]] = {}
    for key, own in samples.figures.items():
        if place := place_of(samples.registrations[key], config):
            measured.setdefault(place[0], {}).setdefault(key.job, []).extend(own)
    peaks: dict[Path, dict[str, float | None]] = {}
    for key, timings in samples.peaks.items():
        place = place_of(samples.registrations[key], config)
        if place and (place[0] in changes or is_ours(place[0])):
            for timing in sorted(timings, key=lambda timing: timing.at or 0):
                peaks.setdefault(place[0], {}).update(timing.peaks or {})
    for path in dict.fromkeys([*changes, *measured, *peaks]):
        new = with_times(path, changes.get(path, {}), measured.get(path, {}), None, peaks.get(path))
        if path in changes or new != with_times(path, {}, {}):
            yield shown(path, config.root), read_bytes(path) if path.exists() else b"", new
