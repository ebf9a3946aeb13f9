"""The one `plan()`, for suites, lanes and pipelines. It does no I/O of its own.

Only the items and the request decide the parts, so every host makes the same ones. The history and
the host's devices act after the split. A spread lane calls it again once its tests are collected.
"""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from ci_toolkit.history import Records, Unsettled
from ci_toolkit.history.doubts import Doubt
from ci_toolkit.model.errors import InputError
from ci_toolkit.model.item import Item
from ci_toolkit.partition import Part, Plan, partition_linked
from ci_toolkit.plan.failed import not_known_to_pass, with_failed_tests
from ci_toolkit.plan.order import with_measured_times, with_urgency
from ci_toolkit.plan.reuse import Decide, with_passes_reused
from ci_toolkit.plan.select import select, with_awaited

#: Gives the ids of a part's items in the order in which they should start.
Order = Callable[[Sequence[Item]], Sequence[str]]


class Chunk(NamedTuple):
    """Items that another process has planned for this one, under a part name of its own."""

    part: str
    ids: tuple[str, ...]


class PlanRequest(Struct, frozen=True, kw_only=True):
    keyword: str | None = None
    paths: Collection[str] = ()
    #: The error to give if `keyword` and `paths` leave no item.
    if_none: str = "nothing is selected."
    part: Part = Part()
    failed: bool = False
    #: Why `failed` must keep more than the records say.
    doubts: Sequence[Doubt] = ()
    #: The only tests to run, for items that list their tests.
    failed_tests: Unsettled | None = None
    chunk: Chunk | None = None
    decide: Decide | None = None
    #: The files that are new or changed.
    edited: Collection[str] = ()


class RunPlan(Struct, frozen=True):
    #: What this run does, in the order in which it should start.
    items: tuple[Item, ...]
    part: str
    #: The ids of every part, which `merge` checks the results against.
    planned: dict[str, tuple[str, ...]]
    partition: Plan


def plan(
    items: Sequence[Item],
    request: PlanRequest,
    records: Records | None = None,
    order: Order | None = None,
) -> RunPlan:
    selected = select(items, request.keyword, request.paths)
    if items and not selected:
        raise InputError(request.if_none)
    partition = split(selected, request.part.count)
    part, planned = str(request.part), partition.parts
    own = _with_ids(selected, planned[part])
    if chunk := request.chunk:
        part, planned, own = chunk.part, {chunk.part: chunk.ids}, _chunk_of(own, chunk)
    elif request.failed:
        kept = not_known_to_pass(selected, records or {}, request.doubts)
        own = with_awaited(own, kept & set(planned[part]))
    own = own if request.failed_tests is None else with_failed_tests(own, request.failed_tests)
    own = with_passes_reused(own, request.decide) if request.decide else own
    own = with_urgency(with_measured_times(own, records or {}), records or {}, request.edited)
    ordered = _with_ids(own, order(own)) if order else own
    return RunPlan(tuple(sorted(ordered, key=lambda item: item.urgency)), part, planned, partition)


def split(items: Sequence[Item], count: int) -> Plan:
    """Items that wait for one another stay in one part."""
    return partition_linked(
        {item.id: item.est_time for item in items},
        {item.id: item.after for item in items if item.after},
        count,
        [item.id for item in items if item.weightless],
    )


def _with_ids(items: Sequence[Item], ids: Sequence[str]) -> list[Item]:
    by_id = {item.id: item for item in items}
    return [by_id[id] for id in ids]


def _chunk_of(items: Sequence[Item], chunk: Chunk) -> list[Item]:
    ids = set(chunk.ids)
    if missing := ids - {item.id for item in items}:
        raise InputError(f"{min(missing)} is gone. Leave the checkout as it is while it is run.")
    # What an item waits for outside the chunk has been done by an earlier process.
    return [
        replace(item, after=tuple(id for id in item.after if id in ids))
        for item in items
        if item.id in ids
    ]
