"""What we change around a test must not change its outcome. Plain pytest is the oracle."""

import re
import shutil
import sys

import pytest

from tests.environments import COMPILERS, packages_of
from tests.harness import CUES, need
from tests.stand_ins import gpus
from tests.workers.driving import spread, with_plugins

HEAD = f"""{CUES}
import functools, gpus, jax, pytest, torch, unittest
def ran(name):
    with open("ran", "a") as file: file.write(name + " " + os.environ.get("CUDA_VISIBLE_DEVICES", "") + "\\n")
SHARES = "XLA_PYTHON_CLIENT_PREALLOCATE" in os.environ
"""


def plain(repo, *arguments, python=sys.executable):
    process = repo.start("-m", "pytest", "-rA", "--tb=no", *arguments, program=python)
    found = re.findall(r"(?m)^(PASSED|FAILED|ERROR) (\S+::\S+)", process.communicate()[0])
    for trace in ("ran", "tried"):
        (repo / trace).unlink(missing_ok=True)
    return {test: outcome.lower() for outcome, test in found}


def same_as_pytest(repo, *flags, status=1):
    expected = plain(repo)
    assert spread(repo, *flags, status=status) == expected
    return expected


def runs(repo):
    """The devices of each run of each test."""
    found = {}
    for name, _, devices in (
        line.partition(" ") for line in (repo / "ran").read_text().splitlines()
    ):
        found.setdefault(name, []).append(devices)
    return found


RACE = """
#include <omp.h>
long sum(void) {
    long total = 0;
    #pragma omp parallel
    {
        long own = 0;
        #pragma omp for
        for (int n = 1; n <= 100; n++) own += n;
        total = own;
    }
    return total;
}
"""


def test_threads_that_overwrite_each_other(repo):
    need(shutil.which("cc"), "a C compiler")
    repo.cli(
        "-fopenmp", "-shared", "-fPIC", "-o", "sum.so", repo.write("sum.c", RACE), program="cc"
    )
    repo.write("test_a.py", "import ctypes\ndef test_sum(): assert ctypes.CDLL('./sum.so').sum() == 5050")  # fmt: skip
    repo.write("test_b.py", "import os\ndef test_idle(): open('policy', 'w').write(os.getenv('OMP_WAIT_POLICY', ''))")  # fmt: skip
    assert spread(repo, "-n", "3", status=1)["test_a.py::test_sum"] == "failed"
    assert (repo / "policy").read_text() == "PASSIVE"
    repo.env["OMP_NUM_THREADS"] = "2"  # As plain pytest has on any host with several cores.
    assert plain(repo)["test_a.py::test_sum"] == "failed"


LIBRARY = """
import functools, torch
AT_IMPORT = torch.cuda.device_count()
def ranks(): return torch.cuda.device_count()
@functools.cache
def cached_ranks(): return torch.cuda.device_count()
"""
COUNTING = {
    "test_direct.py": """
def test_torch(): ran("torch"); assert torch.cuda.device_count() != 2
def test_jax(): ran("jax"); assert len(jax.devices()) != 2
def test_jax_count(): ran("jax_count"); assert jax.device_count() != 2
def test_needs_two(): ran("needs_two"); assert torch.cuda.device_count() == 2
def world(): return len([device for device in jax.devices()])
def test_helper(): ran("helper"); assert world() != 2
@pytest.fixture
def each(): return torch.cuda.device_count()
def test_fixture(each): ran("fixture"); assert each != 2
@pytest.fixture(scope="module")
def mesh(): return jax.devices()
@pytest.mark.parametrize("n", "ab")
def test_wide(mesh, n): ran("wide_" + n); assert len(mesh) != 2
class TestClass(unittest.TestCase):
    @classmethod
    def setUpClass(cls): cls.ranks = torch.cuda.device_count()
    def test_a(self): ran("class_a"); assert self.ranks != 2
    def test_b(self): ran("class_b"); assert self.ranks != 2
""",
    "test_library.py": """
import lib
@pytest.mark.parametrize("n", "abc")
def test_through(n): ran("through_" + n); assert lib.ranks() != 2
def test_cached_1(): ran("cached_1"); assert lib.cached_ranks() != 2
def test_cached_2(): ran("cached_2"); assert lib.cached_ranks() != 2
""",
    "test_top.py": """
RANKS = torch.cuda.device_count()
def test_top(): ran("top"); assert RANKS != 2
@pytest.mark.parametrize("n", [RANKS])
def test_id(n): ran(f"id_{n}"); assert n != 2
""",
    "under/conftest.py": "os.environ['RANKS'] = str(jax.device_count())",
    "under/test_under.py": "def test_under(): ran('under'); assert os.environ['RANKS'] != '2'",
    "test_others.py": """
import lib
@pytest.fixture
def cleans():
    yield
    list(range(torch.cuda.device_count()))
def test_first(): ran("one_first"); assert jax.devices()[0].platform == "gpu"
@pytest.mark.skipif(torch.cuda.device_count() == 0, reason="no GPU")
def test_any(): ran("one_any"); assert torch.cuda.device_count() >= 1
def test_framework(): ran("one_framework"); torch.manual_seed(0)
def test_import(): ran("one_import"); import lazy
def test_clean_up(cleans): ran("one_clean_up")
@pytest.mark.devices(1)
def test_marked(): ran("one_marked"); torch.cuda.device_count()
""",
}


@pytest.mark.parametrize("flags", [[], ["-n", "4"]])
def test_a_test_that_takes_as_many_ranks_as_it_sees(repo, flags):
    gpus.install(repo, count=2)
    repo.env["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    repo.write("pytest.ini", "[pytest]\npythonpath = .")
    for name in ("lib.py", "lazy.py"):
        repo.write(name, LIBRARY)
    for name, source in COUNTING.items():
        repo.write(name, HEAD + source)
    expected = same_as_pytest(repo, *flags)
    assert list(expected.values()).count("failed") == 17
    seen = runs(repo)
    assert all(own in (["0"], ["1"]) for name, own in seen.items() if name.startswith("one_"))
    # A question inside a library is heard only when it is asked, and foreseen after that.
    twice = {name for name, own in seen.items() if len(own) > 1}
    assert twice == {"through_a", "cached_1"} and "id_1" not in seen
    assert "18 test(s) ask for the number of devices" in repo.output
    assert "set --devices-per-worker" in repo.output


ELSEWHERE = {
    "tests/common.py": "WORLD = torch.cuda.device_count()\n@functools.cache\ndef cached(): return jax.device_count()",
    "tests/test_helper.py": "from common import WORLD\ndef test_it(): assert WORLD != 2",
    "tests/test_a.py": "from common import cached\nN = cached()\ndef test_it(): assert N != 2",
    "tests/test_imports_a.py": "from test_a import N\ndef test_it(): assert N != 2",
    "tests/test_cached.py": "from common import cached\ndef test_it(): assert cached() != 2",
    "tests/test_generated.py": "def pytest_generate_tests(metafunc): metafunc.parametrize('n', [jax.device_count()], ids='x')\ndef test_it(n): assert n != 2",
    "tests/test_unconcerned.py": "import common\ndef test_it(): ran('unconcerned')",
}


def test_a_count_that_a_test_takes_from_another_file(repo):
    gpus.install(repo, count=2)
    repo.env["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    for name, source in ELSEWHERE.items():
        repo.write(name, HEAD + source)
    assert list(same_as_pytest(repo).values()).count("failed") == 5
    assert runs(repo)["unconcerned"] in (["0"], ["1"])


def test_a_user_who_has_set_the_devices_is_left_alone(repo):
    gpus.install(repo, count=2)
    repo.write(
        "test_a.py", HEAD + "def test_it(): ran('it'); assert torch.cuda.device_count() == 1"
    )
    spread(repo, "--devices-per-worker", "1")
    assert runs(repo)["it"] in (["0"], ["1"]) and "number of devices" not in repo.output


def test_a_test_that_exists_only_with_one_device_still_runs_and_a_few_are_named(repo):
    gpus.install(repo, count=2)
    alone = "if torch.cuda.device_count() == 1:\n    def test_single(): pass\ndef test_any(): pass"
    repo.write("test_a.py", HEAD + alone)
    repo.write("test_b.py", "def test_1(): pass\ndef test_2(): pass")
    assert list(spread(repo).values()) == ["passed"] * 4
    assert "1 test(s) ask for the number of devices, so they had all of them: test_a.py::test_any" in repo.output  # fmt: skip


HOG = """
def test_hog():
    if SHARES:
        held = torch.empty(50_000)
        mark("full")
        until("tried")
"""
BESIDE = """
@pytest.fixture(autouse=True)
def beside():
    SHARES and until("full")
    yield
    mark("tried")
"""
XLA = "E0000 cuda_driver.cc:1244] failed to allocate 32.00GiB from device: CUDA_ERROR_OUT_OF_MEMORY: out of memory"
SHARING = {
    "sized": "def test_it(): assert getattr(torch.cuda, 'mem_get' + '_info')()[0] < 40_000 * 2**20",
    "caught": "def test_it():\n    try: torch.empty(40_000)\n    except torch.OutOfMemoryError: return\n    assert 0",
    "xla_line": f"state = []\ndef test_first(): state.append(1)\ndef test_it(): print({XLA!r}, file=sys.stderr); assert not state",
    "xla_line_quoted": f"state = []\ndef test_first(): state.append(1)\ndef test_it(): assert not state, {XLA!r}",
}


@pytest.mark.parametrize("kind", SHARING)
def test_a_test_beside_one_that_holds_most_of_the_card(repo, kind):
    gpus.install(repo, count=1)
    repo.write("test_hog.py", HEAD + HOG)
    repo.write("test_victim.py", HEAD + BESIDE + SHARING[kind])
    assert same_as_pytest(repo, "-n", "2")["test_victim.py::test_it"] == "failed"


def test_the_engine_of_a_child_still_earns_a_run_alone(repo):
    gpus.install(repo, count=1)
    repo.write("test_hog.py", HEAD + HOG)
    child = "[sys.executable, '-c', 'import torch; torch.empty(40_000)']"
    test = f"import subprocess\ndef test_it(): assert subprocess.run({child}).returncode == 0"
    repo.write("test_victim.py", HEAD + BESIDE + test)
    same_as_pytest(repo, "-n", "2", status=0)
    assert repo.statuses()["test_victim.py"] == "passed" and "run again alone" in repo.output


def test_free_memory_that_is_asked_for_at_the_top_or_by_name_runs_once_and_alone(repo):
    gpus.install(repo, count=1)
    notes = "ran('{} ' + str(SHARES))"
    repo.write("test_a.py", f"{HEAD}FREE = torch.cuda.mem_get_info()[0]\ndef test_it(): {notes.format('top')}")  # fmt: skip
    repo.write("test_b.py", f"{HEAD}def test_free(): {notes.format('free')}; torch.cuda.mem_get_info()\ndef test_total(): {notes.format('total')}; torch.cuda.mem_get_info()[1]")  # fmt: skip
    same_as_pytest(repo, "-n", "2", status=0)
    assert runs(repo) == {"top": ["False 0"], "free": ["False 0"], "total": ["True 0"]}
    assert "2 test(s) ask for the free memory" in repo.output


BUDGET = """
@pytest.fixture(scope="module", autouse=True)
def budget():
    torch.cuda.reset_peak_memory_stats()
    yield
    assert torch.cuda.max_memory_allocated() < 5000 * 2**20
def test_large(): torch.empty(9000)
def test_smaller(): torch.empty(4000); torch.cuda.empty_cache()
def test_small(): torch.empty(10)
"""


def test_a_budget_on_the_peak_sees_every_test_and_each_peak_is_still_learnt(repo):
    gpus.install(repo, count=1)
    repo.write("test_a.py", HEAD + BUDGET)
    assert same_as_pytest(repo, "-n", "2")["test_a.py::test_small"] == "error"
    peaks = {"test_a.py::test_large": 9000, "test_a.py::test_smaller": 4000}
    assert repo.results()["test_a.py"]["peaks"] == peaks


def test_real_torch_and_jax_work_as_usual_while_we_listen(repo):
    source = """
    import jax, numpy, pickle, torch
    def test_compiled():
        scaled = lambda x: x * (torch.cuda.device_count() + 1)
        assert torch.compile(scaled, backend="eager")(torch.ones(1)) == 1
    def test_mesh(): assert jax.sharding.Mesh(numpy.array(jax.devices()), "x").size == 1
    def test_others():
        torch.manual_seed(0), torch.cuda.empty_cache(), jax.devices("cpu")
        assert jax.device_put(1, jax.devices()[0]) == 1
        assert pickle.loads(pickle.dumps(getattr(jax, "devices"))) is getattr(jax, "devices")
    @__import__("pytest").mark.devices(1)
    def test_compiled_here(): test_compiled()
    """
    repo.write("test_a.py", source)
    repo.env |= {"PYTHONPATH": str(packages_of(COMPILERS)), "JAX_PLATFORMS": "cpu"}
    assert set(spread(repo, "--devices", "0,1").values()) == {"passed"}
    assert "test_a.py::test_compiled, test_a.py::test_mesh\n" in repo.output


FIRST = "import pytest\n@pytest.mark.dependency({})\ndef test_build(): pass"
SECOND = (
    "import pytest\n@pytest.mark.dependency(depends=[{!r}], scope={})\ndef test_use(): assert 0"
)


@pytest.mark.parametrize("command", [["pytest"], ["lane", "unit"]])
@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (FIRST.format(""), SECOND.format("test_a.py::test_build", "'session'"), "1 failed"),
        (FIRST.format("name='built'"), SECOND.format("built", "'session'"), "1 failed"),
        (FIRST.format("name='built'"), SECOND.format("built", "'ses' + 'sion'"), "depend on built"),
    ],
    ids=["by_id", "by_name", "unforeseen"],
)
def test_files_that_pytest_dependency_ties_together(repo, command, first, second, message):
    python = with_plugins(repo, "dependency")
    repo.write("ci.toml", f"[lanes.unit]\npython = '{python}'")
    repo.write("test_a.py", first)
    repo.write("test_b.py", second)
    assert plain(repo, python=python)["test_b.py::test_use"] == "failed"
    for n in (1, 2):
        repo.start(*command, "--part", f"{n}/2", "--out", f"parts/{n}").communicate()
    assert message in repo.cli("merge", "parts", status=1)


@pytest.mark.parametrize("place", ["test_b.py", "conftest.py"])
def test_a_dependency_that_is_named_while_the_test_runs(repo, place):
    with_plugins(repo, "dependency")
    repo.write(
        "test_a.py", FIRST.format("name='built'").replace("pass", "__import__('time').sleep(1)")
    )
    repo.write("test_b.py", "def test_use(built): assert 0\ndef test_other(): pass\n")
    with (repo / place).open("a") as file:
        file.write("import pytest, pytest_dependency\n@pytest.fixture\ndef built(request): pytest_dependency.depends(request, ['built'], scope='session')")  # fmt: skip
    assert spread(repo, "--jobs", "2", status=1)["test_b.py::test_use"] == "failed"
    for n in (1, 2):
        repo.start("pytest", "--part", f"{n}/2", "--out", f"parts/{n}").communicate()
    repo.cli("merge", "parts", status=1)


def test_failed_runs_what_a_failed_test_depends_on(repo):
    with_plugins(repo, "dependency")
    repo.write("test_a.py", FIRST.format("name='built'"))
    repo.write("test_b.py", SECOND.format("built", "'session'"))
    spread(repo, status=1)
    assert spread(repo, "--failed", status=1)["test_b.py::test_use"] == "failed"
