"""Combines the parts into one run, and names what is missing, doubled or mismatched. Pure."""

from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from ci_toolkit.merge.split_files import joined, lost_tests
from ci_toolkit.model.grouping import grouped
from ci_toolkit.model.result import MERGED, CacheUse, Cause, Result, Run, Status
from ci_toolkit.rules.whole_run import combined, why_unproven


def combine(runs: Sequence[Run], run_id: str, unreadable: Sequence[str] = ()) -> Run:
    """`runs` must not be empty. Where plans differ, that of the most parts counts."""
    problems = list(unreadable)
    warnings: list[str] = []
    latest = _latest(runs, warnings)
    votes = Counter((run.name, run.plan) for run in latest.values())
    model = max(latest.values(), key=lambda run: (votes[run.name, run.plan], run.run_id))
    parts = {}
    for run in latest.values():
        same_plan = run.planned is model.planned or run.planned == model.planned
        if (run.name, run.plan) == (model.name, model.plan) and same_plan:
            parts[run.part] = run
        else:
            problems.append(
                f"part {run.part} of {run.name} has plan {run.plan}, not {model.plan} of "
                f"{model.name}: it ran other files, estimates or a different part count"
            )
    problems += _of_parts(model, parts)
    _compare_commits(parts, problems, warnings)
    problems += _of_selections(parts)
    results = _each_once(model, parts, problems)
    problems += lost_tests(parts.values()) if len(parts) == len(model.planned) else ()
    session = next((run.pytest for run in (model, *parts.values()) if run.pytest), None)
    problems += _broken_ties(parts)
    answered = {text for run in parts.values() for text in why_unproven(run.accelerators)}
    warnings += dict.fromkeys(
        w for run in parts.values() for w in run.warnings if w not in answered
    )
    warnings += (
        f"{result.id} ran on no runner: {result.reason}"
        for result in results
        if result.cause is Cause.DISABLED_ON_RUNNER
    )
    return replace(
        model,
        part=MERGED,
        run_id=run_id,
        host="",
        finished=True,
        passed=not problems and all(result.status.green for result in results),
        started=min(run.started for run in parts.values()),
        duration_s=max(run.duration_s for run in parts.values()),
        reason="",
        cause=None,
        problems=tuple(problems),
        warnings=tuple(warnings),
        lower_bound_s=max(run.lower_bound_s for run in parts.values()),
        device_use=tuple(
            replace(use, pool=f"{name} {use.pool}")
            for name in model.planned
            for use in (parts[name].device_use if name in parts else ())
        ),
        results=results,
        pytest=session,
        compile_cache=_largest_cache(parts),
        spared_s=round(sum(run.spared_s for run in parts.values()), 3),
        clean=all(run.clean for run in parts.values()),
        pull_request=any(run.pull_request for run in parts.values()),
        models={f"{n} {k}": v for n, run in parts.items() for k, v in run.models.items()},
        set_aside=tuple(f"{n} {device}" for n, run in parts.items() for device in run.set_aside),
        narrowed=any(run.narrowed for run in parts.values()),
        accelerators=combined(use for run in parts.values() for use in run.accelerators),
        ties=None,
        split=max(parts.values(), key=lambda run: run.duration_s).split,
    )


def _largest_cache(parts: dict[str, Run]) -> CacheUse | None:
    uses = [run.compile_cache for run in parts.values() if run.compile_cache]
    if not uses:
        return None
    return CacheUse(
        size_mb=max(use.size_mb for use in uses),
        added_mb=round(sum(use.added_mb for use in uses), 3),
        hits=sum(use.hits for use in uses),
        misses=sum(use.misses for use in uses),
        compile_s=round(sum(use.compile_s for use in uses), 3),
    )


def _latest(runs: Sequence[Run], warnings: list[str]) -> dict[tuple[str, str], Run]:
    """The last run of each (name, part)."""
    latest: dict[tuple[str, str], Run] = {}
    for run in sorted(runs, key=lambda run: run.run_id):
        earlier = latest.get((run.name, run.part))
        if earlier and earlier.run_id != run.run_id:
            warnings.append(
                f"part {run.part}: run {run.run_id} replaces the earlier {earlier.run_id}"
            )
        latest[run.name, run.part] = run
    return latest


def _of_parts(model: Run, parts: dict[str, Run]) -> Iterator[str]:
    for name in model.planned:
        if name not in parts:
            yield f"part {name} is missing"
        elif not parts[name].finished:
            yield f"part {name} did not finish"
        elif not parts[name].passed and not any(r.status.at_fault for r in parts[name].results):
            yield f"part {name} did not pass: {parts[name].reason or 'no reason given'}"


def _of_selections(parts: dict[str, Run]) -> Iterator[str]:
    sessions = {name: run.pytest for name, run in sorted(parts.items()) if run.pytest}
    by_selection = grouped(sessions, lambda name: sessions[name].selection)
    if len(by_selection) > 1:
        listed = (f"`{words}` (part {', '.join(names)})" for words, names in by_selection.items())
        yield (
            f"the parts selected their tests differently: {' and '.join(listed)}. "
            "Give every part the same arguments"
        )


def _broken_ties(parts: dict[str, Run]) -> Iterator[str]:
    """pytest-dependency skips a test whose prerequisite has run in another process."""
    for name, run in parts.items():
        for needed in run.ties.lacking if run.ties else ():
            if other := next((n for n, one in parts.items() if _has_test(one, needed)), None):
                yield (
                    f"tests of part {name} skipped, because they depend on {needed} of part "
                    f"{other}. Add --split-files, which keeps such tests in one part"
                )


def _has_test(run: Run, name: str) -> bool:
    """Under `automark_dependency`, a test needs no mark to be known by its id."""
    tests = (case.test for result in run.results for case in result.cases)
    is_named = bool(run.ties and name in run.ties.present)
    return is_named or any(f"/{test}".endswith(f"/{name}") for test in tests)


def _compare_commits(parts: dict[str, Run], problems: list[str], warnings: list[str]) -> None:
    by_commit = grouped(parts, lambda name: parts[name].commit)
    unknown = by_commit.pop("", [])
    if len(by_commit) > 1:
        listed = (f"{commit[:12]} (part {', '.join(names)})" for commit, names in by_commit.items())
        problems.append(f"the parts ran on different commits: {' and '.join(listed)}")
    if unknown and by_commit:
        warnings.append(f"part {', '.join(unknown)} does not say which commit it ran on")


def _each_once(model: Run, parts: dict[str, Run], problems: list[str]) -> tuple[Result, ...]:
    entries: dict[str, list[Result]] = {}
    for name, run in parts.items():
        for result in run.results:
            entries.setdefault(result.id, []).append(
                replace(
                    result,
                    part=name,
                    host=result.host or run.host,
                    run_id=result.run_id or run.run_id,
                )
            )
    planned = {id: name for name, ids in model.planned.items() for id in ids}
    reported = {result.planned_id for run in parts.values() for result in run.results}
    sessions = [run.pytest for run in parts.values() if run.pytest]
    is_whole = len(parts) == len(model.planned) and all(
        session.collected is not None and not session.narrowed for session in sessions
    )
    results = []
    for id in sorted((planned.keys() - reported) | entries.keys()):
        found = entries.get(id, [])
        if len(found) > 1 and sessions and (one := joined(found, is_whole)):
            found = [one]
        if len(found) > 1:
            problems.append(
                f"{id} ran {len(found)} times, in parts {' and '.join(str(r.part) for r in found)}"
            )
        elif found and found[0].planned_id not in planned:
            problems.append(f"{id} ran in part {found[0].part}, but is in no part of the plan")
        elif not found:
            reason = f"it ran nowhere; it was planned for part {planned[id]}"
            found = [
                Result(
                    id=id,
                    suite=model.name,
                    status=Status.PENDING,
                    cause=Cause.MISSING,
                    reason=reason,
                    part=planned[id],
                )
            ]
            if planned[id] in parts:
                problems.append(f"{id}: {reason}")
        results.append(min(found, key=lambda result: result.status.green))
    return tuple(results)
