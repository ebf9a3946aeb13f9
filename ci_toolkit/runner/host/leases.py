"""Host-wide leases: file locks, which die with their last holder.

For a thing NAME, `NAME.lease` is locked exclusively or shared, `NAME.seatN` bounds how many share
it, and whoever locks `NAME.next` is first in line for it. Each running step also locks one
`slot-N.lease`, which stands for a range of ports and says what the step holds. Other versions of
the toolkit may run on the same host, so these names must not change.
"""

import fcntl
import os
import stat
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from ci_toolkit.model.errors import HostError
from ci_toolkit.repo.paths import slug
from ci_toolkit.runner.scheduler import ANY_NUMBER, LeaseRequest

FOLDER_VARIABLE = "CI_TOOLKIT_LEASE_DIR"
#: Tells a nested run which leases its job already holds.
HELD_VARIABLE = "CI_TOOLKIT_LEASES"
DEFAULT_FOLDER = "/tmp/ci-toolkit-leases"
_LONGEST_HOLDER = 65536
#: After a lease's file was deleted, its holder gets this long to take it again.
_HOLD_OFF = 1.0
_PATIENCE = 0.2


class Holder(msgspec.Struct, frozen=True, kw_only=True):
    format: int = 1
    pid: int
    user: str
    job: str
    holds: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.job} (pid {self.pid}, user {self.user})"


def release(descriptors: Iterable[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


class Leases:
    def __init__(self, env: Mapping[str, str]) -> None:
        self.folder = Path(env.get(FOLDER_VARIABLE) or DEFAULT_FOLDER).absolute()
        outer_folder, *outer = env.get(HELD_VARIABLE, "").split("\n")
        #: What the job that this run is nested in holds.
        self.inherited = set(outer) if outer_folder == str(self.folder) else set()
        self._first_for: dict[str, int] = {}
        #: The name and mode of each descriptor that was given out, and each name's last file.
        self._locks: dict[int, tuple[str, int]] = {}
        self._inodes: dict[str, int] = {}
        #: The descriptors that share their lock with a running step.
        self._copies: set[int] = set()
        self._hold_off_until = 0.0
        self._make_folder()

    def acquire(
        self, requests: Sequence[LeaseRequest], in_turn: bool = True
    ) -> list[int] | LeaseRequest:
        """Descriptors for all the requests, or, holding nothing, the first that was refused."""
        held: list[int] = []
        for request in requests:
            if request.name in self.inherited:
                continue
            ahead = in_turn and not self.inherited and self.is_wanted(request.name)
            taken = None if ahead else self._take(request)
            if taken is None or time.monotonic() < self._hold_off_until:
                self.give_back([*held, *(taken or ())])
                return request
            held += taken
        return held

    def give_back(self, descriptors: Iterable[int]) -> None:
        """Release locks that no step got.

        A process that another thread is just starting has a copy of each descriptor. That copy
        would look like another run's lease, so the files are unlocked and not only closed.
        """
        for descriptor in descriptors:
            if descriptor not in self._copies:
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)

    def restore(self, descriptors: Iterable[int]) -> list[int]:
        """Lock a new file for each lease whose file was deleted, under the same descriptor."""
        restored = [descriptor for descriptor in descriptors if not os.fstat(descriptor).st_nlink]
        anew: dict[str, int] = {}
        for descriptor in restored:
            name, mode = self._locks[descriptor]
            if name in anew:  # Packed steps hold copies of one lock.
                os.dup2(anew[name], descriptor, inheritable=False)
                continue
            anew[name] = descriptor
            # A run that only looks at the file locks it for a moment too.
            deadline = time.monotonic() + _PATIENCE
            while (new := self._lock(name, mode)) is None and time.monotonic() < deadline:
                time.sleep(0.01)
            if new is None:
                raise HostError(
                    f"{self.folder} was emptied, and another run took {name} before it could be "
                    f"restored. Keep cleaners out of that folder, or set {FOLDER_VARIABLE}."
                )
            with suppress(OSError):
                os.pwrite(new, os.pread(descriptor, _LONGEST_HOLDER, 0), 0)
            os.dup2(new, descriptor, inheritable=False)
            os.close(new)
        return restored

    def copy(self, descriptor: int) -> int:
        """The same lease, which lasts until its last copy is closed."""
        self._locks[copy := os.dup(descriptor)] = self._locks[descriptor]
        self._copies.add(copy)
        return copy

    def descriptor_of(self, name: str, among: Iterable[int]) -> int:
        return next(one for one in among if self._locks[one][0] == f"{slug(name)}.lease")

    def is_wanted(self, name: str) -> bool:
        """Whether another run stands in line for it."""
        return name not in self._first_for and self.is_locked(f"{slug(name)}.next")

    def has_sharer(self, request: LeaseRequest) -> bool:
        """Whether a seat is taken beside the one that we have just been given."""
        seats = range(request.seats if request.seats > 1 else 0)
        return sum(self.is_locked(f"{slug(request.name)}.seat{seat}") for seat in seats) > 1

    def port_range(self, number: int, holder: Holder) -> int | None:
        """The descriptor for that range of ports, if it is free."""
        descriptor = self._lock(f"slot-{number}.lease", fcntl.LOCK_EX)
        if descriptor is not None:
            with suppress(OSError):  # Only other runs' messages depend on it.
                os.pwrite(descriptor, msgspec.json.encode(holder) + b"\n", 0)
        return descriptor

    def hold(self, name: str) -> int:
        """Lock a file of a name that nobody else takes, though others may be looking at it."""
        while (descriptor := self._lock(name, fcntl.LOCK_EX)) is None:
            time.sleep(0.001)
        return descriptor

    def for_nested_run(self, requests: Iterable[LeaseRequest]) -> dict[str, str]:
        names = sorted(self.inherited | {request.name for request in requests})
        return {HELD_VARIABLE: "\n".join([str(self.folder), *names])}

    def join_line(self, requests: Sequence[LeaseRequest]) -> None:
        """Get first in line for all of them or none, so that no busy run starves this one."""
        if self._first_for:
            return
        for request in requests:
            if request.seats != ANY_NUMBER and request.name not in self.inherited:
                descriptor = self._lock(f"{slug(request.name)}.next", fcntl.LOCK_EX)
                if descriptor is None:
                    self.leave_line()
                    return
                self._first_for[request.name] = descriptor

    def leave_line(self) -> None:
        self.give_back(self._first_for.values())
        self._first_for.clear()

    def holders(self) -> Iterator[Holder]:
        for path in sorted(self.folder.glob("slot-*.lease")):
            if self.is_locked(path.name):
                with suppress(OSError, msgspec.DecodeError), path.open("rb") as stream:
                    yield msgspec.json.decode(stream.readline(_LONGEST_HOLDER), type=Holder)

    def _take(self, request: LeaseRequest) -> list[int] | None:
        name = slug(request.name)
        lease = self._lock(f"{name}.lease", fcntl.LOCK_EX if request.seats == 1 else fcntl.LOCK_SH)
        if lease is None:
            return None
        if request.seats in (1, ANY_NUMBER):
            return [lease]
        for number in range(request.seats):
            if (seat := self._lock(f"{name}.seat{number}", fcntl.LOCK_EX)) is not None:
                return [lease, seat]
        self.give_back([lease])
        return None

    def is_locked(self, name: str) -> bool:
        descriptor = self._lock(name, fcntl.LOCK_SH)
        if descriptor is not None:
            self.give_back([descriptor])
        return descriptor is None

    def _lock(self, name: str, mode: int) -> int | None:
        try:
            descriptor = self._open(name)
            try:
                fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
                # Cleaners of /tmp remove old files, and a lease's new file would have no holder.
                os.utime(descriptor)
            except OSError:
                os.close(descriptor)
                raise
        except BlockingIOError:
            return None
        except OSError as error:
            raise HostError(
                f"cannot take the lease {self.folder / name}: {error.strerror}. Make that folder "
                f"writable for all users, or set {FOLDER_VARIABLE} for every runner on this host."
            ) from error
        self._locks[descriptor] = (name, mode)
        self._copies.discard(descriptor)
        return descriptor

    def _make_folder(self) -> None:
        with suppress(OSError):  # Opening a file in it explains a failure.
            self.folder.mkdir(parents=True)
            self.folder.chmod(0o1777)

    def _open(self, name: str) -> int:
        path = f"{self.folder}/{name}"
        # Every user writes here: follow no link. Linux refuses O_CREAT on another user's file.
        flags = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK
        try:
            descriptor = os.open(path, flags)
        except FileNotFoundError:
            self._make_folder()
            previous = os.umask(0)
            try:
                descriptor = os.open(path, flags | os.O_CREAT | os.O_EXCL, 0o666)
            except FileExistsError:
                descriptor = os.open(path, flags)
            finally:
                os.umask(previous)
        facts = os.fstat(descriptor)
        if not stat.S_ISREG(facts.st_mode) or facts.st_nlink > 1:
            os.close(descriptor)
            raise OSError(0, "it is not a plain file")
        if self._inodes.get(name, facts.st_ino) != facts.st_ino:
            self._hold_off_until = time.monotonic() + _HOLD_OFF
        self._inodes[name] = facts.st_ino
        return descriptor
