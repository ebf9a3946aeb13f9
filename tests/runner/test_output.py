import json
import os
import pty
import re
import resource
import shlex
import subprocess
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ci_toolkit.runner.mask import Mask
from tests.harness import linux_only, wait_until


def read_until(process, words):
    seen = ""
    while words not in seen:
        line = process.stdout.readline()
        assert line, seen
        seen += line
    return seen


def test_one_slot_streams_while_the_file_runs(repo):
    repo.register("a.py", "print('loading weights'); until('go')")
    toolkit = repo.start("run", "s")
    read_until(toolkit, "loading weights")
    repo.write("go", "")
    assert toolkit.wait(30) == 0
    assert repo.git("status", "--short").split() == ["??", "a.py", "??", "go"]


def test_several_slots_never_interleave_and_beat_with_the_last_line(repo):
    for name in "ab":
        repo.register(f"{name}.py", f"print('{name}1'); until('go'); print('{name}2')")
    toolkit = repo.start("run", "s", "--jobs", "2", env={"CI_TOOLKIT_HEARTBEAT": "0.1"})
    assert re.search(r"running +b.py on cpu 1, for .*: b1", read_until(toolkit, ": b1"))
    repo.write("go", "")
    rest = toolkit.stdout.read()
    assert "a1\na2\n" in rest and "b1\nb2\n" in rest
    assert re.search(r"cpu 1 +busy .* idle .*\nwall time .*, lower bound", rest)


def test_a_terminal_shows_what_each_device_runs(repo):
    for name in "ab":
        repo.register(f"{name}.py", "print('chatter'); until('go')", backend="cuda", est=100)
    ours, theirs = pty.openpty()
    flags = ["--devices", "4,5,6", "--devices-per-file", "1"]
    toolkit = repo.start("run", "s", *flags, stdout=theirs, env={"TERM": "xterm", "NO_COLOR": "1"})
    seen = b""
    while not re.search(rb"0/2 done, about 1m\d+s left.*cuda 5 .*b\.py.*cuda 6 +idle", seen, re.S):
        seen += os.read(ours, 4096)
    repo.write("go", "")
    while b"PASSED" not in seen:
        seen += os.read(ours, 4096)
    assert toolkit.wait(30) == 0
    assert b"chatter" not in seen and b"\x1b[32m" not in seen
    os.close(ours), os.close(theirs)


def test_a_spread_lane_prints_timing_lines_in_ci_but_not_to_a_terminal(repo):
    repo.write("test_a.py", "def test_it(): pass")
    ours, theirs = pty.openpty()
    toolkit, seen = repo.start("pytest", stdout=theirs, env={"TERM": "xterm"}), b""
    while b"PASSED" not in seen:
        seen += os.read(ours, 4096)
    assert toolkit.wait(30) == 0 and b"filename=" not in seen
    assert "filename=" in repo.cli("pytest", env={"CI": "true"})
    os.close(ours), os.close(theirs)


def test_any_bytes_reach_the_log_and_the_end_shows_the_tail_and_the_rerun(repo):
    repo.register(
        "my test.py", r"os.write(1, b'\xff\x00\x1b[31m<&]]>' + b'the cause'); sys.exit(1)"
    )
    result = repo.run("s", status=1)["my test.py"]
    assert (repo / "out" / result["log"]).read_bytes() == b"\xff\x00\x1b[31m<&]]>the cause"
    assert "the cause" in ElementTree.parse(repo / "out/junit.xml").find(".//system-out").text
    rerun = re.search(r"the cause\n.*\n  log: .*\n  rerun: ci-toolkit (.*)", repo.output)[1]
    assert "the cause" in repo.cli(*shlex.split(rerun), status=1)


def test_the_timing_line_keeps_the_old_form(repo):
    repo.register("a.py", "print('no newline', end='')", est=300)
    result = repo.run("s")["a.py"]
    assert (
        f"filename='{repo.root.resolve()}/a.py', elapsed={round(result['duration_s'])}, "
        f"estimated_time=300, suite='s', backend='cpu', status='passed', run='{repo.report()['run_id']}'"
    ) in repo.output.splitlines()


@pytest.mark.parametrize("jobs", ["1", "2"])
def test_on_github_output_is_folded_and_cannot_issue_commands(repo, jobs):
    repo.register("a.py", "print('  ::add-mask::x'); raise ValueError('##[add-mask]y')")
    repo.register("b.py", more=r", disabled='x\n::add-mask::z'")
    repo.register("c.py", "print('hello')")
    output = repo.cli(
        "run", "s", "--jobs", jobs, "--continue-on-error", status=1, env={"GITHUB_ACTIONS": "true"}
    )
    obeyed = re.sub(r"(?ms)^::stop-commands::(\w+)$.*?^::\1::$", "", output)
    commands = re.findall(r"(?m)^\s*::([\w-]+)|(##\[)", obeyed)
    assert [name for name, _ in commands if name != "error"] == ["group", "endgroup"] * 2


def test_results_are_kept_current_while_the_run_goes_on(repo):
    repo.register("a.py", est=2)
    repo.register("b.py", "mark('up'); until('go')")
    toolkit = repo.start("run", "s", "--out", "out")
    repo.wait_for("up")
    wait_until(lambda: repo.statuses() == {"a.py": "passed", "b.py": "pending"})
    assert not repo.report()["finished"] and not repo.report()["passed"]
    assert json.loads((repo / "out/events.jsonl").read_text())["id"] == "a.py"
    repo.write("go", "")
    assert toolkit.wait(30) == 0


@linux_only
def test_a_gigabyte_of_output_takes_under_100_mb(repo):
    measure = "mark('peak', open(f'/proc/{toolkit}/status').read())"
    flood = "for _ in range(1024): os.write(1, b'x' * 2**20)"
    repo.register(
        "a.py", f"until('pid'); toolkit = open('pid').read()\n{flood}\n{measure}\nsys.exit(1)"
    )
    repo.write("ci.toml", "[defaults]\nsecrets = ['TOKEN']")
    toolkit = repo.start(
        "run", "s", "--out", "out", stdout=subprocess.DEVNULL, env={"TOKEN": "xyz123"}
    )
    repo.write("pid.new", str(toolkit.pid)).rename(repo / "pid")
    assert toolkit.wait(800) == 1
    log = repo / "out" / repo.results()["a.py"]["log"]
    size = log.stat().st_size
    log.unlink()
    assert size == 2**30
    assert int(re.search(r"VmHWM:\s*(\d+)", repo.wait_for("peak"))[1]) < 100_000


def test_a_closed_console_does_not_end_the_run(repo):
    repo.register("a.py", "until('go'); print('x' * 200000)")
    toolkit = repo.start("run", "s", "--out", "out")
    toolkit.stdout.close()
    repo.write("go", "")
    assert toolkit.wait(30) == 0 and repo.statuses() == {"a.py": "passed"}


def test_a_run_needs_no_console_at_all(repo):
    repo.register("a.py")
    repo.cli("-c", "ci-toolkit run s --out out >&- 2>&-", program="sh")
    assert repo.statuses() == {"a.py": "passed"}


def test_a_wrong_heartbeat_names_its_variable(repo):
    repo.register("a.py")
    output = repo.dispatch("run", "s", env={"CI_TOOLKIT_HEARTBEAT": "1m"}, status=2)
    assert "CI_TOOLKIT_HEARTBEAT must be" in output


def test_a_full_disk_or_unwritable_folder_is_a_clear_error(repo):
    repo.register("a.py", "print('x' * 300000); time.sleep(120)")
    assert "cannot write" in repo.cli("run", "s", "--out", "a.py/out", status=3)
    small = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))}
    result = repo.run("s", status=3, **small)["a.py"]
    assert result["status"] == "error" and "cannot write" in result["reason"]


def test_secrets_appear_in_no_log_or_report(repo):
    repo.register(
        "a.py",
        """
        def test_a():
            os.write(2, os.environ["TOKEN"].encode())
            raise ValueError(os.environ["TOKEN"] + " " + os.environ["OWN"])
        """,
    )
    repo.write(
        "ci.toml", "[defaults]\nsecrets = ['TOKEN', 'OWN', 'UNSET']\nenv = {OWN = 'own-s3cret'}"
    )
    repo.run("s", status=1, env={"TOKEN": "hf_s3cret"})
    written = "".join(p.read_text() for p in (repo / "out").rglob("*") if p.is_file())
    assert "s3cret" not in written + repo.output
    assert "ValueError: *** ***" in repo.results()["a.py"]["cases"][0]["message"]


@given(
    st.lists(st.text("ab", min_size=1, max_size=5), min_size=1, max_size=3),
    st.lists(st.text("abc", max_size=6)),
)
def test_masking_does_not_depend_on_where_blocks_end(secrets, blocks):
    mask = Mask(secrets)
    shown = b"".join(mask.stream(block.encode() for block in blocks))
    assert not any(secret.encode() in shown for secret in secrets)
    assert shown == mask.whole("".join(blocks).encode())


def test_a_colour_code_inside_a_secret_does_not_defeat_the_mask(repo):
    repo.register(
        "a.py",
        """
        import subprocess
        def test_a():
            shown = subprocess.getoutput("echo $TOKEN | grep --color=always s3c")
            print(shown)
            raise ValueError(shown, f"{shown}".encode())
        def test_b():
            raise ValueError(subprocess.getoutput("echo $TOKEN | grep --color=always hf_"))
        """,
    )
    repo.write("ci.toml", "[defaults]\nsecrets = ['TOKEN']")
    env = {"TOKEN": "hf_s3cret_value", "GITHUB_STEP_SUMMARY": str(repo / "out/summary.md")}
    repo.run("s", status=1, env=env)
    written = "".join(p.read_text() for p in (repo / "out").rglob("*") if p.is_file())
    assert "***" in repo.log("a.py") and "ret_value" not in written + repo.output


COLOURS = ["\x1b[0m", "\x1b[01;31m", "\x1b[K", "\x1b(B", r"\x1b[m"]


@given(
    st.text("XY", min_size=1, max_size=4),
    st.lists(st.sampled_from([*"XYZ", *COLOURS])),
    st.integers(1, 9),
)
def test_no_secret_is_left_once_the_colour_codes_are_removed(secret, pieces, size):
    data = "".join(pieces).encode()
    blocks = (data[n : n + size] for n in range(0, len(data), size))
    shown = b"".join(Mask([secret]).stream(blocks)).decode()
    for code in COLOURS:
        shown, data = shown.replace(code, ""), data.replace(code.encode(), b"")
    assert shown == data.decode().replace(secret, "***")


@pytest.mark.parametrize("jobs", ["1", "2"])
def test_tests_do_not_wait_for_a_console_that_nobody_reads(repo, jobs):
    for name in "abc":
        repo.register(f"{name}.py", f"for n in range(50_000): print('{name}', n)")
    toolkit = repo.start("run", "s", "--jobs", jobs, "--out", "out")
    wait_until(lambda: (repo / "out/results.json").exists() and repo.report()["finished"])
    assert repo.report()["passed"]
    output = toolkit.communicate(timeout=60)[0]
    assert len(re.findall(r"(?m)^[abc] \d+$", output)) == 150_000 and "PASSED" in output


def test_a_signal_ends_a_run_whose_console_nobody_reads(repo):
    repo.register("a.py", "print('x' * 10**6); mark('up'); until('never')")
    toolkit = repo.start("run", "s", "--out", "out")
    repo.wait_for("up")
    toolkit.terminate()
    assert toolkit.wait(30) == 143 and repo.statuses() == {"a.py": "cancelled"}


@linux_only
@pytest.mark.parametrize(
    "words", ["--help", "run --help", "--version", "", "schema", "list", "list --json"]
)
def test_a_full_standard_output_is_no_traceback(repo, words):
    repo.register("a.py")
    process = repo.start("-c", f"ci-toolkit {words} >/dev/full", program="sh")
    output = process.communicate(timeout=60)[0]
    assert "Traceback" not in output and "Exception" not in output
    assert process.returncode in (2, 3) and output
