"""The workflow that runs the suites, lanes and pipelines."""

import math
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ci_toolkit.model.config import Lane, Runnable, Settings, Suite, Workflow, task_name
from ci_toolkit.model.errors import InputError, named
from ci_toolkit.services.github import MATRIX_LIMIT
from ci_toolkit.services.workflows.render import (
    CHECKOUT,
    DOWNLOAD,
    PATHS_FILTER,
    UPLOAD,
    Table,
    around,
    as_yaml,
    labels,
    text,
)

OUT = "ci-results"
_GITHUB_HOSTED = re.compile(r"(ubuntu|windows|macos)-")
_NOT_A_FORK = (
    "(github.event_name != 'pull_request' || "
    "github.event.pull_request.head.repo.full_name == github.repository)"
)
_HAS_A_DIFF = "(github.event_name == 'push' || github.event_name == 'pull_request')"
#: The checkout is cleaned for each job, but a self-hosted runner keeps its tool cache.
_HISTORY = "${{ runner.tool_cache }}/ci-toolkit/${{ github.repository }}/history.sqlite"
_DEFAULT_MINUTES = 360
_SPARE_MINUTES = 15


class _Entry(NamedTuple):
    command: str
    name: str
    settings: Runnable

    @property
    def id(self) -> str:
        kind = "suite" if self.command == "run" else self.command
        return f"{kind}-{re.sub('[^A-Za-z0-9-]', '_', task_name(self.name))}"


def tests_workflow(settings: Settings, registered: Sequence[str], commands: Sequence[str]) -> Table:
    """`commands` are the names that nox and invoke already give to our own commands."""
    workflow = settings.workflow
    entries = list(_entries(settings, registered))
    if not entries:
        raise InputError(
            "there is nothing for a workflow to run. Name suites in [workflow] suites."
        )
    if len({entry.id for entry in entries}) < len(entries):
        raise InputError(
            "two names differ only in punctuation, so their jobs would clash. Rename one."
        )
    jobs = (
        {"changes": _changes(entries, workflow)} if any(e.settings.paths for e in entries) else {}
    )
    taken = set(commands)
    for entry in entries:
        jobs |= _jobs(entry, settings, _command(entry, task_name(entry.name) in taken))
        taken.add(task_name(entry.name))
    triggers: Table = {
        "push": workflow.branches and {"branches": list(workflow.branches)},
        "pull_request": {} if workflow.pull_requests else (),
        "schedule": workflow.schedule and [{"cron": when} for when in workflow.schedule],
        "workflow_dispatch": {},
    }
    keys = ("workflow", "event_name", "event.pull_request.number || github.ref")
    group = "-".join(f"${{{{ github.{key} }}}}" for key in keys)
    return {
        "name": workflow.name,
        "on": {event: details for event, details in triggers.items() if details != ()},
        "permissions": {"contents": "read"},
        "concurrency": {"group": group, "cancel-in-progress": True},
        "jobs": jobs,
    }


def _entries(settings: Settings, registered: Sequence[str]) -> Iterator[_Entry]:
    workflow = settings.workflow
    suites = {name: settings.suite(name) for name in registered}
    lanes = {name: lane for name, lane in settings.lanes.items() if not lane.template}
    kinds: list[tuple[str, Sequence[str] | None, Mapping[str, Runnable]]] = [
        ("run", workflow.suites, suites),
        ("lane", workflow.lanes, lanes),
        ("pipeline", workflow.pipelines, settings.pipelines),
    ]
    for command, chosen, known in kinds:
        for name in known if chosen is None else chosen:
            yield _Entry(command, name, named(command.replace("run", "suite"), name, known))


def _command(entry: _Entry, name_is_taken: bool) -> str:
    # exec, because a cancelled job's signal reaches only the step's first process.
    task = task_name(entry.name)
    if name_is_taken or task.startswith("-"):
        return text(shlex.join(["exec", "ci-toolkit", entry.command, entry.name]))
    return (
        f"exec invoke {task}"
        if entry.command == "lane"
        else f"exec nox -s {task.replace('-', '_')} --"
    )


def _changes(entries: Sequence[_Entry], workflow: Workflow) -> Table:
    filters = {e.id: [*e.settings.paths, workflow.file] for e in entries if e.settings.paths}
    filtering = {"id": "filter", **PATHS_FILTER, "with": {"filters": text(as_yaml(filters))}}
    return {
        "name": "check-changes",
        "runs-on": "ubuntu-latest",
        "timeout-minutes": 10,
        "permissions": {"contents": "read", "pull-requests": "read"},
        # With no diff to look at, the step is skipped and everything runs.
        "outputs": {id: f"${{{{ steps.filter.outputs.{id} != 'false' }}}}" for id in filters},
        "steps": [CHECKOUT, {"if": _HAS_A_DIFF, **filtering}],
    }


def _jobs(entry: _Entry, settings: Settings, command: str) -> Table:
    own, workflow = entry.settings, settings.workflow
    # If the filter itself fails, run: a skipped job would count as a passed check.
    conditions = [f"needs.changes.outputs.{entry.id} != 'false'"] if own.paths else []
    if not all(map(_GITHUB_HOSTED.match, own.runs_on)):
        conditions.append(_NOT_A_FORK)
    gate: Table = {"needs": ["changes"]} if own.paths else {}
    if conditions:
        gate["if"] = f"${{{{ {' && '.join(['!cancelled()', *conditions])} }}}}"
    parts = own.parts if isinstance(own, Suite | Lane) else None
    target = own.target_time if isinstance(own, Suite) else None
    if (parts or 1) > MATRIX_LIMIT:
        raise InputError(
            f"{entry.name}: a matrix holds {MATRIX_LIMIT} jobs at most. Lower `parts`."
        )
    split = bool(target) or (parts or 1) > 1
    flags = " --part ${{ matrix.part }}" if split else ""
    artifact = f"{entry.id}.${{{{ strategy.job-index }}}}" if split else entry.id
    job = {
        "name": text(entry.name) + (" (${{ matrix.part }})" if split else ""),
        **gate,
        "runs-on": labels(own.runs_on),
        "timeout-minutes": own.timeout_minutes or _minutes(own),
        "steps": around(
            workflow,
            {
                "name": "Run",
                "run": f"{command}{flags} --out {OUT}",
                "env": _environment(own, settings),
            },
            _upload(artifact),
            *workflow.after,
        ),
    }
    if not split:
        return {entry.id: job}
    steps, jobs = job.pop("steps"), {}
    matrix: object = {"part": [f"{n + 1}/{parts}" for n in range(parts or 1)]}
    if target:
        planner = f"plan-{entry.id}"
        jobs[planner] = _plan(entry, target, workflow, gate)
        job.pop("if", None)
        job["needs"] = [planner]
        matrix = f"${{{{ fromJSON(needs.{planner}.outputs.matrix) }}}}"
    jobs[entry.id] = job | {"strategy": {"fail-fast": False, "matrix": matrix}, "steps": steps}
    return jobs | {f"merge-{entry.id}": _merge(entry, workflow, conditions)}


def _plan(entry: _Entry, target: str, workflow: Workflow, gate: Table) -> Table:
    words = ["ci-toolkit", "plan", entry.name, "--target-time", target, "--github-output"]
    return {
        "name": f"plan {text(entry.name)}",
        **gate,
        "runs-on": labels(workflow.runs_on),
        "timeout-minutes": _SPARE_MINUTES,
        "outputs": {"matrix": "${{ steps.plan.outputs.matrix }}"},
        "steps": around(workflow, {"id": "plan", "run": text(shlex.join(words))}),
    }


def _merge(entry: _Entry, workflow: Workflow, conditions: list[str]) -> Table:
    download = {"pattern": f"{entry.id}.*", "path": "ci-parts"}
    return {
        "name": f"merge {text(entry.name)}",
        "needs": [*(["changes"] if entry.settings.paths else []), entry.id],
        # Always, so that a part that never ran is a failure here and not a skipped check.
        "if": f"${{{{ {' && '.join(['always()', *conditions])} }}}}",
        "runs-on": labels(workflow.runs_on),
        "timeout-minutes": _SPARE_MINUTES,
        "steps": around(
            workflow,
            {**DOWNLOAD, "with": download},
            {"name": "Merge", "run": f"ci-toolkit merge ci-parts --out {OUT}"},
            _upload(entry.id),
        ),
    }


def _upload(name: str) -> Table:
    details = {"name": name, "path": OUT, "overwrite": True}
    return {"if": "always()", **UPLOAD, "with": details}


def _environment(own: Runnable, settings: Settings) -> dict[str, str]:
    container = settings.containers.get(getattr(own, "container", None) or "")
    secrets = [
        name
        for name in (*own.secrets, *(container.secrets if container else ()))
        if name not in own.env
    ]
    if odd := [name for name in secrets if not re.fullmatch(r"[A-Za-z_]\w*", name, re.A)]:
        raise InputError(f"{odd[0]!r} cannot be the name of a GitHub secret. Correct `secrets`.")
    label = next(
        (label for label in reversed(own.runs_on) if label != "self-hosted"), "self-hosted"
    )
    ours = {"CI_RUNNER_LABEL": label, "CI_TOOLKIT_HISTORY": _HISTORY}
    return ours | {name: f"${{{{ secrets.{name} }}}}" for name in secrets}


def _minutes(own: Runnable) -> int:
    return (
        math.ceil(own.timeout / 60) + _SPARE_MINUTES if isinstance(own, Lane) else _DEFAULT_MINUTES
    )
