"""Makes random projects, and random changes to them, from a seed.

Each test file depends on one thing: a module, a data file, a program, a variable or an absence. That
thing is tracked, untracked or ignored, and the test reaches it through a random chain of children.
"""

import shlex
import shutil
from pathlib import Path
from typing import NamedTuple

MODULE = "import os\ndef used():\n    return 1\ndef unused(x):\n    return dict(a=x)\n"
MODULE += "from typing import NamedTuple\nclass Pair(NamedTuple):\n    a: int\n    def f(self): return 0\n"
#: Each replaces the body of the function that no test enters. The tests run with warnings as errors.
BODIES = [
    *("return dict(a=x, a=2)", "nonlocal x", "break", "await x", "global x", "return x is 1"),
    *(r"return '\d'", "from os import *", "*x = 1", "[(x := 0) for x in x]", "__debug__ = x"),
    *("def f(a, a): pass", "return t'{x}'", "return x  # coding", "return [x]", "x = 2; return x"),
    "try: pass\n    except OSError, ValueError: pass",
]
VARIABLES = [
    *("INPUT_LEN", "STATE_DIM", "ENABLE_FUSION_PASS", "EOS_TOKEN", "USE_AUTH", "RUNNER_BATCH"),
    *(
        "GITHUB_MODEL",
        "BUILD_ID",
        "NODE_NAME",
        "TERM_WEIGHT",
        "COLUMNS",
        "SLURMISH",
        "SSH_KEY_BITS",
    ),
    *("ACTIONS_PER_STEP", "CIRCLE_RADIUS", "NOX_LIMIT", "CHECK_PASSWORD", "SEED"),
]
#: Only `ignored` is in .gitignore, with names that end in _gen. The last two are on a search path.
FOLDERS = ("lib", "ignored", "ignored/deep", "on_path", "ignored/on_path")
SUITE = "suites.s]\nfiles = ['t']\nbackend = 'cpu'\ncontinue_on_error = true"


class Change(NamedTuple):
    #: A path with its new content, or with None to delete it, or with a new mode.
    files: dict = {}  # noqa: RUF012
    env: dict = {}  # noqa: RUF012


class Project:
    def __init__(self, repo, chance, python, mode, by_pytest=False, size=12):
        self.repo, self.chance, self.python, self.mode = repo, chance, python, mode
        self.changes, self._scripts = [], 0
        self._variables = chance.sample(VARIABLES, len(VARIABLES))
        paths = [repo / folder for folder in FOLDERS[-2:]]
        repo.env["PATH"] = f"{paths[0]}:{paths[1]}:{repo.env['PATH']}"
        repo.env |= {
            "PYTHONWARNINGS": "error,ignore::ResourceWarning",
            "PYTHONDONTWRITEBYTECODE": "1",
        }
        repo.write(".gitignore", "ignored\n*_gen\n*_gen.*\n.pytest_cache\n")
        table = "lanes.pytest]\nspread = true" if by_pytest else SUITE
        repo.write(
            "ci.toml",
            f"[{table}\nreuse = '{mode}'\npython = '{python}'\n"
            f"jobs = 2\nenv.PYTHONPATH = '{paths[0]}:{paths[1]}'\n"
            "[reuse]\nignore = ['*.md']",
        )
        for folder in ("lib", "on_path"):
            repo.write(f"{folder}/other.py", "")
        self.changes += [Change({"notes.md": "x"}), Change({"lib/other.py": "x = 1"})]
        kinds = [self._module] * 3 + [self._data, self._program, self._variable, self._absence]
        for number in range(size):
            line = chance.choice(kinds)(f"thing{number}")
            repo.write(f"t/test_{number}.py", f"def test_it(): {line}" if by_pytest else line)
            if chance.random() < 0.5:
                repo.commit()

    def _place(self, name, suffix="", folders=FOLDERS):
        return f"{self.chance.choice(folders)}/{name}{self.chance.choice(['', '_gen'])}{suffix}"

    def _module(self, name):
        path = Path(self._place(name, ".py"))
        self.repo.write(path, MODULE)
        bodies = (
            MODULE.replace("return dict(a=x)", body) for body in self.chance.sample(BODIES, 4)
        )
        edits = [*bodies, MODULE.replace("return 1", "return 2"), f"# why\n{MODULE}", None]
        edits += [MODULE.replace("return 0", "return super().f()"), f"# coding: no\n{MODULE}"]
        self.changes += [Change({path: text}) for text in edits]
        find = f"import sys; sys.path.append({str(self.repo / path.parent)!r}); "
        return self._through_children(f"{find}import {path.stem} as m; assert m.used() == 1")

    def _data(self, name):
        """With no trace, an ignored file counts only beside code, as docs/reuse.md says."""
        is_direct = self.mode == "traced" and self.chance.random() < 0.6
        suffix = self.chance.choice(["", ".bin", ".json", ".so", ".md" if is_direct else ".txt"])
        path = self._place(name, suffix, FOLDERS if is_direct else ("lib", "on_path"))
        self.repo.write(path, "good")
        self.changes += [Change({path: "bad!"}), Change({path: None})]
        whole, folder = shlex.quote(str(self.repo / path)), Path(path).parent
        if not is_direct:
            return self._running(self._wrapped(f"grep -q good {whole}"))
        lines = [f"cd {folder} && cat {Path(path).name} | grep -q good", f"grep -q good <{path}"]
        lines += [
            f"cat {folder}/{name}* | grep -q good",
            f"cd {folder}; grep -rq --include='{name}*' good",
        ]
        return self.chance.choice(
            [f"assert open({path!r}).read() == 'good'", *map(self._running, lines)]
        )

    def _program(self, name):
        path = self._place(name, self.chance.choice(["", ".sh", ".bin"]))
        good, bad = self.chance.choice(
            [
                ("#!/bin/sh\nexit 0", "#!/bin/sh\nexit 1"),
                (f"#!/usr/bin/env {self.python}\npass", f"#!/usr/bin/env {self.python}\nassert 0"),
                [Path(shutil.which(tool)).read_bytes() for tool in ("true", "false")],
            ]
        )
        self.repo.write(path, good, executable=True)
        self.changes += [Change({path: bad}), Change({path: None}), Change({path: 0o644})]
        word = Path(path).name if "on_path" in path else str(self.repo / path)
        direct = f"import subprocess; subprocess.run([{word!r}], check=True)"
        return self.chance.choice([direct, self._running(self._wrapped(shlex.quote(word)))])

    def _variable(self, name):
        name = self._variables.pop()
        self.repo.env[name] = "128"
        self.changes += [Change(env={name: "8192"})] * 2
        return f"import os; assert os.environ[{name!r}] == '128'"

    def _absence(self, name):
        if self.mode == "traced" and self.chance.random() < 0.5:
            folder = self.chance.choice(FOLDERS[:2])
            (self.repo / folder).mkdir(exist_ok=True)
            self.changes += [Change({f"{folder}/{name}_gen.cfg": ""})] * 2
            return f"import glob; assert not glob.glob('{folder}/{name}*')"
        path = Path(self._place(name, ".py", FOLDERS[-2:]))
        self.changes += [Change({path: ""})] * 2
        code = f"import importlib.util as u; assert not u.find_spec({path.stem!r})"
        return self._through_children(
            f"import sys; sys.path.append({str(self.repo / path.parent)!r}); {code}"
        )

    def _through_children(self, code):
        if self.chance.random() < 0.5:
            return code
        flag = self.chance.choice(["", "", "", "-u", "-sI", "-X dev -E", "-S"])
        return self._running(self._wrapped(f"{self.python} {flag} -W error -c {shlex.quote(code)}"))

    def _running(self, line):
        return f"import subprocess; subprocess.run({line!r}, shell=True, check=True)"

    def _wrapped(self, line):
        for _ in range(self.chance.randint(0, 2)):
            self._scripts += 1
            name, quoted = f"run{self._scripts}", shlex.quote(line)
            folder, escaped = shlex.quote(str(self.repo / "scripts")), line.replace("$", "$$")
            first = self.chance.choice(
                ["", "set -e\n", "export PYTHONPATH=.\n", "unset PYTHONPATH\n"]
            )
            self.repo.write(f"scripts/{name}.sh", f"#!/bin/sh\n{first}{line}\n", executable=True)
            self.repo.write(f"scripts/{name}.mk", f"export PYTHONPATH = .\nall:\n\t{escaped}\n")
            line = self.chance.choice(
                [
                    *(f"cd {folder} && bash {name}.sh", f"{folder}/{name}.sh", f". {folder}/{name}.sh"),
                    *(f"make -s -f {folder}/{name}.mk", f"sh <{folder}/{name}.sh", f"timeout 60 sh -c {quoted}"),
                    *(f"PYTHONPATH=. sh -c {quoted}", f"env -u PYTHONPATH sh -c {quoted}", f"(cd /; {line})"),
                    *(f"S={name}; sh {folder}/$S.sh", f"echo {name}.sh | (cd {folder}; xargs sh)"),
                    *(f"if {line}; then :; else exit 1; fi", f"out=$({folder}/{name}.sh)", f"eval {quoted}"),
                ]
            )  # fmt: skip
        return line
