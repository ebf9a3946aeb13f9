import sys

import pytest
from tensors import random_matrix
from tinyserve.kernels import quantize

from ci_toolkit import register_cuda_ci

register_cuda_ci(
    est_time=3,
    suite="runtime-1gpu",
    disabled_on_runners=["t4-*"],
    disabled_on_runners_reason="no int8 kernel for this card",
)


def test_int8_is_within_half_a_step():
    for row in random_matrix(64, 1024, seed=4):
        levels, scale = quantize(row)
        assert [level * scale for level in levels] == pytest.approx(row, abs=scale / 2)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__, "-q"]))
