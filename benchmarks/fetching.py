"""Fetching logs from a GitHub stand-in that answers after 100 ms."""

from contextlib import closing
from pathlib import Path

from benchmarks.harness import Rows, timed
from ci_toolkit.est_time import Samples
from ci_toolkit.est_time.from_github import WORKERS, Gatherer
from ci_toolkit.model.config import EstTimes
from ci_toolkit.model.registration import Registration
from ci_toolkit.services.github.actions import Actions
from ci_toolkit.services.github.client import Client
from tests.stand_ins.github import TOKEN, GitHub, actions_log


def measure(scratch: Path) -> Rows:
    files = [Registration(f"{n}.py", 1, "cuda", "s", 1) for n in range(30)]
    noise = ["Loading checkpoint shards: 50%"] * 1000
    logs = [actions_log(*noise, f"filename='/w/{file.file}', elapsed=9,") for file in files]
    with closing(GitHub(latency=0.1)) as github:
        for _ in range(20):
            github.add_run(*((f"s ({n})", "success", log) for n, log in enumerate(logs)))

        def fetch(workers: int) -> None:
            actions = Actions(Client(github.url, TOKEN, 0, print), "o/r")
            gatherer = Gatherer(
                actions, scratch / str(workers), Samples(files), EstTimes(window=20)
            )
            if gatherer.gather(lambda fetched: None, workers).logs != 600:
                raise SystemExit("some logs were not read")

        serial, ours = timed(lambda: fetch(1)), timed(lambda: fetch(WORKERS))
    yield (
        "20 runs of 30 jobs, against one request at a time",
        f"{serial / ours:.1f}x faster ({ours:.0f} s)",
    )
