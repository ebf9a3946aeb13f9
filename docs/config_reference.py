"""Writes the tables of config.md from the config's types. `nox -s docs` runs it."""

import json
import re
from pathlib import Path

import msgspec
from msgspec import inspect

from ci_toolkit.config.descriptions import description
from ci_toolkit.model import config

PAGE = Path(__file__).with_name("config.md")
MARK = "<!-- `nox -s docs` writes the rest of this page from ci_toolkit/model/config.py. -->\n"
SECTIONS = [
    ("The tables", config.Settings),
    ("`[registry]`", config.Registry),
    ("Keys for the workflow", config.WorkflowJob),
    ("Keys that suites, lanes and pipelines share", config.Runnable),
    ("Keys that suites and lanes share", config.RunsTests),
    ("`[suites.NAME]` and `[defaults]`", config.Suite),
    ("`[lanes.NAME]`", config.Lane),
    ("`[lanes.NAME.uv]`", config.Uv),
    ("`[lanes.NAME.sync]`", config.Sync),
    ("`[lanes.NAME.locked]`", config.Locked),
    ("`[[quarantine]]`", config.Quarantine),
    ("`[reuse]`", config.Reuse),
    ("`[backends.NAME]`", config.Backend),
    ("`[containers.NAME]`", config.Container),
    ("`[pipelines.NAME]`", config.Pipeline),
    ("`[[pipelines.NAME.steps]]`", config.PipelineStep),
    ("An example's own `example.toml`", config.Example),
    ("`[bundles.NAME]`", config.Bundle),
    ("`[[bundles.NAME.files]]`", config.BundleFile),
    ("`[cloud.NAME]`", config.Cloud),
    ("`[est_times]`", config.EstTimes),
    ("`[workflow]`", config.Workflow),
    ("`[slurm]`", config.Slurm),
]
_NAMES = {
    inspect.BoolType: "boolean",
    inspect.IntType: "integer",
    inspect.FloatType: "number",
    inspect.StrType: "string",
    inspect.DateType: "date",
    inspect.StructType: "table",
    inspect.TupleType: "pair",
}


def page() -> str:
    introduction = PAGE.read_text().partition(MARK)[0]
    return introduction + MARK + "".join(_section(*section) for section in SECTIONS)


def _section(heading: str, table: type) -> str:
    """The keys that a table inherits are listed once, in the section of their own class."""
    bases = {name: base for name, base in SECTIONS if base in table.__mro__[1:]}
    inherited = {key for base in bases.values() for key in _rows(base)}
    links = [f"[{name.lower()}](#{re.sub('[^a-z]+', '-', name.lower())})" for name in bases]
    is_shared = heading.startswith("Keys")
    note = [f"It also has the {' and the '.join(links)}."] if links and not is_shared else []
    head = "| Key | Type | Default | Meaning |\n|---|---|---|---|\n"
    rows = "".join(row for key, row in _rows(table).items() if key not in inherited)
    return "\n\n".join([f"\n## {heading}", *note, head + rows])


def _rows(table: type) -> dict[str, str]:
    fields = sorted(inspect.type_info(table).fields, key=lambda field: field.encode_name)
    return {field.encode_name: _row(table, field) for field in fields}


def _row(table: type, field: inspect.Field) -> str:
    meaning, _, default = description(table, field.name).partition(" Default: ")
    cells = (f"`{field.encode_name}`", _type(field.type), default or _default(field), meaning)
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |\n"


def _default(field: inspect.Field) -> str:
    if field.required:
        return "required"
    if field.default in (msgspec.NODEFAULT, None, (), "") or isinstance(
        field.default, config.Table
    ):
        return "none"
    return f"`{json.dumps(field.default)}`"


def _type(kind: inspect.Type, plural: str = "") -> str:
    match kind:
        case inspect.UnionType(types=members):
            return " or ".join(_type(one) for one in members if one != inspect.NoneType())
        case inspect.LiteralType(values=values):
            *others, last = (f"`{value}`" for value in values)
            return f"{', '.join(others)} or {last}" if others else last
        case inspect.VarTupleType(item_type=item):
            return f"list{plural} of {_type(item, 's')}"
        case inspect.DictType(value_type=inspect.AnyType()):
            return f"table{plural}"
        case inspect.DictType(value_type=value):
            return f"table{plural} of {_type(value, 's')}"
    return _NAMES[type(kind)] + plural


if __name__ == "__main__":
    PAGE.write_text(page())
