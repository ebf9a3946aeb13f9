"""What to run, apart from how it runs."""

import sys
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct, json
from msgspec.structs import replace

from ci_toolkit.model.config import HostRules, RunsTests, Suite
from ci_toolkit.model.memory import Packing
from ci_toolkit.model.result import Reason, Result, Run, StepResult

if TYPE_CHECKING:
    from ci_toolkit.model.coordination import Coordinator, JobControl
    from ci_toolkit.model.events import Caches, Observer
else:
    Caches = Coordinator = JobControl = Observer = Any  # Those modules import this one.


class Device(Struct, frozen=True):
    #: What the visibility variable calls it.
    id: str
    #: What its host-wide lease is called: the same for every runner that can reach it.
    key: str
    #: What a run calls its lease if it has no vendor tool to tell it the key.
    alias: str = ""
    #: The model and the memory are looked up only for packing.
    model: str = ""
    memory_mb: float = 0
    #: Whether it reports how much of its memory is in use.
    measurable: bool = False


class Pool(Struct, frozen=True):
    """Devices of one backend, or, with no backend, plain slots that take no lease."""

    name: str
    devices: tuple[Device, ...]
    backend: str | None = None
    #: A job's devices must be one aligned block of neighbours.
    aligned: bool = False
    #: The ids come from discovery, not from a flag or variable.
    discovered: bool = False
    #: How many devices discovery found.
    on_host: int = 0
    #: What went wrong with the vendor's tool, if it is installed and did not answer.
    failure: str = ""
    #: The ids come from our own flag, and so count as the vendor's tool does.
    given: bool = False
    #: Ids that were asked for, and that discovery did not find.
    absent: tuple[str, ...] = ()

    @classmethod
    def of_slots(cls, name: str, count: int) -> "Pool":
        return cls(name, tuple(Device(str(n), f"{name}-{n}") for n in range(count)))


class WarmStart(Struct, frozen=True):
    """The parent that a step is forked from. Steps with equal values share one."""

    python: str
    modules: tuple[str, ...]
    cwd: str
    env: tuple[tuple[str, str], ...]
    fast_exit: bool = False
    trace: str = ""
    #: The words that come before `python`, as for uv.
    launcher: tuple[str, ...] = ()


ARTIFACTS_VARIABLE = "CI_ARTIFACT_DIR"
#: Tells a helper which devices its step holds.
HELD_DEVICES_VARIABLE = "CI_TOOLKIT_HELD_DEVICES"


class Step(Struct, frozen=True, kw_only=True):
    name: str
    argv: tuple[str, ...]
    cwd: str
    timeout: float
    pool: str
    #: How many of the pool's devices it holds.
    width: int = 1
    #: How many such steps may share a device.
    seats: int = 1
    est_time: float = 0
    #: Set on top of the inherited environment.
    env: dict[str, str] = {}
    #: The step is judged by the report of a probe, and not only by its exit status.
    probed: bool = False
    private_tmp: bool = False
    warm: WarmStart | None = None
    #: A process of ours that stands in for work done elsewhere, and may give its own verdict.
    helper: bool = False
    #: The step only prepares, so its failure is the environment's.
    prepares: bool = False
    #: Steps of one stage also write to a log of that stage.
    stage: str = ""
    #: The command as a person would type it, where that is not `argv`.
    shown: str = ""
    #: Where the step sees the root, if that is not where we do.
    workspace: str | None = None
    #: Tests that it defines and does not run make it fail. With None, only those that cannot run.
    fail_on_unrun: bool | None = False
    #: Tests that the user named. It is empty if one of them does not run.
    named_tests: tuple[str, ...] = ()
    #: How many of its processes need devices and ports of their own, as xdist's workers do.
    shares: int = 1
    #: The step reads our standard input.
    interactive: bool = False
    #: With any value, each attempt gets a folder for artifacts. Files that match are copied there.
    artifacts: tuple[str, ...] | None = None
    #: Commands that run after the step, however it ends, and before its leases are given up.
    after_each: tuple["Step", ...] = ()
    #: For a set-up command: a name for the variables that it exports.
    exports: str = ""
    #: The names of the exports that it gets, in order.
    imports: tuple[str, ...] = ()
    #: The step shares its devices by memory, and only within its run. `seats` is then 1.
    packing: Packing | None = None
    #: Where its Python processes record what they use, as the tracer's variable gives it.
    trace: str = ""
    #: The step starts the tracer itself, as a lane's worker does.
    traces_itself: bool = False
    #: The step gets its tests from a coordinator, which reports them and decides what runs again.
    worker: bool = False
    #: The step reports for the workers. It takes no worker's place, and shares any device it has.
    controller: bool = False
    #: The ids of the only devices that it may have, and of those that it should do without.
    only: tuple[str, ...] = ()
    avoids: tuple[str, ...] = ()
    #: Its tests must be seen to use its devices.
    needs_proof: bool = False


def exporting(commands: Sequence[Step]) -> list[Step]:
    """Set-up commands, each of which gets what those before it export."""
    names = [repr((step.argv, step.cwd, sorted(step.env.items()))) for step in commands]
    return [
        replace(step, exports=names[n], imports=tuple(names[:n])) for n, step in enumerate(commands)
    ]


def helper_command(module: str, action: str, given: Struct) -> tuple[str, ...]:
    """The `argv` of a helper step. -P, so that nothing in the user's folder shadows our imports."""
    return (sys.executable, "-P", "-m", module, action, json.encode(given).decode())


class Retry(Struct, frozen=True):
    max_attempts: int
    wait: float
    on: tuple[str, ...]
    never: tuple[str, ...]
    #: Our own time limit is retried too.
    timeouts: bool = False

    @classmethod
    def of(cls, table: RunsTests) -> "Retry | None":
        timeouts = isinstance(table, Suite) and table.retry_timeouts
        patterns = table.retry_on, table.retry_never
        retry = cls(table.max_attempts, table.retry_wait_seconds, *patterns, timeouts)
        return retry if table.enable_retry else None


class OnFailure(Enum):
    """What a job's failure does to the others."""

    CONTINUE = auto()
    STOP = auto()
    KILL = auto()


class Group(Struct, frozen=True):
    """At most `limit` jobs of this name may be under way at once."""

    name: str
    limit: int
    #: A job gives up its place when it starts a step after this many. None means when it ends.
    steps: int | None = None


class Hooks:
    """What a kind of work adds to the run of one job. These defaults add nothing."""

    def prepare(self) -> None:
        """Called once, before the job's first step. It may raise HostError."""

    def variables(self, step: Step, own: Mapping[str, str]) -> dict[str, str]:
        """More variables for a step, given those that name its devices or come from `step.env`."""
        return {}

    def can_wait(self, steps_left: Sequence[Step]) -> bool:
        """Whether the next step should let the steps of all other jobs go first."""
        return False

    def first_line(self, step: Step) -> str | None:
        """A line for the log, before a step's output."""
        return None

    def last_line(self, result: StepResult, devices: Sequence[str]) -> str | None:
        """A line for the log, after a step's output."""
        return None

    def complete(self, result: Result) -> Result:
        """The result with the kind's own fields. It also gets the result of a pending job."""
        return result

    def close(self, wait: bool) -> None:
        """Called when the run ends, if `prepare` was. After a signal it must not wait."""


class Job(Struct, frozen=True, kw_only=True):
    id: str
    est_time: float
    steps: tuple[Step, ...] = ()
    file: str = ""
    suite: str = ""
    backend: str = ""
    #: Why it does not run.
    skip: Reason | None = None
    #: Host-wide names that it holds from its first step to its last.
    locks: tuple[str, ...] = ()
    exclusive: bool = False
    retry: Retry | None = None
    on_failure: OnFailure = OnFailure.CONTINUE
    #: The command that runs this job alone.
    rerun: str = ""
    #: The job runs only some of its file's tests.
    narrowed: bool = False
    #: The jobs that it waits for. If one of them does not get far enough, it is cancelled.
    after: tuple[str, ...] = ()
    #: How many of its steps must pass before the jobs that wait for it start. None means all.
    awaited_steps: int | None = None
    group: Group | None = None
    hooks: Hooks = Hooks()
    #: Shown by --dry-run, and kept in its result.
    notes: tuple[str, ...] = ()


class Cell(Struct, frozen=True):
    """One example of a pipeline, for one arch and one mode."""

    example: str
    arch: str
    mode: str
    #: Made before its first step, and removed after a pass unless it is to be kept.
    build_folder: str | None = None
    keep: bool = False
    #: The cells whose builds it waits for.
    after: tuple[str, ...] = ()
    #: The most cells of its mode that may be building, or built and waiting to run.
    ahead: int = 0
    #: Checks wait for the other cells' builds while the disk has more bytes free than this.
    defer_checks_above: int | None = None

    def applied_to(self, job: Job) -> Job:
        """The job in the cell's place among the others."""
        built = max((n + 1 for n, step in enumerate(job.steps) if step.stage == "build"), default=0)
        group = Group(self.mode, self.ahead, built) if self.ahead else None
        return replace(job, after=self.after, awaited_steps=built, group=group)


IfAllSkipped = Literal["pass", "warn", "fail"]


class Work(Struct, frozen=True, kw_only=True):
    """All that one run is to do."""

    name: str
    kind: str = "suite"
    title: str = ""
    #: Tests' files are named from here in the results.
    root: str = "."
    #: In the order in which they should start.
    jobs: tuple[Job, ...]
    pools: tuple[Pool, ...]
    #: Run one after another before the first job. A failure among them ends the run.
    setup: tuple[Job, ...] = ()
    rules: HostRules = HostRules()
    #: The most steps that may run at once.
    limit: int | None = None
    part: str = "1/1"
    plan: str = ""
    planned: dict[str, tuple[str, ...]] = {}
    #: What the plan should tell the user.
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    commit: str = ""
    #: What it means for the run if every job that ran skipped itself.
    if_all_skipped: IfAllSkipped = "warn"
    #: Patterns for the tests whose failure is not red.
    quarantine: tuple[str, ...] = ()
    #: The console ends with the block that the scrapers of SGLang and TokenSpeed read.
    summary_block: bool = False
    #: Why it has no job, where that needs saying.
    why_empty: str = ""
    #: Runs in place of `jobs`, which then only say what is planned.
    coordinator: Callable[[JobControl], Coordinator] | None = None
    #: A failure stops the other jobs only once there have been this many.
    max_fail: int = 1
    observer: Observer | None = None
    #: Checks all the results together, given their folder and a way to print a line.
    conclude: Callable[[Run, Path, Callable[[str], None]], Run] | None = None
    caches: Caches | None = None
    #: Failures that gather on a device are tried there and on another, to see if it is bad.
    tries_devices: bool = False
    #: The URLs that its commands build from variables. Their logins are secrets.
    urls: tuple[str, ...] = ()
    #: The user has left some of its tests out, in another way than by `part`.
    narrowed: bool = False
