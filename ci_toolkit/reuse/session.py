"""Reuse for one run: it decides before the jobs are built, and then listens to the run."""

import os
import shutil
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ci_toolkit.model import events
from ci_toolkit.model.config import Config, ReuseMode
from ci_toolkit.model.grouping import grouped
from ci_toolkit.model.item import Decision, Item, ModuleTry
from ci_toolkit.model.result import Result, Run, Status
from ci_toolkit.repo.paths import STATE_FOLDER, slug, state_folder
from ci_toolkit.reuse import closing
from ci_toolkit.reuse.checkout import Checkout, Unknown
from ci_toolkit.reuse.decide import READ_ONLY, Decider
from ci_toolkit.reuse.differences import Rules
from ci_toolkit.reuse.environment import Environment, JobSettings, describe
from ci_toolkit.reuse.outlines import Outlines
from ci_toolkit.reuse.recorder import Passed, PassRecorder, is_clean
from ci_toolkit.reuse.store import Store, folder_for, stamp
from ci_toolkit.reuse.tries import errors_of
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
        self._first: dict[str, Decision] = {}
        self._errors: dict[tuple[str, ModuleTry], str] = {}
        #: The traces of a lane's files, and where its container had the root.
        self._of_lane: dict[str, list[Path]] = {}
        self._workspace = ""
        self._unproven: set[str] = set()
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
                self._outlines = Outlines(self._checkout, self._store)
                self._decider = Decider(self._checkout, self._store, self._outlines, harmless)
            except Unknown as why:
                self._unknown = str(why)

    @property
    def warnings(self) -> list[str]:
        return [f"no pass is reused or stored, since {self._unknown}."] if self._unknown else []

    def stores_passes_of(self, suite: str) -> bool:
        return bool(self._checkout) and self._policies[suite].mode != "off"

    @property
    def top(self) -> str:
        return self._checkout.top if self._checkout else ""

    def traces(self, suite: str) -> bool:
        return bool(self._checkout) and self._policies[suite].traces

    def decide(self, items: Sequence[Item]) -> dict[str, Decision]:
        """It has none where reuse is off. Under an audit, no decision skips its job."""
        for (suite, backend), own in grouped(items, lambda i: (i.suite, i.backend)).items():
            if modules := self.untried(own):
                given = self._policies[suite].job_settings(backend)
                # Only a dry run gets here with a container, and it starts none.
                errors = [""] * len(modules) if given.image else errors_of(modules, given)
                self.note_tried(suite, modules, errors)
        decisions = {}
        for item in items:
            if not (decision := self._first_decision(item)):
                continue
            for module in decision.tries:
                if error := self._errors[item.suite, self._absolute(module)]:
                    decision = Decision(f"{module.path}: {error}", meets_change=True)
            self._decisions[item.id] = decisions[item.id] = decision
            if decision.why == READ_ONLY:
                self._doubts[f"no pass is reused, since {READ_ONLY}."] = None
            if self._audit and decision.reusable:
                decisions[item.id] = Decision(f"it is audited, though {decision.why}")
        return decisions

    def untried(self, items: Sequence[Item]) -> list[ModuleTry]:
        """The modules that must load for the passes of these items to hold, with absolute paths."""
        found = ((item.suite, self._first_decision(item)) for item in items)
        tries = {(suite, one) for suite, own in found for one in (own.tries if own else ())}
        return sorted(
            new for suite, one in tries if (suite, new := self._absolute(one)) not in self._errors
        )

    def note_tried(self, suite: str, modules: Sequence[ModuleTry], errors: Sequence[str]) -> None:
        self._errors |= {(suite, one): error for one, error in zip(modules, errors, strict=True)}

    def store_none_of(self, files: Collection[str]) -> None:
        """These files of a lane run fewer tests than pytest's arguments select."""
        self._unproven.update(files)

    def keep_traces(self, traces: Mapping[str, Sequence[Path]], workspace: str) -> None:
        """Takes the traces of a lane's files, which lie in a folder that is about to go."""
        kept = {path: self._traces / path.name for own in traces.values() for path in own}
        try:
            for path, place in kept.items():
                shutil.copyfile(path, place, follow_symlinks=False)
        except OSError:
            return
        self._workspace = workspace
        self._of_lane = {file: [kept[path] for path in own] for file, own in traces.items()}

    def spared_seconds(self, results: Sequence[Result]) -> float:
        reused = (result.id for result in results if result.status is Status.REUSED)
        return round(sum(self._decisions[id].seconds for id in reused if id in self._decisions), 3)

    def _first_decision(self, item: Item) -> Decision | None:
        """The decision before any module has been tried."""
        policy = self._policies[item.suite]
        if policy.mode == "off" or not self._decider:
            return None

        def environment() -> Environment:
            return _known(self._before(item.suite, item.backend))

        if item.id not in self._first:
            name, by_trace = self._name(item), policy.mode == "traced"
            self._first[item.id] = self._decider.decide(name, item.path, environment, by_trace)
        return self._first[item.id]

    def _absolute(self, module: ModuleTry) -> ModuleTry:
        return module._replace(
            path=f"{self.top}/{module.path}", folder=f"{self.top}/{module.folder}"
        )

    def trace_of(self, suite: str, name: str) -> str:
        """A step's `trace`. `name` is a job's id, a shell line, or for warm start the suite's."""
        return f"{self._trace_file(name)}\n{self.top}/" if self.traces(suite) else ""

    def on_event(self, event: events.Event) -> None:
        match event:
            case events.RunStarted(run) if self._checkout:
                state_folder(self._config.root)
                with suppress(OSError):  # The passes then have no trace, and say so.
                    self._traces.mkdir(0o700, parents=True)
                self._recorder = PassRecorder(self._checkout, self._store, self._outlines, run)
            case events.StepStarted(job) if job.backend:  # A set-up job has no pass.
                self._began.setdefault(job.id, time.time_ns())
            case events.RanBeforeFailure(files):
                for file in files:
                    self._unproven.add(file.id)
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
                if result.by_test and result.id not in self._unproven:
                    self._store_if_clean(result)
        self._recorder.close(_PATIENCE_AFTER_SIGNAL if interrupted else None)
        shutil.rmtree(self._traces, ignore_errors=True)
        if not interrupted:
            self._store.prune()
        troubles = list(self._recorder.troubles)[:3]
        notices = [events.Notice(f"some passes were not stored: {why}.", True) for why in troubles]
        notices += map(events.Notice, closing.lines(self._decisions, self._recorder))
        return doubts + notices + (closing.audit(self._decisions, run) if self._audit else [])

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
        traces = [*map(self._trace_file, names), *self._of_lane.get(result.id, ())]
        why_none = "" if policy.traces else "it ran without one, or in a container"
        if policy.traces and result.by_test and result.id not in self._of_lane:
            why_none = "it did not run in a process of its own"
        passed = Passed(
            job=self._name(result),
            result=result,
            environment=lambda: _known(self._after(result.suite, result.backend)),
            began_ns=self._began.get(result.id, 0),
            set_up_ns=next(iter(self._began.values()), 0),
            ended=stamp(),
            traces=why_none or traces,
            lines=policy.lines,
            workspace=self._workspace,
        )
        self._recorder.add(passed)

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
