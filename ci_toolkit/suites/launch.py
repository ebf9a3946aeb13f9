"""Chooses how a file is started, and says how to run its failed tests again."""

import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ci_toolkit.model.job import Hooks
from ci_toolkit.model.result import Cause, Result
from ci_toolkit.registry.entry import needs_pytest
from ci_toolkit.runner.mask import joined_without_secrets

_STARTS_PYTEST = re.compile(rb"pytest\s*\.\s*main\s*\(")
_STARTS_UNITTEST = re.compile(rb"(?:unittest|absltest)\s*\.\s*main\s*\(|TestRunner\s*\(")
#: unittest would refuse these.
_PYTEST_FLAGS = re.compile(
    r"-[smx]+v*|-v+[sx]+|-[rp]\w*|--(pdb|trace|lf|ff|sw|cov|tb|maxfail|deselect).*"
)
_MOST_NAMED = 10


class Narrowing(NamedTuple):
    """What the user has asked of one file."""

    tests: Sequence[str] = ()
    arguments: Sequence[str] = ()


def launch_mode(launch: str, source: bytes, asked: Narrowing) -> str:
    """`script` or `pytest`. The probe can narrow a framework's tests, but not plain calls."""
    if launch != "auto":
        return launch
    if needs_pytest(source):
        return "pytest"
    if not any(asked) or _STARTS_PYTEST.search(source):
        return "script"
    # unittest's -k takes a part of a name, and no expression.
    by_keyword = any(word.startswith("-k") for word in asked.arguments)
    expression = by_keyword and any(" " in word for word in asked.arguments)
    if expression or any(map(_PYTEST_FLAGS.fullmatch, asked.arguments)):
        return "pytest"
    selects_tests = asked.tests or by_keyword
    return "pytest" if selects_tests and not _STARTS_UNITTEST.search(source) else "script"


class Rerun(Hooks):
    """The rerun command names the tests that failed."""

    def __init__(
        self, file: str, flags: Sequence[str], asked: Narrowing, secrets: Sequence[str]
    ) -> None:
        self._file, self._flags, self._asked, self._secrets = file, flags, asked, secrets

    def command(self, tests: Sequence[str] = ()) -> str:
        named = tests or [f"{self._file}::{test}" for test in self._asked.tests] or [self._file]
        arguments = ["--", *self._asked.arguments] if self._asked.arguments else []
        words = ["ci-toolkit", "run", *named, *self._flags, *arguments]
        return joined_without_secrets(words, self._secrets) if arguments else shlex.join(words)

    def complete(self, result: Result) -> Result:
        failed = list(dict.fromkeys(case.test for case in result.cases if case.red))
        nameable = all(test.startswith(f"{self._file}::") for test in failed)
        if result.cause is Cause.TESTS_FAILED and nameable and 0 < len(failed) <= _MOST_NAMED:
            return replace(result, rerun=self.command(failed))
        return result
