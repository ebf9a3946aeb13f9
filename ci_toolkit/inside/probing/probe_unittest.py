"""Records what any unittest runner finds, by listening to the result object that it uses."""

from __future__ import annotations

import sys
from functools import cache, partial, wraps
from time import perf_counter

from ci_toolkit.inside.probing import record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_BEST_TO_WORST = ("skipped", "passed", "failed", "error")


def watch(unittest: Any) -> None:
    for kind in (unittest.BaseTestSuite, unittest.TestSuite, unittest.TestCase):
        kind.run = _as_session(kind.run)


def _as_session(run: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(run)
    def watched(test: Any, result: Any = None, *arguments: Any, **keywords: Any) -> Any:
        if record.depth:
            return run(test, result, *arguments, **keywords)
        if result is None:
            result = test.defaultTestResult()
        record.write("session", "unittest")
        record.depth += 1
        listener = _Listener(result)
        try:
            outcome = run(test, result, *arguments, **keywords)
        finally:
            listener.detach()
            record.depth -= 1
        record.write("end", 0)
        return outcome

    return watched


class _Listener:
    """Hears each call on a result object. A test counts once, by its worst outcome."""

    def __init__(self, result: Any) -> None:
        self._result = result
        self._id: str | None = None
        self._began = 0.0
        self._worst: tuple[Any, ...] = ()
        self._own = dict(vars(result))
        heard: dict[str, Callable[..., None]] = {
            "startTest": self._start,
            "stopTest": self._stop,
            "addSuccess": partial(self._note, "passed"),
            "addFailure": partial(self._raised, "failed"),
            "addError": partial(self._raised, "error"),
            "addSubTest": self._subtest,
            "addSkip": partial(self._note, "skipped"),
            "addExpectedFailure": lambda test, _: self._note("skipped", test, "expected failure"),
            "addUnexpectedSuccess": lambda test: self._note("failed", test, "unexpected success"),
        }
        self._names = [name for name in heard if hasattr(result, name)]
        for name in self._names:
            setattr(result, name, partial(_both, heard[name], getattr(result, name)))

    def detach(self) -> None:
        for name in self._names:
            if name in self._own:
                setattr(self._result, name, self._own[name])
            else:
                delattr(self._result, name)

    def _start(self, test: Any) -> None:
        self._id, self._began, self._worst = _id_of(test), perf_counter(), ()
        record.write("test", self._id)

    def _stop(self, test: Any) -> None:
        if self._id is not None and self._worst:
            status, *details = self._worst
            seconds = perf_counter() - self._began
            record.write("case", self._id, _test_of(test), status, seconds, *details)
        self._id = None

    def _subtest(self, test: Any, subtest: Any, caught: Any) -> None:
        if caught is None:
            self._note("passed", test)
        else:
            failed = issubclass(caught[0], test.failureException)
            self._raised("failed" if failed else "error", test, caught)

    def _raised(self, status: str, test: Any, caught: Any) -> None:
        _, error, frames = caught
        place = ("", 0)
        while frames and not place[0]:
            if "__unittest" not in frames.tb_frame.f_globals:
                place = (frames.tb_frame.f_code.co_filename, frames.tb_lineno or 0)
            frames = frames.tb_next
        self._note(status, test, error, record.kinds_of(error), place)

    def _note(
        self,
        status: str,
        test: Any,
        message: object = "",
        kinds: list[str] | None = None,
        place: tuple[str, int] = ("", 0),
    ) -> None:
        details = (kinds or [], record.message_of(message), *place)
        if self._id is None:  # setUpClass and its kin report outside any test.
            record.write("case", _id_of(test), _test_of(test), status, 0.0, *details)
        elif not self._worst or _BEST_TO_WORST.index(status) > _BEST_TO_WORST.index(self._worst[0]):
            self._worst = (status, *details)


def _both(
    ours: Callable[..., None], theirs: Callable[..., Any], *args: Any, **keywords: Any
) -> Any:
    ours(*args, *keywords.values())
    return theirs(*args, **keywords)


def _id_of(test: Any) -> str:
    return str(test.id() if hasattr(test, "id") else test).replace("__main__.", "")


def _test_of(test: Any) -> str:
    """The test's file and names, as pytest would give them."""
    kind: Any = type(test)
    method = getattr(test, "_testMethodName", "")
    if method and kind.__module__.partition(".")[0] not in ("unittest", "doctest"):
        return f"{_class_of(kind)}::{method}"
    # A failed set-up stands in as "setUpClass (module.Class)" or "setUpModule (module)".
    fixture, _, owner = str(getattr(test, "description", "")).rstrip(")").partition(" (")
    if fixture.endswith("Module"):
        return _file_of(owner)
    module, _, name = owner.rpartition(".")
    if fixture.endswith("Class") and (found := getattr(sys.modules.get(module), name, None)):
        return _class_of(found)
    return f"{_file_of('__main__')}::{name or _id_of(test)}"


@cache
def _class_of(kind: type) -> str:
    """pytest names a class by the file and the variable in which it finds it."""
    names = [name for name, value in list(vars(sys.modules["__main__"]).items()) if value is kind]
    if not names:
        return f"{_file_of(kind.__module__)}::{kind.__name__}"
    return f"{_file_of('__main__')}::{kind.__name__ if kind.__name__ in names else names[0]}"


def _file_of(module: str) -> str:
    return str(getattr(sys.modules.get(module), "__file__", None) or module)
