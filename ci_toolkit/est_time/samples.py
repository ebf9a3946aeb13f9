"""Assigns each timing to a (file, suite, backend). What is in doubt is reported, not guessed."""

import re
from collections import Counter
from collections.abc import Collection, Hashable, Iterable

from ci_toolkit.history import Key
from ci_toolkit.model.grouping import grouped
from ci_toolkit.model.memory import MemoryProfile
from ci_toolkit.model.registration import Registration
from ci_toolkit.model.result import SHARED
from ci_toolkit.parsers.records import Timing

#: An old line has no status. The caller passes those only from jobs that succeeded.
_SAMPLED = (None, "passed", "flaky", SHARED)
#: The backend of a lane's file, which runs on whatever the host has.
ANY_BACKEND = "any"
#: Marks, in a registration's `extra`, the files of a lane that asks for devices.
NEEDS_DEVICES = "needs_devices"


def bare_job_name(name: str) -> str:
    """Without a reusable workflow's prefix and a matrix suffix. Archives spell the / as _."""
    return re.split(r" [/_] ", re.sub(r" \([^()]*\)$", "", name))[-1].strip()


def suite_of_job(name: str, suites: Collection[str]) -> str | None:
    bare = bare_job_name(name)
    return next((s for s in (name, bare, bare.replace("_", "-")) if s and s in suites), None)


class Samples:
    def __init__(self, registrations: Iterable[Registration]) -> None:
        self.registrations = {Key(r.file, r.suite, r.backend): r for r in registrations}
        self.suites = {key.suite for key in self.registrations}
        #: How many timings could not be used, by (path, why).
        self.unused: Counter[tuple[str, str]] = Counter()
        #: How many timings were of runs that did not pass, or that ran only some tests.
        self.not_passed = 0
        self.figures: dict[Key, list[MemoryProfile]] = {}
        self.peaks: dict[Key, list[Timing]] = {}
        self._keys = grouped(self.registrations, lambda key: key.job)
        self._by_name = grouped(self._keys, lambda file: file.rpartition("/")[2])
        self._found: dict[Key, dict[Hashable, Timing]] = {}

    def add(self, timing: Timing) -> None:
        if timing.memory and isinstance(key := self._key_of(timing), Key):
            self.figures.setdefault(key, []).append(timing.memory)
        if timing.peaks and isinstance(key := self._key_of(timing), Key):
            self.peaks.setdefault(key, []).append(timing)
        if timing.status not in _SAMPLED:
            self.not_passed += timing.status != "untimed"
            return
        key = self._key_of(timing)
        if isinstance(key, str):
            self.unused[timing.file, key] += 1
            return
        runs = self._found.setdefault(key, {})
        identity = timing.run or (timing.at and (timing.at, timing.elapsed)) or object()
        # One run counts once. A log has whole seconds only, so the others' figure wins.
        if identity not in runs or timing.elapsed % 1:
            runs[identity] = timing

    def timings(self, key: Key) -> list[Timing]:
        """Newest first. Where a lane has run on an accelerator, its runs on a CPU do not count."""
        timings = list(reversed(self._found.get(key, {}).values()))
        if any(timing.backend not in (None, "cpu") for timing in timings):
            timings = [timing for timing in timings if timing.backend != "cpu"]
        return sorted(timings, key=lambda timing: timing.at or timing.modified, reverse=True)

    def all_have(self, count: int) -> bool:
        enabled = (key for key, r in self.registrations.items() if r.disabled is None)
        return all(len(self._found.get(key, ())) >= count for key in enabled)

    def _key_of(self, timing: Timing) -> Key | str:
        """The registration that a timing belongs to, or why there is none."""
        files = self._files_for(timing.file)
        if len(files) != 1:
            return (
                f"it could be {' or '.join(files)}" if files else "no registered file has this path"
            )
        suite = timing.suite or suite_of_job(timing.job or "", self.suites)
        named = [key for key in self._keys[files[0]] if not suite or key.suite == suite]
        keys = [
            key
            for key in named
            if key.backend != ANY_BACKEND and timing.backend in (None, key.backend)
        ]
        keys = keys or [key for key in named if self._is_lane_for(key, timing)]
        if named and not keys and timing.backend == "cpu":
            keys = [key for key in self._keys[files[0]] if key.backend == "cpu"]
            if len(keys) != 1:
                return f"it ran on the CPU, and its estimate in {suite} is for an accelerator"
        if len(keys) == 1:
            return keys[0]
        if not keys:
            return "it is not registered for " + " on ".join(filter(None, (suite, timing.backend)))
        return f"it could be {' or '.join(f'{key.suite} ({key.backend})' for key in keys)}"

    def _is_lane_for(self, key: Key, timing: Timing) -> bool:
        lacked_devices = timing.backend == "cpu" and NEEDS_DEVICES in self.registrations[key].extra
        return key.backend == ANY_BACKEND and not lacked_devices

    def _files_for(self, path: str) -> list[str]:
        parts = [part for part in path.replace("\\", "/").split("/") if part not in ("", ".")]
        for start in range(len(parts)):
            if (suffix := "/".join(parts[start:])) in self._keys:
                return [suffix]
        if path.startswith("/") or not parts:
            return []
        # A report may name files from a folder below the root.
        ending = "/" + "/".join(parts)
        return sorted(file for file in self._by_name.get(parts[-1], ()) if file.endswith(ending))
