"""Builds the jobs and pools that run a choice of registered files."""

import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from ci_toolkit.devices.pools import DevicePools, cpu_count
from ci_toolkit.kinds.suites.choose import Chosen
from ci_toolkit.model.config import Container, Suite, combined_rules
from ci_toolkit.model.errors import InputError, named
from ci_toolkit.model.job import Evidence, Job, OnFailure, Pool, Retry, Step, WarmStart, Work
from ci_toolkit.model.registration import Registration
from ci_toolkit.registry.entry import needs_pytest
from ci_toolkit.registry.select import skip_reason
from ci_toolkit.repo.globs import file_matcher
from ci_toolkit.repo.paths import interpreter
from ci_toolkit.runner.host.supervisor import START_SCRIPT

DEFAULT_TIMEOUT = 1800
#: A suite's `args` are written for its scripts; these mean something else to pytest.
_PYTEST_SPELLING = {"-f": "-x", "--failfast": "-x"}


class Host(Struct, frozen=True):
    """Where the files are to run."""

    root: Path
    pools: DevicePools
    runner_label: str | None = None
    #: Flags that a rerun of one file needs too.
    rerun_flags: Sequence[str] = ()
    containers: Mapping[str, Container] = {}
    #: Why a suite need not run at all, by its name.
    untouched: Mapping[str, str | None] = {}


def suite_work(chosen: Chosen, ids: Sequence[str], suites: Mapping[str, Suite], host: Host) -> Work:
    """The work of running `ids`, each under the settings that `suites` gives its suite."""
    skips = {
        id: skip_reason(chosen.by_id[id], host.runner_label)
        or host.untouched.get(chosen.by_id[id].suite)
        for id in ids
    }
    live = [chosen.by_id[id] for id in ids if skips[id] is None]
    runners = {
        key: _SuiteRunner(*key, suites[key[0]], host)
        for key in dict.fromkeys((r.suite, r.backend) for r in live)
    }
    cpu = Pool.of_slots("cpu", max((r.cpu_slots for r in runners.values()), default=1))
    jobs = []
    for id in ids:
        file = chosen.by_id[id]
        job = Job(
            id=id,
            est_time=file.est_time,
            file=file.file,
            suite=file.suite,
            backend=file.backend,
            skip=skips[id],
            rerun=_rerun(file, file.file in chosen.ambiguous, host.rerun_flags),
        )
        runs = job.skip is None
        jobs.append(runners[file.suite, file.backend].runnable(job, cpu) if runs else job)
    used = [runner.suite for runner in runners.values()]
    limits = [suite.jobs or 0 for suite in used]
    device_pools = {runner.pool.name: runner.pool for runner in runners.values() if runner.pool}
    return Work(
        name=chosen.name,
        jobs=tuple(jobs),
        pools=(*device_pools.values(), cpu),
        setup=tuple({job.id: job for r in runners.values() for job in r.setup()}.values()),
        rules=combined_rules(used),
        limit=max(limits) if limits and all(limits) else None,
        notes=chosen.notes,
        warnings=(*host.pools.warnings, *_tight_limits(jobs)),
    )


class _SuiteRunner:
    """How one suite's files run on this host."""

    def __init__(self, name: str, backend: str, suite: Suite, host: Host) -> None:
        self.name, self.suite, self._root = name, suite, host.root
        self.pool = host.pools.devices(backend, suite.devices, suite.allow_cpu, f"suite {name}")
        self.cpu_slots = 1 if self.pool else suite.jobs or (cpu_count() if suite.devices else 1)
        self._deviceless = {**suite.env, **host.pools.hidden(backend)}
        self._env = suite.env if self.pool else self._deviceless
        self._cwd = os.path.normpath(host.root / suite.cwd)
        if not os.path.isdir(self._cwd):
            raise InputError(f"suite {name}: cwd {suite.cwd!r} is not a folder in {host.root}.")
        self._python = interpreter(suite.python, host.root, suite.env)
        self._box = None
        if suite.container:
            from ci_toolkit.services.containers.steps import ContainerRunner

            container = named("container", suite.container, host.containers)
            on_cpu = not self.pool and (suite.allow_cpu or backend == "cpu")
            self._box = ContainerRunner(suite.container, container, host.root, self.pool, on_cpu)
            self.suite = replace(suite, secrets=(*suite.secrets, *container.secrets))
            if suite.preload:
                host.pools.warnings.append(f"suite {name} runs in containers, so files run cold.")
        self._locks = {lock: file_matcher(globs) for lock, globs in suite.locks.items()}
        self._exclusive = file_matcher(suite.exclusive)
        self._cold = file_matcher(suite.preload_exclude)
        env = {"PYTHONUNBUFFERED": os.environ.get("PYTHONUNBUFFERED", "1"), **self._env}
        self._warm = WarmStart(
            self._python, suite.preload, self._cwd, tuple(sorted(env.items())), suite.fast_exit
        )

    def runnable(self, job: Job, cpu: Pool) -> Job:
        suite = self.suite
        retry = Retry(
            suite.max_attempts, suite.retry_wait_seconds, suite.retry_on, suite.retry_never
        )
        stop = OnFailure.KILL if suite.kill_on_failure else OnFailure.STOP
        return replace(
            job,
            steps=(self._contained(self._step(job, cpu)),),
            locks=tuple(lock for lock, matches in self._locks.items() if matches(job.file)),
            exclusive=self._exclusive(job.file),
            retry=retry if suite.enable_retry else None,
            on_failure=OnFailure.CONTINUE if suite.continue_on_error else stop,
        )

    def setup(self) -> list[Job]:
        def job(command: str) -> Job:
            step = Step(
                name="setup",
                argv=("sh", "-c", command),
                cwd=self._cwd,
                env=self._deviceless,
                timeout=self.suite.setup_timeout,
                pool="cpu",
            )
            return Job(id=f"setup: {command}", est_time=0, steps=(step,), locks=("setup",))

        return [*map(job, self.suite.setup), *([self._box.image_job()] if self._box else [])]

    def _contained(self, step: Step) -> Step:
        if not self._box:
            return step
        _, _, mode, path, *arguments = step.argv
        inner = (
            self._box.program(self.suite.python),
            self._box.start_script,
            mode,
            self._box.path(path),
        )
        step = replace(step, argv=(*inner, *arguments), env=self.suite.env, warm=None)
        return self._box.around(step, self.suite.secrets, self.suite.setup_timeout)

    def _step(self, job: Job, cpu: Pool) -> Step:
        suite = self.suite
        timeout = time_limit(suite, job.est_time)
        if self.pool:
            width = suite.devices or len(self.pool.devices)
        else:
            width = 1 if suite.devices or suite.jobs else len(cpu.devices)
        return Step(
            name="test",
            argv=self._argv(f"{self._root}/{job.file}"),
            cwd=self._cwd,
            env=self._env,
            timeout=timeout + (suite.retry_timeout_increase if suite.enable_retry else 0),
            pool=(self.pool or cpu).name,
            width=width,
            seats=suite.jobs_per_device if self.pool else 1,
            est_time=job.est_time,
            evidence=Evidence.PROBE,
            private_tmp=suite.private_tmp and "TMPDIR" not in suite.env,
            warm=self._warm if suite.preload and not self._cold(job.file) else None,
        )

    def _argv(self, path: str) -> tuple[str, ...]:
        with open(path, "rb") as source:
            if not needs_pytest(source.read()):
                return (self._python, START_SCRIPT, "script", path, *self.suite.args)
        arguments = (_PYTEST_SPELLING.get(argument, argument) for argument in self.suite.args)
        return (self._python, START_SCRIPT, "pytest", path, *arguments)


def time_limit(suite: Suite, est_time: float) -> float:
    return suite.timeout or max(DEFAULT_TIMEOUT, 2 * est_time)


def _rerun(file: Registration, ambiguous: bool, flags: Sequence[str]) -> str:
    which = ["--suite", file.suite, "--device", file.backend] if ambiguous else []
    return shlex.join(["ci-toolkit", "run", file.file, *which, *flags])


def _tight_limits(jobs: Sequence[Job]) -> list[str]:
    return [
        f"{job.id} is estimated at {job.est_time:g} s, but its time limit is {step.timeout:g} s."
        for job in jobs
        for step in job.steps
        if job.est_time > step.timeout
    ]
