"""Large and hostile runs, as values."""

from ci_toolkit.model.result import Case, Counts, Result, Run, Status, StepResult

HOSTILE = "a|b `c` </details><img src=x onerror=alert(1)></pre></script>\n\n# h\n::error::x [l](x) *e* &amp; \\"


def result(id, status=Status.PASSED, start=0.0, seconds=1.0, slot="0", cases=(), reason=""):
    times = {"start_s": start, "duration_s": seconds, "wait_s": 0.0}
    step = StepResult(
        name="test",
        attempt=1,
        status=status,
        reason=reason,
        exit_code=0,
        pool="cuda",
        slots=(slot,),
        log="log",
        **times,
    )
    return Result(
        id=id,
        file=id,
        status=status,
        reason=reason,
        est_time=2,
        attempts=1,
        log="log",
        steps=(step,),
        cases=tuple(cases),
        counts=Counts.of(cases),
        **times,
    )


def failing_cases(count):
    return [Case(f"{n} {HOSTILE}", "failed", message=HOSTILE * 3) for n in range(count)]


def run_of(*results, **more):
    passed = all(one.status.green for one in results)
    return Run(
        name=HOSTILE,
        run_id="r",
        started="2026-01-01T00:00:00Z",
        finished=True,
        passed=passed,
        results=results,
        **more,
    )
