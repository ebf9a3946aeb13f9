"""Hears when code asks a framework for the number of devices, or for the free memory.

A process with fewer devices, or with a shared one, gets another answer than under plain pytest.
"""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable, Collection, Iterator
from functools import lru_cache, partial, wraps
from types import CodeType, FrameType
from typing import Any, NamedTuple

from ci_toolkit.inside.frameworks import PACKAGES, jax, torch
from ci_toolkit.inside.imports import when_loaded

#: A framework's own calls do not count. It asks for many reasons, even to seed its generators.
_FRAMEWORKS = (*PACKAGES, "jaxlib", "triton", "ci_toolkit")
_PARTS_OF_A_CALL = ("PRECALL", "PUSH_NULL", "EXTENDED_ARG", "NOP")
#: These comparisons give the same answer for any number of devices from one on.
_ANY_OR_NONE = ((">", 0), ("==", 0), ("!=", 0), ("<=", 0), (">=", 1), ("<", 1))


class Question(NamedTuple):
    kind: str
    #: Code that takes only this item of the answer learns nothing that we have changed.
    harmless_index: int | None


#: Our stand-in for each function that answers a question, by its `id`.
_watched: dict[int, Question] = {}
_listeners: list[Callable[[str, FrameType], None]] = []


def listen(kinds: Collection[str], on_question: Callable[[str, FrameType], None]) -> None:
    _listeners.append(on_question)
    watch(kinds)


def watch(kinds: Collection[str]) -> None:
    def install(name: str, module: Any) -> None:
        for path, question in {"torch": torch, "jax": jax}[name].QUESTIONS.items():
            if question[0] in kinds:
                own = Question(*question)
                if stand_in := call_first(name, path, partial(_hear, own)):
                    _watched[id(stand_in)] = own

    for package, name in PACKAGES.items():
        when_loaded(package, partial(install, name))


def _hear(question: Question, frame: FrameType, arguments: Collection[Any]) -> None:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    is_about_the_cpu = any(type(one) is str and one == "cpu" for one in arguments)
    if package in _FRAMEWORKS or is_about_the_cpu:
        return
    for on_question in () if _is_harmless(question, frame.f_code, frame.f_lasti) else _listeners:
        on_question(question.kind, frame)


def call_first(package: str, path: str, action: Callable[[FrameType, Any], None]) -> Any:
    """Makes a function call `action` first, with the caller's frame and arguments."""
    *names, name = path.split(".")
    owner = sys.modules.get(package)
    for step in names:
        owner = getattr(owner, "__dict__", {}).get(step)
    if not (usual := getattr(owner, "__dict__", {}).get(name)) or id(usual) in _watched:
        return None

    @wraps(usual)
    def watched(*arguments: Any, **keywords: Any) -> Any:
        action(sys._getframe(1), (*arguments, *keywords.values()))
        return usual(*arguments, **keywords)

    if hasattr(usual, "cache_clear"):  # Older releases of torch cache the count.
        vars(watched).update(cache_clear=usual.cache_clear)
    watched.__module__ = ".".join([package, *names])  # pickle looks for it there.
    setattr(owner, name, watched)
    return watched


def asked_by(code: CodeType, name: str, function: object) -> str | None:
    """The question that `code` is about to ask, if `name` in it stands for `function`."""
    if not (question := _watched.get(id(function))):
        return None
    names = (one for one in dis.get_instructions(code) if one.opcode in dis.hasname)
    for mention in (one for one in names if one.argval == name):
        following = _after(code, mention.offset)
        end = next((i for i in following if i.opname.startswith("CALL") or i.argval == "cpu"), None)
        if end and end.argval != "cpu" and not _is_harmless(question, code, end.offset):
            return question.kind
    return None


@lru_cache(maxsize=1024)
def _is_harmless(question: Question, code: CodeType, call_offset: int) -> bool:
    """Whether the call at that offset is only indexed as allowed, or tested for being none."""
    following = _after(code, call_offset)
    first, second = next(following, None), next(following, None)
    if first and first.opname.startswith(("POP_JUMP", "TO_BOOL", "UNARY_NOT")):
        return True
    if not (first and second and first.opname in ("LOAD_CONST", "LOAD_SMALL_INT")):
        return False
    if second.opname == "COMPARE_OP":
        return (second.argval, first.argval) in _ANY_OR_NONE
    is_indexed = second.opname == "BINARY_SUBSCR" or second.argrepr == "[]"
    return is_indexed and first.argval is not None and first.argval == question.harmless_index


def _after(code: CodeType, offset: int) -> Iterator[dis.Instruction]:
    """Without the parts of a call, and the variables of pytest's rewritten assertions."""
    for one in dis.get_instructions(code):
        is_pytests = "_FAST" in one.opname and one.argrepr.startswith("@")
        if one.offset > offset and not (is_pytests or one.opname in _PARTS_OF_A_CALL):
            yield one


def name_assigned(module: FrameType) -> str | None:
    """The name to which a module's top level is about to assign."""
    following = _after(module.f_code, module.f_lasti)
    return next((one.argval for one in following if one.opname == "STORE_NAME"), None)


def importing_frame(frame: FrameType | None) -> FrameType | None:
    """The top level of the innermost module that is being imported, other than the script."""
    while frame and not (frame.f_code.co_name == "<module>" and _is_imported(frame)):
        frame = frame.f_back
    return frame


def _is_imported(frame: FrameType) -> bool:
    """Code that `exec` or doctest runs has a top level too."""
    is_main = frame.f_globals.get("__name__") == "__main__"
    return not is_main and not frame.f_code.co_filename.startswith("<")
