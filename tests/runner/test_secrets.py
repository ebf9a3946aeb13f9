"""Secrets that no config names."""

import json
import os
import shlex
import signal
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ci_toolkit.inside.masking.mask import Mask
from ci_toolkit.inside.masking.secrets import secrets_in
from tests.harness import CUES, wait_until

TOKEN = "hf_Zq8mWv3XkP1tLr7NbY5cJd2GsA9eHu4F"
SECRETS = {
    "HF_TOKEN": TOKEN,
    "MY_SERVICE_KEY": "Kx93-Qm41-Tz07",
    "PIP_EXTRA_INDEX_URL": "https://robot:Pw%2Fy7Rk2@packages.invalid/simple",
}
FROM_A_FILE = "Ue6Bn0Vc8Xs4Ql"
PIECES = [TOKEN[3:11], TOKEN[-8:], "Qm41", "y7Rk2", FROM_A_FILE, "Hj5Ty1"]
LEAKING = f"""
import os
os.environ["DOTENV_SECRET"] = open("dotenv").read()
def download(token): raise ValueError(f"refused {{token}}")
def test_download(): download(os.environ["HF_TOKEN"])
def test_shortened(): assert os.environ["HF_TOKEN"] is None
def test_printed():
    names = {[*SECRETS, "DOTENV_SECRET"]}
    text = " ".join([*map(os.getenv, names), "Pw/y7R" + "k2", "redis://:Hj5" + "Ty1@cache.invalid"])
    open(os.environ["CI_ARTIFACT_DIR"] + "/server.log", "w").write(text)
    open("own.log", "w").write(text)
    print(text)
    raise RuntimeError(text)
"""
KINDS = {
    "pytest": ["pytest", "--jobs", "1"],
    "lane": ["lane", "unit"],
    "suite": ["run", "s"],
}


def written(folder):
    return {path: path.read_text(errors="replace") for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("kind", KINDS)
def test_no_file_of_the_results_has_a_secret_or_the_ends_of_one(repo, kind):
    own = "artifacts = ['own.log']"
    repo.write("ci.toml", f"[suites.s]\nfiles = ['.']\nbackend = 'cpu'\n{own}\n[lanes.unit]\n{own}")
    repo.write("test_a.py", LEAKING)
    repo.write("dotenv", FROM_A_FILE)
    env = SECRETS | {"GITHUB_STEP_SUMMARY": str(repo / "out/summary.md")}
    theirs = ["--", "--junitxml=out/own.xml"] if kind == "pytest" else []
    output = repo.cli(*KINDS[kind], "--out", "out", *theirs, env=env, status=1)
    files = written(repo / "out")
    assert {"junit.xml", "report.html", "server.log"} <= {path.name for path in files}
    assert [(p.name, piece) for p, text in files.items() for piece in PIECES if piece in text] == []
    assert "refused ***" in output and TOKEN[3:11] not in output
    assert TOKEN in (repo / "own.log").read_text()


@pytest.mark.parametrize(
    ("name", "value", "is_secret"),
    [
        ("HF_TOKEN", "hf_short", True),
        ("OPENAI_API_KEY", "EMPTY", False),
        ("AWS_ACCESS_KEY_ID", "testing", False),
        ("DB_PASSWORD", "twelve-chars", True),
        ("DB_PASSWORD", "eleven-char", False),
        ("client_secret", "twelve-chars", True),
        ("TOKEN", "twelve-chars", True),
        ("MONKEY", "twelve-chars", False),
        ("KEY_FORMAT", "twelve-chars", False),
        ("EOS_TOKEN", "128000128001", False),
        ("SSH_KEY", os.__file__, False),
        ("SSH_KEY", "/no/such/file/here", True),
    ],
)
def test_which_variables_are_secrets(name, value, is_secret):
    assert secrets_in({name: value}) == ({value} if is_secret else set())


@pytest.mark.parametrize(
    "text",
    [
        "ssh://git@github.invalid/a/b",
        "http://host:8080/path?mail=a@b",
        "http://host:8080?mail=a@b",
        '{"url":"http://host:80","mail":"a@b"}',
        "docker://registry-image:tag@sha256:0123",
    ],
)
def test_a_url_without_a_password_stays(text):
    assert Mask().text(text) == text


@given(st.integers(9, 40))
def test_a_login_is_masked_wherever_a_block_ends_in_it(cut):
    data = b"at https://robot:p@ss-word@host.invalid/x"
    assert b"".join(Mask().stream([data[: cut + 1], data[cut + 1 :]])) == b"at https://***@host.invalid/x"  # fmt: skip


def test_ids_and_reuse_are_as_without_masking(repo):
    test = "import os, pytest\n@pytest.mark.parametrize('m', ['llama-3-8b-instruct'])\ndef test_a(m): assert os.path.exists('../ok'), m"
    repo.write("test_a.py", test)
    repo.write(".gitignore", "out\n*.xml")
    repo.commit()
    env, id = {"MODEL_KEY": "llama-3-8b-instruct"}, "test_a.py::test_a[llama-3-8b-instruct]"
    result = repo.run("--junitxml=own.xml", command="pytest", env=env, status=1)["test_a.py"]
    assert [case["test"] for case in result["cases"]] == [id] and id in shlex.split(result["rerun"])
    assert "AssertionError: ***" in result["cases"][0]["message"]
    assert 'name="test_a[llama-3-8b-instruct]"' in (repo / "own.xml").read_text()
    assert id in json.loads((repo / ".pytest_cache/v/cache/lastfailed").read_text())
    assert "the results keep ids as they are" in repo.output
    repo.write("../ok", "")
    for value, status in [("one", "passed"), ("one", "reused"), ("two", "passed")]:
        repo.run("--reuse", "exact", command="pytest", env={"MODEL_KEY": f"llama-3-8b-{value}"})
        assert repo.statuses() == {"test_a.py": status}


def test_an_index_login_and_an_exported_secret_are_masked(repo):
    repo.tool("uv", '#!/bin/sh\necho "$@"; echo "password $PW"')
    repo.write("uv.lock", "[[package]]\nname = 'torch'\nversion = '2.0+cpu'")
    repo.write("dotenv", FROM_A_FILE)
    locked = "locked = { index = 'https://${WHO}:${PW}@index.invalid' }"
    setup = "setup = ['export LATE_TOKEN=$(cat dotenv); echo $LATE_TOKEN']"
    repo.write("ci.toml", f"[lanes.unit]\n{locked}\n{setup}")
    repo.write("test_a.py", "import os\ndef test_a(): assert 0, os.environ['LATE_TOKEN']")
    repo.run("unit", command="lane", env={"WHO": "a", "PW": "y7Rk2-x"}, status=1)
    text = "".join(written(repo / "out").values())
    assert "https://***@index.invalid" in text and "test_a.py::test_a" in text
    assert "y7Rk2" not in text and FROM_A_FILE not in text


def test_a_rerun_line_names_the_variable_and_still_works(repo):
    repo.write("conftest.py", "def pytest_addoption(parser): parser.addoption('--token')")
    repo.write("test_a.py", "import os\ndef test_a(request):\n    if request.config.option.token == os.environ['HF_TOKEN']: 1 / 0")  # fmt: skip
    line = repo.run(f"--token={TOKEN}", command="pytest", env=SECRETS, status=1)["test_a.py"]["rerun"]  # fmt: skip
    assert '--token="${HF_TOKEN}"' in line
    assert TOKEN not in "".join(written(repo / "out").values())
    assert "ZeroDivisionError" in repo.cli("-c", line, program="sh", env=SECRETS, status=1)


@pytest.mark.parametrize("kind", KINDS)
def test_a_secret_inside_an_argument_or_escaped_in_an_artifact_is_masked(repo, kind):
    own = "artifacts = ['own.xml']\nargs = ['--junitxml=own.xml']"
    repo.write("ci.toml", f"[suites.s]\nfiles = ['.']\nbackend = 'cpu'\n{own}\n[lanes.unit]\n{own}")
    repo.write("conftest.py", "def pytest_addoption(parser): parser.addoption('--auth')")
    repo.write("test_a.py", "import os\ndef test_a(): raise ValueError(os.environ['DB_PASSWORD'])")
    theirs = ["--auth", f"Bearer {TOKEN}", "--auth=https://me:Hj5Ty1@host.invalid"]
    env = SECRETS | {"DB_PASSWORD": 'p&ss<word>"Qm41'}
    output = repo.cli(*KINDS[kind], "--out", "out", "--", *theirs, env=env, status=1)
    assert """'Bearer '"${HF_TOKEN}" """ in output
    text = "".join([output, *written(repo / "out").values()])
    assert [piece for piece in PIECES if piece in text] == []


def test_binary_artifacts_and_the_targets_of_links_stay_whole(repo):
    body = """
    import zipfile
    folder = os.environ["CI_ARTIFACT_DIR"]
    with zipfile.ZipFile(folder + "/a.zip", "w") as archive: archive.writestr("t", os.environ["HF_TOKEN"])
    mark("mine", os.environ["HF_TOKEN"])
    os.symlink(os.path.abspath("mine"), folder + "/link")
    """
    repo.register("a.py", body)
    archive, link = repo.run("s", env=SECRETS)["a.py"]["artifacts"]
    assert zipfile.ZipFile(repo / "out" / archive).testzip() is None
    assert (repo / "out" / link).read_text() == "***" and (repo / "mine").read_text() == TOKEN


def test_the_artifacts_of_a_killed_run_are_masked(repo):
    writes = "mark(os.environ['CI_ARTIFACT_DIR'] + '/log', os.environ['HF_TOKEN'])"
    repo.register("a.py", f"{CUES}{writes}; mark('up'); time.sleep(120)")
    toolkit = repo.start("run", "s", "--out", "out", env=SECRETS)
    repo.wait_for("up")
    toolkit.send_signal(signal.SIGKILL)
    (log,) = (repo / "out/artifacts").glob("*/log")
    wait_until(lambda: log.read_text() == "***")
