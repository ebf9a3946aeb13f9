"""Finds what keeps a run's entries apart from those of other runs."""

import os
import platform
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from ci_toolkit.devices import vendor_of
from ci_toolkit.devices.discovery import ToolFailure
from ci_toolkit.inside.frameworks.cache import Cache
from ci_toolkit.model.job import Pool
from ci_toolkit.reuse.checkout import Checkout, Unknown, digest_of
from ci_toolkit.reuse.environment import JobSettings, python_of
from ci_toolkit.reuse.packages import Interpreter


class Keys:
    """For the steps of one suite, lane or pipeline. It must not be asked before their set-up."""

    def __init__(
        self, given: JobSettings, pools: Sequence[Pool], checkout: Checkout | None
    ) -> None:
        self._pools, self._checkout = pools, checkout
        #: The interpreter or the image, and the packages. Those stay None if they are not known.
        self._runtime, self._installed = "", list[str]()
        self._packages: str | None = None
        env = {**os.environ, **given.env}
        with suppress(Unknown):
            if given.image:
                self._runtime = self._packages = given.image()
            else:
                found = Interpreter(python_of(given, env), given.cwd, env, checkout)
                self._runtime, self._installed = found.version, found.installed
                self._packages = found.packages

    def compatibility(self, cache: Cache) -> str:
        versions = sorted(name for name in self._installed if name.startswith(cache.packages))
        return digest_of(ascii((self._runtime, versions, self._hardware)).encode())[:12]

    def code(self) -> str | None:
        """A digest of all the code that a test could use, or None if that is not known."""
        if not (checkout := self._checkout) or self._packages is None:
            return None
        return digest_of(
            f"{checkout.tree.digest}{checkout.ignored.digest}{self._packages}".encode()
        )

    @cached_property
    def _hardware(self) -> list[str]:
        """Code for the CPU may use any instruction that the compiling host had."""
        facts = {platform.machine()}
        with suppress(OSError):
            cpu = Path("/proc/cpuinfo").read_text()
            facts.update(re.findall(r"(?m)^(?:flags|Features)\s*: (.*)", cpu)[:1])
        for pool in (pool for pool in self._pools if pool.backend):
            told = {}
            with suppress(ToolFailure):
                told = vendor_of(pool.backend or "").versions()
            facts.update(f"{pool.backend} {told.get(device.key)}" for device in pool.devices)
        return sorted(facts)
