"""One bad device among four, in a suite and under `ci-toolkit pytest`."""

import pytest

from ci_toolkit.rules.bad_devices import BadDevices, names_hardware
from ci_toolkit.rules.retry import AttemptEnd
from ci_toolkit.rules.verdict import NO_TEST
from tests.harness import CUES
from tests.stand_ins import gpus

ON_1 = "os.environ['CUDA_VISIBLE_DEVICES'] == '1'"
ECC = "raise RuntimeError('CUDA error: uncorrectable ECC error encountered')"
COMMANDS = {
    "suite": ["run", "s", "--continue-on-error"],
    "pytest": ["pytest"],
    "sharing": ["pytest", "-n", "6"],
}
each_kind = pytest.mark.parametrize("kind", COMMANDS)


def project(repo, body, files=8, tests=2):
    """No test ends before device 1 has begun one."""
    gpus.install(repo, count=4)
    repo.write("ci.toml", "[suites.s]\nfiles = ['t']\nbackend = 'cuda'\ndevices = 1")
    meets = "open('../on' + os.environ['CUDA_VISIBLE_DEVICES'][0], 'w'); until('../on1')"
    for n in range(files):
        sources = (
            f"def test_{k}():\n    {meets}\n    {body}\n    time.sleep(0.3)\n" for k in range(tests)
        )
        repo.write(f"t/test_{n}.py", CUES + "".join(sources))


def run(repo, command, *flags, **options):
    repo.run(*command[1:], *flags, command=command[0], **options)
    return set(repo.statuses().values())


@each_kind
def test_a_bad_device_costs_one_warning_and_makes_no_test_flaky(repo, kind):
    project(repo, f"assert not {ON_1}")
    repo.commit()
    assert run(repo, COMMANDS[kind], "--reuse", "exact") == {"passed", "flaky"}, repo.output
    (warning,) = repo.report()["warnings"]
    assert warning.startswith("cuda 1 is set aside") and repo.report()["set_aside"] == ["cuda 1"]
    assert kind == "suite" or "= 16 passed in" in repo.output
    history = repo.json("history")
    assert history["flakiest"] == history["flaky_tests"] == history["failing_tests"] == []
    assert [(row["device"], row["set_aside"]) for row in history["devices"] if row["failures"]] == [
        ("cuda 1", 1)
    ]
    flaky = {id for id, status in repo.statuses().items() if status == "flaky"}
    assert len(list((repo / ".ci-toolkit/passes").rglob("*.pass"))) <= 8 - len(flaky)


@each_kind
def test_a_real_bug_in_every_file_is_tried_nowhere_else(repo, kind):
    project(repo, "assert 0")
    assert run(repo, COMMANDS[kind], status=1) == {"failed"}
    assert not repo.report()["set_aside"] and {r["attempts"] for r in repo.results().values()} == {
        1
    }


@each_kind
def test_a_hardware_message_from_every_device_sets_none_aside(repo, kind):
    project(repo, ECC, files=4, tests=1)
    assert run(repo, COMMANDS[kind], status=1) == {"failed"}
    assert not repo.report()["set_aside"] and 1 <= repo.output.count("stays in use") <= 4


@pytest.mark.parametrize("command", [["run", "s"], ["pytest", "-x"]], ids=["suite", "pytest"])
def test_a_run_that_stops_at_a_failure_goes_on_only_after_a_hardware_message(repo, command):
    project(repo, f"if {ON_1}: {ECC}")
    assert run(repo, command) == {"passed", "flaky"} and "cuda 1 is set aside" in repo.output
    project(repo, f"assert not {ON_1}")
    for cue in repo.root.parent.glob("on*"):
        cue.unlink()
    assert "failed" in run(repo, command, status=1) and "cuda 1 stays" not in repo.output
    assert not repo.report()["set_aside"]


def test_a_test_that_spoils_its_worker_sets_no_device_aside(repo):
    project(repo, "assert not hasattr(os, 'spoilt')", files=4, tests=4)
    repo.write(
        "t/test_0.py",
        f"{CUES}\ndef test_spoils(): os.spoilt = 1\n{(repo / 't/test_0.py').read_text()}",
    )
    assert "failed" in run(repo, ["pytest"], status=1)
    assert not repo.report()["set_aside"] and repo.output.count("stays in use") == 1


def test_tests_that_build_on_each_other_move_together(repo):
    project(repo, f"os.__dict__.setdefault(__name__, []).append(1); assert not {ON_1}")
    for n in range(8):
        last = "def test_last(): assert getattr(os, __name__) == [1, 1]"
        repo.write(f"t/test_{n}.py", (repo / f"t/test_{n}.py").read_text() + last)
    assert run(repo, ["pytest", "--dist", "loadfile"]) == {"passed", "flaky"}
    assert "24 passed" in repo.output


@pytest.mark.parametrize("kind", ["suite", "pytest"])
def test_a_retry_prefers_another_device(repo, kind):
    # Each device holds one file before any fails, or device 1 could take a slow worker's file too.
    all_begin = "for device in '023': until('../on' + device)"
    project(repo, f"{all_begin}\n    assert not {ON_1}", files=4, tests=1)
    run(repo, COMMANDS[kind], "--enable-retry", "--retry-wait-seconds", "0")
    (flaky,) = (result for result in repo.results().values() if result["status"] == "flaky")
    assert [step["slots"] == ["1"] for step in flaky["steps"]] == [True, False]


@pytest.mark.parametrize(
    ("message", "is_hardware"),
    [
        ("CUDA error: uncorrectable ECC error encountered", True),
        ("NVRM: Xid (PCI:0000:3b:00): 79, pid=1, GPU has fallen off the bus.", True),
        ("NVRM: Xid (PCI:0000:13:00): 48, pid=1", True),
        ("NVML_ERROR_GPU_IS_LOST", True),
        ("NVRM: Xid (PCI:0000:3b:00): 31, pid=1, MMU Fault", False),
        ("CUDA error: an illegal memory access was encountered", False),
        ("CUDA error: device-side assert triggered", False),
    ],
)
def test_which_messages_name_the_hardware(message, is_hardware):
    assert names_hardware(AttemptEnd(NO_TEST, [[f"RuntimeError: {message}"]])) == is_hardware


def test_a_device_is_compared_only_with_one_of_its_model():
    assert BadDevices("cuda", {"0": "A", "1": "B", "2": "A"}).other_than(("0",)) == ("2",)
    assert BadDevices("cuda", {"0": "A", "1": "B"}).other_than(("0",)) is None
    assert BadDevices("cuda", {"0": "A", "1": ""}).other_than(("0",)) == ("1",)
