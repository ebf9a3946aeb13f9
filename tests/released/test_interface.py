"""What commit 8980ecb offered is still offered. Names may be added, but none may go or change."""

import json
import signal
from pathlib import Path

import pytest

from tests.released import interface

RELEASED = json.loads(Path(__file__).with_name("interface.json").read_text())


def assert_same_calls_work(released, now):
    """Each parameter keeps its name, its place and its default, and new ones are optional."""
    by_name = {parameter["name"]: parameter for parameter in now}
    assert [by_name.get(parameter["name"]) for parameter in released] == released
    positional = [parameter for parameter in released if parameter["kind"] != "KEYWORD_ONLY"]
    assert now[: len(positional)] == positional
    assert all(parameter["default"] != "required" for parameter in now if parameter not in released)


@pytest.mark.parametrize("name", RELEASED["commands"])
def test_a_command_keeps_its_flags_their_variables_and_its_arguments(name):
    released, now = RELEASED["commands"][name], interface.commands()[name]
    assert {flag: now["flags"].get(flag) for flag in released["flags"]} == released["flags"]
    added = now["flags"].keys() - released["flags"].keys()
    assert not any(now["flags"][flag]["required"] for flag in added)
    assert now["arguments"][: len(released["arguments"])] == released["arguments"]


def test_each_config_key_keeps_its_default_and_takes_the_values_that_it_took():
    def types(schema):
        ignored = ("default", "description")
        return schema.get("anyOf") or [{k: v for k, v in schema.items() if k not in ignored}]

    now = interface.config_tables()
    for table, keys in RELEASED["config"].items():
        for key, released in keys.items():
            assert all(kind in types(now[table][key]) for kind in types(released)), (table, key)
            # A table's default is made of its own keys' defaults, which are checked there.
            if "$ref" not in released:
                assert now[table][key].get("default") == released.get("default"), (table, key)


@pytest.mark.parametrize("name", RELEASED["api"])
def test_a_public_name_keeps_its_signature_and_its_members(name):
    released, now = RELEASED["api"][name], interface.described(interface.lookup(name))
    assert_same_calls_work(released.get("parameters", []), now.get("parameters", []))
    for member, parameters in released.get("members", {}).items():
        assert_same_calls_work(parameters or [], now["members"][member] or [])
    assert released.get("values", {}).items() <= now.get("values", {}).items()
    assert released.get("exit status") == now.get("exit status")
    assert set(released.get("bases", [])) <= set(now.get("bases", []))


def test_the_api_page_lists_every_released_name_and_only_names_that_exist():
    listed = {f"{module}.{name}" for module, name in interface.documented_names()}
    assert listed >= RELEASED["api"].keys()
    assert all(interface.lookup(name) for name in listed)


@pytest.mark.parametrize(
    ("body", "arguments", "status"),
    [
        ("def test_a(): pass", ["s", "--devices", "0"], 0),
        ("def test_a(): assert 0", ["s", "--devices", "0"], 1),
        ("", ["no-such-suite"], 2),
        ("", ["s", "--devices", ""], 3),
    ],
)
def test_exit_statuses_keep_their_meaning(repo, body, arguments, status):
    repo.register("a.py", body, backend="cuda")
    assert repo.start("run", *arguments).wait(60) == status


def test_a_signal_ends_a_run_with_128_and_its_number(repo):
    repo.register("a.py", "mark('up'); time.sleep(120)")
    toolkit = repo.start("run", "s")
    repo.wait_for("up")
    toolkit.send_signal(signal.SIGTERM)
    assert toolkit.wait(30) == 143


def test_the_variables_that_have_no_flag_are_still_read_and_set(repo):
    repo.register("a.py", "mark('env', ' '.join(os.environ)); until('go')", backend="cuda")
    repo.register("b.py", backend="cuda")
    env = {
        "CI_TOOLKIT_DEVICES": "4,5",
        "CI_TOOLKIT_DEVICES_PER_FILE": "1",
        "CI_TOOLKIT_LEASE_DIR": str(repo / "leases"),
        "CI_TOOLKIT_HISTORY": str(repo / "kept.sqlite"),
        "CI_TOOLKIT_HEARTBEAT": "0.1",
        "GITHUB_STEP_SUMMARY": str(repo / "summary.md"),
        "SLURMD_NODENAME": "node-7",
    }
    toolkit = repo.start("run", "s", "--out", "out", env=env)
    assert any(line.startswith("running   a.py on cuda 4") for line in toolkit.stdout)
    repo.write("go", "")
    assert toolkit.wait(30) == 0 and repo.report()["host"] == "node-7"
    assert all((repo / name).exists() for name in ("leases", "kept.sqlite", "summary.md"))
    assert set(repo.wait_for("env").split()) >= {
        *("CUDA_VISIBLE_DEVICES", "TMPDIR", "CI_SLOT", "CI_PORT_BASE", "MASTER_PORT"),
        *("TORCHINDUCTOR_CACHE_DIR", "PYTHONUNBUFFERED", "CI_TOOLKIT_LEASES"),
    }
