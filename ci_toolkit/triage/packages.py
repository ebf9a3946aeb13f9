"""Triage installs nothing, so it can try only the commits that the present packages fit."""

import os
import re
from pathlib import Path

from ci_toolkit.model.config import Config, Lane, Pipeline, Suite
from ci_toolkit.repo.generated import is_environment
from ci_toolkit.repo.git import git, listed_files
from ci_toolkit.triage.subjects import Subject

#: Set-up of this kind installs nothing.
_ONLY_EXPORTS = re.compile(r"\s*export [^;&|`(\n]*")
_ENVIRONMENT = "UV_PROJECT_ENVIRONMENT"


class Packages:
    """Those of one lane, suite or pipeline."""

    def __init__(self, config: Config, subject: Subject) -> None:
        self._config, table = config, _table_of(config, subject)
        self._table, self._locks, self._project = table, list[Path](), None
        if isinstance(table, Lane) and (table.uv or table.sync or table.locked):
            cwd = (config.root / table.cwd).resolve()
            above = [cwd, *cwd.parents]
            self._project = next((one for one in above if (one / "uv.lock").exists()), cwd)
            others = [config.root / table.locked.lock_file] if table.locked else []
            self._locks = list(map(_pinning, [self._project / "uv.lock", *others]))

    @property
    def refusal(self) -> str:
        if not (table := self._table):
            return ""
        if self._config.container_of(table):
            return "it runs in a container, where triage cannot see whose code is loaded"
        lines = (*table.setup, *getattr(table, "host_setup", ()))
        is_harmless = all(map(_ONLY_EXPORTS.fullmatch, lines))
        return "" if is_harmless else "its `setup` may install something, which triage never does"

    @property
    def obstacle(self) -> str:
        """Why no run in a copy can be made, if none can."""
        folder = self.variables.get(_ENVIRONMENT)
        if folder and not (getattr(self._table, "python", None) or is_environment(folder)):
            return self.refusal or f"its environment {folder} does not exist. Run the lane once"
        return self.refusal

    @property
    def variables(self) -> dict[str, str]:
        """With these, uv takes the checkout's environment as it is."""
        if not (self._project and self._table):
            return {}
        folder = self._project / {**os.environ, **self._table.env}.get(_ENVIRONMENT, ".venv")
        return {"UV_NO_SYNC": "1", "UV_OFFLINE": "1", _ENVIRONMENT: str(folder)}

    def fit(self, commit: str) -> bool:
        return all(
            git(lock.parent, "rev-parse", f"{commit}:./{lock.name}")
            == git(lock.parent, "hash-object", lock.name)
            for lock in self._locks
        )


def _pinning(lock: Path) -> Path:
    """Many libraries do not commit their lock file, which then follows from pyproject.toml."""
    return lock if listed_files(lock.parent, lock.name) else lock.with_name("pyproject.toml")


def _table_of(config: Config, subject: Subject) -> Suite | Lane | Pipeline | None:
    settings, name = config.settings, subject.result.suite
    kind = subject.command.ours[0] if subject.command else ""
    if kind == "run":
        return settings.suite(name)
    return settings.pipelines.get(name) if kind == "pipeline" else settings.lanes.get(name)
