"""Keeps results.json and events.jsonl up to date, so that a killed run leaves valid files."""

import time
from pathlib import Path

import msgspec

from ci_toolkit.model import events
from ci_toolkit.model.result import RESULTS_FORMAT, Result, Run
from ci_toolkit.repo.writing import write_whole, writing
from ci_toolkit.reports.junit import write_junit

_INTERVAL = 1.0


class ResultFiles:
    def __init__(self, out: Path) -> None:
        self._out = out
        self._journal = out / "events.jsonl"
        self._run: Run | None = None
        self._results: dict[str, Result] = {}
        self._began = self._written_at = time.monotonic()
        self._stale = False

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.RunStarted(run):
                self._run = run
                self._results = {result.id: result for result in run.results}
                self._write_unfinished(run)
                with writing(self._journal):
                    self._journal.write_bytes(b"")
            case events.JobsFound(parent, _, pending):
                self._results.pop(parent, None)
                self._results |= {result.id: result for result in pending}
                self._stale = True
            case events.JobEnded(result, is_setup=False) if self._run:
                self._results[result.id] = result
                self._stale = True
                entry = {"format": RESULTS_FORMAT, "run_id": self._run.run_id}
                line = msgspec.json.encode(msgspec.structs.asdict(result) | entry)
                with writing(self._journal), self._journal.open("ab") as journal:
                    journal.write(line + b"\n")
            case events.Tick() if self._run and self._stale:
                if time.monotonic() - self._written_at >= _INTERVAL:
                    self._write_unfinished(self._run)
            case events.RunEnded(run):
                write_results(run, self._out)

    def _write_unfinished(self, run: Run) -> None:
        self._stale, self._written_at = False, time.monotonic()
        results = tuple(self._results.values())
        so_far = round(self._written_at - self._began, 3)
        run = msgspec.structs.replace(run, results=results, duration_s=so_far)
        write_whole(self._out / "results.json", msgspec.json.encode(run))


def write_results(run: Run, out: Path) -> None:
    write_whole(out / "results.json", msgspec.json.format(msgspec.json.encode(run), indent=1))
    write_junit(run, out)
