"""Opens a shell in a container that its entry script holds ready. Needs the docker program."""

import shutil
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ci_toolkit.model.errors import HostError
from ci_toolkit.repo.programs import output_of
from ci_toolkit.services.containers.spec import EXCHANGE

_SESSION = (
    f'. {EXCHANGE}/environment; cd "$(cat {EXCHANGE}/shell)"; "$(command -v bash || echo sh)"; '
    f"rm {EXCHANGE}/shell"
)


@contextmanager
def shell_in(name: str, terminal: bool) -> Iterator[None]:
    """While the block runs the container, give the user a shell in it as soon as it is ready."""
    if not shutil.which("docker"):
        raise HostError("--shell needs the docker program. Install Docker's command line.")
    over = threading.Event()

    def attend() -> None:
        ready = ["docker", "exec", name, "test", "-f", f"{EXCHANGE}/shell"]
        while not over.wait(0.3):
            if output_of(*ready) is not None:
                subprocess.run(
                    ["docker", "exec", "-it" if terminal else "-i", name, "sh", "-c", _SESSION]
                )
                return

    attendant = threading.Thread(target=attend, daemon=True)
    attendant.start()
    try:
        yield
    finally:
        over.set()
        attendant.join(1)
