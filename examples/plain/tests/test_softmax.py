import pytest
from kernels import softmax


@pytest.mark.parametrize("size", [1, 2, 16, 128, 512, 1024])
def test_sums_to_one(size):
    assert sum(softmax(range(size))) == pytest.approx(1)
