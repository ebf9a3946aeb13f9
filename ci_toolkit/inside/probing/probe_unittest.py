"""Records what any unittest runner finds, by listening to the result object that it uses."""

from __future__ import annotations

import sys
from functools import cache, partial, wraps
from time import perf_counter

from ci_toolkit.inside.probing import calls, failures, record, sessions

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_BEST_TO_WORST = ("skipped", "passed", "failed", "error")
_NEVER_RUN = {
    "coroutine": "Derive its class from unittest.IsolatedAsyncioTestCase.",
    "generator": "Remove its `yield`.",
    "async_generator": "Remove its `yield`.",
}
#: unittest and pytest leave the frames of a module with this name out of a traceback.
__unittest = True
#: The listener of each running test, by the test's `id`.
_running: dict[int, _Listener] = {}


class _Clock:
    """Keeps the clock in a class, where freezegun does not replace it."""

    now = staticmethod(perf_counter)


def watch(unittest: Any) -> None:
    for kind in (unittest.BaseTestSuite, unittest.TestSuite, unittest.TestCase):
        kind.run = _as_session(kind.run)
    unittest.TestProgram.__init__ = _as_program(unittest.TestProgram.__init__)
    unittest.TestCase._callTestMethod = _with_body_check(unittest.TestCase._callTestMethod)
    unittest.TestCase.doCleanups = _with_device_check(unittest.TestCase.doCleanups)


def _as_program(main: Callable[..., None]) -> Callable[..., None]:
    @wraps(main)
    def watched(program: Any, *arguments: Any, **keywords: Any) -> None:
        own = list(record.settings.arguments)
        # A file that gives unittest a fixed list would lose the user's arguments.
        if own and keywords.get("argv") and keywords["argv"][-len(own) :] != own:
            keywords["argv"] = [*keywords["argv"], *own]
        calls.pause()
        if not sessions.nested():
            sessions.unittest_main_line = _line_of_the_script()
        try:
            main(program, *arguments, **keywords)
        finally:
            named = any(getattr(program, name, None) for name in ("testNames", "testNamePatterns"))
            own_loader = hasattr(getattr(program, "module", None), "load_tests")
            if (named or own_loader) and not sessions.nested():
                sessions.selected = True
            calls.resume()

    return watched


def _line_of_the_script() -> int:
    frame: Any = sys._getframe()
    while frame and (frame.f_code.co_name, frame.f_code.co_filename) != ("<module>", calls.file):
        frame = frame.f_back
    return frame.f_lineno if frame else 0


def _as_session(run: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(run)
    def watched(test: Any, result: Any = None, *arguments: Any, **keywords: Any) -> Any:
        if sessions.nested():
            return run(test, result, *arguments, **keywords)
        if result is None:
            result = test.defaultTestResult()
        if record.settings.only:
            _narrow(test)
        sessions.enter("unittest")
        listener = _Listener(result)
        try:
            outcome = run(test, result, *arguments, **keywords)
            if getattr(result, "shouldStop", False):
                record.write("stopped-early")
            # After Ctrl-C under `catchbreak`, unittest leaves the other tests out and says OK.
            if not getattr(result, "shouldStop", False) or listener.saw_failure:
                record.write("end", 0)
        finally:
            listener.detach()
            sessions.leave()
        return outcome

    return watched


def _narrow(suite: Any) -> None:
    """Leave only the tests that the user named, whatever the file has told unittest."""
    sessions.selected = True
    if hasattr(suite, "_tests"):
        suite._tests = [t for t in suite._tests if hasattr(t, "_tests") or _is_named(t)]
        for inner in suite._tests:
            _narrow(inner)


def _is_named(test: Any) -> bool:
    from ci_toolkit.inside.probing.id_patterns import matcher

    return bool(matcher(record.settings.only, False)(_test_of(test).partition("::")[2]))


def _with_body_check(call: Callable[..., Any]) -> Callable[..., Any]:
    """unittest passes a test that is a coroutine or a generator without running its body."""

    @wraps(call)
    def checked(test: Any, method: Callable[[], Any]) -> Any:
        @wraps(method)
        def run_body() -> Any:
            returned = method()
            if (kind := type(returned).__name__) in _NEVER_RUN:
                if kind == "coroutine":
                    returned.close()
                raise TypeError(f"this test returned a {kind}, so it never ran. {_NEVER_RUN[kind]}")
            return returned

        return call(test, run_body)

    return checked


def _with_device_check(clean_up: Callable[..., Any]) -> Callable[..., Any]:
    """Our clean-up is added only now, since a test may pickle itself with all that it holds."""

    @wraps(clean_up)
    def checked(test: Any) -> Any:
        if "torch" in sys.modules and (listener := _running.get(id(test))):
            test._cleanups.insert(0, (listener.wait_for_kernels, (test,), {}))  # It runs last.
        return clean_up(test)

    return checked


class _Listener:
    """Hears each call on a result object. A test counts once, by its worst outcome."""

    def __init__(self, result: Any) -> None:
        self.saw_failure = False
        self._result = result
        self._id: str | None = None
        self._began = 0.0
        self._worst: tuple[Any, ...] = ()
        self._failfast = getattr(result, "failfast", False)
        self._own = dict(vars(result))
        heard: dict[str, Callable[..., None]] = {
            "startTest": self._start,
            "stopTest": self._stop,
            "addSuccess": partial(self._note, "passed"),
            "addFailure": partial(self._raised, "failed"),
            "addError": partial(self._raised, "error"),
            "addSubTest": self._subtest,
            "addSkip": self._skip,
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
        self._id, self._began, self._worst = _id_of(test), _Clock.now(), ()
        record.write("test", self._id)
        _running[id(test)] = self

    def wait_for_kernels(self, test: Any) -> None:
        from ci_toolkit.inside.probing import accelerator

        has_failed = self._worst[:1] in (("failed",), ("error",))
        was_expected = getattr(getattr(test, "_outcome", None), "expectedFailure", None)
        if (fault := accelerator.new_fault()) and not (has_failed or was_expected):
            raise fault

    def _skip(self, test: Any, reason: object = "") -> None:
        if hasattr(test, "test_case"):
            record.write("subtest-skipped")
        self._note("skipped", test, reason)

    def _stop(self, test: Any) -> None:
        _running.pop(id(test), None)
        if self._id is not None and self._worst:
            self._write(test, _Clock.now() - self._began, *self._worst)
        elif self._id is not None:
            record.write("dropped", self._id)
        self._id = None

    def _subtest(self, test: Any, subtest: Any, caught: Any) -> None:
        if caught is None:
            self._note("passed", test)
        else:
            failed = issubclass(caught[0], test.failureException)
            self._raised("failed" if failed else "error", test, caught)

    def _raised(self, status: str, test: Any, caught: Any) -> None:
        chain = failures.chain_of(caught[1])
        place = failures.place_of(chain[0], getattr(test, "_testMethodName", ""), calls.file)
        statements = failures.statements_of(chain[0], calls.file)
        self._keep(test, status, failures.described(chain), *place, False, statements)

    def _note(self, status: str, test: Any, message: object = "") -> None:
        self._keep(test, status, [([], failures.message_of(message))], "", 0)

    def _keep(self, test: Any, status: str, *details: object) -> None:
        self.saw_failure = self.saw_failure or status in ("failed", "error")
        if self._failfast and record.settings.quarantine:
            from ci_toolkit.inside.probing.id_patterns import matcher

            self._result.failfast = not matcher(record.settings.quarantine)(_test_of(test))
        if self._id is None:  # setUpClass and its kin report outside any test.
            self._write(test, 0.0, status, *details)
        elif not self._worst or _BEST_TO_WORST.index(status) > _BEST_TO_WORST.index(self._worst[0]):
            self._worst = (status, *details)

    def _write(self, test: Any, seconds: float, status: str, *details: object) -> None:
        name = _test_of(test)
        sessions.covered.add(name)
        record.write("case", self._id or _id_of(test), name, status, seconds, *details)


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
