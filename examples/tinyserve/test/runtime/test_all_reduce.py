import unittest

from tinyserve.serving import all_reduce

from ci_toolkit import register_cuda_ci

register_cuda_ci(est_time=1, suite="runtime-2gpu")


class TestAllReduce(unittest.TestCase):
    def test_adds_each_position(self):
        self.assertEqual(all_reduce([[1, 2], [10, 20]]), [11, 22])


if __name__ == "__main__":
    unittest.main()
