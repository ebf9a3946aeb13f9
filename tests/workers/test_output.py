"""What a spread lane prints and writes is pytest's own."""

import json
import sys
from xml.etree import ElementTree

import pytest

from tests.runner.test_output import read_until
from tests.workers.driving import MEET, spread, with_plugins, write_tests


def plain(repo, *arguments, status=0):
    return repo.cli("-m", "pytest", *arguments, program=sys.executable, status=status)


def test_quiet_output_is_pytests_with_a_few_lines_of_ours(repo):
    write_tests(repo, "test_a.py", *["assert 0"] * 25)
    theirs = plain(repo, "-q", "--tb=no", "-rf", status=1).splitlines()
    spread(repo, "--jobs", 1, "-q", "--tb=no", "-rf", status=1)
    ours = repo.output.splitlines()
    assert ours[1 : len(theirs)] == theirs[:-1] and len(ours) <= len(theirs) + 13
    assert "lower bound" not in repo.output


def test_a_failure_is_shown_once_and_junit_is_whole(repo):
    repo.write(
        "test_a.py",
        """
        import pytest
        def test_property(record_property): record_property("speed", 3)
        @pytest.mark.xfail(reason="known bug")
        def test_xfail(): assert 0
        @pytest.mark.xfail
        def test_xpass(): pass
        @pytest.mark.parametrize("n", range(25))
        def test_fails(n): raise KeyError(f"clue{n}!")
        """,
    )
    spread(repo, "--jobs", 2, "--junitxml=own.xml", "-rN", status=1)
    assert repo.output.count("clue7!") == 1
    assert "1 passed, 25 failed, 1 xfailed, 1 xpassed in" in repo.output.splitlines()[-1]
    junit = ElementTree.parse(repo / "own.xml")
    assert junit.find(".//property").attrib == {"name": "speed", "value": "3"}
    assert junit.find(".//skipped").get("message") == "known bug"
    assert [f.text.count("def test_fails") for f in junit.iter("failure")] == [1] * 25


def test_the_report_log_has_the_tests_of_all_workers(repo):
    with_plugins(repo, "pytest_reportlog")
    for name in "ab":
        write_tests(repo, f"test_{name}.py", "meet()", head=MEET)
    spread(repo, "--devices", "0,1", "--", "--report-log=r.log")
    records = map(json.loads, (repo / "r.log").read_text().splitlines())
    called = sorted(record["nodeid"] for record in records if record.get("when") == "call")
    assert called == ["test_a.py::test_0", "test_b.py::test_0"]


@pytest.mark.parametrize("flag", ["--co", "--version", "--fixtures", "--markers", "--setup-plan"])
def test_a_command_that_only_informs_behaves_as_in_pytest(repo, flag):
    write_tests(repo, "test_a.py", "assert 0")
    theirs = plain(repo, "-q", flag).splitlines()
    ours = repo.cli("pytest", "-q", flag).splitlines()
    assert set(theirs[:-1] or theirs) <= set(ours) and not any("FAILED" in line for line in ours)
    assert not (repo / ".ci-toolkit/runs").exists()


def test_listing_no_test_has_pytests_status(repo):
    repo.cli("pytest", "--co", status=5)


@pytest.mark.parametrize(("word", "said"), [("--bogus", "unrecognized"), ("no.py", "not found")])
def test_wrong_usage_is_no_failed_test(repo, word, said):
    write_tests(repo, "test_a.py", "pass")
    output = repo.cli("pytest", word, status=2)
    assert output.count(said) == 1 and "FAILED" not in output


def test_uncaptured_output_is_live(repo):
    write_tests(repo, "test_a.py", "print('begun'); [time.sleep(0.01) for _ in iter(lambda: os.path.exists('go'), True)]")  # fmt: skip
    process = repo.start("pytest", "-s", "--jobs", 2)
    read_until(process, "begun")
    repo.write("go", "")
    assert process.wait(60) == 0


def test_a_breakpoint_names_the_flag_that_it_needs(repo):
    write_tests(repo, "test_a.py", "breakpoint(); pass")
    spread(repo, "--jobs", 1, status=1)
    assert "Add --interactive" in repo.output


def test_stopping_at_a_failure_is_said_in_pytests_words(repo):
    write_tests(repo, "test_a.py", "assert 0", "pass")
    spread(repo, "--jobs", 1, "-x", status=1)
    assert "FAILED pytest: 1 failed, 1 not run in" in repo.output and "lane" not in repo.output


def test_in_a_workflow_a_tests_text_is_no_command(repo):
    write_tests(repo, "test_a.py", "print('::error::mine'); assert 0")
    spread(repo, "--jobs", 1, status=1, env={"GITHUB_ACTIONS": "true"})
    token = repo.output.partition("::stop-commands::")[2].split()[0]
    before, _, after = repo.output.partition(f"\n::{token}::\n")
    assert "\n::error::mine" in before and "\n::error::mine" not in after
    assert "::error file=test_a.py" in after


@pytest.mark.parametrize("path", [".test_durations", "elsewhere.json"])
def test_with_pytest_split_durations_are_stored_in_its_format(repo, path):
    python = with_plugins(repo, "pytest-split")
    write_tests(repo, "test_a.py", "time.sleep(0.3)", "pass", "pass")
    repo.write(path, json.dumps({"test_a.py::test_1": 9, "other.py::test_it": 2}))
    given = ["--durations-path", path] * (path != ".test_durations")
    spread(repo, "--store-durations", *given)
    stored = json.loads((repo / path).read_text())
    assert stored.pop("other.py::test_it") == 2
    assert sorted(stored) == [f"test_a.py::test_{n}" for n in range(3)]
    assert max(stored, key=stored.get) == "test_a.py::test_0"
    split = ["--splits", 2, "--group", 1, *given]
    assert "1 passed, 2 deselected" in repo.cli("-m", "pytest", *split, program=python)


@pytest.mark.parametrize("environment", ["pytest8", "pytest9-xdist"])
def test_updating_snapshots_deletes_only_those_that_no_test_has(repo, environment):
    with_plugins(repo, "syrupy", environment=environment)
    for name in "ab":
        body = f"os.path.exists('{name}.crash') and os.abort(); assert snapshot == 1"
        repo.write(f"test_{name}.py", f"import os\ndef test_0(snapshot): {body}\ndef test_1(snapshot): assert snapshot == 2")  # fmt: skip
    repo.write(".gitignore", "out\n__pycache__\n.pytest_cache\n*.crash")

    def update(*flags, status=0):
        spread(repo, *flags, "--", "--snapshot-update", status=status)
        return {path.name: path.read_text() for path in (repo / "__snapshots__").iterdir()}

    whole = update("--devices", "0,1")
    assert [text.count("# name:") for text in whole.values()] == [2, 2]
    repo.commit()
    assert update("--devices", "0,1") == whole
    assert update("--jobs", 2, "--part", "1/2") == whole
    assert update("--jobs", 1, "--part", "2/3", "--split-files") == whole
    repo.write("a.crash", "")
    assert update("--jobs", 2, "--reuse", "exact", status=1) == whole
    assert update("--jobs", 1, status=1) == whole
    (repo / "a.crash").unlink()
    assert update("--jobs", 2, "--failed") == whole
    update("--jobs", 2, "--reuse", "exact")
    assert update("--jobs", 2, "--reuse", "exact") == whole and "reused" in repo.statuses().values()
    repo.write("test_b.py", "def test_1(snapshot): assert snapshot == 2")
    assert update("--jobs", 2)["test_b.ambr"].count("# name:") == 1
