"""Puts a worker's loop over the tests in the place of pytest's own."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import Any

import pytest


class _TookOver(BaseException):
    """Another plugin's loop is about to run a test."""


def replace_test_loop(config: Any, run: Callable[[Any], bool], warn: Callable[[str], None]) -> None:
    """`run` returns False to leave the session to pytest's loop.

    Other plugins' `pytest_runtestloop` hooks are still called first, as under plain pytest. One
    that starts a test is stopped there, since only the toolkit may say which test runs.
    """
    for hook in config.hook.pytest_runtestloop.get_hookimpls():
        if hook.plugin_name == "main":
            hook.function = _before(hook.function, run)
        elif not (hook.hookwrapper or getattr(hook, "wrapper", False)):
            hook.function = _without_tests(hook, config.pluginmanager, warn)


def _before(usual: Callable[[Any], Any], run: Callable[[Any], bool]) -> Callable[[Any], Any]:
    return lambda session: run(session) or usual(session)


def _without_tests(hook: Any, manager: Any, warn: Callable[[str], None]) -> Callable[..., None]:
    usual, name = hook.function, hook.plugin_name

    def loop(*arguments: Any) -> None:
        manager.register(barrier := _Barrier(), "ci-toolkit-barrier")
        try:
            has_taken_over = usual(*arguments) is not None
        except _TookOver:
            has_taken_over = True
        finally:
            manager.unregister(barrier)
        if has_taken_over:
            warn(f"the pytest_runtestloop of {name} is not used, so each test runs as usual.")

    return loop


class _Barrier:
    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self) -> Generator[None, Any, None]:
        raise _TookOver
        yield
