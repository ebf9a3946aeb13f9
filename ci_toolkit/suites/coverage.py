"""Says who applies a suite's coverage limit, which is for all of its files together."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from ci_toolkit.model.result import Run


class CoverageLimit(NamedTuple):
    root: Path
    pythons: Sequence[str]
    #: No file or test was left out on purpose, except for those of other parts.
    is_whole: bool
    is_part: bool

    def __call__(self, run: Run, folder: Path, say: Callable[[str], None]) -> Run:
        if not (limit := max((r.coverage.limit for r in run.results if r.coverage), default=0)):
            return run
        if not self.is_whole:
            text = f"the coverage limit of {limit:g}% is for the whole suite, so it is not applied."
            results = tuple(replace(result, coverage=None) for result in run.results)
            return replace(run, results=results, warnings=(*run.warnings, text))
        if self.is_part:
            say(f"the coverage limit of {limit:g}% is left to `merge`.")
            return run
        from ci_toolkit.merge.coverage import with_coverage_of_files

        return with_coverage_of_files(run, self.root, folder, say, self.pythons)
