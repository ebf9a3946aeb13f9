"""What happened. `Run` is the content of results.json."""

from collections import Counter
from collections.abc import Iterable
from datetime import datetime
from enum import StrEnum, auto
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import astuple

from ci_toolkit.model.memory import MemoryProfile
from ci_toolkit.model.test_ids import file_of

RESULTS_FORMAT = 1
#: The `part` of a run that was merged from parts.
MERGED = "merged"
#: The status of a timing that comes from a pass beside other files.
SHARED = "shared"
LONGEST_MESSAGE = 2000
#: A part's coverage data. GitHub leaves a name that starts with a dot out of an artifact.
COVERAGE_FILE = "coverage.sqlite"

Outcome = Literal["passed", "failed", "error", "skipped"]
#: What earlier runs say about a failure.
Known = Literal["new", "base", "flaky", "unknown"]
MOST_PRESSING_FIRST: tuple[Known, ...] = ("new", "unknown", "base", "flaky")


def timestamp(moment: datetime) -> str:
    """A time in UTC, as the results give it."""
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def device_label(pool: str, ids: Iterable[str]) -> str:
    return f"{pool} {','.join(ids)}"


class Status(StrEnum):
    PASSED = "passed"
    FLAKY = "flaky"
    QUARANTINED = "quarantined"
    SKIPPED = "skipped"
    FAILED = "failed"
    TIMEOUT = "timeout"
    EMPTY = "empty"
    ERROR = "error"
    CANCELLED = "cancelled"
    PENDING = "pending"
    REUSED = "reused"

    @property
    def green(self) -> bool:
        return self.succeeded or self in (Status.SKIPPED, Status.QUARANTINED, Status.REUSED)

    @property
    def succeeded(self) -> bool:
        """It ran to its end and passed, so its duration is a fair sample."""
        return self in (Status.PASSED, Status.FLAKY)

    @property
    def at_fault(self) -> bool:
        """Whether the job itself went wrong, and was not just cancelled."""
        return self in (Status.FAILED, Status.TIMEOUT, Status.EMPTY, Status.ERROR)

    @property
    def outcome(self) -> Outcome:
        """The nearest status that a single test can have."""
        if self.green:
            return "passed" if self.succeeded else "skipped"
        return "failed" if self.at_fault and self is not Status.ERROR else "error"


class Cause(StrEnum):
    """Why a job did not pass, or a run was cut short. Code branches on this, never on a reason."""

    DISABLED = auto()
    DISABLED_ON_RUNNER = auto()
    UNCHANGED = auto()
    UNSUPPORTED = auto()
    DESELECTED = auto()
    PASSED_BEFORE = auto()
    SKIPPED_ITSELF = auto()
    TESTS_FAILED = auto()
    EXCEPTION = auto()
    EXIT_STATUS = auto()
    CRASH = auto()
    UNFINISHED = auto()
    OUT_OF_MEMORY = auto()
    UNRUN_TESTS = auto()
    AFTER_EACH = auto()
    TIME_LIMIT = auto()
    NO_EXIT = auto()
    NO_TESTS = auto()
    NOT_STARTED = auto()
    SETUP_FAILED = auto()
    NO_DEVICE = auto()
    ENVIRONMENT = auto()
    TASK_LOST = auto()
    SIGNAL = auto()
    OTHER_JOB_FAILED = auto()
    DEPENDENCY_FAILED = auto()
    MISSING = auto()
    WRONG_USAGE = auto()
    OTHER = auto()

    @classmethod
    def _missing_(cls, value: object) -> "Cause":
        """A later version may add causes within the same format."""
        return cls.OTHER


class Reason(NamedTuple):
    """Why something is skipped or stopped, as a value and in words."""

    cause: Cause
    text: str


class Verdict(NamedTuple):
    status: Status
    #: None for a pass.
    cause: Cause | None
    reason: str


def verdict_of_skip(skip: Reason) -> Verdict:
    return Verdict(Status.REUSED if skip.cause is Cause.PASSED_BEFORE else Status.SKIPPED, *skip)


class Case(Struct, frozen=True, omit_defaults=True):
    """One test."""

    id: str
    status: Outcome
    duration_s: float = 0.0
    message: str = ""
    file: str = ""
    line: int = 0
    #: Its name in every kind of run: the path from the root, then pytest's names.
    test: str = ""
    #: It passed, but had failed before in this run.
    flaky: bool = False
    #: A quarantine entry names it, so its failure is not red.
    quarantined: bool = False
    #: The devices on which it failed, such as `cuda 1`. A flaky test has those of its failure.
    device: str = ""
    #: Failures that differ only in numbers, addresses and paths have the same signature.
    signature: str = ""
    known: Known | None = None
    #: For a failed assertion, the source that led to it, with one statement to a line.
    statements: str = ""
    #: Its job held an accelerator, and it allocated nothing there.
    off_device: bool = False

    @property
    def failing(self) -> bool:
        return self.status in ("failed", "error")

    @property
    def red(self) -> bool:
        return self.failing and not self.quarantined


class Counts(Struct, frozen=True):
    passed: int = 0
    failed: int = 0
    error: int = 0
    skipped: int = 0

    @classmethod
    def of(cls, cases: Iterable[Case]) -> "Counts":
        return cls(**Counter[str](case.status for case in cases))

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def __str__(self) -> str:
        tally = ((getattr(self, name), name) for name in self.__struct_fields__)
        return ", ".join(f"{count} {name}" for count, name in tally if count)


class StepResult(Struct, frozen=True, kw_only=True):
    name: str
    attempt: int
    status: Status
    reason: str
    exit_code: int | None
    start_s: float
    duration_s: float
    wait_s: float
    pool: str
    #: The pool's devices or slots that it held.
    slots: tuple[str, ...]
    seats: int = 1
    log: str
    stage: str = ""
    cause: Cause | None = None
    #: Set where another attempt followed. The last attempt's tests are in the Result.
    cases: tuple[Case, ...] = ()
    #: Under packing: whether another step was on its devices, and how much of each it booked.
    shared: bool = False
    portion: float = 1

    @property
    def verdict(self) -> Verdict:
        return Verdict(self.status, self.cause, self.reason)

    @property
    def device_s(self) -> float:
        return self.duration_s * len(self.slots) * self.portion / self.seats


class PartCoverage(Struct, frozen=True, kw_only=True):
    """What pytest-cov was asked for, in a part or a file that leaves the limit to the whole."""

    #: The data's file, from the results folder.
    data: str = COVERAGE_FILE
    limit: float = 0
    precision: int = 0
    #: Where the part saw the root. pytest's folder is named from there, and the rest from that.
    top: str
    cwd: str
    config: str
    #: The file or folder of each kind of report.
    reports: dict[str, str] = {}


class Result(Struct, frozen=True, kw_only=True):
    id: str
    file: str = ""
    suite: str = ""
    backend: str = ""
    status: Status
    reason: str = ""
    cause: Cause | None = None
    exit_code: int | None = None
    est_time: float = 0
    start_s: float | None = None
    duration_s: float = 0.0
    wait_s: float = 0.0
    devices: tuple[str, ...] = ()
    attempts: int = 0
    log: str | None = None
    rerun: str = ""
    counts: Counts = Counts()
    steps: tuple[StepResult, ...] = ()
    cases: tuple[Case, ...] = ()
    #: Tests that it defines, and that nothing ran.
    unrun: tuple[str, ...] = ()
    #: What else a reader should know, such as why it was not retried.
    notes: tuple[str, ...] = ()
    #: The planned job that it stands in for, if it is not in the plan itself.
    parent: str | None = None
    #: Only some of its tests were asked for, so it says nothing about the file as a whole.
    narrowed: bool = False
    #: The files that its attempts have left in their artifact folders.
    artifacts: tuple[str, ...] = ()
    #: What this run has learnt about its memory.
    memory: MemoryProfile | None = None
    failing_step: str | None = None
    example: str | None = None
    arch: str | None = None
    mode: str | None = None
    stage_logs: dict[str, str] = {}
    #: Set where the folder is still there.
    build_folder: str | None = None
    #: A cloud job's id at its provider, and the logs that it brought back.
    remote_id: str | None = None
    attachments: tuple[str, ...] = ()
    #: In a merged run, where it ran.
    part: str | None = None
    host: str | None = None
    run_id: str | None = None
    #: Its tests were scheduled one by one, so each of them is either in `cases` or in `unrun`.
    by_test: bool = False
    #: An ordinary lane ran all of its tests, and nothing but they went wrong.
    complete: bool = False
    #: A command that runs what ran before its first failure on that worker, and then the failure.
    replay: str = ""
    #: For a suite's file under a coverage limit. Its data is among its artifacts.
    coverage: PartCoverage | None = None
    #: The megabytes of device memory of its large tests. None for one that is no longer large.
    peaks: dict[str, float | None] = {}
    #: For a failure. If its tests differ, it has the most pressing of their values.
    known: Known | None = None
    #: The release of its interpreter, such as 3.12. A spread lane has that in its session.
    python: str = ""

    @property
    def verdict(self) -> Verdict:
        return Verdict(self.status, self.cause, self.reason)

    @property
    def planned_id(self) -> str:
        return self.parent or self.id

    @property
    def shared(self) -> bool:
        """Its last attempt was packed beside others, which may have slowed it."""
        return any(step.shared for step in (self.steps if self.by_test else self.steps[-1:]))

    @property
    def failed_on(self) -> str:
        """The devices of its last step that went wrong."""
        step = next((step for step in reversed(self.steps) if step.status.at_fault), None)
        return device_label(step.pool, step.slots) if step and self.devices else ""

    @property
    def lacked_devices(self) -> bool:
        """It is meant for an accelerator, and `allow_cpu` has let it run without one."""
        return bool(self.steps) and self.backend not in ("", "cpu", "sim") and not self.devices

    @property
    def measured_on(self) -> str:
        return "cpu" if self.lacked_devices else self.backend

    @property
    def timing_status(self) -> str:
        """Its status, unless its duration must be kept apart from those of ordinary passes."""
        if self.narrowed:
            return "narrowed"
        return SHARED if self.shared and self.status.succeeded else self.status.value

    def seconds_by_file(self) -> dict[str, float]:
        seconds: dict[str, float] = {}
        for case in self.cases:
            file = file_of(case.test)
            seconds[file] = seconds.get(file, 0) + case.duration_s
        return seconds

    def reported_cases(self) -> list[Case]:
        """Its tests, and the job itself where they do not tell its status."""
        cases = list(self.cases)
        if not cases or not (self.status.green or any(case.red for case in cases)):
            cases.append(Case(self.id, self.status.outcome, self.duration_s, self.reason))
        return cases


class TimeSplit(Struct, frozen=True):
    """What some time was spent on."""

    setup_s: float = 0
    #: Starting interpreters, importing and collecting.
    start_s: float = 0
    compile_s: float = 0
    tests_s: float = 0
    idle_s: float = 0

    def __add__(self, other: "TimeSplit") -> "TimeSplit":
        return TimeSplit(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def __mul__(self, factor: float) -> "TimeSplit":
        return TimeSplit(*(round(seconds * factor, 3) for seconds in astuple(self)))

    @property
    def total_s(self) -> float:
        return float(sum(astuple(self)))


class DeviceUse(Struct, frozen=True, omit_defaults=True):
    pool: str
    device: str
    busy_s: float
    idle_s: float
    #: Under packing: its size, and what was in use as (seconds, megabytes).
    memory_mb: float = 0
    memory: tuple[tuple[float, float], ...] = ()
    #: For an accelerator, the parts of `busy_s`.
    split: TimeSplit | None = None


class PytestSession(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What pytest said about the session of a spread lane. Paths are named from the root."""

    #: The paths and options that select its tests.
    selection: str = ""
    rootdir: str = "."
    python: str = ""
    junit: str = ""
    #: pytest-split's file of durations, if that plugin is installed.
    split_durations: str = ""
    coverage: PartCoverage | None = None
    #: With `split_files`, the tests of the whole lane, and whether the arguments left some out.
    collected: tuple[str, ...] | None = None
    narrowed: bool = False


class CacheUse(Struct, frozen=True):
    """The compile cache's size when the run ended, and what the run did with it."""

    size_mb: float
    added_mb: float
    #: The programs, kernels and graphs that were found, those that were compiled, and their time.
    hits: int = 0
    misses: int = 0
    compile_s: float = 0


class AcceleratorUse(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What is known about whether the devices of one backend ran the tests."""

    backend: str
    #: A framework initialised one, or its memory rose while a test held it.
    used: bool = False
    #: The builds of the frameworks that could see one, that could not, and that took the CPU.
    sees: tuple[str, ...] = ()
    blind: tuple[str, ...] = ()
    fell_back: tuple[str, ...] = ()
    #: The whole run fails if every test skipped.
    needs_a_test: bool = False


class Ties(Struct, frozen=True):
    """The names that pytest-dependency has for a part's tests, and those that the part lacked."""

    present: tuple[str, ...] = ()
    lacking: tuple[str, ...] = ()


class Run(Struct, frozen=True, kw_only=True):
    format: int = RESULTS_FORMAT
    name: str
    kind: str = "suite"
    title: str = ""
    part: str = "1/1"
    plan: str = ""
    run_id: str
    host: str = ""
    #: The checkout's commit, where git knows one.
    commit: str = ""
    planned: dict[str, tuple[str, ...]] = {}
    finished: bool = False
    passed: bool = False
    started: str
    duration_s: float = 0.0
    #: Why the run was cut short, if it was.
    reason: str = ""
    cause: Cause | None = None
    #: In a merged run, each way in which the parts do not add up.
    problems: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    lower_bound_s: float = 0.0
    device_use: tuple[DeviceUse, ...] = ()
    results: tuple[Result, ...] = ()
    pytest: PytestSession | None = None
    compile_cache: CacheUse | None = None
    #: How long the reused jobs took when they passed.
    spared_s: float = 0.0
    branch: str = ""
    #: The checkout had no change from `commit` when the run began.
    clean: bool = False
    pull_request: bool = False
    #: The model of each device that tells it, and the devices that were found to be bad. They are
    #: named as in `cuda 1`, and in a merged run each name begins with that of its part.
    models: dict[str, str] = {}
    set_aside: tuple[str, ...] = ()
    #: The user has left some of its tests out, in another way than by `part`.
    narrowed: bool = False
    #: One for each backend whose devices its tests held.
    accelerators: tuple[AcceleratorUse, ...] = ()
    ties: Ties | None = None
    #: The parts of `duration_s`. A merged run has those of its longest part.
    split: TimeSplit | None = None
