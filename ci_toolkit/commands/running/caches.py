"""What a run tells the session of its compile caches."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ci_toolkit.caches.session import CachePolicy, CacheSession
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
    policies = {
        name: CachePolicy(
            keeps=table.keeps_compiled,
            keeps_ccache=table.compile_cache is True,
            stores_passes=bool(passes and passes.stores_passes_of(name)),
            settings=partial(reuse.job_settings_of, table, config, pools, (), "cpu"),
        )
        for name, table in sorted(tables.items())
    }
    policies = {name: one for name, one in policies.items() if one.keeps or one.stores_passes}
    if not policies:
        return work
    return replace(work, caches=CacheSession(config.root, policies, work.pools, out))
