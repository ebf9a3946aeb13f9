"""Longest first, then exchanges that shorten the longest part. Integers only."""

import heapq
import math
from bisect import bisect_left
from collections.abc import Sequence
from itertools import combinations

#: Work is bounded by a count, never by a clock, which would differ between hosts.
_EFFORT = 1_500_000
#: In parts of up to this many items, two may move at once.
_PAIRS_UP_TO = 48
#: With few items to a part, exchanges get stuck, and a search may still find a way.
_SEARCH_UP_TO = 128
_SEARCH_STEPS = 30_000

Bundle = tuple[int, ...]
#: What a part could give away, by weight, and those weights in order.
Offers = tuple[dict[int, Bundle], list[int]]


def balance(weights: Sequence[int], count: int) -> list[list[int]]:
    """Indices into `weights`, which must be in falling order, for each of `count` parts."""
    parts = longest_first(weights, count)
    if any(weights):
        unit = math.gcd(*weights)
        floor = max(weights[0], unit * -(-sum(weights) // (unit * count)))
        _improve(parts, weights, floor)
        longest = max(sum(weights[item] for item in part) for part in parts)
        if longest > floor + floor // 200 and len(weights) <= _SEARCH_UP_TO:
            parts = _search(weights, count, floor + floor // 200) or parts
    return [sorted(part) for part in parts]


def longest_first(weights: Sequence[int], count: int) -> list[list[int]]:
    parts: list[list[int]] = [[] for _ in range(count)]
    lightest = [(0, 0, index) for index in range(count)]
    for item, weight in enumerate(weights):
        load, size, index = lightest[0]
        parts[index].append(item)
        heapq.heapreplace(lightest, (load + weight, size + 1, index))
    return parts


def _improve(parts: list[list[int]], weights: Sequence[int], floor: int) -> None:
    loads = [sum(weights[item] for item in part) for part in parts]
    offers: dict[int, Offers] = {}
    effort = 0
    while effort < _EFFORT and max(loads) > floor:
        *lighter, heavy = sorted(range(len(parts)), key=loads.__getitem__)
        effort += len(parts)
        for light in lighter:
            for index in (heavy, light):
                if index not in offers:
                    offers[index] = _offers(parts[index], weights)
                    effort += len(offers[index][1])
            effort += len(offers[heavy][1])
            if trade := _best_trade(offers[heavy], offers[light], loads[heavy] - loads[light]):
                break
        else:
            return
        for index, given, taken in ((heavy, *trade), (light, *trade[::-1])):
            parts[index] = [item for item in parts[index] if item not in given] + list(taken)
            loads[index] = sum(weights[item] for item in parts[index])
            del offers[index]


def _offers(part: list[int], weights: Sequence[int]) -> Offers:
    bundles: dict[int, Bundle] = {}
    if len(part) <= _PAIRS_UP_TO:
        bundles = {weights[a] + weights[b]: (a, b) for a, b in combinations(part, 2)}
    bundles |= {weights[item]: (item,) for item in part}
    bundles[0] = ()
    return bundles, sorted(bundles)


def _best_trade(heavy: Offers, light: Offers, gap: int) -> tuple[Bundle, Bundle] | None:
    """The exchange that leaves two parts most even, if any makes them more so."""
    best, best_gap = None, gap
    returns = light[1]
    for given in heavy[1]:
        ideal = bisect_left(returns, given - gap // 2)
        for taken in returns[max(ideal - 1, 0) : ideal + 1]:
            if (new_gap := abs(gap - 2 * (given - taken))) < best_gap:
                best, best_gap = (heavy[0][given], light[0][taken]), new_gap
    return best


def _search(weights: Sequence[int], count: int, capacity: int) -> list[list[int]] | None:
    """Parts of at most `capacity`, by a bounded depth-first search."""
    slack = capacity * count - sum(weights)
    smallest = min(filter(None, weights))
    seen: set[tuple[int, ...]] = set()
    stack: list[tuple[tuple[int, ...], tuple[int, ...]]] = [((), (0,) * count)]
    while stack and len(seen) < _SEARCH_STEPS:
        places, loads = stack.pop()
        if len(places) == len(weights):
            return [[n for n, place in enumerate(places) if place == part] for part in range(count)]
        for load in sorted(set(loads)):
            if (new := load + weights[len(places)]) <= capacity:
                index = loads.index(load)
                after = (*loads[:index], new, *loads[index + 1 :])
                wasted = sum(capacity - full for full in after if capacity - full < smallest)
                if wasted <= slack and (state := (len(places), *sorted(after))) not in seen:
                    seen.add(state)
                    stack.append(((*places, index), after))
    return None
