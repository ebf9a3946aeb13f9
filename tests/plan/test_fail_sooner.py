"""What is likely to fail starts first, and a run can stop after some failures."""

import re


def order(repo, *arguments):
    return "".join(re.findall(r"run +\S+ +(\w)\.py", repo.cli("run", "s", "--dry-run", *arguments)))


def test_failed_then_edited_then_affected_files_start_first_and_the_parts_stay(repo):
    repo.write("lib.py", "")
    bodies = {
        "a": "",
        "b": "",
        "c": "import lib",
        "d": "",
        "e": "assert not os.path.exists('../red')",
    }
    for n, (name, body) in enumerate(bodies.items()):
        repo.register(f"{name}.py", f"{body}\ntime.sleep({0.3 * (name == 'a')})", est=50 - n)
    repo.write(".gitignore", "__pycache__\nout")
    repo.write("ci.toml", "[defaults]\nreuse = 'traced'\ncontinue_on_error = true")
    repo.commit(), repo.commit()
    assert order(repo) == "abcde"
    part = sorted(order(repo, "--part", "1/2"))
    repo.write("../red", "")
    repo.run("s", status=1)
    repo.git("checkout", "-qb", "topic")
    repo.write("d.py", (repo / "d.py").read_text() + "\nx = 1")
    repo.commit()
    repo.write("lib.py", "x = 1")
    repo.write("kernel.cu", "")
    repo.commit()
    assert order(repo) == "edcab"
    assert sorted(order(repo, "--part", "1/2")) == part


def test_max_fail_stops_a_run_after_that_many_failures(repo):
    for name in "abcd":
        repo.register(f"{name}.py", "assert 0")
    for flags in ([], ["--continue-on-error"]):
        repo.run("s", "--max-fail", "2", *flags, status=1)
        assert sorted(repo.statuses().values()) == ["cancelled"] * 2 + ["failed"] * 2
