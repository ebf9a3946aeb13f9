"""Makes cells' build folders, and removes only those that it made."""

import shutil
import threading
from contextlib import suppress
from pathlib import Path

from ci_toolkit.model.job import Cell
from ci_toolkit.repo.writing import writing


class BuildFolders:
    def __init__(self) -> None:
        self._made: set[Path] = set()
        self._removals: list[threading.Thread] = []

    def make(self, cell: Cell) -> None:
        if cell.build_folder:
            folder = Path(cell.build_folder)
            with writing(folder):
                folder.mkdir(parents=True)
            self._made.add(folder)

    def discard(self, cell: Cell) -> None:
        """Beside the dispatcher, since a large tree takes seconds. Links are never followed."""
        if cell.build_folder and not cell.keep and Path(cell.build_folder) in self._made:
            removal = threading.Thread(
                target=shutil.rmtree, args=(cell.build_folder, True), daemon=True
            )
            removal.start()
            self._removals.append(removal)

    def close(self, wait: bool) -> None:
        for removal in self._removals if wait else ():
            removal.join()
        for parent in {folder.parent for folder in self._made}:
            with suppress(OSError):
                parent.rmdir()
