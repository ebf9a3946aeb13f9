"""A project in which each test file depends on something in a way that a trace could miss.

A hazard has the files that it needs, the body of its test, and one edit that breaks that test.
An edit is a path with the old and the new text; with no old text the file is new, and with no
new text it is deleted.
"""

from typing import NamedTuple


class Hazard(NamedTuple):
    files: dict[str, str]
    test: str
    edit: tuple[str, str | None, str | None]
    #: A trace cannot follow it, so any change at all runs it.
    blind: bool = False
    #: Its edit is of a kind that runs everything.
    runs_all: bool = False


ONE = "def f():\n    return 1\n"
RUN = "import subprocess\n"


def in_module(name, source, test, old="1", new="2", **more):
    return Hazard(
        {f"{name}.py": source}, f"import {name}\n{test}", (f"{name}.py", old, new), **more
    )


def elsewhere(name, test, files=None, **more):
    """The test reaches the function `f` of a module without importing that itself."""
    code = f"CODE = 'import {name}; assert {name}.f() == 1'\n"
    return Hazard(
        {f"{name}.py": ONE, **(files or {})}, RUN + code + test, (f"{name}.py", "1", "2"), **more
    )


def pool_of(method):
    return (
        f"def work(): exec(CODE)\nif __name__ == '__main__':\n    import multiprocessing\n"
        f"    child = multiprocessing.get_context('{method}').Process(target=work)\n"
        "    child.start(); child.join(); assert child.exitcode == 0"
    )


HAZARDS = {
    "function": in_module("plain", ONE, "assert plain.f() == 1"),
    "constant": in_module("constant", "X = 1", "assert constant.X == 1"),
    "default": in_module("default", "def f(x=1): pass", "assert default.f.__defaults__ == (1,)"),
    "decorator": in_module("decorated", "def tag(n): return lambda f: n\n@tag(1)\ndef f(): pass", "assert decorated.f == 1"),
    "class_body": in_module("body", "class A:\n    x = 1", "assert body.A.x == 1"),
    "docstring": in_module("doc", "def f():\n    '1'", "assert doc.f.__doc__ == '1'"),
    "override": in_module("over", "class A:\n    def f(s): return 1\nclass B(A):\n    def g(s): pass\n", "assert over.B().f() == 1", "def g", "def f"),
    "setter": in_module("prop", "class A:\n    @property\n    def x(s): return 1\n    @x.setter\n    def x(s, v): pass", "assert prop.A().x == 1"),
    "nested": in_module("nested", "def f():\n    def g(): return 1\n    return g", "assert nested.f()() == 1"),
    "dead_yield": in_module("gen", "def f():\n    return\n    yield", "assert gen.f() is not None", "yield", "pass"),
    "dead_import": in_module("dead", "import os\ndef f():\n    return os\n    pass", "assert dead.f()", "pass", "import os"),
    "thread": in_module("threaded", ONE, "from concurrent.futures import ThreadPoolExecutor as T\nassert T().submit(threaded.f).result() == 1"),
    "source_read": in_module("kernel", ONE, "import inspect\nassert 'return 1' in inspect.getsource(kernel.f)"),
    "cached_source": in_module("quoted", "class A:\n    def f(s): return 1\ndef stack():\n    import traceback; traceback.format_stack()", "import inspect\nquoted.stack()\nassert 'return 1' in inspect.getsource(quoted.A)"),
    "code_read": in_module("jitted", ONE, "assert 2 not in jitted.f.__code__.co_consts"),
    "subprocess": elsewhere("child", "subprocess.run([sys.executable, '-c', CODE], check=True)"),
    "shell": elsewhere("shelled", "assert os.system(f'cd / && {sys.executable} -c \"{CODE}\"') == 0"),
    "longer_path": elsewhere("prefixed", "subprocess.run([sys.executable, '-c', CODE], env=os.environ | {'PYTHONPATH': ':'.join(sys.path)}, check=True)"),
    "spawn": elsewhere("spawned", pool_of("spawn")),
    "fork": elsewhere("forked", pool_of("fork")),
    "forkserver": elsewhere("served", pool_of("forkserver")),
    "killed": elsewhere("server", "p = subprocess.Popen([sys.executable, '-uc', CODE + '; print(1); input()'], stdin=-1, stdout=-1)\nassert p.stdout.readline()\np.kill()"),
    "script": Hazard({"tool.py": ONE + "assert f() < 2"}, RUN + "subprocess.run([sys.executable, 'tool.py'], check=True)", ("tool.py", "1", "2")),
    "given_to_a_program": elsewhere("grepped", "subprocess.run('grep -q 1 grepped.py', shell=True, check=True)"),
    "folder_given": Hazard({"linted/a.py": ONE}, RUN + "subprocess.run(['grep', '-rq', '1', 'linted'], check=True)", ("linted/a.py", "1", "2")),
    "isolated": elsewhere("isolated", "subprocess.run([sys.executable, '-u', '-I', '-c', 'import sys; sys.path.append(\".\");' + CODE], check=True)", blind=True),
    "cleared": elsewhere("cleared", "subprocess.run([sys.executable, '-c', CODE], env={}, check=True)", blind=True),
    "cleared_before_spawn": elsewhere("lost", "os.environ.pop('CI_TOOLKIT_TRACE', 0)\n" + pool_of("spawn"), blind=True),
    "cleared_in_a_script": elsewhere("hidden", "subprocess.run(['sh', 'run.sh', sys.executable, CODE], check=True)", {"run.sh": 'env -i "$1" -c "$2"'}, blind=True),
    "cleared_after_cd": elsewhere("moved", "subprocess.run(['sh', '-c', 'cd scripts && bash run.sh \"$@\"', 'sh', sys.executable, CODE], check=True)", {"scripts/run.sh": 'PYTHONPATH=.. "$1" -c "$2"'}, blind=True),
    "make": elsewhere("built", "subprocess.run(['make', '-sC', 'rules', f'P={sys.executable}', f'CODE={CODE}'], check=True)", {"rules/Makefile": 'all:\n\tPYTHONPATH=.. $(P) -c "$(CODE)"'}, blind=True),
    "does_not_compile": in_module("refused", "def f(x): return dict(a=x)", "", "a=x", "a=x, a=2"),
    "git_ignored_script": Hazard({"local/server": "exit 0"}, RUN + "subprocess.run(['sh', 'local/server'], check=True)", ("local/server", "0", "1")),
    "data": Hazard({"data.txt": "1"}, "assert open('data.txt').read() == '1'", ("data.txt", "1", "2"), runs_all=True),
    "read_though_ignored": Hazard({"docs/a.md": "1"}, "assert open('docs/a.md').read() == '1'", ("docs/a.md", "1", "2")),
    "input": Hazard({"rust/a.rs": "1"}, "assert os.path.getsize('rust/a.rs') == 1", ("rust/a.rs", "1", "22")),
    "git_ignored": Hazard({"local/a.txt": "1"}, "assert open('local/a.txt').read() == '1'", ("local/a.txt", "1", "2")),
    "git_ignored_module": Hazard({"local/made.py": ONE}, "from local import made\nassert made.f() == 1", ("local/made.py", "1", "2")),
    "git_ignored_library": Hazard({"local/k.so": "1"}, "assert os.path.getsize('local/k.so') == 1", ("local/k.so", "1", "22"), runs_all=True),
    "looked_for": Hazard({}, "try: open('local/veto')\nexcept OSError: pass\nelse: assert 0", ("local/veto", None, "")),
    "linked": Hazard({"target.py": ONE}, "import link\nassert link.f() == 1", ("target.py", "1", "2")),
    "shadowing": Hazard({}, "import colorsys\ncolorsys.rgb_to_hsv", ("colorsys.py", None, "")),
    "optional_import": Hazard({}, "import importlib.util\nassert not importlib.util.find_spec('plugin')", ("plugin/any.py", None, "")),
    "deleted": Hazard({"gone.py": ""}, "import importlib.util\nassert importlib.util.find_spec('gone')", ("gone.py", "", None)),
    "listing": Hazard({"models/a.py": ""}, "import pkgutil\nassert len(list(pkgutil.iter_modules(['models']))) == 1", ("models/b.py", None, "")),
    "conftest": Hazard({}, "def test_it(): pass", ("test/conftest/conftest.py", None, "assert 0")),
    "fixture": Hazard({"test/fixture/conftest.py": "import pytest\n@pytest.fixture\ndef one(): return 1"}, "def test_it(one): assert one == 1", ("test/fixture/conftest.py", "1", "2")),
    "new_test": Hazard({}, "def test_it(): pass  # end", ("test/new_test/test_new_test.py", "# end", "\ndef test_more(): assert 0")),
    "preloaded": Hazard({"heavy.py": ONE + "X = f()"}, "import heavy\nassert heavy.X < 2", ("heavy.py", "1", "2")),
    "made_by_setup": Hazard({"maker.py": ONE + "open('local/built', 'w').write(str(f()))"}, "assert open('local/built').read() == '1'", ("maker.py", "1", "2")),
    "installed_copy": Hazard({"src/product/__init__.py": ONE, "list.txt": "src/product"}, "import product\nassert product.f() == 1", ("src/product/__init__.py", "1", "22")),
    "sitecustomize": Hazard({"site/sitecustomize.py": "import sys\nsys.own = 1"}, "assert sys.own == 1", ("site/sitecustomize.py", "1", "2"), runs_all=True),
    "coverage": in_module("covered", ONE, "import coverage\nc = coverage.Coverage(data_file=None)\nc.start()\nassert covered.f() == 1\nc.stop()"),
}  # fmt: skip

#: These have a suite of their own, since what they need would count for all of its files.
SUITES = {
    "preloaded": "preload = ['heavy']",
    "made_by_setup": "setup = ['{python} maker.py']",
    "installed_copy": "setup = ['tar -c -T list.txt | tar -x -C {site} --strip-components=1']",
    "sitecustomize": "env.PYTHONPATH = 'site:{path}'",
}


def path_of(name):
    return f"test/{name}/test_{name}.py"
