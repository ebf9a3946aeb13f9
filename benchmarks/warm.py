"""Warm start against cold, with torch on the CPU."""

from pathlib import Path

from benchmarks.harness import Rows, toolkit
from benchmarks.overhead import write

SOURCE = """import unittest, torch
class Test(unittest.TestCase):
    def test_it(self): self.assertEqual((torch.ones(8, 8) @ torch.ones(8, 8)).sum(), 512)
if __name__ == "__main__": unittest.main()
"""


def measure(scratch: Path) -> Rows:
    folder = write(scratch / "torch", 50, SOURCE)
    toolkit(folder, "test_00000.py", devices=1)  # Fills the page cache.
    cold = toolkit(folder, "s", devices=1).seconds
    warm = toolkit(folder, "s", "--preload", "torch", devices=1).seconds
    fast = toolkit(folder, "s", "--preload", "torch", "--fast-exit", devices=1).seconds
    figure = f"warm {cold / warm:.1f}x faster, with `fast_exit` {cold / fast:.1f}x"
    yield f"50 small torch files on one slot (cold {cold:.0f} s)", figure
