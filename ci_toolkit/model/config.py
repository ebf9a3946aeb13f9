"""The keys of ci.toml, with their types and defaults. docs/config.md says what each does."""

import re
from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime
from fnmatch import fnmatchcase
from functools import reduce
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, convert, field
from msgspec.structs import asdict

A_YEAR = 365 * 24 * 3600

Count = Annotated[int, Meta(ge=1, le=4096)]
Megabytes = Annotated[float, Meta(gt=0, le=1e9)]
Seconds = Annotated[float, Meta(ge=0, le=A_YEAR)]
Limit = Annotated[float, Meta(gt=0, le=A_YEAR)]
Port = Annotated[int, Meta(ge=0, le=65535)]
Text = Annotated[str, Meta(pattern=r"^[^\x00]*$")]
Texts = tuple[Text, ...]
Event = Literal["push", "pull_request", "merge_group", "schedule", "workflow_dispatch"]
ReuseMode = Literal["off", "exact", "traced"]
Steps = tuple[dict[str, Any], ...]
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


def combined_rules(rules: Sequence[HostRules]) -> HostRules:
    """Rules that satisfy each of several suites in one run."""
    if not rules:
        return HostRules()
    memory_limits = [rule.busy_memory_mb for rule in rules]
    return HostRules(
        lease_timeout=max(rule.lease_timeout for rule in rules),
        busy_memory_mb=max(memory_limits) if all(memory_limits) else 0,
        busy_wait=max(rule.busy_wait for rule in rules),
        reserved_ports=tuple({ports for rule in rules for ports in rule.reserved_ports}),
        secrets=tuple({name for rule in rules for name in rule.secrets}),
    )


class Runnable(HostRules, frozen=True):
    """The keys that suites, lanes and pipelines share."""

    env: Environment = {}
    allow_cpu: bool = False
    private_tmp: bool = True
    paths: Texts = ()
    runs_on: Texts = ("ubuntu-latest",)
    timeout_minutes: Count | None = None


class Staged(Runnable, frozen=True, kw_only=True):
    """With the keys that say when the workflow runs it. As keywords, they move no public field."""

    needs: Texts = ()
    events: tuple[Event, ...] | None = None
    pr_label: Text | None = None
    max_parallel: Count | None = None
    before: Steps = ()
    after: Steps = ()


_RETRY_ON = (r"^(AssertionError|Failed|TimeoutError):",)
_RETRY_NEVER = (
    r"^(SyntaxError|ImportError|ModuleNotFoundError|MemoryError):",
    r"(?i)out ?of ?memory",
)


# The order of these fields is public, so a new one goes to the end.
class Suite(Staged, frozen=True):
    backend: str | None = None
    container: str | None = None
    parts: Count | None = None
    target_time: Text | Limit | None = None
    devices_per_host: Count = 1
    nightly: bool = False
    devices: Count | None = None
    jobs_per_device: Count = 1
    jobs: Count | None = None
    python: Text = "python3"
    cwd: Text = "."
    args: Texts = ()
    timeout: Limit | None = None
    continue_on_error: bool = False
    kill_on_failure: bool = False
    enable_retry: bool = False
    max_attempts: Count = 2
    retry_wait_seconds: Seconds = 60
    retry_timeout_increase: Seconds = 600
    retry_on: Texts = _RETRY_ON
    retry_never: Texts = _RETRY_NEVER
    exclusive: Texts = ()
    locks: dict[str, Texts] = {}
    setup: Texts = ()
    setup_timeout: Limit = 3600
    preload: Texts = ()
    preload_exclude: Texts = ()
    fast_exit: bool = False
    fail_on_unrun: bool = False
    exit_wait: Seconds = 120
    files: Texts = ()
    est_time: Seconds = 60
    launch: Literal["auto", "script", "pytest"] = "auto"
    durations: Text | None = None
    retry_timeouts: bool = False
    summary_block: bool = False
    warmup: Texts = ()
    after_each: Texts = ()
    artifacts: Texts = ()
    pack_by_memory: bool = False
    memory_mb: dict[str, Megabytes] = {}
    device_memory_mb: Megabytes = 16_000
    max_sharers: Count | None = None
    reuse: ReuseMode = "off"
    max_fail: Count | None = None

    def __post_init__(self) -> None:
        _check_patterns((*self.retry_on, *self.retry_never))


class SuiteGlob(Suite, frozen=True):
    """A table whose name is a glob. Several may apply to one suite, so its own keys are kept."""

    own: dict[str, Any] = {}


def is_suite_glob(name: str) -> bool:
    return "*" in name or "?" in name


def layered(base: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """`own` on top of `base`. Tables merge key by key; lists and values replace."""
    merged = dict(base)
    for key, value in own.items():
        both_tables = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = layered(merged[key], value) if both_tables else value
    return merged


def _check_patterns(patterns: Texts) -> None:
    for pattern in patterns:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"the pattern {pattern!r} is malformed: {error}") from error


class Uv(Table, frozen=True):
    package: Text | None = None
    frozen: bool = False
    groups: Texts = ()
    extras: Texts = ()
    pins: Texts = field(default=(), name="with")


class Sync(Table, frozen=True):
    groups: Texts = ()
    extras: Texts = ()
    no_install: Texts = ()


class Locked(Table, frozen=True):
    package: Text = "torch"
    variant: Text = "+cpu"
    lock_file: Text = "uv.lock"
    index: Text | None = None
    extra_indexes: Texts = ()
    index_strategy: Text | None = None


#: CUDA and HIP keep these errors until the process ends, so every later call fails too.
_DEVICE_FAULTS = (
    r"(?i)illegal memory access|device-side assert|launch failure|misaligned address",
    r"(?i)illegal instruction was encountered|uncorrectable ECC error|memory access fault",
    r"(?i)(cuda|hip)_?error_?(illegal|launch_?(fail|timeout)|assert|misaligned|ecc)",
    r"HSA_STATUS_ERROR_(EXCEPTION|MEMORY_(FAULT|APERTURE))",
)


class Lane(Staged, frozen=True):
    extends: str | None = None
    template: bool = False
    cwd: Text = "."
    tests: Texts = ()
    markers: Text | None = None
    ignore: Texts = ()
    args: Texts = ()
    timeout: Limit = 1800
    python: Text | None = None
    uv: Uv | None = None
    sync: Sync | None = None
    locked: Locked | None = None
    host_setup: Texts = ()
    setup: Texts = ()
    setup_timeout: Limit = 3600
    container: str | None = None
    backend: str | None = None
    devices: Count | Literal["all"] | None = None
    parts: Count | None = None
    durations: Text = ".test_durations"
    python_files: Texts = ("test_*.py", "*_test.py")
    fail_on_unrun: bool = False
    exit_wait: Seconds = 120
    spread: bool = False
    jobs: Count | None = None
    test_timeout: Limit | None = None
    restart_on: Texts = _DEVICE_FAULTS
    enable_retry: bool = False
    max_attempts: Count = 2
    retry_wait_seconds: Seconds = 60
    retry_on: Texts = _RETRY_ON
    retry_never: Texts = _RETRY_NEVER
    exclusive: Texts = ()
    locks: dict[str, Texts] = {}
    artifacts: Texts = ()
    reuse: ReuseMode = "off"

    def __post_init__(self) -> None:
        _check_patterns((*self.retry_on, *self.retry_never, *self.restart_on))


class Quarantine(Table, frozen=True):
    test: Annotated[str, Meta(pattern=r"^[^\x00\t]+$")]
    reason: Text
    until: date | None = None

    def has_expired(self) -> bool:
        """By UTC, so that all hosts agree."""
        return self.until is not None and self.until < datetime.now(UTC).date()


Size = Annotated[str, Meta(pattern=r"^[0-9]+[bkmgBKMG]?$")]


class Container(Table, frozen=True):
    preset: Literal["tpu", "gpu", "rocm", "npu", "none"] | None = None
    backend: str | None = None
    image: Text | None = None
    pull: Literal["missing", "always", "never"] = "missing"
    dockerfile: Text | None = None
    build_args: Environment = {}
    devices: Texts = ()
    gpus: bool = False
    shm_size: Size | None = None
    memory: Size | None = None
    memlock: Annotated[int, Meta(ge=-1)] = 0
    cap_add: Texts = ()
    group_add: Texts = ()
    stop_timeout: Annotated[int, Meta(ge=0)] = 5
    network: Text | None = None
    user: Text | None = None
    source: Text = "/workspace-src"
    workspace: Text = "/workspace"
    mounts: Texts = ()
    caches: Texts = ()
    env: Environment = {}
    secrets: Texts = ()
    setup: Texts = ()
    device_wait: Seconds = 30
    lock_file: Text = ""
    context: Text | None = None
    include: Texts = ()
    exclude: Texts = ()


class PipelineStep(Table, frozen=True):
    kind: Literal["cmake", "make", "build", "run", "package_run", "verify", "skip"]
    command: Text = ""
    env: Environment = {}
    timeout: Limit | None = None
    device: bool | None = None
    modes: Texts | None = None

    def __post_init__(self) -> None:
        if self.kind != "skip" and not self.command.strip():
            raise ValueError(f"a {self.kind} step needs a command")


class Example(Table, frozen=True):
    """An example's own file."""

    archs: Texts | None = None
    modes: Texts | None = None
    steps: tuple[PipelineStep, ...] | None = None
    env: Environment = {}
    after: Texts = ()
    in_source: bool = False
    keep_artifacts: bool = False
    est_time: Seconds = 30


class Pipeline(Staged, frozen=True):
    examples: Texts = ()
    example_file: Text = "example.toml"
    archs: Annotated[Texts, Meta(min_length=1)] = ("native",)
    modes: Annotated[Texts, Meta(min_length=1)] = ("cpu",)
    steps: tuple[PipelineStep, ...] = ()
    shell: Annotated[Texts, Meta(min_length=1)] = ("sh", "-c")
    device_commands: Texts = (r"^\./", r"^msprof ", r"mssanitizer")
    jobs: Count | None = None
    cpu_run_slots: Count | None = None
    build_ahead: Count | None = None
    timeout: Limit = 1800
    cpu_run_timeout: Limit = 300
    build_timeout: Limit = 1800
    keep_artifacts: bool = False
    parts: Count | None = None
    container: str | None = None
    setup: Texts = ()
    setup_timeout: Limit = 3600
    reuse: ReuseMode = "off"
    max_fail: Count | None = None

    def __post_init__(self) -> None:
        _check_patterns(self.device_commands)


class BundleFile(Table, frozen=True):
    source: Text | None = field(default=None, name="from")
    to: Text | None = None
    content: Text | None = None
    exclude: Texts = ()
    template: bool = False
    follow_links: bool | None = None
    variants: Texts = ()

    def __post_init__(self) -> None:
        if (self.source is None) == (self.content is None) or not (self.source or self.to):
            raise ValueError("give either `from`, or `content` with `to`")


class Bundle(Table, frozen=True):
    files: tuple[BundleFile, ...] = ()
    exclude: Texts = ()
    follow_links: bool = False
    variant: str = "all"
    values: dict[str, Text] = {}


class Cloud(Table, frozen=True):
    bundle: str | None = None
    provider: Literal["qdc", "local"] = "qdc"
    devices: Texts = ()
    title: Text = "{name} on {device}"
    hide_tests: Texts = ()
    hide_logs: Texts = ()
    skip_logs: Texts = ("*.mp4",)
    secrets: Texts = ()
    job_name: Text = "ci-toolkit tests"
    app_name: Text = "ci-toolkit"
    framework: Literal["appium", "bash", "powershell"] = "appium"
    entry_script: Text | None = None
    parameters: Texts = ("WifiEnabled",)
    python: Text = "python3"
    max_active_jobs: Count = 5
    capacity_wait: Seconds = 1800
    capacity_poll: Limit = 60
    job_timeout: Limit = 3600
    poll: Limit = 30
    log_wait: Seconds = 600
    no_logs_wait: Seconds = 180
    call_timeout: Limit = 120
    transfer_timeout: Limit = 3600
    retries: Count = 10
    retry_wait: Seconds = 5
    paths: Texts = ()
    runs_on: Texts = ("ubuntu-latest",)
    timeout_minutes: Count | None = None
    needs: Texts = ()
    events: tuple[Event, ...] | None = None
    pr_label: Text | None = None
    max_parallel: Count | None = None
    before: Steps = ()
    after: Steps = ()


class Slurm(Table, frozen=True):
    partition: Text | None = None
    account: Text | None = None
    gres: Text | None = None
    time: Text | None = None
    array_limit: Count | None = None
    args: Texts = ()
    chunks: Count | None = None
    resubmits: Annotated[int, Meta(ge=0)] = 2
    poll: Limit = 15


class Workflow(Table, frozen=True):
    name: Text = "PR Test"
    file: Text = ".github/workflows/ci-toolkit.yml"
    branches: Texts = ("main",)
    pull_requests: bool = True
    schedule: Texts = ()
    suites: Texts | None = None
    lanes: Texts | None = None
    pipelines: Texts | None = None
    runs_on: Texts = ("ubuntu-latest",)
    before: Steps = ()
    after: Steps = ()
    cloud: Texts = ()
    install: Text | None = None
    merge_queue: bool = False
    label_prefix: Text | None = None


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


class Reuse(Table, frozen=True):
    ignore: Texts = ()
    inputs: dict[str, Texts] = {}
    ignore_env: Texts = ()
    max_age: Seconds = 604_800


class Settings(Table, frozen=True):
    """The whole file."""

    registry: Registry = Registry()
    defaults: Suite = Suite()
    suites: dict[str, Suite] = {}
    lanes: dict[str, Lane] = {}
    containers: dict[str, Container] = {}
    pipelines: dict[str, Pipeline] = {}
    bundles: dict[str, Bundle] = {}
    cloud: dict[str, Cloud] = {}
    slurm: Slurm = Slurm()
    est_times: EstTimes = EstTimes()
    workflow: Workflow = Workflow()
    quarantine: tuple[Quarantine, ...] = ()
    reuse: Reuse = Reuse()

    def suite(self, name: str) -> Suite:
        if name in self.suites:
            return self.suites[name]
        globs = [
            table.own
            for pattern, table in self.suites.items()
            if isinstance(table, SuiteGlob) and name and fnmatchcase(name, pattern)
        ]
        return (
            convert(reduce(layered, globs, asdict(self.defaults)), Suite)
            if globs
            else self.defaults
        )


class Config(Struct, frozen=True):
    root: Path
    settings: Settings = Settings()
    file: Path | None = None
    #: From --durations-file, which wins over every `durations` key.
    durations: Path | None = None


def task_name(name: str) -> str:
    """What a suite, lane or the like is called under invoke. nox has _ for each -."""
    return re.sub(r"[\W_]", "-", name)
