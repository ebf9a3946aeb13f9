"""Builds the jobs and pools that run a pipeline's cells."""

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from ci_toolkit.devices.pools import DevicePools, cpu_count
from ci_toolkit.kinds.pipelines.cells import LaidOutCell
from ci_toolkit.kinds.pipelines.placeholders import fill_command, fill_text
from ci_toolkit.model.config import Pipeline, PipelineStep, combined_rules
from ci_toolkit.model.job import RESTORE_VARIABLE, Cell, Job, Pool, Step, Work
from ci_toolkit.repo.paths import STATE_FOLDER, slug
from ci_toolkit.runner.execute import new_run_id

#: Every other mode is the name of a backend.
HOST_MODES = ("cpu", "sim")
_STAGES = {"run": "run", "package_run": "run", "verify": "verify"}
_OUT_OF_SOURCE = ("cmake", "make", "package_run")
#: By default, this many built cells may wait for each slot that runs them.
_QUEUED_PER_SLOT = 8


def pipeline_work(
    name: str,
    pipeline: Pipeline,
    cells: Mapping[str, LaidOutCell],
    root: Path,
    pools: DevicePools,
    rerun_flags: Sequence[str] = (),
) -> Work:
    modes = dict.fromkeys(cell.mode for cell in cells.values() if not cell.skip)
    devices = {
        mode: pools.devices(mode, 1, pipeline.allow_cpu, f"pipeline {name}")
        for mode in modes
        if mode not in HOST_MODES
    }
    builder = _Builder(pipeline, root, devices, {mode: pools.hidden(mode) for mode in devices})
    jobs = []
    for id, cell in cells.items():
        narrowing = ["--example", cell.folder, "--arch", cell.arch, "--mode", cell.mode]
        job = Job(
            id=id,
            est_time=cell.example.est_time,
            suite=name,
            backend=cell.mode,
            skip=cell.skip,
            rerun=shlex.join(["ci-toolkit", "pipeline", name, *narrowing, *rerun_flags]),
            cell=Cell(cell.folder, cell.arch, cell.mode),
        )
        jobs.append(job if cell.skip else builder.runnable(job, cell))
    return Work(
        name=name,
        kind="pipeline",
        jobs=tuple(jobs),
        pools=(*filter(None, devices.values()), builder.host_runs, builder.builds),
        rules=combined_rules([pipeline]),
        limit=1 if pipeline.jobs == 1 else None,
        warnings=tuple(pools.warnings),
    )


class _Builder:
    def __init__(
        self,
        pipeline: Pipeline,
        root: Path,
        devices: Mapping[str, Pool | None],
        hidden: Mapping[str, dict[str, str]],
    ) -> None:
        self._pipeline = pipeline
        self._root = root
        self._devices = devices
        self._hidden = hidden
        self._build_root = root / STATE_FOLDER / "build" / new_run_id()
        self.builds = Pool.of_slots("build", pipeline.jobs or cpu_count())
        self.host_runs = Pool.of_slots(
            "cpu-run", pipeline.cpu_run_slots or len(self.builds.devices)
        )

    def runnable(self, job: Job, cell: LaidOutCell) -> Job:
        pipeline, example = self._pipeline, cell.example
        apart = not example.in_source and any(step.kind in _OUT_OF_SOURCE for step in cell.steps)
        source = str(self._root / cell.folder)
        build = str(self._build_root / slug(cell.id)) if apart else source
        values = {"arch": cell.arch, "mode": cell.mode, "source": source, "build": build}
        runners = len((self._devices.get(cell.mode) or self.host_runs).devices)
        return replace(
            job,
            steps=tuple(self._step(step, cell, values) for step in cell.steps),
            locks=() if apart else (f"folder {source}",),
            cell=Cell(
                example=cell.folder,
                arch=cell.arch,
                mode=cell.mode,
                build_folder=build if apart else None,
                keep=pipeline.keep_artifacts or example.keep_artifacts,
                after=cell.after,
                ahead=pipeline.build_ahead or len(self.builds.devices) + _QUEUED_PER_SLOT * runners,
            ),
        )

    def _step(self, step: PipelineStep, cell: LaidOutCell, values: dict[str, str]) -> Step:
        pipeline, stage = self._pipeline, _STAGES.get(step.kind, "build")
        on_device = cell.mode in self._devices and self._wants_device(step, stage)
        if on_device:
            pool, limit = self._devices[cell.mode] or self.host_runs, pipeline.timeout
        elif stage == "run":
            pool = self.host_runs
            limit = pipeline.timeout if cell.mode == "sim" else pipeline.cpu_run_timeout
        else:
            pool, limit = self.builds, pipeline.build_timeout
        env = {
            k: fill_text(v, values) for k, v in (pipeline.env | cell.example.env | step.env).items()
        }
        command = fill_command(step.command, values)
        return Step(
            name=step.kind,
            argv=(*pipeline.shell, f'eval "${RESTORE_VARIABLE}"; {command}'),
            cwd=values["build"],
            env=env if pool.backend else env | self._hidden.get(cell.mode, {}),
            timeout=step.timeout or limit,
            pool=pool.name,
            est_time=cell.example.est_time / len(cell.steps),
            private_tmp=pipeline.private_tmp and "TMPDIR" not in env,
            stage=stage,
            shown=command,
        )

    def _wants_device(self, step: PipelineStep, stage: str) -> bool:
        if step.device is not None:
            return step.device
        command = step.command.lstrip()
        return stage == "run" or any(re.search(p, command) for p in self._pipeline.device_commands)
