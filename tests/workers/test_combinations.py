"""Seeded mixes of failures and of the features that excuse them, with plain pytest as the oracle."""

import random
import shutil
import sys

import pytest

from tests.workers.driving import cases

HEAD = """
import os, pytest
def first(name):
    seen = os.path.exists(f"state/{name}")
    open(f"state/{name}", "w").close()
    return not seen
@pytest.fixture
def bad_start(): assert 0
@pytest.fixture
def bad_end():
    yield
    assert 0
@pytest.fixture(scope="module")
def bad_module():
    yield
    assert not first(__name__)
@pytest.fixture(scope="session")
def bad_session():
    yield
    assert not first(__name__ + "-session")
"""
#: The fixture and the body of each kind of test.
GREEN = {
    "passes": ("", "pass"),
    "skips": ("", "pytest.skip()"),
    "xfails": ("", "pytest.xfail()"),
    "needs_two": ("", "',' in os.environ.get('CUDA_VISIBLE_DEVICES', ',') or pytest.skip()"),
}
RED = {
    "fails": ("", "assert 0"),
    "crashes": ("", "os.kill(os.getpid(), 9)"),
    "exits": ("", "os._exit(1)"),
    "flaky": ("", "assert not first('{name}')"),
    "skips_on_retry": ("", "assert not first('{name}'); pytest.skip()"),
    "fails_with_two": ("", "',' in os.environ.get('CUDA_VISIBLE_DEVICES', ',') or pytest.skip(); 1/0"),
    "bad_start": ("bad_start", "pass"),
    "bad_end": ("bad_end", "pass"),
    "bad_module": ("bad_module", "pass"),
    "bad_session": ("bad_session", "pass"),
}  # fmt: skip


@pytest.mark.parametrize("seed", range(30))
def test_we_are_green_only_where_pytest_is_or_every_failure_is_excused(repo, seed):
    chance = random.Random(seed)
    kinds = [*chance.choices(list(GREEN), k=5), "passes", list(RED)[seed % len(RED)]]
    kinds += chance.choices(["flaky", *RED], k=chance.choice([0, 0, 1]))
    chance.shuffle(kinds)
    tests = {f"test_{n % 3}.py::test_{n}_{kind}": kind for n, kind in enumerate(kinds)}
    quarantined = [test for test in tests if chance.random() < 0.3]
    retries = chance.random() < 0.7

    def write(left_out):
        shutil.rmtree(repo / "state", ignore_errors=True)
        (repo / "state").mkdir()
        sources = dict.fromkeys((test.partition("::")[0] for test in tests), HEAD)
        for test, kind in tests.items():
            (file, name), (fixture, body) = test.split("::"), (GREEN | RED)[kind]
            if test in left_out:
                fixture, body = fixture if kind in ("bad_module", "bad_session") else "", "pass"
            sources[file] += f"def {name}({fixture}): {body.format(name=name)}\n"
        for file, source in sources.items():
            repo.write(file, source)

    # The oracle runs the same tests, but each that may be excused simply passes.
    write([t for t, kind in tests.items() if t in quarantined or (retries and kind == "flaky")])
    environment = {"PYTHONDONTWRITEBYTECODE": "1"}
    oracle = repo.start("-m", "pytest", program=sys.executable, env=environment)
    oracle.communicate(timeout=60)
    write([])
    repo.write("ci.toml", "".join(f"[[quarantine]]\ntest = '{t}'\nreason = 'x'\n" for t in quarantined))  # fmt: skip
    flags = ["--devices", "0,1"] if "fails_with_two" in kinds else chance.choice([["--jobs", 1], ["--jobs", 2], ["--devices", "0,1"]])  # fmt: skip
    flags += ["--enable-retry", "--retry-wait-seconds", 0] * retries
    repo.run(*flags, command="pytest", status=1 if oracle.returncode else 0)
    assert {case["test"] for case in cases(repo)} == set(tests)
