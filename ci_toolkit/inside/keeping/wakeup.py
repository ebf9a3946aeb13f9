"""Lets a parent or keeper sleep until a child ends or the toolkit speaks."""

from __future__ import annotations

import os
import select
import signal
import socket

# Only the toolkit may end a keeper. A daemon that it adopted may well signal its "parent".
_CAUGHT = ("SIGCHLD", "SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2")


class Wakeup:
    def __init__(self) -> None:
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        self._old_wakeup = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        self._old_handlers = {}
        for number in (getattr(signal, name) for name in _CAUGHT):
            # None is a handler that a preloaded C library set, which we could not put back.
            if signal.getsignal(number) is not None or number == signal.SIGCHLD:
                self._old_handlers[number] = signal.signal(number, lambda *_: None)

    def wait(self, seconds: float | None, channel: socket.socket | None = None) -> bool:
        """Sleep until a signal or the time limit, or (True) until `channel` is readable."""
        watched = [self._reader] + ([channel.fileno()] if channel else [])
        ready = select.select(watched, [], [], seconds)[0]
        if self._reader in ready:
            os.read(self._reader, 4096)
        return channel is not None and channel.fileno() in ready

    def remove(self) -> None:
        """Put signal handling back as it was, in a forked child."""
        for number, handler in self._old_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        signal.set_wakeup_fd(self._old_wakeup)
        os.close(self._reader)
        os.close(self._writer)
