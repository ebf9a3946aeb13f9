"""`init` and `check` on trees that are like the large real ones."""

import json
import tomllib
from pathlib import Path

import msgspec
import pytest

from ci_toolkit.adopt import source
from ci_toolkit.adopt.shortening import covering_paths
from ci_toolkit.config import load_config
from ci_toolkit.repo.globs import file_matcher
from tests.harness import MAIN


def proposed(repo):
    repo.output = repo.cli("init")
    return tomllib.loads((repo / "ci.toml").read_text())


def test_init_follows_imports_to_commands_that_kill_and_to_fixed_ports(repo):
    repo.write("src/pkg/__init__.py", "from .launch import train")
    repo.write(
        "src/pkg/launch.py",
        """
        import subprocess
        PORT = 29500
        def clean(): subprocess.run(["ray", "stop"])
        def train(): clean()
        def address(): return f"host:{PORT}"
        def harmless():
            "Unlike pkill, this ends only our own."
        """,
    )
    repo.write("tests/e2e/conftest.py", "import helpers.models")
    repo.write(
        "tests/helpers/models.py",
        "try:\n    import torch.nn\nexcept ImportError: pass\ndef late(): import scipy",
    )
    bodies = {
        "through_the_package": "import pkg\npkg.train()",
        "through_an_alias": "from pkg import launch as U\ndef test_it(): U.train()",
        "in_a_function": "def test_it():\n    from pkg.launch import clean\n    clean()",
        "port_a": "from pkg.launch import address\naddress()",
        "port_b": "from pkg.launch import *\naddress()",
        "safe": "from pkg.launch import harmless\nharmless()  # no pkill here",
    }
    for name, body in bodies.items():
        repo.register(f"tests/e2e/{name}.py", body, suite="e2e-1-gpu", backend="cuda")
    config = proposed(repo)
    assert config["registry"] == {"paths": ["tests/e2e"]}
    assert config["defaults"] == {
        "exclusive": [f"tests/e2e/{name}.py" for name in sorted(list(bodies)[:3])],
        "locks": {"port-29500": ["tests/e2e/port_a.py", "tests/e2e/port_b.py"]},
    }
    assert config["suites"] == {
        "e2e-1-gpu": {"devices": 1, "pack_by_memory": True, "preload": ["torch"]}
    }
    why = "3 reach `ray stop` at src/pkg/launch.py:4"
    assert why in repo.output and f"# {why}" in (repo / "ci.toml").read_text()


def test_many_suites_and_many_unsafe_files_take_few_lines(repo):
    for n in range(90):
        body = "os.system('pkill -f server')" if n % 3 else ""
        repo.register(
            f"t/{'unsafe' if body else 'safe'}/test_{n}.py",
            body,
            suite=f"s{n}-{2 ** (n % 4)}-gpu-h100",
            backend="cuda",
        )
    assert proposed(repo)["defaults"]["exclusive"] == ["t/unsafe/"]
    assert len((repo / "ci.toml").read_text().splitlines()) < 36
    settings = load_config(repo.root).settings
    assert [settings.suite(f"s{n}-{2 ** (n % 4)}-gpu-h100").devices for n in range(90)] == [
        2 ** (n % 4) for n in range(90)
    ]


@pytest.mark.parametrize(
    ("origin", "requirement", "warning"),
    [
        ({"url": "https://x:t0ken@git.example/o/r.git", "vcs_info": {"vcs": "git", "commit_id": "abc"}, "subdirectory": "k"}, "ci-toolkit @ git+https://git.example/o/r.git@abc#subdirectory=k", "no credentials"),
        ({"url": "ssh://git@git.example/o/r.git", "vcs_info": {"vcs": "git", "commit_id": "abc", "requested_revision": "main"}}, "ci-toolkit @ git+ssh://git@git.example/o/r.git@abc", None),
        ({"url": "https://files.example/c.whl?token=t0ken", "archive_info": {"hashes": {"sha256": "f0"}}}, "ci-toolkit @ https://files.example/c.whl#sha256=f0", "no credentials"),
        ({"url": "file:///repo/tools/ci%20kit", "dir_info": {}}, "./tools/ci kit", "local path"),
        ({"url": "file:///elsewhere", "vcs_info": {"vcs": "git", "commit_id": "abc"}}, "git+file:///elsewhere@abc", "local path"),
        (None, None, "not known"),
    ],
)  # fmt: skip
def test_the_source_is_pinned_and_has_no_credentials(
    tmp_path, monkeypatch, origin, requirement, warning
):
    record = tmp_path / "ci_toolkit-9.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: ci-toolkit\nVersion: 9")
    if origin:
        (record / "direct_url.json").write_bytes(msgspec.json.encode(origin))
    monkeypatch.syspath_prepend(tmp_path)
    found = source.own_source(Path("/repo"))
    assert found.requirement == requirement and "t0ken" not in repr(found)
    assert warning in found.warning if warning else found.warning is None


def test_check_groups_its_findings_and_finds_the_real_ones(repo):
    for n in range(40):
        repo.write(f"test/ci/test_{n}.py", "")
    repo.write("vendored/test_other.py", "")
    helper = "import unittest\ndef test_model(size): pass\nclass T(unittest.TestCase):\n    def test_it(self): test_model(1)"
    repo.register("test/ci/helper.py", helper + MAIN + "unittest.main()", more=", owner='me'")
    repo.register("test/ci/typos.py", more=", disable='broken', nighty=True")
    repo.write(
        ".github/workflows/a.yml",
        """
        run: python run_suite.py --suite s
        run: python run_suite.py --suite ${{ matrix.suite }} --suite s-$N
        run: python run_suite.py --hw cuda --suite gone
        run: python diffusion/run.py --suite its-own
        """,
    )
    findings = json.loads(repo.cli("check", "--json", status=1))
    assert [(f["kind"], f["file"], f["line"], f["fix"]) for f in findings[:3]] == [
        ("suite-without-files", ".github/workflows/a.yml", 4, "Did you mean `s`?"),
        ("misspelled-argument", "test/ci/typos.py", 2, "Did you mean `disabled`?"),
        ("misspelled-argument", "test/ci/typos.py", 2, "Did you mean `nightly`?"),
    ]
    assert [f["kind"] for f in findings[3:]] == ["unregistered-file"] * 40
    output = repo.cli("check", status=1)
    assert "and 35 more (35 in test/ci)" in output and len(output.splitlines()) < 25


def test_a_shortened_list_of_paths_still_has_every_file_and_few_others():
    everything = [
        f"t/{folder}/{name}.py" for folder in ("a", "b", "c,d", "[e]") for name in range(40)
    ]
    files = [*everything[:40], *everything[40::8], "top.py"]
    paths = covering_paths(files, everything)
    assert len(paths) < 15 and list(filter(file_matcher(paths), [*everything, "top.py"])) == files
