"""A folder with another commit's files, and the check that a run there really used them.

It is a repository of its own that borrows the user's objects, so nothing is ever written to theirs.
"""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import ci_toolkit
from ci_toolkit.config import load_config
from ci_toolkit.inside.tracing import ORIGINS_VARIABLE
from ci_toolkit.model.config import Config, Lane, Pipeline, Suite
from ci_toolkit.model.errors import InputError
from ci_toolkit.repo.generated import CACHES, is_environment
from ci_toolkit.repo.git import git, listed_files
from ci_toolkit.repo.paths import STATE_FOLDER
from ci_toolkit.reuse.versions import VERSION_FILE
from ci_toolkit.triage.findings import Untrusted
from ci_toolkit.triage.subjects import Subject

_TOOLKIT = Path(ci_toolkit.__file__).resolve().parent
#: Set-up of this kind installs nothing.
_ONLY_EXPORTS = re.compile(r"\s*export [^;&|`(\n]*")
#: A package below one of these is no part of the project itself.
_NOT_THE_PROJECT = re.compile(r"(^|/)(\.|_?(test|example|doc|benchmark|third|3rd|vendor|external))")


class Copy:
    def __init__(self, config: Config, top: Path, scratch: Path) -> None:
        self._config, self._checkout, self._scratch = config, top, scratch
        self._top = scratch / "checkout" / top.name
        self.root = self._top / os.path.relpath(config.root.resolve(), top)
        self._notes = scratch / "origins"
        self._environments = [p for p in config.root.resolve().iterdir() if is_environment(str(p))]
        self._commit = ""

    def go_to(self, commit: str, subject: Subject) -> dict[str, str]:
        """Returns the variables for a run there. It raises InputError if none can start."""
        if not self._commit:
            self._make()
        self._commit = commit
        plain = ("-c", "core.hooksPath=/dev/null", "-c", "advice.detachedHead=false")
        git(self._top, "clean", "-qffdx")
        if git(self._top, *plain, "checkout", "-qf", "--detach", commit) is None:
            raise InputError("git cannot check it out")
        self._add_what_git_lacks()
        _refuse_to_install(load_config(self.root), subject)
        self._notes.write_bytes(b"")
        entries = os.environ.get("PATH", os.defpath).split(os.pathsep)
        return {
            ORIGINS_VARIABLE: f"{self._notes}\n{self._checkout}\n{self._top}",
            "PATH": os.pathsep.join(map(self._moved, entries)),
        }

    def check_origins(self, needs_python: bool) -> None:
        """It raises Untrusted unless the last run took all of the project's code from this copy."""
        lines = os.fsdecode(self._notes.read_bytes()).splitlines()
        if needs_python and "began" not in lines:
            raise Untrusted("where its imports came from could not be seen")
        names = set(self._importable())
        for kind, _, path in (line.partition(" ") for line in dict.fromkeys(lines)):
            if not path or Path(path).is_relative_to(_TOOLKIT):
                continue
            if inside := re.search(r"-packages/([^/.]+)", path):
                if kind == "code" and inside[1] in names:
                    raise Untrusted(f"it imported an installed copy of {inside[1]}: {path}")
            elif self._is_the_checkouts(Path(path)):
                raise Untrusted(f"it used {path}, which belongs to your checkout")

    def _make(self) -> None:
        self._top.mkdir(parents=True, exist_ok=True)
        theirs = git(self._checkout, "rev-parse", "--path-format=absolute", "--git-common-dir")
        form = (git(self._checkout, "rev-parse", "--show-object-format") or "").strip()
        if not theirs or git(self._top, "init", "-q", f"--object-format={form}") is None:
            raise Untrusted("git cannot make a second checkout")
        common, own = Path(theirs.removesuffix("\n")), self._top / ".git"
        (own / "objects/info/alternates").write_bytes(os.fsencode(f"{common}/objects\n"))
        with suppress(FileNotFoundError):
            shutil.copyfile(common / "shallow", own / "shallow")

    def _add_what_git_lacks(self) -> None:
        """The config may be new, an install writes a version file, and `python` may be in .venv."""
        root, config = self._config.root, self._config.file
        ignored = listed_files(root, "--others", "--ignored", "--exclude-standard", "--directory")
        versions = (name for name in ignored if VERSION_FILE.search(name))
        for name in (*versions, *([config.name] if config and config.name == "ci.toml" else ())):
            if (self.root / name).parent.is_dir() and not (self.root / name).exists():
                shutil.copyfile(root / name, self.root / name)
        for folder in self._environments:
            with suppress(OSError):
                (self.root / folder.name).symlink_to(folder)

    def _moved(self, entry: str) -> str:
        if not self._is_the_checkouts(Path(entry)):
            return entry
        return str(self._top / Path(entry).relative_to(self._checkout))

    def _is_the_checkouts(self, path: Path) -> bool:
        """Environments, caches and an install's metadata lie there too, but are not its code."""
        if not path.is_relative_to(self._checkout) or path.is_relative_to(self._scratch):
            return False
        steps = path.relative_to(self._checkout)
        is_metadata = any(step.endswith(".egg-info") for step in steps.parts)
        in_environment = any(
            is_environment(f"{self._checkout}/{p}") for p in (steps, *steps.parents)
        )
        is_state = not {".git", STATE_FOLDER, *CACHES - {"__pycache__"}}.isdisjoint(steps.parts)
        return not (is_metadata or in_environment or is_state)

    def _importable(self) -> Iterator[str]:
        """The top-level names that the project's own code has."""
        files = set(listed_files(self._top, "*.py"))
        for path in (PurePosixPath(file) for file in files if not _NOT_THE_PROJECT.search(file)):
            if path.name == "__init__.py" and f"{path.parent.parent}/__init__.py" not in files:
                yield path.parent.name
            elif str(path.parent) in (".", "src"):
                yield path.stem


def _refuse_to_install(config: Config, subject: Subject) -> None:
    settings, name = config.settings, subject.result.suite
    assert subject.command
    table: Suite | Lane | Pipeline | None = settings.lanes.get(name)
    if (kind := subject.command.ours[0]) in ("run", "pipeline"):
        table = settings.suite(name) if kind == "run" else settings.pipelines.get(name)
    if not table:
        return
    lines = (*table.setup, *getattr(table, "host_setup", ()))
    keys = [key for key in ("uv", "sync", "locked") if getattr(table, key, None)]
    keys += ["setup"] if not all(map(_ONLY_EXPORTS.fullmatch, lines)) else []
    if keys:
        raise Untrusted(f"its `{keys[0]}` may install something, which triage never does")
