"""Carries the stored passes between a workflow's jobs, through GitHub's cache.

Outside a pull request, a job reads only what an earlier attempt of its own run has stored, and
reuses only exact passes. So `main`, the merge queue and the schedule run everything once.
"""

from typing import NamedTuple

from ci_toolkit.services.workflows.entries import Entry
from ci_toolkit.services.workflows.render import (
    IS_A_PULL_REQUEST,
    RESTORE_CACHE,
    SAVE_CACHE,
    Table,
    expression,
)

_FOLDER = "${{ runner.temp }}/ci-passes"


class Passes(NamedTuple):
    restore: list[Table]
    env: dict[str, str]
    save: list[Table]


def passes_of(entry: Entry, part: str) -> Passes:
    mode = getattr(entry.settings, "reuse", "off")
    if mode == "off":
        return Passes([], {}, [])
    stem = f"ci-passes/{entry.id}/{part}/"
    whose = expression(IS_A_PULL_REQUEST, "github.event.pull_request.number || 'trusted'")
    this_run = f"{stem}{whose}/{expression('github.run_id')}/"
    wider = expression(IS_A_PULL_REQUEST, "'/' || '/none'")
    key = {"path": _FOLDER, "key": this_run + expression("github.run_attempt")}
    prefixes = [this_run, f"{stem}{whose}{wider}", f"{stem}trusted{wider}"]
    env = {"CI_TOOLKIT_PASSES": _FOLDER}
    if mode == "traced":
        env["CI_TOOLKIT_REUSE"] = expression(IS_A_PULL_REQUEST, "'traced' || 'exact'")
    restore = {**RESTORE_CACHE, "with": key | {"restore-keys": "\n".join(prefixes)}}
    return Passes([restore], env, [{"if": "always()", **SAVE_CACHE, "with": key}])
