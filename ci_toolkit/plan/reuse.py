"""The third stage of a plan: which items of a part need not run again? Pure."""

from collections.abc import Sequence

from ci_toolkit.history import Records, key_of
from ci_toolkit.model.errors import InputError
from ci_toolkit.model.item import Item


def failed_last_time(items: Sequence[Item], records: Records) -> set[str]:
    """The ids that --failed keeps."""
    last = {item.id: records[key][0] for item in items if (key := key_of(item)) in records}
    if not last:
        raise InputError("--failed needs an earlier run of these jobs here. Run without it first.")
    return {id for id, record in last.items() if not record.status.green}
