"""What a run tells the session of its compile caches."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ci_toolkit.commands.running import reuse
from ci_toolkit.devices.pools import DevicePools
from ci_toolkit.model.config import Config, Runnable
from ci_toolkit.model.job import Work

if TYPE_CHECKING:
    from ci_toolkit.reuse.session import ReuseSession


def added_to(
    work: Work,
    config: Config,
    tables: Mapping[str, Runnable],
    pools: DevicePools,
    out: Path | None,
    passes: "ReuseSession | None" = None,
) -> Work:
    """A stale kernel could store a false pass, so `passes` need the caches' safeguards too."""
    concerned = {
        name: table
        for name, table in sorted(tables.items())
        if table.compile_cache or (passes and passes.stores_passes_of(name))
    }
    if not concerned:
        return work
    from ci_toolkit.caches.session import CachePolicy, CacheSession

    policies = {
        name: CachePolicy(
            table.compile_cache, reuse.job_settings_of(table, config, pools, (), "cpu")
        )
        for name, table in concerned.items()
    }
    return replace(work, caches=CacheSession(config.root, policies, work.pools, out))
