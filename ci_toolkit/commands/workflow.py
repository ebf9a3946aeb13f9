import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import click

from ci_toolkit.commands import NAMES_TAKEN, options
from ci_toolkit.commands.output import say, stdout_screen, warn
from ci_toolkit.config import load_config
from ci_toolkit.config.named_files import named_files
from ci_toolkit.lanes.by_test import why_refused
from ci_toolkit.model.config import Config, Workflow
from ci_toolkit.model.errors import InputError, ToolkitError
from ci_toolkit.registry.configured import scan_configured
from ci_toolkit.repo.git import default_branch, listed_files
from ci_toolkit.repo.paths import shown
from ci_toolkit.repo.reading import read_bytes, read_text
from ci_toolkit.repo.writing import write_whole
from ci_toolkit.rules.verdict import some_of
from ci_toolkit.services.workflows import est_times
from ci_toolkit.services.workflows.entries import WorkflowEntry, find_entries
from ci_toolkit.services.workflows.gate import is_hosted
from ci_toolkit.services.workflows.present import files_named, job_ids
from ci_toolkit.services.workflows.render import HEADER, as_yaml
from ci_toolkit.services.workflows.tests import tests_workflow


@click.command("workflow")
@click.option(
    "--est-times", "weekly", is_flag=True, help="Write the weekly workflow that updates estimates."
)
@click.option("--check", is_flag=True, help="Exit 1 if the file does not match the config.")
@options.only_unrun
@options.dry_run
def command(weekly: bool, check: bool, only_unrun: bool, dry_run: bool) -> int:
    """Write the GitHub workflow from the config.

    \b
    Example:
      ci-toolkit workflow --check
    """
    if only_unrun and not check:
        raise InputError("--only-unrun goes with --check.")
    config = load_config()
    settings = config.settings
    bare, entries = None, []
    if weekly:
        file, content = est_times.FILE, est_times.est_times_workflow(settings.workflow)
    else:
        entries = find_entries(settings, scan_configured(config).checked())
        for name in (entry.name for entry in entries if entry.command == "lane"):
            if why := why_refused(name, settings.lanes[name], config.root):
                raise InputError(why)
        file, bare = settings.workflow.file, next(_without_install(entries), None)
        listed = listed_files(config.root, "--cached", "--others", "--exclude-standard")
        files_of = partial(_files_that_count, config, set(listed))
        content = tests_workflow(settings, entries, NAMES_TAKEN, _front_ends(config.root), files_of)
        for warning in () if check else _doubts(entries, settings.workflow, config.root):
            warn(warning)
    text, path = HEADER + as_yaml(content), config.root / file
    present = read_text(path).replace("\r\n", "\n") if path.exists() else None
    if check and present != text:
        again = "ci-toolkit workflow --est-times" if weekly else "ci-toolkit workflow"
        ids = job_ids(present or "")
        missing = some_of([" ".join([e.name, *e.variant]) for e in entries if e.id not in ids])
        drift = f"{file} does not match the config{missing and f': it has no job for {missing}'}."
        if missing or not only_unrun:
            raise ToolkitError(f"{drift} Run `{again}`.")
        warn(f"{drift} Run `{again}`.")
        stdout_screen().command("warning", f"{drift} Run `{again}`.", file=file)
        return 0
    if dry_run:
        click.echo(text, nl=False)
    elif present != text:
        if present and not present.startswith(HEADER):
            raise InputError(
                f"{file} was not written by ci-toolkit. Move it, or set [workflow] file."
            )
        write_whole(path, text.encode())
        say(f"wrote {file}")
    if not (settings.workflow.install or settings.workflow.before or check):
        warn("nothing installs ci-toolkit in the jobs. Set [workflow] install.")
    elif bare and not (settings.workflow.before or check or dry_run):
        say(
            f"no step installs what the tests of {bare} need. If the runners lack it, set `before`."
        )
    return 0


def _files_that_count(config: Config, listed: set[str], entry: WorkflowEntry) -> list[str]:
    """Only files that git would commit, so that every clone writes the same workflow."""
    own = [shown(config.file, config.root)] if config.file else []
    return sorted({*own, *(named_files(config, entry.settings) & listed)})


def _front_ends(root: Path) -> list[str]:
    """A job can type `nox -s NAME` only where the noxfile has our sessions."""
    files = {"nox": root / "noxfile.py", "invoke": root / "tasks.py"}
    return [
        name for name, path in files.items() if path.is_file() and b"ci_toolkit" in read_bytes(path)
    ]


def _without_install(entries: Sequence[WorkflowEntry]) -> Iterator[str]:
    for entry in entries:
        ways = (
            getattr(entry.settings, key, None) for key in ("before", "setup", "uv", "container")
        )
        if entry.command in ("run", "lane") and not any(ways):
            yield entry.name


def _doubts(entries: Sequence[WorkflowEntry], workflow: Workflow, root: Path) -> Iterator[str]:
    for other in files_named(workflow.name, root):
        if root / other != root / workflow.file:
            yield (
                f"{other} is called {workflow.name!r} too, so their runs look alike "
                "and may cancel each other. Set [workflow] name."
            )
    branch = default_branch(root)
    if workflow.branches == Workflow().branches and branch not in ("", *workflow.branches):
        yield f'no push to {branch} would run any test. Set [workflow] branches = ["{branch}"].'
    if re.search(r"^/|file://", workflow.install or ""):
        yield "[workflow] install is a path on this host. Runners need a URL, or a committed wheel."
    by_schedule = [
        e.name
        for e in entries
        if e.events <= {"schedule", "workflow_dispatch"} and "schedule" in e.events
    ]
    if by_schedule and not workflow.schedule:
        yield (
            f"{len(by_schedule)} job(s), such as {by_schedule[0]}, belong to the schedule, "
            "as nightly files do, but there is none. Set [workflow] schedule."
        )
    if hosted := sorted({e.name for e in entries if e.needs_devices and is_hosted(e.runs_on)}):
        yield (
            f"{len(hosted)} suite(s), lane(s) or pipeline(s), such as {hosted[0]}, need an "
            "accelerator, but would run on GitHub's own runners, which have none. Set `runs_on`."
        )
    shared = {
        e.name for e in entries if "--device" in e.flags and e.runs_on == list(e.settings.runs_on)
    }
    if shared:
        yield (
            f"{', '.join(sorted(shared))}: the jobs for two backends have the same runners. "
            "Put {backend} in a label of `runs_on`, or set `backend`."
        )
