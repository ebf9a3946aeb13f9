from hypothesis import given
from hypothesis import strategies as st

from ci_toolkit.partition import partition
from ci_toolkit.partition.plan import shrinking_chunks

ESTIMATES = st.dictionaries(
    st.text("abZé/", min_size=1, max_size=4),
    st.integers(0, 2000) | st.integers(0, 400).map(lambda quarters: quarters / 4),
    max_size=40,
)


def longest_first(estimates, count):
    loads = [0] * count
    for seconds in sorted(estimates, reverse=True):
        loads[loads.index(min(loads))] += seconds
    return max(loads)


@given(ESTIMATES, st.integers(1, 9), st.randoms())
def test_parts_are_disjoint_complete_stable_and_no_worse_than_longest_first(
    estimates, count, random
):
    plan = partition(estimates, count)
    assert sorted(id for part in plan.parts.values() for id in part) == sorted(estimates)
    assert len(plan.parts) == count
    assert partition(dict(random.sample(list(estimates.items()), len(estimates))), count) == plan
    longest = max(sum(estimates[id] for id in part) for part in plan.parts.values())
    assert longest == max(plan.est_times.values()) <= longest_first(estimates.values(), count)


@given(ESTIMATES, st.integers(1, 5))
def test_a_disabled_file_moves_no_other(estimates, count):
    with_it = partition(estimates | {"off": 500}, count, weightless=["off"]).parts
    assert {name: tuple(id for id in ids if id != "off") for name, ids in with_it.items()} == (
        partition(estimates, count).parts
    )


def test_swaps_beat_longest_first():
    assert partition(dict(zip("abcde", [3, 3, 2, 2, 2], strict=True)), 2).est_times == {
        "1/2": 6,
        "2/2": 6,
    }


def test_the_fingerprint_covers_files_estimates_and_count():
    plans = [({"a": 1}, 2), ({"b": 1}, 2), ({"a": 2}, 2), ({"a": 1}, 3)]
    assert len({partition(*plan).fingerprint for plan in plans}) == 4


@given(ESTIMATES, st.integers(1, 5), st.integers(1, 4))
def test_chunks_are_complete_bounded_in_number_and_longest_first(estimates, slots, waves):
    chunks = shrinking_chunks(estimates, {}, slots, waves)
    assert sorted(id for chunk in chunks for id in chunk) == sorted(estimates)
    lengths = [sum(estimates[id] for id in chunk) for chunk in chunks]
    assert lengths == sorted(lengths, reverse=True) and len(chunks) <= slots * waves
