"""Replays a project's last commits with traced reuse, and then plants faults in the last one.

The peers are `xdist -n auto` with lasting caches, which is also the oracle, and pytest-testmon with
the same flag and caches.
"""

import os
import shutil
import statistics
from collections import Counter
from pathlib import Path

from benchmarks import faults
from benchmarks.fresh_runner import UNSET, Outcome, Runner, of_real_history
from benchmarks.harness import Rows, ratios

PEERS_EVERY = 3


def measure(scratch: Path) -> Rows:
    if not (history := of_real_history(scratch)):
        yield UNSET
        return
    yield "functions that fail at the first or the last commit", str(len(history[0].left_out))
    for name in os.environ.get("BENCHMARK_PARTS", "commits,faults").split(","):
        yield from {"commits": _commits, "faults": _faults}[name](*history)


def _commits(runner: Runner, commits: list[str]) -> Rows:
    """A share of the test time goes by each file's or test's latest time."""
    runner.ours(commits[0], mode="off")  # This fills the compile cache for both.
    plain, full = runner.ours(commits[0], mode="off"), runner.ours(commits[0])
    yield (
        f"tracing and storing {len(full.ran)} files, over {plain.seconds:.0f} s",
        f"{full.seconds / plain.seconds:.2f}",
    )
    latest, shares, theirs = dict(full.ran), [], []
    walls, misses = Counter[str](), Counter[str]()
    for number, commit in enumerate(commits[1:], 1):
        own = runner.ours(commit)
        latest |= own.ran
        spent = sum(own.ran.values())
        shares.append(spent / (spent + sum(latest[file] for file in own.reused)))
        line = f"{shares[-1]:.2f} of the test time in {own.seconds:.0f} s, {len(own.red)} red"
        if number % PEERS_EVERY == 0:
            runner.testmon(commits[number - 1])  # Like us, it may know the commit before.
            truth, testmon = runner.xdist(commit), runner.testmon(commit)
            theirs.append(sum(truth.ran.get(t, 0) for t in testmon.ran) / sum(truth.ran.values()))
            walls.update(xdist=truth.seconds, testmon=testmon.seconds, ours=own.seconds)
            misses.update(_misses(truth, own, testmon))
            line += f"; xdist {truth.seconds:.0f} s, testmon {testmon.seconds:.0f} s"
            line += _disputed(truth, own)
        walls.update({"ours, at all commits": own.seconds / PEERS_EVERY})
        yield commit[:8], line + own.reason
    mean, median = statistics.mean(shares), statistics.median(shares)
    yield (
        "test time",
        f"mean {mean:.2f}, median {median:.2f}; testmon {statistics.mean(theirs):.2f}",
    )
    base = walls.pop("xdist")
    yield f"wall time, over xdist's {base / len(theirs):.0f} s", ratios(walls, base, 2)
    yield "red files", ", ".join(f"{name} {count}" for name, count in misses.items())


def _faults(runner: Runner, commits: list[str]) -> Rows:
    """Each fault meets the stores as the last commit has left them."""
    runner.ours(last := commits[-1])
    runner.testmon(last)
    chosen, clean, total = (
        faults.choose(runner.folder, runner.paths),
        runner.kept.with_name("clean"),
        Counter[str](),
    )
    shutil.copytree(runner.kept, clean)
    for fault in chosen:
        truth, own, testmon = (
            run(last, fault) for run in (runner.xdist, runner.ours, runner.testmon)
        )
        total.update(misses := _misses(truth, own, testmon))
        yield (
            f"{fault.kind}, near {fault.name} in {fault.path}",
            f"{misses}; we ran {len(own.ran)} files{_disputed(truth, own)}{own.reason}",
        )
        shutil.rmtree(runner.kept)
        shutil.copytree(clean, runner.kept)
    yield f"{len(chosen)} faults: red files", ", ".join(f"{k} {n}" for k, n in total.items())


def _misses(truth: Outcome, own: Outcome, testmon: Outcome) -> dict[str, int]:
    """A miss is a file that is red in the full run, and green in the other."""

    def missed(other: Outcome) -> int:
        if "." in truth.red | other.red:
            return 0 if other.red else len(truth.red)
        return len(truth.red - other.red)

    return {"in all": len(truth.red), "we missed": missed(own), "testmon missed": missed(testmon)}


def _disputed(truth: Outcome, own: Outcome) -> str:
    """Names the first few files that are red in only one of the two runs."""
    only = (f"only for {'us' if f in own.red else 'xdist'}: {f}" for f in truth.red ^ own.red)
    lines = (one + " (reused)" * (one.split()[-1] in own.reused) for one in sorted(only)[-4:])
    return "".join(f"; red {line}" for line in lines)
