"""Takes a result's `rerun` apart, so that other tests can be run in the same way. Pure.

Its words stay quoted, since a secret stands in them as a reference to its variable.
"""

import os
import re
import shlex
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ci_toolkit.model.result import Result
from ci_toolkit.model.test_ids import file_of

_QUOTED = re.compile("'[^']*'|\"[^\"]*\"")
_WORD = re.compile(rf"""(?:[^\s'"]|{_QUOTED.pattern})+""")
_LEAVING_OUT = ("--deselect", "--ignore", "--ignore-glob")
#: These choose tests, their order, their workers or their reports, and not what a test does.
_WITH_A_VALUE = (
    *(*_LEAVING_OUT, "-k", "-m", "-n", "-r", "--numprocesses", "--dist", "--maxfail", "--tb"),
    *("--color", "--durations", "--junitxml", "--junit-xml", "--html", "--basetemp"),
    *("--cov-report", "--randomly-seed", "--random-order-seed"),
)
_OF_NO_EFFECT = re.compile(
    r"-[lqsvx]+|-[kmnr].+|--(lf|ff|last-failed|failed-first|sw|stepwise|exitfirst|quiet|verbose)"
)


class RerunCommand(NamedTuple):
    """A rerun line, without the tests that it names."""

    #: As far as `ci-toolkit`, and then from `run`, `pytest`, `lane` or `pipeline` on.
    start: list[str]
    ours: list[str]
    theirs: list[str]
    #: pytest's folder, named from the root. It is None if the line named no test.
    folder: str | None

    def line(self, tests: Iterable[str]) -> str:
        """`tests` are named from the root."""
        places = (test.partition("::") for test in tests)
        named = [
            shlex.quote(os.path.relpath(file, self.folder) + "".join(rest))
            for file, *rest in places
        ]
        kind, *flags = self.ours
        ours, theirs = ([*named, *flags], []) if kind == "run" else (flags, named)
        theirs = [*self.theirs, *theirs]
        return " ".join([*self.start, kind, *ours, *(["--", *theirs] if theirs else [])])

    def value_of(self, flag: str) -> str | None:
        """Of one of pytest's flags, or else of ours."""
        for words in (self.theirs, self.ours):
            if flag in words[:-1]:
                return _plain(words[words.index(flag) + 1])
        return None

    def settings(self, files: Iterable[str]) -> Iterator[str]:
        """pytest's arguments that may change what a test does. `files` are those of its run."""
        paths, words = "".join(f"/{file}/" for file in files) + "/./", map(_plain, self.theirs)
        for word in words:
            flag, has_value, value = word.partition("=") if word[:2] == "--" else (word, "", "")
            if flag in _WITH_A_VALUE and not has_value:
                next(words, "")
            elif flag not in _WITH_A_VALUE and not _OF_NO_EFFECT.fullmatch(flag):
                yield from (flag, value) if has_value else [] if _is_test(word, paths) else [word]


def rerun_command_of(result: Result) -> RerunCommand | None:
    words = _WORD.findall(result.rerun)
    if "ci-toolkit" not in words:
        return None
    start, end = words.index("ci-toolkit") + 1, words.index("--") if "--" in words else len(words)
    ours, theirs = words[start:end], words[end + 1 :]
    if ours[:1] == ["pipeline"]:
        return RerunCommand(words[:start], ours, theirs, None)
    if ours[:1] == ["run"]:
        flags = [word for word in ours if file_of(_plain(word)) != result.file]
        return RerunCommand(words[:start], flags, theirs, ".")
    if ours[:1] not in (["pytest"], ["lane"]):
        return None
    files = sorted({file_of(one.test) for one in result.cases} | {result.file})
    kept, folder = [], None
    for before, word in zip(["", *theirs], theirs, strict=False):
        path = "" if before in _LEAVING_OUT else file_of(_plain(word))
        if file := next((one for one in files if path and f"/{one}".endswith(f"/{path}")), None):
            folder = os.path.normpath(file.removesuffix(path))
        else:
            kept.append(word)
    if "--part" in ours:
        del ours[ours.index("--part") : ours.index("--part") + 2]
    return RerunCommand(words[:start], ours, kept, folder)


def _is_test(word: str, paths: str) -> bool:
    return "::" in word or word.endswith(".py") or f"/{os.path.normpath(word)}/" in paths


def _plain(word: str) -> str:
    return _QUOTED.sub(lambda found: found[0][1:-1], word)
