"""Starts steps under keepers, carries their output, and hears of their end.

It decides nothing and prints nothing. The keepers' side is `ci_toolkit.inside`.
"""

import itertools
import os
import resource
import selectors
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Literal
from weakref import WeakKeyDictionary

import msgspec
from msgspec.structs import asdict, replace

from ci_toolkit.inside import START_SCRIPT
from ci_toolkit.inside.keeping import wire
from ci_toolkit.model.coordination import Preloaded
from ci_toolkit.model.job import WarmStart
from ci_toolkit.runner.host.parents import ColdParent, FollowingParent, Parent
from ci_toolkit.runner.host.terminal import output_terminal

#: Seconds from TERM to KILL.
GRACE = 3.0
#: Its value is different for each step, so that the step's processes can be found without a keeper.
MARK_VARIABLE = "CI_TOOLKIT_STEP"
PRELOAD_LIMIT = 600.0
_BLOCK = 1 << 16
_CONTROL_DESCRIPTOR = 63
FOREVER = 1e9
#: A running step takes about seven, so the usual limit of 1,024 would not do for a large host.
_DESCRIPTORS = 8192


class Command(msgspec.Struct, frozen=True, kw_only=True):
    argv: Sequence[str]
    cwd: str
    env: dict[str, str]
    timeout: float
    grace: float = GRACE
    #: Ask for Python stacks on a timeout.
    stacks: bool = False
    #: A folder to remove afterwards.
    scratch: str | None = None
    #: Files that may hold secrets, to remove if the toolkit is no longer there to do so.
    unmasked: Sequence[str] = ()
    fork: bool = False
    fast_exit: bool = False
    #: Give the step its first extra descriptor, under this number.
    pass_descriptor: int = 0
    #: The step reads our standard input, which comes as the last descriptor.
    interactive: bool = False
    #: Its output is a terminal of its own.
    terminal: bool = False
    #: A folder that gets the crash dumps in `scratch`, and the new files that match the globs.
    artifacts: str | None = None
    artifact_globs: Sequence[str] = ()
    #: The values to blank out in a dump, and in artifacts if the toolkit is no longer there.
    secrets: Sequence[str] = ()
    #: If it is stopped, its Python processes are first asked to unwind.
    unwinds: bool = False


class Ending(msgspec.Struct, frozen=True):
    end: Literal["exited", "timeout", "stopped", "unstarted", "lost"]
    exit_code: int | None = None
    error: str = ""
    #: Processes that SIGKILL did not end.
    survivors: tuple[int, ...] = ()
    #: The peak memory of its largest process.
    host_mb: float = 0


class RunningStep(msgspec.Struct):
    parent: Parent
    channel: socket.socket
    pipe: int
    command: Command
    on_output: Callable[[bytes], None]
    on_end: Callable[[Ending], None]
    reusable: bool = True


class Supervisor:
    def __init__(self, env: Mapping[str, str], parent: ColdParent | None = None) -> None:
        self._selector = selectors.DefaultSelector()
        self._running: dict[socket.socket, RunningStep] = {}
        self._warm: dict[WarmStart, Parent] = {}
        self._stuck = False
        self.stopping = False
        self._env = env
        self._marks = (f"{os.getpid()}-{os.urandom(4).hex()}-{n}" for n in itertools.count())
        #: The pid of the keeper behind each channel, which it tells when it starts.
        self._keepers: WeakKeyDictionary[socket.socket, int] = WeakKeyDictionary()
        self._cold = parent or ColdParent(env)
        # Only now, so that steps get the limit that we were given.
        self._file_limits = soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 < soft < _DESCRIPTORS:
            most = min(hard, _DESCRIPTORS) if hard > 0 else _DESCRIPTORS
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))

    def start(
        self,
        command: Command,
        leases: Sequence[int],
        on_output: Callable[[bytes], None],
        on_end: Callable[[Ending], None],
        warm: WarmStart | None = None,
    ) -> RunningStep:
        """Raises OSError where the step cannot be handed to a keeper."""
        command = replace(command, env={**command.env, MARK_VARIABLE: next(self._marks)})
        plain = os.openpty if command.terminal else os.pipe
        pipe, outlet = output_terminal() if command.interactive else plain()
        try:
            passed = [outlet, *leases, *([0] if command.interactive else [])]
            parent, channel = self._hand_out(command, passed, warm)
        except OSError:
            os.close(pipe)
            raise
        finally:
            os.close(outlet)
        os.set_blocking(pipe, False)
        step = RunningStep(parent, channel, pipe, command, on_output, on_end)
        self._running[channel] = step
        self._selector.register(pipe, selectors.EVENT_READ, lambda: self._relay(step))
        self._selector.register(channel, selectors.EVENT_READ, lambda: self._finish(step))
        return step

    def hand_over(self, step: RunningStep, leases: Sequence[int]) -> None:
        """Give a step's keeper these leases too, so that they outlast us if they must."""
        step.reusable = False
        with suppress(OSError):
            wire.send(step.channel, {}, leases)

    def expire(self, step: RunningStep) -> None:
        """Have its keeper end a step now, as at its time limit."""
        step.reusable = False
        with suppress(OSError):
            wire.send(step.channel, {})

    def flush(self, step: RunningStep) -> None:
        """Reads what the pipe holds now. It may never end, if an outside process has a copy."""
        for _ in range(32):
            if step.pipe < 0 or not self._relay(step):
                break

    def cpu_seconds(self, step: RunningStep) -> float | None:
        """The processor time of a step's processes, with that of the children they have reaped."""
        import psutil

        try:
            processes = psutil.Process(self._keepers[step.channel]).children(recursive=True)
        except (KeyError, psutil.Error):
            return None
        seconds = 0.0
        for process in processes:
            with suppress(psutil.Error):
                seconds += sum(process.cpu_times()[:4])
        return seconds

    def watch(self, descriptor: int, on_ready: Callable[[], None], writable: bool = False) -> None:
        event = selectors.EVENT_WRITE if writable else selectors.EVENT_READ
        self._selector.register(descriptor, event, on_ready)

    def unwatch(self, descriptor: int) -> None:
        self._selector.unregister(descriptor)

    def warm_up(self, warm: WarmStart, more_env: Mapping[str, str]) -> str | None:
        """Start a warm parent and wait for its imports. Returns why it cannot be used, if so."""
        control = self._start_parent(warm, more_env, None)
        obstacle = self._await_preload(control)
        if obstacle:
            control.close()
        else:
            self._warm[warm] = Parent(control)
        return obstacle

    def follow(
        self,
        warm: WarmStart,
        more_env: Mapping[str, str],
        scratch: str | None,
        on_answer: Callable[[Preloaded | None], None],
    ) -> None:
        control = self._start_parent(warm, more_env, scratch)
        parent = self._warm[warm] = FollowingParent(
            control, {**self._env, **dict(warm.env), **more_env}
        )

        def read() -> None:
            if not (answer := parent.answer()):
                self.unwatch(control.fileno())
                self._warm.pop(warm).close()
            on_answer(answer)

        self.watch(control.fileno(), read)

    def following(self, warm: WarmStart | None) -> FollowingParent | None:
        parent = self._warm.get(warm) if warm else None
        return parent if isinstance(parent, FollowingParent) else None

    def wait(self, seconds: float) -> None:
        """Deliver what output and endings there are, waiting up to `seconds` for the first."""
        for key, _ in self._selector.select(max(seconds, 0)):
            if self._selector.get_map().get(key.fd) is key:
                key.data()

    def stop_steps(self) -> None:
        """Have every keeper end its step, all at once. A signal handler may call this."""
        self.stopping = True
        for step in list(self._running.values()):
            is_warm_parent = bool(step.command.pass_descriptor)
            if not is_warm_parent or not self._warm:
                step.reusable = False
                with suppress(OSError):
                    step.channel.shutdown(socket.SHUT_WR)

    def close(self, patience: float) -> None:
        """Closes every channel, and waits up to `patience` seconds for the processes to exit."""
        for parent in self._warm.values():
            parent.close()
        for step in self._running.values():
            step.channel.close()
            if step.pipe >= 0:
                os.close(step.pipe)
        self._selector.close()
        resource.setrlimit(resource.RLIMIT_NOFILE, self._file_limits)
        self._cold.end(min(patience, 1) if self._stuck else patience)

    def _start_parent(
        self, warm: WarmStart, more_env: Mapping[str, str], scratch: str | None
    ) -> socket.socket:
        ours, theirs = socket.socketpair()
        start = [*warm.launcher, warm.python, START_SCRIPT, "parent", str(_CONTROL_DESCRIPTOR)]
        # Under a keeper like any step. Its grace is longer, so that its own keepers act first.
        command = Command(
            argv=[*start, *warm.modules],
            cwd=warm.cwd,
            env={**dict(warm.env), **more_env},
            timeout=FOREVER,
            grace=GRACE + 1.5,
            scratch=scratch,
            pass_descriptor=_CONTROL_DESCRIPTOR,
        )
        with theirs:
            self.start(command, [theirs.fileno()], lambda output: None, lambda ending: None)
        return ours

    def _hand_out(
        self, command: Command, descriptors: Sequence[int], warm: WarmStart | None
    ) -> tuple[Parent, socket.socket]:
        """If a parent was killed, the files go on cold, or under a new parent."""
        if warm and (parent := self._warm.get(warm)):
            with suppress(ConnectionError):
                forked = replace(command, fork=True, fast_exit=warm.fast_exit)
                if isinstance(parent, FollowingParent):
                    # A launcher may have added to these. An idle keeper lacks the later imports.
                    own = {k: v for k, v in command.env.items() if parent.env.get(k) != v}
                    forked = replace(forked, env=own)
                    while parent.idle:
                        parent.idle.pop().close()
                return parent, parent.hand(asdict(forked), descriptors)
        with suppress(ConnectionError):
            return self._cold, self._cold.hand(asdict(command), descriptors)
        self._cold.end(patience=0)
        self._cold = ColdParent(self._env)
        return self._cold, self._cold.hand(asdict(command), descriptors)

    def _lost(self, step: RunningStep) -> Ending:
        from ci_toolkit.runner.host.orphans import end_orphans

        session = self._keepers.get(step.channel, 0)
        mark = (MARK_VARIABLE, step.command.env[MARK_VARIABLE])
        return Ending("lost", survivors=tuple(end_orphans(session, mark, step.command.grace)))

    def _await_preload(self, control: socket.socket) -> str | None:
        replies = []
        self._selector.register(
            control, selectors.EVENT_READ, lambda: replies.append(wire.receive(control))
        )
        deadline = time.monotonic() + PRELOAD_LIMIT
        while not replies and not self.stopping and time.monotonic() < deadline:
            self.wait(0.1)
        self._selector.unregister(control)
        if not replies:
            return f"the imports did not end within {PRELOAD_LIMIT:g} s"
        if replies[0] is None:
            return "the interpreter did not start, or crashed while importing"
        obstacle: str | None = replies[0][0]["obstacle"]
        return obstacle

    def _relay(self, step: RunningStep) -> bool:
        try:
            data = os.read(step.pipe, _BLOCK)
        except BlockingIOError:
            return False
        except OSError:  # This is how a terminal says that nobody writes to it any more.
            data = b""
        if data:
            step.on_output(data)
        else:
            self._close_pipe(step)
        return bool(data)

    def _close_pipe(self, step: RunningStep) -> None:
        self._selector.unregister(step.pipe)
        os.close(step.pipe)
        step.pipe = -1

    def _finish(self, step: RunningStep) -> None:
        message = wire.receive(step.channel)
        if message and "keeper" in message[0]:
            self._keepers[step.channel] = message[0]["keeper"]
            return
        ending = msgspec.convert(message[0], Ending) if message else self._lost(step)
        self.flush(step)
        if step.pipe >= 0:
            self._close_pipe(step)
        self._selector.unregister(step.channel)
        del self._running[step.channel]
        self._stuck |= bool(ending.survivors)
        if message and step.reusable and not ending.survivors:
            step.parent.idle.append(step.channel)
        else:
            step.channel.close()
        step.on_end(ending)
