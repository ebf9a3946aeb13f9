import pytest
from kernels import dot


@pytest.mark.parametrize("size", [0, 1, 64, 1024])
def test_counts_ones(size):
    assert dot([1] * size, [1] * size) == size
