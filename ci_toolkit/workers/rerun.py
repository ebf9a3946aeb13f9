"""The commands that repeat a failure of a spread lane: alone, or after what ran before it."""

import os
import shlex
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import msgspec

from ci_toolkit.model.errors import InputError, UnknownFormat
from ci_toolkit.repo.paths import shown, slug
from ci_toolkit.repo.reading import read_text
from ci_toolkit.repo.writing import write_whole

REPLAY_SUFFIX = ".replay"
_FORMAT = 1
#: The lists of one run have no more tests than this in all, so that they cannot fill the disk.
_MOST_LISTED = 2_000_000

#: Gives a command's words for some tests, given the places of the paths among its arguments.
Command = Callable[[Sequence[str], Collection[int] | None], list[str]]


class _Replay(msgspec.Struct):
    format: int
    tests: list[str] = []


class RerunLines:
    def __init__(
        self, command: Command, hash_seed: str, join: Callable[[list[str]], str] = shlex.join
    ) -> None:
        self._join = join
        self._command, self._start = command, ["env", f"PYTHONHASHSEED={hash_seed}"]
        self._paths: Collection[int] | None = None
        self._seeds: Sequence[str] = ()
        self._listed = 0

    def learn(self, paths: Collection[int], seeds: Sequence[str]) -> None:
        """Only pytest knows which arguments are paths, and which seeds its plugins drew."""
        self._paths, self._seeds = paths, seeds

    def rerun(self, tests: Sequence[str] = ()) -> str:
        return self._line(self._command(tests, self._paths))

    def replay(self, out: Path, file: str, tests: list[str]) -> str:
        """Writes the list of `tests`, and returns the command that runs it."""
        self._listed += len(tests)
        if self._listed > _MOST_LISTED:
            return ""
        path = out / "replay" / f"{slug(file)}{REPLAY_SUFFIX}"
        write_replay(path, tests)
        return self._line(self._command((), None), "--failed-from", shown(path, Path(os.getcwd())))

    def _line(self, words: list[str], *flags: str) -> str:
        end = words.index("--") if "--" in words else len(words)
        theirs = [word for word in words[end + 1 :] if word not in self._seeds]
        return self._join([*self._start, *words[:end], *flags, "--", *theirs, *self._seeds])


def write_replay(path: Path, tests: list[str]) -> None:
    write_whole(path, msgspec.json.format(msgspec.json.encode(_Replay(_FORMAT, tests)), indent=1))


def read_replay(path: Path) -> list[str]:
    try:
        replay = msgspec.json.decode(read_text(path), type=_Replay)
    except msgspec.DecodeError as error:
        raise InputError(f"{path} is no list for a replay: {error}. Fetch it again.") from error
    if replay.format != _FORMAT:
        raise UnknownFormat(path, replay.format)
    return replay.tests
