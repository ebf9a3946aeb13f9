"""Ordinary lanes, spread lanes and `ci-toolkit pytest` read the same things in the same way."""

import pytest

from tests.stand_ins import gpus

TESTS = "import pytest\ndef test_a(): pass\n@pytest.mark.slow\ndef test_b(): pass"
SPREAD = pytest.mark.parametrize("spread", ["false", "true"])


@pytest.mark.parametrize(
    ("command", "keys", "is_narrowed"),
    [
        (["pytest"], "", False),
        (["lane", "l"], "", False),
        (["lane", "l"], "spread = true", False),
        (["lane", "l"], "markers = 'slow'", True),
        (["lane", "l"], "markers = 'slow'\nspread = true", True),
    ],
)
def test_dash_m_narrows_only_where_it_replaces_the_lanes_markers(repo, command, keys, is_narrowed):
    repo.write("test_a.py", TESTS)
    repo.write("ci.toml", f"[lanes.l]\n{keys}")
    repo.cli(*command, "--out", "out", "--", "-m", "not slow", env={"CI_TOOLKIT_JOBS": "1"})
    assert repo.report()["narrowed"] == is_narrowed


@SPREAD
def test_a_lane_that_names_no_backend_takes_the_hosts(repo, spread):
    repo.write(
        "test_a.py", "import os\ndef test_a(): assert os.environ['ROCR_VISIBLE_DEVICES'] == '3'"
    )
    repo.write("ci.toml", f"[lanes.l]\ndevices = 1\nspread = {spread}")
    (result,) = repo.run("l", command="lane", env={"ROCR_VISIBLE_DEVICES": "3"}).values()
    assert (result["backend"], result["devices"]) == ("amd", ["3"])


@SPREAD
def test_a_failing_vendor_tool_stops_a_lane_unless_it_may_use_the_cpu(repo, spread):
    gpus.install(repo, count=1)
    gpus.set_faults(repo, list=["fail"])
    repo.write("test_a.py", "def test_a(): pass")
    repo.write("ci.toml", f"[lanes.l]\ndevices = 1\nspread = {spread}")
    assert "Repair the driver" in repo.cli("lane", "l", status=3)
    assert "warning: `nvidia-smi" in repo.cli("lane", "l", "--allow-cpu")


def test_a_local_run_imports_nothing_of_the_slurm_driver(repo):
    repo.write("test_a.py", "def test_a(): pass")
    code = "import sys; from ci_toolkit.cli import dispatch; assert not dispatch(['pytest', '--jobs=1']); print(*sys.modules)"  # fmt: skip
    loaded = repo.cli("-c", code, program="python").splitlines()[-1].split()
    assert [name for name in loaded if "slurm" in name] == ["ci_toolkit.services.slurm"]
