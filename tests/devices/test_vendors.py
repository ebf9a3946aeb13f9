"""Each vendor's rules. Tools and device trees are stand-ins in the form that vendors document."""

import os
import re
from functools import partial

import pytest

from ci_toolkit.config import load_config
from ci_toolkit.devices import discovery, find_pool, vendor_of
from ci_toolkit.model.job import Pool, Step
from ci_toolkit.services.containers.steps import ContainerRunner
from tests.stand_ins.nvidia import NVIDIA_SMI


@pytest.fixture(autouse=True)
def no_real_vendor_tool(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", f"{tmp_path / 'tools'}{os.pathsep}{os.environ['PATH']}")
    (tmp_path / "tools").mkdir()
    for tool in ("nvidia-smi", "xpu-smi"):
        (tmp_path / "tools" / tool).write_text("#!/bin/sh\nexit 0\n")
        (tmp_path / "tools" / tool).chmod(0o755)


def ids(pool):
    return [device.id for device in pool.devices]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("0,2,-1,1", ["0", "2"]),
        ("-1", []),
        ("", []),
        ("NoDevFiles", []),
        (" 3, 3,1", ["3", "1"]),
        ("GPU-aa,MIG-GPU-bb/1/0", ["GPU-aa", "MIG-GPU-bb/1/0"]),
    ],
)
def test_nvidia_ids_are_read_as_cuda_reads_them(value, expected):
    assert ids(find_pool("cuda", None, {"CUDA_VISIBLE_DEVICES": value})) == expected


def test_a_device_has_one_lease_whatever_it_is_called(repo, monkeypatch):
    repo.tool("nvidia-smi", NVIDIA_SMI)
    monkeypatch.chdir(repo.root)
    assert {find_pool("cuda", name, {}).devices[0].key for name in ("1", "GPU-b")} == {"GPU-bb22"}
    repo.write(
        "mig",
        b"  MIG 3g.40gb  Device  0: (UUID: MIG-c3)\n  MIG 3g.40gb  Device  1: (UUID: MIG-d4)\n",
    )
    assert ids(find_pool("cuda", None, {})) == ["0", "MIG-c3", "MIG-d4"]


def test_a_hung_vendor_tool_is_given_up_on(repo, monkeypatch):
    repo.tool("nvidia-smi", "#!/bin/sh\nsleep 120")
    monkeypatch.setattr(discovery, "DISCOVERY_LIMIT", 0.2)
    assert ids(find_pool("cuda", None, {})) == []


@pytest.mark.parametrize(
    ("backend", "inherited", "held", "expected"),
    [
        ("amd", {}, ["1"], {"HIP_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "1"}),
        ("rocm", {"ROCR_VISIBLE_DEVICES": "4,5"}, ["5"], {"ROCR_VISIBLE_DEVICES": "5"}),
        ("amd", {"ROCR_VISIBLE_DEVICES": "4,5", "HIP_VISIBLE_DEVICES": "0,1"}, ["1"], {"HIP_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "1"}),
        ("amd", {"CUDA_VISIBLE_DEVICES": "0,1"}, ["1"], {"HIP_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "1"}),
        ("amd", {}, [], {"ROCR_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}),
        ("npu", {}, ["10", "2"], {"ASCEND_RT_VISIBLE_DEVICES": "2,10"}),
        ("xpu", {"ONEAPI_DEVICE_SELECTOR": "x"}, ["2", "3"], {"ZE_AFFINITY_MASK": "2,3", "ONEAPI_DEVICE_SELECTOR": "level_zero:0,1"}),
        ("tpu", {}, ["0", "1", "2", "3"], {}),
        ("musa", {}, ["1"], {"MUSA_VISIBLE_DEVICES": "1"}),
        ("mlx", {}, ["0"], {}),
    ],
)  # fmt: skip
def test_a_job_sees_only_its_own_devices(backend, inherited, held, expected):
    assert (
        vendor_of(backend).job_environment(held, Pool(backend, (), on_host=4), inherited)
        == expected
    )


def test_part_of_a_tpu_host_gets_bounds():
    env = vendor_of("tpu").job_environment(["2", "3"], Pool("tpu", (), on_host=4), {})
    assert (env["TPU_VISIBLE_CHIPS"], env["TPU_CHIPS_PER_HOST_BOUNDS"]) == ("2,3", "1,2,1")
    assert (env["TPU_HOST_BOUNDS"], env["ALLOW_MULTIPLE_LIBTPU_LOAD"]) == ("1,1,1", "true")


def test_hip_ids_are_leased_through_the_rocr_mask():
    layered = find_pool("amd", None, {"ROCR_VISIBLE_DEVICES": "44,45", "HIP_VISIBLE_DEVICES": "1"})
    assert layered.devices[0].key == find_pool("rocm", "45", {}).devices[0].key


def test_devices_are_discovered_from_their_nodes(repo):
    for node in (
        "davinci3",
        "davinci10",
        "davinci_manager",
        "vfio/0",
        "vfio/vfio",
        "dri/renderD129",
    ):
        repo.write(f"dev/{node}", "")
    for n, facts in enumerate(
        ["0\ndrm_render_minor 0", "8\ndrm_render_minor 128", "8\ndrm_render_minor 129"]
    ):
        repo.write(f"sys/class/kfd/kfd/topology/nodes/{n}/properties", f"simd_count {facts}\n")
    repo.write("sys/class/drm/renderD129/device/mem_info_vram_used", f"{3 * 2**20}\n")
    assert [(d.id, d.key) for d in discovery.ascend(repo.root)] == [
        ("0", "davinci3"),
        ("1", "davinci10"),
    ]
    assert [d.key for d in discovery.tpu(repo.root)] == ["vfio/0"]
    assert [(d.id, d.key) for d in discovery.amd(repo.root)] == [("0", "renderD129")]
    assert discovery.amd_memory(repo.root) == {"renderD129": 3}
    repo.tool(
        "xpu-smi",
        """#!/bin/sh\necho '{"device_list": [{"device_id": 0, "uuid": "u", "device_type": "GPU"}]}'""",
    )
    assert [(d.id, d.key) for d in discovery.intel()] == [("0", "u")]


def pci_function(repo, group, address, vendor="0x1ae0", device="0x0063"):
    repo.write(f"dev/vfio/{group}", "")
    for name, value in (("vendor", vendor), ("device", device)):
        repo.write(f"sys/kernel/iommu_groups/{group}/devices/{address}/{name}", f"{value}\n")


@pytest.mark.parametrize(("device", "chips"), [("0x0076", 4), ("0x0063", 8)], ids=["7x", "v5e"])
def test_tpu_chips_are_counted_once_and_other_vfio_devices_not_at_all(repo, device, chips):
    for group in range(8):
        pci_function(repo, group, f"0000:0{group // 2}:00.{group % 2}", device=device)
    pci_function(repo, 8, "0000:09:00.0", vendor="0x15b3")
    assert [d.id for d in discovery.tpu(repo.root)] == [str(n) for n in range(chips)]


def test_the_tpu_preset_gives_a_v4_host_its_chips(repo, monkeypatch):
    for n in range(4):
        repo.write(f"dev/accel{n}", "")
    monkeypatch.setattr(discovery, "tpu_nodes", partial(discovery.tpu_nodes, repo.root))
    repo.write("ci.toml", "[containers.tpu]\nimage = 'i'")
    container = load_config(repo.root).settings.containers["tpu"]
    runner = ContainerRunner("tpu", container, repo.root, None, on_cpu=False)
    step = Step(name="", argv=(), cwd=str(repo.root), timeout=1, pool="tpu")
    shown = runner.around(step, (), 1).shown
    assert re.findall(r"--device (\S+)", shown) == [f"/dev/accel{n}" for n in range(4)]


def test_discovered_gpus_are_handed_out_in_bus_order_once_their_memory_is_free(repo):
    repo.tool("nvidia-smi", NVIDIA_SMI)
    repo.write("memory", "GPU-aa11, 70000\nGPU-bb22, 1\n")
    repo.write("next-memory", "GPU-aa11, 1\nGPU-bb22, 1\n")
    repo.register("a.py", "assert os.environ['CUDA_DEVICE_ORDER'] == 'PCI_BUS_ID'", backend="cuda")
    assert repo.run("s")["a.py"]["devices"] == ["0", "1"]
    assert "device 0 has 70000 MB in use; waiting" in repo.output


def test_a_device_that_stays_full_is_set_aside(repo):
    repo.tool("nvidia-smi", NVIDIA_SMI)
    repo.write("memory", "GPU-aa11, 70000\nGPU-bb22, 1\n")
    repo.register("wide.py", backend="cuda", suite="two", est=9)
    for name in "ab":
        repo.register(f"{name}.py", backend="cuda")
    repo.write("ci.toml", "[defaults]\ndevices = 1\nbusy_wait = 0.5\n[suites.two]\ndevices = 2")
    results = repo.run("s", "two", status=3)
    assert repo.statuses() == {"a.py": "passed", "b.py": "passed", "wide.py": "error"}
    assert results["a.py"]["devices"] == results["b.py"]["devices"] == ["1"]
    assert "set aside" in repo.report()["warnings"][0]
