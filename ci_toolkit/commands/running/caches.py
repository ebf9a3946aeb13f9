"""The flag for compile caches, and what a run tells their session."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ci_toolkit.commands import options
from ci_toolkit.commands.running import reuse
from ci_toolkit.devices.pools import DevicePools
from ci_toolkit.model.config import Config
from ci_toolkit.model.job import Work

if TYPE_CHECKING:
    from ci_toolkit.reuse.session import Session as Passes

flag = options.setting(
    "--compile-cache/--no-compile-cache",
    help="Keep what JAX, Triton, Inductor and ccache compile, for later runs.",
)


def added_to(
    work: Work,
    config: Config,
    tables: Mapping[str, reuse.Table],
    pools: DevicePools,
    out: Path | None,
    passes: "Passes | None" = None,
) -> Work:
    """A pass that rests on a stale entry would outlast it, so `passes` need the safeguards too."""
    concerned = {
        name: table
        for name, table in sorted(tables.items())
        if table.compile_cache or (passes and passes.stores_passes_of(name))
    }
    if not concerned:
        return work
    from ci_toolkit.caches.session import Policy, Session

    policies = {
        name: Policy(table.compile_cache, reuse.job_settings_of(table, config, pools, (), "cpu"))
        for name, table in concerned.items()
    }
    return replace(work, caches=Session(config.root, policies, work.pools, out))
