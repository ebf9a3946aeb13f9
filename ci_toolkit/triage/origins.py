"""Decides, from what a run in the copy has noted, whether all of the project was the copy's."""

import ast
import filecmp
import os
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

import ci_toolkit
from ci_toolkit.model.grouping import grouped
from ci_toolkit.repo.generated import CACHES, is_environment
from ci_toolkit.repo.git import git, listed_files
from ci_toolkit.repo.paths import STATE_FOLDER
from ci_toolkit.reuse.programs import Program
from ci_toolkit.triage.findings import Untrusted

_TOOLKIT = Path(ci_toolkit.__file__).resolve().parent
#: A file below one of these may well be a copy of a library's.
_NOT_THE_PROJECT = re.compile(r"(^|/)(\.|_?(test|example|doc|benchmark|third|3rd|vendor|external))")


class Origins:
    def __init__(self, checkout: Path, copy: Path, scratch: Path) -> None:
        self._checkout, self._copy, self._scratch = checkout, copy, scratch

    def check(self, lines: Iterable[str]) -> None:
        """It raises Untrusted with the first doubt. The lines are from `tracing/origins.py`."""
        installed, wanted, escape = list[str](), list[str](), ""
        for kind, _, text in (line.partition(" ") for line in dict.fromkeys(lines)):
            if kind == "run":
                program = self._in_the_checkout(*ast.literal_eval(text))
                wanted += program.paths
                escape = escape or program.escape
            elif kind == "absent":
                wanted.append(text.replace(str(self._copy), str(self._checkout), 1))
            elif not text or Path(text).is_relative_to(_TOOLKIT):
                continue
            elif "-packages/" in text:
                installed += [text] if kind == "code" else []
            elif self.is_the_checkouts(Path(text)):
                raise Untrusted(f"it used {text}, which belongs to your checkout")
        if path := self._installed_copy(installed):
            name = path.rpartition("-packages/")[2].partition("/")[0].removesuffix(".py")
            raise Untrusted(f"it imported an installed copy of {name}: {path}")
        if path := next(filter(self._is_lacking, sorted(set(wanted))), ""):
            raise Untrusted(f"it needs {path}, which git ignores, so no other commit has it")
        if escape:
            raise Untrusted(f"{escape}, so where that took its imports from could not be seen")

    def is_the_checkouts(self, path: Path) -> bool:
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

    def _in_the_checkout(self, words: list[str], folder: str, inherits: bool, path: str) -> Program:
        """There, the files exist that the copy may lack."""
        copy, checkout = str(self._copy), str(self._checkout)
        *words, folder, path = (one.replace(copy, checkout) for one in (*words, folder, path))
        return Program(words, folder, inherits, path, checkout)

    def _is_lacking(self, given: str) -> bool:
        path = Path(os.path.normpath(given))
        if not (os.path.isfile(path) and self.is_the_checkouts(path)) or path.suffix == ".pyc":
            return False
        is_there = os.path.lexists(self._copy / path.relative_to(self._checkout))
        return not is_there and git(self._checkout, "check-ignore", "--", str(path)) is not None

    def _installed_copy(self, loaded: list[str]) -> str:
        """One of the loaded files that is the project's, by its content or by its place."""
        sources, names = self._sources, {path: path.rpartition("-packages/")[2] for path in loaded}
        placed = set()
        for path, name in names.items():
            for source in sources.get(os.path.basename(name), ()):
                if f"/{source}".endswith(f"/{name}"):
                    placed.add(path)
                # Many an __init__.py has only its licence.
                is_telling = not name.endswith("__init__.py") and os.path.exists(path)
                if is_telling and filecmp.cmp(path, self._checkout / source, shallow=False):
                    return path
        # A project's subpackage may be called `jax`, but has not most of the files of that one.
        for path in sorted(placed):
            package = names[path].rpartition("/")[0]
            own = [one for one in loaded if package and names[one].startswith(f"{package}/")]
            if 2 * len(placed.intersection(own)) > len(own) or self._is_top(names[path]):
                return path
        return ""

    def _is_top(self, name: str) -> bool:
        return any((self._checkout / folder / name).exists() for folder in (".", "src"))

    @cached_property
    def _sources(self) -> dict[str, list[str]]:
        files = listed_files(self._checkout, "--cached", "--others", "--exclude-standard", "*.py")
        own = (f for f in files if not _NOT_THE_PROJECT.search(f) and "-packages/" not in f)
        return grouped((f for f in own if (self._checkout / f).is_file()), os.path.basename)
