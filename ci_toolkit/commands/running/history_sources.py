"""Makes a history from the results of other runners. It is kept, so that each is read only once."""

import os
import zipfile
import zlib
from collections.abc import Sequence
from itertools import islice, takewhile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ci_toolkit.commands.output import say, warn
from ci_toolkit.history import History
from ci_toolkit.history.outcomes import parts_of
from ci_toolkit.merge.gather import results_in
from ci_toolkit.model.config import Config
from ci_toolkit.model.errors import InputError
from ci_toolkit.model.result import Run
from ci_toolkit.parsers.results import LARGEST, load_run
from ci_toolkit.repo.paths import state_folder

if TYPE_CHECKING:
    from ci_toolkit.services.github.actions import Actions, Artifact

#: How many of the workflow's runs are read with no window, and with one.
_USUAL_RUNS, _MOST_RUNS = 50, 1000


def from_folders(folders: Sequence[Path], root: Path) -> History:
    paths = sorted({path.resolve() for folder in folders for path in results_in(folder)})
    if not paths:
        where = ", ".join(map(str, folders))
        raise InputError(f"there is no results.json in {where}. Name the --out folders of runs.")
    names = {f"{str(p)!a} {p.stat().st_size} {p.stat().st_mtime_ns}": p for p in paths}
    history = History(file := state_folder(root) / "history-of-folders.sqlite", warn)
    if not (read := history.sources()) <= names.keys():
        file.unlink()
        read = set()
    for name in (name for name in names if name not in read):
        try:
            _add(load_run(names[name], Run), history)
            history.note_source(name)
        except InputError as error:
            warn(f"{error} It is left out.")
    return history


def from_github(config: Config, since: str) -> History:
    from ci_toolkit.services.github.actions import connected

    rules, own = config.settings.est_times, config.settings.workflow
    repo = rules.repo or os.environ.get("GITHUB_REPOSITORY")
    with connected(repo, config.root, rules.max_wait, say) as (actions, folder):
        history = History(folder / "history.sqlite", warn)
        read = history.sources()
        try:
            workflow = actions.workflow(own.file)
        except InputError:
            workflow = actions.workflow(own.name)
        runs = takewhile(lambda run: run.created_at >= since[:19], actions.runs(workflow, "", ""))
        for run in islice(runs, _MOST_RUNS if since else _USUAL_RUNS):
            for artifact in _with_results(actions.artifacts(run)):
                if str(artifact.id) not in read:
                    _read_artifact(actions, artifact, run.event.startswith("pull_request"), history)
    return history


def _with_results(artifacts: Sequence["Artifact"]) -> list["Artifact"]:
    """A part is called JOB.PART.ATTEMPT, and is not fetched where `merged.JOB.ATTEMPT` has it."""
    kept = [a for a in artifacts if not a.expired and a.size_in_bytes <= LARGEST]
    names = {artifact.name for artifact in kept}

    def is_merged(name: str) -> bool:
        words = name.split(".")
        return len(words) == 3 and f"merged.{words[0]}.{words[2]}" in names

    return [a for a in kept if not (a.name.startswith("passes.") or is_merged(a.name))]


def _read_artifact(
    actions: "Actions", artifact: "Artifact", is_pull_request: bool, history: History
) -> None:
    from ci_toolkit.services.github.client import Refused

    with TemporaryDirectory() as folder:
        try:
            actions.download(artifact, archive := Path(folder, "artifact.zip"))
            with zipfile.ZipFile(archive) as contents:
                if "results.json" in contents.namelist():
                    if contents.getinfo("results.json").file_size > LARGEST:
                        raise InputError("its results.json is over 1 GiB.")
                    run = load_run(Path(contents.extract("results.json", folder)), Run)
                    _add(replace(run, pull_request=run.pull_request or is_pull_request), history)
        except (Refused, InputError, zipfile.BadZipFile, zlib.error) as error:
            if isinstance(error, Refused) and error.status not in (404, 410):
                raise
            warn(f"the artifact {artifact.name} ({artifact.id}) is left out: {error}")
            return
    history.note_source(str(artifact.id))


def _add(run: Run, history: History) -> None:
    for part in parts_of(run):
        history.add(part)
