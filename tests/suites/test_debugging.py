"""Running one test, debugging it and repeating it."""

import os
import shlex
import subprocess
import termios

import pytest

from tests.harness import MAIN, alive, wait_until

CASE = "import unittest\nclass T(unittest.TestCase):\n    def test_one(self): pass\n    def test_two(self): assert 0"
PLAIN = "class TestT:\n    def test_one(self): pass\n    def test_two(self): assert 0"
#: The source, and its class.
FILES = {
    "unittest": (CASE + MAIN + "unittest.main()", "T"),
    "unittest_with_fixed_arguments": (CASE + MAIN + "unittest.main(argv=['x'])", "T"),
    "pytest": (PLAIN, "TestT"),
    "pytest_main": (PLAIN + MAIN + "import pytest; sys.exit(pytest.main([__file__]))", "TestT"),
    "direct_calls": (PLAIN + MAIN + "TestT().test_one(); TestT().test_two()", "TestT"),
}


def ran(result):
    return [case["test"].rpartition("::")[2] for case in result["cases"]]


def test_one_test_of_any_kind_of_file_can_be_named_or_matched(repo):
    for name, (source, _) in FILES.items():
        repo.register(f"test_{name}.py", source)
    repo.write(
        "ci.toml",
        "[defaults]\njobs = 3\ncontinue_on_error = true\nfail_on_unrun = true\npreload = ['pytest']",
    )

    def named(test):
        return [f"test_{name}.py::{owner}::{test}" for name, (_, owner) in FILES.items()]

    for arguments in (
        named("test_one"),
        ["s", "--", "-k", "_one"],
        ["s", "--", "-k", "one or three"],
    ):
        assert [ran(result) for result in repo.run(*arguments).values()] == [["test_one"]] * len(
            FILES
        )
    results = repo.run(*named("test_one"), *named("test_tow"), status=1)
    assert all(r["status"] == "empty" and "::test_tow" in r["reason"] for r in results.values())


def test_the_rerun_names_the_failed_test_and_a_narrowed_pass_hides_nothing(repo):
    repo.register("test_a.py", FILES["unittest"][0], backend="cuda")
    flags = ["--devices", "3", "--exit-wait", "9.0", "--no-enable-retry"]
    rerun = repo.run("s", *flags, "--part", "1/1", "--", "-v", status=1)["test_a.py"]["rerun"]
    assert shlex.split(rerun) == ["ci-toolkit", "run", "test_a.py::T::test_two", *flags, "--", "-v"]
    assert ran(repo.run(*shlex.split(rerun)[2:], status=1)["test_a.py"]) == ["test_two"]
    repo.cli("run", "test_a.py::T::test_one", "--devices", "3", "--out", "narrow")
    assert list(repo.run("s", "--failed", "--devices", "3", status=1)) == ["test_a.py"]
    assert list(repo.run("s", "--failed-from", "out", "--devices", "3", status=1)) == ["test_a.py"]
    output = repo.cli("update-est-times", "--local", "--from", "narrow", "--min-samples", "1")
    assert "0 estimate(s) drifted, 0 hold" in output


def test_an_unregistered_file_runs_under_a_suites_settings_or_the_defaults(repo):
    repo.register("other.py", backend="cuda")
    repo.write(
        "ci.toml",
        "[defaults]\nenv = {WHO = 'defaults'}\n[suites.s]\nenv = {WHO = 'suite'}\ndevices = 1",
    )
    repo.write(
        "new.py", "import os\nprint(os.environ['WHO'], os.environ.get('CUDA_VISIBLE_DEVICES'))"
    )
    assert (
        repo.run("new.py")["new.py"]["backend"] == "cpu" and repo.log("new.py") == "defaults None\n"
    )
    result = repo.run("new.py", "--suite", "s", "--devices", "5,6")["new.py"]
    assert repo.log("new.py") == "suite 5\n" and "--suite s" in result["rerun"]


def test_repeat_uses_all_devices_and_ends_with_each_tests_failure_rate(repo):
    fails_on_1 = "def test_one(self): assert os.environ['CUDA_VISIBLE_DEVICES'] != '1'"
    repo.write(
        "test_a.py",
        "import os\n" + FILES["unittest"][0].replace("def test_one(self): pass", fails_on_1),
    )
    results = repo.run("test_a.py", "--repeat", "6", "--devices", "0,1", status=1)
    on_1 = sum(result["devices"] == ["1"] for result in results.values())
    assert len(results) == 6 and 0 < on_1 < 6
    last = [" ".join(line.split()) for line in repo.output.splitlines()[-2:]]
    assert last == [
        f"{on_1} of 6 failed {on_1 / 6:.0%} test_a.py::T::test_one",
        "6 of 6 failed 100% test_a.py::T::test_two",
    ]


@pytest.mark.parametrize(
    ("stop", "arguments"),
    [
        ("breakpoint()", ["run", "test_a.py", "--interactive", "--timeout-per-file", "0.1"]),
        ("assert 0", ["run", "test_a.py", "--", "--pdb"]),
        ("breakpoint()", ["pytest", "--interactive"]),
    ],
)
def test_a_debugger_has_the_terminal_and_the_device_and_leaves_nothing(repo, stop, arguments):
    daemon = "mark('pid', subprocess.Popen(['sleep', '600'], start_new_session=True).pid)"
    repo.register("test_a.py", f"import subprocess, unittest\nclass T(unittest.TestCase):\n    def test_a(self):\n        {daemon}\n        {stop}\n        pass" + MAIN + "unittest.main()", backend="cuda")  # fmt: skip
    ours, theirs = os.openpty()
    os.set_blocking(ours, False)
    command = ["ci-toolkit", arguments[0], "--devices", "7", *arguments[1:]]
    process = subprocess.Popen(
        command, cwd=repo.root, env=repo.env, stdin=theirs, stdout=theirs, stderr=theirs
    )
    shown = bytearray()

    def shows(text):
        try:
            shown.extend(os.read(ours, 65536))
        except BlockingIOError:
            return text in shown

    try:
        wait_until(lambda: shows(b"(Pdb) "))
        os.write(ours, b"p os.environ['CUDA_VISIBLE_DEVICES'] * 3, os.isatty(0), os.isatty(1)\n")
        wait_until(lambda: shows(b"('777', True, True)"))
        os.write(ours, b"c\n")
        wait_until(lambda: shows(b"results: "))
        assert process.wait(60) == (stop == "assert 0")
        assert not alive(int(repo.wait_for("pid"))) and termios.tcgetattr(theirs)[3] & termios.ECHO
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)
