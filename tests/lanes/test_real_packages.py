"""On test suites that others wrote, a lane finds what plain pytest finds, whole, split and spread.

Set WHOLE_PACKAGES=1 to run each package's whole suite, which takes about ten minutes.
"""

import importlib.util
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.harness import need

#: Each package, the subset of it that is run, and the plugins that it needs.
PACKAGES = {
    "networkx": (["networkx/readwrite", "networkx/utils/tests/test_misc.py"], []),
    "toolz": (["toolz"], []),
    "pyfakefs": (["pyfakefs/tests/fake_filesystem_unittest_test.py", "pyfakefs/tests/fake_open_test.py", "pyfakefs/tests/example_test.py"], ["-p", "pyfakefs.pytest_plugin"]),
}  # fmt: skip
WORKERS = {"networkx": 2, "toolz": 5, "pyfakefs": 1}
STATUSES = {"failure": "failed", "error": "error", "skipped": "skipped"}


def found_by_pytest(repo, arguments):
    command = [sys.executable, "-m", "pytest", *arguments, "--junitxml", "plain.xml"]
    subprocess.run(command, cwd=repo.root, env=repo.env, capture_output=True)
    found = Counter()
    for case in ElementTree.parse(repo / "plain.xml").iter("testcase"):
        id = "::".join(filter(None, [case.get("classname"), case.get("name")]))
        found[id, next((STATUSES[e.tag] for e in case if e.tag in STATUSES), "passed")] += 1
    return found


def found_by_lane(repo, *arguments):
    repo.start("lane", "unit", "--out", "out", *arguments).communicate()
    return Counter((c["id"], c["status"]) for r in repo.results().values() for c in r["cases"])


@pytest.mark.parametrize("package", PACKAGES)
def test_a_lane_gives_the_same_tests_and_outcomes_as_plain_pytest(repo, package):
    need(spec := importlib.util.find_spec(package), package)
    subset, plugins = PACKAGES[package]
    site = Path(spec.origin).parent.parent
    tests = [
        str(site / path) for path in ([package] if os.environ.get("WHOLE_PACKAGES") else subset)
    ]
    arguments = [*plugins, "-p", "no:cacheprovider", "--rootdir", str(site), "-c", os.devnull]
    repo.write("ci.toml", f"[lanes.unit]\ntests = {tests}\nargs = {arguments}")
    expected = found_by_pytest(repo, [*tests, *arguments])
    print(package, Counter(status for _, status in expected.elements()))
    assert expected.total() > 100
    assert found_by_lane(repo) == expected
    assert repo.report()["passed"] == all(s in ("passed", "skipped") for _, s in expected)
    parts = [found_by_lane(repo, "--part", f"{n}/3") for n in (1, 2, 3)]
    assert all(part != expected for part in parts) and sum(parts, Counter()) == expected
    for workers in WORKERS.values() if os.environ.get("WHOLE_PACKAGES") else [WORKERS[package]]:
        assert found_by_lane(repo, "--spread", "--jobs", workers) == expected
