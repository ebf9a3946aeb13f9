"""The third stage of a plan: which items of a part need not run again? Pure."""

from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from ci_toolkit.model.item import Decision, Item, Urgency
from ci_toolkit.model.result import Cause, Reason
from ci_toolkit.plan.select import with_awaited

#: Has a decision for each of the items for which reuse is on, by its id.
Decide = Callable[[Sequence[Item]], Mapping[str, Decision]]


def with_passes_reused(items: Sequence[Item], decide: Decide) -> list[Item]:
    """An item that runs needs what it waits for, so that runs too."""
    decisions = decide([item for item in items if not item.skip])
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
