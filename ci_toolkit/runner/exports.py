"""Carries what a set-up command exports to the steps after it, as one shell would."""

import os
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ci_toolkit.repo.writing import writing
from ci_toolkit.runner.host.supervisor import MARK_VARIABLE

#: Every shell sets these for itself.
_SHELLS_OWN = ("_", "PWD", "OLDPWD", "SHLVL")


class Exports:
    def __init__(self, file: str) -> None:
        self.file = file
        self._before: Mapping[str, str] = {}

    def recording(self, argv: Sequence[str], env: Mapping[str, str]) -> list[str]:
        """`argv` is a shell with its flags and then the line. It will start with `env`."""
        self._before = env
        with writing(Path(self.file)):  # It will hold secrets, so only we may read it.
            os.close(os.open(self.file, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))
        save = f"/usr/bin/env -0 >{shlex.quote(self.file)}"
        # The line may set a trap of its own, or leave by `exit`, so both ways are covered.
        line = f"trap {shlex.quote(save)} EXIT; eval {shlex.quote(argv[-1])}"
        return [*argv[:-1], f'{line}; set -- "$?"; {save}; exit "$1"']

    def taken(self) -> dict[str, str]:
        entries = []
        with suppress(OSError):
            entries = os.fsdecode(Path(self.file).read_bytes()).split("\0")
            os.unlink(self.file)
        after = dict(entry.split("=", 1) for entry in entries if "=" in entry)
        changed = (name for name, value in after.items() if self._before.get(name) != value)
        return {name: after[name] for name in changed if name not in (*_SHELLS_OWN, MARK_VARIABLE)}
