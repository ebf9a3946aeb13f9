"""The workflow that runs the suites, lanes, pipelines and cloud jobs."""

import math
import re
import shlex
from collections.abc import Callable, Collection, Sequence

from ci_toolkit.model.config import Cloud, Lane, Pipeline, Settings, Suite, Workflow, task_name
from ci_toolkit.model.errors import InputError
from ci_toolkit.model.result import COVERAGE_FILE
from ci_toolkit.registry.labels import PR_LABELS_VARIABLE
from ci_toolkit.services.containers import IMAGE_LIMIT
from ci_toolkit.services.github import MATRIX_LIMIT
from ci_toolkit.services.workflows import gate
from ci_toolkit.services.workflows.carried import RUN_STEP, carried_by, carried_by_merge
from ci_toolkit.services.workflows.changes import RECORD, changes_job, record_job
from ci_toolkit.services.workflows.entries import WorkflowEntry, earlier_stages
from ci_toolkit.services.workflows.render import (
    CHECKOUT,
    DOWNLOAD,
    INSTALL_VARIABLES,
    IS_A_PULL_REQUEST,
    UPLOAD,
    Table,
    around,
    expression,
    labels,
    text,
)

OUT = "ci-results"
_PR_LABELS = expression(IS_A_PULL_REQUEST, "toJSON(github.event.pull_request.labels.*.name) || ''")
_ATTEMPT = expression("github.run_attempt")
_PART_NUMBER = expression("steps.part.outputs.number")
#: The checkout is cleaned for each job, but a self-hosted runner keeps its tool cache.
_HISTORY = "${{ runner.tool_cache }}/ci-toolkit/${{ github.repository }}/history.sqlite"
#: Every runner has these already.
_RUNNERS_OWN = re.compile(r"HOME|PWD|USER|PATH|TMPDIR|(RUNNER|GITHUB|XDG)_\w+")
_DEFAULT_MINUTES = 360
_SPARE_MINUTES, _SETUP_MINUTES = 15, 60
_INSTALL_COVERAGE = {
    "name": "Install coverage.py",
    "if": f"hashFiles('ci-parts/**/{COVERAGE_FILE}') != ''",
    "run": (
        'python3 -m venv "$RUNNER_TEMP/coverage"\n'
        '"$RUNNER_TEMP/coverage/bin/pip" install --quiet "coverage[toml]"\n'
        'echo "$RUNNER_TEMP/coverage/bin" >>"$GITHUB_PATH"\n'
    ),
}


def tests_workflow(
    settings: Settings,
    entries: Sequence[WorkflowEntry],
    commands: Collection[str],
    front_ends: Collection[str],
    files_of: Callable[[WorkflowEntry], Sequence[str]],
) -> Table:
    """`commands` have their names in nox and invoke already. `front_ends` are those set up.

    `files_of` gives the files that count for an entry whatever its `paths` say.
    """
    workflow, earlier = settings.workflow, earlier_stages(entries)
    jobs_of = {entry.id: _job_ids(entry) for entry in entries}
    filtered = [entry for entry in entries if entry.settings.paths]
    is_for_us = gate.for_us(entries, workflow)
    jobs = {gate.CHANGES: changes_job(filtered, workflow, is_for_us, files_of)} if filtered else {}
    sharers = sum(entry.keeps_compiled for entry in entries)
    owners: dict[str, object] = dict.fromkeys(commands)
    for entry in entries:
        has_session = owners.setdefault(task_name(entry.name), entry[:2]) == entry[:2]
        awaited = [job for other in earlier[entry.id] for job in jobs_of[other.id]]
        command = _command(entry, front_ends if has_session else ())
        jobs |= _jobs(entry, settings, command, awaited, gate.due(entry, is_for_us), sharers)
    check = _check_entry(entries, workflow)
    jobs[gate.CHECK] = _check(check, workflow, is_for_us)
    jobs[gate.NAME] = gate.required_check(
        [*entries, check], jobs_of | {check.id: [gate.CHECK]}, workflow
    )
    if filtered:
        jobs[RECORD] = record_job({entry.id: jobs_of[entry.id] for entry in filtered})
    # The push that replaces a waiting one also tests its changes.
    keys = ("workflow", "event_name", "event.pull_request.number || github.ref")
    group = "-".join(expression(f"github.{key}") for key in keys)
    if is_for_us:  # In a group of its own, a run for another label cancels nothing.
        group += "-" + expression(is_for_us, "'tests' || github.run_id")
    return {
        "name": workflow.name,
        "on": _triggers(workflow, by_label=bool(is_for_us)),
        "permissions": {"contents": "read"},
        "concurrency": {"group": group, "cancel-in-progress": expression(IS_A_PULL_REQUEST)},
        "env": INSTALL_VARIABLES,
        "jobs": jobs,
    }


def _triggers(workflow: Workflow, by_label: bool) -> Table:
    types = {"types": ["opened", "synchronize", "reopened", "labeled"]} if by_label else {}
    triggers: Table = {
        "push": workflow.branches and {"branches": list(workflow.branches)},
        "pull_request": types if workflow.pull_requests else (),
        "merge_group": {} if workflow.merge_queue else (),
        "schedule": workflow.schedule and [{"cron": when} for when in workflow.schedule],
        "workflow_dispatch": {},
    }
    return {event: details for event, details in triggers.items() if details != ()}


def _command(entry: WorkflowEntry, front_ends: Collection[str]) -> str:
    # exec, because a cancelled job's signal reaches only the step's first process.
    task, program = task_name(entry.name), "invoke" if entry.command == "lane" else "nox"
    if program not in front_ends or task.startswith("-"):
        words = ["ci-toolkit", entry.command, entry.name]
    elif program == "invoke":
        words = ["invoke", task]
    else:
        words = ["nox", "-s", task.replace("-", "_"), "--"]
    return text(shlex.join(["exec", *words, *entry.flags]))


def _check_entry(entries: Sequence[WorkflowEntry], workflow: Workflow) -> WorkflowEntry:
    """The check has no tests, so it is written as a lane that has only a runner and steps.

    Unless the toolkit is known to get onto [workflow] runs_on, it borrows a test job's runner.
    """
    settings = Lane(runs_on=workflow.runs_on)
    if not (workflow.install or any(len(_job_ids(entry)) > 1 for entry in entries)):
        other = min(entries, key=lambda e: (not gate.is_hosted(e.runs_on), e.needs_devices))
        settings = Lane(
            runs_on=tuple(other.runs_on), before=other.settings.before, forks=other.settings.forks
        )
    return WorkflowEntry("check", gate.CHECK, settings)


def _check(entry: WorkflowEntry, workflow: Workflow, is_for_us: str) -> Table:
    """Tests that run nowhere cannot make any other job red."""
    conditions = [*gate.due(entry, is_for_us), *gate.allowed(entry, workflow, split=False)]
    run = (
        "status=0\n"
        "ci-toolkit check --only-unrun || status=$?\n"
        "ci-toolkit workflow --check --only-unrun || status=$?\n"
        'exit "$status"\n'
    )
    before = entry.settings.before
    return {
        "name": "check-config",
        **({"if": expression(*conditions)} if conditions else {}),
        "runs-on": labels(entry.runs_on),
        "timeout-minutes": _spare_minutes([*workflow.before, *before]),
        "steps": around(workflow, {"name": "Check that all tests run", "run": run}, before=before),
    }


def _parts(entry: WorkflowEntry) -> tuple[int, str | None]:
    """The number of parts, and the target time, which wins."""
    own = entry.settings
    target = own.target_time if isinstance(own, Suite) else None
    count = 1 if isinstance(own, Cloud) else own.parts or 1
    if count > MATRIX_LIMIT:
        raise InputError(
            f"{entry.name}: a matrix holds {MATRIX_LIMIT} jobs at most. Lower `parts`."
        )
    return count, f"{target:.10g}" if isinstance(target, int | float) else target


def _job_ids(entry: WorkflowEntry) -> list[str]:
    count, target = _parts(entry)
    planner = [f"plan-{entry.id}"] if target else []
    return [*planner, entry.id, *([f"merge-{entry.id}"] if target or count > 1 else [])]


def _jobs(
    entry: WorkflowEntry,
    settings: Settings,
    command: str,
    awaited: Sequence[str],
    due: Sequence[str],
    sharers: int,
) -> Table:
    own, workflow = entry.settings, settings.workflow
    count, target = _parts(entry)
    split = bool(target) or count > 1
    needs = [*([gate.CHANGES] if own.paths else []), *awaited]
    conditions = [
        *due,
        *gate.allowed(entry, workflow, split),
        *map(gate.not_failed, awaited),
    ]
    # Without !cancelled(), GitHub would also skip it after a stage that was not due.
    start: Table = {"needs": needs} if needs else {}
    start |= {"if": expression("!cancelled()", *conditions)} if conditions else {}
    part = expression("matrix.part")
    carried = carried_by(entry, _PART_NUMBER if split else None, sharers)
    # Without it, a flag of ours that the user's pytest has too would stop the run.
    end = " --" if _is_by_test(entry) else ""
    run = {
        "name": "Run",
        "id": RUN_STEP,
        "run": f"{command}{f' --part {part}' if split else ''} --out {OUT}{end}",
        "env": _environment(entry, settings) | carried.env,
    }
    upload = _upload_of_part(entry) if split else [_upload(entry.id)]
    # With the commit before it, a suite can start with the files that have changed.
    depth = {"fetch-depth": 2} if entry.command == "run" else {}
    checkout = CHECKOUT | {"with": CHECKOUT["with"] | depth}
    steps = around(
        workflow,
        *(*carried.before, run, *upload, *carried.after, *own.after, *workflow.after),
        before=own.before,
        checkout=checkout,
    )
    job = {
        "name": _title(entry, *([part] if split else [])),
        **start,
        "runs-on": labels(entry.runs_on),
        "timeout-minutes": own.timeout_minutes or _minutes(entry, workflow),
    }
    if not split:
        return {entry.id: job | {"steps": steps}}
    jobs: Table = {}
    matrix: object = {"part": [f"{n + 1}/{count}" for n in range(count)]}
    if target:
        planner = f"plan-{entry.id}"
        jobs[planner] = _plan(entry, target, workflow, start)
        job |= {
            "needs": [planner],
            "if": expression("!cancelled()", f"needs.{planner}.result == 'success'"),
        }
        matrix = expression(f"fromJSON(needs.{planner}.outputs.matrix)")
    limit = {"max-parallel": own.max_parallel} if own.max_parallel else {}
    jobs[entry.id] = job | {
        "strategy": {"fail-fast": False, **limit, "matrix": matrix},
        "steps": steps,
    }
    return jobs | {f"merge-{entry.id}": _merge(entry, workflow, needs, conditions)}


def _is_by_test(entry: WorkflowEntry) -> bool:
    return isinstance(entry.settings, Lane) and entry.settings.is_by_test


def _title(entry: WorkflowEntry, *details: str) -> str:
    inside = ", ".join([*entry.variant, *details])
    return text(entry.name) + (f" ({inside})" if inside else "")


def _plan(entry: WorkflowEntry, target: str, workflow: Workflow, start: Table) -> Table:
    words = [
        "ci-toolkit",
        "plan",
        entry.name,
        *entry.flags,
        "--target-time",
        target,
        "--github-output",
    ]
    env = {"env": {PR_LABELS_VARIABLE: _PR_LABELS}} if workflow.label_prefix is not None else {}
    return {
        "name": f"plan {_title(entry)}",
        **start,
        "runs-on": labels(workflow.runs_on),
        "timeout-minutes": _spare_minutes(workflow.before),
        "outputs": {"matrix": expression("steps.plan.outputs.matrix")},
        "steps": around(workflow, {"id": "plan", "run": text(shlex.join(words)), **env}),
    }


def _merge(
    entry: WorkflowEntry, workflow: Workflow, needs: list[str], conditions: list[str]
) -> Table:
    # This takes the parts of every attempt, of which `merge` keeps the latest.
    download = {"pattern": f"{entry.id}.*", "path": "ci-parts"}
    carried = carried_by_merge(entry)
    return {
        "name": f"merge {_title(entry)}",
        "needs": [*needs, entry.id],
        # Always, so that a part that never ran is a failure here and not a skipped check.
        "if": expression("always()", *conditions),
        "runs-on": labels(workflow.runs_on),
        "timeout-minutes": _spare_minutes(workflow.before),
        "steps": around(
            workflow,
            {**DOWNLOAD, "with": download},
            *([_INSTALL_COVERAGE] if _is_by_test(entry) else []),
            *carried.before,
            {"name": "Merge", "run": f"ci-toolkit merge ci-parts --out {OUT}", "env": carried.env},
            _upload(f"merged.{entry.id}"),
            *carried.after,
        ),
    }


def _upload_of_part(entry: WorkflowEntry) -> list[Table]:
    """An artifact's name cannot hold the slash of 1/2."""
    naming = {
        "id": "part",
        "if": "always()",
        "run": 'echo "number=${PART%/*}" >>"$GITHUB_OUTPUT"',
        "env": {"PART": expression("matrix.part")},
    }
    return [naming, _upload(f"{entry.id}.{_PART_NUMBER}")]


def _upload(name: str) -> Table:
    given = {"name": f"{name}.{_ATTEMPT}", "path": OUT, "include-hidden-files": True}
    return {"if": "always()", **UPLOAD, "with": given}


def _environment(entry: WorkflowEntry, settings: Settings) -> dict[str, str]:
    own = entry.settings
    container = settings.containers.get(getattr(own, "container", None) or "")
    given = getattr(own, "env", {})
    secrets = [*own.secrets, *(container.secrets if container else ())]
    secrets += ["QDC_API_KEY"] if isinstance(own, Cloud) and own.provider == "qdc" else []
    if odd := [name for name in secrets if not re.fullmatch(r"[A-Za-z_]\w*", name, re.A)]:
        raise InputError(f"{odd[0]!r} cannot be the name of a GitHub secret. Correct `secrets`.")
    texts = [container.image, *container.mounts, *container.caches] if container else []
    if isinstance(own, Lane) and own.locked:
        texts += [own.locked.index, *own.locked.extra_indexes]
    mentioned = re.findall(r"\$\{?([A-Za-z_]\w*)", " ".join(filter(None, texts)), re.A)
    label = next(
        (label for label in reversed(entry.runs_on) if label != "self-hosted"), "self-hosted"
    )
    env = {"CI_RUNNER_LABEL": label, "CI_TOOLKIT_HISTORY": _HISTORY}
    if entry.command == "run" and settings.workflow.label_prefix is not None:
        env[PR_LABELS_VARIABLE] = _PR_LABELS
    for name in mentioned:
        if not _RUNNERS_OWN.fullmatch(name) and name not in given:
            env[name] = expression(f"secrets.{name} || vars.{name}")
    return env | {name: expression(f"secrets.{name}") for name in secrets if name not in given}


def _spare_minutes(own_steps: Sequence[Table]) -> int:
    """For all but our command. The user's steps get as long as a set-up command does."""
    return _SPARE_MINUTES + (_SETUP_MINUTES if own_steps else 0)


def _minutes(entry: WorkflowEntry, workflow: Workflow) -> int:
    """GitHub must not end a job before the toolkit's own limits would."""
    own = entry.settings
    if not isinstance(own, Suite | Lane | Pipeline):
        return _DEFAULT_MINUTES
    commands = [*own.setup, *getattr(own, "host_setup", ()), *getattr(own, "warmup", ())]
    commands += filter(None, (getattr(own, key, None) for key in ("sync", "locked", "uv")))
    seconds = (own.timeout or 0) + len(commands) * own.setup_timeout
    # A container has its image to get, and then its own set-up.
    seconds += IMAGE_LIMIT + own.setup_timeout if own.container else 0
    seconds += own.lease_timeout if entry.needs_devices else 0
    minutes = math.ceil(seconds / 60) + _spare_minutes([*workflow.before, *own.before])
    # A lane's `timeout` is for all of its tests. Elsewhere it is for one file or step.
    return minutes if isinstance(own, Lane) else max(minutes, _DEFAULT_MINUTES)
