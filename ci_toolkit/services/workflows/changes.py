"""The jobs that tell whether an entry's `paths` have changed.

A pull request is compared with its base. A push is compared with the last commit at which the
entry passed on that branch, since the run for the push before it may have failed or been replaced.
"""

import re
from collections.abc import Callable, Mapping, Sequence

from ci_toolkit.model.config import Workflow
from ci_toolkit.services.workflows.entries import WorkflowEntry
from ci_toolkit.services.workflows.render import (
    CHECKOUT,
    IS_A_PULL_REQUEST,
    PATHS_FILTER,
    RESTORE_CACHE,
    SAVE_CACHE,
    Table,
    as_yaml,
    expression,
    text,
)

RECORD = "record-passed"
#: The filter's list comes from an API that gives no more than 3,000 files.
_HAS_ALL_FILES = f"{IS_A_PULL_REQUEST} && !(github.event.pull_request.changed_files >= 3000)"
_IS_A_PUSH = "github.event_name == 'push'"
_FOLDER = ".ci-toolkit/carried/passed"
#: GitHub finds a cache only under the compression that saved it, so both jobs have one runner.
_RUNNER: Table = {"runs-on": "ubuntu-latest", "timeout-minutes": 10}
_OPTIONAL = {"continue-on-error": True}


def changes_job(
    entries: Sequence[WorkflowEntry],
    workflow: Workflow,
    is_for_us: str,
    files_of: Callable[[WorkflowEntry], Sequence[str]],
) -> Table:
    filters = {
        e.id: [*e.settings.paths, workflow.file, *map(_as_glob, files_of(e))] for e in entries
    }
    # The checkout leaves no credentials to fetch with, and the commits and trees are enough.
    history = {"fetch-depth": expression(_IS_A_PUSH, "'0' || '1'"), "filter": "blob:none"}
    filtering = {"id": "filter", **PATHS_FILTER, "with": {"filters": text(as_yaml(filters))}}
    steps = [CHECKOUT | {"with": CHECKOUT["with"] | history}, {"if": _HAS_ALL_FILES, **filtering}]
    # Whoever starts a run again wants its jobs to run.
    restoring = {"if": f"{_IS_A_PUSH} && github.run_attempt == 1", **_OPTIONAL, **RESTORE_CACHE}
    steps += (restoring | {"with": _key(id) | {"restore-keys": _stem(id)}} for id in filters)
    reading = f'for file in {_FOLDER}/*/commit; do\n  [ ! -f "$file" ] || echo '
    reading += '"$(basename "${file%/*}")=$(cat "$file")" >>"$GITHUB_OUTPUT"\ndone\n'
    steps.append({"name": "Find what passed last", "id": "last", "if": _IS_A_PUSH, "run": reading})
    for id, paths in filters.items():
        last = f"steps.last.outputs.{id}"
        between = {"base": expression(last), "ref": expression("github.sha")}
        given = {"with": between | {"filters": text(as_yaml({id: paths}))}}
        steps.append({"id": f"since-{id}", "if": last, **_OPTIONAL, **PATHS_FILTER, **given})
    return {
        "name": "check-changes",
        **({"if": expression(is_for_us)} if is_for_us else {}),
        **_RUNNER,
        "permissions": {"contents": "read", "pull-requests": "read"},
        # Where a step is skipped, everything runs.
        "outputs": {
            id: expression(
                *(f"steps.{s}.outputs.{id} != 'false'" for s in ("filter", f"since-{id}"))
            )
            for id in filters
        },
        "steps": steps,
    }


def record_job(jobs_of: Mapping[str, Sequence[str]]) -> Table:
    """`jobs_of` has the jobs of each entry with `paths`."""
    writing = "".join(
        f'mkdir -p {_FOLDER}/{id} && echo "$GITHUB_SHA" >{_FOLDER}/{id}/commit\n' for id in jobs_of
    )
    steps: list[Table] = [{"name": "Note this commit", "run": writing}]
    for id, jobs in jobs_of.items():
        has_passed = expression(*(f"needs.{job}.result == 'success'" for job in jobs))
        steps.append({"if": has_passed, **_OPTIONAL, **SAVE_CACHE, "with": _key(id)})
    return {
        "needs": [job for jobs in jobs_of.values() for job in jobs],
        "if": expression("always()", _IS_A_PUSH),
        **_RUNNER,
        "steps": steps,
    }


def _stem(id: str) -> str:
    """No branch has a colon in its name, so none has another's stem."""
    return f"ci-passed/{id}/{expression('github.ref')}:"


def _key(id: str) -> dict[str, str]:
    return {"path": f"{_FOLDER}/{id}", "key": _stem(id) + expression("github.sha")}


def _as_glob(file: str) -> str:
    return re.sub(r"[][*?{}()!+@|\\]", r"\\\g<0>", file)
