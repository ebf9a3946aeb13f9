"""A step's output on its way to its log files and the listeners, with secrets masked."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from ci_toolkit.inside.masking.files import mask_file
from ci_toolkit.inside.masking.mask import Mask
from ci_toolkit.model.errors import HostError
from ci_toolkit.repo.writing import writing


def stage_log(log: str, stage: str) -> str:
    return f"{log.removesuffix('.log')}.{stage}.log"


class Log:
    def __init__(
        self,
        paths: Mapping[Path, bool],
        mask: Mask,
        show: Callable[[bytes], None],
        on_fault: Callable[[HostError], None],
    ) -> None:
        """`paths` says for each file whether to append to it."""
        self.fault: HostError | None = None
        self._mask = mask
        self._show = show
        self._on_fault = on_fault
        self._held_back = b""
        self._mid_line = False
        self._files = {}
        with ExitStack() as opened:
            for path, append in paths.items():
                with writing(path):
                    self._files[path] = opened.enter_context(path.open("ab" if append else "wb"))
            self._opened = opened.pop_all()

    def write(self, data: bytes) -> None:
        self._mid_line = not data.endswith(b"\n")
        masked, self._held_back = self._mask.split(self._held_back + data)
        self._put(masked)

    def line(self, text: str) -> None:
        """A line of our own."""
        self.write(b"\n" * self._mid_line + text.encode(errors="replace") + b"\n")

    def close(self) -> None:
        self._put(self._mask.whole(self._held_back))
        with suppress(OSError):  # A failed write has been reported.
            self._opened.close()

    def mask_again(self) -> None:
        """For a closed log, which may have secrets that were not known when it was written."""
        for path in self._files:
            with suppress(OSError):
                mask_file(str(path), self._mask)

    def _put(self, data: bytes) -> None:
        if not data or self.fault:
            return
        try:
            for path, file in self._files.items():
                with writing(path):
                    file.write(data)
                    file.flush()
        except HostError as fault:
            self.fault = fault
            self._on_fault(fault)
        self._show(data)
