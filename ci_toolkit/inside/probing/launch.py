"""Runs a test file as `python FILE` or `pytest FILE` would, under the probe."""

from __future__ import annotations

import faulthandler
import os
import sys
from _frozen_importlib_external import SourceFileLoader

from ci_toolkit.inside import STACK_SIGNAL
from ci_toolkit.inside.probing import probe, record


def main(arguments: list[str]) -> None:
    raise SystemExit(run_file(*arguments))


def run_file(mode: str, file: str, *arguments: str) -> int:
    record.begin()
    record.write("began")
    own_pid = os.getpid()
    probe.install()
    # A copy, because pytest points descriptor 2 at its own capture.
    faulthandler.register(STACK_SIGNAL, os.dup(2))
    if not faulthandler.is_enabled():
        faulthandler.enable()
    sys.argv[:] = [file, *arguments]
    if not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, os.path.dirname(os.path.realpath(file)))
    try:
        return _run_pytest() if mode == "pytest" else _run_script(file)
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except BaseException as error:
        if os.getpid() != own_pid:
            raise  # A fork's fate is for the file to judge.
        return _uncaught(error)


def _run_script(file: str) -> int:
    with open(file, "rb") as source:
        code = compile(source.read(), file, "exec", dont_inherit=True)
    namespace = vars(sys.modules["__main__"])
    for name in [name for name in namespace if not name.startswith("__")]:
        del namespace[name]
    namespace.update(__file__=file, __doc__=None, __loader__=SourceFileLoader("__main__", file))
    exec(code, namespace)
    return 0


def _run_pytest() -> int:
    try:
        import pytest
    except ModuleNotFoundError as error:
        if error.name != "pytest":
            raise
        reason = f"it needs pytest; install that for {sys.executable}"
        record.write("verdict", "error", "not_started", reason)
        return 1
    # A spawned process would otherwise run start.py again as its main module.
    del sys.modules["__main__"].__file__
    return int(pytest.main(sys.argv[:]))


def _uncaught(error: BaseException) -> int:
    kinds = record.kinds_of(error)
    if "SkipTest" in kinds or ("Skipped" in kinds and "OutcomeException" in kinds):
        record.write("module-skipped", record.message_of(error))
        return 0
    record.write("uncaught", kinds, record.message_of(error))
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    sys.excepthook(type(error), error.with_traceback(frames), frames)
    return 130 if isinstance(error, KeyboardInterrupt) else 1
