"""Several workers on one stand-in GPU of 80 GB, whose ledger refuses what does not fit."""

import json
import os
import random
import shutil

import pytest

from tests.harness import CUES
from tests.stand_ins import gpus
from tests.workers.driving import WITNESS, case, seen, spread, with_plugins

GB = 1024
HEAD = f"import gpus, jax, pytest, torch\n{CUES}\nGB = 1024\nALONE = 'XLA_PYTHON_CLIENT_PREALLOCATE' not in os.environ\n"
#: It holds its memory until the test that it waits for has had its try.
HOG = "def test_hog():\n    ALONE or until('begun')\n    held = {}\n    mark('full')\n    ALONE or until('tried')\n"


@pytest.fixture
def card(repo):
    repo.write("conftest.py", WITNESS)
    return gpus.install(repo, count=1)


def write(repo, **files):
    for name, source in files.items():
        repo.write(f"test_{name}.py", HEAD + source)


def beside_a_hog(repo, body, hog="torch.empty(70 * GB)", before=""):
    test = f"{before}def test_it(request):\n    mark('begun')\n    until('full')\n    request.addfinalizer(lambda: (time.sleep(1.5), mark('tried')))\n    {body}"
    write(repo, hog=HOG.format(hog), victim=test)


def runs_of(repo, name):
    return [note for note in seen(repo, "test") if note["test"].endswith(name)]


def test_workers_share_a_card_as_good_neighbours_and_the_last_one_has_no_limits(repo, card):
    meet = "def test_it():\n    held = torch.empty(GB), jax.empty(GB)\n    mark('{}', os.environ)\n    until('a'), until('b'), until('c')"
    write(repo, **{name: meet.format(name) for name in "abc"})
    write(
        repo,
        d="@pytest.mark.serial\ndef test_it(): mark('d', os.environ); assert gpus.used_on_my_device() < 10",
    )
    spread(repo, "-n", "3", "--strict-markers", env={"MAX_JOBS": "7"})
    shared, alone = repo.wait_for("a"), repo.wait_for("d")
    assert "'OMP_NUM_THREADS': '" in shared and "'MAX_JOBS': '7'" in shared
    assert "'TF_FORCE_GPU_ALLOW_GROWTH': 'true'" in shared
    assert "NUM_THREADS" not in alone and "PREALLOCATE" not in alone
    assert "3 workers shared the cuda device(s); the peak was" in repo.output


@pytest.mark.parametrize(
    ("config", "flags", "each", "line"),
    [
        ("", [], {}, "1 pytest process with 1 cuda"),
        ("", ["-n5"], {}, "5 pytest worker(s) sharing 1 cuda"),
        ("", ["-n", "5", "--jobs", "3"], {}, "3 pytest worker(s) sharing"),
        ("", ["-n", "5", "-n", "0"], {}, "1 pytest process with"),
        ("", ["-k", "-n 5 or x"], {}, "1 pytest process with"),
        ("", ["-n", "9"], {"total": 4000}, "3 pytest worker(s) sharing 1 cuda device(s), as no more fit"),
        ("", ["-n", "5"], {"compute_mode": ["Exclusive_Process"]}, "1 pytest process with 1 cuda device(s), since a cuda device in exclusive"),
        ("", ["-n", "5", "--backend", "tpu", "--devices", "0"], {}, "since a tpu device takes only one process"),
        ("", ["-n", "5", "--devices", "none"], {}, "5 pytest worker(s) on the cores"),
        ("args = ['-n', 'auto']", [], {}, "6 pytest worker(s) sharing"),
        ("pack_by_memory = true\njobs_per_device = 4", [], {}, "4 pytest worker(s) sharing"),
    ],
)  # fmt: skip
def test_the_number_of_workers(repo, config, flags, each, line):
    gpus.install(repo, count=1, **each)
    repo.write("ci.toml", f"[lanes.pytest]\nspread = true\n{config}")
    repo.write("pytest.ini", "[pytest]\naddopts = -n 7")
    env = {"PYTEST_XDIST_AUTO_NUM_WORKERS": "6"}
    assert line in repo.dispatch("pytest", "--dry-run", *flags, env=env)


@pytest.mark.parametrize("framework", ["torch.empty", "jax.empty", "gpus.allocate"])
def test_a_test_that_runs_out_runs_again_alone_and_is_remembered(repo, card, framework):
    beside_a_hog(
        repo, f"held = {framework}(40 * GB); gpus.await_reading()", f"{framework}(50 * GB)"
    )
    spread(repo, "-n", "2", "--store-durations")
    first, second = runs_of(repo, "test_it")
    assert first["pid"] != second["pid"] and set(repo.statuses().values()) == {"passed"}
    assert "1 test(s) had to run again alone: test_victim.py::test_it" in repo.output
    assert "2 passed" in repo.output and "failed" not in repo.output
    peaks = json.loads((repo / ".test_durations").read_text())["peaks"]
    # XLA takes the next power of two, up to its limit of three quarters of the card.
    assert peaks["test_victim.py::test_it"] == (61169 if "jax" in framework else 40 * GB)
    assert peaks["test_hog.py::test_hog"] >= 50 * GB
    for place in (".ci-toolkit", ".test_durations"):  # Either is enough.
        shutil.move(repo / place, repo / "../aside")
        spread(repo, "-n", "2")
        assert "alone" not in repo.output
        shutil.rmtree(repo / ".ci-toolkit") if place == ".ci-toolkit" else None
        shutil.move(repo / "../aside", repo / place)


def test_the_suspect_is_the_test_that_ran_when_the_memory_ran_out(repo, card):
    later = "def test_later(): mark('later'); ALONE or until('torn down'); time.sleep(0.3)"
    teardown = "lambda: (mark('tried'), until('later'), mark('torn down'))"
    victim = f"def test_it(request):\n    mark('begun'); until('full')\n    request.addfinalizer({teardown})\n    gpus.allocate(40 * GB)"
    write(repo, hog=HOG.format("gpus.allocate(50 * GB)") + later, victim=victim)
    spread(repo, "-n", "2", "--store-durations")
    peaks = json.loads((repo / ".test_durations").read_text())["peaks"]
    assert "test_hog.py::test_hog" in peaks and "test_hog.py::test_later" not in peaks


@pytest.mark.parametrize(
    "takes", ["held = gpus.allocate(size)", "pool.append(gpus.allocate(size - gpus.used_on_my_device() + 1))"], ids=["gives back", "keeps a pool"]
)  # fmt: skip
def test_a_peak_without_a_counter_does_not_depend_on_the_test_before(repo, card, takes):
    sizes = {"a": 30 * GB, "b": 30 * GB, "c": 50 * GB}
    test = "@pytest.mark.serial\ndef test_{}(size={}):\n    {}\n    gpus.await_reading()\n"
    write(repo, a="pool = []\n" + "".join(test.format(*one, takes) for one in sizes.items()))
    known = {"test_a.py::test_b": 60 * GB}
    repo.write(".test_durations", json.dumps({"format": 1, "files": {}, "peaks": known}))
    spread(repo, "-n", "2", "--store-durations")
    peaks = json.loads((repo / ".test_durations").read_text())["peaks"]
    assert peaks == {f"test_a.py::test_{name}": size for name, size in sizes.items()}


@pytest.mark.parametrize(
    ("body", "hog_mb", "status", "runs"),
    [
        ("assert gpus.free_on_my_device() > GB", 80_700, "flaky", 2),
        ("assert 0", 80_700, "failed", 2),
        ("assert ALONE  # No OutOfMemoryError here.", 9000, "failed", 1),
        ("ALONE or time.sleep(60)", 9000, "flaky", 2),
        ("torch.empty(90 * GB)", 9000, "failed", 2),
        ("ALONE or pytest.skip()\n    assert 0", 9000, "failed", 2),
        ("request.applymarker(pytest.mark.xfail(strict=True)); torch.empty(40 * GB)", 50_000, "failed", 2),
        ("with request.getfixturevalue('subtests').test(): pass\n    with request.getfixturevalue('subtests').test(): ALONE or pytest.skip(); assert 0", 9000, "failed", 2),
    ],
    ids=["little free", "fails alone too", "any other failure", "time limit", "too large", "skip", "xfail", "subtest"],
)  # fmt: skip
def test_sharing_hides_nothing_and_gives_no_free_retry(repo, card, body, hog_mb, status, runs):
    beside_a_hog(repo, body, f"gpus.allocate({hog_mb})")
    limit = ["--test-timeout", "5"] if "sleep" in body else []
    spread(repo, "-n", "2", *limit, status=int(status == "failed"))
    assert (repo.statuses()["test_victim.py"], len(runs_of(repo, "test_it"))) == (status, runs)
    if status == "flaky":
        assert "passed only alone" in repo.results()["test_victim.py"]["notes"][0]


def test_running_out_is_seen_even_if_a_conftest_then_ends_the_worker(repo, card):
    repo.write("conftest.py", f"{WITNESS}def pytest_exception_interact(): open('tried', 'w'); os._exit(1)")  # fmt: skip
    beside_a_hog(repo, "torch.empty(40 * GB)")
    spread(repo, "-n", "2")
    assert "1 test(s) had to run again alone" in repo.output


def test_the_last_worker_runs_what_the_others_could_not_collect(repo, card):
    write(
        repo,
        sizes="@pytest.mark.parametrize('n', [1, 2] if ALONE else [1])\ndef test_it(n): assert n < 2",
        renamed="@pytest.mark.parametrize('n', [os.getpid()])\ndef test_it(n): ALONE or pytest.skip()",
        skips="ALONE or pytest.skip(allow_module_level=True)\ndef test_it(): pass",
    )
    outcomes = spread(repo, "-n", "2", status=1)
    assert outcomes.pop("test_sizes.py::test_it[2]") == "failed"
    assert list(outcomes.values()) == ["passed"] * 3


def test_imports_that_need_most_of_the_card_cost_workers_and_no_test(repo, card):
    write(
        repo,
        a="MODEL = torch.empty(50 * GB)\ndef test_it(): pass",
        b="def test_it(): time.sleep(1)",
    )
    assert set(spread(repo, "-n", "3").values()) == {"passed"}
    assert "at times only" in repo.output


def test_a_test_that_builds_on_others_runs_again_after_them(repo, card):
    first = "state = []\ndef test_first(): state.append(1)\n"
    beside_a_hog(repo, "torch.empty(40 * GB); state.append(2)", before=first)
    repo.write(
        "test_victim.py",
        f"{(repo / 'test_victim.py').read_text()}\ndef test_last(): assert state == [1, 2]",
    )
    assert list(spread(repo, "-n", "2", "--dist", "loadfile").values()) == ["passed"] * 4
    assert "4 passed" in repo.output


def test_a_jax_worker_is_replaced_when_another_test_needs_its_memory(repo, card):
    large = "def test_large(): jax.empty(55 * GB)\ndef test_after(): time.sleep(0.5)"
    write(repo, a=large, b=large)
    peaks = {f"test_{name}.py::test_large": 55 * GB for name in "ab"}
    repo.write(".test_durations", json.dumps({"format": 1, "files": {}, "peaks": peaks}))
    spread(repo, "-n", "2")
    assert len(runs_of(repo, "test_large")) == 2 and "alone" not in repo.output


def test_no_framework_is_imported_or_initialised_for_the_tests(repo, card):
    checks = "assert not torch.cuda.is_initialized() and 'jax' not in sys.modules"
    repo.write("test_a.py", f"import sys, torch\ndef test_a(): assert 0\ndef test_b(): {checks}")
    assert spread(repo, "-n", "2", status=1)["test_a.py::test_b"] == "passed"


def test_a_benchmark_has_the_card_to_itself(repo, card):
    with_plugins(repo, "pytest_benchmark.plugin")
    write(
        repo,
        a="def test_it(benchmark): benchmark.pedantic(int); assert ALONE",
        b="def test_it(): assert not ALONE",
    )
    spread(repo, "-n", "2")


def test_tests_with_marks_get_their_devices_side_by_side(repo):
    gpus.install(repo, count=8)
    repo.write("conftest.py", WITNESS)
    repo.write("ci.toml", "[lanes.pytest]\nspread = true\ndevice_marks = {tp2 = 2}")
    repo.write("pytest.ini", "[pytest]\nmarkers =\n  multi_gpu\n  distributed")
    marks = dict(a="devices(2)", b="multi_gpu(2)", c="distributed(num_gpus=2)", d="tp2")  # noqa: C408
    for name, mark in marks.items():
        meet = f"mark('{name}'); [until(other) for other in 'abcd']"
        write(repo, **{name: f"@pytest.mark.{mark}\ndef test_two(): {meet}\ndef test_one(): pass"})
    skips = "torch.cuda.device_count() == 8 or pytest.skip()"
    write(
        repo,
        e=f"@pytest.mark.devices(4)\ndef test_skips(): {skips}\n@pytest.mark.devices(16)\ndef test_more(): pass",
    )
    assert set(spread(repo, "--strict-markers").values()) == {"passed"}

    def widths(name):
        return [note["CUDA_VISIBLE_DEVICES"].count(",") + 1 for note in runs_of(repo, name)]

    assert [widths(name) for name in ("two", "one", "skips", "more")] == [
        [2] * 4,
        [1] * 4,
        [4, 8],
        [8],
    ]


def test_a_long_run_on_one_worker_suggests_sharing_and_so_does_init(repo, card):
    reports = "@pytest.hookimpl(wrapper=True)\ndef pytest_runtest_makereport():\n    report = yield\n    report.duration = 1\n    return report"
    repo.write("conftest.py", f"import pytest\n{reports}")
    write(
        repo,
        a="@pytest.mark.parametrize('n', range(8))\ndef test_it(n): torch.empty(int(os.environ['MB']))",
    )
    for megabytes, gains in (("100", len(os.sched_getaffinity(0)) > 1), ("60000", False)):
        spread(repo, env={"MB": megabytes})
        assert ("add -n auto" in repo.output) == gains
    repo.dispatch("init")
    assert "pack_by_memory = true" in (repo / "ci.toml").read_text()


BODIES = {
    "passes": "pass",
    "fails": "assert 0",
    "skips": "pytest.skip()",
    "xfails": "request.applymarker(pytest.mark.xfail); assert 0",
    "crashes": "os._exit(3)",
    "skips if short": "gpus.free_on_my_device() > 10 * GB or pytest.skip()",
    "fails unless short": "gpus.free_on_my_device() > 10 * GB or pytest.skip(); assert 0",
}


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", "4"))))
def test_the_outcomes_are_always_those_of_a_run_alone(repo, card, seed):
    chance, expected = random.Random(seed), {}
    framework = chance.choice(["torch.empty", "torch.empty", "jax.empty", "gpus.allocate"])
    for file in "abcde":
        source = ""
        for number in range(6):
            size = chance.choice([1, 1, 1, 2, 15, 35, 55, 100]) * GB
            kind = chance.choice([*BODIES, "passes", "passes", "passes"])
            source += f"def test_{number}(request):\n    held = {framework}({size})\n"
            source += f"    time.sleep({chance.uniform(0, 0.25)}); {BODIES[kind]}\n"
            if framework == "gpus.allocate":  # Nothing else would free it after a failure.
                source = source.replace(
                    f"({size})\n", f"({size}); request.addfinalizer(held.close)\n"
                )
            is_red = size > 80 * GB or kind in ("fails", "crashes", "fails unless short")
            status = "skipped" if kind in ("skips", "xfails") else "passed"
            expected[f"test_{file}.py::test_{number}"] = "failed" if is_red else status
        write(repo, **{file: source})
    for _ in range(2):
        assert spread(repo, "-n", chance.choice([3, 5]), status=1) == expected
        assert not any(case(repo, test).get("flaky") for test in expected)
