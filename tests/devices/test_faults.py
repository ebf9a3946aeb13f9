"""Vendor tools that fail, hang or tell too little, met through the command line."""

import os
import sys

import pytest

from ci_toolkit.runner.host.leases import Leases, release
from ci_toolkit.runner.scheduler import LeaseRequest
from tests.harness import alive, wait_until
from tests.runner.test_output import read_until
from tests.stand_ins import gpus

MISMATCH = "Driver/library version mismatch"
SHOW = "mark('seen', os.environ.get('CUDA_VISIBLE_DEVICES'))"


@pytest.fixture
def host(repo):
    repo.write("ci.toml", "[defaults]\ndevices = 1\nbusy_wait = 0.6")
    repo.register("a.py", SHOW, backend="cuda")
    return gpus.install(repo)


def start_stranger(repo, megabytes=9000):
    """A process that takes memory on GPU 0 and holds no lease."""
    code = f"import gpus, time; held = gpus.allocate({megabytes}); print('up', flush=True); time.sleep(120)"
    process = repo.start("-c", code, program=sys.executable)
    read_until(process, "up")
    return process


def tools_alive(host):
    calls = (host / "calls").read_text().splitlines()
    return [call for call in calls if alive(int(call.split()[1]))]


@pytest.mark.parametrize("faults", [["fail", ""], ["fail"], ["garbage"], ["partial"], "no tool"])
def test_a_run_whose_tool_lets_it_down_does_not_get_a_busy_device(repo, host, faults):
    repo.register("hold.py", "mark('up'); until('go')", suite="t", backend="cuda")
    repo.start("run", "t", env={"CUDA_VISIBLE_DEVICES": "0"})
    repo.wait_for("up")
    if faults == "no tool":
        (repo / "../tools/nvidia-smi").unlink()
    else:
        gpus.set_faults(repo, list=faults)
    repo.cli("run", "s", "--lease-timeout", "0.3", env={"CUDA_VISIBLE_DEVICES": "0"}, status=3)
    assert not (repo / "seen").exists()


@pytest.mark.parametrize("flags", [[], ["--devices", "0"]])
def test_a_failing_tool_is_reported_in_its_own_words(repo, host, flags):
    gpus.set_faults(repo, list=["fail"])
    output = repo.cli("run", "s", *flags, status=3)
    assert MISMATCH in output and "--allow-cpu" not in output
    assert MISMATCH in repo.cli("doctor", status=3)


def test_a_hanging_tool_is_reported_as_such_and_is_ended(repo, host):
    gpus.set_faults(repo, list=["hang"])
    quick = "from ci_toolkit.devices import discovery; discovery.DISCOVERY_LIMIT = 2\n"
    main = "from ci_toolkit.__main__ import main; main()"
    output = repo.cli("-c", quick + main, "run", "s", program=sys.executable, status=3)
    assert "`nvidia-smi -L` did not answer within 2 s" in output
    wait_until(lambda: not tools_alive(host), seconds=5)


def test_with_one_gpu_lost_the_healthy_ones_are_used(repo, host):
    gpus.install(repo, count=3, lost=[False, True, False])
    repo.write("ci.toml", "")
    assert len(repo.run("s")["a.py"]["devices"]) == 2
    (warning,) = repo.report()["warnings"]
    assert "Unable to determine the device handle" in warning and "healthy" in warning


@pytest.mark.parametrize(
    ("variable", "ids"),
    [
        ("CUDA_VISIBLE_DEVICES", "4,5"),
        ("CUDA_VISIBLE_DEVICES", "GPU-ffff"),
        ("CI_TOOLKIT_DEVICES", "0,2"),
    ],
)
def test_ids_that_discovery_contradicts_are_exit_3(repo, host, variable, ids):
    assert "this host has 2" in repo.cli("run", "s", "--allow-cpu", status=3, env={variable: ids})
    assert "this host lacks" in repo.cli("doctor", env={"CUDA_VISIBLE_DEVICES": ids}, status=3)
    assert not (repo / "seen").exists()


def test_without_a_tool_ids_are_taken_as_given(repo):
    repo.register("a.py", SHOW, backend="cuda")
    repo.run("s", env={"CUDA_VISIBLE_DEVICES": "4,5"})
    assert repo.wait_for("seen") == "4,5"


def test_ids_from_our_own_flag_count_in_bus_order_and_inherited_ones_are_left_alone(repo, host):
    repo.register("a.py", "mark('seen', os.environ.get('CUDA_DEVICE_ORDER'))", backend="cuda")
    repo.run("s", "--devices", "1")
    assert repo.wait_for("seen") == "PCI_BUS_ID"
    repo.run("s", env={"CUDA_VISIBLE_DEVICES": "1"})
    assert repo.wait_for("seen") == "None"


@pytest.mark.parametrize(
    ("faults", "config"),
    [(["fail", "garbage", ""], ""), (["slow 0.5", ""], ""), ([""], "jobs_per_device = 2")],
)
def test_the_memory_guard_outlasts_a_bad_query(repo, host, faults, config):
    start_stranger(repo)
    gpus.set_faults(repo, memory=faults)
    repo.write("ci.toml", f"[defaults]\ndevices = 1\nbusy_wait = 0.6\n{config}")
    repo.run("s", "--devices", "0", status=3)
    assert "set aside" in repo.report()["warnings"][0] and not (repo / "seen").exists()


def test_a_guard_that_could_not_work_says_so_and_works_again_later(repo, host):
    gpus.set_faults(repo, memory=["fail"])
    repo.register("a.py", "mark('up'); until('go')", backend="cuda", est=2)
    repo.register("b.py", backend="cuda")
    run = repo.start("run", "s", "--devices", "0", "--out", "out")
    repo.wait_for("up")
    start_stranger(repo)
    gpus.set_faults(repo)
    repo.write("go", "")
    assert run.wait(60) == 3 and repo.statuses() == {"a.py": "passed", "b.py": "error"}
    first, second = repo.report()["warnings"]
    assert "without the check of its memory" in first and MISMATCH in first
    assert "set aside" in second


def test_a_hanging_query_holds_up_no_other_job_and_is_not_left_behind(repo, host):
    gpus.set_faults(repo, memory=["hang"])
    repo.register("on_cpu.py", "mark('ran')", est=0.1, suite="t")
    run = repo.start("run", "s", "t", "--out", "out")
    repo.wait_for("ran")
    assert wait_until(lambda: tools_alive(host)) and not (repo / "seen").exists()
    run.terminate()
    assert run.wait(7) == 143
    wait_until(lambda: not tools_alive(host), seconds=5)


def test_a_sharers_memory_does_not_keep_the_second_file_out(repo, host):
    for name, other in ("ab", "ba"):
        body = f"import gpus; held = gpus.allocate(9000); mark('{name}'); until('{other}')"
        repo.register(f"{name}.py", body, backend="cuda")
    repo.write("ci.toml", "[defaults]\ndevices = 1\njobs_per_device = 2")
    repo.run("s", "--devices", "0")
    assert repo.report()["warnings"] == []


@pytest.mark.parametrize(
    ("each", "words"),
    [
        ({"idle_mb": [9000], "name": "NVIDIA GH200 480GB"}, "but no process"),
        ({"silent": [True]}, "no figure was given"),
    ],
)
def test_memory_that_no_process_uses_or_that_is_not_told_fails_no_file(repo, host, each, words):
    gpus.install(repo, count=1, **each)
    repo.register("b.py", backend="cuda")
    repo.run("s")
    (warning,) = repo.report()["warnings"]
    assert words in warning


@pytest.mark.parametrize(
    ("backend", "hidden"),
    [
        ("amd", {"ROCR_VISIBLE_DEVICES=", "HIP_VISIBLE_DEVICES="}),
        ("xpu", {"ZE_AFFINITY_MASK=255", "ONEAPI_DEVICE_SELECTOR=!*:gpu"}),
        ("tpu", {"JAX_PLATFORMS=cpu", "PJRT_DEVICE=CPU"}),
    ],
)
def test_setup_sees_no_device_and_the_tests_do(repo, backend, hidden):
    repo.register("a.py", "os.system('env')", backend=backend)
    repo.write("ci.toml", "[defaults]\nsetup = ['env > seen']")
    repo.run("s", "--devices", "0")
    assert hidden <= set(repo.wait_for("seen").splitlines())
    assert not hidden & set(repo.log("a.py").splitlines())


def test_a_full_card_whose_process_a_container_cannot_see_is_set_aside(repo, host):
    gpus.install(repo, count=1, idle_mb=[79_000])
    repo.run("s", status=3)
    assert "set aside" in repo.report()["warnings"][0] and not (repo / "seen").exists()


def test_init_does_not_take_a_failing_tool_for_a_host_with_no_device(repo, host):
    gpus.set_faults(repo, list=["fail"])
    output = repo.cli("init")
    assert MISMATCH in output and "this host has none" not in output


def test_a_lane_taken_out_of_its_container_asks_for_the_same_kind_of_device(repo):
    repo.write(
        "test_a.py", "import os\ndef test_a(): assert os.environ['TPU_VISIBLE_CHIPS'] == '1'"
    )
    repo.write("ci.toml", "[containers.tpu]\n[lanes.l]\ncontainer = 'tpu'\ndevices = 1")
    results = repo.run("l", "--container=", command="lane", env={"TPU_VISIBLE_CHIPS": "1"})
    assert results["l"]["devices"] == ["1"]


def test_a_seat_that_was_given_back_is_free_though_a_starting_process_has_a_copy(tmp_path):
    leases, request = Leases({"CI_TOOLKIT_LEASE_DIR": str(tmp_path)}), LeaseRequest("gpu", 2)
    first = leases.acquire([request])
    copies = list(map(os.dup, first))
    leases.give_back(first)
    second = leases.acquire([request])
    assert not leases.has_sharer(request)
    release([*copies, *second])
