"""Slurm's own commands. None needs an accounting database."""

import os
import re
import subprocess
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from ci_toolkit.model.config import Slurm
from ci_toolkit.model.errors import HostError

_LIMIT = 60
#: Variables such as SQUEUE_PARTITION are a person's filters, and would hide our jobs from us.
_FILTERS = ("SQUEUE_", "SCANCEL_", "SINFO_")
_ENDED = {
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "PREEMPTED"),
    *("BOOT_FAIL", "DEADLINE", "OUT_OF_MEMORY", "REVOKED"),
}
#: Reasons for waiting that time alone seldom cures. Some do pass, as nodes or accounts change.
_HOPELESS = re.compile(
    r"Partition(Time|Node)Limit|PartitionConfig|BadConstraints|Invalid\w+|DependencyNeverSatisfied"
    r"|\w+PerJob\w*|QOSMin\w+|(Account|QOS)NotAllowed|JobHeldAdmin|launch failed.*"
)


class Task(NamedTuple):
    state: str
    reason: str

    @property
    def ended(self) -> bool:
        return self.state in _ENDED

    @property
    def hopeless(self) -> bool:
        return self.state == "PENDING" and bool(_HOPELESS.fullmatch(self.reason))


class JobId(NamedTuple):
    number: str
    #: It is empty for the local cluster.
    cluster: str = ""


def submit(options: Sequence[str], script: str) -> JobId:
    answer = _call("sbatch", "--parsable", *options, text=script)
    if not (found := re.search(r"(?m)^(\d+)(?:;(\S+))?$", answer)):
        raise HostError(f"sbatch gave no job id, but {answer.strip()!r}. Check [slurm] args.")
    return JobId(*found.groups(""))


def tasks(name: str, jobs: Iterable[JobId], limit: float = _LIMIT) -> dict[tuple[JobId, int], Task]:
    """By (array, index), on the clusters of `jobs`. Slurm forgets an ended task after a while."""
    found: dict[tuple[JobId, int], Task] = {}
    for cluster in sorted({job.cluster for job in jobs}):
        options = ("-h", "-a", "-r", "-t", "all", "-n", name, "-o", "%F|%K|%T|%r")
        listing = _call("squeue", *_on(cluster), *options, limit=limit)
        rows = (line.split("|", 3) for line in listing.splitlines() if line.count("|") >= 3)
        found |= {(JobId(id, cluster), int(n)): Task(*rest) for id, n, *rest in rows if n.isdigit()}
    return found


def cancel(jobs: Collection[JobId]) -> None:
    for command in cancel_commands(jobs):
        _call(*command, limit=4)


def cancel_commands(jobs: Collection[JobId]) -> list[list[str]]:
    return [
        ["scancel", "--quiet", *_on(cluster), *sorted(n for n, own in jobs if own == cluster)]
        for cluster in sorted({job.cluster for job in jobs})
    ]


def _on(cluster: str | None) -> list[str]:
    return [f"--clusters={cluster}"] if cluster else []


def _given(settings: Slurm, short: str, name: str) -> str | None:
    """The value that sbatch will take for one of its options."""
    found = re.findall(rf"(?:^| )(?:-{short} ?|--{name}s?[ =])(\S+)", " ".join(settings.args))
    return found[-1] if found else getattr(settings, name, None)


def capacity(settings: Slurm) -> int:
    """How many tasks the partition could run at once, going by its nodes' devices."""
    partition = _given(settings, "p", "partition") or os.environ.get("SBATCH_PARTITION")
    cluster = _given(settings, "M", "cluster") or os.environ.get("SBATCH_CLUSTERS")
    where, gres = [*_on(cluster), *(["-p", partition] if partition else [])], settings.gres
    listing = _call("sinfo", "-h", "-N", *where, "-o", "%N|%G")
    nodes = dict(line.split("|", 1) for line in listing.split() if "|" in line)
    each = int(wanted[1]) if gres and (wanted := re.search(r":([1-9]\d*)$", gres)) else 1
    kind = re.escape((gres or "").partition(":")[0])
    counts = [
        sum(map(int, re.findall(rf"\b{kind}:(?:[\w.-]+:)?(\d+)", has))) for has in nodes.values()
    ]
    return max(sum(count // each for count in counts) if gres else 0, len(nodes), 1)


def _call(*command: str, text: str = "", limit: float = _LIMIT) -> str:
    is_query = command[0] != "sbatch"
    try:
        # In a session of its own, so that Ctrl-C cannot lose a job id on its way to us.
        done = subprocess.run(
            command,
            input=text,
            env={k: v for k, v in os.environ.items() if not (is_query and k.startswith(_FILTERS))},
            capture_output=True,
            text=True,
            timeout=limit,
            start_new_session=True,
        )
    except FileNotFoundError as error:
        raise HostError(
            f"{command[0]} is not on PATH. Use --slurm on a cluster's login node."
        ) from error
    except subprocess.TimeoutExpired as error:
        raise HostError(
            f"{command[0]} gave no answer in {limit:g} s. Check the Slurm controller."
        ) from error
    if done.returncode:
        raise HostError(
            f"{command[0]} refused: {done.stderr.strip()}. Check [slurm] in the config."
        )
    return done.stdout
