"""Compares what a release stored with what this version reads."""

import gzip
import json
import shutil

import msgspec

from ci_toolkit.model.result import Result, Run

RELEASES = ("8980ecb", "3b2758a", "366d1a0")


def like(stored, now):
    """`now` without the fields that were added after `stored` was written."""
    if isinstance(stored, dict) and isinstance(now, dict):
        return {key: like(value, now[key]) for key, value in stored.items() if key in now}
    if isinstance(stored, list) and isinstance(now, list) and len(stored) == len(now):
        return list(map(like, stored, now))
    return now


def read_back(text, kind):
    return json.loads(msgspec.json.encode(msgspec.json.decode(text, type=kind)))


def assert_results_are_whole(repo, folder):
    text = (folder / "results.json").read_text()
    stored = json.loads(text)
    assert like(stored, read_back(text, Run)) == stored
    shutil.copytree(folder, repo / "out")
    repo.cli("report", "out")
    page = (repo / "out/report.html").read_text()
    assert all(result["id"] in page for result in stored["results"])


def assert_events_are_whole(folder, count):
    lines = (folder / "events.jsonl").read_text().splitlines()
    assert len(lines) == count
    for line in lines:
        stored = json.loads(line)
        assert like(stored, read_back(line, Result) | {"format": 1}) == stored


def use_passes(repo, stored):
    """Puts a stored pass in place of the one that the repository has. Returns the id of its run.

    A pass holds only for the version and host that made it, so it is given those of today.
    """
    store = repo / ".ci-toolkit/passes"
    (new,) = store.rglob("*.pass")
    today = json.loads(gzip.decompress(new.read_bytes()))
    shutil.rmtree(store)
    shutil.copytree(stored, store)
    (old,) = store.rglob("*.pass")
    released = json.loads(gzip.decompress(old.read_bytes()))
    moved = released | {key: today[key] for key in ("environment", "variables")}
    old.unlink()
    new.write_bytes(gzip.compress(json.dumps(moved).encode()))
    return released["run_id"]
