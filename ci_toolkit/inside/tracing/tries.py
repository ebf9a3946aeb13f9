"""Tells whether changed modules still compile and import, in the tests' own interpreter.

As a script, it takes a JSON file with the modules, and puts the errors in its place.
"""

from __future__ import annotations

import json
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module


def errors_of(modules: Sequence[Sequence[str]]) -> list[str]:
    """Each has its path, and to be imported also its name and the folder in which that is found."""
    loaded = {getattr(one, "__dict__", {}).get("__file__") for one in list(sys.modules.values())}
    paths = {module[0] for module in modules}
    errors = {path: _error_of_compiling(path) for path in paths}
    # A warning counts, since a test may run with warnings as errors.
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        for path, name, folder in modules:
            if name and path not in loaded:
                errors[path] = errors[path] or _error_of_import(path, name, folder)
    for warning in (warning for warning in warned if warning.filename in paths):
        errors[warning.filename] = f"it warns as it is imported ({warning.category.__name__})"
    return [errors[module[0]] for module in modules]


def _error_of_compiling(path: str) -> str:
    try:
        with warnings.catch_warnings(), open(path, "rb") as file:
            warnings.simplefilter("error")
            compile(file.read(), path, "exec", dont_inherit=True)
    except Exception as error:
        return f"it does not compile cleanly ({getattr(error, 'msg', error)})"
    return ""


def _error_of_import(path: str, name: str, folder: str) -> str:
    sys.path.insert(0, folder)
    try:
        is_it = os.path.samefile(str(import_module(name).__file__), path)
    except BaseException as error:
        return f"its import raises {type(error).__name__}"
    return "" if is_it else "another module has its name"


if __name__ == "__main__":
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    sys.dont_write_bytecode, exchange = True, sys.argv.pop()
    with open(exchange) as given:
        found = errors_of(json.load(given))
    with open(exchange, "w") as answer:
        json.dump({"errors": found}, answer)
    os._exit(0)
