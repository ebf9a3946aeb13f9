"""Asks a job's interpreter what it can import from outside the checkout."""

import json
import os
import re
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from ci_toolkit.repo.generated import is_generated
from ci_toolkit.reuse.checkout import NATIVE, Checkout, Unknown, beside_code, content_of, digest_of
from ci_toolkit.reuse.versions import without_commit

_DESCRIBE = (
    "import json, os, sys; "
    "print(); print(json.dumps([sys.version, os.path.dirname(os.__file__), sys.path]))"
)
_LIMIT, _MOST_FILES, _MOST_LISTED = 60, 50_000, 1_000_000
#: These lines of a RECORD differ with the place and the installer, and not with the package.
_LOCAL = re.compile(
    rb"(?m)^(?:\.\./|__editable__|[^,\n]*(?:\.pyc|\.pth|\.dist-info/"
    rb"(?:INSTALLER|REQUESTED|RECORD[.\w]*|direct_url\.json|uv_\w+\.json)),).*\n?"
)
#: An editable install's metadata has the commit in its version, and that of its builder.
_METADATA = re.compile(rb"(?m)^[^,\n]*\.dist-info/.*\n?")


class Interpreter:
    def __init__(
        self, python: str, cwd: Path, env: Mapping[str, str], checkout: Checkout | None
    ) -> None:
        self._top = checkout.top if checkout else str(cwd)
        self._folders = checkout.tree.folders if checkout else set()
        #: The distributions, each as NAME-VERSION.
        self.installed: list[str] = []
        #: The digests of those that were built from the checkout, and are not editable.
        self.copies: dict[str, str] = {}
        #: The folders and files whose change would change `packages`.
        self.watched: list[str] = []
        try:
            done = subprocess.run(
                [python, "-c", _DESCRIBE], cwd=cwd, env=env, capture_output=True, timeout=_LIMIT
            )
            self.version, library, path = json.loads(done.stdout.splitlines()[-1])
        except (OSError, subprocess.TimeoutExpired, ValueError, IndexError) as error:
            raise Unknown(f"{python} does not say what it has installed") from error
        folders = [os.path.realpath(cwd / entry) for entry in path if entry]
        self._done = {os.path.realpath(library), os.path.realpath(f"{library}/lib-dynload")}
        facts = [fact for folder in folders for fact in self._of_folder(folder)]
        self.packages = digest_of(os.fsencode("\n".join(facts)))

    def _of_folder(self, folder: str, is_project: bool = False) -> Iterator[str]:
        top = self._top
        inside = os.path.relpath(folder, top) if f"{folder}/".startswith(f"{top}/") else None
        yield from self._entry_points(folder)
        if inside == "." or inside in self._folders:
            yield f"checkout {inside}"
        elif folder not in self._done and os.path.exists(folder):
            self._done.add(folder)
            if os.path.isfile(folder):
                self.watched.append(folder)
                yield content_of(folder)
            elif folder.endswith("-packages"):
                yield from self._installed(folder)
            else:
                yield from self._sources(folder, is_project)

    def _entry_points(self, folder: str) -> Iterator[str]:
        """They load plugins, and an install may change them without changing any module."""
        for path in sorted(Path(folder).glob("*-info/entry_points.txt")):
            with suppress(OSError):
                yield f"{path.parent.name.partition('-')[0]} {digest_of(path.read_bytes())}"

    def _installed(self, folder: str) -> Iterator[str]:
        for name in sorted({*os.listdir(folder)} - {"__pycache__"}):
            path = Path(folder, name)
            origin, is_linked = _local_origin(path) if name.endswith(".dist-info") else ("", False)
            source = origin if is_linked else ""
            # An editable install counts by its code, and its version may change with every commit.
            is_editable = source or name.startswith("__editable__")
            yield without_commit(name) if is_editable else name
            with suppress(OSError):
                if name.endswith(".dist-info"):
                    self.installed.append(name.removesuffix(".dist-info"))
                    self.watched.append(str(path))
                    record = _LOCAL.sub(b"", (path / "RECORD").read_bytes())
                    lines = (_METADATA.sub(b"", record) if source else record).split()
                    yield (digest := digest_of(b"\n".join(sorted(lines))))
                    if not source and f"{origin}/".startswith(f"{self._top}/"):
                        self.copies[name.partition("-")[0]] = digest
                    yield from self._of_folder(source, is_project=True) if source else ()
                elif name.endswith((".py", ".pth")):
                    text = os.fsdecode(path.read_bytes()).replace(self._top, "")
                    yield digest_of(os.fsencode(without_commit(text) if is_editable else text))

    def _sources(self, top: str, is_project: bool) -> Iterator[str]:
        """A folder on PYTHONPATH, or an editable install, has no RECORD to go by."""
        files: list[str] = []
        for folder, inner, names in os.walk(top):
            inner[:] = [
                name
                for name in inner
                if name.isidentifier()
                and not is_generated(path := f"{folder}/{name}")
                and path != self._top
            ]
            files += (f"{folder}/{name}"[len(top) + 1 :] for name in names)
            if len(files) > _MOST_LISTED:
                break
        code = (file for file in files if file.endswith(".py") or NATIVE.search(file))
        # A project's top folder has its notes and its logs, whatever scripts lie there too.
        data = (file for file in beside_code(files, files) if "/" in file or not is_project)
        counted = sorted({*code, *data})
        if len(files) > _MOST_LISTED or len(self.watched) + len(counted) > _MOST_FILES:
            raise Unknown(f"{top} is on the import path, and has too many files to compare")
        for file in counted:
            self.watched.append(path := f"{top}/{file}")
            yield f"{file} {content_of(path)}"


def _local_origin(info: Path) -> tuple[str, bool]:
    """The folder from which a distribution was installed, if any, and whether it is editable."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        origin = json.loads((info / "direct_url.json").read_bytes())
        is_editable = bool(origin["dir_info"].get("editable"))
        return os.path.realpath(unquote(origin["url"].removeprefix("file://"))), is_editable
    return "", False
