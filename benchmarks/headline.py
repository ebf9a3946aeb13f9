"""What a pull request takes: a project's last commits, with all that we recommend.

The peers are plain pytest, and `xdist -n auto` with lasting caches and one thread for each worker.
They run every test at every commit, so a few commits give their time. The times are kept, and
`python -m benchmarks.chart` draws the README's chart from them.
"""

import json
import os
import statistics
from pathlib import Path

from benchmarks.chart import MEASURED
from benchmarks.fresh_runner import UNSET, Outcome, of_real_history
from benchmarks.harness import Rows

PEERS_EVERY = 10


def measure(scratch: Path) -> Rows:
    if not (history := of_real_history(scratch)):
        yield UNSET
        return
    runner, (base, *commits) = history
    yield "functions that fail at the first or the last commit", str(len(runner.left_out))
    first = runner.ours(base)
    yield "the base, with nothing stored", f"{first.seconds:.0f} s"
    latest = dict(first.tests)
    times: dict[str, list[float]] = {"pytest": [], "xdist": [], "ci-toolkit": []}
    for number, commit in enumerate(commits, 1):
        own = runner.ours(commit)
        latest = {file: latest[file] for file in own.reused} | own.tests
        times["ci-toolkit"].append(round(own.seconds, 1))
        line = f"{own.seconds:.1f} s, {len(own.reused)} files reused, {len(own.red)} red"
        if number % PEERS_EVERY == 0:
            for name, peer in (("pytest", runner.plain(commit)), ("xdist", runner.xdist(commit))):
                times[name].append(round(peer.seconds, 1))
                line += f"; {name} {peer.seconds:.1f} s, {_agreement(latest, peer)}"
        yield commit[:8], line + own.reason
    MEASURED.mkdir(exist_ok=True)
    project = Path(os.environ["BENCHMARK_PROJECT"]).name
    (MEASURED / f"{project}.json").write_text(f"{json.dumps(times)}\n")
    ours = times.pop("ci-toolkit")
    figures = {"mean": statistics.mean(ours), "median": statistics.median(ours), "worst": max(ours)}
    yield "ci-toolkit", ", ".join(f"{name} {seconds:.1f} s" for name, seconds in figures.items())
    for name, theirs in times.items():
        mean = statistics.mean(theirs)
        shares = (f"{figure} {seconds / mean:.2f}" for figure, seconds in figures.items())
        yield f"over the {mean:.1f} s of {name}", ", ".join(shares)


def _agreement(ours: dict[str, dict[str, list[str]]], peer: Outcome) -> str:
    """A reused file stands for the outcomes that its tests had when it last ran."""
    own, other = (
        {test: ending for tests in files.values() for test, ending in tests.items()}
        for files in (ours, peer.tests)
    )
    differing = sorted(t for t in own.keys() | other.keys() if own.get(t) != other.get(t))
    named = "".join(f" [{t}: {own.get(t)} and {other.get(t)}]" for t in differing[:3])
    return f"{len(differing)} of {len(other)} outcomes differ{named}"
