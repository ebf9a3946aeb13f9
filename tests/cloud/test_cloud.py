import io
import json
import re
import shutil
import signal
import zipfile

import pytest

from tests.harness import NOXFILE, PROJECT, wait_until

KEY = "qdc-s3cret"
QUICK = "retries = 4\npoll = 0.02\ncapacity_poll = 0.02\nretry_wait = 0.01\ncapacity_wait = 0.5\nlog_wait = 0.5\nno_logs_wait = 0.2\n"


def junit(**cases):
    return (
        "<testsuite>"
        + "".join(f"<testcase name='{name}'>{inner}</testcase>" for name, inner in cases.items())
        + "</testsuite>"
    )


def zipped(**members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return buffer.getvalue()


@pytest.fixture
def phone(repo):
    shutil.copytree(PROJECT / "examples/phone", repo.root, dirs_exist_ok=True)
    repo.env["GITHUB_STEP_SUMMARY"] = str(repo / "summary.md")
    return repo


@pytest.fixture
def qdc(phone):
    """Scripts the SDK's replies. The files under device/ are the job's logs."""
    with (phone / "ci.toml").open("a") as config:
        config.write(QUICK)
    phone.env |= {
        "PYTHONPATH": str(PROJECT / "tests/stand_ins/qdc"),
        "QDC_SCRIPT": str(phone / "script"),
        "QDC_API_KEY": KEY,
    }
    phone.write("device/results.xml", zipped(**{"logs/results.xml": junit(test_a="")}))
    phone.write("script", "{}")
    return lambda **replies: phone.write("script", json.dumps(replies))


def run(repo, *arguments, **options):
    results = repo.run(
        "phone", "--model-url", "https://x.test/m", *arguments, command="cloud", **options
    )
    assert KEY not in repo.output + (repo / "out/results.json").read_text()
    return next(iter(results.values()))


def calls(repo, name):
    lines = (
        (repo / "script.calls").read_text().splitlines() if (repo / "script.calls").exists() else []
    )
    return [call for call in map(json.loads, lines) if call["call"] == name]


def test_the_example_runs_from_bundle_to_summary_on_this_host(phone):
    phone.write("noxfile.py", NOXFILE)
    flags = [
        "--provider",
        "local",
        "--test",
        "all",
        "--model-url",
        "https://x.test/it's\"here",
        "--out",
        "out",
    ]
    phone.cli("-s", "phone", "--", *flags, program="nox")
    assert phone.results()["local"]["counts"]["passed"] == 3
    tests = [case["test"] for case in phone.results()["local"]["cases"]]
    assert "tests/test_bench_posix.py::test_bench" in tests, tests
    summary = (phone / "summary.md").read_text()
    assert (
        "Passed: Hexagon tests on local" in summary
        and "test_bench" in summary.partition("Device logs")[0]
    )
    assert "test_install" not in summary.partition("Device logs")[0]
    assert "given the model https://x.test/it&#x27;s&quot;here" in summary
    phone.write("build/lib/ops.txt", "MUL_MAT\n")
    assert (
        run(phone, "--provider", "local", "--test", "backend-ops", status=1)["reason"]
        == "1 of 2 tests failed"
    )


def test_a_local_job_that_hangs_times_out(phone):
    phone.write("build/bin/llama-bench", "#!/bin/sh\nsleep 120", executable=True)
    assert run(phone, "--provider", "local", "--job-timeout", "2", status=1)["status"] == "timeout"


def test_the_submit_is_llama_cpps_and_every_state_and_passing_fault_is_got_through(phone, qdc):
    qdc(
        target=["!401", "!network", 7],
        upload=[None, "!html", "artifact-1"],
        submit=["!429", "!400 user already has 5 pending jobs", 42],
        status=["Submitted", "Dispatched", "!503", "Setup", "Running", "Completed"],
        result=[None],
        log_status=[None, "NoLogs", "InProgress", "Completed"],
        files=[None, [], "all"],
        download=["error page", "file"],
    )
    patient = re.sub(r"_wait = 0\.[25]", "_wait = 60", (phone / "ci.toml").read_text())
    phone.write("ci.toml", patient)
    result = run(phone, "--job-timeout", "150")
    assert (result["id"], result["status"], result["remote_id"]) == ("SM8750", "passed", "42")
    submit = calls(phone, "submit")[-1]
    assert submit.pop("external_job_id").startswith("ci-toolkit-")
    assert submit == {
        "call": "submit", "app": ["llama-cpp-ci", "llama-cpp-ci", "Python"], "target_id": 7,
        "job_name": "llama.cpp Hexagon tests", "job_type": "Automated", "job_mode": "Application", "timeout": 2,
        "test_framework": "Appium", "entry_script": None, "job_artifacts": ["artifact-1"], "monkey_events": None,
        "monkey_session_timeout": None, "job_parameters": ["WifiEnabled"],
    }  # fmt: skip
    assert calls(phone, "abort") == [] and calls(phone, "upload")[0]["kind"] == "TestScript"


@pytest.mark.parametrize(
    ("replies", "exit_status", "status", "words"),
    [
        ({"result": ["Successful"]}, 0, "passed", ""),
        ({"result": ["Unsuccessful"]}, 1, "failed", "unsuccessful"),
        ({"result": ["Error"]}, 3, "error", "error"),
        ({"status": ["Canceled"]}, 3, "error", "canceled"),
        ({"status": ["Failed"]}, 3, "error", "failed"),
        ({"status": ["Brand-new"]}, 3, "error", "unknown"),
        ({"files": [None]}, 1, "empty", "no test"),
        ({"files": [[]], "log_status": ["NoLogs"]}, 1, "empty", "no test"),
        ({"log_status": ["InProgress"]}, 0, "passed", "downloading what exists"),
        ({"log_status": ["Failed"]}, 0, "passed", "downloading what exists"),
        ({"list": [None]}, 0, "passed", "submitting anyway"),
        (
            {"list": [["Completed"] * 60 + [None] + ["Running"] * 5]},
            0,
            "passed",
            "5 jobs are active",
        ),
        ({"submit": ["!400 already has 3 pending jobs"]}, 3, "error", "queue is full"),
        ({"upload": ["!400"]}, 3, "cancelled", "answered upload_file with 400"),
        ({"download": ["error page"]}, 3, "error", "error page"),
    ],
    ids=lambda value: json.dumps(value)[:40] if isinstance(value, dict) else "",
)
def test_each_ending_and_each_empty_reply(phone, qdc, replies, exit_status, status, words):
    qdc(**replies)
    assert run(phone, status=exit_status)["status"] == status and words in phone.output


@pytest.mark.parametrize(
    ("reply", "exit_status", "job"), [("lost", 0, "555"), ("!502", 3, None), (None, 3, None)]
)
def test_a_submit_that_may_have_gone_through_is_never_repeated(phone, qdc, reply, exit_status, job):
    qdc(submit=[reply, 42])
    assert run(phone, status=exit_status)["remote_id"] == job and len(calls(phone, "submit")) == 1


def test_a_timeout_aborts_the_job_and_still_fetches_its_logs(phone, qdc):
    qdc(status=["Running"])
    result = run(phone, "--job-timeout", "0.2", status=1)
    assert (result["status"], result["counts"]["passed"]) == ("timeout", 1)
    assert [call["job"] for call in calls(phone, "abort")] == ["1007"]


@pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda n: n.name
)
def test_a_signal_aborts_the_job_even_while_a_call_hangs(phone, qdc, number):
    qdc(status=["!hang"], abort=["!503", None])
    toolkit = phone.start("cloud", "phone", "--test", "backend-ops", "--out", "out")
    wait_until(lambda: calls(phone, "status"))
    toolkit.send_signal(number)
    toolkit.wait(7)
    wait_until(lambda: len(calls(phone, "abort")) == 2)
    if number != signal.SIGKILL:
        assert [(r["status"], r["remote_id"]) for r in phone.results().values()] == [
            ("cancelled", "1007")
        ]


def test_resume_fetches_without_a_bundle_or_a_submit(phone, qdc):
    shutil.rmtree(phone / "build")
    assert run(phone, "--resume", "99")["remote_id"] == "99"
    assert calls(phone, "upload") == calls(phone, "submit") == []


def test_several_devices_share_one_upload_and_fail_alone(phone, qdc):
    run(phone, "--device", "SM8750", "--device", "SM0000", "--device", "SM8650", status=3)
    assert phone.statuses() == {"SM0000": "error", "SM8650": "passed", "SM8750": "passed"}
    assert len(calls(phone, "upload")) == 1


def test_logs_are_unpacked_safely_and_a_hidden_failure_is_shown(phone, qdc):
    phone.write(
        "device/a.zip",
        zipped(
            **{
                "../../../escape.log": "one",
                "/abs/escape.log": "two",
                "at 12:30?.log": "three",
                "b/results.xml": junit(
                    test_install="<failure/>", test_install_2="", test_off="<skipped/>"
                ),
            }
        ),
    )
    phone.write("device/qdc_kernel_host-000.log", "noise")
    phone.write("device/screen.mp4", "video")
    result = run(phone, status=1)
    assert {case["id"]: case["status"] for case in result["cases"]} == {
        "test_install": "failed",
        "test_off": "skipped",
        "test_a": "passed",
    }
    assert [(phone / "out" / path).read_text() for path in result["attachments"]] == [
        "one",
        "two",
        "three",
    ]
    assert result["attachments"][2].endswith("/at 12_30_.log")
    assert not any("mp4" in call["name"] for call in calls(phone, "download"))


def test_a_broken_archive_is_not_green_and_pytests_text_is_the_fallback(phone, qdc):
    phone.write("device/more.zip", zipped(**{"results.xml": junit(test_b="<failure/>")})[:-30])
    assert "damaged" in run(phone, status=3)["reason"]
    shutil.rmtree(phone / "device")
    phone.write(
        "device/script.log",
        "t.py::test_a PASSED\nt.py::test_b SKIPPED\n=== 1 passed, 1 skipped in 1.0s ===\n",
    )
    assert run(phone)["counts"] == {"passed": 1, "failed": 0, "error": 0, "skipped": 1}


def test_the_key_is_checked_first_and_then_the_sdk(phone):
    assert "QDC_API_KEY is not set" in phone.cli("cloud", "phone", status=3)
    assert "Software Center" in phone.cli("cloud", "phone", status=3, env={"QDC_API_KEY": KEY})
    assert "pytest.ini" in phone.cli("cloud", "phone", "--test", "backend-ops", "--dry-run")


def test_the_capacity_check_does_not_read_the_whole_history(phone, qdc):
    qdc(list=[["Running", *["Completed"] * 5000]])
    run(phone)
    assert [call["page"] for call in calls(phone, "list")] == [0, 1, 2, 3]
