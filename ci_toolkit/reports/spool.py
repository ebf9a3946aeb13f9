"""Stands between a run and its console, so that no test ever waits for whoever reads that."""

import io
import select
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, BinaryIO

_IN_MEMORY = 8 * 2**20
_BLOCK = 1 << 16
_PAUSE = 0.03


class Spool(io.RawIOBase):
    """A thread passes on what is written. What the reader has not yet taken waits in a file."""

    def __init__(self, stream: BinaryIO) -> None:
        # Below the buffer, whose lock a thread that is stuck would hold until the process exits.
        self._stream: Any = getattr(stream, "raw", stream)
        self._waiting: IO[bytes] | None = None
        self._changed = threading.Condition()
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._pass_on, daemon=True)
        self._thread.start()

    def writable(self) -> bool:
        return True

    def isatty(self) -> bool:
        return bool(self._stream.isatty())

    def write(self, data: Any) -> int:
        # If the disk is full, the console misses some output. The logs report that fault.
        with self._changed, suppress(OSError):
            if self._waiting is None:
                self._waiting = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
            self._changed.notify()
            self._waiting.write(data)
        return len(data)

    def drain(self, keep_waiting: Callable[[], bool]) -> None:
        """Wait until the reader has all of it, or `keep_waiting` says no."""
        with self._changed:
            self._ending.set()
            self._changed.notify()
        while self._thread.is_alive() and keep_waiting():
            self._thread.join(0.05)

    def _pass_on(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting is not None or self._ending.is_set())
                batch, self._waiting = self._waiting, None
            if batch is None:
                return
            with suppress(OSError), batch:  # The reader has left. The run's files matter more.
                batch.seek(0)
                while block := batch.read(_BLOCK):
                    self._write_all(block)
            # Waking this thread for every line would cost more than writing it.
            self._ending.wait(_PAUSE)

    def _write_all(self, block: bytes) -> None:
        while block:
            written = self._stream.write(block)
            if written is None:  # Another process has made the descriptor non-blocking.
                select.select([], [self._stream], [])
            block = block[written or 0 :]
