"""What a pipeline adds to a job: its build folder and its log lines."""

import shlex
import shutil
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from ci_toolkit.model.job import Cell, Hooks, Step
from ci_toolkit.model.result import Result, StepResult
from ci_toolkit.repo.writing import writing

#: Shell statements that set a step's folder and variables again, after a login profile has run.
RESTORE_VARIABLE = "CI_TOOLKIT_RESTORE"


class CellHooks(Hooks):
    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        #: Set once we have made it. No other folder is ever removed.
        self._folder: Path | None = None
        self._removal: threading.Thread | None = None

    def prepare(self) -> None:
        if self._cell.build_folder:
            folder = Path(self._cell.build_folder)
            with writing(folder):
                folder.mkdir(parents=True)
            self._folder = folder

    def variables(self, step: Step, own: Mapping[str, str]) -> dict[str, str]:
        exports = (f"export {shlex.quote(f'{k}={v}')}" for k, v in own.items() if k.isidentifier())
        return {RESTORE_VARIABLE: "; ".join([*exports, f"cd {shlex.quote(step.cwd)}"])}

    def can_wait(self, steps_left: Sequence[Step]) -> bool:
        floor = self._cell.defer_checks_above
        if floor is None or not self._folder or any(s.stage != "verify" for s in steps_left):
            return False
        try:
            return shutil.disk_usage(self._folder).free > floor
        except OSError:  # A step has removed the folder, and the check will say so.
            return False

    def first_line(self, step: Step) -> str | None:
        return f"$ {step.shown}" if step.stage else None

    def last_line(self, result: StepResult, devices: Sequence[str]) -> str | None:
        times = f"duration_s={result.duration_s:.3f} wait_s={result.wait_s:.3f}"
        line = f"[STEP] rc={result.exit_code} {times} npu_slot={','.join(devices) or '-'}"
        return line if result.stage else None

    def complete(self, result: Result) -> Result:
        cell = self._cell
        stays = self._folder and (cell.keep or not result.status.succeeded)
        if self._folder and not stays:
            # A large tree takes seconds to remove, and the dispatcher must not wait for that.
            self._removal = threading.Thread(
                target=shutil.rmtree, args=(self._folder, True), daemon=True
            )
            self._removal.start()
        folder = cell.build_folder if stays else None
        return replace(
            result, example=cell.example, arch=cell.arch, mode=cell.mode, build_folder=folder
        )

    def close(self, wait: bool) -> None:
        if self._removal and wait:
            self._removal.join()
        if self._folder:
            with suppress(OSError):  # The run's folder goes with the last of its cells.
                self._folder.parent.rmdir()
