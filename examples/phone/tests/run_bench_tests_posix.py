import os

from utils import PROGRAMS, run

MODEL_URL = "<<MODEL_URL>>"


def test_install():
    assert os.access(PROGRAMS / "llama-bench", os.X_OK)


def test_bench():
    assert MODEL_URL in run("llama-bench", MODEL_URL)
