"""Reads the arguments of one marker call."""

import ast
from collections.abc import Callable
from typing import Any

from ci_toolkit.model.config import A_YEAR
from ci_toolkit.model.registration import Registration

_POSITIONAL = (
    "est_time",
    "suite",
    "nightly",
    "disabled",
    "disabled_on_runners",
    "disabled_on_runners_reason",
)
_TEXT = (str, type(None))
#: Each argument that we act on: its types, their name, and an example.
KNOWN_ARGUMENTS: dict[str, tuple[tuple[type, ...], str, str]] = {
    "est_time": ((int, float), "a number", "600"),
    "suite": (_TEXT, "a string", '"runtime-1gpu"'),
    "nightly": ((bool,), "True or False", "True"),
    "disabled": (_TEXT, "a string or None", '"the reason"'),
    "disabled_on_runners": ((list, tuple, type(None)), "a list of strings", '["h100-*"]'),
    "disabled_on_runners_reason": (_TEXT, "a string or None", '"the reason"'),
    "stage": (_TEXT, "a string", '"base-a"'),
    "runner_config": (_TEXT, "a string", '"1-gpu-small"'),
}
_COMPUTED = object()


class Unreadable(Exception):
    """Carries the problem and its fix."""


def read_call(
    call: ast.Call,
    file: str,
    line: int,
    backend: str,
    span: Callable[[ast.expr], tuple[int, int]],
) -> Registration:
    nodes = _named_arguments(call)
    values = {name: _value(name, node) for name, node in nodes.items()}
    return Registration(
        file,
        line,
        backend,
        _suite(values),
        _estimate(values),
        values.get("nightly", False),
        values.get("disabled"),
        tuple(values.get("disabled_on_runners") or ()),
        values.get("disabled_on_runners_reason"),
        {name: value for name, value in values.items() if name not in _POSITIONAL},
        {name: span(node) for name, node in nodes.items()},
    )


def _named_arguments(call: ast.Call) -> dict[str, ast.expr]:
    unpacked = Unreadable("arguments given with * or ** cannot be read.", "Write each one out.")
    nodes = {}
    for index, node in enumerate(call.args):
        if isinstance(node, ast.Starred):
            raise unpacked
        nodes[_POSITIONAL[index] if index < len(_POSITIONAL) else f"argument_{index + 1}"] = node
    for keyword in call.keywords:
        if keyword.arg is None:
            raise unpacked
        if keyword.arg in nodes:
            raise Unreadable(f"{keyword.arg} is given twice.", "Remove one.")
        nodes[keyword.arg] = keyword.value
    return nodes


def _value(name: str, node: ast.expr) -> Any:
    value = node.value if isinstance(node, ast.Constant) else _literal(node)
    if name not in KNOWN_ARGUMENTS:
        return ast.unparse(node) if value is _COMPUTED else value
    types, wanted, example = KNOWN_ARGUMENTS[name]
    items = value if isinstance(value, list | tuple) else ()
    if type(value) not in types or any(type(item) is not str for item in items):
        raise Unreadable(
            f"{name} must be {wanted} written in place, not `{ast.unparse(node)}`.",
            f"Files are scanned without running them. Write {name}={example}.",
        )
    return value


def _literal(node: ast.expr) -> object:
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        return _COMPUTED


def _estimate(values: dict[str, Any]) -> float:
    fix = "Write the seconds that the file takes: est_time=600."
    if "est_time" not in values:
        raise Unreadable("est_time is missing.", fix)
    seconds: float = values["est_time"]
    if not 0 <= seconds <= A_YEAR:
        raise Unreadable(f"est_time must be finite, from 0 to {A_YEAR} (a year).", fix)
    return seconds


def _suite(values: dict[str, Any]) -> str:
    suite, stage, runner = values.get("suite"), values.get("stage"), values.get("runner_config")
    if stage is not None or runner is not None:
        if suite is not None or not (stage and runner):
            raise Unreadable(
                "stage and runner_config go together, in place of suite.",
                "Give both of them, or suite alone.",
            )
        return f"{stage}-test-{runner}"
    if not suite and values.get("disabled") is None:
        raise Unreadable(
            "there is no suite, so the file would never run.",
            'Write suite="runtime-1gpu", or disabled="the reason".',
        )
    return suite or ""
