import pytest
from tensors import random_matrix
from tinyserve.kernels import attention, streaming_attention

from ci_toolkit import register_cuda_ci

register_cuda_ci(est_time=4, suite="runtime-1gpu")


@pytest.mark.parametrize("length", [1, 64, 4096])
def test_streaming_attention_matches_the_reference(length):
    (query,) = random_matrix(1, 64, seed=0)
    keys, values = random_matrix(length, 64, seed=1), random_matrix(length, 64, seed=2)
    assert streaming_attention(query, keys, values) == pytest.approx(attention(query, keys, values))
