"""What the tests of spread lanes share."""

import json
from collections import Counter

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
