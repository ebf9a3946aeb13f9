"""Carries passes, compile caches and main's results between jobs, through GitHub's cache.

Outside a pull request, a job reads only the passes that an earlier attempt of its own run has
stored, and reuses only exact ones. So `main`, the merge queue and the schedule run everything once.
"""

from typing import NamedTuple

from ci_toolkit.model.caches import ADDED_OUTPUT
from ci_toolkit.repo.paths import CACHE_FORMAT, MAIN_ENTRIES
from ci_toolkit.services.workflows.entries import WorkflowEntry
from ci_toolkit.services.workflows.render import (
    DOWNLOAD,
    IS_A_PULL_REQUEST,
    RESTORE_CACHE,
    SAVE_CACHE,
    UPLOAD,
    Table,
    expression,
)

#: GitHub finds a cache only by the same `path`, and a relative one is the same on every runner.
_FOLDER = ".ci-toolkit/carried"
_PASSES, _COMPILED, _BASE = f"{_FOLDER}/passes", f"{_FOLDER}/compiled", f"{_FOLDER}/base"
#: Each part's passes on their way to the merge job. The archive keeps the files' times.
_PACKED = f"{_FOLDER}/packed"
_WHOSE = expression(IS_A_PULL_REQUEST, "github.event.pull_request.number || 'trusted'")
_RUN, _ATTEMPT = expression("github.run_id"), expression("github.run_attempt")
#: On a lasting runner, an earlier job of a pull request may have left these folders.
_CLEAR = {"name": "Clear what was carried", "run": f"rm -rf {_FOLDER}"}
#: For all the jobs of a run together. GitHub keeps 10 GB for a whole repository.
_LIMIT_MB = 2048
#: The id of the step that runs the toolkit.
RUN_STEP = "toolkit"


class Carried(NamedTuple):
    before: list[Table]
    env: dict[str, str]
    after: list[Table]


def carried_by(entry: WorkflowEntry, number: str | None, sharers: int) -> Carried:
    """`number` is the expression for the job's part, if it is one.

    `sharers` is the number of entries that keep compiled code.
    """
    kinds = [_passes(entry, number), _compile_cache(entry, number, sharers)]
    before = [_CLEAR] if any(one.before for one in kinds) else []
    kinds.append(_results(entry, number))
    before += (step for one in kinds for step in one.before)
    after = [{"if": "always()", **step} for one in kinds for step in one.after]
    return Carried(before, {name: value for one in kinds for name, value in one.env.items()}, after)


def carried_by_merge(entry: WorkflowEntry) -> Carried:
    before, env, after = _results(entry, None)
    return Carried(before, env, [*after, *_joining_passes(entry)])


def _results(entry: WorkflowEntry, number: str | None) -> Carried:
    """A run adds its results to the folder, and only a push saves that."""
    if entry.command == "cloud":
        return Carried([], {}, [])
    stem = f"ci-results/{entry.id}/"
    key = {"path": _BASE, "key": f"{stem}{expression('github.sha')}/{_RUN}/{_ATTEMPT}"}
    base = expression("github.event.pull_request.base.sha || github.event.merge_group.base_sha")
    restore = {**RESTORE_CACHE, "with": key | {"restore-keys": f"{stem}{base}/\n{stem}"}}
    save = {"if": expression("always()", "github.event_name == 'push'"), **SAVE_CACHE, "with": key}
    env = {"CI_TOOLKIT_BASE_RESULTS": _in_workspace(_BASE)}
    return Carried([restore], env, [] if number else [save])


def _joining_passes(entry: WorkflowEntry) -> list[Table]:
    """A file may be in another part next time, so all parts get all passes."""
    if getattr(entry.settings, "reuse", "off") == "off":
        return []
    unpack = f"mkdir -p {_PASSES} {_PACKED}\n"
    unpack += f"find {_PACKED} -name passes.tar -exec tar -xf {{}} -C {_PASSES} ';'\n"
    steps: list[Table] = [
        _CLEAR,
        {**DOWNLOAD, "with": {"pattern": f"passes.{entry.id}.*", "path": _PACKED}},
        {"name": "Join the passes", "run": unpack},
        {**SAVE_CACHE, "with": _key_of_passes(entry)},
    ]
    return [{"if": "always()", **step} for step in steps]


def _key_of_passes(entry: WorkflowEntry) -> dict[str, str]:
    return {"path": _PASSES, "key": f"ci-passes/{entry.id}/{_WHOSE}/{_RUN}/{_ATTEMPT}"}


def _passes(entry: WorkflowEntry, number: str | None) -> Carried:
    mode, stem = getattr(entry.settings, "reuse", "off"), f"ci-passes/{entry.id}/"
    if mode == "off":
        return Carried([], {}, [])
    key, wider = _key_of_passes(entry), expression(IS_A_PULL_REQUEST, "'/' || '/none'")
    prefixes = [f"{stem}{_WHOSE}/{_RUN}/", f"{stem}{_WHOSE}{wider}", f"{stem}trusted{wider}"]
    env = {"CI_TOOLKIT_PASSES": _in_workspace(_PASSES)}
    if mode == "traced":
        env["CI_TOOLKIT_REUSE"] = expression(IS_A_PULL_REQUEST, "'traced' || 'exact'")
    restore = {**RESTORE_CACHE, "with": key | {"restore-keys": "\n".join(prefixes)}}
    if not number:
        return Carried([restore], env, [{**SAVE_CACHE, "with": key}])
    pack = f"mkdir -p {_PASSES} {_PACKED} && tar -cf {_PACKED}/passes.tar -C {_PASSES} ."
    artifact = {
        "name": f"passes.{entry.id}.{number}.{_ATTEMPT}",
        "path": _PACKED,
        "include-hidden-files": True,
        "retention-days": 3,
    }
    steps: list[Table] = [{"name": "Pack the passes", "run": pack}, {**UPLOAD, "with": artifact}]
    return Carried([restore], env, steps)


def _compile_cache(entry: WorkflowEntry, number: str | None, sharers: int) -> Carried:
    """A pull request gets main's entries and its own as two caches, and saves only its own."""
    if not entry.keeps_compiled:
        return Carried([], {}, [])
    stem, part = (
        f"ci-compiled-{CACHE_FORMAT}/{entry.id}/",
        expression("matrix.part") if number else "whole",
    )
    before: list[Table] = []
    after: list[Table] = []
    pull_request = expression("github.event.pull_request.number")
    for side, condition in ((MAIN_ENTRIES, ""), (f"pr-{pull_request}", IS_A_PULL_REQUEST)):
        key = {
            "path": f"{_COMPILED}/{CACHE_FORMAT}/{side}",
            "key": f"{stem}{side}/{part}/{_RUN}/{_ATTEMPT}",
        }
        keys = key | {"restore-keys": f"{stem}{side}/{part}/\n{stem}{side}/"}
        # A run that starts cold catches whatever a cache's key leaves out.
        restores = condition or "github.event_name != 'schedule'"
        saves = (f"steps.{RUN_STEP}.outputs.{ADDED_OUTPUT}", condition or f"!({IS_A_PULL_REQUEST})")
        before.append({"if": restores, **RESTORE_CACHE, "with": keys})
        after.append({"if": expression("always()", *saves), **SAVE_CACHE, "with": key})
    share = f"'{_LIMIT_MB // sharers}'"
    if number:
        line = f'echo "mb=$(({_LIMIT_MB // sharers} / ${{PART#*/}}))" >>"$GITHUB_OUTPUT"'
        parts = {"PART": part}
        before.append({"name": "Share the cache's space", "id": "space", "run": line, "env": parts})
        share = "steps.space.outputs.mb"
    env = {
        "CI_TOOLKIT_CACHE": _in_workspace(_COMPILED),
        "CI_TOOLKIT_CACHE_MB": expression(f"vars.CI_TOOLKIT_CACHE_MB || {share}"),
    }
    return Carried(before, env, after)


def _in_workspace(path: str) -> str:
    return f"{expression('github.workspace')}/{path}"
