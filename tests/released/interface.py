"""Describes the public interface of whichever ci_toolkit is imported, as plain values.

`interfaces/` has this description of each release. To freeze another, run
`python -m tests.released.interface > tests/released/interfaces/COMMIT.json` on that release.
"""

import enum
import importlib
import inspect
import json
import re
from pathlib import Path

import click
import msgspec

from ci_toolkit.cli import program
from ci_toolkit.model import config

API_PAGE = Path(__file__).parents[2] / "docs/api.md"


def commands():
    """Each command's flags, by every spelling, and its arguments in order."""
    context = click.Context(program)
    described = {}
    for name in program.list_commands(context):
        parameters = program.get_command(context, name).params
        options = [p for p in parameters if isinstance(p, click.Option)]
        described[name] = {
            "flags": {
                flag: {
                    "takes a value": not option.is_flag,
                    "repeats": option.multiple,
                    "required": option.required,
                    "variable": option.envvar,
                }
                for option in options
                for flag in (*option.opts, *option.secondary_opts)
            },
            "arguments": [
                {"name": p.name, "many": p.nargs == -1, "required": p.required}
                for p in parameters
                if p not in options
            ],
        }
    return described


def config_tables():
    """The JSON Schema of each table's keys, which holds their types, limits and defaults."""
    _, tables = msgspec.json.schema_components([config.Settings, config.Example])
    return json.loads(
        msgspec.json.encode({name: table["properties"] for name, table in tables.items()})
    )


def documented_names():
    """(module, name) for each name in the table of docs/api.md."""
    for modules, names in re.findall(r"(?m)^\| (`ci_toolkit.*?) \| (.*) \|$", API_PAGE.read_text()):
        first, *others = re.findall(r"`(.*?)`", modules)
        siblings = [first.rpartition(".")[0] + m if m.startswith(".") else m for m in others]
        for module, listed in zip([first, *siblings], names.split(";"), strict=True):
            for name in re.findall(r"`(.*?)`", listed):
                yield module, name.replace("<backend>", "cuda")
    for name, value in vars(config).items():
        if inspect.isclass(value) and issubclass(value, config.Table):
            yield config.__name__, name


def described(value):
    if inspect.isclass(value) and issubclass(value, enum.Enum):
        return {"values": {member.name: member.value for member in value}, **_members(value)}
    if inspect.isclass(value) and issubclass(value, BaseException):
        return {"exit status": value.exit_status, "bases": [k.__name__ for k in value.__mro__]}
    if inspect.isclass(value):
        return {"parameters": _parameters(value), **_members(value)}
    return {"parameters": _parameters(value)} if callable(value) else {}


def lookup(dotted):
    module, _, name = dotted.rpartition(".")
    return getattr(importlib.import_module(module), name)


def _members(kind):
    own = (base for base in kind.__mro__ if base.__module__.startswith("ci_toolkit"))
    names = sorted({name for base in own for name in vars(base) if not name.startswith("_")})
    return {
        "members": {
            name: _parameters(member) if inspect.isroutine(member) else None
            for name in names
            for member in [getattr(kind, name)]
        }
    }


def _parameters(function):
    return [
        {"name": p.name, "kind": p.kind.name, "default": _default(p.default)}
        for p in inspect.signature(function).parameters.values()
    ]


def _default(value):
    if value is inspect.Parameter.empty:
        return "required"
    plain = value is None or isinstance(value, bool | int | float | str | tuple)
    return repr(value) if plain else "optional"


if __name__ == "__main__":
    names = (f"{module}.{name}" for module, name in documented_names())
    api = {name: described(lookup(name)) for name in names}
    sections = {"commands": commands(), "config": config_tables(), "api": api}
    lines = (
        f' "{section}": {{\n'
        + ",\n".join(f'  "{name}": {json.dumps(entry)}' for name, entry in entries.items())
        + "\n }"
        for section, entries in sections.items()
    )
    print("{\n" + ",\n".join(lines) + "\n}")
