"""Splits a run's time into set-up, start, compiling, tests and idle. Pure.

Where several things happen at once, tests count first, and then the set-up and the start.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ci_toolkit.model.result import DeviceUse, Result, Run, Status, StepResult, TimeSplit
from ci_toolkit.runner.device_use import Span, covered

_PREPARING = ("setup", "warmup")


class _Testing(NamedTuple):
    step: StepResult
    span: Span


def with_time_split(run: Run, on_devices: Sequence[StepResult], setting_up: float) -> Run:
    """`on_devices` are the steps that held accelerators. The set-up ended at `setting_up`."""
    testing = [one for result in run.results for one in _testing(result)]
    in_tests = sum(end - start for _, (start, end) in testing)
    compiled = run.compile_cache.compile_s if run.compile_cache else 0
    share = min(compiled / in_tests, 1) if in_tests else 0

    def split(total: float, tests: list[Span], others: list[Span], setup: list[Span]) -> TimeSplit:
        """A process in `others` is starting until the next test begins."""
        begins = [*sorted(start for start, _ in tests), total + run.duration_s]
        starts = [(start, min(end, begins[bisect_left(begins, start)])) for start, end in others]
        a, b, c = covered(tests), covered([*tests, *setup]), covered([*tests, *setup, *starts])
        return TimeSplit(b - a, c - b, a * share, a * (1 - share), max(total - c, 0)) * 1

    def of_device(use: DeviceUse) -> DeviceUse:
        own = [step for step in on_devices if step.pool == use.pool and use.device in step.slots]
        tests = [span for s, span in testing if s.pool == use.pool and use.device in s.slots]
        parts = split(use.busy_s, tests, _spans(own, False), _spans(own, True))
        return replace(use, split=parts) if own else use

    run = replace(run, device_use=tuple(map(of_device, run.device_use)))
    if run.kind not in ("lane", "suite"):
        return run
    steps = [step for result in run.results if not result.by_test for step in result.steps]
    steps += on_devices
    others = [*_spans(steps, False), *[(setting_up, run.duration_s)] * bool(run.pytest)]
    setup = [(0, setting_up), *_spans(steps, True)]
    return replace(run, split=split(run.duration_s, [span for _, span in testing], others, setup))


def _spans(steps: Sequence[StepResult], preparing: bool) -> list[Span]:
    chosen = (step for step in steps if (step.name in _PREPARING) == preparing)
    return [(step.start_s, step.start_s + step.duration_s) for step in chosen]


def _testing(result: Result) -> Iterator[_Testing]:
    """A process that runs a whole file or lane has its tests at its end."""
    for step in (step for step in result.steps if step.name not in _PREPARING):
        cases, seconds = step.cases or result.cases, step.duration_s
        # A test that never ended has no time of its own.
        if cases and step.name == "test" and not (result.by_test or step.status is Status.TIMEOUT):
            seconds = min(seconds, sum(case.duration_s for case in cases))
        end = step.start_s + step.duration_s
        yield _Testing(step, (end - seconds, end))
