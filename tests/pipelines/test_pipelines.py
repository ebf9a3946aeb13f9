import itertools
import json
import os
import re
import resource
import shutil
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from ci_toolkit.model.job import Cell, Step
from ci_toolkit.pipelines.cell import CellHooks
from ci_toolkit.pipelines.jobs import PLACEHOLDER
from ci_toolkit.quoting import fill_shell
from tests.harness import PROJECT, alive, need, overlap

UNTIL = "until [ -e {source}/../../%s ]; do sleep 0.02; done"


def steps(**commands):
    """kind=command; a trailing _ lets a kind repeat, and a tuple adds keys."""
    rows = []
    for kind, command in commands.items():
        command, more = command if isinstance(command, tuple) else (command, "")
        rows.append(f"{{ kind = '{kind.rstrip('_')}', command = {json.dumps(command)}{more} }}")
    return f"steps = [{', '.join(rows)}]\n"


def pipeline(repo, config, **examples):
    repo.write("ci.toml", f"[pipelines.p]\nexamples = ['ex/*']\n{config}")
    for name, own in examples.items():
        repo.write(f"ex/{name}/example.toml", own)


def run(repo, *arguments, **options):
    results = repo.run("p", *arguments, command="pipeline", **options)
    return {
        id.removeprefix("ex/").removesuffix(":native:cpu"): result for id, result in results.items()
    }


def test_nox_runs_the_cmake_examples_with_no_accelerator(repo):
    need(shutil.which("cmake") and shutil.which("cc"), "cmake and a C compiler")
    shutil.copytree(PROJECT / "examples", repo / "examples")
    for name in ("pyproject.toml", "noxfile.py"):
        shutil.copy(PROJECT / name, repo.root)
    repo.cli(
        "-s", "presmoke", "--", "--out", "out", program="nox", env={"ASCEND_RT_VISIBLE_DEVICES": ""}
    )
    assert sorted(repo.statuses().values()) == ["passed"] * 10 + ["skipped"] * 2
    assert not list((repo / ".ci-toolkit/build").iterdir())
    repo.write("examples/kernels/matmul/golden.txt", "0\n")
    repo.cli(
        "pipeline",
        "presmoke",
        "--mode",
        "cpu",
        "--arch",
        "scalar",
        "-k",
        "matmul",
        "--out",
        "out",
        status=1,
    )
    assert [result["failing_step"] for result in repo.results().values()] == ["verify"]


def test_a_failure_or_timeout_in_any_stage_ends_only_its_own_cell(repo):
    examples = {"good": "", "own124": steps(run="exit 124"), "nothing": steps(skip="not ported")}
    for kind in ("build", "run", "verify"):
        examples[f"{kind}_fails"] = steps(
            **{"build": "true", "run": "true", "verify": "true", kind: "exit 3"}
        )
        examples[f"{kind}_hangs"] = steps(
            **{"build": "true", "run": "true", "verify": "true", kind: "sleep 120"}
        )
    pipeline(
        repo,
        "build_timeout = 1\ncpu_run_timeout = 1.5\n" + steps(run=("sleep 2", ", timeout = 60")),
        **examples,
    )
    verdicts = []
    for jobs in ("4", "1"):
        results = run(repo, "--jobs", jobs, status=1)
        verdicts.append(
            {id: (r["status"], r["exit_code"], r["failing_step"]) for id, r in results.items()}
        )
    assert (
        verdicts[0]
        == verdicts[1]
        == {
            "good": ("passed", 0, None),
            "own124": ("failed", 124, "run"),
            "nothing": ("skipped", None, None),
            **{f"{kind}_fails": ("failed", 3, kind) for kind in ("build", "run", "verify")},
            **{f"{kind}_hangs": ("timeout", 124, kind) for kind in ("build", "run", "verify")},
        }
    )
    assert (
        results["run_hangs"]["reason"] == "run: timed out after 1.5 s"
        and results["nothing"]["reason"] == "not ported"
    )
    every_step = [step for result in results.values() for step in result["steps"]]
    assert not any(overlap(*pair) for pair in itertools.combinations(every_step, 2))


def test_a_failure_to_start_is_127(repo):
    pipeline(repo, "shell = ['./absent']\n" + steps(run="true"), a="")
    assert run(repo, status=3)["a"]["exit_code"] == 127


def test_only_device_steps_hold_a_device_whatever_the_login_profile_does(repo):
    see = 'echo "[$ASCEND_RT_VISIBLE_DEVICES] $(basename "$PWD") $OWN"'
    repo.write("home/.bash_profile", "export ASCEND_RT_VISIBLE_DEVICES=0,1,2,3; cd /")
    repo.write("ex/a/tool", f"#!/bin/sh\n{see}", executable=True)
    commands = steps(
        build=see, build_="./tool", build__=f"{see} # mssanitizer", build___=("./tool", ", device = false"),
        run=(see, ", env = {OWN = '{arch}'}"), verify=see, verify_=(see, ", device = true"),
    )  # fmt: skip
    pipeline(repo, f"shell = ['bash', '-lc']\narchs = ['x']\nmodes = ['npu']\n{commands}", a="")
    (result,) = run(repo, "--devices", "5", env={"HOME": str(repo / "home")}).values()
    log = repo.log(result["id"])
    assert re.findall(r"(?m)^\[(\d*)\] a (\w*)$", log) == [
        ("", ""),
        ("5", ""),
        ("5", ""),
        ("", ""),
        ("5", "x"),
        ("", ""),
        ("5", ""),
    ]
    trailers = re.findall(
        r"(?m)^\[STEP\] rc=0 duration_s=\d+\.\d{3} wait_s=\d+\.\d{3} npu_slot=(\S+)$", log
    )
    assert trailers == ["-", "5", "5", "-", "5", "-", "5"]
    assert (result["example"], result["arch"], result["mode"], result["devices"]) == (
        "ex/a",
        "x",
        "npu",
        ["5"],
    )
    assert (
        "".join(
            (repo / "out" / result["stage_logs"][stage]).read_text()
            for stage in ("build", "run", "verify")
        )
        == log
    )


def test_cpu_cells_go_on_while_the_device_is_busy_and_waiting_is_not_timed(repo):
    pipeline(
        repo,
        "modes = ['npu', 'cpu']\n",
        a="est_time = 99\nmodes = ['npu']\n" + steps(run=f"{UNTIL % 'cpu-ran'}; sleep 1.2"),
        b="modes = ['npu']\n" + steps(run=("true", ", timeout = 1")),
        c="modes = ['cpu']\n" + steps(run="touch ../../cpu-ran"),
    )
    results = run(repo, "--npu-slots", "1", "--jobs", "2", env={"ASCEND_RT_VISIBLE_DEVICES": "4,5"})
    assert results["b:native:npu"]["wait_s"] > 1 and results["b:native:npu"]["devices"] == ["4"]
    assert results["a"]["reason"] == "mode cpu is not supported (only: npu)"
    assert {use["pool"] for use in repo.report()["device_use"]} == {"npu", "cpu-run"}


def test_build_folders_are_fresh_and_removed_only_after_a_pass(repo):
    build = 'test -z "$(ls)" && touch made && ln -s {source} link && echo "$PWD"'
    pipeline(
        repo,
        "archs = ['x', 'y']\n" + steps(make=build),
        passes="",
        fails=steps(make=build, run="false"),
        kept="keep_artifacts = true",
        inside="in_source = true\n"
        + steps(make="mkdir busy && sleep 0.2 && rmdir busy && touch made"),
    )
    results = run(repo, "--jobs", "4", status=1)
    left = {str(path.parent) for path in repo.root.glob(".ci-toolkit/build/*/*/made")}
    assert left == {
        results[f"{name}:{arch}:cpu"]["build_folder"] for name in ("fails", "kept") for arch in "xy"
    }
    assert len(left) == 4 and len({result["log"] for result in results.values()}) == 8
    assert results["inside:x:cpu"]["status"] == results["inside:y:cpu"]["status"] == "passed"
    assert (repo / "ex/inside/made").exists() and (repo / "ex/passes/example.toml").exists()
    assert list(run(repo, "--failed", status=1)) == ["fails:x:cpu", "fails:y:cpu"]
    assert os.path.isdir(
        run(repo, "--example", "ex/passes", "--keep-artifacts")["passes:x:cpu"]["build_folder"]
    )


def test_a_cell_waits_for_the_build_that_it_needs_and_no_longer(repo):
    pipeline(
        repo,
        steps(build="true"),
        base=steps(build="sleep 0.3; touch built", run=UNTIL % "user-ran"),
        user="est_time = 999\nafter = ['base']\n"
        + steps(build="test -e ../base/built", run="touch ../../user-ran"),
        broken=steps(build="false"),
        second="after = ['ex/broken']",
        third="after = ['second']",
    )
    statuses = {id: result["status"] for id, result in run(repo, "--jobs", "3", status=1).items()}
    assert statuses == {
        "base": "passed",
        "user": "passed",
        "broken": "failed",
        "second": "cancelled",
        "third": "cancelled",
    }
    assert list(run(repo, "-k", "user")) == ["base", "user"]
    assert list(run(repo, "--part", "1/2")) == ["base", "user"]


@pytest.mark.parametrize(
    ("own", "arguments", "words"),
    [
        ("after = ['b']", [], "ex/a waits for ex/b waits for ex/a"),
        ("after = ['c']", [], "example.toml:1: after: 'c' is not one example"),
        ("\nsteps = [{ kind = 'rn', command = 'x' }]", [], "example.toml:2: steps.0.kind"),
        ("", ["--mode", "cpus"], "Did you mean `cpu`?"),
        ("", ["-k", "zzz"], "no cell"),
    ],
)
def test_a_wrong_pipeline_is_explained(repo, own, arguments, words):
    pipeline(repo, steps(run="true"), a=own, b="after = ['a']")
    assert words in repo.dispatch("pipeline", "p", *arguments, status=2)


def test_builds_run_only_so_far_ahead(repo):
    pipeline(
        repo,
        "build_ahead = 2\ncpu_run_slots = 1\n" + steps(make="true", run="sleep 0.15"),
        **dict.fromkeys("abcdef", ""),
    )
    times = [
        [step["start_s"] for step in result["steps"]]
        for result in run(repo, "--jobs", "4").values()
    ]
    assert max(sum(built <= now < ran for built, ran in times) for now, _ in times) == 2


def test_the_rerun_command_names_one_cell_and_repeats_the_flags_that_affect_it(repo):
    pipeline(repo, steps(run="false"), a="", b="")
    results = run(repo, "-k", "ex/a", "--part", "1/1", "--cpu-run-timeout", "7", status=1)
    cell = "--example ex/a --arch native --mode cpu"
    assert results["a"]["rerun"] == f"ci-toolkit pipeline p {cell} --cpu-run-timeout 7.0"


def started(results):
    """Each step as `cell kind`, in the order in which they started."""
    steps = [(s["start_s"], f"{id} {s['name']}") for id, r in results.items() for s in r["steps"]]
    return [name for _, name in sorted(steps)]


@pytest.mark.parametrize(
    ("keys", "deferred"), [("", True), ("build_ahead = 50\n", False), ("max_fail = 3\n", False)]
)
def test_with_no_times_known_checks_wait_for_the_builds(repo, keys, deferred):
    # The second slot is taken until the last build begins, so the first one shows the order.
    pipeline(
        repo,
        keys + steps(make="true", verify="true"),
        a="est_time = 99\n" + steps(make=UNTIL % "go"),
        b="",
        c="",
        d=steps(make="touch {source}/../../go", verify="true"),
    )
    order = started(run(repo, "--jobs", "2"))
    assert (order.index("b verify") > order.index("d make")) == deferred


def test_checks_stop_waiting_once_half_of_the_free_disk_is_used(tmp_path):
    check = Step(name="verify", argv=(), cwd="", timeout=1, pool="build", stage="verify")

    def can_wait(name, floor, left=(check,)):
        cell = Cell("ex/a", "native", "cpu", str(tmp_path / name), defer_checks_above=floor)
        hooks = CellHooks(cell)
        hooks.prepare()
        return hooks.can_wait(left)

    free = shutil.disk_usage(tmp_path).free
    assert can_wait("roomy", free // 2) and not can_wait("full", free * 2)
    assert not can_wait("more-to-run", 0, (check, replace(check, stage="run")))


def test_stored_durations_order_and_split_a_run_that_has_no_history(repo):
    config = "durations = 'times.json'\n" + steps(make="true", run="true")
    pipeline(repo, config, a="", b="", c="", d=steps(make="sleep 1", run="true"))
    run(repo, "--store-durations")
    stored = json.loads((repo / "times.json").read_text())
    assert stored["format"] == 1 and stored["steps"]["ex/d:native:cpu"][0] >= 1
    times = {f"ex/{name}:native:cpu": [1, 1] for name in "abc"} | {"ex/d:native:cpu": [90, 9]}
    repo.write("times.json", json.dumps({"format": 1, "steps": times}))
    shutil.rmtree(repo / ".ci-toolkit")
    assert "d make" in started(run(repo, "--jobs", "2"))[:2]
    assert sorted(list(run(repo, "--part", f"{n}/2")) for n in (1, 2)) == [list("abc"), ["d"]]


def test_storing_durations_keeps_what_did_not_pass_and_drops_what_is_gone(repo):
    config = "durations = 'times.json'\n" + steps(run="test ! -e broken")
    pipeline(repo, config, a="", b="", c="")
    old = {f"ex/{name}:native:cpu": [77] for name in ("a", "b", "gone")}
    repo.write("times.json", json.dumps({"format": 1, "steps": old}))
    repo.write("ex/b/broken", "")
    assert "merge --store" in repo.dispatch(
        "pipeline", "p", "--part=1/2", "--store-durations", status=2
    )
    for n in (1, 2):
        repo.start("pipeline", "p", "--part", f"{n}/2", "--out", f"parts/{n}").communicate()
    repo.cli("merge", "parts", "--store-durations", status=1)
    new = json.loads((repo / "times.json").read_text())["steps"]
    assert {id[3]: times == [77] for id, times in new.items()} == {
        "a": False,
        "b": True,
        "c": False,
    }


@pytest.mark.parametrize(
    ("key", "content", "words"),
    [
        ("", "", "Add durations = "),
        ("durations = 't'\n", '{"format": 1, "files": {}}', "not a pipeline's durations file"),
        ("durations = 't'\n", '{"format": 1, "steps": {"a": [-1]}}', "not a pipeline's"),
        ("durations = 't'\n", '{"format": 2}', "Upgrade ci-toolkit"),
    ],
)
def test_a_wrong_durations_file_is_explained_and_left_alone(repo, key, content, words):
    pipeline(repo, key + steps(run="true"), a="")
    repo.write("t", content)
    assert words in repo.dispatch("pipeline", "p", "--store-durations", status=2)
    assert (repo / "t").read_text() == content


def test_an_interrupt_in_mid_build_leaves_nothing_running(repo):
    pipeline(
        repo,
        steps(
            make="sleep 120 & echo $! > {source}/new; mv {source}/new {source}/pid; wait",
            run="true",
        ),
        a="",
        b="",
    )
    toolkit = repo.start("pipeline", "p", "--jobs", "2", "--out", "out")
    pids = [int(repo.wait_for(f"ex/{name}/pid")) for name in "ab"]
    toolkit.terminate()
    assert toolkit.wait(7) == 143 and not any(map(alive, pids))
    assert set(repo.statuses().values()) == {"cancelled"}


def test_a_full_disk_or_a_lost_log_folder_ends_the_run_with_a_clear_error(repo):
    pipeline(repo, steps(build="yes", run="true"), a="", b="")
    small = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))}
    assert "cannot write" in repo.cli("pipeline", "p", status=3, **small)
    pipeline(repo, steps(build="rm -r ../../out/logs; touch ../../out/logs", run="true"))
    assert "cannot write" in repo.cli("pipeline", "p", "--jobs", "1", "--out", "out", status=3)


@given(
    st.text(st.sampled_from("a '\"$`\\;(){}*\n"), min_size=1).map("<{}>".format),
    st.sampled_from(
        [
            "{source}",
            '"{source}"',
            "'{source}'",
            '"$(printf %s {source})"',
            '"$(printf %s "{source}")"',
            "''{source}\"\"",
        ]
    ),
)
def test_a_value_stays_text_whatever_quotes_it_stands_in(value, form):
    command = fill_shell(
        f": \\' \"it's\"; printf %s {form} ${{mode}} '{{print}}'",
        PLACEHOLDER,
        {"source": value, "mode": "wrong"},
    )
    assert (
        subprocess.check_output(["sh", "-c", command], env={"mode": "M"}, text=True)
        == f"{value}M{{print}}"
    )
