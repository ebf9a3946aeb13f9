"""Writes the tables of config.md from the config's types. `nox -s docs` runs it."""

import json
from pathlib import Path

import msgspec
from msgspec import inspect

from ci_toolkit.config.descriptions import description
from ci_toolkit.model import config

PAGE = Path(__file__).with_name("config.md")
MARK = "<!-- `nox -s docs` writes the rest of this page from ci_toolkit/model/config.py. -->\n"
#: Each heading, its table, and the table whose keys an earlier section has listed.
SECTIONS = [
    ("The tables", config.Settings, None),
    ("`[registry]`", config.Registry, None),
    ("Keys that suites, lanes and pipelines share", config.Staged, None),
    ("`[suites.NAME]` and `[defaults]`", config.Suite, config.Staged),
    ("`[lanes.NAME]`", config.Lane, config.Staged),
    ("`[lanes.NAME.uv]`", config.Uv, None),
    ("`[lanes.NAME.sync]`", config.Sync, None),
    ("`[lanes.NAME.locked]`", config.Locked, None),
    ("`[[quarantine]]`", config.Quarantine, None),
    ("`[reuse]`", config.Reuse, None),
    ("`[backends.NAME]`", config.Backend, None),
    ("`[containers.NAME]`", config.Container, None),
    ("`[pipelines.NAME]`", config.Pipeline, config.Staged),
    ("`[[pipelines.NAME.steps]]`", config.PipelineStep, None),
    ("An example's own `example.toml`", config.Example, None),
    ("`[bundles.NAME]`", config.Bundle, None),
    ("`[[bundles.NAME.files]]`", config.BundleFile, None),
    ("`[cloud.NAME]`", config.Cloud, None),
    ("`[est_times]`", config.EstTimes, None),
    ("`[workflow]`", config.Workflow, None),
    ("`[slurm]`", config.Slurm, None),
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


def _section(heading: str, table: type, listed: type | None) -> str:
    """A key that an earlier section has with the same words is only named."""
    shared = _rows(config.Staged) if listed or table is config.Cloud else {}
    own = {key: row for key, row in _rows(table).items() if shared.get(key) != row}
    of_suites = _rows(config.Suite) if table in (config.Lane, config.Pipeline, config.Cloud) else {}
    named = [key for key in _rows(table) if key not in own and not listed]
    named += [key for key, row in own.items() if of_suites.get(key) == row]
    notes = (
        ["It has the [shared keys](#keys-that-suites-lanes-and-pipelines-share)."] if listed else []
    )
    if named:
        notes.append(
            f"These mean the same as in a suite: {', '.join(f'`{k}`' for k in sorted(named))}."
        )
    head = "| Key | Type | Default | Meaning |\n|---|---|---|---|\n"
    rows = "".join(row for key, row in own.items() if key not in named)
    return "\n\n".join([f"\n## {heading}", *([" ".join(notes)] if notes else []), head + rows])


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
