from itertools import combinations

import pytest

from ci_toolkit.config import load_config
from ci_toolkit.model.errors import InputError
from tests.harness import overlap


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "[suites.a]\n[suites.b]\n\ndevises = 1",
            "ci.toml:4: suites.b.devises: unknown key. Did you mean `devices`?",
        ),
        ("[suite.a]", "Did you mean `suites`?"),
        (
            "[suites.a]\ndevices = 1\n[suites.b]\ndevices = 0",
            "ci.toml:4: suites.b.devices: expected `int` >= 1",
        ),
        ("[defaults]\nenv = { A = 1 }", "ci.toml:2: defaults.env.A: expected `str`"),
        ("[lanes.a]\nlocks = { port = [1] }", "ci.toml:2: lanes.a.locks.port.0: expected `str`"),
        ("[pipelines.a]\narchs = ['x', 1]", "pipelines.a.archs.1: expected `str`"),
        ("[defaults]\ntimeout = inf", "defaults.timeout"),
        ("[defaults]\npreload = 'torch'", "expected a list"),
        ("[defaults]\nretry_on = ['(']", "malformed"),
        ("[defaults]\ntimeout = \n", "line 2"),
    ],
)
def test_a_fault_names_the_file_the_line_and_the_key(tmp_path, text, message):
    (tmp_path / "ci.toml").write_text(text)
    with pytest.raises(InputError) as caught:
        load_config(tmp_path)
    assert message in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_config_is_read_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "ci.toml").write_bytes('[defaults]\r\ncwd = "é"\r\n'.encode(encoding))
    assert load_config(tmp_path).settings.suite("any").cwd == "é"


def test_the_root_is_the_nearest_folder_with_our_table(tmp_path):
    (tmp_path / "lib/a").mkdir(parents=True)
    (tmp_path / "lib/pyproject.toml").write_text("[project]\ndependencies = ['ci_toolkit']")
    (tmp_path / "pyproject.toml").write_text("[tool.ci_toolkit.defaults]\ntimeout = 5")
    config = load_config(tmp_path / "lib/a")
    assert (config.root, config.settings.defaults.timeout) == (tmp_path.resolve(), 5)


def test_a_flag_beats_the_environment_which_beats_the_suite(repo):
    repo.register("a.py", est=100)
    repo.write("ci.toml", "[defaults]\ntimeout = 1\n[suites.s]\ntimeout = 2")
    env = {"CI_TOOLKIT_TIMEOUT": "3"}
    assert "limit is 2 s" in repo.cli("run", "s", "--dry-run")
    assert "limit is 3 s" in repo.cli("run", "s", "--dry-run", env=env)
    assert "limit is 4 s" in repo.cli("run", "s", "--dry-run", "--timeout-per-file", "4", env=env)


@pytest.mark.parametrize("table", ["tool.ci-toolkit.defaults", 'tool."ci-toolkit".defaults'])
def test_the_table_may_be_spelled_with_a_hyphen(repo, table):
    repo.register("a.py", "print(os.environ['TOKEN'])")
    repo.write("pyproject.toml", f"[{table}]\nsecrets = ['TOKEN']")
    assert "s3cret" not in repo.cli("run", "s", env={"TOKEN": "hf_s3cret"})
    repo.write("pyproject.toml", f"[tool.ci_toolkit]\n[{table}]\nsecrets = ['TOKEN']")
    assert "Move all keys into one" in repo.dispatch("run", "s", status=2)


@pytest.mark.parametrize("ids", ["0,1-3", "0;1", "0 1", "gpu0", "0,-1"])
def test_a_malformed_list_of_devices_is_refused(repo, ids):
    repo.register("a.py", backend="cuda")
    assert "as in 0,1,2,3" in repo.dispatch("run", "s", "--devices", ids, status=2)
    assert "as in 0,1,2,3" in repo.dispatch("run", "s", env={"CI_TOOLKIT_DEVICES": ids}, status=2)


def test_a_glob_that_matches_nothing_is_refused_beside_others_that_do(repo):
    repo.register("test/a.py")
    repo.write("ex/a/keep", "")
    steps = "steps = [{ kind = 'run', command = 'true' }]"
    repo.write("ci.toml", f"[pipelines.p]\nexamples = ['ex/*', 'exs/*']\n{steps}")
    assert "'exs/*' in `examples` matches no folder" in repo.dispatch("pipeline", "p", status=2)
    repo.write("ci.toml", f"[pipelines.p]\nexamples = ['ex/*']\n{steps}")
    repo.dispatch("pipeline", "p", "--example", "ex/a", "--example", "ex/b", status=2)
    repo.write("ci.toml", "[registry]\npaths = ['test/*.py', 'tset/*.py']")
    assert "'tset/*.py', which matches no" in repo.dispatch("list", status=2)


def test_a_set_up_command_is_shared_only_where_it_would_do_the_same(repo):
    own_keys = {"s": "", "same": "", "folder": "cwd = 'sub'", "variable": "env = { A = '1' }"}
    repo.write("sub/keep", "")
    for name in own_keys:
        repo.register(f"{name}.py", suite=name)
    tables = "".join(f"[suites.{name}]\n{keys}\n" for name, keys in own_keys.items())
    repo.write("ci.toml", f"[defaults]\nsetup = ['echo ran$A >> ready']\n{tables}")
    repo.run(*own_keys)
    assert sorted((repo / "ready").read_text().split()) == ["ran", "ran1"]
    assert (repo / "sub/ready").read_text() == "ran\n"


def test_each_suite_keeps_its_own_limit_on_jobs(repo):
    for n in range(3):
        repo.register(f"one{n}.py", "time.sleep(0.3)", suite="one")
        meet = f"mark('{n}'); until('0'); until('1'); until('2')"
        repo.register(f"four{n}.py", meet, suite="four")
    repo.write("ci.toml", "[suites.one]\njobs = 1\n[suites.four]\njobs = 4")
    alone = [result for result in repo.run("one", "four").values() if result["suite"] == "one"]
    assert not any(overlap(*pair) for pair in combinations(alone, 2))
