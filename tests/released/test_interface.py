"""What the released docs show is still offered. Names may be added, but none may go or change."""

import copy
import json
import re
import signal
from pathlib import Path

import pytest

from ci_toolkit.model.config import Lane, Suite
from tests.released import interface

RELEASED = json.loads(Path(__file__).with_name("interface.json").read_text())
#: CHANGELOG.md lists these.
CHANGED_DEFAULTS = {"fail_on_unrun", "compile_cache"}
#: The default patterns of these keys may be corrected, as long as they match these failures.
MUST_MATCH = {
    "retry_never": [
        "SyntaxError: invalid syntax",
        "ImportError: cannot import name 'x' from 'y'",
        "ModuleNotFoundError: No module named 'flash_attn'",
        "MemoryError: ",
        "OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB",
        "RuntimeError: HIP out of memory.",
        "JaxRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8 bytes.",
        "AssertionError: the server ran out of memory",
    ],
    "restart_on": [
        "RuntimeError: CUDA error: an illegal memory access was encountered",
        "RuntimeError: CUDA error: device-side assert triggered",
        "RuntimeError: CUDA error: unspecified launch failure",
        "RuntimeError: CUDA error: misaligned address",
        "RuntimeError: CUDA error: an illegal instruction was encountered",
        "RuntimeError: CUDA error: uncorrectable ECC error encountered",
        "RuntimeError: Memory access fault by GPU node-2",
        "JaxRuntimeError: INTERNAL: CUDA_ERROR_ILLEGAL_ADDRESS",
        "JaxRuntimeError: INTERNAL: CUDA_ERROR_LAUNCH_FAILED",
        "CUDARuntimeError: cudaErrorLaunchTimeout",
        "CUDARuntimeError: cudaErrorAssert",
        "RuntimeError: hipErrorIllegalAddress",
        "RuntimeError: HSA_STATUS_ERROR_EXCEPTION",
        "RuntimeError: HSA_STATUS_ERROR_MEMORY_APERTURE_VIOLATION",
    ],
}


@pytest.mark.parametrize("name", RELEASED["commands"])
def test_a_command_keeps_its_flags_their_variables_and_its_arguments(name):
    released, now = RELEASED["commands"][name], interface.commands()[name]
    assert {flag: now["flags"].get(flag) for flag in released["flags"]} == released["flags"]
    added = now["flags"].keys() - released["flags"].keys()
    assert not any(now["flags"][flag]["required"] for flag in added)
    assert now["arguments"][: len(released["arguments"])] == released["arguments"]


def broken_keys(released_tables, tables):
    """The keys that are gone, refuse a value that they took, or have another default."""

    def types(schema):
        ignored = ("default", "description")
        return schema.get("anyOf") or [{k: v for k, v in schema.items() if k not in ignored}]

    def holds(key, released, now):
        # A table's default is made of its own keys' defaults, which are checked there.
        may_differ = "$ref" in released or key in (*MUST_MATCH, *CHANGED_DEFAULTS)
        same_default = may_differ or now.get("default") == released.get("default")
        return same_default and all(kind in types(now) for kind in types(released))

    return [
        (table, key)
        for table, keys in released_tables.items()
        for key, released in keys.items()
        if key not in tables[table] or not holds(key, released, tables[table][key])
    ]


def test_each_config_key_keeps_its_default_and_takes_the_values_that_it_took():
    assert broken_keys(RELEASED["config"], interface.config_tables()) == []


def test_the_removal_of_any_key_is_noticed():
    now = interface.config_tables()
    for table, keys in RELEASED["config"].items():
        for key in keys:
            smaller = copy.copy(now[table])
            del smaller[key]
            assert broken_keys({table: keys}, {table: smaller}) == [(table, key)]


@pytest.mark.parametrize(
    ("table", "key"), [(Suite, "retry_never"), (Lane, "retry_never"), (Lane, "restart_on")]
)
def test_the_default_patterns_match_what_they_matched_and_no_plain_failure(table, key):
    def matches(text):
        return any(re.search(pattern, text) for pattern in getattr(table(), key))

    assert [text for text in MUST_MATCH[key] if not matches(text)] == []
    assert not any(map(matches, ["AssertionError: assert 0.7 > 0.8", "TimeoutError: 30 s"]))


def test_the_api_page_lists_every_released_name_and_only_names_that_exist():
    listed = {f"{module}.{name}" for module, name in interface.documented_names()}
    assert listed >= set(RELEASED["api"]["names"])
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


@pytest.mark.parametrize(
    ("body", "arguments", "status", "result"),
    [
        ("def test_a(): pass", [], 0, {"test_a.py": "passed"}),
        ("def test_a(): assert 0", [], 1, {"test_a.py": "failed"}),
        ("def test_a(): pass\ndef test_b(): assert 0", ["-k", "test_a and not b"], 0, {"test_a.py": "passed"}),
        ("def test_a(): assert 0\ndef test_b(): pass", ["--", "test_a.py::test_b"], 0, {"test_a.py": "passed"}),
        ("import time\ndef test_a(): time.sleep(60)", ["--test-timeout", "1"], 1, {"test_a.py": "timeout"}),
        ("", [], 1, {"pytest": "empty"}),
        ("", ["--part", "3/2"], 2, None),
        ("", ["--backend", "cuda", "--devices", ""], 3, None),
    ],
)  # fmt: skip
def test_the_pytest_command_keeps_its_exit_statuses_and_results(
    repo, body, arguments, status, result
):
    repo.write("test_a.py", body)
    repo.cli("pytest", "--jobs", "1", "--out", "out", *arguments, status=status)
    assert (repo.statuses() if (repo / "out/results.json").exists() else None) == result


def test_the_pytest_command_keeps_its_variables_its_files_and_its_lines(repo):
    test = "import os\ndef test_a(): open(os.environ['CI_ARTIFACT_DIR'] + '/env', 'w').write(' '.join(os.environ))"
    repo.write("test_a.py", test)
    env = {"CI_TOOLKIT_REUSE": "exact", "CI_TOOLKIT_PASSES": str(repo.root.parent / "passes")}
    env["CI"] = "true"
    (result,) = repo.run("--devices", "4", command="pytest", env=env).values()
    assert (result["parent"], result["suite"], result["devices"]) == ("pytest", "pytest", ["4"])
    assert [(c["id"], c["test"]) for c in result["cases"]] == [
        ("test_a::test_a", "test_a.py::test_a")
    ]
    assert set((repo / "out" / result["artifacts"][0]).read_text().split()) >= {
        *("CUDA_VISIBLE_DEVICES", "TMPDIR", "CI_PORT_BASE", "MASTER_PORT", "PYTHONHASHSEED")
    }
    assert {"events.jsonl", "junit.xml", "logs", "report.html"} <= {
        p.name for p in (repo / "out").iterdir()
    }
    assert f"filename='{repo / 'test_a.py'}', elapsed=" in repo.output
    assert repo.output.splitlines()[-1].startswith("PASSED pytest: 1 passed in ")
    assert repo.run("--devices", "4", command="pytest", env=env)["test_a.py"]["status"] == "reused"
    assert list((repo.root.parent / "passes").rglob("*.pass"))
