"""Gathers samples from GitHub's job logs, several at once, remembering each job's timings."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ci_toolkit.est_time.samples import Samples, bare_job_name, suite_of_job
from ci_toolkit.model.config import EstTimes
from ci_toolkit.model.errors import HostError
from ci_toolkit.parsers.records import Timing, epoch
from ci_toolkit.repo.writing import write_whole
from ci_toolkit.services.github.actions import Actions, RunJob
from ci_toolkit.services.github.client import Refused

WORKERS = 16
CACHE_FORMAT = 1
_GONE = {410: "the log has expired", 404: "there is no log"}


class Fetched(msgspec.Struct):
    runs: int = 0
    logs: int = 0
    cached: int = 0
    #: The names of the jobs whose log could not be read, by cause.
    unread: dict[str, list[str]] = {}
    #: Jobs that match neither a suite nor [est_times] jobs.
    unknown_jobs: set[str] = set()
    cut_short: str = ""


class _Log(msgspec.Struct):
    format: int
    timings: list[Timing] = []
    #: Why it can never be read.
    gone: str = ""


#: A run's jobs, each with the download of its log.
_Downloads = list[tuple[RunJob, Future[tuple[_Log, bool]]]]


class Gatherer:
    def __init__(self, actions: Actions, cache: Path, samples: Samples, rules: EstTimes) -> None:
        self._actions = actions
        self._cache = cache
        self._samples = samples
        self._rules = rules
        self._fetched = Fetched()

    def gather(self, progress: Callable[[Fetched], None], workers: int = WORKERS) -> Fetched:
        pool = ThreadPoolExecutor(workers)
        pending: deque[_Downloads] = deque()
        try:
            for jobs in self._usable_runs():
                pending.append([(job, pool.submit(self._log_of, job)) for job in jobs])
                # One run ahead keeps the workers fed, and wastes little when we have enough.
                while len(pending) > (1 if workers > 1 else 0):
                    self._take(pending.popleft(), progress)
                if self._samples.all_have(self._rules.window):
                    break
            while pending and not self._samples.all_have(self._rules.window):
                self._take(pending.popleft(), progress)
        except HostError as error:
            if not (self._fetched.runs or pending):
                raise
            self._fetched.cut_short = str(error)
            while pending:
                self._take(pending.popleft(), progress)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return self._fetched

    def _usable_runs(self) -> Iterator[list[RunJob]]:
        actions, rules = self._actions, self._rules
        runs = actions.runs(actions.workflow(rules.workflow), rules.branch, rules.event)
        usable = (list(filter(self._usable, actions.jobs(run))) for run in runs)
        return islice(filter(None, usable), rules.max_runs)

    def _usable(self, job: RunJob) -> bool:
        def matches(patterns: tuple[str, ...]) -> bool:
            return any(fnmatchcase(name, p) for name in (job.name, bare) for p in patterns)

        bare = bare_job_name(job.name)
        if job.conclusion not in ("success", "failure") or matches(self._rules.skip_jobs):
            return False
        if suite_of_job(job.name, self._samples.suites) or matches(self._rules.jobs):
            return True
        self._fetched.unknown_jobs.add(bare)
        return False

    def _take(self, run: _Downloads, progress: Callable[[Fetched], None]) -> None:
        fetched = self._fetched
        fetched.runs += 1
        for job, download in run:
            try:
                log, cached = download.result()
            except HostError as error:
                log, cached = _Log(CACHE_FORMAT, gone=str(error).rstrip(".")), False
            if log.gone:
                fetched.unread.setdefault(log.gone, []).append(f"{job.name} ({job.id})")
            else:
                fetched.logs += 1
                fetched.cached += cached
            for timing in log.timings:
                if job.conclusion == "success" or timing.status is not None:
                    at = timing.at or epoch(job.completed_at)
                    run_id = timing.run or f"job {job.id}"
                    self._samples.add(replace(timing, job=job.name, at=at, run=run_id))
            progress(fetched)

    def _log_of(self, job: RunJob) -> tuple[_Log, bool]:
        """The log's timings, and whether they came from the cache."""
        path = self._cache / f"{job.id}.json"
        with suppress(OSError, msgspec.DecodeError):
            if (log := msgspec.json.decode(path.read_bytes(), type=_Log)).format == CACHE_FORMAT:
                return log, True
        try:
            log = _Log(CACHE_FORMAT, self._actions.timings(job))
        except Refused as refusal:
            if refusal.status not in _GONE:
                raise
            log = _Log(CACHE_FORMAT, gone=_GONE[refusal.status])
            if refusal.status == 404:  # That may be the token's fault, so it is asked again.
                return log, False
        with suppress(HostError):  # Without a cache, the next run is only slower.
            write_whole(path, msgspec.json.encode(log))
        return log, False
