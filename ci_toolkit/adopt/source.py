"""Says where this copy of the toolkit came from, as a requirement that a workflow can install."""

import os
from importlib import metadata
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import msgspec

_FIX = "Set [workflow] install to a git URL with a commit, or to a wheel that the jobs can reach."


class InstallSource(NamedTuple):
    requirement: str | None
    warning: str | None = None


class _Origin(msgspec.Struct):
    """direct_url.json, which an installer writes for all that does not come from an index."""

    url: str
    vcs_info: dict[str, str] = {}
    archive_info: dict[str, object] = {}
    subdirectory: str = ""


def own_source(root: Path) -> InstallSource:
    try:
        text = metadata.distribution("ci-toolkit").read_text("direct_url.json") or ""
        origin = msgspec.json.decode(text, type=_Origin)
    except (metadata.PackageNotFoundError, msgspec.DecodeError):
        # On another index, anybody may own the name.
        return InstallSource(
            None, f"it is not known where this copy of ci-toolkit came from. {_FIX}"
        )
    return _requirement(origin, root)


def _requirement(origin: _Origin, root: Path) -> InstallSource:
    url = urlsplit(origin.url)
    user, _, host = url.netloc.rpartition("@")
    # A token may be the user's name, the password or the query.
    netloc = f"git@{host}" if user == "git" else host
    plain = url._replace(netloc=netloc, query="", fragment="").geturl()
    details = [f"subdirectory={origin.subdirectory}"] if origin.subdirectory else []
    if commit := origin.vcs_info.get("commit_id"):
        plain = f"{origin.vcs_info.get('vcs', 'git')}+{plain}@{commit}"
    elif url.scheme == "file":
        path = Path(unquote(url.path), origin.subdirectory)
        shown = f"./{os.path.relpath(path, root)}" if path.is_relative_to(root) else str(path)
        return InstallSource(
            shown, f"the workflow would install from the local path {shown}. {_FIX}"
        )
    elif isinstance(hashes := origin.archive_info.get("hashes"), dict) and "sha256" in hashes:
        details.insert(0, f"sha256={hashes['sha256']}")
    warning = None
    if url.scheme == "file":
        warning = f"the workflow would install from the local path {url.path}. {_FIX}"
    elif netloc != url.netloc or url.query:
        warning = f"[workflow] install has no credentials. The jobs must be able to read {plain}."
    # The pip of Python 3.11 refuses a name before a git URL that has no host.
    name = "" if url.scheme == "file" else "ci-toolkit @ "
    return InstallSource(name + plain + (f"#{'&'.join(details)}" if details else ""), warning)
