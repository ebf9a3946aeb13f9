"""What only a whole run can tell: whether any test ran, and whether the accelerator ran it. Pure.

A part, a narrowed run or one that reused files may rightly hold only tests that skip, or that load
data with a framework's CPU build. Such a run gets a warning, and `merge` judges the parts together.
"""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from ci_toolkit.model.job import IfAllSkipped
from ci_toolkit.model.result import MERGED, AcceleratorUse, Cause, Run, Status
from ci_toolkit.rules.retry import may_need_more_devices
from ci_toolkit.rules.verdict import some_of

_MOST_NAMED = 5
_WAY_OUT = (
    "Install a build for this device and its driver. If the tests are meant for the CPU, run them "
    "with --devices none or allow_cpu = true."
)


def judged(run: Run, if_all_skipped: IfAllSkipped = "warn") -> Run:
    if if_all_skipped == "pass":  # The Slurm driver judges its tasks together.
        return run
    is_whole = _is_whole(run)
    if unproven := list(why_unproven(run.accelerators)):
        if is_whole:
            return replace(run, passed=False, reason=" ".join(unproven), cause=Cause.NO_DEVICE)
        run = replace(run, warnings=(*run.warnings, *unproven))
    if text := _all_skipped(run):
        # An expected failure counts as skipped, but it has run.
        none_ran = all(may_need_more_devices(result.cases) for result in run.results)
        needs_a_test = any(use.needs_a_test for use in run.accelerators)
        if if_all_skipped == "fail":
            return replace(run, passed=False, reason=text, cause=Cause.SKIPPED_ITSELF)
        if is_whole and none_ran and needs_a_test:
            text += ". The run holds an accelerator. If that is right, set fail_on_unrun = false."
            return replace(run, passed=False, reason=text, cause=Cause.SKIPPED_ITSELF)
        return replace(run, warnings=tuple(dict.fromkeys((*run.warnings, text))))
    idle = (use for use in run.accelerators if use.sees and not (use.used or use.fell_back))
    lines = [
        f"{use.sees[0]} could see the {use.backend} device, but no test used it" for use in idle
    ]
    return replace(run, warnings=(*run.warnings, *lines)) if is_whole else run


def why_unproven(uses: Iterable[AcceleratorUse]) -> Iterator[str]:
    for use in (use for use in uses if not use.used):
        start = f"the tests held a {use.backend} device, but"
        if use.fell_back:
            yield f"{start} {use.fell_back[0]} found none and computed on the CPU. {_WAY_OUT}"
        elif use.blind and not use.sees:
            yield f"{start} {' and '.join(use.blind)} cannot see it. {_WAY_OUT}"


def combined(uses: Iterable[AcceleratorUse]) -> tuple[AcceleratorUse, ...]:
    """One for each backend."""
    found: dict[str, AcceleratorUse] = {}
    for use in uses:
        other = found.get(use.backend, use)
        found[use.backend] = AcceleratorUse(
            backend=use.backend,
            used=use.used or other.used,
            sees=tuple(sorted({*use.sees, *other.sees})),
            blind=tuple(sorted({*use.blind, *other.blind})),
            fell_back=tuple(sorted({*use.fell_back, *other.fell_back})),
            needs_a_test=use.needs_a_test or other.needs_a_test,
        )
    return tuple(found.values())


def _is_whole(run: Run) -> bool:
    left_out = (Status.REUSED, Status.CANCELLED, Status.PENDING)
    has_all = run.part in ("1/1", MERGED) and not run.narrowed
    return has_all and not any(result.status in left_out for result in run.results)


def _all_skipped(run: Run) -> str:
    """Says so if every file skipped itself, as after the loss of a device or a package."""
    causes = {result.cause for result in run.results if result.attempts} - {Cause.DESELECTED}
    reused = any(result.status is Status.REUSED for result in run.results)
    if reused or causes != {Cause.SKIPPED_ITSELF} or not run.passed:
        return ""
    names = [result.id for result in run.results if result.cause is Cause.SKIPPED_ITSELF]
    return f"no test ran, because every file skipped itself: {some_of(names, _MOST_NAMED)}"
