import sys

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
