"""How --interactive and --repeat change a suite's settings."""

from msgspec.structs import replace

from ci_toolkit.model.config import A_YEAR, Suite
from ci_toolkit.model.errors import InputError


def for_debugging(suite: Suite, in_slurm: bool) -> Suite:
    """Changes a suite for a debugger: one file at a time, no warm start, and no time limits."""
    if suite.container or in_slurm:
        raise InputError(
            "a test in a container or under Slurm cannot have this terminal. Run it on this host, "
            "with --container= and without --slurm."
        )
    return replace(
        suite,
        jobs=1,
        timeout=A_YEAR,
        pack_by_memory=False,
        exit_wait=0,
        preload=(),
        enable_retry=False,
    )


def for_repeats(name: str, suite: Suite) -> Suite:
    """Every run counts, so none is retried and no failure stops the others.

    Without `devices`, a suite's file takes the whole pool, which it may need. A file that is in no
    suite takes one device, so that its runs spread over them all.
    """
    devices = suite.devices or (None if name else 1)
    return replace(suite, devices=devices, continue_on_error=True, enable_retry=False)
