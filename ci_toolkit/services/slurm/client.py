"""Slurm's own commands. None needs an accounting database."""

import re
import subprocess
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ci_toolkit.model.errors import HostError

_LIMIT = 60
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


def submit(options: Sequence[str], script: str) -> str:
    return _call("sbatch", "--parsable", *options, text=script).strip().partition(";")[0]


def tasks(name: str, limit: float = _LIMIT) -> dict[tuple[str, int], Task]:
    """By (array id, index). Slurm forgets an ended task after some minutes."""
    listing = _call(
        "squeue", "-h", "-a", "-r", "-t", "all", "-n", name, "-o", "%F|%K|%T|%r", limit=limit
    )
    rows = (line.split("|", 3) for line in listing.splitlines() if line.count("|") >= 3)
    return {(id, int(n)): Task(state, why) for id, n, state, why in rows if n.isdigit()}


def cancel(ids: Collection[str]) -> None:
    _call("scancel", "--quiet", *ids, limit=4)


def capacity(partition: str | None, gres: str | None) -> int:
    """How many tasks the partition could run at once, going by its nodes' devices."""
    where = ["-p", partition] if partition else []
    nodes = dict(
        line.split("|", 1) for line in _call("sinfo", "-h", "-N", *where, "-o", "%N|%G").split()
    )
    each = int(wanted[1]) if gres and (wanted := re.search(r":([1-9]\d*)$", gres)) else 1
    kind = re.escape((gres or "").partition(":")[0])
    counts = [
        sum(map(int, re.findall(rf"\b{kind}:(?:[\w.-]+:)?(\d+)", has))) for has in nodes.values()
    ]
    return max(sum(count // each for count in counts) if gres else 0, len(nodes), 1)


def _call(*command: str, text: str = "", limit: float = _LIMIT) -> str:
    try:
        # In a session of its own, so that Ctrl-C cannot lose a job id on its way to us.
        done = subprocess.run(
            command,
            input=text,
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
