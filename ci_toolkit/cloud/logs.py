"""Downloads a job's logs, and reads its tests' results from them."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from msgspec import Struct, structs

from ci_toolkit.bundle.unpack import read_members, save_new
from ci_toolkit.cloud.remote_job import RemoteJob
from ci_toolkit.inside.masking.mask import Mask
from ci_toolkit.model.config import Cloud
from ci_toolkit.model.errors import HostError, InputError
from ci_toolkit.model.result import Case
from ci_toolkit.parsers import parse
from ci_toolkit.parsers.records import ForeignFile
from ci_toolkit.plan.select import matches_keyword
from ci_toolkit.repo.writing import writing

_MOST_UNNAMED = 100_000


class Logs(Struct):
    #: Each file, and its name at the provider.
    files: dict[Path, str] = {}
    #: What could not be read, and so may hide a failure.
    faults: list[str] = []


def fetch(
    remote: RemoteJob, names: Iterable[str], folder: Path, settings: Cloud, mask: Mask
) -> Logs:
    logs, download = Logs(), folder / ".download"
    for name in names:
        if _matches(name, settings.skip_logs):
            continue
        try:
            remote.retried(partial(remote.provider.download, name, download))
            with writing(folder), download.open("rb") as file:
                zipped = file.peek(2).startswith((b"PK\x03\x04", b"PK\x05\x06"))
                plain = iter(partial(file.read, 1 << 20), b"")
                for inner, blocks in read_members(download) if zipped else [(name, plain)]:
                    logs.files[save_new(folder, inner, mask.stream(blocks))] = inner
        except HostError as error:
            logs.faults.append(f"{name.rpartition('/')[2]}: {error}")
        download.unlink(missing_ok=True)
    return logs


def read_cases(logs: Logs, settings: Cloud) -> list[Case]:
    """JUnit first, else pytest's text. A hidden test is left out unless it failed."""
    distinct = {_digest(path): path for path in logs.files}.values()
    reports = [path for path in distinct if path.suffix.lower() == ".xml"]
    cases = _parsed(reports, logs) or _parsed(
        [path for path in distinct if path not in reports], logs
    )
    hidden = settings.hide_tests
    return [
        case for case in cases if case.red or not any(matches_keyword(case.id, p) for p in hidden)
    ]


def worth_showing(logs: Logs, settings: Cloud) -> Iterator[Path]:
    for path, name in logs.files.items():
        with path.open("rb") as file:
            is_text = b"\0" not in file.read(4096)
        if is_text and path.suffix.lower() != ".xml" and not _matches(name, settings.hide_logs):
            yield path


def _parsed(paths: Iterable[Path], logs: Logs) -> list[Case]:
    cases = []
    for path in paths:
        try:
            parsed = parse(path)
        except ForeignFile:
            continue
        except InputError:
            logs.faults.append(f"{path.name} is cut short or damaged")
            continue
        cases += parsed.cases
        for status, count in structs.asdict(parsed.counts).items():
            unnamed = count - sum(case.status == status for case in parsed.cases)
            cases += [Case("(unnamed)", status)] * min(unnamed, _MOST_UNNAMED)  # type: ignore[arg-type]
    return cases


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name.rpartition("/")[2], pattern) for pattern in patterns)


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
