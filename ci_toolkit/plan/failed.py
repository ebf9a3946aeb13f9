"""What --failed keeps: the items, or the single tests, that are not known to pass. Pure."""

from collections.abc import Callable, Collection, Mapping, Sequence

from msgspec.structs import replace

from ci_toolkit.history import Record, Records, Unsettled, key_of
from ci_toolkit.history.doubts import Doubt, has_failed_outside_tests
from ci_toolkit.model.errors import InputError
from ci_toolkit.model.item import Item
from ci_toolkit.model.result import Run, Status
from ci_toolkit.model.test_ids import file_of, function_of, without_copy


def not_known_to_pass(items: Sequence[Item], records: Records, doubts: Sequence[Doubt]) -> set[str]:
    """The ids that --failed keeps: those whose last run did not pass, and those that never ran."""
    if not (doubts or any(key_of(item) in records for item in items)):
        raise InputError("--failed needs an earlier run of these jobs here. Run without it first.")
    return {
        item.id
        for item in items
        if not _is_settled(item, records.get(key_of(item), ()))
        or any(d.is_about(item.suite) and (item.id in d.jobs or not d.jobs) for d in doubts)
    }


def _is_settled(item: Item, records: Sequence[Record]) -> bool:
    """A skip says nothing about the tests, so the last record that is no skip decides."""
    for record in records:
        if record.status is not Status.SKIPPED:
            return record.status.succeeded
    # It has never done more than skip itself, or it would be skipped again.
    return bool(item.skip) or any(record.steps for record in records)


def failed_tests(job: str, records: Records, unsettled: Unsettled | None) -> Unsettled | None:
    """The tests that --failed keeps of the lane's part `job`. None stands for all."""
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
    # An ordinary lane's record has steps, and its files have records only if it was complete.
    return None if (newest.status.at_fault and not newest.steps) or not collected else unsettled


def failed_tests_in(run: Run) -> Unsettled | None:
    """The same, from one run's results."""
    is_told_by_tests = all(r.status.green or r.by_test or r.complete for r in run.results)
    if run.problems or has_failed_outside_tests(run) or not is_told_by_tests:
        return None
    failed = (case.test for result in run.results for case in result.cases if case.failing)
    return dict.fromkeys([*failed, *(t for result in run.results for t in result.unrun)], "failed")


def among_collected(
    wanted: Unsettled,
    collected: Collection[str],
    groups: Mapping[str, str],
    is_defined: Callable[[str], bool],
    is_part: bool,
) -> Unsettled | None:
    """What --failed runs once the tests are collected. None stands for all.

    A failed test that is gone may have any new name, so all run, as under `--lf`. `is_defined`
    says whether a test is still in its file. A test also needs the others of its group.
    """
    files, functions = set(map(file_of, collected)), set(map(function_of, collected))

    def is_found(test: str) -> bool:
        if "::" in test:
            return function_of(test) in functions
        return any(f"{file}/".startswith(f"{test}/") for file in files)

    unsettled = [test for test, state in wanted.items() if state != "absent"]
    missing = [test for test in unsettled if not is_found(test)]
    if any(file_of(test) in files or not is_defined(test) for test in missing):
        return None
    if missing and missing == unsettled and not is_part:
        return None
    needed = {group for test, group in groups.items() if without_copy(test) in wanted}
    others: Unsettled = {
        without_copy(t): "absent" for t, group in groups.items() if group in needed
    }
    return others | wanted


def with_failed_tests(items: Sequence[Item], wanted: Unsettled) -> list[Item]:
    """The items with only the tests that `wanted` names, by their ids or by a file or folder.

    Parameters may have changed since, so an id that is gone stands for its whole function, until
    that function has run.
    """
    gone = wanted.keys() - {test for item in items for test in item.tests}
    functions = {function_of(test) for test in gone if wanted[test] != "absent"}
    places = tuple(f"{test}/" for test in wanted if "::" not in test)

    def kept(item: Item) -> tuple[str, ...]:
        if f"{item.path}/".startswith(places):
            return item.tests
        return tuple(
            t for t in item.tests if without_copy(t) in wanted or function_of(t) in functions
        )

    return [replace(item, tests=tests) for item in items if (tests := kept(item))]
