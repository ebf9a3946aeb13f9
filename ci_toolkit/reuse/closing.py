"""What a run says about reuse when it has ended."""

from collections import Counter
from collections.abc import Iterator, Mapping

from ci_toolkit.model.events import Notice
from ci_toolkit.model.item import Decision
from ci_toolkit.model.result import Run
from ci_toolkit.reuse.decide import NO_PASS
from ci_toolkit.reuse.environment import is_about_a_variable
from ci_toolkit.reuse.recorder import PassRecorder


def lines(decisions: Mapping[str, Decision], recorder: PassRecorder) -> Iterator[str]:
    if len(decisions) > 1 and not any(decision.reusable for decision in decisions.values()):
        ((why, count),) = Counter(one.why for one in decisions.values()).most_common(1)
        if why != NO_PASS and 2 * count > len(decisions):
            yield f"nothing was reused, and {count} of {len(decisions)} have this reason: {why}"
            if is_about_a_variable(why):
                yield "list the variables that cannot affect a test under [reuse] ignore_env"
    for why, count in recorder.untraced.most_common(1):
        yield f"{count} pass(es) hold only for this checkout, since {why}"
    if version := recorder.coarse:
        yield (
            f"Python {version} did not trace functions, so any edit of a module runs all files "
            "that import it. From Python 3.12 on, only the files that use what changed would run."
        )


def audit(decisions: Mapping[str, Decision], run: Run) -> list[Notice]:
    chosen = [r for r in run.results if (d := decisions.get(r.id)) and d.reusable]
    saved, total = (sum(r.duration_s for r in listed) for listed in (chosen, run.results))
    missed = [result.id for result in chosen if result.status.at_fault]
    text = (
        f"reuse audit: {len(chosen)} of {len(run.results)} job(s) would have been reused, "
        f"saving {saved:.1f} s of {total:.1f} s; {len(missed)} of those failed"
    )
    misses = (f"reuse would have missed the failure of {id}." for id in missed)
    return [Notice(text), *(Notice(miss, warning=True) for miss in misses)]
