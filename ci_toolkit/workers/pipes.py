"""The toolkit's end of the named pipes to the workers and the controller."""

import os
import tempfile
from collections import deque
from pathlib import Path
from typing import Any

from ci_toolkit.inside.workers.messages import Decoder, encode
from ci_toolkit.repo.writing import writing

#: A pipe holds this much, unless the system's pages are large.
_BLOCK = 1 << 16


def new_pipe_folder(parent: Path | None) -> Path:
    """A container's user may write to this folder, but only we may enter its parent."""
    with writing(parent or Path(tempfile.gettempdir())):
        folder = Path(tempfile.mkdtemp(prefix="ci-workers-", dir=parent), "pipes")
        folder.mkdir()
        folder.chmod(0o777)
    return folder


class Pipes:
    def __init__(self, prefix: Path) -> None:
        self.up, self.down = _new_pipe(f"{prefix}.up"), _new_pipe(f"{prefix}.down")
        self._decoder = Decoder()
        self._unsent: deque[bytearray | memoryview] = deque()

    def receive(self) -> list[Any]:
        """The messages that have arrived whole."""
        found: list[Any] = []
        try:
            while len(block := os.read(self.up, _BLOCK)) == _BLOCK:
                found += self._decoder.feed(block)
        except BlockingIOError:
            return found
        return found + self._decoder.feed(block)

    def send(self, message: Any) -> None:
        """For a short message to a process that waits for it."""
        os.write(self.down, encode(message)[0])

    def queue(self, message: Any) -> None:
        for piece in encode(message):
            last = self._unsent[-1] if self._unsent else None
            if len(piece) > _BLOCK:  # A test may print a great deal, so this is not copied.
                self._unsent.append(memoryview(piece))
            elif isinstance(last, bytearray) and len(last) < _BLOCK:
                last += piece
            else:
                self._unsent.append(bytearray(piece))

    def flush(self) -> bool:
        """Writes what the pipe takes without waiting. Returns whether that was all."""
        while self._unsent:
            try:
                written = os.write(self.down, self._unsent[0])
            except BlockingIOError:
                return False
            if rest := self._unsent.popleft()[written:]:
                self._unsent.appendleft(rest)
        return True

    def close(self) -> None:
        os.close(self.up)
        os.close(self.down)


def _new_pipe(path: str) -> int:
    with writing(Path(path)):
        os.mkfifo(path)
        os.chmod(path, 0o666)
        # For both directions, so that the pipe stays whole while a process does not have it open.
        return os.open(path, os.O_RDWR | os.O_NONBLOCK)
