import unittest

from tinyserve.kernels import softmax

from ci_toolkit import register_cuda_ci

register_cuda_ci(est_time=1, suite="runtime-1gpu")


class TestSoftmax(unittest.TestCase):
    def test_sums_to_one(self):
        self.assertAlmostEqual(sum(softmax([0.5, -2.0, 3.0])), 1.0)

    def test_large_scores_do_not_overflow(self):
        self.assertEqual(softmax([1e6, 1e6]), [0.5, 0.5])


if __name__ == "__main__":
    unittest.main()
