"""The same suites under pytest, pytest-xdist and us, with real plugins.

Each suite has a function that reads the files which its plugins wrote. Those, the outcomes and the
exit status must be the same under all three.
"""

import html
import json
import re
import shutil
from difflib import unified_diff
from xml.etree import ElementTree

import pytest

from tests.environments import ENVIRONMENTS
from tests.workers.driving import with_plugins

LOGIC = "def a():\n    return 1\ndef b():\n    return 2\ndef unused():\n    return 3\n"
REPORTED = {
    "lib/logic.py": LOGIC,
    "conftest.py": "import lib.logic",
    "test_a.py": """
        import asyncio, os, time, hypothesis, hypothesis.strategies as st, pytest, lib.logic
        def test_covers(record_property): lib.logic.a(); record_property("speed", 3)
        @pytest.mark.asyncio
        async def test_async(): await asyncio.sleep(0)
        @pytest.mark.asyncio
        async def test_async_fails(): assert 0
        @pytest.mark.timeout(0.2)
        def test_late(): time.sleep(30)
        @hypothesis.settings(max_examples=5, deadline=None, derandomize=True, suppress_health_check=list(hypothesis.HealthCheck))
        @hypothesis.given(st.booleans())
        def test_property(flag): assert not flag
        """,
    "test_b.py": """
        import os, random, pytest, lib.logic
        def test_draws(record_property): lib.logic.b(); record_property("drawn", random.random())
        @pytest.mark.flaky(reruns=2)
        def test_flaky():
            first = not os.path.exists("once"); open("once", "w").close(); assert not first
        @pytest.mark.xfail(reason="known")
        def test_xfail(): assert 0
        @pytest.mark.skip(reason="not here")
        def test_skip(): pass
        @pytest.fixture
        def broken(): 1/0
        def test_error(broken): pass
        """,
}  # fmt: skip
ORDERED = {
    "test_a.py": """
        import os, pytest
        @pytest.mark.order(after="test_b.py::test_first")
        @pytest.mark.dependency(depends=["test_b.py::test_first"], scope="session")
        def test_second(): assert os.environ["DONE"]
        @pytest.mark.dependency()
        def test_fails(): assert 0
        @pytest.mark.dependency(depends=["test_fails"])
        def test_skips(): pass
        """,
    "test_b.py": """
        import os, pytest
        @pytest.mark.dependency()
        def test_first(): os.environ["DONE"] = "1"
        """,
}
MEASURED = {
    f"test_{name}.py": f"def test_{name}(benchmark): benchmark.extra_info['n'] = 1; benchmark.pedantic(int, rounds=3)"
    for name in "ab"
}  # fmt: skip
SNAPSHOTS = {f"test_{n}.py": f"def test_it(snapshot): assert snapshot == '{n}'" for n in "ab"}
MONITORED = {
    "lib/logic.py": LOGIC,
    **{f"test_{n}.py": f"import lib.logic\ndef test_it(): lib.logic.{n}()" for n in "ab"},
}


def loaded(path):
    return json.loads(path.read_text())


def reports(folder, run):
    flags = ["--cov=lib", "--cov-report=json", "--html=r.html", "--self-contained-html"]
    first = run(*flags, "--json-report", "--report-log=r.log", "--randomly-seed=7")
    blob = re.search(r'data-jsonblob="(.*?)"', (folder / "r.html").read_text())[1]
    page = json.loads(html.unescape(blob))["tests"]
    logged = map(json.loads, (folder / "r.log").read_text().splitlines())
    return (
        first,
        loaded(folder / "coverage.json")["files"]["lib/logic.py"]["executed_lines"],
        {test: sorted(one["result"] for one in results) for test, results in page.items()},
        {t["nodeid"]: t["outcome"] for t in loaded(folder / ".report.json")["tests"]},
        sorted((r["nodeid"], r["outcome"]) for r in logged if r.get("when") == "call"),
        sorted(loaded(folder / ".pytest_cache/v/cache/lastfailed")),
    )


def benchmarks(folder, run):
    first = run("--benchmark-json=b.json", "--benchmark-save=base")
    measured = loaded(folder / "b.json")["benchmarks"]
    (saved,) = folder.glob(".benchmarks/*/0001_base.json")
    quicker = loaded(saved)
    for one in quicker["benchmarks"]:
        one["stats"]["min"] = 1e-15
    saved.write_text(json.dumps(quicker))
    compared = run("--benchmark-compare=0001", "--benchmark-compare-fail=min:50%")
    found = sorted((one["fullname"], one["stats"]["rounds"], one["extra_info"]) for one in measured)
    assert len(found) == 2 and compared[0]
    return first, found, compared[0]


def snapshots(folder, run):
    steps = [run(), run("--snapshot-update")]
    files = {path.name: path.read_text() for path in folder.glob("__snapshots__/*")}
    (folder / "test_b.py").write_text("def test_it(snapshot): pass")
    return *steps, files, run()


def monitored(folder, run):
    first, unchanged = run("--testmon"), run("--testmon")
    (folder / "lib/logic.py").write_text(LOGIC.replace("return 2", "return 2 / 0"))
    changed = run("--testmon")
    assert list(changed[1]) == ["test_b::test_it"]
    return first, unchanged, changed, run("--testmon")


#: The files, the plugins, the runs, and whether xdist gives plain pytest's answer.
SUITES = {
    "reports": (
        REPORTED,
        "pytest_cov html html_fixtures metadata pytest_jsonreport pytest_reportlog randomly "
        "rerunfailures timeout asyncio hypothesispytest",
        reports,
        True,
    ),
    "order": (ORDERED, "pytest_order dependency", lambda folder, run: run(), False),
    "benchmark": (MEASURED, "benchmark", benchmarks, False),
    "syrupy": (SNAPSHOTS, "syrupy", snapshots, True),
    "testmon": (MONITORED, "pytest-testmon", monitored, True),
}


@pytest.mark.parametrize("environment", ENVIRONMENTS)
@pytest.mark.parametrize("suite", SUITES)
def test_outcomes_status_and_files_are_pytests(repo, suite, environment):
    files, plugins, steps, xdist_agrees = SUITES[suite]
    has_xdist = environment.endswith("xdist")
    python = with_plugins(repo, *plugins.split(), *["xdist"] * has_xdist, environment=environment)

    def under(program, *start):
        folder = project(repo, files)

        def run(*arguments):
            words = [*start, "--junitxml=j.xml", *arguments]
            process = repo.start(*words, program=program, cwd="project")
            print(process.communicate(timeout=180)[0])
            return bool(process.returncode), outcomes(folder / "j.xml")

        return steps(folder, run)

    expected = under(python, "-m", "pytest")
    assert under("ci-toolkit", "pytest", "--jobs", 2) == expected
    if has_xdist and xdist_agrees:
        assert under(python, "-m", "pytest", "-n", 2) == expected


@pytest.mark.parametrize("environment", ["pytest8", "pytest9-xdist"])
@pytest.mark.parametrize("suite", SUITES)
def test_one_worker_is_plain_pytest(repo, suite, environment):
    """Each run has the same hooks in the same order, the same output and the same files."""
    files, plugins, steps, _ = SUITES[suite]
    has_xdist = environment.endswith("xdist")
    python = with_plugins(repo, *plugins.split(), *["xdist"] * has_xdist, environment=environment)
    repo.env |= {"PYTHONHASHSEED": "1", "PYTHONDONTWRITEBYTECODE": "1", "PYTHONUNBUFFERED": "1"}
    files = files | {"conftest.py": files.get("conftest.py", "") + SPY, ".ci-toolkit/.keep": ""}

    def under(program, *start):
        folder, seen = project(repo, files), []

        def run(*arguments):
            process = repo.start(*start, "--junitxml=j.xml", *arguments, program=program, cwd="project")  # fmt: skip
            output = process.communicate(timeout=180)[0]
            names = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
            written = sorted(name for name in names if not name.startswith((".ci-t", ".hypo")))
            hooks = (folder / "hooks").read_text().splitlines()
            print(output)
            assert "pytest_runtestloop" in hooks
            seen.extend([*pytests_lines(output), *hooks, *written, *logged_fields(folder)])
            return bool(process.returncode), outcomes(folder / "j.xml")

        return [str(steps(folder, run)), *seen]

    expected = under(python, "-m", "pytest")
    differences = "\n".join(unified_diff(expected, under("ci-toolkit", "pytest", "--jobs", 1)))
    assert not differences, differences


#: Our plugins are registered too, which is the one hook that may differ.
SPY = """
def pytest_configure(config):
    log = open("hooks", "w", buffering=1)
    def before(name, implementations, arguments):
        if name != "pytest_plugin_registered":
            about = next((getattr(arguments[k], "nodeid", "") for k in ("item", "report", "collector") if k in arguments), "")
            print(name, about, file=log) if about else print(name, file=log)
    config.pluginmanager.add_hookcall_monitoring(before, lambda *arguments: None)
def pytest_runtestloop(session):
    print("the loop", len(session.items), hasattr(session.config, "workerinput"))
"""


#: The lines of pytest-benchmark's table, which is sorted by time and chooses its units.
_TIMED = r"-{8}|^Name \(time|^test_[ab] .* \d+;\d+ "


def pytests_lines(output):
    """From pytest's first line to its last, without what differs from run to run."""
    own = re.search(r"(?ms)^=+ test session starts.*^=+ [^\n]* in [\d.]+s[^\n]*?=$", output)
    text = (
        own[0] if own else output[output.index("= test session starts") :].partition("Traceback")[0]
    )
    lines = (line for line in text.splitlines() if not re.search(_TIMED, line))
    return [re.sub(r"(0x[0-9a-f]+|[\d.,]+\d|[= ()-]|\d)+", "#", line) for line in lines]


def logged_fields(folder):
    lines = (folder / "r.log").read_text().splitlines() if (folder / "r.log").exists() else ()
    return [" ".join(sorted(json.loads(line))) for line in lines]


def project(repo, files):
    shutil.rmtree(repo / "project", ignore_errors=True)
    for name, text in {"pytest.ini": "", "ci.toml": "", **files}.items():
        repo.write(f"project/{name}", text)
    return repo / "project"


def outcomes(junit):
    """A test that ran again has several entries, of which the last counts."""
    return {
        f"{case.get('classname')}::{case.get('name')}": (
            [child.get("type", child.tag) for child in case if child.tag != "properties"],
            [one.attrib for one in case.iter("property") if "hypothesis" not in one.get("name")],
        )
        for case in ElementTree.parse(junit).iter("testcase")
    }
