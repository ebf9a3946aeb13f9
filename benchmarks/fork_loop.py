"""`python fork_loop.py WIDTH`: the least that a fork for each file can cost. It checks nothing."""

import gc
import io
import os
import sys
import unittest
from pathlib import Path

import ci_toolkit  # noqa: F401  (every file imports it)

unittest.main(
    type(sys)("rehearsal"), argv=[""], testRunner=unittest.TextTestRunner(io.StringIO()), exit=False
)
gc.freeze()
width = int(sys.argv[1])
for number, file in enumerate(sorted(Path().glob("test_*.py"))):
    if number >= width:
        os.wait()
    if os.fork() == 0:
        try:
            os.dup2(1, 2)
            sys.argv[:] = [str(file)]
            main = sys.modules["__main__"] = type(sys)("__main__")
            exec(compile(file.read_bytes(), file, "exec"), vars(main))
        finally:
            os._exit(0)
for _ in range(width):
    os.wait()
