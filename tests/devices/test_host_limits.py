import os

import pytest

from ci_toolkit.devices.host_limits import available_mb, cpu_count

MB = 2**20
V2 = "30 1 0:26 {top} /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n"
V1 = "".join(
    f"31 1 0:27 {{top}} /sys/fs/cgroup/{name} rw - cgroup cgroup rw,{name}\n"
    for name in ("cpu,cpuacct", "memory")
)
NEW = {"cpu.max": "50000 100000", "memory.max": 300 * MB, "memory.current": 250 * MB, "memory.stat": f"inactive_file {50 * MB}"}  # fmt: skip
NONE = {
    "cpu.max": "max 100000",
    "memory.max": "max",
    "cpu.cfs_quota_us": -1,
    "cpu.cfs_period_us": 100,
}
OLD = {
    "cpu,cpuacct/{}cpu.cfs_quota_us": 100_000,
    "cpu,cpuacct/{}cpu.cfs_period_us": 100_000,
    "memory/{}memory.limit_in_bytes": 300 * MB,
    "memory/{}memory.usage_in_bytes": 250 * MB,
    "memory/{}memory.stat": f"total_inactive_file {50 * MB}",
}
IN_V1 = "4:cpu,cpuacct:{0}\n3:memory:{0}\n"


def under(folder, files):
    return {(n.format(folder) if "{}" in n else folder + n): text for n, text in files.items()}


@pytest.mark.parametrize(
    ("own", "mounts", "files"),
    [
        ("0::/\n", V2.format(top="/"), NEW),
        ("0::/slurm/job/step\n", V2.format(top="/"), under("slurm/job/", NEW) | under("slurm/job/step/", NONE)),
        (IN_V1.format("/slurm/job/step"), V1.format(top="/"), under("slurm/job/", OLD)),
        (IN_V1.format("/docker/abc"), V1.format(top="/docker/abc"), under("", OLD)),
    ],
    ids=["a container", "Slurm", "Slurm on v1", "a container on v1"],
)  # fmt: skip
def test_the_limits_of_our_own_cgroup_and_of_those_above_it_count(repo, own, mounts, files):
    repo.write("proc/self/cgroup", own)
    repo.write("proc/self/mountinfo", f"20 1 8:1 / / rw - ext4 /dev/sda1 rw\n{mounts}")
    for name, text in files.items():
        repo.write(f"sys/fs/cgroup/{name}", f"{text}\n")
    assert (cpu_count(repo.root), available_mb(repo.root)) == (1, 100)


def test_with_no_cgroup_the_host_counts(repo):
    assert cpu_count(repo.root) == len(os.sched_getaffinity(0)) and available_mb(repo.root) > 100
