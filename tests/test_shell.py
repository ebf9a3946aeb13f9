import subprocess

import pytest

from ci_toolkit.shell import failing_before_tee


@pytest.mark.parametrize("shell", ["sh -c", "bash -c", "sh -ec"])
@pytest.mark.parametrize(
    ("line", "status", "kept", "shown"),
    [
        ("echo a | tee out", 0, "a", "a"),
        ("(echo a; exit 7) | tee out", 7, "a", "a"),
        ("sh -c 'kill -SEGV $$' 2>/dev/null | /usr/bin/tee -a out >/dev/null; # it's 'x|y'", 139, "", ""),
        ("echo first; cd . && { echo \"a|b\"; false; } 2>&1 |\n  tee out\n", 1, "a|b", "first a|b"),
        ("(cd . && false | tee out)", 1, "", ""),
        ("false | tee other | tee out", 1, "", ""),
        ("for n in 1 2; do echo $(echo $n | cat); false; done | tee out >/dev/null", 1, None, ""),
        ("case a in a) false;; esac | tee out", 1, "", ""),
        ("x=5; echo ${x} $# | tee out", 0, "5 0", "5 0"),
        ("echo a | tee missing/out 2>/dev/null", 1, None, "a"),
        ("true || false | tee out", 0, None, ""),
        ("! false | tee out", 0, "", ""),
        ("yes | head -1 | tee out", 0, "y", "y"),
        ("yes | tee out | grep -q y", 0, None, ""),
        ("false | tee out || exit 9", 0, "", ""),
        ("! true | false", 0, None, ""),
        ("echo 'false | tee out'", 0, None, "false | tee out"),
        ("cat <<END\nfalse | tee out\nEND", 0, None, "false | tee out"),
    ],
)  # fmt: skip
def test_only_a_last_tee_changes_the_status(tmp_path, shell, line, status, kept, shown):
    command = [*shell.split(), failing_before_tee(line)]
    done = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True)
    assert (done.returncode, done.stdout.split()) == (status, shown.split())
    assert kept is None or (tmp_path / "out").read_text().strip() == kept


def test_a_crash_before_tee_fails_a_pipelines_step_and_a_set_up(repo):
    repo.write("e/one/kernel", "#!/bin/sh\necho half; kill -SEGV $$", executable=True)
    repo.register("a.py")
    steps = "steps = [{kind = 'run', command = './kernel | tee out'}]"
    repo.write(
        "ci.toml",
        f"[pipelines.p]\nexamples = ['e/*']\n{steps}\n[suites.s]\nsetup = ['false | tee log']",
    )
    (cell,) = repo.run("p", command="pipeline", status=1).values()
    assert cell["exit_code"] == 139 and (repo / "e/one/out").read_text() == "half\n"
    repo.run("s", status=3)
