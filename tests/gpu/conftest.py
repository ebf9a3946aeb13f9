"""Each test here runs on a real NVIDIA card, and against the stand-in where that can serve."""

import os
import shutil
import subprocess
from typing import NamedTuple

import pytest

from tests.stand_ins import gpus

#: The tests' files import this as `card`. Sizes are in megabytes.
REAL = """
import os
def take(megabytes):
    import torch
    return torch.ones(int(megabytes) * 2**20, dtype=torch.uint8, device="cuda")
def fail_an_assert():
    import torch
    values, index = take(1), torch.tensor([2**30], device="cuda")
    values[index]
def hang():
    import torch
    torch.cuda._sleep(10**13)
def compute_with_jax():
    import jax.numpy
    assert jax.numpy.ones(8).sum() == 8
def lose():
    # The driver reads this, and os.environ does not show it, so nobody has asked for the CPU.
    os.putenv("CUDA_VISIBLE_DEVICES", "99")
"""
STAND_IN = """
import os, time
def take(megabytes):
    import torch
    return torch.empty(int(megabytes))
def fail_an_assert():
    import torch
    torch.cuda.launch_faulty_kernel()
def hang():
    import torch
    take(1)
    time.sleep(600)
def compute_with_jax():
    import jax
    jax.devices()[0]
def lose():
    os.environ["STAND_IN_CPU_BUILDS"] = "torch jax"
"""


class Card(NamedTuple):
    repo: object
    is_real: bool
    id: str

    def megabytes(self, field):
        query = f"--query-gpu=memory.{field}", "--format=csv,noheader,nounits"
        return int(self.repo.cli(*query, program="nvidia-smi").splitlines()[int(self.id)])


def has_a_card():
    listed = shutil.which("nvidia-smi") and subprocess.run(
        ["nvidia-smi", "-L"], capture_output=True
    )
    return bool(listed) and listed.stdout.startswith(b"GPU")


@pytest.fixture(params=["real", "stand-in"])
def card(request, repo):
    """The repository's runs get one card: the first that this process may use."""
    id = "0"
    if request.param == "stand-in":
        gpus.install(repo, count=1)
    elif has_a_card():
        # The host's own leases keep these tests and other runs off each other's card.
        del repo.env["CI_TOOLKIT_LEASE_DIR"]
        first = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[0]
        id = first if first.isdigit() else id
    else:
        pytest.skip("no NVIDIA card")
    repo.env["CI_TOOLKIT_DEVICES"] = id
    repo.write("card.py", REAL if request.param == "real" else STAND_IN)
    return Card(repo, request.param == "real", id)
