"""What `ci-toolkit pytest` takes from the config."""

import sys

import pytest

from ci_toolkit.config import load_config
from ci_toolkit.lanes.plain import plain_lane
from ci_toolkit.model.config import A_YEAR
from tests.workers.driving import spread, write_tests

SELECTING = "tests = ['other']\nmarkers = 'never'\nignore = ['test_a.py']\ncwd = 'other'"


def test_it_reads_its_table_but_no_key_that_selects_tests(repo):
    write_tests(repo, "test_a.py", "assert os.environ['OWN'] and 'SUITES' not in os.environ", "print(os.environ['A'], os.environ['B']); 1/0")  # fmt: skip
    repo.write("other/keep", "")
    python = repo.write("../python", f'#!/bin/sh\ntouch used\nexec "{sys.executable}" "$@"', True)
    keys = (
        f"spread = true\njobs = 1\nenv.OWN = '1'\nsecrets = ['B']\npython = '{python}'\n{SELECTING}"
    )
    repo.write("ci.toml", f"[defaults]\nenv.SUITES = '1'\nsecrets = ['A']\n[lanes.pytest]\n{keys}")
    outcomes = spread(repo, status=1, env={"A": "first-s3cret", "B": "second-s3cret"})
    assert list(outcomes.values()) == ["passed", "failed"] and (repo / "used").exists()
    first_line = "settings from [lanes.pytest] in ci.toml, except tests, markers, ignore, cwd\n"
    assert repo.output.startswith(first_line) and "s3cret" not in repo.output
    assert "1 pytest process" in repo.output
    assert "3 pytest worker(s)" in repo.cli("pytest", "--jobs", "3", "--dry-run")


@pytest.mark.parametrize(
    ("table", "timeout", "jobs"),
    [
        ("[lanes.pytest]\nspread = true\njobs = 3", A_YEAR, 3),
        ("[lanes.pytest]\nspread = true\ntimeout = 1800", 1800, None),
        ("[lanes.base]\nspread = true\ntimeout = 5\n[lanes.pytest]\nextends = 'base'", 5, None),
        ("[lanes.pytest]\ntimeout = 5", A_YEAR, None),
        ("[defaults]\ntimeout = 5\njobs = 3", A_YEAR, None),
    ],
)
def test_only_a_spread_table_counts_and_only_its_own_time_limit(tmp_path, table, timeout, jobs):
    (tmp_path / "ci.toml").write_text(table)
    lane, line = plain_lane(load_config(tmp_path))
    assert (lane.timeout, lane.jobs, bool(line)) == (timeout, jobs, "spread" in table)
