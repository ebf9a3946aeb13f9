"""Containers for checkouts and Dockerfiles as people have them, on a real engine."""

import json
import os
import stat
import subprocess

import pytest

from tests.servers import IMAGE

pytestmark = pytest.mark.xdist_group("docker")


def configure(repo, test, container="", lane="", image=f"image = '{IMAGE}'"):
    repo.write("test_a.py", f"import os, subprocess\ndef test_a():\n    {test}")
    repo.write(
        "ci.toml",
        f"[containers.c]\n{image}\nnetwork = 'none'\n{container}\n"
        f"[lanes.l]\ncontainer = 'c'\ntests = ['test_a.py']\nargs = ['-s']\n{lane}",
    )


def run(repo, **options):
    return repo.run("l", command="lane", **options)["l"]


def test_environments_caches_and_unreadable_ignored_files_stay_out(repo, engine):
    arrive = [
        "build/lib.so",
        "pkg/it's $(here).py",
        "kept/pyvenv.cfg",
        "data/small",
        ".cache/wanted",
    ]
    stay = [".venv/pyvenv.cfg", "sub/env/conda-meta/x", "pkg/__pycache__/a.pyc", "data/huge.bin"]
    for name in (*arrive, *stay, ".env"):
        repo.write(name, "x")
    (repo / ".env").chmod(0o600)
    repo.write(".gitignore", ".venv\nbuild\n.env\n__pycache__\n.cache\nenv\nout\n")
    repo.commit()
    configure(
        repo,
        f"assert list(filter(os.path.exists, {[*arrive, *stay, '.env']!r})) == {arrive!r}",
        "user = '1234'\nworkspace = '/tmp/ws'\nexclude = ['*.bin']\ninclude = ['.cache']",
    )
    assert run(repo)["status"] == "passed"
    (repo / "data/small").chmod(0o600)
    assert "set-up ended" in run(repo, status=3)["reason"] and "data/small" in repo.log("l")


@pytest.mark.parametrize("ending", ["assert 0", "os.abort()"])
def test_artifacts_come_back_after_a_failure_and_belong_to_the_caller(repo, engine, ending):
    writes = "os.umask(0o77); os.makedirs('logs/deep'); open('logs/deep/a b.log', 'w').write('1'); open('logs/other', 'w'); open(os.environ['CI_ARTIFACT_DIR'] + '/trace', 'w').write('2')"
    configure(repo, f"{writes}; {ending}", "user = '1234'", "artifacts = ['logs/**/*.log']")
    paths = [repo / "out" / path for path in run(repo, status=1)["artifacts"]]
    assert {path.name: path.read_text() for path in paths} == {"a b.log": "1", "trace": "2"}
    assert {path.stat().st_uid for path in paths} == {os.getuid()}


def test_a_worktree_arrives_as_a_repository_with_its_own_head(repo, engine):
    # The image has no git, so the copy is handed out and git is asked here.
    configure(
        repo,
        "subprocess.run(['cp', '-R', '.', '/handed/copy'], check=True)",
        f"caches = ['{repo.root.parent}/handed:/handed']",
    )
    repo.commit()
    repo.git("worktree", "add", "-q", "-b", "topic", "../tree")
    repo.write("../tree/new.txt", "")
    repo.git("-C", "../tree", "add", "new.txt")
    repo.git("-C", "../tree", "commit", "-qm", "on the branch")
    head = repo.git("-C", "../tree", "rev-parse", "HEAD")
    repo.cli("lane", "l", cwd="../tree")
    os.rename(repo / ".git", repo / "gone")
    assert repo.git("-C", "../handed/copy", "rev-parse", "HEAD") == head
    assert repo.git("-C", "../handed/copy", "status", "--porcelain", "-uno") == ""


@pytest.mark.parametrize(
    "line",
    [
        "COPY requirements.txt /seen",
        "RUN --mount=type=bind,target=/all cp /all/requirements.txt /seen",
    ],
    ids=["classic", "buildkit"],
)
def test_a_dockerfile_builds_from_its_context(repo, engine, line):
    repo.write("requirements.txt", line)
    repo.write("docker/Dockerfile", f"FROM {IMAGE}\n{line}\n")
    image = "dockerfile = 'docker/Dockerfile'\ncontext = '.'"
    configure(repo, f"assert open('/seen').read() == {line!r}", image=image)
    assert run(repo)["status"] == "passed"
    repo.write("docker/Dockerfile", f"FROM {IMAGE}\n{line.replace('requirements', 'absent')}\n")
    assert "Docker could not build" in repo.cli("lane", "l", status=3)


@pytest.mark.parametrize("image", ["dockerfile = 'Dockerfile'", "image = '127.0.0.1:9/absent'"])
def test_a_missing_credential_helper_is_named(repo, engine, image):
    repo.write("Dockerfile", f"FROM {IMAGE}\n")
    repo.write("docker-config/config.json", json.dumps({"credHelpers": {"127.0.0.1:9": "absent"}}))
    configure(repo, "pass", image=image)
    output = repo.cli("lane", "l", env={"DOCKER_CONFIG": str(repo / "docker-config")}, status=3)
    assert "docker-credential-absent" in output and "Traceback" not in output


def test_a_rocm_job_on_the_host_does_not_block_a_container(repo, engine):
    node = repo.root.parent / "renderD129"
    os.mknod(node, 0o666 | stat.S_IFCHR, os.makedev(1, 3))
    container = f"backend = 'rocm'\ndevices = ['{node}:/dev/dri/renderD129']\ndevice_wait = 0"
    configure(repo, "pass", container, "devices = 1")
    with node.open() as opened:
        holder = subprocess.Popen(["sleep", "120"], stdin=opened)
    try:
        assert run(repo, env={"HIP_VISIBLE_DEVICES": "1"})["status"] == "passed"
    finally:
        holder.kill()
        holder.wait()


def test_a_pipeline_builds_and_runs_in_the_vendors_image(repo, engine):
    repo.write("ex/a/input", "5")
    repo.write(
        "ci.toml",
        f"""
        [containers.c]
        image = '{IMAGE}'
        network = 'none'
        [pipelines.p]
        container = 'c'
        examples = ['ex/*']
        keep_artifacts = true
        setup = ['export TOOLCHAIN=7']
        steps = [
            {{kind = 'build', command = 'test -e /ci-toolkit/entry.sh && echo $(cat {{source}}/input) $TOOLCHAIN > {{build}}/made'}},
            {{kind = 'run', command = 'grep "5 7" {{build}}/made'}},
        ]
        """,
    )
    (result,) = repo.run("p", command="pipeline").values()
    assert [step["status"] for step in result["steps"]] == ["passed", "passed"]
    repo.write("ex/a/input", "6")
    (result,) = repo.run("p", command="pipeline", status=1).values()
    assert [step["status"] for step in result["steps"]] == ["passed", "failed"]


def test_a_pass_in_a_container_holds_for_that_image_and_that_checkout_only(repo, engine):
    engine.tag(IMAGE, "reused", "1")
    repo.register("a.py")
    repo.write(
        "ci.toml",
        "[containers.c]\nimage = 'reused:1'\nnetwork = 'none'\n[defaults]\ncontainer = 'c'\nreuse = 'traced'",
    )
    assert [repo.run("s")["a.py"]["status"] for _ in range(2)] == ["passed", "reused"]
    repo.write("other.py", "")
    assert "it has no trace" in repo.cli("run", "s", "--dry-run")
    (repo / "other.py").unlink()
    id = engine.create_container(IMAGE, ["true"])["Id"]
    engine.commit(id, "reused", "1")
    engine.remove_container(id)
    assert "the container's image changed" in repo.cli("run", "s", "--dry-run")
