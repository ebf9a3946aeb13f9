"""The lane that `ci-toolkit pytest` runs, for which no config is needed."""

import os

from msgspec.structs import replace

from ci_toolkit.model.config import A_YEAR, Config, Lane
from ci_toolkit.repo.paths import shown

PLAIN_NAME = "pytest"
_SELECTING_KEYS = ("tests", "markers", "ignore", "cwd")


def plain_lane(config: Config) -> tuple[Lane, str]:
    """The lane, and a line that says which table it has read, if any.

    As pytest does, it runs in the current folder, and has no time limit unless one is set.
    """
    table, line, defaults = Lane(spread=True), "", config.settings.defaults
    written: tuple[str, ...] = ()
    if config.file and config.settings.lanes.get(PLAIN_NAME, Lane()).spread:
        table, written = config.settings.lanes[PLAIN_NAME], config.written[f"lanes.{PLAIN_NAME}"]
        left_out = ", ".join(key for key in _SELECTING_KEYS if key in written)
        line = f"settings from [lanes.{PLAIN_NAME}] in {shown(config.file, config.root)}"
        line += f", except {left_out}" if left_out else ""
    lane = replace(
        table,
        tests=(),
        markers=None,
        ignore=(),
        cwd=os.path.relpath(os.getcwd(), config.root),
        timeout=table.timeout if "timeout" in written else A_YEAR,
        compile_cache=(table if "compile_cache" in written else defaults).compile_cache,
        secrets=(*defaults.secrets, *table.secrets),
    )
    return lane, line
