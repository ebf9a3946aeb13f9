"""What `setup` exports reaches the commands after it, on the host as in a container."""

import pytest

SETUP = """setup = [
    '''export FIRST="a 'b'
c"; export PATH="$PWD/bin:$PATH"; LOCAL=1; cd /''',
    'trap true EXIT; export SECOND="$FIRST!"',
    'export THIRD=3; exit 0',
]
"""
CHECK = """
def test_it():
    assert os.environ["SECOND"] == "a 'b'\\nc!" and os.environ["THIRD"] == "3"
    assert "LOCAL" not in os.environ and os.environ["STARTED_BY"] == "bin/python"
    assert os.path.exists("ci.toml")
"""
PYTHON = '#!/bin/sh\nexport STARTED_BY=bin/python PATH="${PATH#*:}"\nexec python "$@"'


@pytest.mark.parametrize(
    ("table", "command"),
    [
        ("[suites.s]\npython = 'python'", "run"),
        ("[suites.s]\npython = 'python'\npreload = ['json']", "run"),
        ("[lanes.s]\npython = 'python'", "lane"),
        ("[lanes.s]\npython = 'python'\nspread = true", "lane"),
        ("[pipelines.s]\nexamples = ['bin']\nsteps = [{kind = 'run', command = 'cd {source}/.. && python -m pytest'}]", "pipeline"),
    ],
)  # fmt: skip
def test_an_export_reaches_the_tests(repo, table, command):
    repo.register("test_a.py", CHECK)
    repo.write("bin/python", PYTHON, executable=True)
    repo.write("ci.toml", f"{table}\n{SETUP}")
    assert [r["status"] for r in repo.run("s", command=command).values()] == ["passed"]


def test_an_export_stays_with_its_suite_and_cannot_widen_its_devices(repo):
    show = "print(os.environ.get('OWN'), os.environ['CUDA_VISIBLE_DEVICES'])"
    repo.register("a.py", show, backend="cuda")
    repo.register("b.py", show, backend="cuda", suite="t")
    repo.write("ci.toml", "[suites.s]\nsetup = ['export OWN=mine CUDA_VISIBLE_DEVICES=0,1']")
    repo.run("s", "t", "--devices", "1")
    assert (repo.log("a.py"), repo.log("b.py")) == ("mine 1\n", "None 1\n")
    assert not list((repo / "out").rglob("*.probe"))
