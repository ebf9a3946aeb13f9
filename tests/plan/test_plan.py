import pytest

from ci_toolkit.history import Key, Record
from ci_toolkit.model.errors import InputError
from ci_toolkit.model.item import Item
from ci_toolkit.model.result import Cause, Reason, Status
from ci_toolkit.partition import Part
from ci_toolkit.plan import Chunk, PlanRequest, plan


def item(id, seconds, **more):
    return Item(id=id, path=f"dir/{id}", est_time=seconds, step_times=(seconds,), **more)


def history(**runs):
    """Each job's (status, seconds), newest first."""
    return {
        Key(id, "", ""): [Record("", "", Status(s), time, 0, [time]) for s, time in listed]
        for id, listed in runs.items()
    }


def slowest_first(items):
    return [one.id for one in sorted(items, key=lambda one: -one.step_times[0])]


ITEMS = [item("long", 10), item("base", 2), item("user", 5, after=("base",)), item("short", 1)]
RUNS = history(
    long=[("passed", 10)],
    base=[("passed", 2)],
    user=[("failed", 5), ("passed", 5)],
    short=[("passed", 90), ("timeout", 900), ("passed", 20), ("passed", 30)],
)


@pytest.mark.parametrize(
    ("asked", "ids"),
    [
        ({}, ["short", "long", "user", "base"]),
        ({"keyword": "s*t"}, ["short"]),
        ({"keyword": "user"}, ["user", "base"]),
        ({"paths": ["dir/long", "dir/base"]}, ["long", "base"]),
        ({"part": Part(1, 2)}, ["long"]),
        ({"part": Part(2, 2)}, ["short", "user", "base"]),
        ({"part": Part(4, 4)}, []),
        ({"keyword": "o", "part": Part(2, 2)}, ["short"]),
        ({"failed": True}, ["user", "base"]),
        ({"failed": True, "part": Part(1, 2)}, []),
        ({"failed": True, "chunk": Chunk("3/7", ("long",))}, ["long"]),
    ],
)
def test_a_plan_selects_then_splits_then_reuses_then_orders(asked, ids):
    planned = plan(ITEMS, PlanRequest(**asked), RUNS, slowest_first)
    assert [one.id for one in planned.items] == ids


def test_the_history_corrects_the_order_and_never_the_parts():
    request = PlanRequest(part=Part(2, 2))
    with_history = plan(ITEMS, request, RUNS, slowest_first)
    assert (with_history.items[0].step_times, with_history.items[0].est_time) == ((30,), 1)
    assert with_history.partition == plan(ITEMS, request).partition


def test_an_item_that_only_this_host_skips_keeps_its_weight():
    def parts(**more):
        return plan([item("big", 99, **more), *ITEMS], PlanRequest(part=Part(1, 2))).planned

    skip = Reason(Cause.DISABLED_ON_RUNNER, "")
    assert parts(skip=skip) == parts() != parts(skip=skip, weightless=True)


def test_a_chunk_has_its_own_part_and_does_not_wait_for_what_was_done_elsewhere():
    planned = plan(ITEMS, PlanRequest(chunk=Chunk("3/7", ("user",))))
    assert (planned.part, planned.planned) == ("3/7", {"3/7": ("user",)})
    assert [(one.id, one.after) for one in planned.items] == [("user", ())]


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({"keyword": "zzz", "if_none": "no such file"}, "no such file"),
        ({"failed": True}, "earlier run"),
        ({"chunk": Chunk("1/1", ("renamed",))}, "renamed is gone"),
    ],
)
def test_a_plan_that_cannot_be_made_says_why(asked, words):
    with pytest.raises(InputError, match=words):
        plan(ITEMS, PlanRequest(**asked))
