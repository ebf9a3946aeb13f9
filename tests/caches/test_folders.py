"""The folder of the compile cache, with test files that use it as a framework's module does."""

import json
import subprocess
import sys

import pytest

from tests.harness import need
from tests.stand_ins import gpus

#: It compiles each entry in ENTRIES that is missing, and fails on one that is not whole. An entry
#: in UNPATCHED is found as Triton finds it by itself.
COMPILER = """
import json, pathlib, tempfile
from ci_toolkit.inside.caching import store
def test_it():
    mark(os.environ["SEEN"], json.dumps(dict(os.environ)))
    size = int(os.environ.get("SIZE", 2**20 - 999))
    for name in os.environ.get("ENTRIES", ""):
        if files := store.load("jax", name):
            assert files == {name: b"1" * size}
            store.note("hit", "jax")
        else:
            print("compiled", name)
            store.note("miss", "jax", 1.5)
            store.save("jax", name, files={name: b"1" * size}, compress=False)
    for name in os.environ.get("UNPATCHED", ""):
        path = pathlib.Path(os.environ["TRITON_CACHE_DIR"], name, "__grp__kernel")
        if not path.exists():
            print("compiled", name)
            path.parent.mkdir(parents=True)
            path.write_text(str(path))
        assert path.read_text() == str(path)
    exec(os.environ.get("THEN", ""))
"""
PULL_REQUEST = {"GITHUB_EVENT_NAME": "pull_request", "GITHUB_REF": "refs/pull/7/merge"}
TAG = "TORCH_COMPILE_CACHE_KEY_TAG"


@pytest.fixture
def home(repo, tmp_path):
    repo.register("test_a.py", COMPILER)
    repo.write("pytest.ini", "[pytest]\naddopts = -s")
    (tmp_path / "t").mkdir()
    repo.env |= {"SEEN": str(tmp_path / "seen"), "TMPDIR": str(tmp_path / "t")}
    return tmp_path / "compiled"


def compiled(repo, names="", **env):
    repo.run("s", env={"ENTRIES": names} | env)
    lines = repo.log("test_a.py").replace("test_a.py ", "").splitlines()
    return "".join(line.split()[1] for line in lines if line.startswith("compiled"))


def seen(repo):
    return json.loads((repo / "../seen").read_text())


def files_in(folder):
    return sorted(path for path in folder.rglob("[!.]*") if path.is_file())


def test_entries_last_and_the_run_the_summary_and_doctor_show_them(repo, home, tmp_path):
    github = {name: str(tmp_path / name) for name in ("GITHUB_STEP_SUMMARY", "GITHUB_OUTPUT")}
    assert compiled(repo, "ab") == "ab"
    assert compiled(repo, "ab", **github) == "" and not (tmp_path / "GITHUB_OUTPUT").exists()
    assert compiled(repo, "abc", **github) == "c"
    line = (
        "had 2 hits and 1 miss, with 1.5 s of compiling; it holds 3.0 MB, and this run added 1.0 MB"
    )
    assert line in repo.output and line in (tmp_path / "GITHUB_STEP_SUMMARY").read_text()
    assert (tmp_path / "GITHUB_OUTPUT").read_text() == "compiled=true\n"
    figures = {"size_mb": 3, "added_mb": 1, "hits": 2, "misses": 1, "compile_s": 1.5}
    assert repo.report()["compile_cache"] == figures
    assert (home / "2").stat().st_mode & 0o777 == 0o700
    listed = repo.cli("doctor", env={"CCACHE_DIR": "/own"})
    assert str(home) in listed and "jax      3.0 MB" in listed and "in /own" in listed


@pytest.mark.parametrize("flags", [[], ["--compile-cache"]])
def test_a_run_that_compiles_nothing_leaves_no_folder_and_says_nothing(repo, home, tmp_path, flags):
    del repo.env["CI_TOOLKIT_CACHE"]
    output = repo.cli("pytest", *flags, env={"HOME": str(home)})
    assert (
        not home.exists()
        and not list(tmp_path.glob("t/[!p]*"))
        and "cache" not in output.split("passed")[1]
    )


@pytest.mark.parametrize(
    "command", [["pytest"], ["lane", "l"], ["lane", "l", "--spread"], ["run", "s", "--preload", "json"]]
)  # fmt: skip
def test_every_kind_of_run_has_it_by_default_and_the_users_variables_win(repo, home, command):
    repo.write("ci.toml", "[lanes.l]")
    repo.cli(*command, env={"ENTRIES": "a", "TRITON_CACHE_DIR": "/own", TAG: "mine"})
    env = seen(repo)
    assert len(files_in(home)) == 1 and not {"CCACHE_DIR", "TRITON_ALWAYS_COMPILE"} & env.keys()
    assert env["TRITON_CACHE_DIR"] == "/own" and env[TAG].startswith("mineci-compiled-")
    repo.cli(*command, "--no-compile-cache")
    assert not {"TRITON_CACHE_DIR", TAG, "PYTHONPATH"} & seen(repo).keys()


def test_a_pipeline_has_it_only_when_asked(repo, home):
    step = f"""{{ kind = "run", command = '{sys.executable} -c "import torch, os; print(os.environ)"' }}"""
    repo.write("ci.toml", f'[pipelines.p]\nexamples = ["e"]\nmodes = ["cpu"]\nsteps = [{step}]')
    repo.write("e/torch.py", "")
    env = {"PYTHONPATH": str(repo / "e")}
    for flags in ([], ["--compile-cache"]):
        (cell,) = repo.run("p", *flags, command="pipeline", env=env)
        assert (f"/hook:{repo / 'e'}" in repo.log(cell)) == bool(flags)


def test_a_child_sees_nothing_of_us_but_variables(repo, home):
    repo.write("site/torch.py", "")
    repo.write("site/sitecustomize.py", "OWN = True")
    check = "import sys, sitecustomize as s; assert s.OWN and 'ci_toolkit' not in str([*sys.modules, *sys.path])"
    then = f"import subprocess; subprocess.run([sys.executable, '-c', {check!r}], check=True)"
    compiled(repo, THEN=then, PYTHONPATH=str(repo / "site"))
    assert "/hook:" in seen(repo)["PYTHONPATH"]


def test_a_run_inside_a_run_has_a_folder_and_a_salt_of_its_own(repo, home):
    compiled(repo)
    outer = {name: value for name, value in seen(repo).items() if "ci-compiled-" in value}
    compiled(repo, **outer)
    assert len(outer) >= 4 and not any(outer[TAG] in value for value in seen(repo).values())


def test_the_least_recently_used_go_and_blocks_are_counted(repo, home):
    limit = {"CI_TOOLKIT_CACHE_MB": "3"}
    assert [compiled(repo, names, **limit) for names in ("abc", "a", "d", "acd")] == [
        "abc",
        "",
        "d",
        "",
    ]
    assert compiled(repo, "efghijklmn", SIZE="1", CI_TOOLKIT_CACHE_MB="0.02") == "efghijklmn"
    assert sum(path.stat().st_blocks * 512 for path in files_in(home)) <= 0.02 * 2**20
    assert "Raise CI_TOOLKIT_CACHE_MB" in repo.output and files_in(home)
    assert "CI_TOOLKIT_CACHE_MB must be" in repo.dispatch(
        "run", "s", status=2, env={"CI_TOOLKIT_CACHE_MB": "5G"}
    )


@pytest.mark.parametrize("harm", [lambda data: data[:-9], lambda data: data.replace(b"111", b"121", 1), lambda data: b""])  # fmt: skip
def test_a_damaged_entry_is_compiled_again(repo, home, harm):
    compiled(repo, "a")
    (entry,) = files_in(home)
    entry.write_bytes(harm(entry.read_bytes()))
    assert [compiled(repo, "a") for _ in range(2)] == ["a", ""]


def test_a_killed_runs_entries_count_and_its_folder_goes_but_not_a_live_runs(repo, home, tmp_path):
    env = {"ENTRIES": "a", "THEN": "mark('../half'), until('../never')"}
    process = repo.start("run", "s", env=env | {"CI_TOOLKIT_LEASE_DIR": f"{home}-leases"})
    repo.wait_for("../half")
    assert compiled(repo, "a") == "" and len(list(tmp_path.glob("t/ci-compiled-*"))) == 1
    process.kill()
    process.communicate()
    assert compiled(repo, "a") == "" and not list(tmp_path.glob("t/ci-compiled-*"))


@pytest.mark.parametrize(
    ("options", "why"), [("size=64k", "its disk is full"), ("ro", "Read-only")]
)
def test_a_full_or_read_only_cache_costs_one_line(repo, home, options, why):
    need(not subprocess.run(["unshare", "-m", "true"]).returncode, "mount namespace")
    home.mkdir()
    line = f'mount -t tmpfs -o {options} none "$CI_TOOLKIT_CACHE" && exec ci-toolkit run s'
    output = repo.cli("-m", "sh", "-c", line, program="unshare", env={"ENTRIES": "ab"})
    assert output.count("warning") == 1 and f"compile cache in {home} ({why}" in output


def test_a_temp_folder_that_runs_no_programs_is_not_compiled_in(repo, home):
    need(not subprocess.run(["unshare", "-m", "true"]).returncode, "mount namespace")
    line = 'mount -t tmpfs -o noexec none "$TMPDIR" && exec ci-toolkit run s'
    repo.cli("-m", "sh", "-c", line, program="unshare")
    assert seen(repo)["TRITON_CACHE_DIR"].startswith(f"{home}/") and not home.exists()


def test_a_pull_request_reads_through_to_main_and_one_limit_covers_both(repo, home):
    limit = {"CI_TOOLKIT_CACHE_MB": "3"}
    compiled(repo, "abc", **limit)
    assert [compiled(repo, "acd", **PULL_REQUEST, **limit) for _ in range(2)] == ["d", ""]
    assert [len(files_in(home / side)) for side in ("2/main", "2/pr-7")] == [2, 1]
    assert compiled(repo, "ad", CI_MERGE_REQUEST_IID="8") == "d"
    assert compiled(repo, "abcd") == "bd"


def test_what_is_tuned_on_a_shared_device_is_kept_apart(repo, home):
    gpus.install(repo, count=1)

    def devices(*flags):
        repo.cli("pytest", *flags)
        settings = json.loads(seen(repo)["CI_TOOLKIT_CACHE_IN_USE"])
        return settings["devices"], seen(repo)["TORCHINDUCTOR_CACHE_DIR"].split("/")[-2]

    (model, own), shared = devices("--jobs", 1), devices("-n", 2)
    assert model.strip() and own == "own" and shared == (f"{model}shared", "shared")


def test_unpatched_products_last_for_the_same_code_only(repo, home, tmp_path):
    repo.write("ci.toml", "[defaults]\nsetup = ['echo $N >generated.py']")
    repo.write(".gitignore", "generated.py")
    assert [compiled(repo, UNPATCHED="a", N=n) for n in "112"] == ["a", "", "a"]
    assert "a process that the toolkit could not reach has used triton" in repo.output
    (tmp_path / "site-packages/new-1.dist-info").mkdir(parents=True)
    installed = {"N": "2", "PYTHONPATH": str(tmp_path / "site-packages")}
    assert [compiled(repo, UNPATCHED=names, **installed) for names in ("a", "ab", "ab")] == [
        "a",
        "b",
        "",
    ]
    (archive,) = files_in(home)
    archive.write_bytes(archive.read_bytes()[:40] + b"x" * 99 + archive.read_bytes()[139:])
    assert compiled(repo, UNPATCHED="ab", **installed) == "ab"
    compiled(repo, N="3")
    assert not files_in(home)


def test_unpatched_products_are_not_kept_if_the_code_changed_meanwhile(repo, home):
    repo.write("op.py", "")
    compiled(repo, UNPATCHED="a", THEN="mark('op.py', 'edited')")
    assert compiled(repo, UNPATCHED="a") == "a"


def test_a_cache_inside_the_checkout_is_no_change_to_it(repo, home):
    own = {"CI_TOOLKIT_CACHE": "kept", "UNPATCHED": "b"}
    assert [compiled(repo, "a", **own) for _ in range(2)] == ["ab", ""]
    assert "kept" not in repo.git("status", "--short")


def test_switched_off_the_caches_under_the_temp_folder_last(repo, home, tmp_path):
    temp, env = tmp_path / "t", {"USER": "u", "CI_TOOLKIT_COMPILE_CACHE": "0"}
    compiled(repo, **env)
    assert seen(repo)["CUTE_DSL_CACHE_DIR"] == f"{temp}/u/cutlass_python_cache"
    assert seen(repo)["TORCHINDUCTOR_CACHE_DIR"] == f"{temp}/torchinductor_u"
    assert list(temp.iterdir()) == []
    compiled(repo, THEN="mark(tempfile.gettempdir() + '/torchinductor_u/header')", **env)
    assert [path.name for path in files_in(temp)] == ["header"] and not home.exists()
