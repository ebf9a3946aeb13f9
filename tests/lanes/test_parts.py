"""A lane's parts add up to the whole lane, in tests and in verdict."""

import json
from collections import Counter

import pytest

TEST = "def test_it(): pass"
FILES = dict.fromkeys(["t/test_a.py", "t/test_b.py", "t/test_c.py", "t/sub/test_d.py"], TEST)
#: More files, and the lane's keys.
LAYOUTS = {
    "testpaths_with_a_glob": ({"pytest.ini": "[pytest]\ntestpaths = t/test_*.py"}, ""),
    "testpaths_leave_files_out": ({"pytest.ini": "[pytest]\ntestpaths = t/sub"}, ""),
    "own_python_files": ({"pytest.ini": "[pytest]\npython_files = check_*.py test_a.py", "t/check_e.py": TEST, "t/check_f.py": TEST}, ""),
    "python_files_by_flag": ({"t/check_e.py": TEST, "t/check_f.py": TEST}, "args = ['-o', 'python_files=check_*.py']"),
    "doctests": ({"t/e.py": "'>>> 1\\n1'", "t/test_f.txt": ">>> 1\n2"}, "args = ['--doctest-modules']"),
    "ignored_by_git": ({".gitignore": "test_[ab].py"}, "tests = ['t']"),
    "named_files_and_tests": ({"t/test_a.py": TEST + "\ndef test_b(): 1/0"}, "tests = ['t/test_a.py::test_it', 't/test_b.py', 't/sub']"),
    "paths_in_args": ({"u/test_e.py": TEST}, "tests = ['t']\nargs = ['u']"),
    "a_marker_deselects_most": ({"t/test_a.py": "import pytest\n@pytest.mark.tpu\n" + TEST}, "markers = 'tpu'"),
    "a_file_that_cannot_be_imported": ({"t/test_b.py": "import absent"}, "args = ['--continue-on-collection-errors']"),
    "a_file_that_skips_itself": ({"t/test_b.py": "import pytest; pytest.importorskip('absent')"}, ""),
    "a_folder_that_skips_itself": ({"t/sub/conftest.py": "import pytest; pytest.importorskip('absent')"}, ""),
    "under_xdist": ({"t/test_b.py": "def test_it(): 1/0"}, "args = ['-p', 'xdist', '-n', '2']"),
    "no_test_at_all": ({}, "markers = 'tpu'"),
}  # fmt: skip


def lane(repo, *arguments, out="out"):
    process = repo.start("lane", "unit", "--out", out, *arguments)
    repo.output = process.communicate(timeout=180)[0]
    assert process.returncode in (0, 1), repo.output
    return repo.report(out)


def cases_of(run):
    return Counter((c["test"], c["status"]) for result in run["results"] for c in result["cases"])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_parts_add_up_to_the_whole_lane(repo, layout):
    more, keys = LAYOUTS[layout]
    for name, text in (FILES | more).items():
        repo.write(name, text)
    repo.write("ci.toml", f"[lanes.unit]\n{keys}")
    whole = lane(repo)
    assert bool(cases_of(whole)) == (layout != "no_test_at_all")
    parts = [lane(repo, "--part", f"{n}/3", out=f"parts/{n}") for n in (1, 2, 3)]
    assert all(part["passed"] for part in parts) == whole["passed"]
    repo.cli("merge", "parts", "--out", "merged", status=0 if whole["passed"] else 1)
    assert cases_of(repo.report("merged")) == cases_of(whole)


def test_a_part_imports_only_its_own_files(repo):
    for name in "ab":
        repo.write(f"test_{name}.py", f"open('imported', 'a').write('{name}')\n{TEST}")
    repo.write("ci.toml", "[lanes.unit]")
    for part in ("1/2", "2/2"):
        lane(repo, "--part", part)
    assert sorted((repo / "imported").read_text()) == ["a", "b"]


def test_storing_durations_in_one_part_does_not_change_the_others(repo):
    for name in "abcd":
        repo.write(f"test_{name}.py", TEST if name != "b" else "def test_it(): assert 0")
    repo.write("ci.toml", "[lanes.unit]")
    before = json.dumps({"test_a.py::test_it": 90, "test_b.py::test_it": 1, "test_c.py::x": 1})
    stored = repo.write(".test_durations", before)
    lane(repo, "--part", "1/2", "--store-durations", out="parts/1")
    assert stored.read_text() == before and "until all 2 parts" in repo.output
    lane(repo, "--part", "2/2", "--store-durations", out="parts/2")
    seconds = json.loads(stored.read_text())["files"]
    assert list(seconds) == [f"test_{name}.py" for name in "abcd"] and seconds["test_a.py"] < 90
    stored.write_text(before)
    repo.cli("merge", "parts", "--out", "merged", "--store-durations", status=1)
    assert repo.report("merged")["problems"] == []
    assert json.loads(stored.read_text())["files"] == seconds


def test_a_file_that_was_cut_short_keeps_its_longer_duration(repo):
    repo.write("test_a.py", TEST)
    repo.write("test_b.py", "def test_it(): assert 0\ndef test_slow(): pass")
    repo.write("ci.toml", "[lanes.unit]")
    stored = repo.write(".test_durations", json.dumps({"test_a.py::x": 50, "test_b.py::x": 60}))
    lane(repo, "--store-durations", "--", "-x")
    seconds = json.loads(stored.read_text())["files"]
    assert seconds["test_a.py"] < 50 and seconds["test_b.py"] == 60


def test_plan_and_check_give_advice_that_fits_a_repository_of_lanes(repo):
    repo.write("ci.toml", "[lanes.unit]\nignore = ['test_b.py']\nparts = 2")
    for name in "abc":
        repo.write(f"test_{name}.py", "def test_it(): pass")
    assert "lane unit --store-durations" in repo.cli("plan", "unit")
    repo.write(".test_durations", '{"test_a.py::test_it": 3}')
    assert "--store-durations" not in repo.cli("plan", "unit")
    assert "test_b.py:1: no lane runs this test file" in repo.cli("check", status=1)
