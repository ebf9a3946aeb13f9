"""The toolkit's side of the controller: its job, its output, its messages and what it leaves."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ci_toolkit.inside.workers import messages
from ci_toolkit.model import events
from ci_toolkit.model.coordination import JobControl
from ci_toolkit.model.result import COVERAGE_FILE
from ci_toolkit.repo.writing import writing
from ci_toolkit.workers.pipes import Pipes
from ci_toolkit.workers.settings import Spread, Start

#: Reports are passed on at most this often, so that quick tests do not wake the controller each.
_PAUSE = 0.05


class Controller:
    """One start of the controller."""

    def __init__(
        self,
        spread: Spread,
        control: JobControl,
        folder: Path,
        start: Start,
        emit: events.Emit,
        on_message: Callable[[Any], None],
    ) -> None:
        self._spread, self._control, self._folder, self._emit = spread, control, folder, emit
        self._on_message = on_message
        self.start = start
        self.id = f"{spread.planned.id} controller{'' if start is Start.USUAL else ' 2'}"
        prefix = folder / f"controller{start.value}"
        self._pipes: Pipes | None = Pipes(prefix)
        self._is_blocked, self._sent_at = False, 0.0
        #: What it has printed, while a second start may yet make that irrelevant.
        self._held: bytearray | None = bytearray()
        self.ready: messages.Ready | None = None
        self.is_finishing = False
        self.finished: messages.Finished | None = None
        #: When it must be ready, or must have exited.
        self.deadline: float | None = None
        control.watch(self._pipes.up, self.read)
        control.add(spread.processes.controller(self.id, start, prefix))
        self.send_secrets()

    def send_secrets(self) -> None:
        if (mask := self._spread.mask).values:
            self.send(messages.HideSecrets(mask.declared, list(mask.inferred)))

    def read(self) -> None:
        for message in self._pipes.receive() if self._pipes else ():
            if isinstance(message, messages.Ready):
                self.ready, self.deadline = message, None
                self.show_held_output()
            elif isinstance(message, messages.Finished):
                self.finished = message
            self._on_message(message)

    def report(self, message: Any) -> None:
        """Sends a message that can wait a moment."""
        if self._pipes:
            self._pipes.queue(message)
            if self._control.now() > self._sent_at + _PAUSE:
                self.flush()

    def send(self, message: Any) -> None:
        self._sent_at = -_PAUSE - 1
        self.report(message)

    def finish(self, message: messages.Finish) -> None:
        self.is_finishing = True
        self.deadline = self._control.now() + self._spread.lane.timeout
        self.send(message)

    def flush(self) -> None:
        if not self._pipes:
            return
        self._sent_at = self._control.now()
        was_blocked, self._is_blocked = self._is_blocked, not self._pipes.flush()
        if self._is_blocked and not was_blocked:
            self._control.watch(self._pipes.down, self.flush, writable=True)
        elif was_blocked and not self._is_blocked:
            self._control.unwatch(self._pipes.down)

    def on_output(self, data: bytes) -> None:
        if self._held is None:
            self._emit(events.Output(self._spread.planned, data))
        else:
            self._held += data

    def show_held_output(self) -> None:
        held, self._held = self._held, None
        if held:
            self.on_output(bytes(held))

    def close(self, is_watched: bool = True) -> None:
        pipes, self._pipes = self._pipes, None
        if pipes and is_watched:
            for descriptor in (pipes.up, *([pipes.down] if self._is_blocked else [])):
                self._control.unwatch(descriptor)
        if pipes:
            pipes.close()

    def keep_files(self, out: Path) -> None:
        """Takes a part's coverage data, and the reports that were written in a container."""
        _copy(self._folder / "coverage", out / COVERAGE_FILE)
        top, target = self._folder / "reports", self._spread.reports_to
        for folder, _, names in os.walk(top) if target and not top.is_symlink() else ():
            for path in (Path(folder, name) for name in names):
                _copy(path, (target or out) / path.relative_to(top))


def _copy(source: Path, target: Path) -> None:
    """A copy, which belongs to the calling user whoever wrote the original."""
    if source.is_file() and not source.is_symlink():
        with writing(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):
                target.unlink()
            shutil.copyfile(source, target)
