import pytest


def files(listing):
    return [entry["file"] for entry in listing]


def test_the_scan_runs_nothing_and_sees_what_git_sees(repo):
    repo.register("test/test_a.py", "mark('ran')")
    for ignored in ("test/conftest.py", "test/__init__.py", "build/test_b.py", "env/test_c.py"):
        repo.register(ignored)
    repo.write(".gitignore", "build/")
    repo.write("env/pyvenv.cfg", "")
    repo.register("conda/lib/test_d.py")
    repo.write("conda/conda-meta/history", "")
    repo.write("test/test_plain.py", "def test_a(): ...")
    (entry,) = repo.json("list", cwd="test")
    assert entry.items() >= {"file": "test/test_a.py", "line": 2, "disabled": None}.items()
    assert not (repo / "ran").exists()
    assert "test/test_plain.py:1: this test file is not" in repo.dispatch(
        "list", "--strict", status=2
    )


def test_paths_and_exclude_narrow_the_scan(repo):
    for name in ("test/a.py", "test/manual/b.py", "other/c.py"):
        repo.register(name)
    repo.write("ci.toml", '[registry]\npaths = ["test"]\nexclude = ["test/manual/**"]')
    assert files(repo.json("list")) == ["test/a.py"]


def test_a_long_list_of_globs_works_and_an_endless_range_is_refused(repo):
    repo.register("t999.py")
    repo.write("ci.toml", f"[registry]\nexclude = {[f't{n}.p?' for n in range(1000)]}")
    assert repo.json("list") == []
    repo.write(
        "ci.toml",
        "[registry]\nexclude = ['{1..999999999}']\n[pipelines.p]\nexamples = ['{1..999999999}']",
    )
    for command in (["list"], ["pipeline", "p"]):
        assert "{1..999999999}" in repo.dispatch(*command, status=2)


def test_all_faults_are_reported_together_and_nothing_runs(repo):
    repo.register("a.py", est="N")
    repo.register("b.py", est=-1)
    repo.register("c.py", "mark('ran')")
    output = repo.dispatch("run", "s", status=2)
    assert "error: a.py:2:" in output and "error: b.py:2:" in output
    assert not (repo / "ran").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["runtime-1gpo"], "Did you mean `runtime-1gpu`?"),
        (["test/runtime"], "-k narrows a suite to a folder"),
        (["both"], "registered for amd and cuda"),
        (["runtime-1gpu", "--device", "npu"], "not npu"),
        (["runtime-1gpu", "--nightly"], "Drop --nightly"),
        (["night"], "Add --nightly"),
        (["runtime-1gpu", "-k", "zzz"], "matches no file"),
        (["runtime-1gpu", "--part", "0/2"], "count from 1"),
        (["runtime-1gpu", "--part", "half"], "I/N"),
        (["runtime-1gpu", "--auto-partition-id", "0"], "both"),
        (["runtime-1gpu", "--failed"], "earlier run"),
        (["runtime-1gpu", "--timeout-per-file", "nan"], "timeout"),
        (["missing.py"], "no file missing.py"),
        (["plain.py", "--suite", "runtime-1gpus"], "Did you mean `runtime-1gpu`"),
        ([], "name a suite"),
    ],
)
def test_a_wrong_selection_is_exit_2_with_the_fix(repo, arguments, words):
    repo.register("a.py", suite="runtime-1gpu")
    repo.register("b.py", suite="both", backend="cuda")
    repo.register("c.py", suite="both", backend="amd")
    repo.register("d.py", suite="night", more=", nightly=True")
    repo.write("plain.py", "")
    assert words in repo.dispatch("run", *arguments, status=2)


def test_the_plan_shows_what_runs_and_why_the_rest_does_not(repo):
    repo.register("a.py", est=40)
    repo.register("b.py", more=", disabled='broken'")
    repo.register("c.py", more=", disabled_on_runners=['H100-*'], disabled_on_runners_reason='oom'")
    repo.register("d.py", more=", disabled_on_runners=['h100-*']")
    repo.register("e.py", more=", nightly=True")
    results = repo.run("s", "--timeout-per-file", "30", env={"CI_RUNNER_LABEL": "H100-2"})
    assert repo.statuses() == {
        "a.py": "passed",
        "b.py": "skipped",
        "c.py": "skipped",
        "d.py": "passed",
    }
    assert results["c.py"]["reason"] == "disabled on runner 'H100-2' by pattern 'H100-*': oom"
    plan = repo.output.partition("---")[0]
    assert "40s  a.py" in plan and "b.py: disabled: broken" in plan and "left out 1" in plan
    assert "a.py is estimated at 40 s, but its time limit is 30 s" in plan
    assert list(repo.run("s", "--nightly")) == ["e.py"]


def test_parts_are_the_same_whatever_the_runner_locale_or_hash_seed(repo):
    for n in range(9):
        repo.register(
            f"{'aZé'[n % 3]}{n}.py", est=n % 4, more=f", disabled_on_runners=['r{n % 2}']"
        )
    reports = []
    for n in range(2):
        env = {"PYTHONHASHSEED": str(n), "LC_ALL": ["C", "C.UTF-8"][n], "CI_RUNNER_LABEL": f"r{n}"}
        repo.run("s", "--part", f"{n + 1}/2", env=env)
        reports.append(repo.report())
    plan = repo.json("plan", "s", "--parts", "2")
    for report, part in zip(reports, plan["parts"], strict=True):
        assert (report["plan"], report["planned"]) == (plan["plan"], reports[0]["planned"])
        assert sorted(r["id"] for r in report["results"]) == sorted(part["files"])


def test_an_empty_part_passes_and_says_so(repo):
    repo.register("a.py", backend="cuda")
    assert repo.run("s", "--part", "2/2") == {}
    assert "part 2/2 is empty" in repo.output


def test_the_old_command_line_counts_from_0(repo):
    repo.register("a.py", est=2, backend="cuda")
    repo.register("b.py", est=1, backend="cuda")
    old = [
        "--device",
        "cuda",
        "--suite",
        "s",
        "--auto-partition-id",
        "1",
        "--auto-partition-size",
        "2",
    ]
    assert list(repo.run(*old, env={"CUDA_VISIBLE_DEVICES": "0"})) == ["b.py"]


def test_failed_reruns_what_did_not_pass_last_time(repo):
    repo.register("a.py", est=3)
    repo.register("b.py", "assert os.path.exists('fixed')", est=2)
    repo.register("c.py")
    repo.run("s", status=1)
    assert list(repo.run("s", "-k", "a.p")) == ["a.py"]
    repo.write("fixed", "")
    assert list(repo.run("s", "--failed")) == ["b.py", "c.py"]
    assert repo.run("s", "--failed") == {}


def test_a_file_runs_under_its_suites_settings_from_any_folder(repo):
    repo.register(
        "test/a.py", "assert (os.environ['A'], os.environ['B']) == ('1', '3'); mark('here')"
    )
    repo.write(
        "ci.toml", '[defaults]\nenv = {A = "1", B = "2"}\n[suites.s]\ncwd = "test"\nenv = {B = "3"}'
    )
    assert list(repo.run("a.py", cwd="test", env={"B": "inherited"})) == ["test/a.py"]
    assert (repo / "test/here").exists()


def test_a_file_in_two_selected_suites_has_two_ids(repo):
    repo.register("a.py", "register_cpu_ci(1, 't')")
    results = repo.run("s", "t")
    assert list(results) == ["a.py@s", "a.py@t"]
    assert list(repo.run(*results["a.py@t"]["rerun"].split()[2:])) == ["a.py"]


def test_a_dry_run_writes_nothing_and_needs_no_device(repo):
    repo.register("a.py", "mark('ran')", backend="musa")
    assert "could not run it" in repo.cli("run", "s", "--dry-run")
    assert {path.name for path in repo.root.iterdir()} == {".git", "a.py"}
