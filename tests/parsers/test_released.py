"""Results that were written without causes get them when they are read."""

import json

import pytest

from ci_toolkit.model.result import Run
from ci_toolkit.parsers.results import load_run
from tests.released.test_stored_8980ecb import STORED


@pytest.mark.parametrize(
    ("folder", "cause", "causes"),
    [
        ("suite", None, {
            "crashes.py": "crash", "disabled.py": "disabled", "empty.py": "no_tests", "exits.py": "exit_status",
            "fails.py": "tests_failed", "flaky.py": None, "hangs.py": "time_limit", "leaves.py": "unfinished",
            "other_runner.py": "disabled_on_runner", "passes.py": None, "raises.py": "exception", "skips.py": "skipped_itself",
        }),
        ("stopped", "signal", {"t_a.py": "signal", "t_b.py": "signal"}),
        ("pipeline", None, {
            "ex/a:native:cpu": None, "ex/b:native:cpu": "exit_status",
            "ex/c:native:cpu": "dependency_failed", "ex/d:native:cpu": "unsupported",
        }),
    ],
)  # fmt: skip
def test_released_results_get_their_causes(folder, cause, causes):
    run = load_run(STORED / folder, Run)
    assert (run.cause, {result.id: result.cause for result in run.results}) == (cause, causes)
    assert all(r.steps[-1].cause == r.cause for r in run.results if r.steps)


def test_a_stated_cause_wins_over_the_wording_and_an_unknown_one_is_read(repo):
    report = json.loads((STORED / "stopped/results.json").read_text())
    report["results"][0]["cause"], report["results"][1]["cause"] = "environment", "from_the_future"
    run = load_run(repo.write("results.json", json.dumps(report)), Run)
    assert [result.cause for result in run.results] == ["environment", "other"]
