"""With several workers, a fixture that outlives a test is set up no more often than it must be."""

from collections import Counter

import pytest

from tests.stand_ins import gpus
from tests.workers.driving import spread, with_plugins


def setups(repo):
    found = Counter((repo / "setups").read_text().split())
    (repo / "setups").unlink()
    return found


@pytest.mark.parametrize("scope", ["session", "package"])
def test_tests_stay_grouped_by_the_parameters_of_a_fixture(repo, scope):
    notes = "print(request.param, file=open('setups', 'a'))"
    repo.write("tests/__init__.py", "")
    repo.write("tests/conftest.py", f"import pytest\n@pytest.fixture(scope='{scope}', params='abc')\ndef model(request): {notes}")  # fmt: skip
    for n in range(10):
        tests = "".join(f"def test_{m}(model): pass\n" for m in range(n + 1))
        repo.write(f"tests/test_{n}.py", f"{tests}def test_plain(): pass")
    assert len(spread(repo, "-n", "2")) == 55 * 3 + 10
    found = setups(repo)
    assert found.keys() == {*"abc"} and max(found.values()) <= 2


MODEL = """
import jax, pytest, time, torch
@pytest.fixture(scope="module")
def model():
    print(__name__, file=open("setups", "a"))
    return {}.empty(45_000)
@pytest.mark.parametrize("n", range(10))
def test_it(model, n): time.sleep(0.3)
"""


@pytest.mark.parametrize(("framework", "workers"), [("torch", 2), ("torch", 4), ("jax", 2)])
def test_a_fixture_that_fills_most_of_the_card_is_loaded_once(repo, framework, workers):
    gpus.install(repo, count=1)
    for name in "ab":
        repo.write(f"test_{name}.py", MODEL.format(framework))
    assert list(spread(repo, "-n", workers).values()) == ["passed"] * 20
    assert setups(repo).total() <= 3, "one of the first tries may run out of memory"
    spread(repo, "-n", workers)
    assert setups(repo) == {"test_a": 1, "test_b": 1} and "alone" not in repo.output


def test_what_the_driver_reserves_is_not_free(repo):
    gpus.install(repo, count=1, total=8000, reserved_mb=[1000])
    output = repo.dispatch("pytest", "--dry-run", "-n", "9")
    assert "7 pytest worker(s) sharing" in output


@pytest.mark.parametrize("flags", [[], ["--benchmark-only"]])
def test_nothing_says_that_benchmarks_are_disabled(repo, flags):
    with_plugins(repo, "benchmark")
    repo.write("test_a.py", "def test_it(benchmark): benchmark.pedantic(int)")
    spread(repo, "-n", "2", *flags)
    assert "disabled" not in repo.output and "benchmark: 1 tests" in repo.output
