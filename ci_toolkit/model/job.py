"""What to run, apart from how it runs."""

import sys
from enum import Enum, auto

from msgspec import Struct, json

from ci_toolkit.model.config import HostRules


class Device(Struct, frozen=True):
    #: What the visibility variable calls it.
    id: str
    #: What its host-wide lease is called: the same for every runner that can reach it.
    key: str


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


class Evidence(Enum):
    """What a step is judged by, beside its exit status."""

    NONE = auto()
    PROBE = auto()
    #: A JUnit file, which the step writes where its arguments say REPORT.
    JUNIT = auto()


REPORT = "<report>"
#: Tells a helper which devices its step holds.
HELD_DEVICES_VARIABLE = "CI_TOOLKIT_HELD_DEVICES"
#: Shell statements that set a step's folder and variables again, after a login profile has run.
RESTORE_VARIABLE = "CI_TOOLKIT_RESTORE"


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
    evidence: Evidence = Evidence.NONE
    private_tmp: bool = False
    warm: WarmStart | None = None
    #: A process of ours that stands in for work done elsewhere, and may give its own verdict.
    helper: bool = False
    #: It only prepares, so its failure is the environment's.
    prepares: bool = False
    #: A pipeline's stage: build, run or verify.
    stage: str = ""
    #: The command as a person would type it, where that is not `argv`.
    shown: str = ""


def helper_command(module: str, action: str, order: Struct) -> tuple[str, ...]:
    """The `argv` of a helper step. -P, so that nothing in the user's folder shadows our imports."""
    return (sys.executable, "-P", "-m", module, action, json.encode(order).decode())


class Retry(Struct, frozen=True):
    max_attempts: int
    wait: float
    on: tuple[str, ...]
    never: tuple[str, ...]


class OnFailure(Enum):
    """What a job's failure does to the others."""

    CONTINUE = auto()
    STOP = auto()
    KILL = auto()


class Cell(Struct, frozen=True):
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


class Job(Struct, frozen=True, kw_only=True):
    id: str
    est_time: float
    steps: tuple[Step, ...] = ()
    file: str = ""
    suite: str = ""
    backend: str = ""
    #: Why it does not run.
    skip: str | None = None
    #: Host-wide names that it holds from its first step to its last.
    locks: tuple[str, ...] = ()
    exclusive: bool = False
    retry: Retry | None = None
    on_failure: OnFailure = OnFailure.CONTINUE
    #: The command that runs this job alone.
    rerun: str = ""
    cell: Cell | None = None

    @property
    def build_steps(self) -> int:
        """How many steps must pass before it counts as built."""
        return max((n + 1 for n, step in enumerate(self.steps) if step.stage == "build"), default=0)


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
