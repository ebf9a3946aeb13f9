"""An attempt's folder for artifacts. Paths are text here, since most folders stay empty."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from ci_toolkit.inside import DUMP_FOLDER
from ci_toolkit.inside.masking.files import mask_text_files
from ci_toolkit.inside.masking.mask import Mask
from ci_toolkit.repo.paths import NOT_IN_ARTIFACTS
from ci_toolkit.repo.writing import writing

#: The results name no more files than this for one attempt. The others are in the same folder.
_MOST_LISTED = 100
_REPLACED = dict.fromkeys(map(ord, NOT_IN_ARTIFACTS), "_")


class ArtifactFolder:
    def __init__(self, out: Path, log: str) -> None:
        self._out = str(out)
        self.path = f"{out}/artifacts/{log.removeprefix('logs/').removesuffix('.log')}"
        try:
            os.mkdir(self.path)
        except OSError:  # It is the run's first, or an earlier run with this --out has left it.
            shutil.rmtree(self.path, ignore_errors=True)
            with writing(Path(self.path)):
                os.makedirs(self.path)

    def drop_dumps(self) -> None:
        if os.path.isdir(dumps := f"{self.path}/{DUMP_FOLDER}"):
            shutil.rmtree(dumps, ignore_errors=True)

    def close(self, mask: Mask) -> list[str]:
        """Its files, named from the results folder. An empty folder is removed."""
        try:
            os.rmdir(self.path)
        except OSError:
            mask_text_files(self.path, mask)
            _rename_for_upload(self.path)
            found = (
                f"{folder}/{name}" for folder, _, names in os.walk(self.path) for name in names
            )
            names = (os.path.relpath(path, self._out) for path in found)
            return sorted(name for name in names if name.isprintable())[:_MOST_LISTED]
        return []


def _rename_for_upload(top: str) -> None:
    """One name that GitHub refuses would fail the upload of all the results."""
    for folder, inner, files in os.walk(top, topdown=False):
        for name in (*inner, *files):
            if (new := name.translate(_REPLACED)) != name:
                while os.path.lexists(f"{folder}/{new}"):
                    new = f"_{new}"
                with suppress(OSError):
                    os.rename(f"{folder}/{name}", f"{folder}/{new}")
