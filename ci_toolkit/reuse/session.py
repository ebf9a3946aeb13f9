"""Reuse for one run: it decides before the jobs are built, and then listens to the run."""

import os
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ci_toolkit.model import events
from ci_toolkit.model.config import Config, ReuseMode
from ci_toolkit.model.item import Decision, Item
from ci_toolkit.model.result import Result, Run, Status
from ci_toolkit.repo.paths import STATE_FOLDER, slug, state_folder
from ci_toolkit.reuse.checkout import Checkout, Unknown
from ci_toolkit.reuse.decide import READ_ONLY, Decider
from ci_toolkit.reuse.differences import Rules
from ci_toolkit.reuse.environment import Environment, JobSettings, describe
from ci_toolkit.reuse.recorder import Passed, PassRecorder, is_clean
from ci_toolkit.reuse.store import Store, folder_for, stamp
from ci_toolkit.rules.whole_run import why_unproven

_PATIENCE_AFTER_SIGNAL = 1.0


class ReusePolicy(NamedTuple):
    """How one suite, lane or pipeline uses passes."""

    mode: ReuseMode
    #: Its passes are traced, even where this run reuses only exact ones.
    traces: bool
    #: Gives the jobs' settings for a backend.
    job_settings: Callable[[str], JobSettings]
    #: The shell lines that run before or after each job, each with its folder.
    lines: tuple[tuple[str, str], ...] = ()


class ReuseSession:
    def __init__(
        self,
        config: Config,
        kind: str,
        policies: Mapping[str, ReusePolicy],
        out: Path | None,
        audit: bool,
    ) -> None:
        """`policies` is by the name of the suite, lane or pipeline."""
        self._config, self._kind, self._policies, self._audit = config, kind, policies, audit
        folder, rules = folder_for(config.root), config.settings.reuse
        self._store = Store(folder, rules.max_age)
        self._traces = config.root / STATE_FOLDER / "runs" / f"traces-{os.urandom(6).hex()}"
        self._checkout: Checkout | None = None
        self._decider: Decider | None = None
        self._recorder: PassRecorder | None = None
        self._decisions: dict[str, Decision] = {}
        self._suspects: set[str] = set()
        self._began: dict[str, int] = {}
        # Set-up may install packages, so a pass is stored under what is found after it.
        self._before, self._after = cache(self._describe), cache(self._describe)
        self._unknown = ""
        self._doubts: dict[str, None] = {}
        if any(policy.mode != "off" for policy in policies.values()):
            try:
                self._checkout = Checkout(config.root, [folder, *filter(None, [out])])
                durations = [config.settings.suite(name).durations or "" for name in policies]
                harmless = Rules(rules, self._checkout.root, durations)
                self._decider = Decider(self._checkout, self._store, harmless)
            except Unknown as why:
                self._unknown = str(why)

    @property
    def warnings(self) -> list[str]:
        return [f"no pass is reused or stored, since {self._unknown}."] if self._unknown else []

    def stores_passes_of(self, suite: str) -> bool:
        return bool(self._checkout) and self._policies[suite].mode != "off"

    def decide(self, item: Item) -> Decision | None:
        """None where reuse is off. Under an audit, no decision skips its job."""
        policy = self._policies[item.suite]
        if policy.mode == "off" or not self._decider:
            return None

        def environment() -> Environment:
            return _known(self._before(item.suite, item.backend))

        by_trace = policy.mode == "traced"
        decision = self._decider.decide(self._name(item), item.path, environment, by_trace)
        self._decisions[item.id] = decision
        if decision.why == READ_ONLY:
            self._doubts[f"no pass is reused, since {READ_ONLY}."] = None
        if self._audit and decision.reusable:
            return Decision(f"it is audited, though {decision.why}")
        return decision

    def trace_of(self, suite: str, name: str) -> str:
        """A step's `trace`. `name` is a job's id, a shell line, or for warm start the suite's."""
        if not (self._checkout and self._policies[suite].traces):
            return ""
        return f"{self._trace_file(name)}\n{self._checkout.top}/"

    def on_event(self, event: events.Event) -> None:
        match event:
            case events.RunStarted(run) if self._checkout:
                state_folder(self._config.root)
                with suppress(OSError):  # The passes then have no trace, and say so.
                    self._traces.mkdir(0o700, parents=True)
                self._recorder = PassRecorder(self._checkout, self._store, run)
            case events.StepStarted(job) if job.backend:  # A set-up job has no pass.
                self._began.setdefault(job.id, time.time_ns())
            case events.RanBeforeFailure(files):
                for file in files:
                    self._suspects.add(file.id)
                    self._end_passes(self._name(file))
            case events.JobEnded(result, is_setup=False) if result.suite in self._policies:
                self._ended(result)

    def finish(self, run: Run, interrupted: bool) -> list[events.Notice]:
        """The notices for the end of the run."""
        doubts = [events.Notice(text, warning=True) for text in self._doubts]
        is_unproven = any(why_unproven(run.accelerators))
        for result in run.results if is_unproven else ():
            if result.status.succeeded:  # Reused, it would never be asked about the device again.
                self._end_passes(self._name(result))
        if not self._recorder:
            return doubts
        # The last worker of a spread lane may find more tests in any file, so it must have run.
        if not (interrupted or is_unproven) and all(
            r.file and r.status is not Status.CANCELLED for r in run.results
        ):
            for result in run.results:
                if result.by_test and result.id not in self._suspects:
                    self._store_if_clean(result)
        self._recorder.close(_PATIENCE_AFTER_SIGNAL if interrupted else None)
        shutil.rmtree(self._traces, ignore_errors=True)
        if not interrupted:
            self._store.prune()
        troubles = list(self._recorder.troubles)[:3]
        notices = [events.Notice(f"some passes were not stored: {why}.", True) for why in troubles]
        return doubts + notices + (self._audited(run) if self._audit else [])

    def _ended(self, result: Result) -> None:
        if result.status.at_fault or result.status in (Status.FLAKY, Status.QUARANTINED):
            self._end_passes(self._name(result))
        elif not result.by_test:
            self._store_if_clean(result)

    def _end_passes(self, name: str) -> None:
        # With reuse off, too, a failure must end the passes that are stored.
        if self._recorder or any(self._store.passes(name)):
            try:
                self._store.add_failure(name)
            except OSError:
                self._remove_passes(name)

    def _remove_passes(self, name: str) -> None:
        try:
            self._store.remove_passes(name)
        except OSError as error:
            text = (
                f"a failure could not be recorded in {folder_for(self._config.root)} "
                f"({error.strerror}), so the passes there cannot be trusted. Delete them."
            )
            self._doubts[text] = None

    def _store_if_clean(self, result: Result) -> None:
        policy = self._policies[result.suite]
        if not (self._recorder and policy.mode != "off" and is_clean(result)):
            return
        names = (result.suite, *(line for line, _ in policy.lines), result.id)
        traces = list(map(self._trace_file, names))
        passed = Passed(
            job=self._name(result),
            result=result,
            environment=lambda: _known(self._after(result.suite, result.backend)),
            began_ns=self._began.get(result.id, 0),
            set_up_ns=next(iter(self._began.values()), 0),
            ended=stamp(),
            traces=traces if policy.traces else "it ran without one, or in a container",
            lines=policy.lines,
        )
        self._recorder.add(passed)

    def _audited(self, run: Run) -> list[events.Notice]:
        chosen = [r for r in run.results if (d := self._decisions.get(r.id)) and d.reusable]
        saved, total = (sum(r.duration_s for r in listed) for listed in (chosen, run.results))
        missed = [result.id for result in chosen if result.status.at_fault]
        text = (
            f"reuse audit: {len(chosen)} of {len(run.results)} job(s) would have been reused, "
            f"saving {saved:.1f} s of {total:.1f} s; {len(missed)} of those failed"
        )
        misses = (f"reuse would have missed the failure of {id}." for id in missed)
        return [events.Notice(text), *(events.Notice(miss, warning=True) for miss in misses)]

    def _name(self, job: Item | Result) -> str:
        file = job.path if isinstance(job, Item) else job.file
        own = file if self._kind == "suite" else job.id
        return "\n".join([self._kind, job.suite, job.backend, own])

    def _trace_file(self, name: str) -> Path:
        return self._traces / slug(name)

    def _describe(self, suite: str, backend: str) -> Environment | Unknown:
        assert self._checkout
        try:
            given = self._policies[suite].job_settings(backend)
            return describe(given, self._checkout, self._config.settings.reuse.ignore_env)
        except Unknown as why:
            return why


def _known(found: Environment | Unknown) -> Environment:
    if isinstance(found, Unknown):
        raise found
    return found
