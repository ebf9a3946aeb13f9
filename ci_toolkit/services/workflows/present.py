"""Reads the workflows that a repository already has."""

import re
from pathlib import Path

from ci_toolkit.repo.paths import shown
from ci_toolkit.repo.reading import read_text


def workflow_texts(root: Path) -> dict[str, str]:
    """The text of each workflow file, without its comments."""
    paths = (p for p in sorted(root.glob(".github/workflows/*")) if p.suffix in (".yml", ".yaml"))
    return {shown(p, root): without_comments(read_text(p)) for p in paths if p.is_file()}


def job_ids(text: str) -> set[str]:
    """Empty if the text is no workflow."""
    import yaml

    try:
        return set(map(str, yaml.safe_load(text)["jobs"]))
    except (yaml.YAMLError, LookupError, TypeError):
        return set()


def without_comments(text: str) -> str:
    return re.sub(r"(?m)(^|[ \t])#.*", "", text)


def files_named(name: str, root: Path) -> list[str]:
    line = re.compile(rf"""(?m)^name:\s*(["']?){re.escape(name)}\1\s*$""")
    return [file for file, text in workflow_texts(root).items() if line.search(text)]
