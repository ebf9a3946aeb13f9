"""What `doctor` finds on this host. It changes nothing but the lease folder's existence."""

import math
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ci_toolkit.caches import ccache
from ci_toolkit.caches.home import MB, Home
from ci_toolkit.caches.table import CACHES
from ci_toolkit.devices import find_pool, vendor_of
from ci_toolkit.devices.holders import holders_of
from ci_toolkit.model.config import Config, Slurm
from ci_toolkit.model.errors import HostError
from ci_toolkit.model.registration import Registration
from ci_toolkit.repo.paths import CACHE_VARIABLE, interpreter
from ci_toolkit.repo.programs import output_of
from ci_toolkit.reports.text import megabytes
from ci_toolkit.runner.host.busy_devices import read_memory
from ci_toolkit.runner.host.leases import FOLDER_VARIABLE, Leases
from ci_toolkit.services.containers import engine
from ci_toolkit.services.github.address import PUBLIC, find_token

_ASK_PYTHON = (
    "import sys, importlib.util as u; print('%d.%d' % sys.version_info[:2], "
    "sys.version_info >= (3, 9), bool(u.find_spec('pytest')))"
)


class Diagnosis(NamedTuple):
    topic: str
    finding: str
    #: What to do about it. It is empty if nothing is wrong.
    remedy: str = ""
    #: Whether this repository's config depends on it.
    needed: bool = False


def diagnose(
    config: Config, registrations: Sequence[Registration], env: Mapping[str, str]
) -> Iterator[Diagnosis]:
    settings, leases = config.settings, Leases(env)
    suites = [(r.backend, settings.suite(r.suite)) for r in registrations if r.disabled is None]
    for backend in sorted({backend for backend, _ in suites} - {"cpu"} or {"cuda"}):
        needed = any(not suite.allow_cpu for own, suite in suites if own == backend)
        yield from _devices(backend, settings.vendor(backend), needed, leases, env)
    yield _lease_folder(leases.folder)
    on_host = [suite for _, suite in suites if not suite.container] or [settings.defaults]
    for python in sorted({interpreter(suite.python, config.root, suite.env) for suite in on_host}):
        yield _python(python)
    contained = (*settings.lanes.values(), *settings.suites.values(), *settings.pipelines.values())
    yield _docker(any(getattr(one, "container", None) for one in contained))
    yield _slurm(settings.slurm != Slurm())
    yield _token(env)
    yield from _caches(env)


def _devices(
    backend: str, like: str, needed: bool, leases: Leases, env: Mapping[str, str]
) -> Iterator[Diagnosis]:
    vendor, pool = vendor_of(like), find_pool(like, None, env)
    if pool.failure:
        yield Diagnosis(backend, pool.failure, "Repair the driver.", needed and not pool.on_host)
    if pool.absent and not pool.failure:
        finding = f"{vendor.variable(env)} names {','.join(pool.absent)}, which this host lacks"
        yield Diagnosis(backend, finding, "Correct that variable.", True)
    if not (pool.devices or pool.failure or pool.absent):
        remedy = f"Check the driver and {vendor.variable(env) or 'host'}, or use --allow-cpu."
        yield Diagnosis(backend, "no device", remedy, needed)
    memory = read_memory(like, math.inf).used if pool.on_host else {}
    holders = list(leases.holders()) if os.access(leases.folder, os.W_OK) else []
    for device in pool.devices:
        ours = [f"leased by {holder}" for holder in holders if device.key in holder.holds]
        others = (
            holders_of([node])
            if not (ours or vendor.opens_all_nodes) and (node := vendor.node_of(device))
            else []
        )
        used = [f"{memory[device.key]:.0f} MB in use"] if memory.get(device.key, -1) >= 0 else []
        state = ", ".join([*(ours or others or ["not leased"]), *used])
        yield Diagnosis(f"{backend} {device.id}", state, "End that process." if others else "")


def _lease_folder(folder: Path) -> Diagnosis:
    if not os.access(folder, os.W_OK | os.X_OK):
        remedy = f"Make it with mode 1777, or set {FOLDER_VARIABLE} for every runner on this host."
        return Diagnosis("leases", f"{folder} is not writable", remedy, True)
    in_container = any(map(os.path.exists, ("/.dockerenv", "/run/.containerenv")))
    mounted = any(os.path.ismount(path) for path in (folder, *folder.parents[:-1]))
    if in_container and not mounted:
        remedy = f"To share devices with other runners, start it with -v {folder}:{folder}."
        return Diagnosis("leases", f"{folder} is private to this container", remedy)
    return Diagnosis("leases", f"{folder} (runners in containers must mount it)")


def _python(python: str) -> Diagnosis:
    finding = partial(Diagnosis, "python")
    try:
        answer = output_of(python, "-c", _ASK_PYTHON, timeout=30) or ""
        version, new_enough, has_pytest = answer.split()[-3:]
    except ValueError:
        return finding(f"{python} does not run", "Correct `python` in the config.", True)
    if new_enough != "True":
        return finding(f"{python} is {version}", "Tests need 3.9 or later: set `python`.", True)
    if has_pytest != "True":
        return finding(f"{python} ({version}) has no pytest", f"{python} -m pip install pytest")
    return finding(f"{python} ({version}), with pytest")


def _caches(env: Mapping[str, str]) -> Iterator[Diagnosis]:
    home = Home(env)
    files = list(home.files())
    nearest = next(path for path in (home.path, *home.path.parents) if os.path.exists(path))
    remedy = "" if os.access(nearest, os.W_OK) else f"It is not writable. Set {CACHE_VARIABLE}."
    yield Diagnosis("caches", f"up to {megabytes(home.limit / MB)} in {home.path}", remedy)
    for name, variable, *_ in (*CACHES, (ccache.NAME, ccache.VARIABLE)):
        finding = megabytes(sum(file.size for file in files if file.cache == name) / MB)
        yield Diagnosis(
            name, f"in {env[variable]}, as {variable} says" if variable in env else finding
        )


def _docker(needed: bool) -> Diagnosis:
    try:
        with engine.explained("tell its version"):
            return Diagnosis("docker", f"engine {engine.connect(timeout=5).version()['Version']}")
    except HostError as error:
        finding, _, remedy = str(error).rpartition(". ")
        return Diagnosis("docker", finding, f"{remedy}.", needed)


def _slurm(needed: bool) -> Diagnosis:
    finding = partial(Diagnosis, "slurm")
    if not shutil.which("sinfo"):
        return finding("not installed", "For --slurm, use a cluster's login node.", needed)
    if (partitions := output_of("sinfo", "-h", "-o", "%R", timeout=5)) is None:
        return finding("the controller does not answer", "Check `scontrol ping`.", needed)
    return finding(f"partitions: {', '.join(partitions.split())}")


def _token(env: Mapping[str, str]) -> Diagnosis:
    try:
        find_token(env.get("GITHUB_API_URL") or f"https://{env.get('GH_HOST') or PUBLIC}", env)
    except HostError:
        return Diagnosis(
            "token", "none for GitHub", "For update-est-times, set GH_TOKEN or run `gh auth login`."
        )
    return Diagnosis("token", "a GitHub token was found, but not tried")
