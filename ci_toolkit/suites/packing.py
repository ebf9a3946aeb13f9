"""Finds the figures that still hold for a suite's files."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from ci_toolkit.devices.host_limits import cpu_count
from ci_toolkit.history import Key
from ci_toolkit.model.config import Suite
from ci_toolkit.model.memory import MemoryProfile, Packing
from ci_toolkit.parsers.records import epoch
from ci_toolkit.registry.markers import without_estimates
from ci_toolkit.repo.durations import read_profiles
from ci_toolkit.repo.globs import file_matcher
from ci_toolkit.repo.reading import read_bytes

_LIFETIME = timedelta(days=30)


class Packings:
    def __init__(
        self, suite: Suite, root: Path, remembered: Mapping[Key, Sequence[MemoryProfile]]
    ) -> None:
        self._suite, self._root, self._remembered = suite, root, remembered
        self._committed = read_profiles(root / suite.durations) if suite.durations else {}
        self._declared = [(file_matcher([glob]), mb) for glob, mb in suite.memory_mb.items()]
        self.of = cache(self._packing)

    def _packing(self, key: Key) -> Packing:
        source = without_estimates(read_bytes(self._root / key.job))
        digest = hashlib.sha256(source.replace(b"\r\n", b"\n")).hexdigest()[:16]
        known = (*self._committed.get(key.job, ()), *self._remembered.get(key, ()))
        declared = [mb for matches, mb in self._declared if matches(key.job)]
        return Packing(
            sharers=most_sharers(self._suite),
            declared_mb=declared[-1] if declared else None,
            figures=_in_force(known, digest),
            digest=digest,
        )


def most_sharers(suite: Suite) -> int:
    given = suite.jobs_per_device if suite.jobs_per_device > 1 else None
    return suite.max_sharers or given or cpu_count()


def _in_force(figures: Iterable[MemoryProfile], digest: str) -> dict[str, MemoryProfile]:
    oldest = (datetime.now(UTC) - _LIFETIME).timestamp()
    by_age = sorted((f for f in figures if f.digest == digest), key=lambda f: epoch(f.at) or 0)
    return {
        f.model: f if (epoch(f.at) or 0) >= oldest else replace(f, peak_mb=None) for f in by_age
    }
