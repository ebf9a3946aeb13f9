"""Finds the files that a table of the config names, since a change to one may change its job."""

import os
import re
from collections.abc import Iterator

import msgspec

from ci_toolkit.model.config import Config, WorkflowJob
from ci_toolkit.repo.paths import shown

#: These keys name files only to leave them out or to sort them.
_NOT_USED = ("paths", "ignore", "exclude", "exclusive", "locks", "memory_mb", "preload_exclude")
_WORD = re.compile(r"""[^\s"'=:;&|<>()]+""")
#: As in `-rneeds.txt` and `$PWD/setup.sh`.
_FLAG_OR_VARIABLE = re.compile(r"^(?:-\w|\$\{?\w+\}?/)")
_CD = re.compile(r"\bcd +([\w./-]+)")


def named_files(config: Config, table: WorkflowJob) -> set[str]:
    """The config, and each word of the table that could be a file, as a path from the root.

    That covers a Dockerfile, a lock file, and the scripts and requirements in shell lines.
    """
    container = config.settings.containers.get(getattr(table, "container", None) or "")
    workflow = config.settings.workflow
    texts = set(_texts_in(msgspec.to_builtins([table, container, workflow.before, workflow.after])))
    words = texts.union(*map(_WORD.findall, texts))
    words |= {_FLAG_OR_VARIABLE.sub("", word) for word in words}
    entered = (folder for text in texts for folder in _CD.findall(text))
    folders = {
        f"{cwd}/{one}" for one in (".", *entered) for cwd in (".", getattr(table, "cwd", "."))
    }
    paths = {os.path.normpath(f"{folder}/{word}") for folder in folders for word in words}
    return paths | ({shown(config.file, config.root)} if config.file else set())


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _texts_in([inner for key, inner in value.items() if key not in _NOT_USED])
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _texts_in(inner)
