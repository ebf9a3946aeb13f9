import shutil
from pathlib import Path

from utils import LOGS


def pytest_unconfigure():
    # The device farm returns only what is in its log folder.
    if Path("results.xml").exists():
        shutil.copy("results.xml", LOGS)
