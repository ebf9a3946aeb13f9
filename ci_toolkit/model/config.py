"""The keys of ci.toml, with their types, defaults and meanings.

The string under each key goes into the JSON Schema and into docs/config.md, which `nox -s docs`
writes. It may end with "Default: …", where the value itself would not say what happens.
"""

import re
from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime
from fnmatch import fnmatchcase
from functools import reduce
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, convert, field
from msgspec.structs import asdict

from ci_toolkit.model.errors import named
from ci_toolkit.model.failure_patterns import DEVICE_FAULTS, OUT_OF_MEMORY

A_YEAR = 365 * 24 * 3600
_NEVER_RETRIED = (r"^(SyntaxError|ImportError|ModuleNotFoundError|MemoryError):", *OUT_OF_MEMORY)

Count = Annotated[int, Meta(ge=1, le=4096)]
Seconds = Annotated[float, Meta(ge=0, le=A_YEAR)]
Limit = Annotated[float, Meta(gt=0, le=A_YEAR)]
Text = Annotated[str, Meta(pattern=r"^[^\x00]*$")]
Texts = tuple[Text, ...]
Event = Literal["push", "pull_request", "merge_group", "schedule", "workflow_dispatch"]
ReuseMode = Literal["off", "exact", "traced"]
Steps = tuple[dict[str, Any], ...]
Megabytes = Annotated[float, Meta(gt=0, le=1e9)]
Port = Annotated[int, Meta(ge=0, le=65535)]
Environment = dict[Annotated[str, Meta(pattern=r"^[^=\x00]+$")], Text]


class Table(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One table of the config."""


class Registry(Table, frozen=True):
    paths: Texts = ()
    """The folders, files or globs to scan for marker calls. Each must match something. Default: all
    that git does not ignore"""
    exclude: Texts = ()
    """Globs for the files that are not scanned."""
    strict: bool = False
    """Make a test file with no marker call an error."""


class WorkflowJob(Table, frozen=True):
    """The keys of everything that gets a job in the workflow."""

    paths: Texts = ()
    """Globs for the files that matter to it. `--changed-since` and the workflow skip it if none of
    them has changed."""
    runs_on: Texts = ("ubuntu-latest",)
    """The labels of the runner for the workflow's job."""
    forks: Literal["fail", "skip"] = "fail"
    """What follows if the workflow's job is withheld from a fork's pull request. With `skip`, it is
    not due, and `ci-passed` can pass."""
    timeout_minutes: Count | None = None
    """The time limit of the workflow's job. Default: a lane's own limits added up, or else 360"""
    needs: Texts = ()
    """Names or globs of the earlier stages. The workflow's job runs only if none of them has
    failed."""
    events: tuple[Event, ...] | None = None
    """The GitHub events on which the workflow's job is due. Default: all events"""
    pr_label: Text | None = None
    """For a pull request, the workflow's job is due only if it has this label."""
    max_parallel: Count | None = None
    """The most parts that the workflow runs at once."""
    before: Steps = ()
    """Workflow steps to run before the tests, each as a table."""
    after: Steps = ()
    """Workflow steps to run after the tests, each as a table."""


class HostRules(WorkflowJob, frozen=True):
    """The keys that say how a run shares its host with others."""

    lease_timeout: Seconds = 3600
    """How long to wait for a device or lock that another run holds."""
    busy_memory_mb: Annotated[int, Meta(ge=0)] = 2048
    """A device with more memory than this in use is waited for. 0 turns the check off."""
    busy_wait: Seconds = 60
    """How long to wait for a device whose memory is in use, before the run goes on without it."""
    reserved_ports: tuple[tuple[Port, Port], ...] = ((10000, 29999),)
    """Ranges of ports that are never given to a job."""
    secrets: Texts = ()
    """The names of further variables to mask, beside those that are masked by default."""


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
    """Variables to set. They override inherited ones, except those that name a job's devices."""
    allow_cpu: bool = False
    """Run on the CPU if the host has no accelerator."""
    private_tmp: bool = True
    """Give each job a `TMPDIR` of its own."""
    container: str | None = None
    """Run the tests or steps in this container."""
    parts: Count | None = None
    """The number of parts that `plan` and the workflow make. Default: 1"""
    setup_timeout: Limit = 3600
    """The time limit for each set-up command, and for each of a suite's `warmup` and
    `after_each`."""
    reuse: ReuseMode = "off"
    """Skip the files or cells whose stored pass still holds. A pipeline has no `traced`."""
    compile_cache: bool | None = None
    """Keep compiled code for later runs. Default: that of JAX, Triton and Inductor, except in a
    pipeline. `true` adds ccache."""

    @property
    def keeps_compiled(self) -> bool:
        return isinstance(self, RunsTests) if self.compile_cache is None else self.compile_cache


class RunsTests(Runnable, frozen=True):
    """The keys that suites and lanes share."""

    cwd: Text = "."
    """The folder in which the tests run. A lane's paths are relative to it."""
    args: Texts = ()
    """Further arguments, for each of a suite's files or for a lane's pytest."""
    enable_retry: bool = False
    """Run a failed file or test again in a new process, if `retry_on` and `retry_never` allow
    it."""
    max_attempts: Count = 2
    """The most attempts when retry is on, counting the first."""
    retry_wait_seconds: Seconds = 60
    """The pause before a retry."""
    retry_on: Texts = (r"^(AssertionError|Failed|TimeoutError):",)
    """Regular expressions for `Kind: message`. A failure is retried only if it matches one.
    Default: assertions and `TimeoutError`"""
    retry_never: Texts = _NEVER_RETRIED
    """Regular expressions for the failures that are never retried. They win over `retry_on`.
    Default: syntax and import errors, and out-of-memory"""
    exclusive: Texts = ()
    """Globs for the files that get the host to themselves."""
    locks: dict[str, Texts] = {}
    """Named locks, each with the globs of the files that hold it. Those files never overlap."""
    fail_on_unrun: bool | None = None
    """With `true`, fail if any test did not run or every test skipped. With `false`, only warn.
    Default: fail if a test cannot run, or if a whole run on an accelerator skipped every test"""
    exit_wait: Seconds = 120
    """How long a process may take to exit once its tests have ended. 0 means no limit."""
    artifacts: Texts = ()
    """Globs for the files to keep with the results."""

    def __post_init__(self) -> None:
        _check_patterns((*self.retry_on, *self.retry_never))


class Suite(RunsTests, frozen=True):
    backend: str | None = None
    """The backend to run, where the suite is registered under several. The flag is `--device`."""
    target_time: Text | Limit | None = None
    """Make the fewest parts that each end within this time, such as `"20m"`."""
    devices_per_host: Count = 1
    """The devices that each host has, for the calculation of `target_time`."""
    nightly: bool = False
    """Run the nightly files instead of the others."""
    devices: Count | None = None
    """The devices that each file gets. Setting it lets files run side by side. Default: all, one
    file at a time"""
    jobs_per_device: Count = 1
    """The number of files that may share a device."""
    jobs: Count | None = None
    """The most files of this suite that run at once. Default: on the CPU 1, or the cores if
    `devices` is set"""
    python: Text = "python3"
    """The interpreter that runs the files. A bare name is looked up on `PATH`."""
    timeout: Limit | None = None
    """The time limit for each file. Default: 1800, or twice the estimate if that is more"""
    continue_on_error: bool = False
    """Go on starting files after one has failed."""
    kill_on_failure: bool = False
    """End the running files when one fails, instead of letting them finish."""
    retry_timeout_increase: Seconds = 600
    """Time that is added to each file's limit when retry is on."""
    setup: Texts = ()
    """Shell commands that run once, before the first file. They see no device."""
    preload: Texts = ()
    """Modules to import once, in a process from which each file is forked."""
    preload_exclude: Texts = ()
    """Globs for the files that start in a new interpreter even with `preload`."""
    fast_exit: bool = False
    """With `preload`, skip the teardown of modules when a file ends."""
    files: Texts = ()
    """Folders, files or globs. The test files there that have no marker call join the suite."""
    est_time: Seconds = 60
    """The estimate for each file that joins through `files`."""
    launch: Literal["auto", "script", "pytest"] = "auto"
    """Force files to start as scripts or under pytest."""
    durations: Text | None = None
    """A committed file of measured times, which replace the estimates."""
    retry_timeouts: bool = False
    """When retry is on, also retry a file that reached its time limit."""
    summary_block: bool = False
    """End with the `Test Summary` block of SGLang's and TokenSpeed's runners. `--suite` turns it on
    too."""
    warmup: Texts = ()
    """Shell commands that run once, before the first file, with all the devices."""
    after_each: Texts = ()
    """Shell commands that run after each attempt at a file, on its devices."""
    pack_by_memory: bool = False
    """Let files share a device while their measured memory fits."""
    memory_mb: dict[str, Megabytes] = {}
    """Globs, each with the megabytes that its files need. They replace the measured figures."""
    device_memory_mb: Megabytes = 16_000
    """The size that packing assumes for a device that does not report its own."""
    max_sharers: Count | None = None
    """The most files that packing puts on one device. Default: `jobs_per_device` if that is set, or
    else the cores"""
    max_fail: Count | None = None
    """Start no more files after this many failures, whatever `continue_on_error` says."""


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
    """The workspace member to run in, as `--package`."""
    frozen: bool = False
    """Use the lock file as it is, as `--frozen`."""
    groups: Texts = ()
    """Dependency groups, each as `--group`."""
    extras: Texts = ()
    """Extras, each as `--extra`."""
    pins: Texts = field(default=(), name="with")
    """Further requirements, each as `--with`."""


class Sync(Table, frozen=True):
    groups: Texts = ()
    """Dependency groups, each as `--group`."""
    extras: Texts = ()
    """Extras, each as `--extra`."""
    no_install: Texts = ()
    """Packages to leave out, each as `--no-install-package`."""


class Locked(Table, frozen=True):
    package: Text = "torch"
    """The package to install."""
    variant: Text = "+cpu"
    """The local version that its entry in the lock file ends with."""
    lock_file: Text = "uv.lock"
    """The lock file that gives the version."""
    index: Text | None = None
    """The index that has this variant. It may contain `${NAME}`."""
    extra_indexes: Texts = ()
    """Further indexes, for its dependencies. They may contain `${NAME}`."""
    index_strategy: Text | None = None
    """uv's `--index-strategy`."""


class Lane(RunsTests, frozen=True):
    extends: str | None = None
    """Another lane, whose keys this one starts from. Tables merge, and lists replace."""
    template: bool = False
    """The lane exists only to be extended, so it gets no session, task or workflow job."""
    tests: Texts = ()
    """The paths to give to pytest."""
    markers: Text | None = None
    """An expression for pytest's `-m`."""
    ignore: Texts = ()
    """Paths for pytest's `--ignore`."""
    timeout: Limit = 1800
    """The time limit for all of the lane's tests."""
    python: Text | None = None
    """The interpreter that runs pytest. Default: `python3`, or `uv run` if `uv` is set"""
    uv: Uv | None = None
    """Start pytest through `uv run`, with these options."""
    sync: Sync | None = None
    """Run `uv sync` first, with these options."""
    locked: Locked | None = None
    """Install one package in the variant that the lock file has, such as torch for the CPU."""
    host_setup: Texts = ()
    """Shell commands that run first, on the host, in the root."""
    setup: Texts = ()
    """Shell commands that run before pytest, in the same place as pytest."""
    backend: str | None = None
    """The kind of device to lease. Default: the container's, or else what the host has"""
    devices: Count | Literal["all"] | None = None
    """The devices to lease. With `spread`, it is the number for each worker."""
    durations: Text = ".test_durations"
    """A committed file of measured times, which balances the parts."""
    python_files: Texts = ("test_*.py", "*_test.py")
    """Globs for the names of test files, used to balance the parts. Default: those of pytest's
    config"""
    spread: bool = False
    """Keep a pytest worker on each device, and share the tests out among them."""
    jobs: Count | None = None
    """With `spread`, the most workers. With 1, that worker has all devices unless `devices` is set.
    Default: one for each device or core"""
    test_timeout: Limit | None = None
    """The time limit for each test."""
    restart_on: Texts = DEVICE_FAULTS
    """Regular expressions for `Kind: message`. After such an exception, a worker is
    replaced. Default: the lasting faults of CUDA and HIP"""
    split_files: bool = False
    """With `spread`, cut a file that is longer than a part between the parts, by test."""
    pack_by_memory: bool = False
    """With `spread`, let several workers share each device, as `-n auto` does."""
    jobs_per_device: Count | None = None
    """With `spread`, the most workers that share a device."""
    device_marks: dict[Annotated[str, Meta(pattern=r"^\w+$")], Count] = {}
    """With `spread`, the project's own pytest marks, each with the devices that its tests need."""
    preload: Texts | None = None
    """With `spread`, more modules to import in the process from which workers are forked. An empty
    list starts every worker cold. Default: the libraries that the tests import"""
    preload_exclude: Texts = ()
    """With `spread`, globs for the files whose workers start cold."""

    def __post_init__(self) -> None:
        _check_patterns((*self.retry_on, *self.retry_never, *self.restart_on))

    @property
    def width(self) -> int:
        """The devices for each worker, or the fewest with which an ordinary lane can run."""
        return self.devices if isinstance(self.devices, int) else 1

    @property
    def is_by_test(self) -> bool:
        """Whether its keys ask for its tests to be given out one by one."""
        return bool(self.spread or self.test_timeout or self.enable_retry or self.reuse != "off")

    @property
    def needs_devices(self) -> bool:
        return self.backend != "cpu" and bool(self.devices or self.backend)


class Quarantine(Table, frozen=True):
    test: Annotated[str, Meta(pattern=r"^[^\x00\t]+$")]
    """A test's id, or the class, file or folder that holds it. `*` and `?` are wildcards."""
    reason: Text
    """Why its failures are excused."""
    until: date | None = None
    """The last day, in UTC, on which the entry counts."""

    def has_expired(self) -> bool:
        """By UTC, so that all hosts agree."""
        return self.until is not None and self.until < datetime.now(UTC).date()


Size = Annotated[str, Meta(pattern=r"^[0-9]+[bkmgBKMG]?$")]


class Container(Table, frozen=True):
    preset: Literal["tpu", "gpu", "rocm", "npu", "none"] | None = None
    """The values to start from. Default: its name, if that is a preset"""
    backend: str | None = None
    """The kind of device that it gets."""
    image: Text | None = None
    """The image to run. It may contain `${NAME}`."""
    pull: Literal["missing", "always", "never"] = "missing"
    """When to pull the image."""
    dockerfile: Text | None = None
    """A Dockerfile to build, if there is no `image`."""
    build_args: Environment = {}
    """Arguments for the image's build. The presets' Dockerfiles take `BASE` and `PACKAGES`."""
    devices: Texts = ()
    """Device nodes, each as `HOST[:INSIDE]`. The word `leased` stands for the nodes of the leased
    devices."""
    gpus: bool = False
    """Request the leased NVIDIA GPUs from the engine."""
    shm_size: Size | None = None
    """The size of `/dev/shm`, such as `"32g"`."""
    memory: Size | None = None
    """The memory limit, such as `"64g"`."""
    memlock: Annotated[int, Meta(ge=-1)] = 0
    """The limit on locked memory, in bytes. -1 means no limit, and 0 keeps the engine's default."""
    cap_add: Texts = ()
    """Capabilities to add."""
    group_add: Texts = ()
    """Groups to add the user to."""
    stop_timeout: Annotated[int, Meta(ge=0)] = 5
    """The time from SIGTERM to SIGKILL, when the tests reach their limit."""
    network: Text | None = None
    """The network to join, as for `docker run --network`."""
    user: Text | None = None
    """The user to run as, as for `docker run --user`."""
    source: Text = "/workspace-src"
    """Where the checkout is mounted, read-only."""
    workspace: Text = "/workspace"
    """Where the checkout is copied to. The tests run there."""
    mounts: Texts = ()
    """Bind mounts, each as `HOST[:INSIDE[:ro]]`."""
    caches: Texts = ()
    """Bind mounts for caches. A missing host folder is created, writable for all users. One that
    exists keeps its mode."""
    env: Environment = {}
    """Variables to set in the container."""
    secrets: Texts = ()
    """The names of variables that are passed in from the host, and masked in logs."""
    setup: Texts = ()
    """Shell commands that run first in the container."""
    device_wait: Seconds = 30
    """How long to wait for a foreign process that has a device node open."""
    lock_file: Text = ""
    """A vendor's lock file on the host, which is removed before the start if no process holds
    it."""
    context: Text | None = None
    """The folder that the image is built from. Default: the Dockerfile's folder"""
    include: Texts = ()
    """Globs for the files that are copied to the workspace in any case."""
    exclude: Texts = ()
    """Globs for further files that are not copied to the workspace."""


class PipelineStep(Table, frozen=True):
    kind: Literal["cmake", "make", "build", "run", "package_run", "verify", "skip"]
    """What the step does. It decides the step's stage, pool and time limit."""
    command: Text = ""
    """A shell command, in which `{arch}`, `{mode}`, `{source}` and `{build}` are filled in. For
    `skip`, it is the reason."""
    env: Environment = {}
    """Variables to set for this step."""
    timeout: Limit | None = None
    """The step's own time limit. Default: that of its kind"""
    device: bool | None = None
    """Whether the step holds a device, in a device mode. Default: by its kind and
    `device_commands`"""
    modes: Texts | None = None
    """The modes in which the step runs. Default: all"""

    def __post_init__(self) -> None:
        if self.kind != "skip" and not self.command.strip():
            raise ValueError(f"a {self.kind} step needs a command")


class Example(Table, frozen=True):
    """An example's own file."""

    archs: Texts | None = None
    """The archs that the example supports. Its other cells are skipped. Default: all"""
    modes: Texts | None = None
    """The modes that the example supports. Its other cells are skipped. Default: all"""
    steps: tuple[PipelineStep, ...] | None = None
    """Steps that replace the pipeline's."""
    env: Environment = {}
    """Variables to set for all of its steps."""
    after: Texts = ()
    """Other examples, whose builds it waits for."""
    in_source: bool = False
    """Build in the example's own folder, one cell at a time."""
    keep_artifacts: bool = False
    """Keep its build folders after a pass."""
    est_time: Seconds = 30
    """The estimate for each of its cells, which balances the parts."""


class Pipeline(Runnable, frozen=True):
    examples: Texts = ()
    """Globs for the examples' folders. Each must match one."""
    example_file: Text = "example.toml"
    """The name of the optional file in which an example has its own settings."""
    archs: Annotated[Texts, Meta(min_length=1)] = ("native",)
    """The values of `{arch}`. Each example is built for each."""
    modes: Annotated[Texts, Meta(min_length=1)] = ("cpu",)
    """The values of `{mode}`: `cpu`, `sim`, or the name of a backend."""
    steps: tuple[PipelineStep, ...] = ()
    """The steps of each cell, in order."""
    shell: Annotated[Texts, Meta(min_length=1)] = ("sh", "-c")
    """The POSIX shell that runs each command, with its arguments."""
    device_commands: Texts = (r"^\./", r"^msprof ", r"mssanitizer")
    """Regular expressions. In a device mode, a build or check whose command matches one holds a
    device too."""
    jobs: Count | None = None
    """The most builds and checks at once. With 1, only one step of any kind runs at a time.
    Default: the cores"""
    cpu_run_slots: Count | None = None
    """The most runs at once that need no device. Default: as `jobs`"""
    build_ahead: Count | None = None
    """The most cells of a mode that are building or waiting to run. Default: `jobs`, plus 8 for
    each device or run slot (20 while no times are known)"""
    timeout: Limit = 1800
    """The time limit for a step on a device or in the simulator."""
    cpu_run_timeout: Limit = 300
    """The time limit for a run in `cpu` mode."""
    build_timeout: Limit = 1800
    """The time limit for a build or a check."""
    keep_artifacts: bool = False
    """Keep the build folders of the cells that pass."""
    setup: Texts = ()
    """Shell commands that run before the first step. In a container, they run before every step."""
    max_fail: Count | None = None
    """Start no more steps after this many cells have failed."""
    durations: Text | None = None
    """A committed file of measured step times, which orders the cells and balances the parts."""

    def __post_init__(self) -> None:
        _check_patterns(self.device_commands)


class BundleFile(Table, frozen=True):
    source: Text | None = field(default=None, name="from")
    """A file, folder or glob to pack. Give either this or `content`."""
    to: Text | None = None
    """Its path in the bundle. Default: as in `from`"""
    content: Text | None = None
    """The text of a file to create at `to`."""
    exclude: Texts = ()
    """Globs for the files to leave out."""
    template: bool = False
    """Fill in each `<<KEY>>` in the file's text."""
    follow_links: bool | None = None
    """Pack what links point to, instead of the links. Default: as the bundle's"""
    variants: Texts = ()
    """The variants of the bundle that have this entry. Default: all"""

    def __post_init__(self) -> None:
        if (self.source is None) == (self.content is None) or not (self.source or self.to):
            raise ValueError("give either `from`, or `content` with `to`")


class Bundle(Table, frozen=True):
    files: tuple[BundleFile, ...] = ()
    """What the bundle holds."""
    exclude: Texts = ()
    """Globs for the files to leave out of every entry."""
    follow_links: bool = False
    """Pack what links point to, instead of the links. Such a link may leave its folder."""
    variant: str = "all"
    """The variant to pack when `--test` is not given."""
    values: dict[str, Text] = {}
    """The value of each `<<KEY>>`, unless `--set` gives one."""


class Cloud(WorkflowJob, frozen=True):
    bundle: str | None = None
    """The bundle to upload. Default: the one of the same name"""
    provider: Literal["qdc", "local"] = "qdc"
    """`qdc` is Qualcomm Device Cloud, and `local` runs the bundle on this host."""
    devices: Texts = ()
    """The devices to run on, side by side."""
    title: Text = "{name} on {device}"
    """The heading of the summary."""
    hide_tests: Texts = ()
    """Text or globs, as for `-k`. The report leaves these tests out, unless they fail."""
    hide_logs: Texts = ()
    """Globs for the logs that the report leaves out."""
    skip_logs: Texts = ("*.mp4",)
    """Globs for the logs that are not downloaded."""
    secrets: Texts = ()
    """The names of variables to mask, beside `QDC_API_KEY`."""
    job_name: Text = "ci-toolkit tests"
    """The job's name in QDC."""
    app_name: Text = "ci-toolkit"
    """The name under which the client identifies itself to QDC."""
    framework: Literal["appium", "bash", "powershell"] = "appium"
    """QDC's test framework."""
    entry_script: Text | None = None
    """The script that QDC starts, for the frameworks that need one."""
    parameters: Texts = ("WifiEnabled",)
    """The names of QDC's job parameters to set."""
    python: Text = "python3"
    """The interpreter for the `local` provider."""
    max_active_jobs: Count = 5
    """A job is submitted once the account has fewer active jobs than this."""
    capacity_wait: Seconds = 1800
    """How long to wait for the active jobs to drop. The job is then submitted anyway."""
    capacity_poll: Limit = 60
    """The pause between two counts of the active jobs."""
    job_timeout: Limit = 3600
    """The time limit for the remote job, after which it is aborted."""
    poll: Limit = 30
    """The pause between two queries of the job's state."""
    log_wait: Seconds = 600
    """How long to wait for the logs of a job that has ended."""
    no_logs_wait: Seconds = 180
    """How long the service must report no logs before that is believed."""
    call_timeout: Limit = 120
    """The time limit for one call to the service."""
    transfer_timeout: Limit = 3600
    """The time limit for one upload or download."""
    retries: Count = 10
    """The most tries at a call that fails for a temporary reason."""
    retry_wait: Seconds = 5
    """The first pause before a call is tried again. It doubles each time."""


class Slurm(Table, frozen=True):
    partition: Text | None = None
    """The partition to submit to."""
    account: Text | None = None
    """The account to charge."""
    gres: Text | None = None
    """The generic resources of each task. `""` asks for none. Default: `gpu:N` for a GPU backend"""
    time: Text | None = None
    """The time limit of each task, in Slurm's format. Default: from the estimates"""
    array_limit: Count | None = None
    """The most tasks of an array that run at once."""
    args: Texts = ()
    """Further arguments for `sbatch`."""
    chunks: Count | None = None
    """The number of tasks to split the work into. Default: four for each that can run at once"""
    resubmits: Annotated[int, Meta(ge=0)] = 2
    """How often a lost task is submitted again."""
    poll: Limit = 15
    """The longest pause between two calls of `squeue`."""


class Workflow(Table, frozen=True):
    name: Text = "PR Test"
    """The workflow's name."""
    file: Text = ".github/workflows/ci-toolkit.yml"
    """Where the workflow is written."""
    branches: Texts = ("main",)
    """The branches on which a push starts it."""
    pull_requests: bool = True
    """Start it for pull requests."""
    schedule: Texts = ()
    """Cron expressions for scheduled runs."""
    suites: Texts | None = None
    """Names or globs of the suites that get a job. Default: all"""
    lanes: Texts | None = None
    """Names or globs of the lanes that get a job. Default: all"""
    pipelines: Texts | None = None
    """Names or globs of the pipelines that get a job. Default: all"""
    runs_on: Texts = ("ubuntu-latest",)
    """The labels of the runner for the plan, merge, `ci-passed` and weekly jobs."""
    before: Steps = ()
    """Steps that follow the checkout in every job, each as a table."""
    after: Steps = ()
    """Steps that end every test job, each as a table."""
    cloud: Texts = ()
    """Names or globs of the cloud jobs that get a job."""
    install: Text | None = None
    """The requirement that pip installs on a runner that lacks the toolkit."""
    merge_queue: bool = False
    """Start it for GitHub's merge queue too."""
    label_prefix: Text | None = None
    """The labels of a pull request that start with this select a suite's files, as `--labels`
    does."""


class EstTimes(Table, frozen=True):
    repo: str | None = None
    """The GitHub repository whose logs are read, as `OWNER/NAME`. Default: the `origin` remote"""
    workflow: str = "PR Test"
    """The name or file of the workflow whose runs are read."""
    branch: str = "main"
    """The branch whose runs are read."""
    event: str = "schedule"
    """Only runs that this event started are read."""
    max_runs: Count = 20
    """The most runs to read, counting only those with a usable job."""
    jobs: Texts = ()
    """Globs for further jobs to read, beside those that are named after a suite."""
    skip_jobs: Texts = ("check-changes", "*health*")
    """Globs for the jobs that are never read."""
    max_wait: Seconds = 900
    """The longest wait for the end of a rate limit."""
    window: Count = 10
    """How many of a file's newest passing times make its median."""
    min_samples: Count = 3
    """An estimate stays as it is if its file has fewer times than this."""
    min_change: Seconds = 0
    """An estimate stays as it is if it would change by fewer percent than this."""
    min_change_seconds: Seconds = 0
    """An estimate stays as it is if it would change by fewer seconds than this."""
    parts: Count = 2
    """The number of parts for which the report shows the gain in balance."""


class Reuse(Table, frozen=True):
    ignore: Texts = ()
    """Globs for the files that matter only to a test that read them. Without `traced`, this holds
    only for those that git ignores."""
    inputs: dict[str, Texts] = {}
    """With `traced`, globs for files, each with the globs of the test files to which they
    matter."""
    ignore_env: Texts = ()
    """Globs for further variables whose values do not affect a pass."""
    max_age: Seconds = 604_800
    """How long a stored pass counts."""


class Backend(Table, frozen=True):
    like: Literal["cuda", "amd", "rocm", "npu", "xpu", "tpu", "musa", "mlx"] | None = None
    """Its devices are found, hidden and passed to containers as this backend's are. Default: by
    `<NAME>_VISIBLE_DEVICES`"""


class Settings(Table, frozen=True):
    """The whole file."""

    registry: Registry = Registry()
    """Where to look for test files with marker calls."""
    defaults: Suite = Suite()
    """The settings that all suites start from."""
    suites: dict[str, Suite] = {}
    """The settings of each suite. A name may be a glob."""
    lanes: dict[str, Lane] = {}
    """Each lane is one pytest invocation."""
    containers: dict[str, Container] = {}
    """The containers that suites, lanes and pipelines may run in."""
    pipelines: dict[str, Pipeline] = {}
    """Each pipeline builds, runs and verifies compiled examples."""
    bundles: dict[str, Bundle] = {}
    """Each bundle is a zip file for a device cloud."""
    cloud: dict[str, Cloud] = {}
    """Each cloud job runs a bundle on rented devices."""
    slurm: Slurm = Slurm()
    """How `--slurm` submits work."""
    est_times: EstTimes = EstTimes()
    """How `update-est-times` finds and uses measured times."""
    workflow: Workflow = Workflow()
    """The GitHub workflow that `ci-toolkit workflow` writes."""
    quarantine: tuple[Quarantine, ...] = ()
    """Tests whose failures do not make a run red."""
    reuse: Reuse = Reuse()
    """When a stored pass still holds."""
    backends: dict[str, Backend] = {}
    """The backends that the toolkit does not know, each by the name that its markers use."""

    def vendor(self, backend: str) -> str:
        """The backend whose rules its devices follow."""
        return self.backends.get(backend, Backend()).like or backend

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
    #: The keys that are written in each suite, lane and pipeline, by names such as `lanes.unit`.
    written: dict[str, tuple[str, ...]] = {}

    def container_of(self, table: Runnable) -> Container | None:
        name = table.container
        return named("container", name, self.settings.containers) if name else None


def task_name(name: str) -> str:
    """What a suite, lane or the like is called under invoke. nox has _ for each -."""
    return re.sub(r"[\W_]", "-", name)
