"""A pytest process's end of its named pipes, which also work in a container.

Beside the pipes lie the files that a worker and the controller leave for each other.
"""

from __future__ import annotations

import marshal
import os
from collections import deque
from collections.abc import Iterator
from typing import Any

from ci_toolkit.inside.probing import unwinding
from ci_toolkit.inside.probing.record import Os
from ci_toolkit.inside.workers import messages

_BLOCK = 1 << 16
_WRITE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC


class Channel:
    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self._decoder = messages.Decoder()
        self._received: deque[Any] = deque()

    @property
    def has_unread(self) -> bool:
        return bool(self._received)

    def join(self) -> Any:
        """The toolkit's first message. Ranks of one launcher would all have the same pipes."""
        try:
            Os.close(Os.open(f"{self.prefix}.taken", os.O_CREAT | os.O_EXCL, 0o666))
        except FileExistsError:
            text = "`python` has started several processes, which cannot take tests one by one."
            self.send(messages.WrongUsage(f"{text} Run the lane as it is, with no `spread`."))
            os._exit(2)
        return self.receive()

    def send(self, *sent: Any) -> None:
        if unwinding.begun:
            return
        pieces = [piece for message in sent for piece in messages.encode(message)]
        is_small = sum(map(len, pieces)) < _BLOCK
        _write(f"{self.prefix}.up", os.O_WRONLY, [b"".join(pieces)] if is_small else pieces)

    def receive(self) -> Any:
        if unwinding.begun:  # A test has swallowed the interrupt.
            raise KeyboardInterrupt
        while not self._received:
            # Opened each time, because some tests close every descriptor.
            descriptor = Os.open(f"{self.prefix}.down", os.O_RDONLY)
            try:
                block = Os.read(descriptor, _BLOCK)
            finally:
                Os.close(descriptor)
            if not block:
                raise SystemExit("ci-toolkit is gone")
            self._received += self._decoder.feed(block)
        return self._received.popleft()


def packed(value: Any) -> bytes:
    """Both ends are the same interpreter, and unlike JSON this keeps tuples, sets and bytes."""
    try:
        return marshal.dumps(value)
    except ValueError:
        return marshal.dumps(_plain(value))


def unpacked(block: bytes) -> Any:
    return marshal.loads(block)


def save(path: str, value: Any) -> None:
    _write(path, _WRITE, [packed(value)])


def load(path: str) -> Any:
    with open(path, "rb") as file:
        return marshal.load(file)


def messages_in(path: str) -> Iterator[Any]:
    decoder = messages.Decoder()
    with open(path, "rb") as file:
        while block := file.read(_BLOCK):
            yield from decoder.feed(block)


def _write(path: str, flags: int, pieces: list[bytes]) -> None:
    descriptor = Os.open(path, flags, 0o666)
    try:
        for piece in pieces:
            rest = memoryview(piece)
            while rest:
                rest = rest[Os.write(descriptor, rest) :]
    finally:
        Os.close(descriptor)


def _plain(value: Any) -> Any:
    """A test may record any object as a property. Reports would show it as text anyway."""
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    for kind in (list, tuple, set, frozenset):
        if isinstance(value, kind):
            return kind(map(_plain, value))
    if isinstance(value, (int, float)):
        return int(value) if isinstance(value, int) else float(value)
    return "".join(["", str(value)])
