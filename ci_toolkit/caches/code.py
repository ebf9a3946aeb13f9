"""Tells whether a run has the same code as an earlier one: the checkout and the packages."""

import os
from pathlib import Path

from ci_toolkit.reuse.checkout import Checkout, Unknown, digest_of, signature
from ci_toolkit.reuse.environment import JobSettings, python_of
from ci_toolkit.reuse.packages import Interpreter


def digest_of_code(
    root: Path, out: Path | None, given: JobSettings, unchanged_since_ns: int | None
) -> str | None:
    """None if it is not known, or if some of it has changed since that time."""
    env = {**os.environ, **given.env}
    try:
        checkout = Checkout(root, filter(None, [out]))
        interpreter = Interpreter(python_of(given, env), given.cwd, env, checkout)
    except Unknown:
        return None
    if unchanged_since_ns is not None:
        own = (f"{checkout.top}/{path}" for path in (*checkout.tree.files, *checkout.ignored.files))
        changes = (signature(path) for path in (*own, *interpreter.watched))
        if any(facts and facts[-1] > unchanged_since_ns for facts in changes):
            return None
    facts = (
        checkout.tree.digest,
        checkout.ignored.digest,
        interpreter.version,
        interpreter.packages,
    )
    return digest_of(ascii(facts).encode())
