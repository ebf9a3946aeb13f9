import pytest
from tensors import random_matrix
from tinyserve.kernels import matvec
from tinyserve.serving import sharded_matvec

from ci_toolkit import register_cuda_ci

register_cuda_ci(est_time=3, suite="runtime-2gpu")


def test_two_ranks_give_the_result_of_one():
    *matrix, vector = random_matrix(257, 512, seed=5)
    assert sharded_matvec(matrix, vector, ranks=2) == pytest.approx(matvec(matrix, vector))
