"""The command lines of a lane."""

import os
import re
import shlex
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from ci_toolkit.config.document import Document
from ci_toolkit.inside.probing.part import lies_in
from ci_toolkit.inside.tracing import ORIGINS_VARIABLE
from ci_toolkit.model.config import Lane, Locked, Uv
from ci_toolkit.model.errors import InputError
from ci_toolkit.repo.pytest_config import PytestConfigs

#: Each worker takes a range of ports, of which a host has some hundreds.
_MOST_WORKERS = 256
_BY_THE_LAST_RUN = ("--lf", "--last-failed", "--sw", "--stepwise")
#: With these flags, pytest runs only some of a file's tests.
_NARROWING = ("-k", "--deselect", *_BY_THE_LAST_RUN)
_TAKES_NO_VALUE = re.compile(r"|[^-].*|-[lqsvx]+|--.*=.*")


def typed_start(lane: Lane, python: str) -> list[str]:
    """How a person would start the lane's pytest."""
    return [*uv_run, "pytest"] if (uv_run := _uv_run(lane)) else [python, "-m", "pytest"]


def probed_start(lane: Lane, python: str, start_script: str, as_program: bool) -> list[str]:
    """The same, under the probe. Unlike `python -m`, pytest's program imports nothing from `.`."""
    if uv_run := _uv_run(lane):
        return [*uv_run, "python", start_script, "lane", "pytest"]
    return [python, start_script, "lane", "pytest" if as_program else "-m"]


def pytest_arguments(lane: Lane, more: Sequence[str]) -> list[str]:
    markers = ["-m", lane.markers] if lane.markers else []
    return [*lane.tests, *markers, *lane.args, *(f"--ignore={p}" for p in lane.ignore), *more]


def typed_arguments(lane: Lane, more: Sequence[str], other_files: Collection[str]) -> list[str]:
    """The arguments for which plain pytest does about what the probe will make it do.

    The probe asks pytest which words are paths. This is only shown, so a guess will do.
    """
    narrowed = any(lies_in(path, lane.tests, "/") for path in _positional(more))
    tests = [t for t in lane.tests if os.path.normpath(t.partition("::")[0]) not in other_files]
    ignored = (*lane.ignore, *sorted(other_files))
    return pytest_arguments(replace(lane, tests=() if narrowed else tests, ignore=ignored), more)


def _uv_run(lane: Lane) -> list[str]:
    """With `python` set, uv only installs: `uv run` would undo a locked variant."""
    if not (uv := lane.uv) or lane.python:
        return []
    chosen = [*_each("--group", uv.groups), *_each("--extra", uv.extras), *_each("--with", uv.pins)]
    return ["uv", "run", *_project(uv), *chosen]


def setup_commands(lane: Lane, python: str, root: Path) -> list[str]:
    """Shell commands, in order."""
    if ORIGINS_VARIABLE in os.environ:  # Triage's copy borrows the checkout's packages as they are.
        return list(lane.setup)
    commands = []
    if sync := lane.sync:
        chosen = [*_each("--group", sync.groups), *_each("--extra", sync.extras)]
        left_out = _each("--no-install-package", sync.no_install)
        commands.append(shlex.join(["uv", "sync", *_project(lane.uv or Uv()), *chosen, *left_out]))
    if locked := lane.locked:
        target = ["--python", python] if lane.python else []
        pin = f"{locked.package}=={_locked_version(locked, root)}"
        words = [
            *("uv", "pip", "install", *target, pin),
            *_each("--default-index", [locked.index]),
            *_each("--index", locked.extra_indexes),
            *_each("--index-strategy", [locked.index_strategy]),
        ]
        commands.append(" ".join(map(_quoted_but_variables, words)))
    return [*commands, *lane.setup]


def _project(uv: Uv) -> list[str]:
    return [*_each("--package", [uv.package]), *(["--frozen"] if uv.frozen else [])]


def _each(flag: str, values: Sequence[str | None]) -> list[str]:
    return [word for value in values if value for word in (flag, value)]


def _quoted_but_variables(word: str) -> str:
    """${NAME} is left to the shell, so an index's credentials stay out of every plan and log."""
    pieces = re.split(r"\$\{(\w+)\}", word)
    return "".join(f'"${{{p}:?}}"' if n % 2 else p and shlex.quote(p) for n, p in enumerate(pieces))


def _locked_version(locked: Locked, root: Path) -> str:
    def normal(name: object) -> str:
        return re.sub(r"[-_.]+", "-", str(name)).lower()

    entries = Document(root / locked.lock_file).table.get("package", [])
    ours = (
        e
        for e in entries
        if isinstance(e, dict) and normal(e.get("name")) == normal(locked.package)
    )
    versions = sorted({str(entry.get("version")) for entry in ours})
    wanted = [version for version in versions if version.endswith(locked.variant)]
    if len(wanted) != 1:
        raise InputError(
            f"{root / locked.lock_file} must lock exactly one {locked.package} that ends in "
            f"{locked.variant}, but it has: {', '.join(versions) or 'none at all'}. Lock it again."
        )
    return wanted[0]


def junit_id(nodeid: str) -> str:
    """A lane's cases have the ids that pytest gives them in JUnit, which programs rely on."""
    address, bracket, parameters = nodeid.partition("[")
    file, *names = address.split("::")
    *group, name = [file.replace("/", ".").removesuffix(".py"), *names]
    return "::".join(filter(None, [".".join(group), name])) + bracket + parameters


def as_typed(lane: Lane, command: str) -> str:
    """The command as a person would type it in the root, with the lane's folder and variables."""
    exports = [f"export {shlex.join(f'{k}={v}' for k, v in lane.env.items())}"] if lane.env else []
    return f"({' && '.join([f'cd {shlex.quote(lane.cwd)}', *exports, command])})"


def given_paths(words: Sequence[str], cwd: str) -> list[str]:
    """Guesses which arguments are paths. Only pytest knows, so this never decides what runs."""
    return [
        w for w in _positional(words) if os.path.exists(os.path.join(cwd, w.partition("::")[0]))
    ]


def narrows(lane: Lane, words: Sequence[str]) -> bool:
    """Whether the user's arguments leave some of a file's tests out.

    `-m` does so if it replaces the lane's `markers`. Otherwise it says what the whole run is.
    """
    flags = (*_NARROWING, "-m") if lane.markers else _NARROWING
    return any(word.startswith(flags) or "::" in word for word in words)


def asks_for_single_tests(words: Sequence[str]) -> bool:
    """Whether they name tests, or take them from the last run. Such tests are meant to run."""
    pairs = zip(["", *words], words, strict=False)
    named = (word for before, word in pairs if before != "--deselect" and word[:1] != "-")
    return any("::" in word for word in named) or any(w.startswith(_BY_THE_LAST_RUN) for w in words)


def last_value(words: Sequence[str], flag: str) -> str | None:
    """The value of the last of a flag, whose spellings `flag` matches."""
    value = None
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if found := re.fullmatch(rf"(?:{flag})=?(\d+|auto|logical)?", word):
            value = found[1] or following
    return value


def workers_asked(words: Sequence[str]) -> int | Literal["auto"] | None:
    """What -n says. It is None if there is no -n."""
    value = last_value(words, "-[lqsvx]*n|--numprocesses")
    if value in ("auto", "logical"):
        return "auto"
    if value is not None and not (value.isdecimal() and int(value) <= _MOST_WORKERS):
        raise InputError(f"-n takes `auto`, or a number up to {_MOST_WORKERS}, not {value!r}.")
    return None if value is None else int(value)


def xdist_workers(lane: Lane, root: Path, more: Sequence[str]) -> int | Literal["auto"] | None:
    """What -n says to an ordinary lane, from each place where pytest takes its options."""
    folder = os.path.normpath(f"{lane.cwd}/{lane.tests[0] if lane.tests else '.'}/file")
    words = [
        *PytestConfigs(root).names_for(folder).addopts,
        *lane.env.get("PYTEST_ADDOPTS", os.environ.get("PYTEST_ADDOPTS", "")).split(),
        *lane.args,
        *more,
    ]
    with suppress(InputError):  # Here -n is pytest's, which will say what is wrong with it.
        return workers_asked(words)
    return None


def _positional(words: Sequence[str]) -> list[str]:
    after = zip(["", *words], words, strict=False)
    return [w for before, w in after if _TAKES_NO_VALUE.fullmatch(before) and not w.startswith("-")]
