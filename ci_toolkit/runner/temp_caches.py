"""Keeps the compile caches that live under the temp folder where they would be without us.

A step's own TMPDIR is removed when it ends, and would take them along.
"""

import fcntl
import getpass
import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress

from ci_toolkit.inside.frameworks import inductor


class TempCaches:
    def __init__(self, env: Mapping[str, str]) -> None:
        try:
            user = getpass.getuser()
        except (KeyError, OSError):
            user = f"uid_{os.getuid()}"
        self._name = inductor.temp_cache_name(user)
        self._inductor = os.path.join(tempfile.gettempdir(), self._name)
        places = {
            inductor.CACHE.variable: self._inductor,
            "CUTE_DSL_CACHE_DIR": os.path.join(tempfile.gettempdir(), user, "cutlass_python_cache"),
        }
        self.variables = {name: path for name, path in places.items() if name not in env}
        self._held: int | None = None

    def link_from(self, scratch: str) -> None:
        """No variable moves Inductor's precompiled headers, so a link leads back to them."""
        with suppress(OSError):
            if self._held is None or not os.fstat(self._held).st_nlink:
                self.close()
                os.makedirs(self._inductor, exist_ok=True)
                self._held = os.open(self._inductor, os.O_RDONLY)
                fcntl.flock(self._held, fcntl.LOCK_SH | fcntl.LOCK_NB)
            if os.access(self._inductor, os.W_OK):
                os.symlink(self._inductor, os.path.join(scratch, self._name))

    def close(self) -> None:
        """The folder goes again if nothing was put there, and no other run has links to it."""
        if self._held is not None:
            with suppress(OSError):
                fcntl.flock(self._held, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.rmdir(self._inductor)
            os.close(self._held)
        self._held = None
