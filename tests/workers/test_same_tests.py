"""A spread lane runs exactly the tests that plain pytest would, each once."""

import json
import sys
from collections import Counter
from xml.etree import ElementTree

import pytest

from tests.harness import NOXFILE
from tests.inside.probing.test_against_pytest import SHARED, generate
from tests.lanes.test_probed import through_uv
from tests.lanes.test_real_packages import found_by_pytest
from tests.workers.driving import (
    WITNESS,
    case,
    cases,
    check_reports,
    reporting_suite,
    seen,
    spread,
    write_tests,
)

TEST = "def test_it(): pass"
AWKWARD = {
    "pytest.ini": "[pytest]\ntestpaths = t docs\npython_files = check_*.py test_*.py\nmarkers = slow\naddopts = --doctest-modules -p xdist -n 3",
    "t/conftest.py": "collect_ignore = ['test_ignored.py']\ndef pytest_collection_modifyitems(items): items.reverse()",
    "t/test_ignored.py": "def test_it(): assert 0",
    "elsewhere/test_outside.py": "def test_it(): assert 0",
    "docs/test_text.txt": ">>> 1\n2",
    "t/documented.py": "'>>> 1\\n1'",
    "t/check_marks.py": "import pytest\n@pytest.mark.slow\ndef test_slow(): pass\n@pytest.mark.xfail\ndef test_x(): 1/0\ndef test_unwanted(): pass",
    "t/test_absent.py": "import pytest; pytest.importorskip('absent')",
    "t/sub/conftest.py": "import pytest; pytest.importorskip('absent')",
    "t/sub/test_below.py": TEST,
    "t/test_fixtures.py": """
        import pytest
        @pytest.fixture(scope="module", params=[1, 2])
        def twice(request): yield request.param
        @pytest.fixture
        def broken(): 1/0
        def test_a(twice): assert twice == 1
        def test_b(broken): pass
        class TestIt:
            @pytest.mark.parametrize("text", ["a::b", "é [x]", "a\\tb"])
            def test_c(self, text): pass
        """,
}  # fmt: skip


def found(repo):
    return Counter((case["id"], case["status"]) for case in cases(repo))


@pytest.mark.parametrize("workers", [1, 2, 5])
def test_the_tests_and_outcomes_are_those_of_plain_pytest(repo, workers):
    for name, text in AWKWARD.items():
        repo.write(name, text)
    repo.write("t/shared.py", SHARED)
    for name, source in generate(seed=workers, count=25):
        repo.register(f"t/{name}", source)
    arguments = ["-m", "not slow", "-k", "not unwanted", "--ignore", "t/shared.py"]
    expected = found_by_pytest(repo, [*arguments, "-n", "0"])
    repo.run("--jobs", workers, *arguments, "--junitxml", "own.xml", command="pytest", status=1)
    assert found(repo) == expected and expected.total() > 50
    own = [
        f"{c.get('classname')}::{c.get('name')}"
        for c in ElementTree.parse(repo / "own.xml").iter("testcase")
    ]
    assert {id for id, _ in expected if "::" in id} <= set(own) and len(own) == expected.total()


def test_each_worker_has_its_own_device_ports_and_folder_and_pays_once(repo):
    repo.write("conftest.py", WITNESS)
    both_begun = "[time.sleep(0.01) for _ in iter(lambda: open('seen').read().count('session'), 2)]"
    for name in "abcdef":
        write_tests(repo, f"test_{name}.py", both_begun, "pass", "pass")
    assert set(spread(repo, "--devices", "4,6").values()) == {"passed"}
    assert repo.output.splitlines()[-1].startswith("PASSED pytest: 18 passed in")
    sessions = seen(repo, "session")
    assert sorted(note["CUDA_VISIBLE_DEVICES"] for note in sessions) == ["4", "6"]
    for name in ("CI_PORT_BASE", "MASTER_PORT", "TMPDIR"):
        assert len({note[name] for note in sessions}) == 2
    # The controller sees none. The last looks for tests that only more devices bring out.
    imports = [note["CUDA_VISIBLE_DEVICES"] for note in seen(repo, "import")]
    assert (imports[0], imports[3:]) == ("", ["4,6"])
    assert {r["id"] for r in repo.report()["results"]} == {f"test_{name}.py" for name in "abcdef"}
    assert "test_a.py: test passed (3 passed)" in (repo / "out/report.html").read_text()


def test_files_stay_together_and_in_order_unless_one_is_too_long(repo):
    repo.write("conftest.py", WITNESS)
    write_tests(repo, "test_long.py", *["time.sleep(0.25)"] * 10)
    for name in "abc":
        write_tests(repo, f"test_{name}.py", *["pass"] * 4)
    spread(repo, "--jobs", "2")
    assert "on the cores, with no accelerator" in repo.output
    for name in ("a", "b", "c", "long"):
        own = [note for note in seen(repo, "test") if note["test"].startswith(f"test_{name}.py")]
        assert len({note["pid"] for note in own}) == (2 if name == "long" else 1)
        assert name == "long" or [note["test"][-1] for note in own] == list("0123")
    assert len(seen(repo, "session")) == 2


def test_tests_that_need_more_devices_run_at_the_end_on_the_whole_pool(repo):
    head = "COUNT = len(os.environ['CUDA_VISIBLE_DEVICES'].split(','))"
    write_tests(repo, "test_a.py", "pass", "COUNT > 2 or pytest.skip()", "COUNT > 2 or pytest.skip(); 1/0", "pytest.skip('never')", "open('ran', 'a').write('x'); pytest.xfail()", head=head)  # fmt: skip
    write_tests(
        repo, "test_b.py", "pass", head=f"{head}\nCOUNT > 2 or pytest.skip(allow_module_level=True)"
    )
    repo.write(
        "test_c.py",
        f"import os, pytest\n{head}\n@pytest.mark.parametrize('n', range(COUNT))\ndef test_n(n): pass",
    )
    outcomes = spread(repo, "--devices", "0,1,2,3", "--devices-per-worker", "2", status=1)
    assert outcomes == {
        **{f"test_a.py::test_{n}": s for n, s in enumerate(["passed", "passed", "failed", "skipped", "skipped"])},
        "test_b.py::test_0": "passed",
        **{f"test_c.py::test_n[{n}]": "passed" for n in range(4)},
    }  # fmt: skip
    assert (repo / "ran").read_text() == "x"
    assert [step["slots"] for step in repo.results()["test_b.py"]["steps"]] == [list("0123")]


def test_parameters_may_come_in_another_order_or_with_other_ids(repo):
    sets = "@pytest.mark.parametrize('pair', {(letter, 1) for letter in 'abcdefgh'})"
    repo.write(
        "test_a.py",
        f"import pytest, time\n{sets}\ndef test_a(pair): time.sleep(0.2); open('pairs', 'a').write(pair[0])",
    )
    repo.write("test_b.py", "import os, pytest, random\n@pytest.mark.parametrize('n', random.sample(range(9), 9))\ndef test_b(n): pass\n@pytest.mark.parametrize('pid', [os.getpid()])\ndef test_c(pid): pass")  # fmt: skip
    outcomes = spread(repo, "--jobs", "3")
    assert list(outcomes.values()) == ["passed"] * 18
    assert sorted((repo / "pairs").read_text()) == list("abcdefgh")
    assert "the tests of test_b.py differ from one process to the next" in repo.output


def test_a_planned_test_that_no_worker_can_run_is_red(repo):
    repo.write("test_a.py", "import os, pytest\ndef test_a(): os._exit(0)\n@pytest.mark.parametrize('pid', [os.getpid()])\ndef test_b(pid): pass")  # fmt: skip
    assert list(spread(repo, "--jobs", "1", status=1).values()) == ["failed", "error"]
    assert "it ran nowhere" in cases(repo)[1]["message"]


def test_a_test_that_is_collected_twice_runs_twice(repo):
    repo.write("test_a.py", TEST)
    repo.run("--keep-duplicates", "test_a.py", "test_a.py", command="pytest")
    assert [case["test"] for case in cases(repo)] == ["test_a.py::test_it"] * 2


def test_maxfail_stops_all_workers(repo):
    write_tests(repo, "test_a.py", "assert 0", "assert 0", *["pass"] * 50)
    write_tests(repo, "test_b.py", *["time.sleep(0.1)"] * 50)
    outcomes = spread(repo, "--jobs", "2", "--maxfail", "2", status=1)
    assert [s for test, s in outcomes.items() if test.startswith("test_a")] == ["failed"] * 2
    results = repo.results()
    assert (
        results["test_b.py"]["status"] == "cancelled" and len(results["test_a.py"]["unrun"]) == 50
    )
    assert len(outcomes) + sum(len(result["unrun"]) for result in results.values()) == 102


def test_an_error_in_collection_runs_nothing_as_in_pytest(repo):
    repo.write("test_a.py", "import absent")
    repo.write("test_b.py", TEST)
    assert spread(repo, status=1) == {"test_a.py": "error"}
    assert repo.statuses() == {"test_a.py": "failed", "test_b.py": "cancelled"}
    assert "No module named 'absent'" in repo.log("test_a.py")
    both = {"test_a.py": "error", "test_b.py::test_it": "passed"}
    assert spread(repo, "--continue-on-collection-errors", status=1) == both


def test_a_run_with_no_test_is_red_and_says_why(repo):
    repo.write("test_a.py", TEST)
    spread(repo, "--jobs", "1", "-k", "nothing", status=1)
    assert repo.statuses() == {"pytest": "empty"} and "it ran no test" in repo.output


def test_a_fixture_that_fails_to_end_is_red(repo):
    repo.write("conftest.py", "import pytest\n@pytest.fixture(scope='session', autouse=True)\ndef late():\n    yield\n    1/0")  # fmt: skip
    write_tests(repo, "test_a.py", "pass")
    write_tests(repo, "test_b.py", "time.sleep(0.4)", "pass")
    assert "error" in spread(repo, "--jobs", "2", "test_a.py", "test_b.py", status=1).values()
    assert all("ZeroDivision" in c["message"] for c in cases(repo) if c["status"] == "error")


def test_it_imports_as_the_pytest_program_does_and_names_tests_from_the_root(repo):
    repo.write("lib/beside.py", "")
    repo.write("lib/tests/test_a.py", "def test_a(): import beside")
    assert spread(repo, "-pno:cacheprovider", cwd="lib", status=1) == {
        "lib/tests/test_a.py::test_a": "failed"
    }
    assert repo.results()["lib/tests/test_a.py"]["rerun"].endswith("tests/test_a.py::test_a")
    assert case(repo, "test_a")["file"] == "lib/tests/test_a.py"


def test_a_vendor_tool_that_fails_is_no_reason_to_use_the_cores(repo):
    repo.write("test_a.py", TEST)
    repo.tool("nvidia-smi", "#!/bin/sh\necho 'Driver/library version mismatch'; exit 18")
    assert "Driver/library version mismatch" in repo.cli("pytest", status=3)
    assert "on the cores" in repo.cli("pytest", "--devices", "none", "--dry-run")
    repo.tool(
        "nvidia-smi", "#!/bin/sh\necho 'GPU 0: H (UUID: GPU-a)'; echo 'GPU 1: H (UUID: GPU-b)'"
    )
    assert "2 pytest worker(s) with 1 cuda" in repo.cli("pytest", "--dry-run")


def test_locks_and_exclusive_hold(repo):
    repo.write("conftest.py", WITNESS)
    for name in ("port_a", "port_b", "alone", "free_a", "free_b"):
        write_tests(repo, f"test_{name}.py", "time.sleep(0.3)")
    repo.write("ci.toml", "[lanes.unit]\nspread = true\njobs = 3\nexclusive = ['test_alone.py']\nlocks = {port = ['test_port_*']}")  # fmt: skip
    assert len(repo.run("unit", command="lane")) == 5
    ends = {note["test"]: note["at"] for note in seen(repo, "end")}
    spans = {note["test"][5:-11]: (note["at"], ends[note["test"]]) for note in seen(repo, "test")}

    def overlaps(name):
        return {n for n, (a, b) in spans.items() if a < spans[name][1] and spans[name][0] < b} - {
            name
        }

    assert overlaps("alone") == set() and "port_b" not in overlaps("port_a")


def test_parts_add_up_and_plan_shows_them(repo):
    for name in ("t/test_a.py", "t/test_b.py", "t/test_c.py", "t/check_d.py", "t/check_e.py"):
        repo.write(name, TEST)
    repo.write("t/test_empty.py", "")
    repo.write("ci.toml", "[lanes.unit]\nspread = true\njobs = 1\ntests = ['t']\nargs = ['-o', 'python_files=*.py']")  # fmt: skip
    repo.write(".test_durations", json.dumps({"t/test_a.py::test_it": 9, "t/test_b.py::x": 1, "t/test_c.py::x": 1, "t/test_empty.py::x": 9}))  # fmt: skip
    planned = repo.json("plan", "unit", "--parts", "3")
    assert len(repo.json("plan", "unit", "--target-time", "10")["parts"]) == 2
    for n, part in enumerate(planned["parts"], 1):
        repo.cli("lane", "unit", "--part", f"{n}/3", "--out", f"parts/{n}")
        assert repo.report(f"parts/{n}")["plan"] == planned["plan"]
        assert set(part["files"]) - {"t/test_empty.py"} <= set(repo.results(f"parts/{n}"))
    repo.cli("merge", "parts", "--out", "out", "--store-durations")
    assert len(cases(repo)) == 5 and repo.report()["problems"] == []
    assert json.loads((repo / ".test_durations").read_text())["files"]["t/test_a.py"] < 9
    (repo / "parts/1/results.json").unlink()
    assert "part 1/3 is missing" in repo.cli("merge", "parts", status=1)


def test_merge_stores_the_durations_of_parts_that_ran_with_no_config(repo):
    for name in "ab":
        repo.write(f"test_{name}.py", "def test_it(): pass")
    for n in (1, 2):
        repo.cli("pytest", "--jobs", 1, "--part", f"{n}/2", "--out", f"parts/{n}")
    repo.cli("merge", "parts", "--store-durations")
    stored = json.loads((repo / ".test_durations").read_text())
    assert list(stored["files"]) == ["test_a.py", "test_b.py"]


def test_pytest_cov_gives_one_complete_report(repo):
    repo.write(
        "lib/logic.py", "def a():\n    return 1\ndef b():\n    return 2\ndef c():\n    return 3"
    )
    for name, other in ("ab", "ba"):
        repo.write(f"test_{name}.py", f"import os, time, lib.logic\ndef test_it():\n    lib.logic.{name}(); open('{name}', 'w').close()\n    while not os.path.exists('{other}'): time.sleep(0.01)")  # fmt: skip
    flags = [
        "-p",
        "pytest_cov",
        "--cov=lib",
        "--cov-report=term",
        "--cov-report=json",
        "--jobs",
        "2",
    ]
    spread(repo, *flags, "--cov-fail-under=80")
    assert repo.output.count("TOTAL") == 1
    assert json.loads((repo / "coverage.json").read_text())["files"]["lib/logic.py"][
        "missing_lines"
    ] == [6]
    assert "83%" in repo.cli("-m", "coverage", "report", program=sys.executable)
    assert set(spread(repo, *flags, "--cov-fail-under=90", status=1).values()) == {"passed"}
    assert "its limit is 90%" in repo.results()["pytest"]["reason"]


def test_under_uv_set_up_runs_once_and_the_reports_are_whole(repo):
    repo.write("ci.toml", f"[lanes.unit]\n{through_uv(repo)}\nsetup = ['echo x >> set-up']")
    write_tests(repo, "test_uv.py", "assert os.environ['UV']")
    repo.run("unit", "--spread", "--jobs", "2", *reporting_suite(repo), command="lane")
    check_reports(repo, others=1)
    assert (repo / "set-up").read_text() == "x\n"


def test_under_uv_a_lane_reuses_by_its_traces(repo):
    repo.write("ci.toml", f"[lanes.unit]\n{through_uv(repo)}\nreuse = 'traced'")
    repo.write(".gitignore", "out\n__pycache__\n.pytest_cache\nuv.lock")
    for name in "ab":
        write_tests(repo, f"test_{name}.py", "assert os.environ['UV']")
    repo.run("unit", command="lane")
    write_tests(repo, "test_b.py", "pass")
    repo.run("unit", command="lane")
    assert repo.statuses() == {"test_a.py": "reused", "test_b.py": "passed"}, repo.output


def test_each_xdist_worker_of_an_ordinary_lane_has_its_own_devices_and_ports(repo):
    repo.write("conftest.py", WITNESS)
    repo.write("pytest.ini", "[pytest]\naddopts = -p xdist -n 2 --dist each")
    repo.write("ci.toml", "[lanes.unit]\ndevices = 'all'")
    repo.write("test_a.py", TEST)
    repo.run("unit", "--devices", "0,1,2,3", command="lane")
    workers = seen(repo, "session")
    assert sorted(note["CUDA_VISIBLE_DEVICES"] for note in workers) == ["0,1", "2,3"]
    assert abs(int(workers[0]["CI_PORT_BASE"]) - int(workers[1]["CI_PORT_BASE"])) >= 100


@pytest.mark.parametrize(("keys", "flags"), [("locks.a = ['*']", []), ("", ["--jobs", "2"])])
def test_what_only_a_spread_lane_can_do_is_refused_elsewhere(repo, keys, flags):
    repo.write("ci.toml", f"[lanes.unit]\n{keys}")
    assert "Add --spread" in repo.dispatch("lane", "unit", *flags, status=2)


def test_a_lane_that_is_called_pytest_keeps_its_session(repo):
    repo.write("noxfile.py", NOXFILE)
    assert "Run pytest on every device" in repo.cli("-l", program="nox")
    repo.write("ci.toml", "[lanes.pytest]")
    assert "pytest -> Run the lane pytest" in repo.cli("-l", program="nox")
