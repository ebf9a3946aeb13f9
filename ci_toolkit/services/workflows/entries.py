"""Decides which jobs the workflow has, on which events each is due, and what it waits for."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple, get_args

from ci_toolkit.model.config import Cloud, Event, Lane, Runnable, Settings, task_name
from ci_toolkit.model.errors import InputError, named, nearest
from ci_toolkit.model.grouping import grouped
from ci_toolkit.model.registration import Registration

EVENTS: tuple[Event, ...] = get_args(Event)
_AT_NIGHT: tuple[Event, ...] = ("schedule", "workflow_dispatch")
#: GitHub takes 100 characters, and a merge job's id is longer than its entry's.
_LONGEST_ID = 90


class WorkflowEntry(NamedTuple):
    """One command that the workflow runs, in one job or in a matrix of parts."""

    command: str
    name: str
    settings: Runnable | Cloud
    #: What sets it apart from the other entries of its suite, and the flags that select it.
    variant: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    backend: str = ""
    nightly: bool = False
    #: `events` is then meant for the suite's other files.
    beside_others: bool = False
    #: Its name alone would give it the id of another entry.
    clashes: bool = False

    @property
    def id(self) -> str:
        kind = "suite" if self.command == "run" else self.command
        id = re.sub("[^A-Za-z0-9-]", "_", "-".join([kind, task_name(self.name), *self.variant]))
        if not self.clashes and len(id) <= _LONGEST_ID:
            return id
        digest = hashlib.sha256(ascii((self.name, self.variant)).encode()).hexdigest()[:8]
        return f"{id[: _LONGEST_ID - 9]}-{digest}"

    @property
    def runs_on(self) -> list[str]:
        return [label.replace("{backend}", self.backend) for label in self.settings.runs_on]

    @property
    def needs_devices(self) -> bool:
        own = self.settings
        if isinstance(own, Cloud) or own.allow_cpu:
            return False
        if isinstance(own, Lane):
            return own.needs_devices
        return not {*getattr(own, "modes", [self.backend])} <= {"cpu", "sim"}

    @property
    def keeps_compiled(self) -> bool:
        return not isinstance(self.settings, Cloud) and self.settings.keeps_compiled

    @property
    def events(self) -> set[Event]:
        own = self.settings
        if own.events is not None and not self.beside_others:
            # What guards a pull request must also guard its place in the merge queue.
            return {*own.events, *(["merge_group"] if "pull_request" in own.events else ())}
        if not self.nightly:
            return set(EVENTS)
        return {*_AT_NIGHT, *(["pull_request"] if own.pr_label and not self.beside_others else ())}


def find_entries(settings: Settings, registrations: Sequence[Registration]) -> list[WorkflowEntry]:
    workflow = settings.workflow
    enabled = (r for r in registrations if r.disabled is None)
    suites = grouped(sorted(enabled, key=lambda r: r.suite), lambda r: r.suite)
    lanes = {name: lane for name, lane in settings.lanes.items() if not lane.template}
    entries = [
        entry
        for name in _chosen("suite", workflow.suites, suites)
        for entry in _of_suite(name, settings, suites[name])
    ]
    others: list[tuple[str, Sequence[str] | None, Mapping[str, Runnable | Cloud]]] = [
        ("lane", workflow.lanes, lanes),
        ("pipeline", workflow.pipelines, settings.pipelines),
        ("cloud", workflow.cloud, settings.cloud),  # These cost money, so none is the default.
    ]
    for command, chosen, known in others:
        entries += (
            WorkflowEntry(command, name, known[name]) for name in _chosen(command, chosen, known)
        )
    if not entries:
        raise InputError(
            "there is nothing for a workflow to run. Name suites in [workflow] suites."
        )
    # GitHub does not tell ids apart by their case.
    times = Counter(entry.id.lower() for entry in entries)
    return [entry._replace(clashes=times[entry.id.lower()] > 1) for entry in entries]


def earlier_stages(entries: Sequence[WorkflowEntry]) -> dict[str, list[WorkflowEntry]]:
    """For each entry's id, all that it waits for, also through others that may not be due."""
    by_id = {entry.id: entry for entry in entries}
    direct = {entry.id: [other.id for other in _needed_by(entry, entries)] for entry in entries}
    found: dict[str, dict[str, None]] = {}
    try:
        for id in TopologicalSorter(direct).static_order():
            found[id] = {one: None for other in direct[id] for one in (*found[other], other)}
    except CycleError as error:
        cycle = " needs ".join(by_id[id].name for id in reversed(error.args[1]))
        raise InputError(f"{cycle}. Remove one of these from `needs`.") from error
    return {id: [by_id[other] for other in others] for id, others in found.items()}


def _chosen(kind: str, chosen: Sequence[str] | None, known: Mapping[str, object]) -> list[str]:
    names: list[str] = []
    for pattern in known if chosen is None else chosen:
        matching = [pattern] if pattern in known else [n for n in known if fnmatchcase(n, pattern)]
        if not matching:
            named(kind, pattern, known)
        names += matching
    return list(dict.fromkeys(names))


def _of_suite(
    name: str, settings: Settings, members: Sequence[Registration]
) -> Iterator[WorkflowEntry]:
    """The entry that needs no flag has the plain name."""
    suite = settings.suite(name)
    backends = [suite.backend] if suite.backend else sorted({r.backend for r in members})
    for backend in backends:
        kinds = {
            r.nightly for r in members if r.backend == backend and (r.nightly or not suite.nightly)
        }
        for nightly in sorted(kinds):
            variant = [backend] * (len(backends) > 1) + ["nightly"] * (nightly and len(kinds) > 1)
            flags = ["--device", backend] * (len(backends) > 1)
            flags += ["--nightly"] * (nightly and not suite.nightly)
            beside = nightly and len(kinds) > 1
            yield WorkflowEntry(
                "run", name, suite, tuple(variant), tuple(flags), backend, nightly, beside
            )


def _needed_by(entry: WorkflowEntry, entries: Sequence[WorkflowEntry]) -> Iterator[WorkflowEntry]:
    for pattern in entry.settings.needs:
        matching = [e for e in entries if e.name == pattern or fnmatchcase(e.name, pattern)]
        if not matching:
            advice = nearest(pattern, {other.name for other in entries})
            raise InputError(
                f"{entry.name} needs {pattern!r}, which has no job in the workflow. {advice}"
            )
        yield from (other for other in matching if other[:2] != entry[:2])
