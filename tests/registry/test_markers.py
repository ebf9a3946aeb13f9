import ast
import json
import re
import sysconfig
import tokenize
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ci_toolkit.registry import scan
from ci_toolkit.registry.entry import needs_pytest
from ci_toolkit.registry.markers import read_markers
from tests.harness import SHARED, needs_shared

CALL = 'register_cuda_ci(est_time=7, suite="s")\n'


def read(source):
    data = source if isinstance(source, bytes) else source.encode()
    registrations, findings = read_markers("t.py", data)
    assert findings == []
    return registrations


def by_ast(data):
    """The oracle: (line, backend, estimate) of each marker statement of the whole file."""
    found = []
    for node in ast.parse(data).body:
        if isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
            name = getattr(call.func, "id", getattr(call.func, "attr", ""))
            if marker := re.fullmatch(r"register_(\w+)_ci", name):
                named = [k.value for k in call.keywords if k.arg == "est_time"]
                found.append((call.lineno, marker[1], (call.args or named)[0].value))
    return found


def test_every_dialect_is_read():
    first, second, third = read(
        'register_amd_ci(1.5, "a", True, "why", ("mi*",), "slow")\n'
        'ci.register_npu_ci(est_time=0, stage="base-b", runner_config="1-npu", own={"k": [1]})\n'
        'register_cpu_ci(3, suite="", disabled="", later=compute())\n'
    )
    assert (first.backend, first.est_time, first.suite, first.nightly) == ("amd", 1.5, "a", True)
    assert (first.disabled, first.disabled_on_runners) == ("why", ("mi*",))
    assert first.disabled_on_runners_reason == "slow"
    assert (second.suite, second.line, second.extra["own"]) == ("base-b-test-1-npu", 2, {"k": [1]})
    assert (third.disabled, third.extra) == ("", {"later": "compute()"})


@pytest.mark.parametrize(
    "source",
    [
        "from a import register_cuda_ci as reg\nreg(7, 's')",
        "from a import (\n  other,\n  register_cuda_ci as reg,  # x\n)\nobj.reg(1)\nreg(7, 's')\n",
        "try: from a import register_cuda_ci as reg\nexcept E: pass\nreg(7, 's')\n",
        "reg = ci.register_cuda_ci\nagain = reg\nagain(7, 's')\n",
        "import a; a.b.register_cuda_ci(7, 's'); x = 1\n",
        "(\n  register_cuda_ci(7, 's')\n)\n",
        "register_cuda_ci \\\n  (7, 's')\n",
        "try:\n  import x\nexcept E:\n  def register_cuda_ci(*a, **k): ...\n" + CALL,
        "try:\n  import x\nexcept E:\n  register_cuda_ci = print\n" + CALL,
        "unregister_cuda_ci(x)\nregister_cuda_ci_later(x)\n\f" + CALL,
        b"# caf\xe9\n# -*- coding: latin-1-dos -*-\n" + CALL.encode(),
        b"# caf\xe9, with no coding line\n" + CALL.encode(),
        b"# a comment\rx = 1\rdict(encoding=other)\r" + CALL.encode(),
        # Syntax of Python 3.12 to 3.14.
        "type A[T] = list[T]\ndef f[T](x: T): ...\n" + CALL,
        'x = f"{d["#"]} {"\'"} {y:{"("}>4}"\n' + CALL,
        'x = f"{\n  1 # it\'s }\n}" + t"{a["("]}" + rf"\\{b["["]}{{"\n' + CALL,
        "try: pass\nexcept A, B: pass\n" + CALL,
    ],
)
def test_indirect_forms_and_newer_syntax_are_read(source):
    assert [(r.backend, r.est_time, r.suite) for r in read(source)] == [("cuda", 7, "s")]


def test_a_projects_own_marker_module_is_no_registration():
    assert not read(
        "def register_amd_ci(est_time, suite): ...\n"
        "def register_rocm_ci(*a):\n    return register_amd_ci(*a)\n"
        'TABLE = {"register_amd_ci": register_amd_ci}\n'
    )


@pytest.mark.parametrize(
    ("source", "line", "words"),
    [
        ("register_cuda_ci(BASE * 2, 's')", 1, "not `BASE * 2`"),
        ("register_cuda_ci(-1, 's')", 1, "from 0"),
        ("register_cuda_ci(1e999, 's')", 1, "finite"),
        ("register_cuda_ci(True, 's')", 1, "a number"),
        ("register_cuda_ci(suite='s')", 1, "missing"),
        ("register_cuda_ci(1)", 1, "no suite"),
        ("register_cuda_ci(1, f's{n}')", 1, "a string"),
        ("register_cuda_ci(1, 's', disabled=WHY)", 1, "disabled must"),
        ("register_cuda_ci(1, 's', disabled_on_runners='h100')", 1, "a list"),
        ("register_cuda_ci(1, stage='a')", 1, "go together"),
        ("register_cuda_ci(1, 's', est_time=2)", 1, "twice"),
        ("register_cuda_ci(**KEYS)", 1, "**"),
        ("register_cuda_ci(1, 's'\nx = 1\n", 1, "not valid Python"),
        (CALL + CALL, 2, "already registered on line 1"),
        ("if X:\n    " + CALL, 2, "block"),
        ("if X: " + CALL, 1, "block"),
        ("def f():\n    " + CALL, 2, "block"),
        ("X and " + CALL, 1, "expression"),
        ("x = [\n" + CALL + "]", 2, "expression"),
        ("@" + CALL + "def f(): ...", 1, "expression"),
        ("for r in (register_cuda_ci,): r(1, 's')", 1, "as a value"),
        ("from a import register_cuda_ci as r\nif X:\n  r(1, 's')", 3, "block"),
        ("# coding: nonsense\n" + CALL, 1, "decode"),
        (CALL.encode("utf-16"), 1, "UTF-16"),
    ],
)
def test_an_unreadable_marker_is_an_error_with_its_line(source, line, words):
    _, findings = read_markers("t.py", source if isinstance(source, bytes) else source.encode())
    assert [finding.line for finding in findings] == [line]
    assert words in findings[0].problem


NOISE = st.sampled_from(
    [
        "# " + CALL,
        f"'''\n{CALL}'''\n",
        f'x = """é \\"""\n{CALL}"""\n',
        f"x = {CALL!r}\n",
        "x = 'a\\\nregister_cuda_ci(1)'\n",
        "x = r'\\'(' # '\n",
        "x = ['(', \"[\",  # )\n  {1: 2}]\n",
        "x = f'{y!r:>{w}} {{ ( {d[\"k\"]}' 'é'\n",
        "x = f'\\N{DEGREE SIGN} {a:#x} #'\n",
        "x = 1 + \\\n2\n",
        "if x:\n    y = (1,\n2)\n",
        "x = '' if y else\"\"\n",
        "\n",
    ]
)
SPELLINGS = st.sampled_from(
    [
        "register_cuda_ci({n}, 's{n}')\n",
        "y = 'é'; m.register_amd_ci(suite='é{n}', est_time={n}.5)  # (\n",
        "register_tpu_ci(\n    suite='''s\n{n}''',  # )\n    est_time=({n}),\n)\n",
    ]
)


@given(
    st.lists(NOISE | SPELLINGS, max_size=12),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "latin-1", "gbk"]),
)
def test_the_lexer_agrees_with_ast_on_the_whole_file(pieces, newline, encoding):
    text = "".join(piece.replace("{n}", str(n)) for n, piece in enumerate(pieces))
    coding = "" if "utf" in encoding else f"#!/bin/python\n# -*- coding: {encoding} -*-\n"
    data = (coding + text).replace("\n", newline).encode(encoding)
    found = read(data)
    assert [(r.line, r.backend, r.est_time) for r in found] == by_ast(
        (coding + text).encode(encoding)
    )
    assert [float(data[slice(*r.spans["est_time"])]) for r in found] == [r.est_time for r in found]


def test_a_marker_is_found_after_each_module_of_the_standard_library():
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        with tokenize.open(path) as source:
            lines = source.read().count("\n")
        assert [r.line for r in read(path.read_bytes() + b"\n" + CALL.encode())] == [lines + 2], (
            path
        )


@needs_shared
@pytest.mark.parametrize("project", ["tokenspeed", "sglang"])
def test_real_registrations_scan_back_exactly(tmp_path, project):
    real = json.loads((SHARED / "registrations" / f"{project}.json").read_text())["registrations"]
    for entry in real:
        left_out = {"file", "backend", "suite" if "stage" in entry else ""}
        arguments = ", ".join(f"{k}={v!r}" for k, v in entry.items() if k not in left_out)
        (tmp_path / entry["file"]).parent.mkdir(parents=True, exist_ok=True)
        with (tmp_path / entry["file"]).open("a") as file:
            file.write(f"register_{entry['backend']}_ci({arguments})\n")
    found = scan(tmp_path).checked()
    for entry, read_back in zip(sorted(real, key=lambda e: e["file"]), found, strict=True):
        for key, value in entry.items():
            got = read_back.extra[key] if key in read_back.extra else getattr(read_back, key)
            assert got == (tuple(value or ()) if key == "disabled_on_runners" else value)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def test_a(): ...\n", True),
        ("async def test_a(): ...\n", True),
        ("class Accuracy(Mixin, CustomTestCase):\n    model = 1\n", True),
        ("def test_a(): ...\n# if __name__ == '__main__':\n", True),
        ("def test_a():\n    '''\nif __name__ == '__main__':\n    '''\n", True),
        ("def test_a():\n    if __name__ == '__main__': pytest.main()\n", True),
        ("def test_a(): ...\ndef test_b(): ...\ntest_a()\n", True),
        ("def test_a(): ...\nif __name__ == '__main__':\n    test_a()\n", False),
        ('def test_a(): ...\nif "__main__" == __name__: go()\n', False),
        ("class TestA(TestCase): ...\nunittest.main()\n", False),
        ("def test(model): ...\ntest(load())\n", False),
        ("print('def test_a(): ...')\n", False),
    ],
)
def test_pytest_starts_only_tests_that_the_file_would_not(source, expected):
    assert needs_pytest(source.encode()) is expected
