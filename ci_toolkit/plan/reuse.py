"""The third stage of a plan: which items of a part need not run again? Pure."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from ci_toolkit.history import Record, Records, key_of
from ci_toolkit.model.errors import InputError
from ci_toolkit.model.item import Decision, Item, Urgency
from ci_toolkit.model.result import Cause, Reason, Run, Status
from ci_toolkit.plan.select import with_awaited


def with_passes_reused(
    items: Sequence[Item], decide: Callable[[Item], Decision | None]
) -> list[Item]:
    """An item that runs needs what it waits for, so that runs too."""
    decisions = {item.id: found for item in items if not item.skip and (found := decide(item))}
    due = [
        i.id for i in items if not i.skip and not (i.id in decisions and decisions[i.id].reusable)
    ]
    needed = {item.id for item in with_awaited(items, due)}

    def decided(item: Item, decision: Decision) -> Item:
        if item.id not in needed:
            return replace(item, skip=Reason(Cause.PASSED_BEFORE, decision.why))
        why = "another job needs it" if decision.reusable else decision.why
        urgency = Urgency.MEETS_CHANGE if decision.meets_change else item.urgency
        return replace(item, notes=(f"not reused: {why}",), urgency=urgency)

    return [decided(item, decisions[item.id]) if item.id in decisions else item for item in items]


def not_known_to_pass(items: Sequence[Item], records: Records) -> set[str]:
    """The ids that --failed keeps: those whose last run did not pass, and those that never ran."""
    if not any(key_of(item) in records for item in items):
        raise InputError("--failed needs an earlier run of these jobs here. Run without it first.")
    return {item.id for item in items if not _is_settled(item, records.get(key_of(item), ()))}


def _is_settled(item: Item, records: Sequence[Record]) -> bool:
    """A skip says nothing about the tests, so the last record that is no skip decides."""
    for record in records:
        if record.status is not Status.SKIPPED:
            return record.status.succeeded
    # It has never done more than skip itself, or it would be skipped again.
    return bool(item.skip) or any(record.steps for record in records)


def failed_tests(job: str, records: Records, unsettled: set[str] | None) -> set[str] | None:
    """The tests that --failed keeps of the spread lane's part `job`. None stands for all."""
    if not records and not unsettled:
        raise InputError("--failed needs an earlier run of this lane here. Run without it first.")
    own = [
        record
        for key, listed in records.items()
        if key.job == job or key.job.startswith(f"{job}[")
        for record in listed
        if record.status is not Status.SKIPPED
    ]
    if not own:
        return unsettled or None
    newest = max(own, key=lambda record: (record.run_id, record.status.at_fault))
    # Once its tests are collected, the lane stays pending and its files tell what happened.
    files = (record for listed in records.values() for record in listed)
    collected = any(record.run_id >= newest.run_id and record not in own for record in files)
    return None if newest.status.at_fault or not collected else unsettled


def failed_tests_in(run: Run) -> set[str] | None:
    """The same, from one run's results."""
    red = [result for result in run.results if not result.status.green]
    # Only a spread lane's files say which of their tests were left out.
    if run.problems or any(not (result.parent and result.file) for result in red):
        return None
    failed = {case.test for result in run.results for case in result.cases if case.failing}
    return failed | {test for result in run.results for test in result.unrun}
