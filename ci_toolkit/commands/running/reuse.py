"""What each kind of work tells a reuse session."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ci_toolkit.devices.pools import DevicePools
from ci_toolkit.model.config import Config, Lane, ReuseMode, Runnable, Suite
from ci_toolkit.model.errors import HostError
from ci_toolkit.model.job import Work
from ci_toolkit.repo.paths import STATE_FOLDER, interpreter

if TYPE_CHECKING:
    from ci_toolkit.reuse.environment import JobSettings
    from ci_toolkit.reuse.session import ReuseSession

#: A lane decides after its set-up, so the packages that this installs are compared as they are.
_INSTALLS = re.compile(r"(python[\d.]* -m )?(uv sync|(uv )?pip3? install)\b[^;&|`$\n]*")


def session(
    config: Config,
    kind: str,
    tables: Mapping[str, Runnable],
    pools: DevicePools,
    out: Path | None,
    audit: bool,
    applies: bool,
    arguments: Sequence[str] = (),
) -> "ReuseSession | None":
    """This run's reuse session, or None if reuse is off and no pass is stored.

    Where reuse does not apply, as for a run of single tests, failures are still recorded.
    """
    modes = {name: _mode(table, audit) if applies else "off" for name, table in tables.items()}
    has_store = (
        os.environ.get("CI_TOOLKIT_PASSES") or (config.root / STATE_FOLDER / "passes").exists()
    )
    if not has_store and set(modes.values()) <= {"off"}:
        return None
    from ci_toolkit.reuse.session import ReusePolicy, ReuseSession

    policies = {}
    for name, table in tables.items():
        job_settings = partial(job_settings_of, table, config, pools, arguments)
        policies[name] = ReusePolicy(modes[name], False, job_settings)
        lines = _shell_lines(table, config)
        if modes[name] != "off" and lines is not None:
            written = (
                config.settings.lanes.get(name) if kind == "lane" else config.settings.suite(name)
            )
            traces = "traced" in (modes[name], written and written.reuse)
            policies[name] = ReusePolicy(modes[name], traces, job_settings, lines)
    return ReuseSession(config, kind, policies, out, audit)


def _shell_lines(table: Runnable, config: Config) -> tuple[tuple[str, str], ...] | None:
    """The lines that run around each job, with their folders. None if no job can be traced."""
    folder = str(config.root / getattr(table, "cwd", "."))
    if isinstance(table, Suite) and not table.container:
        return tuple((line, folder) for line in (*table.setup, *table.warmup, *table.after_each))
    if isinstance(table, Lane):
        on_host = ((line, str(config.root)) for line in table.host_setup)
        lines = (*on_host, *((line, folder) for line in table.setup))
        return tuple(one for one in lines if not _INSTALLS.fullmatch(one[0]))
    return None


def listening(work: Work, session: "ReuseSession | None") -> Work:
    if not session:
        return work
    return replace(work, observer=session, warnings=(*work.warnings, *session.warnings))


def _mode(table: Runnable, audit: bool) -> ReuseMode:
    mode: ReuseMode = "traced" if audit and table.reuse == "off" else table.reuse
    return "exact" if mode == "traced" and not isinstance(table, Suite | Lane) else mode


def job_settings_of(
    table: Runnable, config: Config, pools: DevicePools, arguments: Sequence[str], backend: str
) -> "JobSettings":
    from ci_toolkit.reuse.environment import JobSettings

    container = config.settings.containers.get(table.container or "")
    python: str | None = getattr(table, "python", None)
    if python or not getattr(table, "uv", None):
        python = interpreter(python or "python3", config.root, table.env)
    return JobSettings(
        settings=[table, container, arguments],
        env=(container.env if container else {}) | table.env,
        secrets=(*table.secrets, *(container.secrets if container else ())),
        cwd=config.root / getattr(table, "cwd", "."),
        python=python,
        pool=pools.found(backend),
        image=partial(_image, str(table.container), config) if container else None,
    )


def _image(name: str, config: Config) -> str:
    from ci_toolkit.reuse.checkout import Unknown
    from ci_toolkit.services.containers.steps import ContainerRunner

    runner = ContainerRunner(name, config.settings.containers[name], config.root, None, False)
    try:
        return runner.image_id()
    except HostError as error:
        raise Unknown(str(error)) from error
