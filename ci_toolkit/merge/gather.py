"""Reads the parts' results, and makes their logs reachable from the merged folder."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ci_toolkit.model.errors import InputError
from ci_toolkit.model.result import COVERAGE_FILE, MERGED, Result, Run, Status
from ci_toolkit.parsers.results import RunOfPart, load_run
from ci_toolkit.repo.paths import slug


def gather(
    folders: Iterable[Path], out: Path, copy_logs: bool = True
) -> tuple[list[Run], list[str]]:
    """Each part under `folders`, with its logs named from `out`; and what could not be read."""
    runs, problems = [], []
    # Every part repeats the whole plan, so equal plans are decoded once and shared.
    decoded = cache(partial(msgspec.json.decode, type=dict[str, tuple[str, ...]]))
    for path in dict.fromkeys(path.resolve() for folder in folders for path in results_in(folder)):
        try:
            raw = load_run(path, RunOfPart)
            planned = decoded(bytes(raw.planned))
        except (InputError, msgspec.DecodeError) as error:
            problems.append(f"a part cannot be read: {error}")
            continue
        if raw.part != MERGED:
            run = replace(Run(**msgspec.structs.asdict(raw)), planned=planned)
            runs.append(_rebased(run, path.parent, out.resolve(), copy_logs))
    return runs, problems


def with_logs(
    result: Result, moved: Callable[[str], str], artifact_at: Callable[[str], str] | None = None
) -> Result:
    """The result with each of its files' paths changed by `moved`, or by `artifact_at`."""
    return replace(
        result,
        log=result.log and moved(result.log),
        steps=tuple(replace(step, log=moved(step.log)) for step in result.steps),
        stage_logs={stage: moved(log) for stage, log in result.stage_logs.items()},
        attachments=tuple(map(moved, result.attachments)),
        artifacts=tuple(filter(None, map(artifact_at or moved, result.artifacts))),
    )


def with_data_in(run: Run, folder: str) -> Run:
    """The part with its coverage data named from another folder, from which its own is `folder`."""
    if not (run.pytest and run.pytest.coverage):
        return run
    coverage = replace(run.pytest.coverage, data=f"{folder}/{COVERAGE_FILE}")
    return replace(run, pytest=replace(run.pytest, coverage=coverage))


def results_in(top: Path) -> Iterator[Path]:
    if top.is_file():
        yield top
    for folder, subfolders, files in os.walk(top):
        if "results.json" in files:
            yield Path(folder, "results.json")
            subfolders[:] = [
                name for name in subfolders if name not in ("logs", "cloud", "artifacts")
            ]
        subfolders.sort()


def _rebased(run: Run, folder: Path, out: Path, copy_logs: bool) -> Run:
    """Logs of jobs that did not simply pass are copied; the rest stays where it is."""
    prefix = os.path.relpath(folder, out)

    def in_place(log: str) -> str:
        # A part may come from anywhere, and its logs' ends get published.
        return f"{prefix}/{log}" if ".." not in log.split("/") else ""

    def copied(log: str) -> str:
        source, name = (folder / log).resolve(), f"logs/{slug(run.run_id)}/{os.path.basename(log)}"
        if source.is_relative_to(folder):
            with suppress(OSError):
                (out / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, out / name)
                return name
        return ""

    results = (
        with_logs(r, copied if copy_logs and r.status is not Status.PASSED else in_place, in_place)
        for r in run.results
    )
    return with_data_in(replace(run, results=tuple(results)), prefix)
