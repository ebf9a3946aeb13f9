from tinyserve.serving import top_p

from ci_toolkit import register_cpu_ci, register_cuda_ci

register_cuda_ci(est_time=2, suite="runtime-1gpu")
register_cpu_ci(est_time=30, suite="unit-cpu")


def test_a_dominant_token_stands_alone():
    assert top_p([0.0, 9.0, 0.0], 0.9) == [1]


def test_equal_tokens_fill_the_mass():
    assert len(top_p([1.0] * 8, 0.5)) == 4
