"""What only a real card can prove. `nox -s gpu` runs these, with torch, JAX and Triton."""

import pytest

from tests.harness import CUES, alive, wait_until
from tests.workers.driving import case, spread

pytestmark = pytest.mark.xdist_group("card")
SUITE = "[suites.s]\nfiles = ['test_*.py']\ndevices = 1\nenv.PYTHONPATH = '{}'"


def as_suite(repo):
    repo.write("ci.toml", SUITE.format(":".join(filter(None, [".", repo.env.get("PYTHONPATH")]))))


def test_doctor_finds_that_each_framework_sees_exactly_its_card(card):
    output = card.repo.cli("doctor", "--try")
    assert "torch sees just this device; jax sees one device" in output


def test_an_assert_that_is_not_awaited_fails_its_own_test(card):
    bodies = ["card.fail_an_assert()", "card.take(1)", "card.fail_an_assert()"]
    tests = "".join(f"def test_{n}(): {body}\n" for n, body in enumerate(bodies))
    card.repo.write("test_a.py", f"import card\n{tests}")
    assert list(spread(card.repo, status=1).values()) == ["failed", "passed", "failed"]
    assert "device-side assert" in case(card.repo, "test_2")["message"]


def test_a_hung_kernel_costs_one_test(card):
    tests = "def test_hangs(): card.hang()\ndef test_after(): card.take(1)"
    card.repo.write("test_a.py", f"import card, torch\n{tests}")
    limit = 15 if card.is_real else 3
    outcomes = spread(card.repo, "--test-timeout", limit, status=1)
    assert list(outcomes.values()) == ["failed", "passed"]
    assert "timed out" in case(card.repo, "test_hangs")["message"]


@pytest.mark.parametrize("is_killed", [False, True])
def test_an_orphan_gives_its_memory_back(card, is_killed):
    repo, idle = card.repo, card.megabytes("used")
    repo.write("orphan.py", f"{CUES}import card\nheld = card.take(2000)\nmark('pid', os.getpid())\ntime.sleep(600)")  # fmt: skip
    starts = "subprocess.run(f'setsid {sys.executable} orphan.py &', shell=True)"
    repo.write("test_a.py", f"{CUES}import subprocess\ndef test_it(): {starts}; until('go')")
    toolkit = repo.start("pytest")
    pid = int(repo.wait_for("pid"))
    assert card.megabytes("used") >= idle + 2000
    toolkit.kill() if is_killed else repo.write("go", "")
    assert toolkit.wait(60) == (-9 if is_killed else 0)
    wait_until(lambda: not alive(pid) and card.megabytes("used") < idle + 100, 15)


def test_tests_that_each_need_most_of_the_card_share_it(card):
    """They take 50 GB of an H100's 80."""
    repo, size = card.repo, card.megabytes("total") * 5 // 8
    for name in "abc":
        large = f"def test_large(): held = card.take({size}); time.sleep(1)"
        repo.write(
            f"test_{name}.py", f"import card, time\ndef test_small(): card.take(10)\n{large}"
        )
    assert list(spread(repo, "-n", "3").values()) == ["passed"] * 6
    assert list(spread(repo, "-n", "3").values()) == ["passed"] * 6
    assert "again alone" not in repo.output


def test_a_warm_start_leaves_the_card_to_each_file(card):
    repo = card.repo
    as_suite(repo)
    for name in "ab":
        body = "import sys\nwas_loaded = 'torch' in sys.modules\nimport card\ncard.take(10)"
        repo.write(f"test_{name}.py", f"{body}\nassert was_loaded")
    repo.run("s", "--preload", "torch")
    assert repo.report()["accelerators"][0]["used"] and not repo.report()["warnings"]
    repo.write("eager.py", "import card\ncard.take(1)")
    repo.run("s", "--preload", "eager", status=1)
    assert "no warm start" in repo.output


TRITON = """
import torch, triton, triton.language as tl
@triton.jit
def add_one(values): tl.store(values, tl.load(values) + 1)
def test_it():
    add_one[(1,)](values := torch.zeros(1, device="cuda"))
    assert values.item() == 1
"""
PROOFS = {
    "torch": ("def test_it(): card.take(1)", 0, ""),
    "jax": ("def test_it(): card.compute_with_jax()", 0, ""),
    "triton": (TRITON, 0, ""),
    "child": ("import subprocess, sys\ncommand = [sys.executable, '-c', 'import card, time; held = card.take(500); time.sleep(2)']\ndef test_it(): subprocess.run(command, check=True); card.lose(); import torch", 0, ""),
    "idle": ("import torch\ndef test_it(): pass", 0, "no test used it"),
    "blind": ("card.lose()\nimport torch\ndef test_it(): pass", 3, "cannot see it"),
    "fell_back": ("card.lose()\ndef test_it(): card.compute_with_jax()", 3, "the tests held a cuda device, but JAX"),
}  # fmt: skip


@pytest.mark.parametrize("name", PROOFS)
def test_a_run_is_green_only_if_the_card_can_have_run_it(card, name):
    if name == "triton" and not card.is_real:
        pytest.skip("the stand-in runs no kernel")
    source, status, line = PROOFS[name]
    as_suite(card.repo)
    card.repo.write("test_a.py", f"import card\n{source}")
    card.repo.run("s", status=status)
    report = card.repo.report()
    assert line in " ".join([report["reason"], *report["warnings"]])
    assert report["accelerators"][0].get("used", False) == (not line)


KERNEL = """
import sizes, torch, triton, triton.language as tl
@triton.jit
def step(values): tl.store(values, tl.load(values) + sizes.STEP)
def test_triton():
    step[(1,)](values := torch.zeros(1, device="cuda"))
    assert values.item() == 1
def test_inductor():
    assert torch.compile(lambda x: (x * 2).sum())(torch.ones(8, device="cuda")).item() == 16
"""


def test_a_cached_kernel_is_launched_after_its_lines_move_and_not_after_its_constant_changes(card):
    if not card.is_real:
        pytest.skip("the stand-in runs no kernel")
    repo, sizes = card.repo, "import triton.language as tl\nSTEP = tl.constexpr({})"
    repo.write("sizes.py", sizes.format(1))
    repo.write("test_a.py", KERNEL)
    spread(repo)
    repo.write("test_a.py", f"\n\n{KERNEL}")
    spread(repo)
    assert repo.report()["compile_cache"]["hits"] and not repo.report()["compile_cache"]["misses"]
    assert "could not reach" not in repo.output
    repo.write("sizes.py", sizes.format(22))
    assert sorted(spread(repo, status=1).values()) == ["failed", "passed"]
