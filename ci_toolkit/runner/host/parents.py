"""Our side of the processes that fork keepers."""

import socket
import subprocess
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from ci_toolkit.inside import START_SCRIPT
from ci_toolkit.inside.keeping import wire
from ci_toolkit.model.coordination import Preloaded


class Parent:
    """A process that forks keepers, and its idle keepers' channels."""

    def __init__(self, control: socket.socket) -> None:
        self.control = control
        self.idle: list[socket.socket] = []

    def hand(self, message: dict[str, Any], descriptors: Sequence[int]) -> socket.socket:
        """Give a command to a keeper. Raises OSError if this parent is dead."""
        while True:
            was_idle = bool(self.idle)
            channel = self.idle.pop() if was_idle else self._new_keeper()
            try:
                wire.send(channel, message, descriptors)
                return channel
            except OSError as error:
                channel.close()
                if not (was_idle and isinstance(error, ConnectionError)):
                    raise

    def _new_keeper(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs, ExitStack() as on_failure:
            on_failure.enter_context(ours)
            wire.send(self.control, {}, [theirs.fileno()])
            on_failure.pop_all()
        return ours

    def close(self) -> None:
        for channel in (*self.idle, self.control):
            channel.close()


class ColdParent(Parent):
    """The parent that preloads nothing. Its steps inherit `env`."""

    def __init__(self, env: Mapping[str, str]) -> None:
        ours, theirs = socket.socketpair()
        super().__init__(ours)
        with theirs:
            quiet = subprocess.DEVNULL
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", START_SCRIPT, "parent", str(theirs.fileno())],
                stdin=quiet,
                stdout=quiet,
                stderr=quiet,
                env=env,
                pass_fds=[theirs.fileno()],
                # Out of reach of signals to our group, so that it outlives us to clean up.
                start_new_session=True,
            )

    def end(self, patience: float) -> None:
        """Closes its channels, and waits up to `patience` seconds for it to exit."""
        self.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)


class FollowingParent(Parent):
    """A warm parent that goes on importing. It gets one request at a time, so we never block."""

    def __init__(self, control: socket.socket, env: Mapping[str, str]) -> None:
        super().__init__(control)
        self.env = env
        self.is_busy = True
        self._requests: deque[dict[str, Any]] = deque()

    def preload(self, request: dict[str, Any]) -> None:
        self._requests.append(request)
        if not self.is_busy:
            self._ask()

    def answer(self) -> Preloaded | None:
        """None if it has ended."""
        if not (message := wire.receive(self.control)):
            return None
        self._ask()
        return Preloaded(**message[0], is_idle=not self.is_busy)

    def _ask(self) -> None:
        self.is_busy = bool(self._requests)
        if self._requests:
            with suppress(OSError):  # Its end is heard of in `answer`.
                wire.send(self.control, self._requests.popleft())
