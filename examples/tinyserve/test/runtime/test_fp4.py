from tinyserve import kernels

from ci_toolkit import register_cuda_ci

register_cuda_ci(est_time=5, suite="runtime-1gpu", disabled="the fp4 kernel is not written yet")


def test_fp4_has_sixteen_levels():
    assert len(set(kernels.quantize_fp4(range(-100, 100))[0])) <= 16
