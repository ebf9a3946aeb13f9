"""Breaks one thing at a time in a project full of hazards. No failure may be missed."""

import os
import re
import sysconfig
from contextlib import contextmanager

import pytest

from tests.harness import PROJECT, Repo, need_python
from tests.reuse.hazards import HAZARDS, SUITES, path_of

pytestmark = pytest.mark.xdist_group("hazards")
PYTHON = os.environ.get("PYTHON", "python3.12")
BLIND = {name for name, hazard in HAZARDS.items() if hazard.blind}
ALL = ("s", *SUITES)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    need_python(PYTHON)
    folder = tmp_path_factory.mktemp("hazards")
    repo, site = Repo(folder / "dépôt one", folder / "leases"), folder / "site-packages"
    site.mkdir()
    (site / "ci_toolkit").symlink_to(PROJECT / "ci_toolkit")
    path = f"{repo.root}:{site}:{sysconfig.get_path('purelib')}"
    config = f"""[reuse]\nignore = ['docs/**']\ninputs = {{'rust/**' = ['test/input']}}
        [defaults]\nreuse = 'traced'\njobs = 2\ncontinue_on_error = true\npython = '{PYTHON}'
        env.PYTHONPATH = '{path}'\n"""
    for name, table in SUITES.items():
        config += f"[suites.{name}]\n{table.format(python=PYTHON, site=site, path=path)}\n"
    repo.write("ci.toml", config)
    repo.write(".gitignore", "local\n__pycache__\n")
    repo.write("shared.py", "def used(): return 1\ndef leaf(): return 1\ndef unused(): return 1\n")
    for name, hazard in HAZARDS.items():
        for file, text in hazard.files.items():
            repo.write(file, text)
        uses = "import shared; shared.used()\n" + "shared.leaf()\n" * (name in ("function", "fork"))
        repo.register(path_of(name), uses + hazard.test, suite=name if name in SUITES else "s")
    (repo / "link.py").symlink_to("target.py")
    repo.commit()
    repo.cli(
        "-m", "compileall", "-q", ".", program=PYTHON
    )  # Bytecode is opened in place of source.
    assert {result["status"] for result in repo.run(*ALL).values()} == {"passed"}
    yield repo
    repo.end_what_was_started()


@contextmanager
def edited(repo, name, old, new):
    path = repo / name
    before = None if old is None else path.read_text()
    if new is None:
        path.unlink()
    else:
        assert before is None or old in before
        repo.write(name, new if before is None else before.replace(old, new))
    forget_bytecode(path)
    try:
        yield
    finally:
        path.unlink() if before is None else path.write_text(before)
        forget_bytecode(path)
        if before is None and not any(path.parent.iterdir()):
            path.parent.rmdir()


def forget_bytecode(path):
    """Python would take an edit of the same size, within the same second, for no edit."""
    for stale in path.parent.glob(f"__pycache__/{path.stem}.*"):
        stale.unlink()
    for stale in path.parent.glob("__pycache__/link.*"):
        stale.unlink()


def due(repo):
    """Why each file that would run must do so."""
    lines = re.findall(r"test_(\w+)\.py +not reused: (.*)", repo.cli("run", *ALL, "--dry-run"))
    return dict(lines)


def test_an_unchanged_checkout_reuses_everything(project):
    assert due(project) == {}


@pytest.mark.parametrize("name", HAZARDS)
def test_no_failure_is_missed(project, name, tmp_path):
    hazard = HAZARDS[name]
    with edited(project, *hazard.edit):
        runs = due(project).keys()
        assert name in runs
        if PYTHON == "python3.12":
            # With no trace, an ignored file counts only if it is code, or lies beside some.
            is_unseen = hazard.edit[0].startswith("local") and hazard.edit[1] is None
            expected = {name} if is_unseen else {name} | BLIND
            assert runs == (HAZARDS.keys() if hazard.runs_all else expected)
        # Another store, since a failure would end the pass that the other cases count on.
        flags = {"status": 1, "env": {"CI_TOOLKIT_PASSES": str(tmp_path)}}
        (result,) = project.run(path_of(name), "--reuse", "off", **flags).values()
        assert result["status"] == "failed" and "Error" in project.log(path_of(name))
    if name in SUITES:
        project.run(name, "--reuse", "off")  # Its set-up has built the edit.


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (("shared.py", "leaf(): return 1", "leaf(): return 2"), dict.fromkeys(["function", "fork"], "uses `shared.leaf`, which changed")),
        (("shared.py", "unused(): return 1", "unused(): return 2"), {}),
        (("shared.py", "def used(): return 1", "# why\n\ndef used(\n):\n    return (1)"), {}),
        ((path_of("fixture"), "ci(1,", "ci(250,"), {}),
        (("shared.py", "def unused(): return 1", "def unused(x=1): return 1\nNEW = [1]"), {}),
        (("tools/new.py", None, "x = 1"), {}),
        (("test/fixture/test_sibling.py", None, "def test_it(): pass"), {}),
        (("docs/new.md", None, ""), {}),
    ],
)  # fmt: skip
def test_a_harmless_edit_runs_only_the_files_that_enter_it(project, edit, expected):
    with edited(project, *edit):
        runs = due(project)
    assert all("it has no trace: it " in runs.pop(name) for name in BLIND)
    assert runs == expected


@pytest.mark.parametrize(
    "edit", [("setup.py", None, ""), ("kernel.cu", None, ""), ("shared.py", "def leaf", "def (")]
)
def test_a_build_file_or_a_module_that_does_not_parse_runs_everything(project, edit):
    with edited(project, *edit):
        assert due(project).keys() == HAZARDS.keys()
