import sys
import tomllib
from pathlib import Path

import nox

from ci_toolkit.nox import add_sessions

add_sessions()


@nox.session(python=False)
def lint(session):
    """Check style, types and layers."""
    session.run(sys.executable, "-m", "ruff", "check", ".")
    session.run(sys.executable, "-m", "ruff", "format", "--check", ".")
    session.run(sys.executable, "-m", "mypy")
    session.run("lint-imports", "--no-cache")


@nox.session(python=False)
def tests(session):
    """Run the toolkit's own tests."""
    session.run(sys.executable, "-m", "pytest", "-n", "4", "--dist", "loadgroup", *session.posargs)


@nox.session(python=False, default=False)
def gpu(session):
    """Run the tests that need a real NVIDIA card, with torch, JAX and Triton installed."""
    session.run(sys.executable, "-m", "pytest", "tests/gpu", *session.posargs)


@nox.session(default=False, venv_backend="uv|virtualenv")
def lowest(session):
    """Run the front-end and selection tests on the lowest version of each dependency."""
    declared = tomllib.loads(Path("pyproject.toml").read_text())["project"]["dependencies"]
    pinned = [requirement.replace(">=", "==") for requirement in declared]
    plugins = ["hypothesis", "pytest-cov", "pytest-xdist==3.6.1", "uv"]
    session.install("-q", "-e", ".", *pinned, *plugins)
    tests = ["commands/test_front_ends.py", "suites", "plan", "repo", "config", "released"]
    session.run("pytest", "-q", "-n", "4", *(f"tests/{path}" for path in tests), *session.posargs)


@nox.session(python=False, default=False)
def docs(session):
    """Write the config reference again, after a key has changed."""
    session.run(sys.executable, "docs/config_reference.py")
