"""`doctor --try`, with frameworks that are stand-ins."""

import pytest

from tests.stand_ins import gpus

TORCH = """
import os, types
ids = [int(id) for id in os.environ["CUDA_VISIBLE_DEVICES"].split(",")]
ids = {ids}
cuda = types.SimpleNamespace(
    is_available=lambda: bool(ids),
    device_count=lambda: len(ids),
    get_device_properties=lambda n: types.SimpleNamespace(uuid=f"{{ids[n]:04x}}aa"),
)
class ones:
    def __init__(self, size, device): {start}
    def __add__(self, other): return self
    def item(self): return 2
"""
JAX = """
import types
cores = [types.SimpleNamespace(platform="tpu", id=n, coords={coords}) for n in range(2)]
def devices(): return cores
class device_put:
    def __init__(self, value, device): pass
    def __add__(self, other): return self
    def block_until_ready(self): pass
"""


@pytest.fixture
def project(repo):
    """The suite has an interpreter of its own, which finds only the project's modules."""
    repo.write("python", '#!/bin/sh\nexec python -S "$@"', executable=True)
    repo.write("ci.toml", "[defaults]\npython = './python'")
    return repo


@pytest.mark.parametrize(
    ("ids", "start", "status", "words"),
    [
        ("ids", "pass", 0, "torch sees just this device"),
        ("[1 - ids[0]]", "pass", 3, "torch sees another device"),
        ("[0, 1]", "pass", 3, "torch sees 2 devices"),
        ("[]", "pass", 3, "torch sees 0 devices"),
        ("ids", "raise RuntimeError('no kernel image')", 3, "no kernel image"),
        ("ids", "os.abort()", 3, "SIGABRT"),
    ],
)
def test_each_device_must_be_the_one_that_torch_sees(project, ids, start, status, words):
    gpus.install(project)
    project.register("a.py", backend="cuda")
    project.write("torch.py", TORCH.format(ids=ids, start=start))
    output = project.cli("doctor", "--try", status=status, env={"STAND_IN_CPU_BUILDS": "jax"})
    assert output.count(words) == 2


@pytest.mark.parametrize(("coords", "status"), [("(0, 0)", 0), ("(n, 0)", 3)])
def test_the_cores_of_one_tpu_chip_are_one_device(project, coords, status):
    project.register("a.py", backend="tpu")
    project.write("jax.py", JAX.format(coords=coords))
    output = project.cli("doctor", "--try", env={"TPU_VISIBLE_CHIPS": "0"}, status=status)
    assert ("jax sees 2 devices" if status else "jax sees one device") in output


def test_a_trial_that_could_not_be_made_is_not_called_good(project):
    assert "there is no device to try" in project.cli("doctor", "--try", status=3)
    gpus.install(project, count=1)
    project.register("a.py", backend="cuda")
    del project.env["PYTHONPATH"]  # It has the stand-in frameworks.
    assert "has neither torch nor JAX" in project.cli("doctor", "--try")
