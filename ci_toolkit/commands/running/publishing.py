"""Where a run's results go, and the reports that are made from them."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ci_toolkit.commands.output import stdout_screen, warn
from ci_toolkit.commands.running.history import note_last_results
from ci_toolkit.model.caches import ADDED_OUTPUT
from ci_toolkit.model.errors import HostError
from ci_toolkit.model.result import Run
from ci_toolkit.repo.paths import state_folder
from ci_toolkit.repo.writing import write_whole
from ci_toolkit.reports.recap import show_recap
from ci_toolkit.reports.results import write_results


def results_folder(root: Path, out: Path | None, run_id: str) -> Path:
    return out.absolute() if out else state_folder(root) / "runs" / run_id


def publish(run: Run, root: Path, folder: Path, page: bool, old_block: bool = False) -> None:
    """Every report of a run that was put together from others."""
    write_results(run, folder)
    with suppress(HostError):
        state_folder(root)
        note_last_results(root, folder)
    show_recap(run, stdout_screen(), root, folder, old_block)
    summarise(run, folder)
    if page:
        write_page(run, folder)


def summarise(run: Run, folder: Path, warn: Callable[[str], None] = warn) -> None:
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        from ci_toolkit.reports.summary import append_summary

        try:
            append_summary(run, folder, Path(path))
        except HostError as error:
            warn(str(error))


def tell_the_workflow(run: Run) -> None:
    """It saves the compile cache only after a run that has added to it."""
    if (
        (path := os.environ.get("GITHUB_OUTPUT"))
        and run.compile_cache
        and run.compile_cache.added_mb
    ):
        with suppress(OSError), open(path, "a") as outputs:
            outputs.write(f"{ADDED_OUTPUT}=true\n")


def write_page(run: Run, folder: Path, file: Path | None = None) -> None:
    from ci_toolkit.reports.page import render_page

    write_whole(file or folder / "report.html", render_page(run, folder).encode())
