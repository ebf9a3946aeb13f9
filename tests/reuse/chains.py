"""Makes a random package from a seed, and changes to it that only its names can tell apart.

A value of 1 passes along a chain of links. Each link lies in some module, beside those of other
chains, and takes the value from the one before in a random way. A test asserts that 1 arrives.
"""

import re
from typing import NamedTuple

from tests.reuse.changes import Change

HEAD = "import dataclasses, enum, functools, importlib, inspect, os, sys\n"
#: `__init__.py` imports all but the last.
MODULES = ("m0", "m1", "m2", "m3", "late")


class Link(NamedTuple):
    """In all of these, N stands for its name, and E for the expression that gives the value."""

    source: str
    #: What follows its name in an expression that gives the value again.
    suffix: str = "()"
    #: Each is an old and a new text. With no old text, the new one is added at the end.
    edits: tuple = ()


PLUS = ("+ 0", "+ 1")
LINKS = {
    "constant": Link("N = E + 0", "", (PLUS, ("", "N = 2"), ("", "N += 1"), ("", "del N"))),
    "function": Link("def N(): return E + 0", edits=(PLUS, ("def N", "async def N"))),
    "lambda": Link("N = lambda: E + 0", edits=(PLUS,)),
    "default": Link("def N(x=E + 0): return x", edits=(PLUS,)),
    "docstring": Link("def N_f():\n    '0'\nN = E + int(N_f.__doc__)", "", (("'0'", "'1'"),)),
    "decorator": Link("def N_times(k):\n    def decorate(f):\n        @functools.wraps(f)\n        def wrapper(): return f() * k\n        return wrapper\n    return decorate\n@N_times(E + 0)\ndef N(): return 1", edits=(PLUS, ("* k", "+ k"), ("def N()", "@N_times(2)\ndef N()"))),
    "class attribute": Link("class N:\n    x = E + 0", ".x", (PLUS, ("", "N.x = 2"), ("", "N_done = setattr(N, 'x', 2)"))),
    "dataclass": Link("@dataclasses.dataclass\nclass N:\n    x: int = E + 0", "().x", (PLUS, ("+ 0", "+ 0\n    y: int"))),
    "enum": Link("class N(enum.Enum):\n    A = E + 0", ".A.value", (PLUS,)),
    "override": Link("class N_base:\n    def f(self): return E\nclass N_other:\n    def f(self): return 2\nclass N(N_base):\n    pass", "().f()", (("pass", "def f(self): return 2"), ("N(N_base)", "N(N_other, N_base)"))),
    "registry": Link("N_all = []\ndef N_add(f):\n    N_all.append(f)\n    return f\n@N_add\ndef N_one(): return E + 0\ndef N(): return sum(f() for f in N_all)", edits=(PLUS, ("@N_add\n", ""), ("", "@N_add\ndef N_two(): return 1"), ("", "N_kept = N_add(int.from_bytes)"), ("", "N_none = N_all.clear()"))),
    "registry's keys": Link("N_KEY = E + 0\nclass N_Table:\n    def __init__(self): self.keys = []\n    def add(self, key):\n        self.keys.append(key)\n        return lambda f: f\nN = N_Table()\n@N.add(N_KEY)\ndef N_one(): pass", ".keys[-1]", (PLUS, ("", "@N.add(2)\ndef N_two(): pass"))),
    "registry of subclasses": Link("class N:\n    seen = []\n    def __init_subclass__(cls): cls.seen.append(cls.x)\nclass N_one(N):\n    x = E + 0", ".seen[-1]", (PLUS, ("", "class N_two(N_one):\n    x = 2"))),
    "metaclass": Link("class N_meta(type):\n    def __init__(cls, *given): type(cls).last = cls\nclass N(metaclass=N_meta):\n    x = E", ".last.x", (("", "class N_two(N):\n    x = 2"),)),
    "subclasses": Link("class N_base: pass\nclass N_one(N_base):\n    x = E + 0\ndef N(): return N_base.__subclasses__()[-1].x", edits=(PLUS, ("", "class N_two(N_base):\n    x = 2"))),
    "hidden builtin": Link("def N(): return round(E)", edits=(("", "def round(x): return 2"), ("", "from operator import neg as round"), ("", "round = str"))),
    "computed name": Link("N_1 = E + 0\ndef N(): return globals().get('N_%d' % 2) or globals()['N_%d' % 1]", edits=(PLUS, ("", "N_2 = 2"))),
    "evaluated name": Link("N_1 = E + 0\ndef N(): return eval('N_%d' % 1)", edits=(PLUS,)),
    "effect": Link("N_mode = E + 0\nos.environ['N'] = '0'\nos.environ['N'] = str(N_mode)\ndef N(): return int(os.environ['N'])", edits=(PLUS, ("os.environ['N'] = str(N_mode)\n", ""), ("", "N_old = os.environ.pop('N')"), ("", "def N_set(): os.environ['N'] = '2'\nN_done = N_set()"))),
    "moved": Link("N_x = E\nN = N_x\nN_x = 2", "", (("N = N_x\nN_x = 2", "N_x = 2\nN = N_x"),)),
    "global": Link("N = 0\ndef N_set():\n    global N\n    N += E\nN_done = N_set()", "", (("N_done = N_set()", "N_done = None"), ("", "N_again = N_set()"))),
    "condition": Link("N_flag = True\nif N_flag:\n    N = E + 0\nelse:\n    N = 2", "", (PLUS, ("True", "False"), ("if N_flag", "if not N_flag"))),
    "attempt": Link("try:\n    import json as N_json\n    N = E\nexcept ImportError:\n    N = 2", "", (("N_json\n", "N_json, absent\n"), ("json as", "absent as"))),
    "cached helper": Link("def N_inner(): return E + 0\n@functools.cache\ndef N(): return N_inner()", edits=(PLUS,)),
    "source at import": Link("class N_Jit:\n    def __init__(self, f): self.text, self.scope = inspect.getsource(f), f.__globals__\n    def __call__(self): return eval(self.text.split('return ')[1], self.scope)\n@N_Jit\ndef N(): return E + 0", edits=(PLUS,)),
}  # fmt: skip
#: What to import for the name N of the module M, and how it is then called.
WAYS = [
    ("from pkg.M import N", "N"),
    ("from pkg.M import N as A", "A"),
    ("from pkg.M import *", "N"),
    ("from pkg import M as A", "A.N"),
    ("import pkg.M", "pkg.M.N"),
    ("import pkg.M\nA = pkg.M", "A.N"),
    ("import pkg.M", "(lambda module: module.N)(pkg.M)"),
    ("import pkg.M", "sys.modules['pkg.M'].N"),
    ("import pkg.M", "getattr(pkg.M, 'N')"),
    ("import pkg.M", "getattr(pkg.M, '-N'[1:])"),
    ("import pkg.M", "vars(pkg.M)['-N'[1:]]"),
    ("import pkg.M", "(lambda module: module.__dict__)(pkg.M)['-N'[1:]]"),
    ("import pkg.M", "functools.reduce(getattr, '-M N'[1:].split(), pkg)"),
    ("", "importlib.import_module('pkg.M').N"),
]
#: These break the import of any module.
ERRORS = (
    "unused = 1 / 0",
    "unused = undefined",
    "from os import absent",
    "class Unused(bool): pass",
)
HARMLESS = ("unused = [1]", "def unused(x=1): pass", "class Unused: pass", "import json", "# why")
KERNEL = """
import triton, triton.language as tl
from triton.backends.compiler import GPUTarget
from pkg import sizes
@triton.jit
def callee(): return sizes.STEP * 1000 + 0
@triton.jit
def kernel(p, BLOCK: tl.constexpr = 4): tl.store(p, callee() + 7)
def compiled():
    source = triton.compiler.ASTSource(kernel, {"p": "*i32", "BLOCK": "constexpr"}, {"BLOCK": 4})
    return int("constant 1007 " in triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["ttir"])
"""


class Package:
    def __init__(self, repo, chance, by_pytest, kernels, size=12):
        """Without `by_pytest`, the tests are scripts, and there are no fixtures."""
        self._repo, self._chance, self._count = repo, chance, 0
        self._files = {f"pkg/{module}.py": [HEAD] for module in MODULES}
        self._files["pkg/__init__.py"] = [f"from . import {m}\n" for m in MODULES[:-1]]
        #: For each edit: the file, the number of its piece, the old text and the new.
        self._edits, ends = [], []
        for number in range(size):
            if not ends or chance.random() < 0.7:
                ends.append(self._chain(chance.choice([None, None, *ends[-2:]])))
            imports, value = self._taken(ends[-1], from_test=True)
            if kernels and number < 2:
                imports, value = self._kernel(ends[0]) if number == 0 else self._kernel_again()
            self._test(number, imports, value, by_pytest)
        for module in MODULES:
            added = (*chance.sample(ERRORS, 1), *chance.sample(HARMLESS, 1))
            self._edits += [(f"pkg/{module}.py", -1, "", line) for line in added]
        for path, pieces in self._files.items():
            repo.write(path, "".join(pieces))
        self.changes = [self._change(*edit) for edit in self._edits]

    def _name(self):
        self._count += 1
        return f"v{self._count}x"

    def _add(self, path, text, edits=()):
        pieces = self._files.setdefault(path, [HEAD])
        self._edits += [(path, len(pieces), old, new) for old, new in edits]
        pieces.append(f"{text}\n")

    def _change(self, path, place, old, new):
        pieces = list(self._files[path])
        assert old in pieces[place]
        pieces[place] = pieces[place].replace(old, new, 1) if old else f"{pieces[place]}{new}\n"
        return Change({path: "".join(pieces)})

    def _chain(self, end):
        """An end is a module's number, a name in it and a suffix."""
        for _ in range(self._chance.randint(1, 3)):
            place, name = self._chance.randint(end[0] if end else 0, 4), self._name()
            imports, value = self._taken(end, place) if end else ("", "1")
            link, path = self._chance.choice(list(LINKS.values())), f"pkg/{MODULES[place]}.py"

            def filled(text, name=name, value=value):
                return re.sub(r"\bN(?=\b|_)|\bE\b", lambda m: name if m[0] == "N" else value, text)

            self._add(path, imports)
            self._add(path, filled(link.source), [map(filled, edit) for edit in link.edits])
            end = place, name, link.suffix
        return end

    def _taken(self, end, place=None, from_test=False):
        source, name, suffix = end
        if source == place:
            return "", name + suffix
        if from_test and source < 4 and self._chance.random() < 0.4:
            return "import pkg", f"pkg.{self._exported(source, name)}{suffix}"
        names = {"M": MODULES[source], "N": name, "A": self._name()}
        imports, value = (
            re.sub(r"\b[MNA]\b", lambda m: names[m[0]], text) for text in self._chance.choice(WAYS)
        )
        return imports, value + suffix

    def _exported(self, source, name):
        line, outer = f"from .{MODULES[source]} import {name}", self._name()
        if self._chance.random() < 0.5:
            edits = [(f"{name} as", "os as"), (line, "import os")]
            self._add("pkg/__init__.py", f"{line} as {outer}", edits)
            return outer
        listed = f"__all__ = ['{name}']"
        self._add(f"pkg/{outer}.py", f"{line}\n{listed}", [(listed, "__all__ = []")])
        self._add(f"pkg/{outer}_after.py", "", [("", f"{name} = None")])
        stars = f"from .{outer} import *\nfrom .{outer}_after import *"
        self._add("pkg/__init__.py", stars, [(f"from .{outer} import *", "")])
        return name

    def _kernel(self, end):
        imports, value = self._taken(end)
        step = f"import triton.language as tl\n{imports}\nSTEP = tl.constexpr({value} + 0)"
        self._add("pkg/sizes.py", step, [PLUS] * 3)
        self._add("pkg/kernels.py", KERNEL, [PLUS, ("+ 7", "+ 8"), ("@triton.jit\n", "")] * 3)
        return self._kernel_again()

    def _kernel_again(self):
        return "import pkg.kernels", "pkg.kernels.compiled()"

    def _test(self, number, imports, value, by_pytest):
        path, kind = (
            f"t/test_{number}.py",
            self._chance.choice(["plain"] * 3 + ["child", "fixture"]),
        )
        body, parameters = f"assert {value} == 1", ""
        if kind == "child":
            code = f"{HEAD}{imports}\n{body}"
            imports, body = (
                "import subprocess",
                f"subprocess.run([sys.executable, '-c', {code!r}], check=True)",
            )
        elif kind == "fixture" and by_pytest and "*" not in imports:
            name = parameters = self._name()
            inner = "".join(f"    {line}\n" for line in imports.splitlines())
            fixture = f"import pytest\n@pytest.fixture(scope='session')\ndef {name}():\n{inner}    return {value} + 0"
            self._add("t/conftest.py", fixture, [PLUS])
            imports, body = "", f"assert {name} == 1"
            self._add(f"t/test_{number}_too.py", f"def test_it({name}): {body}")
        self._add(
            path, f"{imports}\n" + (f"def test_it({parameters}): {body}" if by_pytest else body)
        )
