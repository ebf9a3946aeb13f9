"""The keys of ci.toml, with their types and defaults. docs/config.md says what each does."""

import re
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

A_YEAR = 365 * 24 * 3600

Count = Annotated[int, Meta(ge=1, le=4096)]
Seconds = Annotated[float, Meta(ge=0, le=A_YEAR)]
Limit = Annotated[float, Meta(gt=0, le=A_YEAR)]
Port = Annotated[int, Meta(ge=0, le=65535)]
Text = Annotated[str, Meta(pattern=r"^[^\x00]*$")]
Texts = tuple[Text, ...]
Environment = dict[Annotated[str, Meta(pattern=r"^[^=\x00]+$")], Text]


class Table(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One table of the config."""


class Registry(Table, frozen=True):
    paths: Texts = ()
    exclude: Texts = ()
    strict: bool = False


class HostRules(Table, frozen=True):
    """How a run shares its host with others."""

    lease_timeout: Seconds = 3600
    busy_memory_mb: Annotated[int, Meta(ge=0)] = 2048
    busy_wait: Seconds = 60
    reserved_ports: tuple[tuple[Port, Port], ...] = ((10000, 29999),)
    secrets: Texts = ()


class Suite(HostRules, frozen=True):
    backend: str | None = None
    nightly: bool = False
    devices: Count | None = None
    jobs_per_device: Count = 1
    jobs: Count | None = None
    allow_cpu: bool = False
    python: Text = "python3"
    cwd: Text = "."
    args: Texts = ()
    env: Environment = {}
    timeout: Limit | None = None
    continue_on_error: bool = False
    kill_on_failure: bool = False
    enable_retry: bool = False
    max_attempts: Count = 2
    retry_wait_seconds: Seconds = 60
    retry_timeout_increase: Seconds = 600
    retry_on: Texts = (r"^(AssertionError|Failed|TimeoutError):",)
    retry_never: Texts = (
        r"^(SyntaxError|ImportError|ModuleNotFoundError|MemoryError):",
        r"(?i)out ?of ?memory",
    )
    private_tmp: bool = True
    exclusive: Texts = ()
    locks: dict[str, Texts] = {}
    setup: Texts = ()
    setup_timeout: Limit = 3600
    preload: Texts = ()
    preload_exclude: Texts = ()
    fast_exit: bool = False

    def __post_init__(self) -> None:
        for pattern in (*self.retry_on, *self.retry_never):
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(f"the retry pattern {pattern!r} is malformed: {error}") from error


class EstTimes(Table, frozen=True):
    repo: str | None = None
    workflow: str = "PR Test"
    branch: str = "main"
    event: str = "schedule"
    max_runs: Count = 20
    jobs: Texts = ()
    skip_jobs: Texts = ("check-changes", "*health*")
    max_wait: Seconds = 900
    window: Count = 10
    min_samples: Count = 3
    min_change: Seconds = 0
    min_change_seconds: Seconds = 0
    parts: Count = 2


class Settings(Table, frozen=True):
    """The whole file."""

    registry: Registry = Registry()
    defaults: Suite = Suite()
    suites: dict[str, Suite] = {}
    est_times: EstTimes = EstTimes()

    def suite(self, name: str) -> Suite:
        return self.suites.get(name, self.defaults)


class Config(Struct, frozen=True):
    root: Path
    settings: Settings = Settings()
    file: Path | None = None
