"""Builds the jobs that run one bundle on several devices, from one upload."""

from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ci_toolkit.cloud.local import Local
from ci_toolkit.cloud.provider import Provider
from ci_toolkit.cloud.qdc import KEY_VARIABLE, Qdc
from ci_toolkit.model.config import A_YEAR, Cloud, HostRules
from ci_toolkit.model.job import Job, Pool, Step, Work, helper_command
from ci_toolkit.repo.git import head_commit
from ci_toolkit.repo.paths import interpreter

#: Each raises HostError where it cannot be used here, and makes no request.
PROVIDERS: dict[str, Callable[[Cloud], Provider]] = {"qdc": Qdc, "local": Local}
_LOCAL_POLL = 0.1


class HelperInput(msgspec.Struct, frozen=True):
    """What a helper is told. It holds no secret's value."""

    settings: Cloud
    devices: tuple[str, ...]
    bundle: str
    resume: str | None = None


def cloud_work(
    name: str, settings: Cloud, devices: Mapping[str, str | None], bundle: Path, root: Path
) -> Work:
    """`devices` gives, for each, the job to reattach to, if any."""
    settings = replace(settings, secrets=(*settings.secrets, KEY_VARIABLE))
    if settings.provider == "local":
        settings = replace(
            settings, poll=_LOCAL_POLL, python=interpreter(settings.python, root, {})
        )

    def step(action: str, given: HelperInput, shown: str) -> Step:
        return Step(
            name=action,
            argv=helper_command("ci_toolkit.cloud.helper", action, given),
            cwd=str(root),
            timeout=A_YEAR,  # The helper holds each of its waits to a deadline.
            pool="remote",
            probed=action == "run",
            private_tmp=True,
            helper=True,
            shown=shown,
        )

    def job(device: str, resume: str | None) -> Job:
        given = HelperInput(settings, (device,), str(bundle), resume)
        shown = f"{f'reattach to {resume}' if resume else 'submit'}, wait, fetch the logs"
        return Job(
            id=device,
            est_time=0,
            suite=name,
            backend=settings.provider,
            steps=(step("run", given, shown),),
        )

    upload = step("upload", HelperInput(settings, tuple(devices), str(bundle)), "")
    return Work(
        name=name,
        kind="cloud",
        root=str(root),
        commit=head_commit(root),
        title=settings.title.replace("{name}", name).replace("{device}", ", ".join(devices)),
        jobs=tuple(job(device, resume) for device, resume in devices.items()),
        pools=(Pool.of_slots("remote", len(devices)),),
        setup=() if all(devices.values()) else (Job(id="upload", est_time=0, steps=(upload,)),),
        rules=HostRules(secrets=settings.secrets),
    )
