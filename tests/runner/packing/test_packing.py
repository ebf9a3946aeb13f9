"""Files that share one stand-in GPU of 80 GB, whose ledger refuses what does not fit."""

import json
import shutil
import sqlite3
import sys

import pytest

from ci_toolkit.devices import discovery
from tests.devices.test_faults import start_stranger, tools_alive
from tests.harness import overlap, wait_until
from tests.runner.test_output import read_until
from tests.stand_ins import gpus

GB = 1024
MODEL = "NVIDIA H100 80GB HBM3"
#: In a run with MEET, the files that it names wait until all of them have their memory.
HOLDS = """
import gpus
name = os.path.basename(__file__)[:-3]
memory = gpus.allocate(int(os.environ.get("MB_" + name, {megabytes})))
if name in (meeting := os.environ.get("MEET", "").split()):
    mark(name + ".up")
    for other in meeting: until(other + ".up")
time.sleep(0.2)
"UNSAMPLED" in os.environ or gpus.await_reading()
"""


@pytest.fixture
def host(repo):
    configure(repo)
    return gpus.install(repo, count=1)


def configure(repo, more="", sharers=4):
    repo.write("ci.toml", f"[defaults]\npack_by_memory = true\njobs_per_device = {sharers}\n{more}")


def files(repo, then="", est=1, **gigabytes):
    for name, size in gigabytes.items():
        body = HOLDS.format(megabytes=size * GB) + then
        repo.register(f"{name}.py", body, est=est, backend="cuda")


def run(repo, *arguments, status=0, **env):
    for cue in repo.root.glob("*.up"):
        cue.unlink()
    results = repo.run("s", *arguments, status=status, env=env)
    return {id.removesuffix(".py"): result for id, result in results.items()}


def sharing(results):
    return "".join(name for name, result in results.items() if result["steps"][-1]["shared"])


def peak(result):
    return result["memory"] and result["memory"]["peak_mb"]


def test_the_first_run_measures_and_the_second_packs(repo, host):
    gpus.install(repo, count=1, idle_mb=[700])
    files(repo, a=2, b=30, c=4, server=75)
    first = run(repo)
    assert [peak(result) for result in first.values()] == [2 * GB, 30 * GB, 4 * GB, 75 * GB]
    assert sharing(first) == "" and first["a"]["memory"]["model"] == MODEL
    assert 3 < first["a"]["memory"]["host_mb"] < 500
    second = run(repo, MEET="a b c")
    assert sharing(second) == "abc" and not overlap(second["server"], second["a"])
    assert {result["attempts"] for result in second.values()} == {1}
    assert repo.report()["lower_bound_s"] < repo.report()["duration_s"]
    (use,) = repo.report()["device_use"]
    assert max(used for _, used in use["memory"]) == 75 * GB + 700 and use["memory_mb"] == 81559
    samplers = {line for line in (host / "calls").read_text().splitlines() if "loop" in line}
    assert len(samplers) == 2 and not tools_alive(host)
    history = repo.json("history")
    assert [file["job"] for file in history["largest"]] == ["server.py", "b.py", "c.py", "a.py"]
    (saving,) = history["packing"]
    assert saving["files"] == 4 and saving["packed_s"] < saving["alone_s"]
    assert f"server.py on {MODEL}" in repo.cli("history")


def test_a_figure_ends_with_a_change_to_its_file_its_model_or_30_days(repo, host):
    files(repo, a=1, b=1, c=1, d=1)
    run(repo)
    files(repo, a=2)
    source = (repo / "d.py").read_text()
    repo.write("d.py", source.replace("ci(1,", "ci(250,").replace("\n", "\r\n").encode())
    with sqlite3.connect(repo / ".ci-toolkit/history.sqlite") as history:
        aged = "json_set(figure, '$.at', datetime('now', '-31 days'))"
        history.execute(f"UPDATE memory_1 SET figure = {aged} WHERE job = 'b.py'")
    history.close()
    second = run(repo, MEET="c d")
    assert sharing(second) == "cd" and (peak(second["a"]), peak(second["b"])) == (2 * GB, GB)
    gpus.install(repo, count=1, name="NVIDIA B200")
    assert sharing(run(repo, "-k", "c.py")) == "" and peak(repo.results()["c.py"]) == GB
    assert sharing(run(repo)) == ""


def test_a_file_that_has_grown_runs_again_alone_and_is_measured_anew(repo, host):
    repo.register(
        "b.py",
        "if 'MB_b' in os.environ: until('a.up')" + HOLDS.format(megabytes=GB),
        backend="cuda",
    )
    files(repo, a=30, then="if 'MB_b' in os.environ: mark('a.up'); until('b.tried')")
    configure(repo, "after_each = ['touch $(basename $1 .py).tried']")
    run(repo)
    (repo / "b.tried").unlink()
    second = run(repo, MB_b=str(60 * GB))
    b = second["b"]
    assert (b["status"], b["attempts"], peak(b)) == ("passed", 2, 60 * GB)
    assert [(step["status"], step["shared"]) for step in b["steps"]] == [
        ("failed", True),
        ("passed", False),
    ]
    assert "CUDA out of memory" in b["notes"][0] and not b["memory"].get("alone")
    # Nobody can tell which of the two had grown, so the other is measured again too.
    assert second["a"]["memory"]["peak_mb"] is None


def test_a_spike_between_two_samples_turns_no_run_red(repo, host):
    repo.register(
        "a.py",
        "import gpus\nif 'MEET' in os.environ: until('b.up')\ngpus.await_reading()\ntry: gpus.spike(60_000)\nfinally: mark('a.up')",
        backend="cuda",
    )
    files(repo, b=30)
    assert peak(run(repo)["a"]) == 0
    a = run(repo, MEET="a b")["a"]
    assert (a["status"], a["attempts"]) == ("passed", 2)


@pytest.mark.parametrize(
    ("reaction", "first_status"),
    [("assert 0", "failed"), ("time.sleep(60)", "timeout"), ("pytest.skip()", "passed")],
)
def test_a_file_that_minds_sharing_gets_its_verdict_alone_and_stays_alone(
    repo, host, reaction, first_status
):
    test = f"def test_other(): pass\ndef test_it():\n    if crowded: {reaction}"
    looks = "crowded = gpus.used_on_my_device() > 4000\nmark('a.looked')\nimport pytest\n"
    files(repo, a=1, then=looks + test)
    files(repo, b=8, then="if 'MEET' in os.environ: until('a.looked')")
    configure(repo, "timeout = 6" if first_status == "timeout" else "")
    run(repo)
    (repo / "a.looked").unlink()
    a = run(repo, MEET="a b")["a"]
    assert (a["status"], a["counts"]["passed"], a["steps"][0]["status"]) == (
        "passed",
        2,
        first_status,
    )
    assert a["memory"]["alone"] and not any(case.get("flaky") for case in a["cases"])
    assert "does not count" in a["notes"][0] and "flaky" not in (repo / "out/junit.xml").read_text()
    assert sharing(run(repo)) == ""


def test_a_file_that_collects_fewer_tests_while_it_shares_gets_its_verdict_alone(repo, host):
    sizes = "SIZES = [1] if gpus.used_on_my_device() > 4000 else [1, 2]\nmark('a.looked')\n"
    test = "@pytest.mark.parametrize('n', SIZES)\ndef test_it(n): assert n < 2 or 'MEET' not in os.environ"
    files(repo, a=1, then=f"import pytest\n{sizes}{test}")
    files(repo, b=8, then="if 'MEET' in os.environ: until('a.looked')")
    run(repo)
    (repo / "a.looked").unlink()
    a = run(repo, MEET="a b", status=1)["a"]
    assert [step["status"] for step in a["steps"]] == ["passed", "failed"]
    assert "other tests than when it was alone" in a["notes"][0]


def test_a_partition_of_an_amd_card_has_its_own_size_and_is_not_measured(repo):
    card = "sys/class/drm/renderD128/device"
    for name, text in (("mem_info_vram_total", 192 * 2**30), ("mem_info_vram_used", 90 * 2**30)):
        repo.write(f"{card}/{name}", f"{text}\n")
    for n in (0, 1):
        node = f"sys/class/kfd/kfd/topology/nodes/{n + 2}"
        repo.write(f"{node}/properties", f"simd_count 152\ndrm_render_minor {128 + n}\n")
        repo.write(f"{node}/mem_banks/0/properties", f"heap_type 1\nsize_in_bytes {24 * 2**30}\n")
        repo.write(f"sys/class/drm/renderD{128 + n}/device/uevent", "")
    assert [size[1:] for size in discovery.amd_sizes(repo.root).values()] == [(24 * GB, False)] * 2
    assert list(map(str, discovery.amd_memory(repo.root).values())) == ["nan", "nan"]


def test_a_file_that_also_fails_alone_is_red_and_keeps_its_retries(repo, host):
    files(repo, a=1, then="raise TimeoutError('timed out')")
    files(repo, b=1)
    configure(repo, "memory_mb = {'*' = 2000}\nenable_retry = true\nretry_wait_seconds = 0")
    a = run(repo, status=1, MEET="a b")["a"]
    assert [step["shared"] for step in a["steps"]] == [True, False, False]
    assert a["status"] == "failed" and a["memory"] is None


def test_a_foreign_process_keeps_a_sharer_out(repo, host):
    files(repo, a=1, then="mark('a.in'); until('go')")
    repo.register("b.py", "until('stranger')", backend="cuda", est=9)
    repo.register("c.py", HOLDS.format(megabytes=40 * GB), backend="cuda", est=0.1)
    configure(repo, "memory_mb = {'*' = 2000, 'c.py' = 41000}", sharers=2)
    toolkit = repo.start("run", "s", "--out", "out")
    repo.wait_for("a.in")
    stranger = start_stranger(repo, 50 * GB)
    calls = len((host / "calls").read_text())
    wait_until(lambda: (host / "calls").read_text()[calls:].count("loop") > 2)
    repo.write("stranger", "")
    read_until(toolkit, "passed")
    wait_until(lambda: (host / "calls").read_text()[calls:].count("loop") > 8)
    stranger.kill()
    read_until(toolkit, "c.py (")
    repo.write("go", "")
    assert toolkit.wait(30) == 0 and repo.results()["c.py"]["attempts"] == 1


@pytest.mark.parametrize("fault", ["hang", "fail"])
def test_without_readings_files_run_alone_and_the_run_says_so(repo, host, fault):
    files(repo, a=1, b=1)
    run(repo)
    gpus.set_faults(repo, loop=[fault])
    second = run(repo, UNSAMPLED="1")
    assert sharing(second) == "" and "could not be sampled" in repo.report()["warnings"][0]
    assert not tools_alive(host)
    gpus.set_faults(repo)
    assert sharing(run(repo, MEET="a b")) == "ab"


@pytest.mark.parametrize("backend", ["cuda", "npu"])
def test_where_memory_cannot_be_read_only_declared_figures_pack(repo, host, backend):
    gpus.install(repo, count=1, silent=[True])
    meet = "mark(os.path.basename(__file__) + '.up'); until('a.py.up'); until('b.py.up')"
    for name in ("a", "b", "large", "unknown"):
        repo.register(f"{name}.py", meet if len(name) == 1 else "", backend=backend)
    configure(repo, "device_memory_mb = 9000\nmemory_mb = {'?.py' = 3000, 'large.py' = 6000}")
    assert sharing(run(repo, "--devices", "0")) == "ab"
    assert "only files with a declared memory_mb" in repo.report()["warnings"][0]


def test_a_cap_of_one_measures_and_locks_and_exclusive_files_hold(repo, host):
    files(repo, a=1, b=1, c=1, d=1)
    configure(repo, "memory_mb = {'*' = 1100}", sharers=1)
    assert [peak(result) for result in run(repo).values()] == [GB] * 4
    configure(repo, "exclusive = ['a.py']\nlocks = {port = ['b.py', 'c.py']}")
    a, b, c, d = run(repo).values()
    assert not a["steps"][0]["shared"] and not overlap(b, c) and (overlap(d, b) or overlap(d, c))


def test_files_that_would_not_fit_the_hosts_memory_do_not_share(repo, host):
    files(repo, a=1, b=1)
    run(repo)
    with sqlite3.connect(repo / ".ci-toolkit/history.sqlite") as history:
        history.execute("UPDATE memory_1 SET figure = json_set(figure, '$.host_mb', 1e8)")
    history.close()
    assert sharing(run(repo)) == ""


def test_other_runs_see_one_holder_and_get_their_turn(repo, host):
    files(repo, a=1, b=1, then="mark(name + '.in'); until(name + '.go')")
    repo.register("c.py", "assert os.path.exists('other ran')", backend="cuda", est=0.1)
    repo.register(
        "other.py",
        "import gpus; gpus.allocate(81000); mark('other ran')",
        backend="cuda",
        suite="t",
    )
    configure(repo, "memory_mb = {'*' = 1100}", sharers=2)
    packed = repo.start("run", "s", "--out", "out")
    repo.wait_for("a.in"), repo.wait_for("b.in")
    shutil.rmtree(repo / "../leases", ignore_errors=True)
    read_until(packed, "are restored")
    other = repo.start("run", "t")
    read_until(other, "waiting for cuda device 0")
    repo.write("a.go", "")
    read_until(packed, "a.py (")
    repo.write("b.go", "")
    assert (packed.wait(30), other.wait(30)) == (0, 0)


@pytest.mark.parametrize(
    "source",
    [["--local"], ["--from", "first", "out"], ["--from", "out/junit.xml"]],
)
def test_figures_and_the_times_alone_travel_in_the_durations_file(repo, host, source):
    # An estimate that is nearly right would stay, and not be written.
    files(repo, a=1, b=2, est=100, then="time.sleep(1.5 * ('MEET' in os.environ))")
    configure(repo, "durations = 'times.json'")
    alone = run(repo)["a"]["duration_s"]
    (repo / "out").rename(repo / "first")
    run(repo, MEET="a b")
    assert ", shared_elapsed=" in repo.output and ", elapsed=" not in repo.output
    repo.cli("update-est-times", "--min-samples", "1", *source)
    if source[-1] == "out/junit.xml":
        assert not any("memory" in path.read_text() for path in repo.root.glob("times.json"))
        return
    stored = json.loads((repo / "times.json").read_text())
    assert stored["files"]["a.py"] == pytest.approx(alone, abs=0.06)
    assert stored["memory"]["b.py"][0]["peak_mb"] == 2 * GB
    shutil.rmtree(repo / ".ci-toolkit")
    assert sharing(run(repo, MEET="a b")) == "ab"


def test_amd_is_sampled_through_sysfs(repo):
    for name, text in (("vram_used", 3 * 2**20), ("vram_total", 192 * 2**30)):
        repo.write(f"sys/class/drm/renderD129/device/mem_info_{name}", f"{text}\n")
    repo.write("sys/class/drm/renderD129/device/product_name", "AMD Instinct MI300X\n")
    assert discovery.amd_sizes(repo.root) == {"renderD129": ("AMD Instinct MI300X", 192 * GB, True)}
    sampler = repo.start(*discovery.AMD_SAMPLER[1:], repo.root, program=sys.executable)
    assert [sampler.stdout.readline() for _ in range(2)] == ["renderD129, 3\n"] * 2


@pytest.mark.parametrize(
    ("check", "packs"), [("pass", True), ("pynvml.nvmlDeviceGetMemoryInfo(0)", False)]
)
def test_init_proposes_packing_unless_the_tests_look_at_the_gpus_memory(repo, check, packs):
    repo.write(
        "test/base.py",
        f"def wait_for_idle(): {check}\nclass Case:\n    def setUp(self): wait_for_idle()",
    )
    for name, suite in (("a", "unit-1gpu"), ("b", "unit-2gpu")):
        repo.register(
            f"test/test_{name}.py",
            "from base import Case\nclass T(Case): pass",
            suite=suite,
            backend="cuda",
        )
    repo.cli("init")
    assert (repo / "ci.toml").read_text().count("pack_by_memory = true") == packs


HIDING = {
    "unittest": "class T(unittest.TestCase):\n    def test_it(self):\n        for size in (1, 50):\n            with self.subTest(size): fits(size) or self.skipTest('no room'); size < 9 or BREAK()\nif __name__ == '__main__': unittest.main()",
    "pytest": "def test_it(subtests):\n    for size in (1, 50):\n        with subtests.test(size=size): fits(size) or pytest.skip(); size < 9 or BREAK()",
    "asks": "def test_it(): torch.cuda.mem_get_info()[0] < 50 * 2**30 or BREAK()",
    "catches": "def test_it():\n    try: torch.empty(50 * 1024)\n    except torch.OutOfMemoryError: return\n    BREAK()",
}


@pytest.mark.parametrize("kind", HIDING)
def test_a_file_that_does_less_for_lack_of_memory_runs_again_alone(repo, host, kind):
    configure(repo, "memory_mb = { '*.py' = 1000 }")
    head = "import gpus, pytest, torch, unittest, atexit\nfits = lambda size: gpus.free_on_my_device() > size * 1024\ndef BREAK(): assert 0\n"
    waits = "until('full'); atexit.register(mark, 'tried')\n"
    repo.register("a.py", "import gpus\nheld = gpus.allocate(40 * 1024); mark('full'); until('tried')", backend="cuda")  # fmt: skip
    repo.register("test_b.py", head + waits + HIDING[kind], backend="cuda")
    result = run(repo, "--continue-on-error", status=1)["test_b"]
    assert [step["status"] for step in result["steps"]] == ["passed", "failed"]
