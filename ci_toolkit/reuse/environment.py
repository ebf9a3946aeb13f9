"""All that a pass depends on beside the checkout, as a digest for each kind of thing."""

import os
import platform
import re
import shutil
import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from fnmatch import translate
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from ci_toolkit import __version__
from ci_toolkit.devices import vendor_of
from ci_toolkit.devices.discovery import ToolFailure
from ci_toolkit.model.job import Pool
from ci_toolkit.repo.programs import output_of
from ci_toolkit.reuse.checkout import Checkout, Unknown, digest_of
from ci_toolkit.reuse.packages import Interpreter

#: These differ from one CI job or login to the next. Our own flags count through the settings.
USUALLY_IGNORED = """
    _ PWD OLDPWD SHLVL HOSTNAME TMPDIR COLUMNS LINES LS_COLORS WINDOWID STY MOTD_SHOWN
    TERM_* TMUX* SSH_* XDG_SESSION_* XDG_RUNTIME_DIR DBUS_* VSCODE_* ITERM_* KITTY_*
    INVOCATION_ID JOURNAL_STREAM SYSTEMD_EXEC_PID MEMORY_PRESSURE_* CI_TOOLKIT_* NOX_*
    GITHUB_* RUNNER_* ACTIONS_* INPUT_* STATE_* ImageVersion SLURM* SRUN_* BUILDKITE_* CIRCLE_*
    CI_JOB_* CI_PIPELINE_* CI_COMMIT_* CI_MERGE_REQUEST_* CI_RUNNER_* CI_CONCURRENT_* CI_NODE_*
    GITLAB_USER_* BUILD_ID BUILD_TAG BUILD_URL EXECUTOR_NUMBER NODE_NAME JENKINS_* HUDSON_*
    KUBERNETES_* *_VISIBLE_DEVICES *_VISIBLE_CHIPS GPU_DEVICE_ORDINAL ZE_AFFINITY_MASK
""".split()  # noqa: SIM905
_SECRET_NAME = re.compile(
    r"(?i)(^|_)(TOKEN|SECRET|PASS(WORD|WD|PHRASE)?|(API|ACCESS|PRIVATE|SECRET)_?KEY(_ID)?"
    r"|CREDENTIALS?|AUTH)$"
)
_URL_LOGIN = re.compile(r"://[^/@\s]+@")
_COMPILERS = ("cc", "c++", "gcc", "g++", "clang", "nvcc", "hipcc", "cmake", "make", "ninja")
#: These keys decide where and when a job runs, and not whether it passes.
_IRRELEVANT = """
    reuse max_fail parts target_time devices_per_host paths runs_on timeout_minutes needs events
    pr_label max_parallel before after jobs continue_on_error kill_on_failure durations est_time
    lease_timeout busy_wait summary_block env
""".split()  # noqa: SIM905


class JobSettings(NamedTuple):
    """The settings with which a group of jobs runs."""

    #: The tables of the config that apply, with flags in place of their keys, and the arguments.
    settings: Sequence[Any]
    env: Mapping[str, str]
    secrets: Sequence[str]
    cwd: Path
    #: None where uv chooses it.
    python: str | None
    pool: Pool | None
    #: Gives the id of the container's image. It may raise Unknown.
    image: Callable[[], str] | None = None


class Environment(NamedTuple):
    digests: dict[str, str]
    #: The names of the variables that count.
    variables: list[str]
    #: Paths whose change would change it.
    watched: Sequence[str] = ()


def describe(given: JobSettings, checkout: Checkout, ignored: Sequence[str]) -> Environment:
    env = {**os.environ, **given.env}
    variables = _variables(env, given, ignored)
    tables = [
        {key: value for key, value in plain.items() if key not in _IRRELEVANT}
        if isinstance(plain := msgspec.to_builtins(table), dict)
        else plain
        for table in given.settings
    ]
    facts: dict[str, object] = {
        "the settings": (__version__, tables),
        "the environment variables": sorted(variables.items()),
        "the device or its driver": _devices(given.pool),
    }
    watched: Sequence[str] = ()
    if given.image:
        facts["the container's image"] = given.image()
    else:
        interpreter = Interpreter(given.python or _uvs_python(given, env), given.cwd, env, checkout)
        facts["the interpreter"] = interpreter.version
        facts["the installed packages"] = interpreter.packages
        facts["the system or a compiler"] = _system(env)
        watched = interpreter.watched
    place = repr(checkout.top)[1:-1]
    digests = {
        name: digest_of(os.fsencode(repr(fact).replace(place, ""))) for name, fact in facts.items()
    }
    return Environment(digests, sorted(variables), watched)


def difference(digests: Mapping[str, str], variables: Sequence[str], now: Environment) -> str:
    """What has changed since a pass, or the empty string."""
    if digests == now.digests:
        return ""
    if names := sorted(set(variables) ^ set(now.variables)):
        return f"the variable {names[0]} is {'new' if names[0] in now.variables else 'gone'}"
    names = [name for name, digest in now.digests.items() if digests.get(name) != digest]
    return f"{' and '.join(names[:2]) or 'the environment'} changed"


def _variables(
    env: Mapping[str, str], given: JobSettings, ignored: Sequence[str]
) -> dict[str, str]:
    """A short secret could be guessed from any digest, so only its presence counts."""
    is_ignored = re.compile("|".join(map(translate, (*USUALLY_IGNORED, *ignored)))).match
    return {
        printable: str(bool(value))
        if name in given.secrets or _SECRET_NAME.search(name)
        else _URL_LOGIN.sub("://", value)
        for name, value in env.items()
        if (printable := ascii(name)[1:-1]) and (name in given.env or not is_ignored(name))
    }


def _devices(pool: Pool | None) -> object:
    """Where the vendor does not tell the model and the driver, a pass holds on this host only."""
    if not pool:
        return None
    try:
        told = vendor_of(pool.backend or "").versions()
    except ToolFailure as failure:
        raise Unknown(str(failure)) from failure
    here = f"{socket.gethostname()} {platform.release()}"
    kinds = {told.get(device.key) or f"{here} {device.key}" for device in pool.devices}
    return pool.backend, len(pool.devices), sorted(kinds)


def _system(env: Mapping[str, str]) -> object:
    release = ""
    with suppress(OSError):
        release = platform.freedesktop_os_release()["PRETTY_NAME"]
    programs = filter(None, (shutil.which(name, path=env.get("PATH")) for name in _COMPILERS))
    sizes = [(os.path.realpath(program), os.path.getsize(program)) for program in programs]
    return platform.system(), platform.machine(), release, sizes


def _uvs_python(given: JobSettings, env: Mapping[str, str]) -> str:
    if (found := output_of("uv", "python", "find", "--offline", cwd=given.cwd, env=env)) is None:
        raise Unknown("uv does not say which interpreter it would use")
    return found.strip()
