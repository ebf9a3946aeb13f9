import sqlite3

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
