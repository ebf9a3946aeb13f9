"""What `init`, `plan`, `report` and `check` say is true of the repository in which they run."""

import json

from tests.harness import BIN

KILLS = "import os\ndef test_it(): os.system('pkill -f no-such-server')"


def test_init_announces_only_what_it_configured_and_a_command_that_is_there(repo):
    repo.register("a.py", suite="unit-2gpu", backend="cuda")
    output = repo.dispatch("init", "--dry-run")
    assert "share a GPU" not in output and "try: nox -s unit_2gpu" in output and "runs_on" in output
    as_under_pipx = {"PATH": repo.env["PATH"].replace(str(BIN), "")}
    assert "try: ci-toolkit run unit-2gpu" in repo.dispatch("init", env=as_under_pipx)


def test_plan_gives_the_wall_time_and_knows_pipelines(repo):
    for number in range(8):
        repo.register(f"{number}.py", est=600, backend="cuda")
        repo.write(f"e/{number}/example.toml", "")
    steps = "steps = [{kind = 'run', command = 'true'}]"
    repo.write("ci.toml", f"[suites.s]\ndevices = 1\n[pipelines.p]\nexamples = ['e/*']\n{steps}")
    output = repo.dispatch("plan", "s", "--target-time", "30m", "--devices-per-host", "4")
    assert "wall time 20m00s, with 4 at a time" in output
    planned = json.loads(repo.dispatch("plan", "p", "--parts", "2", "--json"))["parts"][1]["files"]
    assert sorted(repo.run("p", "--part", "2/2", command="pipeline")) == sorted(planned)


def test_report_of_parts_says_to_merge_and_a_last_attempt_is_not_called_unretried(repo):
    repo.register("a.py", "assert 0")
    flags = ["--enable-retry", "--retry-wait-seconds", "0", "--out", "parts/1"]
    output = repo.cli("run", "s", *flags, status=1)
    assert "given up after attempt 2" in output and "not retried" not in output
    assert "merge them first" in repo.dispatch("report", "parts", status=2)


def test_check_asks_plain_pytest_for_no_registration_and_finds_a_kill_by_name(repo):
    repo.write("tests/test_a.py", "def test_it(): pass")
    repo.dispatch("check")
    repo.write("tests/test_b.py", KILLS)
    assert "tests/test_b.py:1: it reaches `pkill`" in repo.dispatch("check", status=1)
    repo.dispatch("init")
    repo.dispatch("check")
    repo.write("tests/test_c.py", KILLS)
    assert "`exclusive` of [lanes.unit]" in repo.dispatch("check", status=1)


def test_check_finds_a_kill_by_name_in_a_suite_whose_files_run_side_by_side(repo):
    repo.register("test_a.py", KILLS)
    repo.dispatch("check")
    repo.write("ci.toml", "[suites.s]\njobs = 2")
    assert "`exclusive` of the suite s" in repo.dispatch("check", status=1)
    repo.write("ci.toml", "[suites.s]\njobs = 2\nexclusive = ['test_a.py']")
    repo.dispatch("check")
