"""The scanner against `ast.parse` of every file."""

import ast
import random
from pathlib import Path

from benchmarks.harness import Rows, data, medians, repository, timed
from ci_toolkit.registry import scan

HEAD = '''"""End-to-end checks of the "{name}" feature.

Usage: python3 -m unittest {name}.Test0.test_case_0
"""

import os
import unittest
from types import SimpleNamespace

import requests
import torch

from server.test.ci_register import register_amd_ci, register_cuda_ci
from server.test.utils import (
    DEFAULT_MODEL,
    DEFAULT_URL,  # Each device has its own port.
    CustomTestCase,
    launch_server,
)

'''
CLASS = """

class Test{n}(CustomTestCase):
    @classmethod
    def setUpClass(cls):
        cls.process = launch_server(DEFAULT_MODEL, DEFAULT_URL, args=["--tp", "{n}", "--compile"])
"""
METHOD = '''
    def test_case_{n}(self):
        """The score must stay above the baseline."""
        args = SimpleNamespace(base_url=self.url, examples={n}, threads=32, seed=os.getpid())
        reply = requests.post(f"{{self.url}}/generate", json={{"text": "Paris is", "n": {n}}})
        scores = [torch.tensor(row["logprob"]).exp().item() for row in reply.json()["rows"]]
        # Allow for the noise of batching.
        self.assertGreater(sum(scores) / len(scores), 0.65, f"{{args=}} {{scores=}}")
'''
TAIL = '\n\nif __name__ == "__main__":\n    unittest.main()\n'


def write(folder: Path, count: int) -> Path:
    """Files with the real trees' registrations, and 1 to 5 classes of 2 to 9 tests."""
    by_file: dict[str, list[str]] = {}
    for entry in data("registrations/sglang.json")["registrations"]:
        keys = ["est_time", *(["stage", "runner_config"] if "stage" in entry else ["suite"])]
        keys += [key for key in ("nightly", "disabled") if entry[key]]
        arguments = ", ".join(f"{key}={entry[key]!r}" for key in keys)
        by_file.setdefault(entry["file"], []).append(
            f"register_{entry['backend']}_ci({arguments})\n"
        )
    markers, generator = list(by_file.values()), random.Random(0)
    repository(folder)
    for number in range(count):
        body = "".join(
            CLASS.format(n=n) + "".join(METHOD.format(n=m) for m in range(generator.randint(2, 9)))
            for n in range(generator.randint(1, 5))
        )
        path = folder / f"area_{number % 50}" / f"test_{number}.py"
        path.parent.mkdir(exist_ok=True)
        calls = "".join(markers[number % len(markers)])
        path.write_text(HEAD.format(name=path.stem) + calls + body + TAIL)
    return folder


def by_ast(folder: Path) -> list[tuple[str, int, float]]:
    return [
        (path.relative_to(folder).as_posix(), node.lineno, call.keywords[0].value.value)
        for path in folder.glob("*/*.py")
        for node in ast.parse(path.read_bytes()).body
        if isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call)
    ]


def measure(scratch: Path) -> Rows:
    folder = write(scratch / "tree", 5000)
    ours = [(r.file, r.line, r.est_time) for r in scan(folder).checked()]
    if sorted(ours) != sorted(by_ast(folder)):
        raise SystemExit("the scanner and ast disagree")
    times = medians(
        {"ours": lambda: timed(lambda: scan(folder)), "ast": lambda: timed(lambda: by_ast(folder))}
    )
    size = sum(path.stat().st_size for path in folder.glob("*/*.py")) / 5000 / 1000
    figure = f"{times['ast'] / times['ours']:.1f}x faster ({times['ours']:.2f} s), same answers"
    yield f"Scan of 5,000 files ({size:.1f} kB on average) against `ast.parse`", figure
