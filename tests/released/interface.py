"""Describes what the docs show of whichever ci_toolkit is imported, as plain values.

`interface.json` has this description of commit 366d1a0, which offers all that the releases before it
did. `python -m tests.released.interface` prints it.
"""

import importlib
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
                if not option.hidden
                for flag in (*option.opts, *option.secondary_opts)
            },
            "arguments": [
                {"many": p.nargs == -1, "required": p.required}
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
    yield from ((config.__name__, table) for table in config_tables())


def lookup(dotted):
    module, _, name = dotted.rpartition(".")
    return getattr(importlib.import_module(module), name)


if __name__ == "__main__":
    api = {"names": [f"{module}.{name}" for module, name in documented_names()]}
    sections = {"commands": commands(), "config": config_tables(), "api": api}
    lines = (
        f' "{section}": {{\n'
        + ",\n".join(f'  "{name}": {json.dumps(entry)}' for name, entry in entries.items())
        + "\n }"
        for section, entries in sections.items()
    )
    print("{\n" + ",\n".join(lines) + "\n}")
