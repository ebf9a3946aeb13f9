"""From `init` to better parts, on a stand-in GPU and on a laptop."""

import json
import shutil

import pytest

from ci_toolkit.est_time import Samples, estimate
from ci_toolkit.model.config import EstTimes
from ci_toolkit.model.registration import Registration
from ci_toolkit.parsers import Timing
from tests.stand_ins import gpus

#: `a` takes longer than the three others together, but only `b` is slowed by sharing.
BODY = """
import gpus
held = gpus.allocate(1000)
time.sleep(0.6)
time.sleep({alone} + {slowed} * (gpus.used_on_my_device() > 1500))
"""


def estimates(repo):
    return {r["file"]: r["est_time"] for r in json.loads(repo.dispatch("list", "--json"))}


def test_three_runs_with_the_config_of_init_give_even_parts_from_every_source(repo):
    gpus.install(repo, count=1)
    for name, est, alone, slowed in (("a", 100, 3.3, 0), ("b", 400, 0, 3), ("c", 90, 0, 0), ("d", 80, 0, 0)):  # fmt: skip
        body = BODY.format(alone=alone, slowed=slowed)
        repo.register(f"{name}.py", body, suite="unit-1gpu", est=est, backend="cuda")
    assert "share a GPU" in repo.cli("init")
    config = (repo / "ci.toml").read_text()
    repo.write("ci.toml", config.replace("devices = 1", "devices = 1\nmax_sharers = 4"))
    repo.commit()
    for n in range(3):
        repo.write(f"../{n}.log", repo.cli("run", "unit-1gpu", "--out", f"../run{n}"))
        if n == 1:
            assert "no file has more than 2 passing run(s)" in repo.cli(
                "update-est-times", "--local"
            )
    assert repo.results("../run2")["b.py"]["duration_s"] > 3.5
    forms = ("../run{}", "../run{}/junit.xml", "../{}.log")
    for source in (["--local"], *(["--from", *map(form.format, range(3))] for form in forms)):
        repo.git("checkout", ".")
        repo.cli("update-est-times", *source)
        now = estimates(repo)
        assert 4 <= now.pop("a.py") <= 6 and set(now.values()) <= {1, 2}, source
    parts = repo.json("plan", "unit-1gpu", "--parts", "2")["parts"]
    assert ["a.py"] in [part["files"] for part in parts]


def test_runs_on_a_laptop_change_only_the_estimate_for_the_cpu(repo):
    repo.register("gpu.py", est=900, backend="cuda")
    repo.register("both.py", "from ci_toolkit import register_cpu_ci\nregister_cpu_ci(50, 't')", est=900, backend="cuda")  # fmt: skip
    repo.write("lane/test_a.py", "def test_a(): pass")
    repo.write("lane/times.json", '{"test_a.py": 900}')
    repo.write(
        "ci.toml",
        "[lanes.l]\ncwd = 'lane'\ndevices = 1\nallow_cpu = true\ndurations = 'times.json'",
    )
    repo.write("s.log", repo.cli("run", "s", "--allow-cpu", "--out", "out"))
    assert "stays as it is" in repo.cli("lane", "l", "--store-durations", "--out", "out2")
    for source in (["--local"], ["--from", "out", "out2"], ["--from", "out/junit.xml"], ["--from", "s.log"]):  # fmt: skip
        output = repo.dispatch("update-est-times", "--min-samples", "1", "--dry-run", *source)
        assert "+register_cpu_ci(1, 't')" in output and "1 file(s) would be" in output
        assert "register_cuda_ci" not in output and "gpu.py: it ran on the CPU" in output
    shutil.rmtree(repo / ".ci-toolkit")
    assert "Nothing was learnt: no timing" in repo.dispatch("update-est-times", "--local")


@pytest.mark.parametrize(
    ("times", "beside", "expected"),
    [
        ("10 10 10 s40 s40", "", 10),
        ("10 s40 s40", "", 10),
        ("90 s20 s20", "", 20),
        ("10" + " s30" * 10 + " s90" * 10, "", 30),
        ("s300 s300 s300", "10 s30 s30", 100),
        ("s300 s300 s300", "", 50),
        ("s900 s900 s900", "", 900),
        ("s5 s5 s5", "", 5),
    ],
)
def test_an_estimate_is_the_time_alone(times, beside, expected):
    """Times are oldest first, and an s marks one that shared."""
    samples = Samples(Registration(file, 1, "cuda", "s", 50) for file in ("a.py", "b.py"))
    for file, listed in (("a.py", times), ("b.py", beside)):
        for at, text in enumerate(listed.split(), 1):
            status = "shared" if text[0] == "s" else "passed"
            samples.add(Timing(file, float(text.lstrip("s")), status=status, at=at))
    assert estimate(samples, EstTimes())[0].new == expected
