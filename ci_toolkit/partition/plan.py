"""A partition, its parts' names and its fingerprint."""

import hashlib
import re
from collections.abc import Collection, Mapping

from msgspec import Struct

from ci_toolkit.model.errors import InputError
from ci_toolkit.partition.balance import balance

MAX_PARTS = 10_000
_LEFT_BY_A_WAVE = 0.35


class Part(Struct, frozen=True):
    """Part `index` of `count`, counted from 1."""

    index: int = 1
    count: int = 1

    def __post_init__(self) -> None:
        if not 1 <= self.index <= self.count <= MAX_PARTS:
            raise InputError(
                f"there is no part {self}. Parts count from 1, as in --part 1/2 and --part 2/2, "
                f"and there are at most {MAX_PARTS}."
            )

    @classmethod
    def parse(cls, text: str | None) -> "Part":
        if text is None:
            return cls()
        if not (numbers := re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)):
            raise InputError(f"--part takes I/N, such as 1/2, not {text!r}.")
        return cls(int(numbers[1]), int(numbers[2]))

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"


class Plan(Struct, frozen=True):
    fingerprint: str
    #: Each part's ids, longest first, under its name ("1/2").
    parts: dict[str, tuple[str, ...]]
    #: Each part's summed estimate.
    est_times: dict[str, float]


def partition(estimates: Mapping[str, float], count: int, weightless: Collection[str] = ()) -> Plan:
    """Split ids into `count` parts. `weightless` ids get a part too, but move no other."""
    names = [str(Part(index + 1, count)) for index in range(Part(1, count).count)]
    idle = set(weightless)
    # Whole milliseconds, so that no rounding can differ between hosts.
    weights = {id: 0 if id in idle else round(seconds * 1000) for id, seconds in estimates.items()}
    ids = sorted(weights.keys() - idle, key=lambda id: (-weights[id], id))
    parts = [[ids[n] for n in part] for part in balance([weights[id] for id in ids], count)]
    for position, id in enumerate(sorted(idle)):
        parts[position % count].append(id)
    named = dict(zip(names, map(tuple, parts), strict=True))
    totals = {name: sum(weights[id] for id in part) / 1000 for name, part in named.items()}
    inputs = ascii((count, sorted(weights.items()), sorted(idle)))
    return Plan(hashlib.sha256(inputs.encode()).hexdigest()[:16], named, totals)


def partition_linked(
    estimates: Mapping[str, float],
    links: Mapping[str, Collection[str]],
    count: int,
    weightless: Collection[str] = (),
) -> Plan:
    """As `partition`, but each id stays in one part with those that it links to."""
    members, totals = _grouped(estimates, links)
    plan = partition(totals, count, weightless)
    parts = {
        name: tuple(id for key in keys for id in members[key]) for name, keys in plan.parts.items()
    }
    return Plan(plan.fingerprint, parts, plan.est_times)


def shrinking_chunks(
    estimates: Mapping[str, float], links: Mapping[str, Collection[str]], at_once: int, waves: int
) -> list[tuple[str, ...]]:
    """Chunks for a queue that runs `at_once` at a time, longest first, with linked ids together.

    Each wave of that many chunks takes the longest of what is left. Early chunks therefore get much
    work and later ones little, so that all nodes finish at about the same time.
    """
    members, totals = _grouped(estimates, links)
    whole = sum(totals.values()) or 1
    by_wave: list[dict[str, float]] = [{} for _ in range(waves)]
    left, wave = 1.0, 0
    for key in sorted(totals, key=lambda key: (-totals[key], key)):
        full = left <= _LEFT_BY_A_WAVE ** (wave + 1) and len(by_wave[wave]) >= at_once
        if full and wave < waves - 1:
            wave += 1
        by_wave[wave][key] = totals[key]
        left -= totals[key] / whole
    chunks = [
        keys for share in by_wave for keys in partition(share, at_once).parts.values() if keys
    ]
    chunks.sort(key=lambda keys: -sum(totals[key] for key in keys))
    return [tuple(id for key in keys for id in members[key]) for keys in chunks]


def _grouped(
    estimates: Mapping[str, float], links: Mapping[str, Collection[str]]
) -> tuple[dict[str, list[str]], dict[str, float]]:
    """The ids of each linked group, and its summed estimate. A lone id is its own group's key."""
    groups = {id: [id] for id in estimates}
    for id, others in links.items():
        for other in others:
            if groups[other] is not groups[id]:
                joined = sorted(groups[id] + groups[other])
                groups.update(dict.fromkeys(joined, joined))
    members = {"\n".join(group): group for id, group in groups.items() if id == group[0]}
    return members, {key: sum(estimates[id] for id in group) for key, group in members.items()}
