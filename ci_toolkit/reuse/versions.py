"""Takes the commit out of a version that comes from git, such as 1.2.dev3+g1a2b3c4.d20260101."""

import re

#: The ignored files into which setuptools-scm, hatch-vcs and their like write that version.
VERSION_FILE = re.compile(r"(^|/)(_*(scm_)?version_*\.py|[^/]*\.egg-info/PKG-INFO)$")
#: In a module's name, an underscore stands for each dot and plus.
_OF_THE_COMMIT = re.compile(
    r"(?<![a-z0-9])(?:(?:dev|post)\d+|(?:\d+[._])?g[0-9a-f]{7,40}(?:[._](?:d\d{8}|dirty))?)"
    r"(?![a-z0-9])"
)


def without_commit(text: str) -> str:
    return _OF_THE_COMMIT.sub("", text)
