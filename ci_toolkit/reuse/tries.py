"""Has a job's interpreter compile and import the modules that a change may have broken."""

import json
import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

from ci_toolkit.devices import vendor_of
from ci_toolkit.inside.tracing import tries
from ci_toolkit.model.item import ModuleTry
from ci_toolkit.model.job import Pool
from ci_toolkit.reuse.environment import JobSettings, python_of

_LIMIT = 300


def errors_of(modules: Sequence[ModuleTry], given: JobSettings) -> list[str]:
    """The paths are absolute. The process holds no device, so it sees none."""
    env = {**os.environ, **given.env}
    if backend := given.pool and given.pool.backend:
        env |= vendor_of(backend).job_environment((), Pool(backend, ()), env)
    python, quiet = python_of(given, env), subprocess.DEVNULL
    with NamedTemporaryFile(prefix="ci-") as file:
        Path(file.name).write_text(json.dumps(modules))
        with suppress(OSError, subprocess.TimeoutExpired, ValueError, TypeError):
            streams = {"stdin": quiet, "stdout": quiet, "stderr": quiet}
            command = [python, tries.__file__, file.name]
            process = subprocess.Popen(
                command, cwd=given.cwd, env=env, start_new_session=True, **streams
            )  # type: ignore[call-overload]
            try:
                process.wait(_LIMIT)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            return list(json.loads(Path(file.name).read_bytes())["errors"])
    return [f"{python} does not say whether it loads"] * len(modules)
