"""The coordinator's end of the named pipes to the workers."""

import os
import shutil
import tempfile
from pathlib import Path

from ci_toolkit.inside.probing.messages import Message, RunTest, decode, encode
from ci_toolkit.repo.writing import writing

#: No pipe holds more, so one read empties it.
_BLOCK = 1 << 20


class PipeFolder:
    """A container's user may write to this folder, but only we may enter its parent."""

    def __init__(self, parent: Path | None) -> None:
        with writing(parent or Path(tempfile.gettempdir())):
            self._private = tempfile.mkdtemp(prefix="ci-workers-", dir=parent)
            self.path = Path(self._private, "pipes")
            self.path.mkdir()
            self.path.chmod(0o777)

    def remove(self) -> None:
        shutil.rmtree(self._private, ignore_errors=True)


class Pipes:
    def __init__(self, prefix: Path) -> None:
        self.up, self._down = _new_pipe(f"{prefix}.up"), _new_pipe(f"{prefix}.down")
        self._unread: list[bytes] = []

    def receive(self) -> list[Message]:
        """The messages that have arrived whole."""
        try:
            self._unread.append(os.read(self.up, _BLOCK))
        except BlockingIOError:
            return []
        if b"\n" not in self._unread[-1]:
            return []
        *lines, rest = b"".join(self._unread).split(b"\n")
        self._unread = [rest] if rest else []
        return list(map(decode, lines))

    def send(self, message: RunTest) -> None:
        os.write(self._down, encode(message))

    def close(self) -> None:
        os.close(self.up)
        os.close(self._down)


def _new_pipe(path: str) -> int:
    with writing(Path(path)):
        os.mkfifo(path)
        os.chmod(path, 0o666)
        # For both directions, so that the pipe stays whole while a worker does not have it open.
        return os.open(path, os.O_RDWR | os.O_NONBLOCK)
