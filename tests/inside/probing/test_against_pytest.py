"""Where plain pytest finds a failing test in a file, we are never silently green.

Files are made of ways to define tests, ways to start them, and outcomes. The ways of starting leave
out a script that throws away an exception or a child's status, which docs/suites.md names as a limit.
"""

import itertools
import os
import random
import re
import subprocess
import sys

from tests.harness import MAIN

OUTCOMES = {
    "passes": "assert 1",
    "asserts": "assert 0",
    "raises": "1 / 0",
    "skips": "raise unittest.SkipTest('no device')",
    "exits": "sys.exit(0)",
}
#: NAME is a letter that sets the tests of a file apart, and BODY is an outcome. The second text
#: calls the test without a framework.
DEFINITIONS = {
    "function": ("def test_NAME(): BODY", "test_NAME()"),
    "decorated": ("@wrapped\ndef test_NAME(): BODY", "test_NAME()"),
    "parametrised": ("@pytest.mark.parametrize('n', [1, 2])\ndef test_NAME(n): BODY", "test_NAME(1)"),
    "generated": ("def make_NAME():\n    def check(): BODY\n    return check\ntest_NAME = make_NAME()", "test_NAME()"),
    "conditional": ("if sys.platform:\n    def test_NAME(): BODY", "test_NAME()"),
    "imported_function": ("from shared import test_OUTCOME as test_NAME", "test_NAME()"),
    "plain_class": ("class TestNAME:\n    def test_it(self): BODY", "TestNAME().test_it()"),
    "static_method": ("class TestNAME:\n    @staticmethod\n    def test_it(): BODY", "TestNAME.test_it()"),
    "case": ("class CaseNAME(unittest.TestCase):\n    def test_it(self): BODY", "CaseNAME().test_it()"),
    "run_test": ("class CaseNAME(unittest.TestCase):\n    def runTest(self): BODY", "CaseNAME().runTest()"),
    "subtest": ("class CaseNAME(unittest.TestCase):\n    def test_it(self):\n        with self.subTest(1): BODY", "CaseNAME().test_it()"),
    "async_case": ("class CaseNAME(unittest.IsolatedAsyncioTestCase):\n    async def test_it(self): BODY", "__import__('asyncio').run(CaseNAME().test_it())"),
    "set_afterwards": ("class CaseNAME(unittest.TestCase): pass\ndef check_NAME(self): BODY\nCaseNAME.test_it = check_NAME", "CaseNAME().test_it()"),
    "inherited": ("class CaseNAME(shared.Case_OUTCOME): pass", "CaseNAME().test_it()"),
    "mixed_in": ("class CaseNAME(shared.Mixin_OUTCOME, unittest.TestCase): pass", "CaseNAME().test_it()"),
    "imported_class": ("from shared import Case_OUTCOME as CaseNAME", "CaseNAME().test_it()"),
    "plain_subclass": ("class TestNAME(shared.Mixin_OUTCOME): pass", "TestNAME().test_it()"),
}  # fmt: skip
#: A and B are the two definitions, and CALL_A calls the first.
STARTS = {
    "nothing": "A\nB",
    "unittest_main": "A\nB" + MAIN + "unittest.main()",
    "unittest_main_at_top": "A\nB\nunittest.main() if __name__ == '__main__' else None",
    "unittest_main_dropped": "A\nB" + MAIN + "unittest.main(exit=False)",
    "unittest_main_between": "A" + MAIN + "unittest.main()\nB",
    "unittest_main_uncalled": "A\nB" + MAIN + "unittest.main",
    "helper": "A\nB" + MAIN + "shared.run_tests()",
    "runner": "A\nB" + MAIN + "unittest.TextTestRunner().run(unittest.defaultTestLoader.loadTestsFromName('__main__'))",
    "pytest_main": "A\nB" + MAIN + "sys.exit(pytest.main([__file__]))",
    "pytest_main_dropped": "A\nB" + MAIN + "pytest.main([__file__])",
    "pytest_in_a_child": "A\nB" + MAIN + "sys.exit(subprocess.call([sys.executable, '-m', 'pytest', __file__]))",
    "calls_the_first": "A\nB" + MAIN + "CALL_A",
    "calls_the_first_in_main": "A\nB\ndef main(): CALL_A" + MAIN + "main()",
    "calls_the_first_and_exits": "A\nB" + MAIN + "CALL_A\n    sys.exit(0)",
    "calls_another_function": "A\nB\ndef benchmark(): pass" + MAIN + "benchmark()",
    "calls_when_debugging": "A\nB\nif os.environ.get('DEBUG'): CALL_A",
    "idle_block": "A\nB" + MAIN + "print('use pytest')",
    "leaves_early": "A\nB" + MAIN + "if not os.environ.get('GPU'): sys.exit(0)\n    unittest.main()",
}  # fmt: skip
HEAD = "import pytest, shared, subprocess, unittest\nfrom shared import wrapped\n"
SHARED = """
import functools, sys, unittest
def run_tests(): unittest.main()
def wrapped(test):
    @functools.wraps(test)
    def wrapper(): return test()
    return wrapper
""" + "".join(
    f"def test_{name}(): {body}\nclass Mixin_{name}:\n    def test_it(self): {body}\n"
    f"class Case_{name}(Mixin_{name}, unittest.TestCase): pass\n"
    for name, body in OUTCOMES.items()
)


def filled(text, letter, outcome):
    return (
        text.replace("NAME", letter).replace("OUTCOME", outcome).replace("BODY", OUTCOMES[outcome])
    )


def generate(seed, count):
    """Each file's second test has a way of being defined and started that no other file has."""
    chance = random.Random(seed)
    for second, start in chance.sample(list(itertools.product(DEFINITIONS, STARTS)), count):
        first = chance.choice(list(DEFINITIONS))
        outcomes = chance.choices(list(OUTCOMES), [12, 1, 1, 1, 1]) + chance.choices(
            list(OUTCOMES), [3, 6, 2, 1, 1]
        )
        texts = {
            "A": filled(DEFINITIONS[first][0], "a", outcomes[0]),
            "CALL_A": filled(DEFINITIONS[first][1], "a", outcomes[0]),
            "B": filled(DEFINITIONS[second][0], "b", outcomes[1]),
        }
        source = re.sub(
            r"\b(A|B|CALL_A)\b", lambda word, texts=texts: texts[word[0]], STARTS[start]
        )
        yield f"test_{start}__{first}_{outcomes[0]}__{second}_{outcomes[1]}.py", HEAD + source


def test_we_are_never_silently_green_where_pytest_finds_a_failure(repo):
    seed, count = map(int, os.environ.get("DIFFERENTIAL", "1,150").split(","))
    repo.write("shared.py", SHARED)
    for name, source in generate(seed, count):
        repo.register(name, source)
    command = [sys.executable, "-m", "pytest", "--tb=no"]
    oracle = subprocess.run(command, cwd=repo.root, env=repo.env, capture_output=True, text=True)
    failing = set(re.findall(r"(?m)^(?:SUB)?(?:FAILED|ERROR)\S* (test_\w+\.py)", oracle.stdout))
    results = repo.run("s", "--continue-on-error", "--jobs", "3", "--preload", "pytest", status=1)
    assert count / 2 < len(failing) < count == len(results)

    def silent(result):
        told = result["unrun"] or "before it reached its tests" in result["reason"]
        return result["status"] in ("passed", "skipped") and not told

    assert [name for name in sorted(failing) if silent(results[name])] == []
    falsely_failed = [
        name for name in results if results[name]["status"] == "failed" and name not in failing
    ]
    # pytest runs a test below unittest.main(), and the file itself cannot.
    assert [name for name in falsely_failed if "unittest_main_between" not in name] == []
