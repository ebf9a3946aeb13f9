"""Reads the string under each key of the config, which Python itself does not keep.

`Meta(description=…)` would keep it, but would make every run build some 300 more types.
"""

import ast
import inspect
from collections.abc import Iterator
from functools import cache
from itertools import zip_longest
from typing import Any

import msgspec

from ci_toolkit.model import config


def description(table: type, field: str) -> str:
    return next(_all()[key] for base in table.__mro__ if (key := (base.__name__, field)) in _all())


def described_schema(table: type) -> dict[str, Any]:
    """The JSON Schema of a table, with a description of each key for editors to show."""
    schema = msgspec.json.schema(table)
    for name, definition in schema["$defs"].items():
        inner = getattr(config, name)
        for field in msgspec.structs.fields(inner):
            text = description(inner, field.name)
            definition["properties"][field.encode_name]["description"] = text
    return schema


@cache
def _all() -> dict[tuple[str, str], str]:
    classes = (n for n in ast.parse(inspect.getsource(config)).body if isinstance(n, ast.ClassDef))
    return {
        (table.name, ast.unparse(key.target)): text
        for table in classes
        for key, text in _with_strings(table.body)
        if isinstance(key, ast.AnnAssign)
    }


def _with_strings(body: list[ast.stmt]) -> Iterator[tuple[ast.stmt, str]]:
    for statement, following in zip_longest(body, body[1:]):
        text = ast.literal_eval(following.value) if isinstance(following, ast.Expr) else ""
        yield statement, " ".join(text.split())
