"""Picks registrations for a run. Pure: it sees only the values that it is given."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from ci_toolkit.model.errors import InputError, nearest
from ci_toolkit.model.registration import Registration
from ci_toolkit.model.result import Cause, Reason


def in_suite(registrations: Sequence[Registration], suite: str) -> list[Registration]:
    """A suite may also be spelled as its nox session is, with underscores."""
    known = {r.suite for r in registrations if r.suite}
    alike = [name for name in known if name.replace("-", "_") == suite]
    if suite not in known and len(alike) != 1:
        advice = nearest(suite, known) if known else "No file is registered at all."
        if "/" in suite or "::" in suite:
            advice = "Name a suite, a .py file or FILE::TEST; -k narrows a suite to a folder."
        raise InputError(f"no file is registered in suite {suite!r}. {advice}")
    name = suite if suite in known else alike[0]
    return [r for r in registrations if r.suite == name]


def of_one_backend(
    registrations: Sequence[Registration], backend: str | None, subject: str
) -> list[Registration]:
    backends = sorted({r.backend for r in registrations})
    listed = " and ".join(backends)
    if backend is None and len(backends) > 1:
        raise InputError(f"{subject} is registered for {listed}. Choose with --device BACKEND.")
    if backend is not None and backend not in backends:
        raise InputError(f"{subject} is registered for {listed}, not {backend}. Change --device.")
    return [r for r in registrations if backend in (None, r.backend)]


def why_skipped(registration: Registration, runner_label: str | None = None) -> Reason | None:
    if registration.disabled is not None:
        return Reason(Cause.DISABLED, f"disabled: {registration.disabled or 'no reason given'}")
    for pattern in registration.disabled_on_runners if runner_label else ():
        if fnmatchcase(runner_label or "", pattern):
            why = registration.disabled_on_runners_reason
            where = f"disabled on runner {runner_label!r} by pattern {pattern!r}"
            return Reason(Cause.DISABLED_ON_RUNNER, f"{where}: {why}" if why else where)
    return None
