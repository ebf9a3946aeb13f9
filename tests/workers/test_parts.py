"""The parts of a spread lane: their coverage, and files that are split between them."""

import json

import pytest

from ci_toolkit.partition import Part
from ci_toolkit.plan.split_files import tests_of_part as of_part
from tests.workers.driving import cases, write_tests


def run_parts(repo, count, *arguments, status=0):
    flags = ("--jobs", 1, *arguments)
    return [
        repo.cli("pytest", "--part", f"{n}/{count}", "--out", f"parts/{n}", *flags, status=status)
        for n in range(1, count + 1)
    ]


@pytest.mark.parametrize(("limit", "status"), [(80, 0), (90, 1)])
def test_merge_combines_coverage_and_applies_the_limit(repo, limit, status):
    repo.write("lib/logic.py", "".join(f"def {name}():\n    return 1\n" for name in "abcd"))
    for name in "abc":
        write_tests(repo, f"test_{name}.py", f"lib.logic.{name}()", head="import lib.logic")
    flags = ("-p", "pytest_cov", "--cov=lib", "--cov-report=json", f"--cov-fail-under={limit}")
    assert all("is left to `merge`" in output for output in run_parts(repo, 3, *flags))
    output = repo.cli("merge", "parts", "--out", "out", status=status)
    assert ("the coverage is 87.50%, and its limit is 90%" in output) == bool(status)
    measured = json.loads((repo / "coverage.json").read_text())["files"]
    assert measured["lib/logic.py"]["missing_lines"] == [8]
    repo.write("../absent/coverage.py", "raise ImportError")
    absent = {"PYTHONPATH": str(repo.root.parent / "absent")}
    assert "pip install coverage" in repo.cli("merge", "parts", env=absent, status=3)
    (repo / "parts/2/coverage.sqlite").unlink()
    assert "part 2/3 has no coverage data" in repo.cli("merge", "parts", status=1)


def test_a_long_file_is_cut_between_parts_and_joined_again(repo):
    sets = "@pytest.mark.parametrize('pair', {(letter, 1) for letter in 'abcdefghijk'})"
    repo.write("test_long.py", f"import pytest\n{sets}\ndef test_it(pair): open('ran', 'a').write(pair[0])")  # fmt: skip
    write_tests(repo, "test_short.py", "pass")
    run_parts(repo, 3, "--split-files")
    assert sorted(len(cases(repo, f"parts/{n}")) for n in (1, 2, 3)) == [4, 4, 4]
    repo.cli("merge", "parts", "--out", "out", "--store-durations")
    assert sorted((repo / "ran").read_text()) == list("abcdefghijk")
    assert repo.results()["test_long.py"]["reason"] == "11 passed"
    assert "test_long.py" in (repo / ".test_durations").read_text()


def test_merge_is_red_if_a_collected_test_ran_nowhere(repo):
    ids = "[f'{os.getpid()}-{n}' for n in range(4)]"
    repo.write("test_a.py", f"import os, pytest\n@pytest.mark.parametrize('n', {ids})\ndef test_it(n): pass")  # fmt: skip
    run_parts(repo, 2, "--split-files")
    assert "4 collected test(s) ran in no part" in repo.cli("merge", "parts", status=1)


def test_a_failure_in_a_cut_file_says_so(repo):
    write_tests(repo, "test_a.py", *["assert 0"] * 4)
    assert "or drop --split-files" in run_parts(repo, 2, "--split-files", status=1)[0]
    assert "FAILED pytest: 4 failed" in repo.cli("merge", "parts", status=1)


@pytest.mark.parametrize("count", [1, 2, 3, 7, 30])
def test_the_cuts_follow_the_times_and_keep_groups_together(count):
    tests = [f"{file}.py::t{n}" for file, size in (("a", 20), ("b", 4)) for n in range(size)]
    seconds = {"a.py": 40, "b.py": 4, **dict.fromkeys(tests, 1), "a.py::t0": 21}
    groups = dict.fromkeys(["a.py::t3", "a.py::t19", "b.py::t0"], "g")
    parts = [of_part(tests, groups, seconds, Part.parse(f"{n + 1}/{count}")) for n in range(count)]
    assert sorted(test for part in parts for test in part) == sorted(tests)
    assert any(groups.keys() <= set(part) for part in parts)
    assert max(sum(map(seconds.get, part)) for part in parts) <= max(44 / count + 2, 21)
