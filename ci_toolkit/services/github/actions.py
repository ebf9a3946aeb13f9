"""Workflow runs, their jobs and artifacts, and the timing lines in their logs."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote, urlencode

import msgspec
import requests

from ci_toolkit.model.errors import HostError, InputError, nearest
from ci_toolkit.parsers.log import read_timings
from ci_toolkit.parsers.records import Timing
from ci_toolkit.repo.paths import slug, state_folder
from ci_toolkit.repo.reading import as_utf8
from ci_toolkit.services.github.address import find_address, find_token
from ci_toolkit.services.github.client import Client


class _Item(msgspec.Struct, frozen=True):
    id: int


class KnownWorkflow(_Item, frozen=True):
    name: str
    path: str
    state: str = "active"


class WorkflowRun(_Item, frozen=True):
    created_at: str = ""
    event: str = ""


class Artifact(_Item, frozen=True):
    name: str
    size_in_bytes: int = 0
    expired: bool = False


class RunJob(_Item, frozen=True):
    name: str
    conclusion: str | None = None
    completed_at: str | None = None


Item = TypeVar("Item", bound=_Item)


@contextmanager
def connected(
    repo: str | None, root: Path, max_wait: float, say: Callable[[str], None]
) -> Iterator[tuple["Actions", Path]]:
    """A repository's Actions, and the folder in which to keep what is read from there."""
    api, repo = find_address(repo, root, os.environ)
    with closing(Client(api, find_token(api, os.environ), max_wait, say)) as client:
        yield Actions(client, repo), state_folder(root) / "github" / slug(f"{api}/{repo}")


class Actions:
    def __init__(self, client: Client, repo: str) -> None:
        self._client = client
        self._repo = repo

    def workflow(self, name_or_file: str) -> KnownWorkflow:
        known = list(self._listed("workflows", "workflows", KnownWorkflow))
        found = [w for w in known if name_or_file in (w.name, w.path, w.path.rpartition("/")[2])]
        found = [workflow for workflow in found if workflow.state == "active"] or found
        if not found:
            advice = nearest(name_or_file, (workflow.name for workflow in known))
            raise InputError(
                f"{self._repo} has no workflow {name_or_file!r} (--workflow). {advice}"
            )
        if len(found) > 1:
            files = " and ".join(workflow.path for workflow in found)
            raise InputError(f"{files} are both called {name_or_file!r}. Give --workflow the file.")
        return found[0]

    def runs(self, workflow: KnownWorkflow, branch: str, event: str) -> Iterator[WorkflowRun]:
        """Completed runs, newest first. An empty branch or event means any."""
        filters = {"branch": branch, "event": event, "status": "completed"}
        return self._listed(f"workflows/{workflow.id}/runs", "workflow_runs", WorkflowRun, filters)

    def jobs(self, run: WorkflowRun) -> list[RunJob]:
        return list(self._listed(f"runs/{run.id}/jobs", "jobs", RunJob, {"filter": "latest"}))

    def timings(self, job: RunJob) -> list[Timing]:
        def read(reply: requests.Response) -> list[Timing]:
            return list(read_timings(as_utf8(self._client.blocks(reply))))

        return self._client.get(self._url(f"jobs/{job.id}/logs"), read)

    def artifacts(self, run: WorkflowRun) -> list[Artifact]:
        return list(self._listed(f"runs/{run.id}/artifacts", "artifacts", Artifact))

    def download(self, artifact: Artifact, path: Path) -> None:
        """It is a zip."""

        def read(reply: requests.Response) -> None:
            with path.open("wb") as file:
                file.writelines(self._client.blocks(reply))

        self._client.get(self._url(f"artifacts/{artifact.id}/zip"), read)

    def _url(self, path: str) -> str:
        return f"{self._client.api}/repos/{quote(self._repo)}/actions/{path}"

    def _listed(
        self, path: str, key: str, kind: type[Item], filters: dict[str, str] | None = None
    ) -> Iterator[Item]:
        def read(reply: requests.Response) -> tuple[list[Item], str | None]:
            try:
                items = [msgspec.convert(item, kind) for item in reply.json()[key]]
            except (msgspec.ValidationError, KeyError, TypeError) as error:
                problem = f"{self._client.api} gave no list of {key}"
                raise HostError(f"{problem}. Check that it is GitHub's API.") from error
            return items, reply.links.get("next", {}).get("url")

        query = {name: value for name, value in (filters or {}).items() if value}
        url: str | None = f"{self._url(path)}?{urlencode(query | {'per_page': '100'})}"
        seen: set[int] = set()
        while url:
            page, url = self._client.get(url, read)
            # A run that starts meanwhile shifts the pages.
            for item in sorted(
                page, key=lambda item: getattr(item, "created_at", ""), reverse=True
            ):
                if item.id not in seen:
                    seen.add(item.id)
                    yield item
