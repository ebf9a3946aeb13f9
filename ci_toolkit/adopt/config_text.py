"""Writes a proposed config as short TOML, with its reasons as comments."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tomli_w

from ci_toolkit.adopt.propose import Proposal
from ci_toolkit.reports.text import one_line

#: With more suites than this, each takes one line instead of a table of its own.
_MOST_TABLES = 6
_WIDTH = 100


def config_text(proposal: Proposal, under: Sequence[str] = ()) -> str:
    blocks = []
    for name, table in proposal.tables.items():
        named = name in ("suites", "lanes") and len(table) <= _MOST_TABLES
        for path, own in (
            [((name, k), v) for k, v in table.items()] if named else [((name,), table)]
        ):
            heading = f"[{'.'.join(map(_key, (*under, *path)))}]"
            blocks.append("\n".join([heading, *_lines(name, own, proposal.reasons), ""]))
    return "\n".join(blocks)


def _lines(name: str, table: Mapping[str, Any], reasons: Mapping[str, list[str]]) -> Iterator[str]:
    for key, value in table.items():
        own = reasons.get(f"{name}.{key}") or reasons.get(key, [])
        yield from (f"# {one_line(reason)}" for reason in own)
        if key == "locks":
            yield from (_entry(f"locks.{_key(lock)}", files) for lock, files in value.items())
        else:
            yield _entry(_key(key), value)


def _entry(key: str, value: Any) -> str:
    line = f"{key} = {_value(value)}"
    if len(line) <= _WIDTH or not isinstance(value, list):
        return line
    rows = [""]
    for item in map(_value, value):
        if rows[-1] and len(rows[-1]) + len(item) + 6 > _WIDTH:
            rows.append("")
        rows[-1] += f" {item},"
    return "\n".join([f"{key} = [", *(f"   {row}" for row in rows), "]"])


def _value(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value))}]"
    if isinstance(value, dict):
        return (
            f"{{ {', '.join(f'{_key(k)} = {_value(v)}' for k, v in value.items())} }}"
            if value
            else "{}"
        )
    return tomli_w.dumps({"x": value}).removeprefix("x = ").rstrip("\n")


def _key(name: str) -> str:
    return name if re.fullmatch(r"[\w-]+", name, re.A) else _value(name)
