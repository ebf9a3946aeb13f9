"""Compares what a release stored with what this version reads."""

import json
import shutil

import msgspec

from ci_toolkit.model.result import Result, Run

RELEASES = ("8980ecb", "3b2758a")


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
