"""All that a pass depends on beside the checkout, as a digest for each kind of thing."""

import hashlib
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
from ci_toolkit.inside.masking.secrets import WELL_KNOWN
from ci_toolkit.model.job import Pool
from ci_toolkit.repo.programs import output_of
from ci_toolkit.reuse.checkout import Checkout, Unknown, digest_of
from ci_toolkit.reuse.packages import Interpreter

#: These differ from one CI job or login to the next. Our own flags count through the settings.
_ALWAYS_IGNORED = """
    _ PWD OLDPWD SHLVL HOSTNAME TMPDIR LS_COLORS WINDOWID STY MOTD_SHOWN TMUX TMUX_PANE
    TERM_PROGRAM* TERM_SESSION_ID SSH_CLIENT SSH_CONNECTION SSH_TTY SSH_AUTH_SOCK SSH_AGENT_PID
    XDG_SESSION_* XDG_RUNTIME_DIR DBUS_SESSION_* VSCODE_* ITERM_* KITTY_* INVOCATION_ID
    JOURNAL_STREAM SYSTEMD_EXEC_PID MEMORY_PRESSURE_WATCH MEMORY_PRESSURE_WRITE CI_TOOLKIT_*
    NOX_CURRENT_SESSION *_VISIBLE_DEVICES *_VISIBLE_CHIPS GPU_DEVICE_ORDINAL ZE_AFFINITY_MASK
    GITHUB_RUN_* GITHUB_SHA GITHUB_STEP_SUMMARY SLURM_JOB_* SLURMD_NODENAME RUNNER_NAME RUNNER_TEMP
    RUNNER_OS RUNNER_ARCH RUNNER_TOOL_CACHE RUNNER_WORKSPACE RUNNER_TRACKING_ID RUNNER_PERFLOG
    RUNNER_ENVIRONMENT RUNNER_DEBUG RUNNER_USER PS[0-4] PROMPT_COMMAND VIRTUAL_ENV_PROMPT
    CONDA_PROMPT_MODIFIER _OLD_VIRTUAL_*
"""
#: A service's other variables, which are left out only where the first of them shows that it runs.
_OF_SERVICES = (
    "GITHUB_ACTIONS GITHUB_* ACTIONS_RUNTIME_* ACTIONS_RESULTS_URL ACTIONS_CACHE_* "
    "ACTIONS_RUNNER_* ACTIONS_ID_TOKEN_* ACTIONS_ORCHESTRATION_ID ImageVersion",
    "SLURM_JOB_ID SLURM_* SLURMD_* SRUN_DEBUG",
    "BUILDKITE BUILDKITE_*",
    "CIRCLECI CIRCLE_*",
    "GITLAB_CI CI_JOB_* CI_PIPELINE_* CI_COMMIT_* CI_MERGE_REQUEST_* CI_RUNNER_* CI_CONCURRENT_* "
    "CI_NODE_INDEX CI_NODE_TOTAL CI_REGISTRY_PASSWORD CI_DEPENDENCY_PROXY_* GITLAB_USER_*",
    "JENKINS_URL JENKINS_* HUDSON_* BUILD_ID BUILD_TAG BUILD_URL EXECUTOR_NUMBER NODE_NAME",
    "KUBERNETES_SERVICE_HOST KUBERNETES_SERVICE_* KUBERNETES_PORT*",
)
#: Each runner has these in another place, and PATH leads into them.
_RUNNERS_FOLDERS = ("RUNNER_TEMP", "RUNNER_TOOL_CACHE", "RUNNER_WORKSPACE", "VIRTUAL_ENV")
#: These often differ and hold no secret, so each has a digest by which a change can be named.
_NAMED_VARIABLES = """
    PATH LD_LIBRARY_PATH PYTHONPATH HOME USER LOGNAME SHELL TERM LANG LC_ALL TZ CONDA_PREFIX
    CUDA_HOME OMP_NUM_THREADS XLA_FLAGS JAX_PLATFORMS PYTHONHASHSEED
""".split()  # noqa: SIM905
_VARIABLES, _VARIABLE = "the environment variables", "the variable "
_COPY = "the installed copy of "
_URL_LOGIN = re.compile(r"://[^/@\s]+@")
_COMPILERS = ("cc", "c++", "gcc", "g++", "clang", "nvcc", "hipcc", "cmake", "make", "ninja")
#: These keys decide where and when a job runs, and not whether it passes.
_IRRELEVANT = """
    reuse max_fail parts target_time devices_per_host paths runs_on timeout_minutes needs events
    pr_label max_parallel before after jobs continue_on_error kill_on_failure durations est_time
    lease_timeout busy_wait summary_block env compile_cache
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
    #: The job's interpreter on this host, and its PATH.
    python: str = ""
    search_path: str = ""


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
        _VARIABLES: sorted(one for one in variables.items() if one[0] not in _NAMED_VARIABLES),
        **{_VARIABLE + n: variables[n] for n in _NAMED_VARIABLES if n in variables},
        "the device or its driver": _devices(given.pool),
    }
    watched: Sequence[str] = ()
    python = ""
    if given.image:
        facts["the container's image"] = given.image()
    else:
        python = python_of(given, env)
        interpreter = Interpreter(python, given.cwd, env, checkout)
        facts["the interpreter"] = interpreter.version
        facts["the installed packages"] = interpreter.packages
        facts |= {_COPY + name: digest for name, digest in interpreter.copies.items()}
        facts["the system or a compiler"] = _system(env)
        watched = interpreter.watched
    places = {checkout.top, *(env[name] for name in _RUNNERS_FOLDERS if len(env.get(name, "")) > 1)}
    place = "|".join(re.escape(repr(one)[1:-1]) for one in sorted(places, key=len, reverse=True))
    texts = {name: os.fsencode(re.sub(place, "", repr(fact))) for name, fact in facts.items()}
    # A secret that nobody has declared may be among them, so each guess at it must take long.
    texts[_VARIABLES] = hashlib.pbkdf2_hmac("sha256", texts[_VARIABLES], b"ci-toolkit", 50_000)
    digests = {name: digest_of(text) for name, text in texts.items()}
    return Environment(digests, sorted(variables), watched, python, env.get("PATH", os.defpath))


def difference(digests: Mapping[str, str], variables: Sequence[str], now: Environment) -> str:
    """What has changed since a pass, or the empty string."""
    if digests == now.digests:
        return ""
    if names := sorted(set(variables) ^ set(now.variables)):
        return f"{_VARIABLE}{names[0]} is {'new' if names[0] in now.variables else 'gone'}"
    names = [name for name, digest in now.digests.items() if digests.get(name) != digest]
    if copy := next((name for name in names if name.startswith(_COPY)), None):
        return f"{copy} changed; to follow single edits, reuse needs `pip install -e`"
    return f"{' and '.join(names[:2]) or 'the environment'} changed"


def is_about_a_variable(why: str) -> bool:
    """For a reason that `difference` has given."""
    return why.startswith((_VARIABLE, _VARIABLES))


def _variables(
    env: Mapping[str, str], given: JobSettings, ignored: Sequence[str]
) -> dict[str, str]:
    """A short secret could be guessed from any digest, so only its presence counts.

    A variable that is masked only for its name counts by its value, since it may choose a model.
    """
    services = (globs for globs in _OF_SERVICES if globs.split()[0] in os.environ)
    usual = " ".join([_ALWAYS_IGNORED, *services]).split()
    is_ignored = re.compile("|".join(map(translate, (*usual, *ignored)))).match
    return {
        printable: str(bool(value))
        if name in given.secrets or name in WELL_KNOWN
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


def python_of(given: JobSettings, env: Mapping[str, str]) -> str:
    if given.python:
        return given.python
    if (found := output_of("uv", "python", "find", "--offline", cwd=given.cwd, env=env)) is None:
        raise Unknown("uv does not say which interpreter it would use")
    return found.strip()
