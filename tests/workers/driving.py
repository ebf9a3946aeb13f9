"""What the tests of spread lanes share."""

import json
import shlex
from collections import Counter
from xml.etree import ElementTree

from tests.environments import python_of

#: A conftest.py that notes who ran each test, and with what.
WITNESS = """
import json, os, time, pytest
def note(kind, **facts):
    names = ("CUDA_VISIBLE_DEVICES", "CI_PORT_BASE", "MASTER_PORT", "TMPDIR")
    facts |= {"kind": kind, "pid": os.getpid(), "at": time.time(), **{n: os.environ.get(n) for n in names}}
    with open(os.path.dirname(__file__) + "/seen", "a") as seen:
        seen.write(json.dumps(facts) + "\\n")
note("import")
@pytest.fixture(scope="session", autouse=True)
def once(): note("session")
@pytest.fixture(autouse=True)
def each(request):
    note("test", test=request.node.nodeid)
    yield
    note("end", test=request.node.nodeid)
"""


def spread(repo, *arguments, **options):
    """The outcome of each test under `ci-toolkit pytest`. No test may have two."""
    repo.run(*arguments, command="pytest", **options)
    listed = [(case["test"], case["status"]) for case in cases(repo)]
    assert max(Counter(test for test, _ in listed).values(), default=1) == 1, listed
    return dict(listed)


def cases(repo, out="out"):
    return [case for result in repo.results(out).values() for case in result["cases"]]


def case(repo, name):
    (found,) = (case for case in cases(repo) if case["test"].endswith(name))
    return found


def seen(repo, kind):
    notes = map(json.loads, (repo / "seen").read_text().splitlines())
    return [note for note in notes if note["kind"] == kind]


def write_tests(repo, name, *bodies, head=""):
    tests = (f"def test_{n}(): {body}" for n, body in enumerate(bodies))
    repo.write(name, "\n".join(["import os, signal, time, pytest", head, *tests]))


def with_plugins(repo, *plugins, environment="pytest9"):
    """Uses an environment with real plugins, and loads only the named ones."""
    python = python_of(environment)
    repo.env |= {
        "CI_TOOLKIT_PYTHON": str(python),
        "PYTEST_ADDOPTS": " ".join(f"-p {plugin}" for plugin in plugins),
    }
    return python


def paste(repo, line, status):
    """Runs a `rerun` or `replay` line."""
    program, *words = shlex.split(line)
    return repo.cli(*words, program=program, status=status)


#: Makes a test wait until another worker has begun, so that both are sure to take part.
MEET = """
import glob
def meet():
    open(f"met.{os.getpid()}", "w").close()
    deadline = time.monotonic() + 60
    while len(glob.glob("met.*")) < 2 and time.monotonic() < deadline: time.sleep(0.01)
"""


def reporting_suite(repo):
    """Writes three tests, of which one passes only on a rerun. Returns pytest's arguments."""
    repo.write("lib/logic.py", "".join(f"def {name}():\n    return 1\n" for name in "abcd"))
    flaky = "lib.logic.c(); tries.append(1); assert len(tries) > 1"
    for name, body in (("a", "lib.logic.a()"), ("b", "lib.logic.b()"), ("c", flaky)):
        write_tests(repo, f"test_{name}.py", body, head="import lib.logic\ntries = []")
    coverage = ["--cov=lib", "--cov-report=json", "--cov-fail-under=85"]
    return ["--", "-p", "pytest_cov", "-p", "rerunfailures", "--reruns=1", "--junitxml=own.xml", *coverage]  # fmt: skip


def check_reports(repo, others=0):
    junit = ElementTree.parse(repo / "own.xml")
    assert len({case.get("classname") for case in junit.iter("testcase")}) == 3 + others
    assert not list(junit.iter("failure")) and junit.find("testsuite").get("name") == "pytest"
    measured = json.loads((repo / "coverage.json").read_text())["files"]
    assert measured["lib/logic.py"]["missing_lines"] == [8]
    assert repo.statuses()["test_c.py"] == "flaky"
