"""The third stage of a plan: which items of a part need not run again? Pure."""

from collections.abc import Sequence

from ci_toolkit.history import Record, Records, key_of
from ci_toolkit.model.errors import InputError
from ci_toolkit.model.item import Item
from ci_toolkit.model.result import Status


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
