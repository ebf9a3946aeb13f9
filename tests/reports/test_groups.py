"""Failures that are alike are told once, with one command that reruns them."""

import shlex

import pytest

BUGS = {
    "an exception": ("def scale(x): return len(x)", 1),
    "a wrong value": ("def scale(x): return -1", 12),
}


def write(repo, library):
    repo.write("lib.py", library)
    for n in range(12):
        repo.write(f"tests/test_{n}.py", f"import lib\ndef test_it(): assert lib.scale({n}) == {n}")
    repo.write("tests/test_fine.py", "def test_it(): pass")
    repo.write("pytest.ini", "[pytest]\npythonpath = .")
    repo.commit()


def ours(output):
    """The lines before and after pytest's own."""
    lines = output.splitlines()
    first = next(n for n, line in enumerate(lines) if "test session starts" in line)
    last = next(n for n, line in enumerate(lines) if line.startswith("=") and " passed in " in line)
    return lines[:first] + lines[last + 1 :]


@pytest.mark.parametrize("bug", BUGS)
@pytest.mark.parametrize("command", [("pytest", "-n", "2"), ("lane", "plain")])
def test_12_failures_of_one_bug_add_30_lines_at_most_and_the_commands_rerun_them(
    repo, bug, command, tmp_path
):
    library, kinds = BUGS[bug]
    repo.write("ci.toml", "[lanes.plain]\ntests = ['tests']")
    write(repo, library)
    summary = {"GITHUB_STEP_SUMMARY": str(tmp_path / "summary")}
    lines = ours(repo.cli(*command, "--out", "../out", status=1, env=summary))
    commands = [line.removeprefix("  rerun: ") for line in lines if line.startswith("  rerun: ")]
    assert len(lines) <= 30 and len(commands) == min(kinds, 4), "\n".join(lines)
    assert lines[lines.index(f"  rerun: {commands[-1]}") + 1].startswith("`ci-toolkit triage`")
    for report in (tmp_path / "summary", tmp_path / "out/report.html"):
        text = report.read_text()
        assert text.count(f"ci-toolkit {command[0]} ") == kinds and "ci-toolkit triage" in text
    assert repo.git("rev-parse", "HEAD")[:12] in text
    rerun = []
    for line in commands:
        words = shlex.split(line)
        start = words.index("ci-toolkit") + 1
        end = words.index("--")
        repo.cli(*words[start:end], "--out", "../again", *words[end:], status=1)
        rerun += (case["test"] for r in repo.results("../again").values() for case in r["cases"])
    assert sorted(rerun) == sorted(f"tests/test_{n}.py::test_it" for n in range(12))


def test_under_q_a_group_has_no_ids_and_a_known_failure_needs_no_triage(repo):
    write(repo, BUGS["an exception"][0])
    repo.cli("pytest", status=1)
    added = repo.cli("pytest", "-q", status=1).partition("12 failed: TypeError")[2]
    assert "not new" in added and "\n  tests/" not in added and "triage" not in added


def test_a_green_run_adds_little_and_timing_lines_only_in_ci(repo):
    write(repo, "def scale(x): return x")
    workers, blank, results, verdict = ours(repo.cli("pytest", "-n", "2"))
    assert "worker" in workers and results.startswith("results: ") and not blank
    assert verdict.startswith("PASSED pytest: 13 passed")
    assert repo.cli("pytest", env={"CI": "true"}).count("filename=") == 13


def test_a_suites_files_that_fail_alike_share_one_log_tail_and_one_command(repo):
    repo.write("ci.toml", "[suites.s]\nfiles = ['tests']\nbackend = 'cpu'\nmax_fail = 100")
    write(repo, BUGS["an exception"][0])
    recap = repo.cli("run", "s", status=1).partition("--- 12 failed: TypeError")[2]
    (line,) = [line for line in recap.splitlines() if line.startswith("  rerun: ")]
    assert recap.count("the end of the log") == 1
    assert "12 failed in" in repo.cli(*shlex.split(line)[2:], status=1)


def test_a_message_that_starts_on_its_second_line_still_explains_its_group(repo):
    for name, text in (("a", "Not close"), ("b", "Not close"), ("c", "Shapes differ")):
        repo.write(f"test_{name}.py", f"def test_it(): raise AssertionError('\\n{text}\\nmore')")
    output = repo.cli("pytest", status=1)
    assert "2 failed: AssertionError: Not close\n" in output
    assert "1 failed: AssertionError: Shapes differ\n" in output
