"""Builds the steps of a lane: its set-up, and a pytest process."""

import os
import shlex
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from string import Template

from msgspec import Struct
from msgspec.structs import replace

from ci_toolkit.devices.pools import DevicePools
from ci_toolkit.devices.vendors import to_be_proven
from ci_toolkit.inside import START_SCRIPT
from ci_toolkit.inside.probing.part import part_setting
from ci_toolkit.inside.probing.settings import ProbeSettings
from ci_toolkit.lanes import commands
from ci_toolkit.model.config import Config, Lane
from ci_toolkit.model.errors import InputError
from ci_toolkit.model.job import Pool, Step, exporting
from ci_toolkit.model.result import Reason
from ci_toolkit.plan import RunPlan
from ci_toolkit.repo.paths import interpreter
from ci_toolkit.rules.quarantine import in_force
from ci_toolkit.runner.mask import joined_without_secrets
from ci_toolkit.shell import failing_before_tee

#: More failed tests than this are rerun as their files, and more files as the whole lane.
_MOST_NAMED, _MOST_FILES = 10, 200


class LaneRun(Struct, frozen=True, kw_only=True):
    name: str
    lane: Lane
    pytest_args: Sequence[str] = ()
    skip: Reason | None = None
    #: The name for a container that waits for a shell instead of running the tests.
    shell_name: str | None = None
    #: The command that runs the lane again, without `pytest_args`.
    rerun: Sequence[str] = ()
    #: The user has left some of its tests out.
    narrowed: bool = False
    interactive: bool = False
    #: The run stands in for the `pytest` program, and not for `python -m pytest`.
    as_program: bool = False
    #: Its tests are given out one by one, to several workers or to one. The rest is for that.
    by_test: bool = False
    #: The command runs no test, as with --collect-only or --version.
    info_only: bool = False
    #: The tests of --failed-from run in the order in which its list names them.
    is_replay: bool = False
    #: The output goes to a terminal.
    terminal: bool = False
    #: The folder of the Slurm task that this process is.
    task: Path | None = None
    #: The flags that were taken for ours without a `--`, and the error if pytest knows some too.
    our_flags: Sequence[str] = ()
    flag_clash: Callable[[Sequence[str]], InputError] = lambda flags: InputError(flags[0])


def backend_of(lane: Lane, config: Config, pools: DevicePools) -> str:
    """The kind of device that a lane's tests get: the one that is named, or else the host's."""
    container = config.container_of(lane)
    if not (lane.spread or lane.devices):
        return "cpu"
    if backend := lane.backend or (container and container.backend):
        return backend
    if container and not lane.devices:
        return "cpu"
    backend = pools.accelerator(lane.env, lane.allow_cpu)
    # If the lane has asked for devices, their absence is an error.
    return "cuda" if backend == "cpu" and lane.devices else backend


class LaneSteps:
    def __init__(
        self, run: LaneRun, config: Config, pool: Pool | None, hidden: dict[str, str]
    ) -> None:
        """`hidden` has the variables that keep a step on the host from seeing devices."""
        self._run, self._root, self._pool, self._hidden = run, config.root, pool, hidden
        self._lane = lane = run.lane
        self.cwd = os.path.normpath(config.root / lane.cwd)
        self.quarantine = in_force(config.settings.quarantine)
        self.container = None
        self._secrets, name = lane.secrets, lane.python or "python3"
        if container := config.container_of(lane):
            from ci_toolkit.services.containers.steps import ContainerRunner

            on_cpu = lane.allow_cpu and not pool
            self.container = ContainerRunner(
                str(lane.container), container, config.root, pool, on_cpu
            )
            self._secrets += container.secrets
            self._python = self.container.program(name)
        else:
            self._python = interpreter(name, config.root, lane.env, bool(lane.setup))
        self.rules = replace(lane, secrets=self._secrets)
        self._setup = commands.setup_commands(lane, self._python, config.root)

    @property
    def urls(self) -> tuple[str, ...]:
        locked, env = self._lane.locked, {**os.environ, **self._lane.env}
        indexes = filter(None, (locked.index, *locked.extra_indexes)) if locked else ()
        return tuple(Template(index).safe_substitute(env) for index in indexes)

    def part_of(self, plan: RunPlan) -> tuple[str, ...]:
        """The probe's `part` setting. An empty part does not run, so it is given no file."""
        parts = {part: files for part, files in plan.planned.items() if files}
        index = list(parts).index(plan.part)
        return (part_setting(list(parts.values()), index, self.cwd),) if len(parts) > 1 else ()

    def pytest(self, width: int, other_files: Collection[str], settings: ProbeSettings) -> Step:
        """The pytest step, as it would run on the host."""
        run, lane, pool, more = self._run, self._lane, self._pool, self._run.pytest_args
        script = self.container.start_script if self.container else START_SCRIPT
        start = commands.probed_start(lane, self._python, script, run.as_program)
        typed = commands.typed_start(lane, self._python)
        typed += commands.typed_arguments(lane, more, other_files)
        top = self.container.path(str(self._root)) if self.container else self._root
        runs_tests = settings.role in ("lane", "worker", "session")
        accelerator = to_be_proven(pool, lane.allow_cpu) if runs_tests else ()
        probe = settings | ProbeSettings(
            top=str(top),
            accelerator=accelerator,
            exit_wait=lane.exit_wait,
            tests=lane.tests if more else (),
            given=tuple(word for word in more if not word.startswith("-")),
            quarantine=tuple(f"{top}/{pattern}" for pattern in self.quarantine),
        )
        return Step(
            name="test",
            argv=(*start, *commands.pytest_arguments(lane, more)),
            cwd=self.cwd,
            env=(lane.env if pool else lane.env | self._hidden) | probe.variable(),
            timeout=lane.timeout,
            pool=pool.name if pool else "cpu",
            width=width,
            probed=True,
            needs_proof=bool(accelerator),
            private_tmp=lane.private_tmp and "TMPDIR" not in lane.env,
            shown=commands.as_typed(lane, shlex.join(typed)),
            fail_on_unrun=lane.fail_on_unrun,
            interactive=run.interactive,
            artifacts=lane.artifacts,
            imports=tuple(step.exports for step in self.preparations() if step.exports),
        )

    def placed(self, step: Step, host_setup: Sequence[str], mounts: Sequence[str] = ()) -> Step:
        """The step in the lane's container, where it has one. Its set-up then runs in there."""
        if not self.container:
            return step
        limit, shell = self._lane.setup_timeout, self._run.shell_name
        return self.container.around(
            step, self._secrets, limit, self._setup, host_setup, shell, mounts
        )

    def preparations(self, trace_of: Callable[[str], str] | None = None) -> list[Step]:
        """The set-up on the host. Each command is a step that holds and sees no device."""
        lane = self._lane
        users = (*lane.host_setup, *lane.setup)

        def step(command: str, cwd: str, shown: str) -> Step:
            return Step(
                name="setup",
                argv=("sh", "-c", failing_before_tee(command)),
                cwd=cwd,
                env=lane.env | self._hidden,
                timeout=lane.setup_timeout,
                pool="cpu",
                prepares=True,
                shown=shown,
                # What our own commands install is compared as it is.
                trace=trace_of(command) if trace_of and command in users else "",
            )

        own = () if self.container else self._setup
        return [
            *(step(command, str(self._root), command) for command in lane.host_setup),
            *exporting([step(line, self.cwd, commands.as_typed(lane, line)) for line in own]),
        ]

    def rerun(self, tests: Sequence[str] = ()) -> str:
        return self.joined(self.rerun_words(tests))

    def joined(self, words: Sequence[str]) -> str:
        return joined_without_secrets(words, self._secrets)

    def rerun_words(self, tests: Sequence[str], paths: Collection[int] | None = None) -> list[str]:
        """The command for these tests, which are named from the root, or else for all.

        `paths` are the places of the paths among the arguments, where pytest has told them.
        """
        if len(tests) > _MOST_NAMED:
            tests = list(dict.fromkeys(test.partition("::")[0] for test in tests))
        places = (test.partition("::") for test in dict.fromkeys(tests))
        own = [
            os.path.relpath(self._root / file, self.cwd) + "".join(rest) for file, *rest in places
        ]
        few = own if len(own) <= _MOST_FILES else ()
        start = list(self._run.rerun)
        if few and "--part" in start:  # Fewer files would be split in another way.
            del start[start.index("--part") : start.index("--part") + 2]
        given = list(self._run.pytest_args)
        if few:
            guessed = commands.given_paths(given, self.cwd)
            paths = (
                [n for n, word in enumerate(given) if word in guessed] if paths is None else paths
            )
            given = [*(word for n, word in enumerate(given) if n not in paths), *few]
        return [*start, *(["--", *given] if given else [])]
