"""Live progress on a terminal: what each device runs, how many are done, and the time left."""

import io
import time
from contextlib import suppress

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from ci_toolkit.model import events
from ci_toolkit.model.job import Work
from ci_toolkit.reports.screen import Screen
from ci_toolkit.reports.text import duration, one_line


class LiveProgress:
    def __init__(self, screen: Screen, work: Work) -> None:
        self._screen = screen
        self._total = len(work.jobs)
        self._left = {job.id: job.steps for job in work.jobs}
        used = {step.pool for job in work.jobs for step in job.steps}
        self._pools = [pool for pool in work.pools if pool.name in used]
        self._running: dict[str, tuple[events.StepStarted, float]] = {}
        self._text = io.TextIOWrapper(screen.stream, "utf-8", "replace", write_through=True)
        console = Console(file=self._text, force_terminal=True, no_color=not screen.colour)
        self._live = Live(
            console=console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._live.start()
        screen.divert = self._print

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.StepStarted(job):
                self._running[event.log] = (event, time.monotonic())
                if job.id in self._left:
                    self._left[job.id] = job.steps[job.steps.index(event.step) + 1 :]
            case events.StepEnded(_, result):
                del self._running[result.log]
            case events.JobEnded(result):
                self._left.pop(result.id, None)
            case events.Tick():
                with suppress(OSError):  # The terminal may have hung up.
                    self._live.update(self._view(), refresh=True)

    def close(self) -> None:
        self._screen.divert = None
        with suppress(OSError):
            self._live.stop()
        with suppress(OSError):
            self._text.detach()

    def _print(self, line: str) -> None:
        with suppress(OSError):
            self._live.console.print(Text.from_ansi(line), soft_wrap=True)

    def _view(self) -> Group:
        now = time.monotonic()
        doing: dict[tuple[str, str], list[str]] = {}
        for started, began in self._running.values():
            text = f"{duration(now - began):>7}  {one_line(started.job.id)}"
            for slot in started.slots:
                doing.setdefault((started.step.pool, slot), []).append(text)
        done = self._total - len(self._left)
        rows = [f"{done}/{self._total} done, about {duration(self._time_left(now))} left"]
        for pool in self._pools:
            for device in pool.devices:
                jobs = " | ".join(doing.get((pool.name, device.id), ["   idle"]))
                rows.append(f"  {pool.name} {device.id:<3}{jobs}")
        return Group(*(Text(row, no_wrap=True, overflow="ellipsis") for row in rows))

    def _time_left(self, now: float) -> float:
        ahead = [(step, step.est_time) for steps in self._left.values() for step in steps]
        for started, began in self._running.values():
            ahead.append((started.step, max(started.step.est_time - (now - began), 0)))
        spread = [
            sum(left * step.width / step.seats for step, left in ahead if step.pool == pool.name)
            / len(pool.devices)
            for pool in self._pools
        ]
        return max([0.0, *spread, *(left for _, left in ahead)])
