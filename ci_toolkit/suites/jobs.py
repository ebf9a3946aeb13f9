"""Builds the jobs and pools that run a plan's registered files."""

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from ci_toolkit.devices.host_limits import cpu_count
from ci_toolkit.devices.pools import DevicePools
from ci_toolkit.devices.vendors import to_be_proven
from ci_toolkit.history import Key
from ci_toolkit.inside import START_SCRIPT
from ci_toolkit.inside.probing.settings import ProbeSettings
from ci_toolkit.model.config import Container, Suite, combined_rules
from ci_toolkit.model.errors import InputError, named
from ci_toolkit.model.item import Item
from ci_toolkit.model.job import (
    Group,
    Job,
    OnFailure,
    Pool,
    Retry,
    Step,
    WarmStart,
    Work,
    exporting,
)
from ci_toolkit.model.memory import MemoryProfile
from ci_toolkit.plan import RunPlan
from ci_toolkit.plan.order import longest_first
from ci_toolkit.repo.git import head_commit
from ci_toolkit.repo.globs import file_matcher
from ci_toolkit.repo.paths import interpreter, slug
from ci_toolkit.repo.pytest_config import PytestConfigs
from ci_toolkit.shell import failing_before_tee
from ci_toolkit.suites.items import SuiteFiles
from ci_toolkit.suites.launch import Narrowing, Rerun, launch_mode

if TYPE_CHECKING:
    from ci_toolkit.services.containers.steps import ContainerRunner

DEFAULT_TIMEOUT = 1800


class Host(Struct, frozen=True):
    """Where the files are to run."""

    root: Path
    pools: DevicePools
    containers: Mapping[str, Container] = {}
    #: Flags that a rerun of one file needs too.
    rerun_flags: Sequence[str] = ()
    #: For every file, after its suite's `args`.
    arguments: Sequence[str] = ()
    interactive: bool = False
    quarantine: tuple[str, ...] = ()
    #: What the history knows about the files' memory.
    figures: Mapping[Key, Sequence[MemoryProfile]] = {}
    #: Gives a step's `trace`, from its suite and a name for the step.
    trace_of: Callable[[str, str], str] = lambda suite, name: ""


class SuiteJobs:
    """Orders a part's files for this host, and then builds their jobs."""

    def __init__(self, files: SuiteFiles, suites: Mapping[str, Suite], host: Host) -> None:
        self._files = files
        self._suites = suites
        self._host = host
        self._builders: dict[tuple[str, str], _JobBuilder] = {}

    def order(self, items: Sequence[Item]) -> list[str]:
        pools = self._pools(items)
        drafts = [self._draft_job(item, pools[-1]) for item in items]
        return [job.id for job in longest_first(drafts, pools, self._limit())]

    def work(self, plan: RunPlan, notes: Sequence[str] = ()) -> Work:
        pools = self._pools(plan.items)
        jobs = tuple(self._job(item, pools[-1]) for item in plan.items)
        builders = self._builders.values()
        return Work(
            name=self._files.name,
            root=str(self._host.root),
            jobs=jobs,
            pools=pools,
            setup=_each_once([builder.setup() for builder in builders]),
            rules=combined_rules([builder.suite for builder in builders]),
            limit=self._limit(),
            part=plan.part,
            plan=plan.partition.fingerprint,
            planned=plan.planned,
            commit=head_commit(self._host.root),
            if_all_skipped="fail" if any(b.suite.fail_on_unrun for b in builders) else "warn",
            quarantine=self._host.quarantine,
            summary_block=any(suite.summary_block for suite in self._suites.values()),
            max_fail=max((suite.max_fail or 1 for suite in self._suites.values()), default=1),
            why_empty=self._files.why_none,
            tries_devices=self._files.times == 1 and not self._host.interactive,
            notes=(*self._files.notes, *notes),
            warnings=(*self._files.warnings, *self._host.pools.warnings, *_tight_limits(jobs)),
        )

    def _pools(self, items: Sequence[Item]) -> tuple[Pool, ...]:
        """The run's pools, with the CPU's last. A suite that is all skipped gets no device."""
        builders = [self._builder(item) for item in items if not item.skip]
        # The pool of a suite that packs knows more about the same devices, so it wins.
        builders.sort(key=lambda builder: builder.suite.pack_by_memory)
        devices = {builder.pool.name: builder.pool for builder in builders if builder.pool}
        slots = max((builder.cpu_slots for builder in builders), default=1)
        return (*devices.values(), Pool.of_slots("cpu", slots))

    def _limit(self) -> int | None:
        limits = [builder.suite.jobs or 0 for builder in self._builders.values()]
        return max(limits) if limits and all(limits) else None

    def _builder(self, item: Item) -> "_JobBuilder":
        key = (item.suite, item.backend)
        if key not in self._builders:
            self._builders[key] = _JobBuilder(*key, self._suites[item.suite], self._host)
        return self._builders[key]

    def _draft_job(self, item: Item, cpu: Pool) -> Job:
        job = item.bare_job(item.path)
        if item.skip:
            return job
        builder = self._builder(item)
        # The run's own limit is the highest of its suites', so a lower one needs a group.
        if builder.suite.jobs and builder.suite.jobs != self._limit():
            job = replace(job, group=Group(item.suite, builder.suite.jobs))
        return builder.with_needs(job, item.step_times[0], cpu)

    def _job(self, item: Item, cpu: Pool) -> Job:
        which = []
        if item.path in self._files.ambiguous:
            which = [*(["--suite", item.suite] if item.suite else []), "--device", item.backend]
        asked = Narrowing(self._files.tests.get(item.path, ()), self._host.arguments)
        rerun = Rerun(
            item.path, [*which, *self._host.rerun_flags], asked, self._suites[item.suite].secrets
        )
        narrowed = any(asked) or self._host.interactive or self._files.times > 1
        job = replace(
            self._draft_job(item, cpu), rerun=rerun.command(), hooks=rerun, narrowed=narrowed
        )
        return job if item.skip else self._builder(item).with_command(job, asked)


class _JobBuilder:
    """Knows how one suite's files run on this host."""

    def __init__(self, name: str, backend: str, suite: Suite, host: Host) -> None:
        self.name, self.suite, self._root, self._host = name, suite, host.root, host
        self.pool = host.pools.devices(
            backend, suite.devices, suite.allow_cpu, f"suite {name}" if name else "this file"
        )
        self._packings = None
        if self.pool and suite.pack_by_memory:
            from ci_toolkit.suites.packing import Packings

            unread = "only files with a declared memory_mb share there, within {size:g} MB"
            self.pool = host.pools.with_sizes(backend, suite.device_memory_mb, unread)
            self._packings = Packings(suite, host.root, host.figures)
        self.cpu_slots = 1 if self.pool else suite.jobs or (cpu_count() if suite.devices else 1)
        self._deviceless = {**suite.env, **host.pools.hidden(backend)}
        self._env = suite.env if self.pool else self._deviceless
        self._cwd = os.path.normpath(host.root / suite.cwd)
        if not os.path.isdir(self._cwd):
            raise InputError(f"suite {name}: cwd {suite.cwd!r} is not a folder in {host.root}.")
        self._python = interpreter(suite.python, host.root, suite.env, bool(suite.setup))
        self._imports: tuple[str, ...] = ()
        self._setup = exporting(
            [self._shell("setup", line, self._deviceless) for line in suite.setup]
        )
        self._imports = tuple(step.exports for step in self._setup)
        self._container = self._container_runner(backend, host)
        self._pytest_configs = PytestConfigs(host.root)
        self._locks = {lock: file_matcher(globs) for lock, globs in suite.locks.items()}
        self._exclusive = file_matcher(suite.exclusive)
        self._cold = file_matcher(suite.preload_exclude)
        env = {"PYTHONUNBUFFERED": os.environ.get("PYTHONUNBUFFERED", "1"), **self._env}
        self._warm = WarmStart(
            self._python,
            suite.preload,
            self._cwd,
            tuple(sorted(env.items())),
            suite.fast_exit,
            host.trace_of(name, name),
        )

    def with_needs(self, job: Job, seconds: float, cpu: Pool) -> Job:
        """The job with the pools, locks and times that the scheduler needs, and no command yet."""
        suite, key = self.suite, Key(job.file, job.suite, job.backend)
        if self.pool:
            width = suite.devices or len(self.pool.devices)
        else:
            width = 1 if suite.devices or suite.jobs else len(cpu.devices)
        extra_time = suite.retry_timeout_increase if suite.enable_retry else 0
        step = Step(
            name="test",
            argv=(),
            cwd=self._cwd,
            timeout=time_limit(suite, job.est_time) + extra_time,
            pool=(self.pool or cpu).name,
            width=width,
            seats=suite.jobs_per_device if self.pool and not self._packings else 1,
            packing=self._packings.of(key) if self._packings else None,
            est_time=seconds,
        )
        locks = tuple(lock for lock, matches in self._locks.items() if matches(job.file))
        return replace(job, steps=(step,), locks=locks, exclusive=self._exclusive(job.file))

    def with_command(self, job: Job, asked: Narrowing) -> Job:
        suite = self.suite
        stop = OnFailure.KILL if suite.kill_on_failure else OnFailure.STOP
        return replace(
            job,
            steps=(self._step(job.steps[0], job, asked),),
            retry=Retry.of(suite),
            on_failure=OnFailure.CONTINUE
            if suite.continue_on_error and not suite.max_fail
            else stop,
        )

    def setup(self) -> list[Job]:
        def job(step: Step) -> Job:
            return Job(id=f"{step.name}: {step.shown}", est_time=0, steps=(step,), locks=("setup",))

        warmup = [self._shell("warmup", line, self._env) for line in self.suite.warmup]
        if pool := self.pool:
            warmup = [replace(step, pool=pool.name, width=len(pool.devices)) for step in warmup]
        images = [self._container.image_job()] if self._container else []
        return [*map(job, self._setup), *images, *map(job, warmup)]

    def _shell(self, name: str, line: str, env: dict[str, str]) -> Step:
        # after_each gets arguments, which follow the name of the shell.
        argv = ("sh", "-c", failing_before_tee(line), *([name] if name == "after_each" else []))
        limit = self.suite.setup_timeout
        return Step(
            name=name,
            argv=argv,
            cwd=self._cwd,
            env=env,
            timeout=limit,
            pool="cpu",
            shown=line,
            imports=self._imports,
            trace=self._host.trace_of(self.name, line),
        )

    def _container_runner(self, backend: str, host: Host) -> "ContainerRunner | None":
        suite = self.suite
        if not suite.container:
            return None
        from ci_toolkit.services.containers.steps import ContainerRunner

        container = named("container", suite.container, host.containers)
        self.suite = replace(suite, secrets=(*suite.secrets, *container.secrets))
        if suite.preload:
            host.pools.warnings.append(f"suite {self.name} runs in containers, so files run cold.")
        on_cpu = not self.pool and (suite.allow_cpu or backend == "cpu")
        return ContainerRunner(suite.container, container, host.root, self.pool, on_cpu)

    def _step(self, draft: Step, job: Job, asked: Narrowing) -> Step:
        suite, container, path = self.suite, self._container, f"{self._root}/{job.file}"
        with open(path, "rb") as source:
            mode = launch_mode(suite.launch, source.read(), asked)
        names = self._pytest_configs.names_for(job.file)
        top = container.path(str(self._root)) if container else self._root
        accelerator = to_be_proven(self.pool, suite.allow_cpu)
        settings = ProbeSettings(
            exit_wait=suite.exit_wait,
            classes=names.classes or (),
            functions=names.functions or (),
            only=tuple(asked.tests),
            arguments=tuple(asked.arguments) if mode == "script" else (),
            forced=suite.launch == "script",
            quarantine=tuple(f"{top}/{pattern}" for pattern in self._host.quarantine),
            data_name=slug(job.id),
            top=str(top),
            accelerator=accelerator,
            shares_device=bool(draft.packing),
        ).variable()
        step = replace(
            draft,
            probed=True,
            needs_proof=bool(accelerator),
            fail_on_unrun=suite.fail_on_unrun,
            named_tests=tuple(f"{job.file}::{test}" for test in asked.tests),
            interactive=self._host.interactive,
            artifacts=suite.artifacts,
            after_each=tuple(
                self._shell("after_each", line, self._env) for line in suite.after_each
            ),
        )
        arguments = (*suite.args, *asked.arguments)
        if container:
            start = (container.program(suite.python), container.start_script)
            argv = (*start, mode, container.path(path), *arguments)
            step = replace(step, argv=argv, env=suite.env | settings)
            return container.around(step, suite.secrets, suite.setup_timeout)
        return replace(
            step,
            argv=(self._python, START_SCRIPT, mode, path, *arguments),
            env=self._env | settings,
            imports=self._imports,
            trace=self._host.trace_of(self.name, job.id),
            private_tmp=suite.private_tmp and "TMPDIR" not in suite.env,
            warm=self._warm if suite.preload and not self._cold(job.file) else None,
        )


def time_limit(suite: Suite, est_time: float) -> float:
    return suite.timeout or max(DEFAULT_TIMEOUT, 2 * est_time)


def _each_once(by_suite: Sequence[Sequence[Job]]) -> tuple[Job, ...]:
    """Suites share a set-up command only if it has the same folder and variables too."""
    kept: list[Job] = []
    for jobs in by_suite:
        done = [replace(job.steps[0], imports=()) for job in kept]
        kept += (job for job in jobs if replace(job.steps[0], imports=()) not in done)
    # Each needs an id of its own, which names its log.
    seen: Counter[str] = Counter()
    for position, job in enumerate(kept):
        seen[job.id] += 1
        if seen[job.id] > 1:
            kept[position] = replace(job, id=f"{job.id} ({seen[job.id]})")
    return tuple(kept)


def _tight_limits(jobs: Sequence[Job]) -> list[str]:
    return [
        f"{job.id} is estimated at {job.est_time:g} s, but its time limit is {step.timeout:g} s."
        for job in jobs
        for step in job.steps
        if job.est_time > step.timeout
    ]
