"""One cache's folder, which many runs use at once and any of which may be killed.

Its ledger has the size, time and checksum of each file that was whole when a run ended. A run that
has the folder to itself first removes all other files. Nothing is removed while a run uses it.
"""

import fcntl
import os
import shutil
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from ci_toolkit.repo.writing import drafting

LOCK, _LEDGER = ".lock", ".ledger"
#: How long a run waits while another checks or trims the folder.
_PATIENCE = 120

Files = dict[str, os.stat_result]
Ledger = dict[str, tuple[int, int, int]]


class Folder:
    def __init__(self, path: Path, heals: bool) -> None:
        """A cache that `heals` finds its own damaged entries, and needs no ledger."""
        self.path, self._heals = path, heals
        self._lock = -1
        self._before: Files = {}
        self.was_damaged = False

    def open(self) -> None:
        """Takes the folder into use. It may raise OSError."""
        deadline = time.monotonic() + _PATIENCE
        while not self._try_to_hold():
            if time.monotonic() > deadline:
                raise BlockingIOError(0, "another run keeps it locked")
            time.sleep(0.02)
        self._before = files_in(self.path)

    def take_from(self, other: Path, is_wanted: Callable[[str], bool]) -> None:
        """Copies the whole entries that only `other` has. It writes nothing there."""
        with suppress(OSError), open(other / LOCK, "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            theirs, ours = _ledger_of(other) or {}, _ledger_of(self.path) or {}
            for name, facts in files_in(other).items():
                is_missing = name not in self._before and is_wanted(name)
                if is_missing and (self._heals or _is_sound(other, name, facts, theirs)):
                    with drafting(self.path / name) as draft:
                        shutil.copy2(other / name, draft)
                    self._before[name] = os.stat(self.path / name)
                    if name in theirs:
                        ours[name] = (*_stamp(self._before[name]), theirs[name][2])
            self._write(ours)

    def close(self, keeps: Callable[[str], bool]) -> int:
        """Enters the new files that it `keeps` in the ledger. Returns how many bytes it added."""
        ledger, added = _ledger_of(self.path) or {}, 0
        try:
            files = files_in(self.path)
            for name, facts in files.items():
                before, path = self._before.get(name), f"{self.path}/{name}"
                is_new = not before or _stamp(before) != _stamp(facts)
                if is_new and not self._heals:
                    ledger.pop(name, None)
                    with suppress(OSError):
                        if keeps(name) and _is_finished(path):
                            ledger[name] = (*_stamp(facts), _checksum(path))
                if is_new and (self._heals or name in ledger):
                    added += max(facts.st_size - (before.st_size if before else 0), 0)
                if is_new or facts.st_atime_ns > facts.st_ctime_ns:
                    # Linux notes only the first reading after a change, which this call is.
                    with suppress(OSError):
                        os.utime(path, ns=(facts.st_atime_ns, facts.st_mtime_ns))
            self._write({name: entry for name, entry in ledger.items() if name in files})
        finally:
            self.release()
        with unused(self.path) as is_unused:
            for name in files.keys() - ledger.keys() if is_unused and not self._heals else ():
                remove(self.path, name)
        return added

    def release(self) -> None:
        if self._lock >= 0:
            os.close(self._lock)
        self._lock = -1

    def has_entries(self) -> bool:
        return any(not path.name.startswith((LOCK, _LEDGER)) for path in self.path.glob("*"))

    def _try_to_hold(self) -> bool:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock = os.open(self.path / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        except FileNotFoundError:  # Another run has just removed the empty folder.
            return False
        try:
            if not self._heals and _locks(self._lock, fcntl.LOCK_EX, self.path):
                self._remove_unsound_files()
            if _locks(self._lock, fcntl.LOCK_SH, self.path):
                return True
        except OSError:
            self.release()
            raise
        self.release()
        return False

    def _remove_unsound_files(self) -> None:
        found = _ledger_of(self.path)
        ledger, sound = found or {}, {}
        self.was_damaged = found is None
        for name, facts in files_in(self.path).items():
            if _is_sound(self.path, name, facts, ledger):
                sound[name] = (*_stamp(facts), ledger[name][2])
            else:
                self.was_damaged |= name in ledger
                os.unlink(self.path / name)
        if sound != found:
            self._write(sound)

    def _write(self, ledger: Ledger) -> None:
        if not self._heals:
            with drafting(self.path / _LEDGER) as draft:
                draft.write_bytes(msgspec.msgpack.encode(ledger))


def files_in(folder: Path) -> Files:
    found = {}
    for parent, _, names in os.walk(folder):
        prefix = f"{parent}/"[len(str(folder)) + 1 :]
        for name in names:
            if prefix or not name.startswith((LOCK, _LEDGER)):
                with suppress(OSError):
                    found[prefix + name] = os.lstat(f"{parent}/{name}")
    return found


@contextmanager
def unused(folder: Path) -> Iterator[bool]:
    """Whether no run uses the folder. None can then begin to, and if left empty it is removed."""
    try:
        lock = os.open(folder / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError:
        yield False
        return
    try:
        yield (is_unused := _locks(lock, fcntl.LOCK_EX, folder))
        if is_unused and all(name.startswith((LOCK, _LEDGER)) for name in os.listdir(folder)):
            shutil.rmtree(folder, ignore_errors=True)
    finally:
        os.close(lock)


def remove(folder: Path, name: str) -> bool:
    """Removes a file, and the folders that this leaves empty."""
    try:
        os.unlink(folder / name)
    except OSError:
        return False
    with suppress(OSError):
        for parent in Path(name).parents[:-1]:
            os.rmdir(folder / parent)
    return True


def _locks(descriptor: int, kind: int, folder: Path) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        return os.path.samestat(os.fstat(descriptor), os.stat(folder / LOCK))
    except (BlockingIOError, FileNotFoundError):
        return False


def _ledger_of(folder: Path) -> Ledger | None:
    """None if it is damaged."""
    try:
        return msgspec.msgpack.decode((folder / _LEDGER).read_bytes(), type=Ledger)
    except FileNotFoundError:
        return {}
    except (OSError, msgspec.DecodeError, UnicodeError):
        return None


def _is_sound(folder: Path, name: str, facts: os.stat_result, ledger: Ledger) -> bool:
    """A copy of the folder has other times, so the checksum then decides."""
    if not (entry := ledger.get(name)):
        return False
    return entry[:2] == _stamp(facts) or entry[2] == _checksum(f"{folder}/{name}")


def _stamp(facts: os.stat_result) -> tuple[int, int]:
    return facts.st_size, facts.st_mtime_ns


def _checksum(path: str) -> int:
    total = 0
    with open(path, "rb", buffering=0) as file:
        while block := file.read(2**20):
            total = zlib.crc32(block, total)
    return total


def _is_finished(path: str) -> bool:
    """A test may have killed its own server while that compiled. A linker writes the head last."""
    if not path.endswith((".so", ".o")):
        return not path.endswith((".tmp", ".lock")) and "/tmp.pid_" not in path
    with open(path, "rb") as file:
        return any(file.read(4))
