"""What only pytest can say about a command line: its flags, its paths, and what it selects."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from typing import Any

import pytest

_SELECTING = ("keyword", "markexpr", "deselect", "ignore", "ignore_glob", "lf", "stepwise")
_STAND_IN = "ci-toolkit-path"


def options_of(parser: Any) -> list[Any]:
    groups = {id(group): group for group in (parser._anonymous, *parser._groups)}
    return [option for group in groups.values() for option in group.options]


def known_flags(parser: Any, flags: Collection[str]) -> list[str]:
    known = {name for option in options_of(parser) for name in option.names()}
    return [flag for flag in flags if flag in known]


def drop_unknown(parser: Any, args: list[str]) -> None:
    """For a session without conftests, which would refuse the options that those add."""
    unknown = parser.parse_known_and_unknown_args(args)[1]
    args[:] = [word for word in args if word not in unknown and word != "--strict-config"]


def places_of_paths(config: Any, count: int) -> list[int]:
    """Which of the last `count` arguments are paths, and not the value of an option."""
    words = list(config.invocation_params.args)
    first, paths = len(words) - count, set(config.option.file_or_dir)

    def is_path(place: int) -> bool:
        if not words[place - 1].startswith("-") or not place:
            return True
        changed = [*words[:place], _STAND_IN, *words[place + 1 :]]
        try:
            return _STAND_IN in config._parser.parse_known_args(changed).file_or_dir
        except Exception:  # The word is the value of an option that checks its value.
            return False

    return [n - first for n in range(first, len(words)) if words[n] in paths and is_path(n)]


def selection(config: Any, top: str, switches: Sequence[str]) -> str:
    """What selects the tests, in words that are the same on every host.

    `switches` are the options of conftests. Only those that are on or off count, since other
    values, such as a port or a file, may rightly differ from part to part.
    """
    values = vars(config.option)
    chosen = {name: values[name] for name in _SELECTING if values.get(name)}
    chosen.update({name: True for name in switches if values.get(name) is True})
    paths = sorted(os.path.relpath(path, top) for path in config.args)
    return " ".join([*paths, *(f"{name}={value}" for name, value in sorted(chosen.items()))])


def most_restarts(options: Any) -> int | None:
    if (given := getattr(options, "maxworkerrestart", None)) is None:
        return None
    if not str(given).isdecimal():
        raise pytest.UsageError(f"--max-worker-restart takes a number, not {given!r}.")
    return int(given)


def seeds(options: Any) -> list[str]:
    """The arguments that give another run this one's random order."""
    found = []
    if isinstance(seed := getattr(options, "randomly_seed", None), int):
        found.append(f"--randomly-seed={seed}")
    if getattr(options, "random_order_enabled", False):
        found.append(f"--random-order-seed={str(options.random_order_seed).split(':')[-1]}")
    return found
