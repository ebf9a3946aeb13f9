"""`doctor --try`: leases each device as a test would, and asks the frameworks what they see."""

import json
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ci_toolkit.adopt.diagnose import Diagnosis
from ci_toolkit.devices.pools import DevicePools
from ci_toolkit.inside import START_SCRIPT
from ci_toolkit.model.config import Config, Suite
from ci_toolkit.model.errors import Interrupted
from ci_toolkit.model.job import Device, Job, Pool, Step, Work
from ci_toolkit.model.registration import Registration
from ci_toolkit.model.result import Result
from ci_toolkit.repo.paths import interpreter
from ci_toolkit.repo.reading import tail
from ci_toolkit.runner import execute

_LIMIT, _LEASE_WAIT = 120, 10
_REMEDY = "Check the driver, the framework's build and the visibility variables."


def try_devices(
    config: Config, registrations: Sequence[Registration], env: Mapping[str, str]
) -> Iterator[Diagnosis]:
    settings = config.settings
    pools = DevicePools(env.get("CI_TOOLKIT_DEVICES"), env, True, settings)
    live = {
        (r.backend, r.suite) for r in registrations if r.disabled is None and r.backend != "cpu"
    }
    suites = [(backend, settings.suite(name)) for backend, name in sorted(live)]
    suites = [pair for pair in suites if not pair[1].container] or [
        (pools.accelerator({}), settings.defaults)
    ]
    distinct = {
        (backend, suite.python, repr(suite.env)): (backend, suite) for backend, suite in suites
    }
    tried = False
    for backend, suite in distinct.values():
        if pool := pools.devices(backend, None, True, "doctor"):
            tried = True
            yield from _try_pool(pool, suite, config.root, env)
    if not tried:
        yield Diagnosis("try", "there is no device to try", "Run it on a host that has one.", True)


def _try_pool(pool: Pool, suite: Suite, root: Path, env: Mapping[str, str]) -> Iterator[Diagnosis]:
    python = interpreter(suite.python, root, suite.env)
    # A pool for each device, so that each job gets the device that it is named after.
    pools = [
        replace(pool, name=f"{pool.name} {d.id}", devices=(d,), aligned=False) for d in pool.devices
    ]
    step = Step(
        name="try",
        argv=(python, START_SCRIPT, "try", pool.backend or ""),
        cwd=str(root / suite.cwd),
        env=suite.env,
        timeout=_LIMIT,
        pool="",
    )
    jobs = tuple(
        Job(id=own.name, est_time=0, steps=(replace(step, pool=own.name),)) for own in pools
    )
    rules = replace(suite, lease_timeout=_LEASE_WAIT, busy_wait=_LEASE_WAIT)
    with tempfile.TemporaryDirectory() as out:
        ended = execute(
            Work(name="try", jobs=jobs, pools=tuple(pools), rules=rules), Path(out), env=env
        )
        if ended.exit_status > 128:
            raise Interrupted(ended.exit_status - 128)
        results = {result.id: result for result in ended.run.results}
        for own in pools:
            yield _diagnosis(results[own.name], own.devices[0], python, Path(out))


def _diagnosis(result: Result, device: Device, python: str, out: Path) -> Diagnosis:
    log = tail(out / result.log, 20) if result.log else ""
    if not (answer := re.search(r"(?m)^ci-toolkit sees (.*)", log)):
        last = log.strip().rpartition("\n")[2]
        return Diagnosis(
            result.id,
            f"not tried: {result.reason} {last}".strip(),
            "Try again when it is free." if not result.attempts else _REMEDY,
            True,
        )
    seen: dict[str, Any] = json.loads(answer[1])
    if not seen:
        return Diagnosis(
            result.id, f"{python} has neither torch nor JAX", "Install one to check the device."
        )
    findings = {name: _finding(devices, device) for name, devices in seen.items()}
    text = "; ".join(f"{name} {words}" for name, (_, words) in findings.items())
    # One framework may well be a CPU build, but none may see another's device.
    verdicts = {is_right for is_right, _ in findings.values()}
    return Diagnosis(
        result.id,
        f"{text} ({python})",
        "" if True in verdicts and False not in verdicts else _REMEDY,
        True,
    )


def _finding(devices: list[str] | str, leased: Device) -> tuple[bool | None, str]:
    """Whether the framework sees just the leased device. None if it sees none."""
    if isinstance(devices, str):
        return None, f"fails with {devices.partition(chr(10))[0][:200]}"
    if len(devices) != 1:
        return (False if devices else None), f"sees {len(devices)} devices"
    if not (devices[0] and leased.key.startswith("GPU-")):
        return True, "sees one device, and does not say which"
    if leased.key.endswith(devices[0].removeprefix("GPU-")):
        return True, "sees just this device"
    return False, f"sees another device, {devices[0]}"
