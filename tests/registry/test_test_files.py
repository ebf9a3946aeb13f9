"""Which files are scanned, and which of them should have a marker."""

import pytest

from tests.harness import Repo

TEST = "def test_a(): pass\n"
NAMES = ["core_test.py", "lib/check_a.py", "lib/test_b.py", "test_c.py", "testing.py"]


def unregistered(repo):
    return [name for name in NAMES if name in repo.cli("check", status=1)]


@pytest.mark.parametrize(
    ("config", "text", "expected"),
    [
        ("pytest.ini", "", ["core_test.py", "lib/test_b.py", "test_c.py"]),
        ("pytest.ini", "[pytest]\npython_files = check_*.py", ["lib/check_a.py"]),
        ("pytest.ini", "[pytest]\rpython_files = check_*.py\r", ["lib/check_a.py"]),
        ("tox.ini", "[pytest]\npython_files =\n  check_*.py\n  *_test.py", ["core_test.py", "lib/check_a.py"]),
        ("setup.cfg", "[tool:pytest]\npython_files = lib/*.py", ["lib/check_a.py", "lib/test_b.py"]),
        ("pyproject.toml", "[tool.pytest.ini_options]\npython_files = 'test*.py'", ["lib/test_b.py", "test_c.py", "testing.py"]),
        ("pyproject.toml", "[tool.pytest]\npython_files = ['check_*.py']", ["lib/check_a.py"]),
        ("lib/pytest.ini", "[pytest]\npython_files = check_*.py", ["core_test.py", "lib/check_a.py", "test_c.py"]),
    ],
)  # fmt: skip
def test_a_test_file_is_what_pytest_calls_one(repo, config, text, expected):
    repo.register("a.py")
    repo.write(config, text)
    for name in NAMES:
        repo.write(name, TEST)
    assert unregistered(repo) == expected
    repo.dispatch("run", "s", "--strict", status=2)
    repo.cli("check", "--fix", "--suite", "s")
    assert list(repo.run("s", "--strict")) == ["a.py", *expected]


def test_registered_files_in_a_submodule_are_found(repo, tmp_path):
    ours, foreign = (Repo(tmp_path / name, tmp_path / "leases") for name in ("ours", "foreign"))
    ours.register("test_a.py")
    foreign.write("test_theirs.py", TEST)
    for module in (ours, foreign):
        module.commit()
        add = ["submodule", "add", "-q", str(module.root), f"third party/{module.root.name}"]
        repo.git("-c", "protocol.file.allow=always", *add)
    repo.register("a.py")
    assert list(repo.run("s", "--strict")) == ["a.py", "third party/ours/test_a.py"]
    repo.write("third party/ours/test_new.py", TEST)
    assert "test_new.py" in repo.dispatch("run", "s", "--strict", status=2)
