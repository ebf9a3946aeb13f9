from tinyserve.serving import batches

from ci_toolkit import register_cpu_ci

register_cpu_ci(est_time=1, suite="unit-cpu")


def test_no_batch_exceeds_the_budget():
    assert batches([5, 4, 3, 8, 1], budget=9) == [[5, 4], [3], [8, 1]]


def test_an_oversized_request_runs_alone():
    assert batches([20, 1], budget=9) == [[20], [1]]
