"""Which calls count as a question depends on bytecode, which differs in every Python."""

import subprocess
import sys

import pytest

from tests.harness import PROJECT, need_python

COUNTS = [
    "len(jax.devices())",
    "jax.devices()[1]",
    "jax.devices()[:1]",
    "list(jax.devices())[0]",
    "jax.devices(backend='gpu')",
    "jax.device_count() > 1",
    "jax.device_count() == 1",
    "jax.device_count() or 1",
    "(n := jax.device_count()) > 0",
]
HARMLESS = [
    "jax.devices()[0]",
    "jax.devices('gpu')[0]",
    "jax.devices('cpu')",
    "jax.device_count() > 0",
    "jax.device_count() < 1",
    "1 if jax.device_count() else 2",
    "not jax.devices()",
]
PROGRAM = """
import sys, types
from ci_toolkit.inside.probing import questions
jax = sys.modules["jax"] = types.ModuleType("jax")
jax.devices, jax.device_count = lambda backend=None: [0, 1], lambda: 2
heard = []
questions.listen(["device-count"], lambda kind, frame: heard.append(kind))
for text in sys.argv[1:]:
    function, heard[:] = eval("lambda: (%s, None)" % text), []
    for _ in range(100):  # The interpreter specialises what it runs often.
        function()
    code = function.__code__
    foreseen = any(questions.asked_by(code, name, getattr(jax, name, 0)) for name in code.co_names)
    print(len(heard), foreseen)
"""


@pytest.mark.parametrize("python", ["python3.9", sys.executable, "python3.12"])
def test_only_an_answer_that_we_may_have_changed_counts(python):
    need_python(python)
    command = [python, "-c", PROGRAM, *COUNTS, *HARMLESS]
    lines = subprocess.check_output(command, cwd=PROJECT, text=True).splitlines()
    expected = dict.fromkeys(COUNTS, "100 True") | dict.fromkeys(HARMLESS, "0 False")
    assert dict(zip(expected, lines, strict=True)) == expected
