import pytest

from ci_toolkit.config import load_config
from ci_toolkit.model.errors import InputError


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
