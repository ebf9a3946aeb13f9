"""A forked file must not be able to tell."""

import gzip
import importlib.util

import pytest

from tests.harness import CUES, alive, need

HEAVY = """
import logging, multiprocessing, os, random, tempfile
tempfile.gettempdir()
logging.basicConfig(level="INFO", format="%(message)s")
os.environ["FLAGS"] += " added"
with open("imports", "a") as file:
    file.write("x")
"""
FILES = {
    "identity": """
        import __main__
        print(__name__, __main__.__file__ == __file__, __spec__, __package__, sorted(globals()))
        print(sys.argv, sys.path, os.getcwd(), type(__builtins__), sys.flags)
    """,
    "environment": """
        import subprocess, tempfile
        assert tempfile.gettempdir() == os.environ["TMPDIR"]
        print(os.environ["FLAGS"], sorted(os.environ))
        subprocess.run("echo $CUDA_VISIBLE_DEVICES", shell=True)
    """,
    "signals": """
        import signal
        print([signal.getsignal(n) for n in range(1, 18) if n != 9], signal.set_wakeup_fd(-1))
    """,
    "streams": """
        import logging
        logging.info("logged")
        print(repr(sys.stdin.read()), sys.stdout.seekable(), len(os.listdir("/dev/fd")))
    """,
    "exit_number": "sys.exit(7)",
    "exit_text": "sys.exit('words')",
    "raises": "def f(): raise KeyError('k')\nf()",
    "at_exit": """
        import atexit, threading
        atexit.register(print, "at exit")
        threading.Thread(target=lambda: (time.sleep(0.2), print("thread"))).start()
    """,
    "unflushed": "plain = open('plain.txt', 'w'); plain.write('kept')",
    "multiprocessing": """
        import multiprocessing
        def square(n): return n * n
        if __name__ == "__main__":
            for method in ("fork", "spawn", "forkserver"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(pool.map(square, [2, 3]))
    """,
}


def configure(repo, more=""):
    repo.write("lib/heavy.py", HEAVY)
    repo.write(
        "ci.toml", f"[defaults]\nargs = ['-v']\nenv = {{PYTHONPATH = 'lib', FLAGS = 'own'}}\n{more}"
    )


def test_files_give_the_same_results_warm_and_cold(repo):
    configure(repo)
    for name, body in FILES.items():
        repo.register(f"test/is_{name}.py", body, backend="cuda")
        path = repo / f"test/is_{name}.py"
        path.write_text("import heavy\n" + path.read_text())
    seen = []
    for flags in ([], ["--preload", "heavy"], ["--preload", "heavy", "--fast-exit"]):
        (repo / "imports").write_text("")
        results = repo.run("s", "--devices", "3", "--continue-on-error", *flags, status=1)
        seen.append({id: (r["status"], r["exit_code"], repo.log(id)) for id, r in results.items()})
        assert (repo / "plain.txt").read_text() == "kept"
        assert (len((repo / "imports").read_text()) < len(FILES)) is bool(flags)
    assert seen[0] == seen[1] == seen[2]
    assert [id for id, row in seen[0].items() if row[0] != "passed"] == [
        "test/is_exit_number.py",
        "test/is_exit_text.py",
        "test/is_raises.py",
    ]
    assert seen[0]["test/is_at_exit.py"][2] == "thread\nat exit\n"


@pytest.mark.parametrize(
    ("module", "draw"),
    [
        ("random", "random.random()"),
        ("numpy.random", "numpy.random.rand()"),
        ("torch", "torch.rand(3)"),
    ],
)
def test_each_fork_draws_its_own_random_numbers(repo, module, draw):
    need(importlib.util.find_spec(module.partition(".")[0]), module)
    for name in "ab":
        repo.register(
            f"{name}.py", f"assert {module!r} in sys.modules\nimport {module}\nprint({draw})"
        )
    repo.run("s", "--preload", module)
    assert repo.log("a.py") != repo.log("b.py")


def test_a_forked_files_own_objects_are_finalised(repo):
    repo.register(
        "a.py", "class Server:\n    def __del__(self): print('stopped')\nserver = Server()"
    )
    repo.run("s", "--preload", "unittest")
    assert repo.log("a.py") == "stopped\n"


def test_fast_exit_completes_a_compressed_file_that_was_left_open(repo):
    repo.register(
        "a.py", "import gzip\npacked = gzip.open('packed.gz', 'wt'); packed.write('kept')"
    )
    repo.run("s", "--preload", "unittest", "--fast-exit")
    assert gzip.decompress((repo / "packed.gz").read_bytes()) == b"kept"


def test_preload_exclude_runs_a_file_cold(repo):
    configure(repo, "preload = ['heavy']\npreload_exclude = ['cold.py']")
    for name in ("cold", "warm"):
        repo.register(f"{name}.py", "print('heavy' in sys.modules)")
    repo.run("s")
    assert (repo.log("cold.py"), repo.log("warm.py")) == ("False\n", "True\n")


@pytest.mark.parametrize(
    ("source", "why"),
    [
        ("import absent_module", "No module named 'absent_module'"),
        ("import os; os._exit(3)", "crashed"),
        (
            "import sys, types; sys.modules['torch.cuda'] = types.SimpleNamespace(is_initialized=lambda: True)",
            "initialised the cuda runtime",
        ),
        (
            "import threading, time; threading.Thread(target=time.sleep, args=[120]).start()",
            "thread",
        ),
    ],
)
def test_a_parent_that_cannot_be_forked_says_why_and_files_run_cold(repo, source, why):
    configure(repo)
    repo.write("lib/heavy.py", source)
    repo.register("a.py", "assert 'heavy' not in sys.modules")
    repo.run("s", "--preload", "heavy")
    assert "run cold" in repo.output and why in repo.output


def test_a_stop_during_the_preload_leaves_nothing(repo):
    configure(repo)
    repo.write("lib/heavy.py", CUES + "mark('up', os.getpid()); time.sleep(120)")
    repo.register("a.py")
    toolkit = repo.start("run", "s", "--preload", "heavy")
    pid = int(repo.wait_for("up"))
    toolkit.terminate()
    assert toolkit.wait(30) == 143 and not alive(pid)
