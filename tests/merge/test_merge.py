import json
import shutil
from xml.etree import ElementTree

import pytest

from tests.harness import wait_until


@pytest.fixture
def parts(repo):
    for name, est in zip("abcd", (4, 3, 2, 1), strict=True):
        repo.register(
            f"{name}.py",
            f"print('log of {name}'); assert not os.path.exists('break {name}')",
            est=est,
        )
    for n in (1, 2):
        repo.cli("run", "s", "--part", f"{n}/2", "--out", f"parts/{n}")
    return repo


def merge(repo, status=1):
    repo.run("parts", command="merge", status=status)
    return "\n".join(repo.report()["problems"])


def edit(repo, part, change):
    report = repo.report(part)
    change(report)
    repo.write(f"{part}/results.json", json.dumps(report))


def test_parts_that_add_up_give_one_green_verdict(parts):
    parts.env["GITHUB_STEP_SUMMARY"] = str(parts / "summary.md")
    shutil.copytree(parts / "parts/1", parts / "parts/downloaded twice")
    assert merge(parts, status=0) == ""
    assert [(r["id"], r["part"]) for r in parts.results().values()] == [
        ("a.py", "1/2"),
        ("b.py", "2/2"),
        ("c.py", "2/2"),
        ("d.py", "1/2"),
    ]
    assert parts.log("a.py") == "log of a\n" and "4 passed" in (parts / "summary.md").read_text()
    assert ElementTree.parse(parts / "out/junit.xml").getroot().get("tests") == "4"
    assert {timing["run"] for timing in parts.json("parse", "out", "out/junit.xml")["timings"]} == {
        parts.report(f"parts/{n}")["run_id"] for n in (1, 2)
    }
    assert "2/2 cpu 0" in (parts / "out/report.html").read_text()


def test_a_rerun_replaces_its_part_and_says_so(parts):
    parts.write("break b", "")
    parts.cli("run", "s", "--part", "2/2", "--out", "parts/0 again", status=1)
    assert merge(parts) == "" and "replaces the earlier" in parts.output
    shutil.rmtree(parts / "parts")
    assert parts.statuses()["b.py"] == "failed" and "log of b" in parts.log("b.py")


def test_a_missing_or_unreadable_part(parts):
    parts.write("parts/2/results.json", '{"format": 1, "resu')
    assert "cannot be read" in merge(parts)
    shutil.rmtree(parts / "parts/2")
    assert merge(parts) == "part 2/2 is missing" and parts.statuses()["b.py"] == "pending"
    shutil.rmtree(parts / "parts")
    assert "every part is missing" in parts.cli("merge", "parts", status=1)


def test_an_unfinished_part(parts):
    parts.register("b.py", "mark('up'); until('never')", est=3)
    toolkit = parts.start("run", "s", "--part", "2/2", "--out", "parts/2")
    wait_until((parts / "up").exists)
    toolkit.kill()
    assert merge(parts) == "part 2/2 did not finish"


@pytest.mark.parametrize("part", ["2/2", "3/3"])
def test_a_part_of_another_plan(parts, part):
    if part == "2/2":
        parts.register("d.py", est=1.5)
    parts.cli("run", "s", "--part", part, "--out", "parts/other")
    assert "has plan" in merge(parts)


def test_a_job_that_ran_twice_nowhere_or_unplanned(parts):
    stray = parts.report("parts/1")["results"][0]
    edit(
        parts,
        "parts/2",
        lambda report: report.update(results=[report["results"][0], stray, stray | {"id": "x.py"}]),
    )
    assert merge(parts).splitlines() == [
        "a.py ran 2 times, in parts 1/2 and 2/2",
        "c.py: it ran nowhere; it was planned for part 2/2",
        "x.py ran in part 2/2, but is in no part of the plan",
    ]


def test_a_file_that_its_runner_skipped_is_pointed_out(parts):
    parts.register("d.py", est=1, more=", disabled_on_runners=['h*']")
    parts.cli("run", "s", "--part", "1/2", "--out", "parts/1", "--runner-label", "h100")
    assert merge(parts, status=0) == "" and "d.py ran on no runner" in parts.output


def test_a_part_cannot_have_other_files_published(parts):
    parts.write("private", "s3cret")
    edit(
        parts,
        "parts/1",
        lambda report: report["results"][0].update(status="failed", log="../../private"),
    )
    merge(parts)
    assert "s3cret" not in parts.output + (parts / "out/report.html").read_text()


@pytest.mark.parametrize(
    ("config", "arguments", "count"),
    [
        ("", ["--target-time", "20m"], 5),
        ("", ["--target-time", "1h30m"], 2),
        ("devices = 2", ["--target-time", "1200", "--devices-per-host", "8"], 2),
        ("devices = 1\ndevices_per_host = 8\ntarget_time = '20m'", [], 1),
        (
            "devices = 1\ndevices_per_host = 8\nexclusive = ['t[0-3].py']",
            ["--target-time", "20m"],
            4,
        ),
    ],
)
def test_plan_picks_the_fewest_parts_that_meet_the_time(repo, config, arguments, count):
    for n in range(10):
        repo.register(f"t{n}.py", est=600)
    repo.write("ci.toml", f"[suites.s]\n{config}")
    assert len(repo.json("plan", "s", *arguments)["parts"]) == count


def test_plan_names_a_file_over_the_target_and_writes_the_matrix(repo):
    for name, est in (("huge", 5000), ("a", 700), ("b", 700)):
        repo.register(f"{name}.py", est=est)
    env = {"GITHUB_OUTPUT": str(repo / "output")}
    assert "huge.py alone takes 5000 s" in repo.cli(
        "plan", "s", "--target-time", "20m", "--github-output", env=env
    )
    assert (
        (repo / "output")
        .read_text()
        .startswith('matrix={"part": ["1/3", "2/3", "3/3"]}\nparts=3\n')
    )
    assert "256" in repo.dispatch(
        "plan", "s", "--parts", "257", "--github-output", env=env, status=2
    )
    assert "20m" in repo.dispatch("plan", "s", "--target-time", "soon", status=2)


@pytest.mark.parametrize(
    ("fault", "status"),
    [
        (["--devices", "", "--device", "cuda"], 2),
        (["--python", "./absent"], 3),
        (["--jobs", "many"], 2),
        (["--no-such-flag"], 2),
        ([], 2),
    ],
)
def test_a_part_that_fails_to_start_leaves_no_old_verdict(parts, fault, status):
    config = parts.write("ci.toml", "" if fault else "not TOML")
    parts.cli("run", "s", "--part", "2/2", *fault, "--out", "parts/2", status=status)
    config.unlink()
    merge(parts)
    assert not parts.report()["passed"]


def test_a_part_that_finds_no_device_leaves_no_old_verdict(repo):
    for name in "ab":
        repo.register(f"{name}.py", backend="cuda")
    for n in (1, 2):
        repo.cli("run", "s", "--part", f"{n}/2", "--devices", "0", "--out", f"parts/{n}")
    repo.cli("run", "s", "--part", "2/2", "--devices", "", "--out", "parts/2", status=3)
    assert "2/2" in merge(repo)
    assert not [path for path in (repo / "parts/2").iterdir() if path.is_file()]


def test_a_dry_run_leaves_a_parts_results_alone(parts):
    parts.cli("run", "s", "--part", "2/2", "--out", "parts/2", "--dry-run")
    merge(parts, status=0)


def test_parts_of_different_commits_do_not_add_up(parts):
    commits = []
    for n in (1, 2):
        commits.append(parts.commit())
        parts.cli("run", "s", "--part", f"{n}/2", "--out", f"parts/{n}")
        assert parts.report(f"parts/{n}")["commit"] == commits[-1]
    assert merge(parts) == (
        f"the parts ran on different commits: {commits[0][:12]} (part 1/2) and {commits[1][:12]} (part 2/2)"
    )
    edit(parts, "parts/1", lambda report: report.pop("commit"))
    assert merge(parts, status=0) == "" and "does not say which commit" in parts.output


def test_a_second_run_with_the_same_out_is_refused(repo):
    repo.register("a.py", "mark('up'); until('go'); assert 0")
    repo.register("b.py", suite="other")
    first = repo.start("run", "s", "--out", "out")
    repo.wait_for("up")
    (repo / "link").symlink_to("out")
    for out in ("out", "link"):
        assert "another run is writing" in repo.dispatch("run", "other", "--out", out, status=2)
    assert repo.statuses() == {"a.py": "pending"}
    repo.write("go", "")
    assert first.wait(60) == 1 and repo.statuses() == {"a.py": "failed"}
    assert list(repo.run("other")) == ["b.py"]
