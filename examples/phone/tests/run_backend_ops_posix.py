import pytest
from utils import run


@pytest.mark.parametrize("op", ["MUL_MAT", "SOFT_MAX"])
def test_backend_op(op):
    assert run("test-backend-ops", op).strip() == op
