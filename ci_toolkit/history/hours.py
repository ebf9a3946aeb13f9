"""Where the time went for which runs held accelerators, and what would save most of it. Pure."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import astuple

from ci_toolkit.model.result import Result, Run, Status, TimeSplit

#: Traced reuse has spared more than this share of the test time in the replays of real commits.
_SPARED_BY_REUSE = 0.5
_WORTH_A_CHANGE = 0.1


class Hours(Struct, frozen=True):
    """Its times are device-seconds."""

    split: TimeSplit = TimeSplit()
    pull_requests_s: float = 0
    tests: int = 0
    #: The tests that allocated nothing on the device, and their time.
    off_device: int = 0
    off_device_s: float = 0
    #: The tests of pull requests that had no reuse, and the compiling that met an empty cache.
    unreused_s: float = 0
    cold_compile_s: float = 0

    def __add__(self, other: "Hours") -> "Hours":
        return Hours(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def best_change(self) -> tuple[str, float] | None:
        """What to do and about how many seconds that would save, if those are a tenth."""
        savings = {
            'set reuse = "traced", so that pull requests run only the files that they can affect': (
                self.unreused_s * _SPARED_BY_REUSE
            ),
            "run the tests that never use the device on a runner without one": self.off_device_s,
            "keep the compile cache from one run to the next": self.cold_compile_s,
            "move the set-up into the image, or into a step that holds no device": (
                self.split.setup_s
            ),
            "shorten the start: give a suite `preload`, or a lane lighter imports and conftests": (
                self.split.start_s
            ),
        }
        best = max(savings.items(), key=lambda saving: saving[1])
        return best if best[1] >= _WORTH_A_CHANGE * self.split.total_s > 0 else None


def hours_of(run: Run, results: Sequence[Result]) -> Hours | None:
    """Suites that ran together share the time, in proportion to that of their files."""
    backends = {result.backend for result in results}
    # In a merged run, a pool's name begins with that of its part.
    uses = (use for use in run.device_use if use.pool.rpartition(" ")[2] in backends)
    whole = sum((use.split for use in uses if use.split), TimeSplit())
    if not whole.total_s:
        return None
    of_all = _seconds([result for result in run.results if result.backend in backends])
    split = whole * (_seconds(results) / of_all if of_all else 1)
    ran = [c for r in results if r.devices for c in r.cases if c.status != "skipped"]
    off = [case.duration_s for case in ran if case.off_device]
    has_reuse = any(
        result.status is Status.REUSED or any(n.startswith("not reused") for n in result.notes)
        for result in results
    )
    can_reuse = run.pull_request and not has_reuse and run.kind in ("lane", "suite")
    cache = run.compile_cache
    return Hours(
        split=split,
        pull_requests_s=split.total_s * run.pull_request,
        tests=len(ran),
        off_device=len(off),
        off_device_s=split.tests_s * sum(off) / (sum(case.duration_s for case in ran) or 1),
        unreused_s=(split.tests_s + split.compile_s) * can_reuse,
        cold_compile_s=split.compile_s * bool(cache and cache.hits < cache.misses),
    )


def _seconds(results: Sequence[Result]) -> float:
    return sum(step.device_s for result in results for step in result.steps)
