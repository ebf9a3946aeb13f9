"""Suites that were written for pytest-xdist, and the devices that their conftests choose."""

import json

import pytest

from tests.workers.driving import MEET, spread, with_plugins, write_tests

WRITTEN_FOR_XDIST = """
import json, os, pathlib, pytest
def pytest_sessionstart(session):
    if not hasattr(session.config, "workerinput"):
        os.mkdir("shared")
def pytest_configure_node(node):
    node.workerinput["given"] = ("by", "the controller")
def pytest_sessionfinish(session):
    if hasattr(session.config, "workerinput"):
        assert os.path.isdir("shared")
        session.config.workeroutput["said"] = session.config.workerinput["given"]
    else:
        os.rmdir("shared")
def pytest_testnodedown(node, error):
    print(node.gateway.id, node.workeroutput["said"], file=open("down", "a"))
@pytest.fixture(scope="session", autouse=True)
def database(worker_id, testrun_uid, tmp_path_factory):
    os.mkdir(f"db_{worker_id}")
    facts = {name: value for name, value in os.environ.items() if name.startswith("PYTEST_XDIST")}
    facts |= {"uid": testrun_uid, "base": str(tmp_path_factory.getbasetemp())}
    pathlib.Path(f"db_{worker_id}/facts").write_text(json.dumps(facts))
"""


def facts(repo):
    return {p.parent.name: json.loads(p.read_text()) for p in repo.root.glob("db_*/facts")}


@pytest.mark.parametrize("xdist", [[], ["-p", "xdist"]])
def test_workers_have_xdists_identity(repo, xdist):
    repo.write("conftest.py", WRITTEN_FOR_XDIST)
    for name in "ab":
        write_tests(repo, f"test_{name}.py", "meet()", head=MEET)
    spread(repo, "--jobs", 2, *xdist)
    one, other = facts(repo)["db_gw0"], facts(repo)["db_gw1"]
    assert (one["PYTEST_XDIST_WORKER"], other["PYTEST_XDIST_WORKER"]) == ("gw0", "gw1")
    assert one["PYTEST_XDIST_WORKER_COUNT"] == "2"
    assert one["uid"] == other["uid"] == one["PYTEST_XDIST_TESTRUNUID"]
    assert one["base"].replace("popen-gw0", "popen-gw1") == other["base"] != one["base"]
    said = sorted((repo / "down").read_text().splitlines())
    assert said == [f"gw{n} ('by', 'the controller')" for n in (0, 1)]
    assert not (repo / "shared").exists()


@pytest.mark.parametrize("flags", [["--jobs", "1"], ["-n0"], ["-n", "0", "-p", "xdist"]])
def test_one_worker_looks_like_plain_pytest(repo, flags):
    repo.write("conftest.py", WRITTEN_FOR_XDIST)
    write_tests(repo, "test_a.py", "pass")
    spread(repo, *flags)
    assert {name: set(own) for name, own in facts(repo).items()} == {"db_master": {"uid", "base"}}


def test_a_failed_tests_tmp_path_is_kept(repo, tmp_path):
    repo.write("test_a.py", "def test_it(tmp_path): (tmp_path / 'clue').touch(); assert 0")
    (temp := tmp_path / "temp").mkdir()
    spread(repo, "--jobs", 2, status=1, env={"TMPDIR": str(temp)})
    assert list(temp.glob("pytest-of-*/pytest-0/popen-gw*/test_it0/clue"))


STEPS = "import pytest, time\n@pytest.mark.xdist_group('g')\nclass TestIt:\n    done = []\n" + "".join(
    f"    def test_{n}(self): time.sleep(0.5); assert len(self.done) == {n}; self.done.append(1)\n"
    for n in range(6)
)  # fmt: skip


@pytest.mark.parametrize("mode", ["loadfile", "loadscope", "loadgroup"])
def test_dist_keeps_tests_together(repo, mode):
    repo.write("test_a.py", STEPS)
    assert len(spread(repo, "--jobs", 2, "--dist", mode)) == 6


def test_a_failure_in_a_split_file_names_the_flag(repo):
    waits = "[time.sleep(0.01) for _ in iter(lambda: len(glob.glob('met.*')), 2)]"
    starts = "open(f'met.{os.getpid()}', 'w')"
    write_tests(repo, "test_a.py", f"{starts}; time.sleep(1)", f"{starts}; {waits}", *[f"{starts}; assert 0"] * 6, head=MEET)  # fmt: skip
    spread(repo, "--jobs", 2, status=1)
    assert "test_a.py was split among workers" in repo.output and "--dist loadfile" in repo.output


def test_rerunfailures_runs_a_test_again_that_crashed_its_worker(repo):
    with_plugins(repo, "rerunfailures")
    write_tests(repo, "test_a.py", "os.path.exists('once') or (open('once', 'w'), os.abort())")
    assert spread(repo, "--jobs", 2, "--reruns=1") == {"test_a.py::test_0": "passed"}
    write_tests(repo, "test_a.py", "open('tries', 'a').write('x'); os.abort()")
    spread(repo, "--jobs", 2, "--reruns=1", status=1)
    assert (repo / "tries").read_text() == "xx"


NUMBER = "os.environ.get('PYTEST_XDIST_WORKER', 'gw0')[2:]"
SETS = "os.environ['CUDA_VISIBLE_DEVICES'] ="
NOTES = "meet(); print(os.popen('echo $CUDA_VISIBLE_DEVICES').read().strip() or '-', file=open('used', 'a'))"


@pytest.mark.parametrize(
    ("conftest", "used", "is_put_back"),
    [
        (f"{SETS} {NUMBER}", ["2", "3"], True),
        (f"def pytest_configure(): {SETS} str(int({NUMBER}) % 1)", ["2", "3"], True),
        ("os.environ.pop('CUDA_VISIBLE_DEVICES')", ["2", "3"], True),
        ("os.putenv('CUDA_VISIBLE_DEVICES', '0')", ["2", "3"], True),
        (f"{SETS} ''", ["-", "-"], False),
        (f"{SETS} os.environ['CUDA_VISIBLE_DEVICES'].split(',')[0]", ["2", "3"], False),
        (f"@pytest.fixture(autouse=True)\ndef own(): {SETS} '7'", ["7", "7"], False),
    ],
)
def test_a_conftest_cannot_take_a_device_outside_the_lease(repo, conftest, used, is_put_back):
    repo.write("conftest.py", f"import os, pytest\n{conftest}")
    for name in "ab":
        write_tests(repo, f"test_{name}.py", NOTES, head=MEET)
    spread(repo, "--devices", "2,3")
    assert sorted((repo / "used").read_text().split()) == used
    assert ("outside this worker's lease, so it was put back" in repo.output) == is_put_back


def test_it_is_too_late_once_the_wrong_device_has_been_used(repo):
    uses = "sys.modules['torch.cuda'] = types.SimpleNamespace(is_initialized=lambda: True)"
    repo.write("conftest.py", f"import os, sys, types\nos.putenv('CUDA_VISIBLE_DEVICES', '0')\n{uses}")  # fmt: skip
    write_tests(repo, "test_a.py", "pass")
    assert spread(repo, "--devices", "2", status=1) == {}
    assert "a device has already been used" in repo.output


def test_the_controller_sees_a_device_only_if_the_conftests_need_one(repo):
    sees = "print(os.environ['CUDA_VISIBLE_DEVICES'] or '-', file=open('controller', 'w'))"
    hook = f"def pytest_configure(config): hasattr(config, 'workerinput') or {sees}"
    write_tests(repo, "test_a.py", "pass")
    for needs, expected in [("", "-"), ("assert os.environ['CUDA_VISIBLE_DEVICES']", "2")]:
        repo.write("conftest.py", f"import os\n{needs}\n{hook}")
        assert len(spread(repo, "--devices", "2,3")) == 1
        assert (repo / "controller").read_text().strip() == expected
    assert "AssertionError" not in repo.output


def test_where_a_device_cannot_be_shared_the_controller_does_without_conftests(repo):
    repo.write(
        "conftest.py",
        """
        import os
        assert os.environ.get("JAX_PLATFORMS") != "cpu"
        def pytest_addoption(parser): parser.addoption("--size")
        def pytest_terminal_summary(): pass
        """,
    )
    repo.write("test_a.py", "def test_it(request): assert request.config.option.size == '3'")
    assert len(spread(repo, "--backend", "tpu", "--devices", "0,1", "--size=3")) == 1
    assert "these hooks did not run in it: pytest_terminal_summary" in repo.output
