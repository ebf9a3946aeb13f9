"""Backends that the toolkit does not know, and the ports of torchrun."""

import os

import pytest

from tests.harness import need

SHOW = "print(*(f'{k}={v}' for k, v in os.environ.items() if 'VISIBLE' in k))"


def test_an_unknown_backend_gets_a_warning_until_the_config_says_what_it_is_like(repo):
    repo.register("a.py", SHOW, backend="hcu")
    repo.write("ci.toml", "[defaults]\ndevices = 1")
    repo.run("s", "--devices", "2,3")
    assert "[backends.hcu] like" in repo.report()["warnings"][0]
    repo.write("ci.toml", "[defaults]\ndevices = 1\n[backends.hcu]\nlike = 'rocm'")
    result = repo.run("s", env={"HIP_VISIBLE_DEVICES": "2,3"})["a.py"]
    assert (result["backend"], result["devices"], repo.report()["warnings"]) == ("hcu", ["2"], [])
    assert "HIP_VISIBLE_DEVICES=2" in repo.log("a.py").split()
    repo.write("ci.toml", "[backends.hcu]\nlike = 'rcom'")
    assert "ci.toml:2" in repo.dispatch("run", "s", status=2)


def test_lanes_and_containers_follow_the_backend_that_it_is_like(repo):
    repo.write(
        "test_a.py", "import os\ndef test_a(): assert os.environ['HIP_VISIBLE_DEVICES'] in '23'"
    )
    lanes = "[lanes.l]\nspread = true\nbackend = 'hcu'\n[lanes.c]\ncontainer = 'hcu'\ndevices = 1"
    repo.write("ci.toml", f"[backends.hcu]\nlike = 'rocm'\n[containers.hcu]\nimage = 'i'\n{lanes}")
    repo.run("l", "--devices", "2,3", command="lane")
    plan = repo.dispatch("lane", "c", "--devices", "2", "--dry-run")
    assert "--device /dev/kfd" in plan and "hcu devices: 2" in plan


@pytest.mark.parametrize(
    ("env", "expected"),
    [({}, "True"), ({"PET_MASTER_ADDR": "head", "PET_MASTER_PORT": "23456"}, "False")],
)
def test_torchrun_gets_the_jobs_port_unless_it_meets_other_hosts(repo, env, expected):
    repo.register("a.py", "print(os.environ['PET_MASTER_PORT'] == os.environ['MASTER_PORT'])")
    repo.run("s", env=env)
    assert repo.log("a.py").strip() == expected


def test_a_rank_of_torchrun_stops_at_once_and_its_advice_works(repo):
    need(os.path.exists(f"{repo.env['PATH'].partition(':')[0]}/torchrun"), "torch")
    meets = "import os\ndef test_a():\n    assert os.environ['WORLD_SIZE'] == '2'\n    assert os.environ['RANK'] != os.environ.get('BREAK')"
    repo.write("test_a.py", meets)
    rank = {"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": "2"}
    assert "exec torchrun" in repo.cli("pytest", "--devices", "0,1", env=rank, status=2)
    repo.write("ranks.sh", '#!/bin/sh\nexec torchrun --nproc-per-node 2 "$@"', executable=True)
    repo.write("ci.toml", "[lanes.l]\ndevices = 2\npython = './ranks.sh'")
    assert repo.run("l", "--devices", "0,1", command="lane")["l"]["counts"]["passed"] == 2
    repo.run("l", "--devices", "0,1", command="lane", env={"BREAK": "1"}, status=1)
