"""Reads the string under each key of the config, which Python itself does not keep.

`Meta(description=…)` would keep it, but would make every run build some 300 more types.
"""

import ast
import inspect
from functools import cache
from itertools import pairwise
from typing import Any

import msgspec

from ci_toolkit.model import config


def description(table: type, field: str) -> str:
    return next(filter(None, (_all().get((base.__name__, field)) for base in table.__mro__)), "")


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
        (table.name, ast.unparse(key.target)): " ".join(ast.literal_eval(text.value).split())
        for table in classes
        for key, text in pairwise(table.body)
        if isinstance(key, ast.AnnAssign) and isinstance(text, ast.Expr)
    }
