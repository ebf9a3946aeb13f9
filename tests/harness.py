"""Drives the toolkit as a user would: real files, real processes."""

import contextlib
import io
import json
import os
import re
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest

from ci_toolkit.cli import dispatch

PROJECT = Path(__file__).parent.parent
SHARED = PROJECT.parent / "shared" / "data"
BIN = Path(sys.executable).parent
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the public data is not here")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="promised on Linux only")

MAIN = "\nif __name__ == '__main__':\n    "
NOXFILE = "from ci_toolkit.nox import add_sessions\nadd_sessions()\n"
TASKS = "from ci_toolkit.invoke import collection\nns = collection()\n"

#: For test files: wait for a file to appear, and say that a point has been reached.
CUES = """
import os, sys, time
def mark(name, text=""):
    with open(name + ".part", "w") as file:
        file.write(str(text))
    os.replace(name + ".part", name)
def until(name):
    deadline = time.monotonic() + 60
    while not os.path.exists(name):
        assert time.monotonic() < deadline, name
        time.sleep(0.01)
"""


def need(available, what):
    """Skip where a real service or tool is absent, but never where CI has promised it."""
    if not available:
        (pytest.fail if os.environ.get("CI_TOOLKIT_TESTS_NEED_ALL") else pytest.skip)(f"no {what}")


def need_python(name):
    """pyenv puts a version on PATH even where it is not switched on."""
    need(not subprocess.run(f"{name} -V", shell=True, capture_output=True).returncode, name)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Repo:
    def __init__(self, root, leases):
        self.root = root
        root.mkdir()
        subprocess.run(["git", "init", "-q", "-b", "main"], cwd=root, check=True)
        kept = ("HOME", "LANG", "PIP_", "SSL_", "LD_", "UV_")
        self.env = {name: value for name, value in os.environ.items() if name.startswith(kept)}
        self.env |= {
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "CI_TOOLKIT_LEASE_DIR": str(leases),
            "CI_TOOLKIT_CACHE": str(root.parent / "compiled"),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        }
        self._started = []

    def __truediv__(self, name):
        return self.root / name

    def write(self, name, text, executable=False):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
        if executable:
            path.chmod(0o755)
        return path

    def register(self, name, body="", suite="s", est=1, backend="cpu", more=""):
        marker = f"register_{backend}_ci"
        head = f"from ci_toolkit import {marker}\n{marker}({est}, {suite!r}{more})\n"
        return self.write(name, head + CUES + textwrap.dedent(body))

    def tool(self, name, script):
        """A stand-in program, first on PATH."""
        path = self.write(f"../tools/{name}", script, executable=True)
        self.env["PATH"] = f"{path.parent.resolve()}{os.pathsep}{self.env['PATH']}"

    def git(self, *arguments):
        who = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        return subprocess.check_output(["git", *who, *arguments], cwd=self.root, text=True).strip()

    def commit(self):
        self.git("add", "-A")
        self.git("commit", "-q", "--allow-empty", "-m", "change")
        return self.git("rev-parse", "HEAD")

    def start(self, *arguments, program="ci-toolkit", env=None, cwd=".", **options):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} | options
        process = subprocess.Popen(
            [program, *map(str, arguments)],
            cwd=self.root / cwd,
            env=self.env | (env or {}),
            stdin=subprocess.DEVNULL,
            encoding="utf-8",
            errors="replace",
            **streams,
        )
        self._started.append(process)
        return process

    def cli(self, *arguments, status=0, **options):
        """The command's output, once it has ended with `status`."""
        process = self.start(*arguments, **options)
        output = process.communicate(timeout=180)[0]
        assert process.returncode == status, output
        assert "ci_toolkit/cli.py" not in output, output
        assert not re.search(r"Exception in thread .*\n(?:.*\n){5}.*ci_toolkit/", output), output
        return output

    def dispatch(self, *arguments, status=0, env=None, cwd="."):
        """As `cli`, but in this process, which is much quicker. It is for commands that run nothing."""
        output = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)
        with (
            mock.patch.dict(os.environ, self.env | (env or {}), clear=True),
            contextlib.chdir(self.root / cwd),
            contextlib.redirect_stdout(output),
            contextlib.redirect_stderr(output),
        ):
            returned = dispatch(list(map(str, arguments)))
        text = output.buffer.getvalue().decode(errors="replace")
        assert returned == status, text
        return text

    def json(self, *arguments, **options):
        return json.loads(self.cli(*arguments, "--json", stderr=None, **options))

    def run(self, *arguments, command="run", **options):
        """Results by id. The console's output is kept as `self.output`."""
        self.output = self.cli(command, "--out", self / "out", *arguments, **options)
        return self.results()

    def report(self, out="out"):
        return json.loads((self / out / "results.json").read_text())

    def results(self, out="out"):
        return {result["id"]: result for result in self.report(out)["results"]}

    def statuses(self, out="out"):
        return {id: result["status"] for id, result in self.results(out).items()}

    def log(self, id, out="out"):
        return (self / out / self.results(out)[id]["log"]).read_text(errors="replace")

    def wait_for(self, name):
        wait_until((self / name).exists)
        return (self / name).read_text()

    def end_what_was_started(self):
        for process in self._started:
            if process.poll() is None:
                process.kill()
            with contextlib.suppress(ValueError, subprocess.TimeoutExpired):
                process.communicate(timeout=10)


def overlap(one, other):
    """Whether two results, or two steps, ran at the same time."""
    first, second = sorted((one, other), key=lambda result: result["start_s"])
    return first["start_s"] + first["duration_s"] > second["start_s"] + 0.002
