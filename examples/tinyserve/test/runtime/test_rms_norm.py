import unittest

from tensors import random_matrix
from tinyserve.kernels import dot, rms_norm

from ci_toolkit import register_cuda_ci

register_cuda_ci(2, "runtime-1gpu")


class TestRmsNorm(unittest.TestCase):
    def test_rows_have_unit_mean_square(self):
        for row in map(rms_norm, random_matrix(256, 512, seed=3)):
            self.assertAlmostEqual(dot(row, row) / len(row), 1.0, places=6)


if __name__ == "__main__":
    unittest.main()
