"""This host as a device, to try a bundle before one is paid for."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from ci_toolkit.bundle.unpack import unpack_bundle
from ci_toolkit.cloud.provider import JobState, LogState
from ci_toolkit.model.config import Cloud
from ci_toolkit.model.errors import HostError

#: Tells the tests where to leave files that should come back.
LOGS_VARIABLE = "CI_DEVICE_LOGS"


class Local:
    """The tests run below the helper, so its keeper ends what they leave and removes TMPDIR."""

    def __init__(self, settings: Cloud) -> None:
        self._python = settings.python
        self._jobs: dict[str, tuple[subprocess.Popen[bytes], Path]] = {}

    def find_target(self, device: str) -> str | None:
        return device

    def upload(self, bundle: Path) -> str:
        return str(bundle)

    def active_jobs(self) -> int:
        return 0

    def submit(self, target: str, artifact: str, token: str) -> str:
        folder, logs = Path(tempfile.mkdtemp()), Path(tempfile.mkdtemp())
        try:
            unpack_bundle(Path(artifact), folder)
            with (logs / "pytest.log").open("wb") as output:
                tests = subprocess.Popen(
                    [self._python, "-m", "pytest", "-v", "-s", f"--junitxml={logs}/results.xml"],
                    cwd=folder,
                    env={**os.environ, LOGS_VARIABLE: str(logs)},
                    stdout=output,
                    stderr=output,
                    process_group=0,
                )
        except OSError as error:
            raise HostError(f"cannot start the bundle's tests: {error}") from error
        self._jobs[token] = (tests, logs)
        return token

    def find_submitted(self, token: str) -> str | None:
        return None

    def state(self, job: str) -> JobState:
        status = self._jobs[job][0].poll()
        if status is None:
            return JobState("running", False)
        return JobState(f"exit status {status}", True, None if status in (0, 5) else "failed")

    def abort(self, job: str) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._jobs[job][0].pid, signal.SIGKILL)

    def log_state(self, job: str) -> LogState:
        return "ready"

    def log_files(self, job: str) -> list[str]:
        return sorted(str(path) for path in self._jobs[job][1].rglob("*") if path.is_file())

    def download(self, name: str, target: Path) -> None:
        shutil.copyfile(name, target)
