"""What the history says about tests, from this checkout, from folders and from GitHub."""

import io
import shutil
import tomllib
import zipfile
from contextlib import closing

import pytest

from ci_toolkit.rules.signature import signature_of
from tests.environments import TRACING, python_of
from tests.stand_ins.github import TOKEN, GitHub

TESTS = """
import os, pytest
def test_steady(): pass
def test_never(): pytest.skip()
def test_sometimes(): os.environ.get("SKIP") and pytest.skip()
def test_shaky(): assert not os.environ.get("SHAKE")
def test_broken(): assert {broken}
"""


def known(repo, out="../out"):
    cases = (case for result in repo.results(out).values() for case in result["cases"])
    return {
        case["test"].partition("::test_")[2]: case["known"] for case in cases if "known" in case
    }


def run(repo, *flags, out="../out", **env):
    process = repo.start("pytest", "--jobs", 1, "--out", out, *flags, env=env)
    repo.output = process.communicate()[0]
    assert process.returncode == int("FAILED pytest" in repo.output), repo.output
    return known(repo, out)


def change(repo, broken, more=""):
    repo.write(".gitignore", "__pycache__")
    repo.write("test_a.py", TESTS.format(broken=broken) + more)
    return repo.commit()


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        ("assert 0.51 < 1e-3", "assert -12 < 0.001", True),
        ("KeyError: <A object at 0x7f3a2c>", "KeyError: <A object at 0x55d0ff>", True),
        ("OSError: no '/tmp/pytest-of-a/x y/f'", "OSError: no '/var/ci-k2_a/test_0/f'", True),
        ("failed in /tmp/ci-abc/x.so\nmore", "failed in /work/2/tmpk2_ab9xz/x.so\nother", True),
        (
            "job 0a1b2c3d-aaaa-bbbb-cccc-0123456789ab",
            "job fa1b2c3d-aaaa-bbbb-cccc-f123456789ab",
            True,
        ),
        ("KeyError: 'width'", "KeyError: 'height'", False),
        ("ValueError: 1", "TypeError: 1", False),
    ],
)
def test_a_signature_survives_only_what_changes_by_itself(one, other, is_same):
    assert (signature_of(one) == signature_of(other)) == is_same


def test_every_failure_says_what_is_known_in_each_report(repo, tmp_path):
    change(repo, "SIZE == 2", "SIZE = 1")
    assert run(repo) == {"broken": "unknown"}
    repo.commit()  # The merge base itself has had no run.
    repo.git("checkout", "-qb", "topic")
    change(repo, "SIZE == 2", "SIZE = 30\ndef test_added(): assert 0")
    summary = tmp_path / "summary"
    assert run(repo, SHAKE="1", GITHUB_STEP_SUMMARY=str(summary)) == {
        "broken": "base",
        "added": "new",
        "shaky": "new",
    }
    merged = repo.cli(
        "merge",
        "../out",
        "--out",
        "../merged",
        status=1,
        env={"CI_TOOLKIT_HISTORY": str(tmp_path / "none")},
    )
    for text in (
        repo.output,
        merged,
        summary.read_text(),
        (repo / "../out/report.html").read_text(),
    ):
        where = f"on the host {repo.report('../out')['host']}"
        assert f"not new: the base fails in the same way; {where}" in text
    assert repo.results("../out")["test_a.py"]["known"] == "new"
    run(repo)
    assert run(repo, SHAKE="1")["shaky"] == "flaky"
    change(repo, "len(None)")
    assert run(repo) == {"broken": "new"}


def test_runs_with_other_arguments_or_another_python_are_not_compared(repo):
    repo.write("conftest.py", "def pytest_addoption(parser): parser.addoption('--dtype')")
    change(repo, "1", "def test_dtype(request): assert request.config.option.dtype != 'fp8'")
    run(repo, "--dtype=fp32")
    assert run(repo, "--dtype=fp8") == {"dtype": "unknown"}
    other = ["--python", python_of(TRACING)]
    assert run(repo, *other, "--", "--dtype=fp32", SHAKE="1") == {"shaky": "unknown"}
    assert repo.json("history")["flaky_tests"] == []
    alike = ("--dtype", "fp32", "-vx", "--tb", "line", "--junitxml=../own.xml", "test_a.py")
    assert run(repo, *alike, SHAKE="1") == {"shaky": "flaky"}


@pytest.mark.parametrize("is_retried", [False, True])
def test_an_old_flake_explains_only_a_failure_of_its_own_kind(repo, is_retried):
    fetch = """
def test_fetch():
    if os.path.exists("../down"): os.remove("../down"); raise TimeoutError("no answer")
    {}
"""
    change(repo, "1", fetch.format("pass"))
    repo.write("../down", "")
    run(repo, *["--enable-retry", "--retry-wait-seconds", "0"] * is_retried)
    run(repo)
    repo.git("checkout", "-qb", "topic")
    change(repo, "1", fetch.format("len(None)"))
    assert run(repo) == {"fetch": "new"}
    repo.write("../down", "")
    assert run(repo) == {"fetch": "flaky"}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("assert size == 1", "assert size + 1 == 2"),
        ("assert size == 1", "assert size == 1"),
        ("assert (\n size\n == 1)", "assert (\n size\n == 3)"),
        ("unittest.TestCase().assertEqual(size, 1)", "unittest.TestCase().assertEqual(size, 3)"),
    ],
)
def test_two_assertions_of_one_test_are_two_failures(repo, first, second):
    test = f"def test_two():\n import unittest\n size = {{}}\n {first}\n size = 5\n {second}"
    change(repo, "1", test.format(2))
    run(repo)
    repo.git("checkout", "-qb", "topic")
    change(repo, "1", "\n\n" + test.format(4))
    assert run(repo) == {"two": "base"}
    change(repo, "1", test.format(1))
    assert run(repo) == {"two": "new"}


def test_a_test_that_the_base_deselected_is_not_new(repo):
    slow = "@pytest.mark.slow\n@pytest.mark.parametrize('n', [{}])\ndef test_slow(n): assert 0"
    change(repo, "1", slow.format("16"))
    run(repo, "-m", "not slow")
    repo.git("checkout", "-qb", "topic")
    change(repo, "1", slow.format("16, 32"))
    assert run(repo) == {"slow[16]": "unknown", "slow[32]": "new"}


def test_a_pull_requests_run_and_a_changed_checkouts_are_never_taken_for_the_base(repo):
    change(repo, "0")
    run(repo, GITHUB_EVENT_NAME="pull_request")
    repo.write("edit.py", "")
    run(repo, SHAKE="1")
    assert not repo.report("../out")["clean"]
    repo.git("checkout", "-qb", "topic")
    repo.commit()
    assert run(repo) == {"broken": "unknown"}


def test_a_shallow_merge_finds_an_earlier_run_of_its_base_branch(repo, tmp_path):
    change(repo, "0")
    run(repo, out="../base/first")
    repo.commit()
    repo.git("checkout", "-qb", "topic")
    repo.commit()
    repo.git("checkout", "-q", "--detach", "main")
    later = "2099-01-01T00:00:00Z"
    repo.cli(
        "-c",
        "user.name=a",
        "-c",
        "user.email=a@example.invalid",
        "merge",
        "--no-ff",
        "-m",
        "m",
        "topic",
        program="git",
        env={"GIT_COMMITTER_DATE": later},
    )
    repo.git("clone", "-q", "--depth", "1", repo.root.as_uri(), "../clone")
    github = {
        "GITHUB_REF": "refs/pull/1/merge",
        "GITHUB_BASE_REF": "main",
        "GITHUB_SHA": repo.git("rev-parse", "HEAD"),
    }
    repo.root = tmp_path / "clone"
    assert run(repo, CI_TOOLKIT_BASE_RESULTS=str(tmp_path / "base"), **github) == {"broken": "base"}


@pytest.fixture
def runs(repo, tmp_path):
    """A regression with its fix, and a test that passed and failed at one commit."""
    for number, (broken, env) in enumerate(
        [("1", {"SKIP": "1"}), ("0", {}), ("2", {}), (None, {"SHAKE": "1"})]
    ):
        if broken:
            change(repo, broken)
        run(repo, out=f"../runs/{number}", **env)
    repo.cli("merge", "../runs/3", "--out", "../runs/merged", status=1)
    return tmp_path / "runs"


def check(shown):
    def tests(key):
        return {row["test"].partition("::test_")[2]: row.get("times") for row in shown[key]}

    assert tests("flaky_tests") == {"shaky": 1} and tests("always_skipped") == {"never": 4}
    assert tests("failing_tests") == {"broken": 1, "shaky": 1} and len(tests("slowest_tests")) == 4
    assert [(row["suite"], row["runs"]) for row in shown["suites"]] == [("pytest", 4)]


def test_a_run_counts_once_however_it_is_read(repo, runs, tmp_path):
    check(repo.json("history"))
    entries = repo.dispatch("history", "--by", "test").partition("add this to the config")[2]
    assert [entry["test"] for entry in tomllib.loads(entries)["quarantine"]] == [
        "test_a.py::test_shaky"
    ]
    assert "flaky tests" not in repo.dispatch("history", "--by", "device")
    shutil.rmtree(repo / ".ci-toolkit")
    shutil.copytree(runs, tmp_path / "again")
    repo.write("../again/bad/results.json", "{")
    for _ in range(2):
        check(repo.json("history", "--from", runs, tmp_path / "again", "--since", "7d"))
    assert repo.json("history", "--from", runs / "0")["suites"][0]["runs"] == 1
    assert "No run" in repo.dispatch("history")
    assert "No run" in repo.dispatch("history", "--from", runs, "--since", "2099-01-01")
    assert "--since takes" in repo.dispatch("history", "--since", "soon", status=2)
    repo.write("ci.toml", entries)
    run(repo, SHAKE="1")
    assert repo.statuses("../out") == {"test_a.py": "quarantined"}


def test_the_workflows_results_are_fetched_from_github_once(repo, runs):
    def zipped(name):
        with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
            archive.write(runs / name / "results.json", "results.json")
        return data.getvalue()

    with closing(GitHub()) as github:
        for name in "012":
            github.add_run(artifacts={"lane-pytest.1": zipped(name), "notes": b"not a zip"})
        github.add_run(artifacts={"lane-pytest.1.1": b"", "merged.lane-pytest.1": zipped("merged")})
        repo.git("remote", "add", "origin", "https://github.com/o/r")
        env = {"GITHUB_API_URL": github.url, "GH_TOKEN": TOKEN}
        for downloads in (7, 10):
            check(repo.json("history", "--github", env=env))
            assert len(github.log_requests) == downloads
        assert not any(token for *_, token in github.log_requests)
