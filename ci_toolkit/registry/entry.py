"""Guesses from a file's text how it should be started."""

import re
from itertools import dropwhile

from ci_toolkit.registry.lexer import Code
from ci_toolkit.registry.source import Source

# These see code only: every string is a row of quotes, and "__main__" is ten of them.
_MAIN_BLOCK = re.compile(
    rb'if\b[^:]*?(?:__name__[\s\\]*(?:==|in)[\s\\(\[{]*"{10}(?!")|(?<!")"{10}\s*==\s*__name__)'
)
_DEFINITION = re.compile(rb"(?:async\s+)?(?:def|class)\b|@")
_TEST_FUNCTION = re.compile(rb"^[ \t]*(?:async\s+)?def\s+(test\w*)", re.M)
_TEST_CLASS = re.compile(rb"^[ \t]*class\s+(?:Test|\w+\s*\([^)]*Test)", re.M)
_STARTS_TESTS = re.compile(rb"\b(?:unittest|pytest|absltest)\s*\.\s*main\s*\(|TestRunner\s*\(")
_ASSERTS = re.compile(rb"\b(?:assert\w*|raise)\b")
_CALL = re.compile(rb"(?<!def )\b(\w+)\s*\(")
_CALL_STATEMENT = re.compile(
    rb"(?:raise\s+)?(?!(?:if|elif|for|while|with|assert|del)\b)([\w.]+)\s*\("
)
_STARTS_NOTHING = re.compile(rb"register_\w+_ci$|^pytest\.")
_IMPORTS_MAIN = re.compile(rb"from\s+(?:unittest|pytest)\s+import\b[^\n]*\bmain\b")


def needs_pytest(data: bytes) -> bool:
    """Whether to try pytest first, because the file seems to have tests and not to start them.

    This only saves time. If a script leaves tests out after all, the probe hands it to pytest.
    """
    statements = Code(Source(data).text).top_level_statements()
    if any(_MAIN_BLOCK.match(statement) for statement in statements):
        return False
    at_import = b"".join(s for s in statements if not _DEFINITION.match(s))
    called = set(_CALL.findall(at_import))
    if _STARTS_TESTS.search(at_import) or (_IMPORTS_MAIN.search(at_import) and b"main" in called):
        return False
    if _ASSERTS.search(at_import):
        # It checks something by itself, so a name such as `TestConfig` is not reason enough.
        statements = [s for s in statements if not _holds_no_test(s)]
    code = b"".join(statements)
    tests = set(_TEST_FUNCTION.findall(code))
    return bool(_TEST_CLASS.search(code) or tests - called) and not _calls_a_helper(
        statements, tests
    )


def _holds_no_test(statement: bytes) -> bool:
    """Whether it is a class that is not named as a test, or that has no test of its own."""
    is_test = _TEST_CLASS.match(statement) and _TEST_FUNCTION.search(statement)
    return statement.startswith(b"class") and not is_test


def _calls_a_helper(statements: list[bytes], tests: set[bytes]) -> bool:
    """Whether a statement below the first test calls something that might run the tests."""
    below = dropwhile(lambda s: not (_TEST_FUNCTION.search(s) or _TEST_CLASS.search(s)), statements)
    calls = (_CALL_STATEMENT.match(statement) for statement in below)
    names = {call[1] for call in calls if call} - tests
    return not all(map(_STARTS_NOTHING.search, names))
