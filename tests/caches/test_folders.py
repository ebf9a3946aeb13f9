"""The folder of compile caches, with test files that read and write entries as a compiler would."""

import json
import os
import shutil
import subprocess

import pytest

from tests.harness import CUES, need
from tests.stand_ins import gpus

#: It makes each entry in ENTRIES that is missing, and fails on one that is not whole.
COMPILER = """
import json, pathlib, tempfile
def test_it():
    mark(os.environ["SEEN"], json.dumps(dict(os.environ)))
    for entry in os.environ.get("ENTRIES", "").split():
        variable, name = entry.split(":")
        path = pathlib.Path(os.environ.get(variable) or tempfile.gettempdir(), name)
        if not path.exists():
            print("compiled", name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(b"1" * 2**19)
            if os.environ.get("PAUSE"):
                mark(os.environ["PAUSE"]), until(os.environ["PAUSE"] + "-over")
            path.write_bytes(b"1" * 2**20)
        assert path.read_bytes() == b"1" * 2**20
    exec(os.environ.get("THEN", ""))
"""
JAX, INDUCTOR = "JAX_COMPILATION_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"
PULL_REQUEST = {"GITHUB_EVENT_NAME": "pull_request", "GITHUB_REF": "refs/pull/7/merge"}


@pytest.fixture
def home(repo, tmp_path):
    repo.register("test_a.py", COMPILER)
    repo.write("pytest.ini", "[pytest]\naddopts = -s")
    repo.write("ci.toml", "[defaults]\ncompile_cache = true")
    repo.env["SEEN"] = str(tmp_path / "seen")
    return tmp_path / "compiled"


def wanting(names, variable=JAX):
    return {"ENTRIES": " ".join(f"{variable}:{name}" for name in names)}


def compiled(repo, names, variable=JAX, **env):
    repo.run("s", env=wanting(names, variable) | env)
    lines = repo.log("test_a.py").replace("test_a.py ", "").splitlines()
    return "".join(line.split()[1] for line in lines if line.startswith("compiled"))


def seen(repo):
    return json.loads((repo / "../seen").read_text())


def names_in(folder):
    return sorted(path.name for path in folder.rglob("[!.]*") if path.is_file())


def test_entries_last_and_the_run_the_summary_and_doctor_show_them(repo, home, tmp_path):
    assert compiled(repo, "ab") == "ab"
    assert compiled(repo, "abc", GITHUB_STEP_SUMMARY=str(tmp_path / "summary")) == "c"
    for text in (repo.output, (tmp_path / "summary").read_text()):
        assert "compile cache holds 3.0 MB, and this run added 1.0 MB" in text
    assert repo.report()["compile_cache"] == {"size_mb": 3, "added_mb": 1}
    assert [path.name[:4] for path in home.glob("1/main/*")] == ["jax-"]
    listed = repo.cli("doctor", env={"CCACHE_DIR": "/own"})
    assert str(home) in listed and "jax      3.0 MB" in listed and "in /own" in listed


@pytest.mark.parametrize(
    "command",
    [["pytest"], ["lane", "l", "--compile-cache"], ["lane", "l", "--compile-cache", "--spread"], ["run", "s", "--preload", "json"]],
)  # fmt: skip
def test_every_kind_of_run_has_them_and_the_users_variables_win(repo, home, command):
    repo.write("ci.toml", "[defaults]\ncompile_cache = true\n[lanes.l]")
    repo.cli(
        *command, env={"CCACHE_DIR": "/own", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "5"}
    )
    env = seen(repo)
    assert all(
        env[name].startswith(f"{home}/1/main/") for name in (JAX, INDUCTOR, "TRITON_CACHE_DIR")
    )
    assert (env["CCACHE_DIR"], env["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"]) == ("/own", "5")
    repo.cli(*command, "--no-compile-cache")
    assert not {JAX, "TRITON_CACHE_DIR", "TORCH_COMPILE_CACHE_KEY_TAG"} & seen(repo).keys()


def test_what_set_up_exports_wins_and_what_it_writes_is_in_the_key(repo, home):
    setup = ["export TRITON_CACHE_DIR=/own", "echo $N >generated.py", 'test -d "$CCACHE_DIR"']
    repo.write("ci.toml", f"[defaults]\ncompile_cache = true\nsetup = {json.dumps(setup)}")
    repo.write(".gitignore", "generated.py")
    tags = [compiled(repo, "", N=n) or seen(repo)["TORCH_COMPILE_CACHE_KEY_TAG"] for n in "112"]
    assert tags[0] == tags[1] != tags[2]
    assert (seen(repo)["TRITON_CACHE_DIR"], seen(repo)["TRITON_ALWAYS_COMPILE"]) == ("/own", "1")


def test_a_new_release_of_the_framework_gets_its_own_entries(repo, home, tmp_path):
    def after(*packages):
        shutil.rmtree(folder := tmp_path / "site-packages", ignore_errors=True)
        for package in packages:
            (folder / f"{package}.dist-info").mkdir(parents=True)
        return compiled(repo, "a", PYTHONPATH=str(folder))

    assert [after("jax-1"), after("jax-1", "other-1"), after("jax-2")] == ["a", "", "a"]


def test_the_least_recently_used_go_but_never_from_under_a_run(repo, home):
    limit = {"CI_TOOLKIT_CACHE_MB": "3"}
    assert [compiled(repo, names, **limit) for names in ("abc", "a", "d")] == ["abc", "", "d"]
    if not os.statvfs(home).f_flag & os.ST_NOATIME:
        assert names_in(home) == list("acd")
    other = repo.start(
        "run", "s", env=wanting("e") | {"PAUSE": "../e", "CI_TOOLKIT_LEASE_DIR": f"{home}-leases"}
    )
    repo.wait_for("../e")
    compiled(repo, "", CI_TOOLKIT_CACHE_MB="0")
    assert len(names_in(home)) == 4
    repo.write("../e-over", "")
    assert "warning" not in other.communicate()[0] and other.returncode == 0
    assert compiled(repo, "e", CI_TOOLKIT_CACHE_MB="0") == "" and "damaged" not in repo.output
    assert names_in(home) == []
    assert "CI_TOOLKIT_CACHE_MB must be" in repo.dispatch(
        "run", "s", status=2, env={"CI_TOOLKIT_CACHE_MB": "5G"}
    )


@pytest.mark.parametrize("harm", ["entry", "ledger", "terminate", "kill"])
def test_a_damaged_or_half_written_entry_is_compiled_again(repo, home, harm):
    compiled(repo, "a")
    if harm in ("entry", "ledger"):
        next(home.rglob("a" if harm == "entry" else ".ledger")).write_bytes(b"\xc1")
    else:
        process = repo.start("run", "s", env=wanting("b") | {"PAUSE": "../half"})
        repo.wait_for("../half")
        getattr(process, harm)()
        process.communicate()
    is_damage = harm in ("entry", "ledger")
    assert compiled(repo, "ab") == "a" * is_damage + "b"
    assert ("damaged entries were removed" in repo.output) == is_damage


@pytest.mark.parametrize(
    ("options", "why"), [("size=64k", "its disk is full"), ("ro", "Read-only")]
)
def test_a_full_or_read_only_cache_only_costs_time(repo, home, options, why):
    need(not subprocess.run(["unshare", "-m", "true"]).returncode, "mount namespace")
    home.mkdir()
    line = f'mount -t tmpfs -o {options} none "$CI_TOOLKIT_CACHE" && exec ci-toolkit run s'
    output = repo.cli("-m", "sh", "-c", line, program="unshare", env=wanting("a"))
    assert f"is not used ({why}" in output and "TORCH_COMPILE_CACHE_KEY_TAG" in seen(repo)


def test_a_pull_request_reads_mains_entries_and_never_writes_there(repo, home):
    def mains():
        return {path: path.stat().st_mtime_ns for path in (home / "1/main").rglob("*")}

    compiled(repo, "a")
    before = mains()
    assert [compiled(repo, "ab", **PULL_REQUEST) for _ in range(2)] == ["b", ""]
    assert compiled(repo, "b", CI_MERGE_REQUEST_IID="8", CI_TOOLKIT_CACHE_MB="0") == "b"
    assert mains() == before and compiled(repo, "ab") == "b"


def test_autotuning_is_kept_only_from_a_device_that_was_not_shared(repo, home):
    gpus.install(repo, count=1)
    env = wanting(["k.best_config", "cache/choices", "kernel.py"], INDUCTOR)
    repo.cli("pytest", "--jobs", 1, env=env)
    alone = seen(repo)[INDUCTOR]
    assert len(names_in(home)) == 3
    shutil.rmtree(home)
    repo.write(
        "test_a.py",
        f"{CUES}{COMPILER}".replace(
            "def test_it():",
            "def test_it():\n    if 'XLA_PYTHON_CLIENT_PREALLOCATE' not in os.environ: return",
        ),
    )
    repo.cli("pytest", "-n", 2, env=env)
    assert names_in(home) == ["kernel.py"] and seen(repo)[INDUCTOR] != alone


def test_nothing_is_kept_under_a_checkouts_digest_if_that_changed_meanwhile(repo, home):
    repo.write("op.py", "")
    compiled(repo, "a", INDUCTOR, THEN="mark('op.py', 'edited')")
    assert "op.py changed during the run" in repo.output and names_in(home) == []


def test_a_cache_inside_the_checkout_is_no_change_to_it(repo, home):
    own = {"CI_TOOLKIT_CACHE": "kept"}
    assert [compiled(repo, ["a.so"], "TRITON_CACHE_DIR", **own) for _ in range(2)] == ["a.so", ""]
    assert "kept" not in repo.git("status", "--short")


def test_with_no_setting_caches_under_the_temp_folder_last(repo, home, tmp_path):
    (temp := tmp_path / "t").mkdir()
    repo.write("ci.toml", "")
    env = {"TMPDIR": str(temp), "USER": "u"}
    compiled(repo, "", **env)
    assert seen(repo)["CUTE_DSL_CACHE_DIR"] == f"{temp}/u/cutlass_python_cache"
    assert list(temp.iterdir()) == []
    header = ["torchinductor_u/precompiled_headers/h"]
    assert [compiled(repo, header, "TMPDIR", **env) for _ in range(2)] == [*header, ""]
    assert names_in(temp) == ["h"] and not home.exists()
