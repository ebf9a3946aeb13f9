"""A folder with another commit's files, or with the checkout's own.

It is a repository of its own that borrows the user's objects, so nothing is ever written to theirs.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from ci_toolkit.config import load_config
from ci_toolkit.inside.tracing import ORIGINS_VARIABLE
from ci_toolkit.model.config import Config
from ci_toolkit.model.errors import InputError
from ci_toolkit.repo.generated import is_environment
from ci_toolkit.repo.git import git, head_commit, listed_files
from ci_toolkit.reuse.versions import VERSION_FILE
from ci_toolkit.triage.findings import EDITS, Untrusted
from ci_toolkit.triage.origins import Origins
from ci_toolkit.triage.packages import Packages
from ci_toolkit.triage.subjects import Subject


class Copy:
    def __init__(self, config: Config, top: Path, scratch: Path) -> None:
        self._config, self._checkout = config, top
        self._top = scratch / "checkout" / top.name
        self.root = self._top / os.path.relpath(config.root.resolve(), top)
        self._notes, self._origins = scratch / "origins", Origins(top, self._top, scratch)
        self._environments = [p for p in config.root.resolve().iterdir() if is_environment(str(p))]

    def go_to(self, commit: str, subject: Subject) -> dict[str, str]:
        """Returns the variables for a run there. It raises InputError if none can start."""
        if not self._top.exists():
            self._make()
        plain = ("-c", "core.hooksPath=/dev/null", "-c", "advice.detachedHead=false")
        git(self._top, "clean", "-qffdx")
        committed = head_commit(self._checkout) if commit == EDITS else commit
        if git(self._top, *plain, "checkout", "-qf", "--detach", committed) is None:
            raise InputError("git cannot check it out")
        if commit == EDITS:
            self._add_edits()
        self._add_what_git_lacks()
        # The commit has a config of its own, which may ask for more.
        if obstacle := Packages(load_config(self.root), subject).refusal:
            raise Untrusted(obstacle)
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
        self._origins.check(lines)

    def _add_edits(self) -> None:
        flags = ("--porcelain", "-z", "--no-renames", "--untracked-files=all")
        entries = (git(self._checkout, "--no-optional-locks", "status", *flags) or "").split("\0")
        for name in (entry[3:] for entry in entries[:-1]):
            theirs, own = self._checkout / name, self._top / name
            with suppress(
                OSError
            ):  # It is gone or is a folder. If that matters, the control tells.
                own.unlink(missing_ok=True)
                if self._origins.is_the_checkouts(theirs):
                    own.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy(theirs, own, follow_symlinks=False)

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
        if not self._origins.is_the_checkouts(Path(entry)):
            return entry
        return str(self._top / Path(entry).relative_to(self._checkout))
