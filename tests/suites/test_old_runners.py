"""What the runners of SGLang, TokenSpeed and Miles do, and their workflows and scrapers rely on."""

import json
import re

import pytest

from tests.harness import MAIN, NOXFILE, TASKS

LABELLED = {"plain": "", "a": "['a']", "ab": "('a', 'b')", "night": "['b'], nightly=True"}


@pytest.fixture
def labelled(repo):
    for name, labels in LABELLED.items():
        repo.register(f"{name}.py", more=labels and f", labels={labels}")
    repo.register("gpu.py", suite="gpu", backend="cuda", more=", labels=['c']")
    repo.write("ci.toml", "[workflow]\nlabel_prefix = 'run-ci-'")
    return repo


@pytest.mark.parametrize(
    ("flags", "files"),
    [
        (["--labels", ""], ["plain"]),
        (["--labels", "b"], ["ab", "plain"]),
        (["--labels", "run-ci-a c"], ["a", "ab", "plain"]),
        (["--labels", "b,c", "--with-nightly"], ["ab", "night", "plain"]),
        (["--labels", "all", "--nightly"], ["night"]),
    ],
)
def test_labels_select_before_the_split_in_every_command(labelled, flags, files):
    files, flags = [f"{name}.py" for name in files], ["s", "--hw", "cpu", *flags]
    assert [entry["file"] for entry in labelled.json("list", *flags)] == files
    parts = labelled.json("plan", *flags, "--parts", "2")["parts"]
    assert sorted(file for part in parts for file in part["files"]) == files
    assert list(labelled.run(*flags, "--part", "1/2")) == sorted(parts[0]["files"])


def test_nothing_selected_is_a_skip_that_needs_no_device(labelled):
    assert labelled.run("gpu", "--labels", "a") == {}
    reason = "gpu is skipped: each of its files needs one of the labels c"
    assert labelled.report()["reason"] == reason and reason in labelled.output
    labelled.cli("merge", "out")


def test_an_unknown_label_is_an_error_only_when_it_is_typed(labelled):
    assert "no file has the label 'aa'. Did you mean `a`?" in labelled.dispatch(
        "run", "s", "--labels", "aa", status=2
    )
    env = {"CI_TOOLKIT_PR_LABELS": json.dumps(["run-ci-b", "run-ci-$(x), a", "a"])}
    assert list(labelled.run("s", env=env)) == ["ab.py", "plain.py"]
    assert "no file has the label '$(x), a'" in labelled.report()["warnings"][0]
    labelled.register("computed.py", more=", labels=LABELS")
    assert "computed.py:2: labels must be a list" in labelled.dispatch(
        "plan", "s", "--labels", "a", status=2
    )
    labelled.cli("plan", "s")


def test_a_partition_model_gives_times_and_an_unreadable_one_is_a_warning(repo):
    for name in "abc":
        repo.register(f"{name}.py", est=10)
    repo.write(
        "model.json", json.dumps({"fit": {}, "est": {"s": {"c.py": 99.5}, "t": {"a.py": 999}}})
    )
    repo.write("broken.json", "<html>")
    flags = ["--suite", "s", "--auto-partition-size", "2", "--auto-partition-id"]
    repo.cli("run", *flags, "0", "--partition-model-file", "model.json", "--out", "parts/1")
    assert {id: r["est_time"] for id, r in repo.results("parts/1").items()} == {"c.py": 99.5}
    for file in ("absent.json", "broken.json"):
        output = repo.cli("run", *flags, "1", "--partition-model-file", file, "--out", "parts/2")
        assert f"warning: {file}" in output
    assert "other files, estimates" in repo.cli("merge", "parts", status=1)


def test_the_closing_block_is_the_old_runners(repo):
    repo.write("noxfile.py", NOXFILE)
    repo.register("t/good.py", est=9)
    repo.register("t/bad.py", "raise ValueError('see other.py')", est=5)
    repo.register("t/never.py", est=1)
    repo.register("t/off.py", more=", disabled='x'")
    rule = "=" * 60
    block = (
        f"{rule}\nTest Summary: 1/3 passed\n{rule}\n✓ PASSED:\n  {repo.root}/t/good.py\n\n"
        f"✗ FAILED:\n  {repo.root}/t/bad.py (exit code 1)\n{rule}\n\n========== TIMINGS BEGIN ==========\n"
        '{"file": "t/good.py", "passed": true, "elapsed": 0}\n{"file": "t/bad.py", "passed": false, "elapsed": 0}\n'
        "========== TIMINGS END ==========\n"
    )
    assert block in re.sub(
        r'"elapsed": \d+', '"elapsed": 0', repo.cli("run", "--suite", "s", status=1)
    )
    assert "Test Summary" not in repo.cli("-s", "s", program="nox", status=1)
    repo.write("ci.toml", "[defaults]\nsummary_block = true")
    assert "Test Summary: 2/3" in repo.cli("run", "s", "--continue-on-error", status=1)


def test_retry_timeouts(repo):
    repo.register("a.py", "os.path.exists('tried') or (mark('tried'), time.sleep(60))")
    repo.write(
        "ci.toml",
        "[defaults]\nenable_retry = true\nretry_timeouts = true\ntimeout = 2\nretry_wait_seconds = 0\nretry_timeout_increase = 0",
    )
    assert [step["status"] for step in repo.run("s")["a.py"]["steps"]] == ["timeout", "passed"]


def test_warmup_and_after_each_see_the_devices_and_setup_does_not(repo):
    note = "echo {} $CUDA_VISIBLE_DEVICES >> seen"
    after = [note.format('$CI_TEST_FILE $2 $(ls "$3")'), '[ "$1" != gated.py ]']
    repo.write(
        "ci.toml",
        f"[defaults]\ndevices = 1\njobs = 1\ncontinue_on_error = true\nsetup = {[note.format('setup')]}\nwarmup = {[note.format('warmup')]}\nafter_each = {after}",
    )
    repo.register(
        "bad.py",
        "mark(os.environ['CI_ARTIFACT_DIR'] + '/trace'); sys.exit(3)",
        backend="cuda",
        est=9,
    )
    repo.register("gated.py", backend="cuda")
    results = repo.run("s", "--devices", "4,5", status=1)
    assert (
        repo / "seen"
    ).read_text() == "setup\nwarmup 4,5\nbad.py failed trace 4\ngated.py passed 4\n"
    assert [(r["cause"], r["exit_code"]) for r in results.values()] == [
        ("exit_status", 3),
        ("after_each", 1),
    ]


def test_artifacts_and_the_crash_dumps_of_failed_files_are_kept_and_linked(repo):
    repo.write(
        "ci.toml",
        "[defaults]\nartifacts = ['logs/**/*.txt']\nsecrets = ['TOKEN']\ncontinue_on_error = true",
    )
    repo.write("logs/old.txt", "")
    dump = "mark(os.environ['TMPDIR'] + '/core.7', 'x' + os.environ['TOKEN']); mark(os.environ['TMPDIR'] + '/core.py')\n"
    large = "open(os.environ['TMPDIR'] + '/cuda_coredump_1', 'w').truncate(2**30)\n"
    repo.register(
        "bad.py",
        f"{dump}{large}os.makedirs('logs/a b'); mark('logs/a b/new#.txt'); time.sleep(0.1); sys.exit(1)",
        est=9,
    )
    repo.register("good.py", f"{dump}mark(os.environ['CI_ARTIFACT_DIR'] + '/results.json')")
    repo.register("none.py")
    results = repo.run("s", env={"TOKEN": "s3cret"}, status=1)
    names = {id: [path.split("/", 2)[2] for path in r["artifacts"]] for id, r in results.items()}
    dumps = ["crash-dumps/core.7", "crash-dumps/cuda_coredump_1.not-kept.txt"]
    assert names == {
        "bad.py": [*dumps, "logs/a b/new#.txt"],
        "good.py": ["results.json"],
        "none.py": [],
    }
    assert (repo / "out" / results["bad.py"]["artifacts"][0]).read_text() == "x******"
    assert (
        len(list((repo / "out/artifacts").iterdir())) == 2
        and "artifacts: out/artifacts/bad" in repo.output
    )
    assert 'logs/a%20b/new%23.txt">new#.txt</a>' in (repo / "out/report.html").read_text()
    repo.write("tasks.py", TASKS)
    repo.cli("merge", "out", "--out", "merged", program="invoke", status=1)
    assert repo.report("merged")["problems"] == []
    assert all(
        (repo / "merged" / path).exists() for path in repo.results("merged")["bad.py"]["artifacts"]
    )


def test_the_visibility_variable_suits_their_helpers(repo):
    show = "print(os.environ.get('CUDA_VISIBLE_DEVICES'), os.environ.get('HIP_VISIBLE_DEVICES'))"
    repo.register("a.py", show, backend="cuda")
    repo.register("b.py", show, backend="amd", suite="t")
    repo.run("s", "--allow-cpu")
    assert repo.log("a.py") == "None None\n"
    repo.run("t", "--devices", "2,3", "--devices-per-file", "1")
    assert repo.log("b.py") == "2 2\n"


def test_a_large_red_run_stays_readable(repo):
    noisy = "import unittest\nclass T(unittest.TestCase):\n    def test_it(self): self.assertEqual(1, 2)\n"
    repo.register(
        "bad.py",
        f"import atexit; atexit.register(print, 'shutting down\\n' * 300)\n{noisy}{MAIN}unittest.main()",
        est=9,
    )
    for n in range(60):
        repo.register(f"t{n}.py")
    output = repo.cli("run", "s", env={"GITHUB_STEP_SUMMARY": "summary.md"}, status=1)
    assert re.search(
        r"--- 1 failed: AssertionError: 1 != 2\n  bad.py::T::test_it\n    at bad.py:\d+\n",
        output,
    )
    assert (
        "and 51 more to run" in output and output.count("not run:") == 1 and "and 59 more" in output
    )
    assert (repo / "summary.md").read_text().count("not run") == 2


def test_globs_name_suites_and_a_suites_own_table_wins(repo):
    for suite in ("a-2-gpu", "b-2-gpu", "b-2-gpu-with-a-name-that-is-long-enough-to-fill-the-line"):
        repo.register(
            f"{suite}.py",
            "print(os.environ['A'], os.environ['B'], os.environ['CUDA_VISIBLE_DEVICES'])",
            suite=suite,
            backend="cuda",
        )
    repo.write(
        "ci.toml",
        """
        [defaults]
        env = {A = "default", B = "default"}
        continue_on_error = true
        [suites]
        "*-2-gpu*" = {devices = 2, env = {A = "glob"}, target_time = 1200}
        "b-*" = {env = {B = "later"}}
        a-2-gpu = {devices = 1}
        """,
    )
    repo.run("a-2-gpu", "b-2-gpu", "--devices", "0,1")
    assert (repo.log("a-2-gpu.py"), repo.log("b-2-gpu.py")) == (
        "glob default 0\n",
        "glob later 0,1\n",
    )
    assert len(repo.json("plan", "b-2-gpu")["parts"]) == 1 and "0 finding(s)" in repo.cli("check")
    repo.write("tasks.py", TASKS)
    rows = repo.cli("-l", program="invoke").splitlines()[2:-1]
    assert all(re.match(r"  \w", row) for row in rows)
