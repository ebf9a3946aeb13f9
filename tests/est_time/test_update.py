import os
import shutil
import statistics
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ci_toolkit.est_time import rewritten
from tests.est_time.test_from_github import estimates
from tests.harness import PROJECT
from tests.registry.test_markers import NOISE
from tests.stand_ins.github import actions_log


def lines(file, *seconds, more=""):
    return "".join(f"filename='/ci/{file}', elapsed={s}, estimated_time=1{more}\n" for s in seconds)


def test_the_loop_closes_on_the_example_with_no_network(repo):
    shutil.copytree(PROJECT / "examples/tinyserve", repo / "examples/tinyserve")
    shutil.copy(PROJECT / "pyproject.toml", repo.root)
    slow = repo / "examples/tinyserve/test/runtime/test_softmax.py"
    slow.write_text("import time; time.sleep(2)\n" + slow.read_text())
    measured = {}
    for n in range(3):
        repo.write(
            f"{n}.log", repo.cli("run", "runtime-1gpu", "--devices", "0", "--out", f"run{n}")
        )
        for id, result in repo.results(f"run{n}").items():
            measured.setdefault(id, []).append(result["duration_s"])
    once = ["--from", "run0", "run0/junit.xml", "0.log", "--min-samples", "2"]
    assert "0 file(s) rewritten" in repo.cli("update-est-times", *once)
    repo.cli("update-est-times", "--local", "--check", status=1)
    repo.cli("update-est-times", "--from", "run0", "run1", "run2", "0.log", "1.log")
    now = estimates(repo)
    for id, seconds in measured.items():
        assert now[id, "runtime-1gpu"] == (
            5 if "fp4" in id else max(round(statistics.median(seconds)), 1)
        )
    assert now[str(slow.relative_to(repo.root)), "runtime-1gpu"] >= 2
    repo.cli("update-est-times", "--local", "--check")
    repo.cli("update-est-times", "--from", *(f"run{n}/junit.xml" for n in range(3)), "--check")


def test_the_newest_ten_passing_samples_give_the_median(repo):
    for name in "abc":
        repo.register(f"{name}.py", est=5)
    log = lines("a.py", *[900] * 9, *range(10, 20)) + lines("a.py", 1, 1, more=", status='timeout'")
    repo.write("job.log", log + lines("b.py", 70, 70) + lines("c.py", 0, 0, 0))
    repo.cli("update-est-times", "--from", "job.log", "job.log")
    assert list(estimates(repo).values()) == [14, 5, 1]


def test_small_drift_is_left_alone_and_previews_change_nothing(repo):
    files = [
        repo.register("a|b.py", est=100),
        repo.register("b.py", est=10),
        repo.register("c.py", est=100),
    ]
    repo.write(
        "job.log",
        lines("a|b.py", *[200] * 3) + lines("b.py", *[15] * 3) + lines("c.py", *[112] * 3),
    )
    repo.write("ci.toml", "[est_times]\nmin_change = 15\nmin_change_seconds = 10")
    before = [file.read_bytes() for file in files]
    output = repo.cli("update-est-times", "--from", "job.log", "--dry-run", "--markdown", "pr.md")
    assert (
        "-register_cpu_ci(100, 's')\n+register_cpu_ci(200, 's')\n" in output
        and "b/b.py" not in output
    )
    assert "the longest of 2 parts takes 3m30s before and 3m20s after" in output
    assert "| a&#124;b.py | s | cpu | 100 | 200 | 3 | 200-200 |" in (repo / "pr.md").read_text()
    repo.cli("update-est-times", "--from", "job.log", "--check", status=1)
    repo.cli("update-est-times", "--from", "job.log", "--check", "--min-change", "150")
    repo.dispatch(
        "update-est-times", "--from", "job.log", "--check", "--min-samples", "9", status=2
    )
    assert [file.read_bytes() for file in files] == before


def test_old_logs_are_matched_by_path_and_job_and_never_guessed(repo):
    repo.register("a.py", est=1)
    repo.register("test/a.py", "register_amd_ci(1, 't')", est=1)
    repo.register("test/b.py", "register_amd_ci(1, 's')", est=1)
    with zipfile.ZipFile(repo / "logs.zip", "w") as archive:
        log = actions_log(*lines("test/a.py", 40).splitlines())
        archive.writestr("0_call _ t (1).txt", log)
        archive.writestr("call _ t (1)/3_Run tests.txt", log)
        archive.writestr("1_s.txt", lines("test/b.py", 50) + lines("gone.py", 50))
        archive.writestr("2_other.txt", lines("test/a.py", 60) + lines("x/a.py", 70))
    output = repo.cli("update-est-times", "--from", "logs.zip", "--min-samples", "1")
    assert {key: value for key, value in estimates(repo).items() if value != 1} == {
        ("a.py", "s"): 70,
        ("test/a.py", "t"): 40,
    }
    assert (
        "test/b.py: it could be s (cpu) or s (amd)" in output
        and "gone.py: no registered file" in output
    )
    assert "test/a.py  t      amd        1   40        1" in output


def test_pytests_own_junit_gives_samples(repo):
    repo.register("lib/tests/test_a.py", est=1)
    cases = '<testcase classname="tests.test_a.TestX" name="a" time="20"/><testcase classname="tests.test_a" name="b" time="5"/>'
    repo.write("r.xml", f"<testsuite>{cases}</testsuite>")
    repo.cli("update-est-times", "--from", "r.xml", "--min-samples", "1")
    assert list(estimates(repo).values()) == [25]


def test_mode_and_links_are_kept_and_a_second_run_writes_nothing(repo):
    real = repo.register("real.txt", est=5)
    real.chmod(0o751)
    (repo / "a.py").symlink_to("real.txt")
    repo.write("job.log", lines("a.py", 9, 9, 9))
    repo.cli("update-est-times", "--from", "job.log")
    first = os.stat(real)
    repo.cli("update-est-times", "--from", "job.log")
    assert (repo / "a.py").is_symlink() and "(9, 's')" in real.read_text()
    assert first.st_mode & 0o777 == 0o751 and os.stat(real).st_ino == first.st_ino


CALLS = st.sampled_from(
    [
        "register_cuda_ci(@, 'N-test-x')  # est_time=5\n",
        "é = 'é'; ci.register_cuda_ci(disabled='é 5', suite='N-test-x', est_time = @)\n",
        "register_cuda_ci(\n    stage='N',  # é\n    est_time=(\n@),\n    runner_config='x',\n)\n",
    ]
)


@given(
    st.lists(
        st.tuples(
            NOISE,
            CALLS,
            st.sampled_from(["5", "5.25", "1_000", "1e2", "0x10"]),
            st.none() | st.integers(2000, 10**6),
        )
    ),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "latin-1", "gbk"]),
)
def test_a_rewrite_changes_only_the_chosen_numbers(rows, newline, encoding):
    def source(updated):
        text = "" if "utf" in encoding else f"# coding: {encoding}\n"
        for n, (noise, call, old, new) in enumerate(rows):
            text += noise + call.replace("N", str(n)).replace(
                "@", str(new) if new and updated else old
            )
        return text.replace("\n", newline).encode(encoding)

    chosen = {(f"{n}-test-x", "cuda"): row[3] for n, row in enumerate(rows) if row[3]}
    assert rewritten("t.py", source(False), chosen) == source(True)


def closing_block(passed, failed, total, timings=False):
    rule = "=" * 60
    text = f"{rule}\nTest Summary: {len(passed)}/{total} passed\n{rule}\n"
    text += "✓ PASSED:\n" + "".join(f"  /ci/{file}\n" for file in passed)
    if timings:
        return text + "".join(f'{{"file": "{f}", "passed": false, "elapsed": 3}}\n' for f in failed)
    listed = "".join(f"  /ci/{file} (exit code 1)\n" for file in failed)
    return text + (f"\n✗ FAILED:\n{listed}" if failed else "") + f"{rule}\n"


BOTH = lines("a.py", 100) + lines("data.py", 3)


@pytest.mark.parametrize("decorate", [str, lambda text: actions_log(*text.splitlines())])
@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (BOTH + closing_block(["a.py"], ["data.py"], 2), [100, 50]),
        (BOTH + closing_block(["data.py"], ["a.py"], 2), [50, 3]),
        (BOTH + closing_block(["a.py"], ["data.py"], 2, timings=True), [100, 50]),
        (BOTH + closing_block(["a.py"], [], 2), [50, 50]),
        (BOTH + lines("data.py", 200) + closing_block(["a.py", "data.py"], [], 2), [100, 200]),
        (BOTH + closing_block(["a.py"], ["data.py"], 2) + lines("data.py", 9) + closing_block(["data.py"], [], 1), [100, 9]),
    ],
    ids=["last failed", "first failed", "timing rows", "block cut short", "retried", "started twice"],
)  # fmt: skip
def test_nothing_is_learnt_from_a_file_that_failed_in_an_old_log(repo, decorate, log, expected):
    for name in ("a.py", "data.py"):
        repo.register(name, est=50)
    repo.write("s.log", decorate(log))
    repo.cli("update-est-times", "--from", "s.log", "--min-samples", "1")
    assert list(estimates(repo).values()) == expected
