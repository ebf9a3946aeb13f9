import sqlite3
from contextlib import closing

import msgspec
import pytest
from msgspec.structs import replace

from ci_toolkit.history.store import KEPT_PER_JOB, History
from ci_toolkit.model.result import Result, Run, Status
from tests.harness import wait_until


def order_of(results):
    return sorted(results, key=lambda id: results[id]["start_s"])


def test_history_orders_dispatch_but_never_moves_a_file_between_parts(repo):
    repo.register("quick.py", est=100)
    repo.register("slow.py", "time.sleep(2)", est=1)
    plan = repo.json("plan", "s", "--parts", "2")
    assert order_of(repo.run("s")) == ["quick.py", "slow.py"]
    assert order_of(repo.run("s")) == ["slow.py", "quick.py"]
    assert list(repo.run("s", "--part", "1/2")) == plan["parts"][0]["files"] == ["quick.py"]


def test_a_damaged_history_is_set_aside_and_a_newer_one_left_alone(repo):
    repo.register("a.py")
    store = repo.write(".ci-toolkit/history.sqlite", "not a database " * 100)
    assert "set aside" in repo.cli("run", "s")
    assert "not a database" in store.with_suffix(".sqlite.damaged").read_text()
    assert "0 file(s) did not pass" in repo.cli("run", "s", "--failed")
    database = sqlite3.connect(store)
    database.execute("PRAGMA user_version = 99")
    database.close()
    before = store.read_bytes()
    assert "newer ci-toolkit" in repo.cli("run", "s")
    assert store.read_bytes() == before


def test_concurrent_runs_all_reach_the_history(repo):
    repo.register("a.py", "mark(f'{os.getpid()}.up'); until('go')")
    runs = [repo.start("run", "s") for _ in range(4)]
    wait_until(lambda: len(list(repo.root.glob("*.up"))) == 4)
    repo.write("go", "")
    assert [run.wait(60) for run in runs] == [0] * 4
    database = sqlite3.connect(repo / ".ci-toolkit/history.sqlite")
    assert database.execute("SELECT count(*) FROM runs").fetchone() == (4,)
    database.close()


def test_failed_finds_the_failures_of_a_run_that_was_killed(repo):
    repo.register("a.py", est=4)
    repo.register("b.py", "assert not os.path.exists('broken')", est=3)
    repo.register("c.py", "if os.path.exists('broken'): mark('up'); until('never')", est=2)
    repo.register("d.py")
    repo.write("broken", "")
    toolkit = repo.start("run", "s", "--continue-on-error")
    repo.wait_for("up")
    toolkit.kill()
    toolkit.wait()
    (repo / "broken").unlink()
    assert list(repo.run("s", "--failed")) == ["b.py", "c.py", "d.py"]
    assert repo.run("s", "--failed") == {}


def test_an_earlier_pass_does_not_cover_for_a_killed_run(repo):
    repo.register("a.py", "if os.path.exists('broken'): mark('up'); until('never')")
    repo.run("s")
    repo.write("broken", "")
    toolkit = repo.start("run", "s")
    repo.wait_for("up")
    toolkit.kill()
    toolkit.wait()
    (repo / "broken").unlink()
    assert list(repo.run("s", "--failed")) == ["a.py"]


@pytest.mark.parametrize("skip", [["--runner-label", "small"], ["--changed-since", "main"], []])
def test_a_later_skip_hides_no_failure(repo, skip):
    source = "import unittest\nif os.environ.get('SKIP'): raise unittest.SkipTest\nassert 0"
    repo.register("a.py", source, more=", disabled_on_runners=['small']")
    repo.write("ci.toml", "[suites.s]\npaths = ['lib/**']")
    repo.commit()
    repo.run("s", status=1)
    assert repo.run("s", *skip, env={"SKIP": "1"})["a.py"]["status"] == "skipped"
    assert repo.run("s", "--failed", status=1)["a.py"]["status"] == "failed"


def test_failed_takes_a_file_that_has_never_run(repo):
    repo.register("a.py")
    repo.run("s")
    repo.register("new.py")
    assert list(repo.run("s", "--failed")) == ["new.py"]


def test_skips_push_no_timing_out(tmp_path):
    history = History(tmp_path / "history.sqlite")
    statuses = [Status.PASSED] * 3 + [Status.SKIPPED, Status.CANCELLED] * (KEPT_PER_JOB + 5)
    for n, status in enumerate(statuses):
        result = Result(id="a.py", suite="s", backend="cpu", status=status, duration_s=7)
        history.add(Run(name="s", run_id=f"{n:04}", started="", results=(result,)))
    (records,) = history.records(["s"], newest=10).values()
    assert [r.duration_s for r in records if r.status is Status.PASSED] == [7, 7, 7]
    (records,) = history.records().values()
    assert len(records) == 3 + 2 * KEPT_PER_JOB


@pytest.mark.parametrize(
    "damage",
    [
        "duration_s = 'soon'",
        "device_s = x'ff'",
        "status = 'fine'",
        "steps = '['",
        "steps = '[[1]]'",
    ],
)
def test_a_damaged_record_is_a_warning_and_no_pass(repo, damage):
    repo.register("a.py")
    repo.run("s")
    with closing(sqlite3.connect(repo / ".ci-toolkit/history.sqlite")) as database, database:
        database.execute(f"UPDATE runs SET {damage}")
    assert "damaged record of a.py" in repo.cli("history")
    assert "Traceback" not in repo.cli("update-est-times", "--local", "--dry-run", status=0)
    assert list(repo.run("s", "--failed")) == ["a.py"]


def test_device_hours_count_the_warm_up_and_every_run(repo):
    repo.register("a.py", backend="cuda")
    repo.write("ci.toml", "[defaults]\ndevices = 1\nwarmup = ['sleep 1']")
    repo.run("s", "--devices", "0,1,2,3")
    run = msgspec.convert(repo.report(), Run)
    held = sum(use.busy_s for use in run.device_use)
    for n in range(54):
        earlier = replace(run, run_id=f"0{n:02}", started=f"{run.started[:10]}T00:00:00.{n:03}Z")
        History(repo / ".ci-toolkit/history.sqlite").add(earlier)
    (cost,) = repo.json("history")["suites"]
    assert held > 4 and cost["device_hours"] == pytest.approx(55 * held / 3600, rel=0.01)
    assert f"in 55 run(s) since {run.started[:10]}" in repo.dispatch("history")
