"""Real containers on a real engine. Device nodes are stand-ins, and what the engine here cannot
grant (SYS_RESOURCE, a large memlock, GPUs) is checked by creating and inspecting."""

import fcntl
import grp
import io
import os
import re
import shutil
import signal
import stat
import subprocess
import sys
import tarfile
from types import SimpleNamespace

import msgspec
import psutil
import pytest

from ci_toolkit.config import load_config
from ci_toolkit.devices.pools import DevicePools
from ci_toolkit.lanes.items import lane_items
from ci_toolkit.lanes.jobs import lane_work
from ci_toolkit.lanes.steps import LaneRun
from ci_toolkit.model.errors import HostError
from ci_toolkit.model.job import Device
from ci_toolkit.plan import PlanRequest, plan
from ci_toolkit.services.containers import engine as sdk
from ci_toolkit.services.containers.spec import Spec
from tests.environments import TRACING, packages_of, python_of
from tests.harness import PROJECT, TASKS, wait_until
from tests.lanes.test_probed import ENDINGS, check_ending, source_of
from tests.runner.test_output import read_until
from tests.servers import CACHE, IMAGE, image_registry
from tests.workers.driving import check_reports, reporting_suite

pytestmark = pytest.mark.xdist_group("docker")
HANGS = "import signal, time\ndef test_hangs():\n    signal.signal(15, signal.SIG_IGN); print('hanging'); time.sleep(300)"


@pytest.fixture
def tpu(repo, engine):
    """Writes a config whose lane `tpu-tests` runs test_a.py with a stand-in /dev/vfio."""
    nodes = repo.root.parent / "vfio"
    nodes.mkdir()
    os.mknod(nodes / "0", 0o666 | stat.S_IFCHR, os.makedev(1, 3))
    repo.env["TPU_VISIBLE_CHIPS"] = "0"
    repo.write("tasks.py", TASKS)

    def configure(test="def test_a(): pass", container="", lane="", image=f"image = '{IMAGE}'"):
        repo.write("test_a.py", test)
        repo.write(
            "ci.toml",
            f"[containers.tpu]\n{image}\nnetwork = 'none'\ncap_add = []\nmemlock = 0\n"
            f"devices = ['{nodes}:/dev/vfio']\nlock_file = '{repo / 'tpu.lock'}'\n{container}\n"
            f"[lanes.tpu-tests]\ncontainer = 'tpu'\ndevices = 'all'\nargs = ['-s']\n{lane}",
        )
        return nodes

    return configure


def newer_pytest(repo, environment="pytest==7.4.*"):
    """Keys for the container, since Debian's own pytest is too old to be a worker."""
    shutil.copytree(packages_of(environment), repo / "../plugins")
    env = "env = {PYTHONPATH = '/plugins', PYTEST_DISABLE_PLUGIN_AUTOLOAD = '1'}"
    return f"mounts = ['{repo.root.parent}/plugins:/plugins:ro']\n{env}\n"


def run(repo, *arguments, **options):
    return repo.run("tpu-tests", *arguments, command="lane", **options)["tpu-tests"]


def test_invoke_runs_pytest_in_a_container_and_so_does_the_printed_line(repo, tpu):
    repo.write(".hidden", "")
    tpu(
        """
        import os, pytest
        def test_surroundings():
            assert os.path.exists("/dev/vfio/0") and os.path.exists("/workspace/.hidden")
            assert os.getcwd() == "/workspace" and os.getuid() == 1234
            assert os.environ["PATH"].startswith("/opt/it's here:") and os.environ["EMPTY"] == ""
            assert os.environ["JAX_PLATFORMS"] == "tpu,cpu" and os.environ["TPU_VISIBLE_CHIPS"] == "0"
            assert os.path.exists("from the host") and os.path.exists("from the lane")
            open("/cache/entry", "w")
            with pytest.raises(OSError): open("/workspace-src/new", "w")
        def test_secret():
            raise ValueError(os.environ["HF_TOKEN"])
        """,
        container="""user = '1234'\ncaches = ['../cache:/cache']\nsecrets = ['HF_TOKEN']\nsetup = ["true\\nexport PATH=\\"/opt/it's here:$PATH\\""]""",
        lane="env = {EMPTY = ''}\nhost_setup = ['touch \"from the host\"']\nsetup = ['touch \"from the lane\"']",
        image=f"build_args = {{BASE = '{IMAGE}', PACKAGES = ''}}",
    )
    repo.env["HF_TOKEN"] = "hf_s3cret"
    repo.write("tpu.lock", "")
    output = repo.cli("tpu-tests", "--out", "out", program="invoke", status=1)
    result = repo.results()["tpu-tests"]
    assert [case["status"] for case in result["cases"]] == ["passed", "failed"], output
    assert (result["exit_code"], result["devices"]) == (1, ["0"])
    assert "ValueError: ***" in output and not (repo / "tpu.lock").exists()
    written = [path for path in (repo / "out").rglob("*") if path.is_file()]
    assert {path.stat().st_uid for path in written} == {os.getuid()}

    plan = repo.cli("tpu-tests", "--dry-run", program="invoke")
    assert "s3cret" not in output + plan + "".join(path.read_text() for path in written)
    line = re.search(r"(?ms)^ *(docker run .* lane -m -s)$", plan)[1]
    pasted = repo.cli("-c", line, program="sh", status=1)
    assert "1 failed, 1 passed" in pasted


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_lane_that_is_cut_short_in_a_container_keeps_its_results(repo, tpu, ending):
    tpu(source_of(ending), lane="timeout = 4" if ending == "hang" else "")
    check_ending(repo, run(repo, status=1), ending)


def test_a_lane_in_a_container_is_split_and_narrowed(repo, tpu):
    tpu(lane="tests = ['t']")
    for name in "abc":
        repo.write(f"t/test_{name}.py", "def test_it(): pass")
    parts = [repo.run("tpu-tests", "--part", f"{n}/2", command="lane") for n in (1, 2)]
    found = [case["test"] for part in parts for result in part.values() for case in result["cases"]]
    assert sorted(found) == [f"t/test_{name}.py::test_it" for name in "abc"]
    assert [case["file"] for case in run(repo, "--", "t/test_b.py")["cases"]] == ["t/test_b.py"]


def test_invoke_spreads_a_lane_over_containers_with_a_chip_each(repo, tpu):
    note = "def note(): open('/cache/seen', 'a').write(os.environ['TPU_VISIBLE_CHIPS'] + ' ' + os.uname()[1] + '\\n')"
    head = f"import os, time, pytest\n{note}\n"
    tpu(
        f"{head}def test_hangs(): time.sleep(300)\ndef test_after(): pass",
        container=newer_pytest(repo) + "user = '1234'\ncaches = ['../cache:/cache']",
        lane="setup = ['echo x >> /cache/set-up']\nhost_setup = ['echo x >> on-host']\ntest_timeout = 4",
        image=f"build_args = {{BASE = '{IMAGE}', PACKAGES = ''}}",
    )
    repo.write(
        "test_wide.py",
        f"{head}def test_it(): ',' in os.environ['TPU_VISIBLE_CHIPS'] or pytest.skip()",
    )
    for name in "bcdefg":
        repo.write(f"test_{name}.py", f"{head}def test_it(): note()")
    output = repo.cli(
        "tpu-tests",
        "--spread",
        "--out",
        "out",
        program="invoke",
        env={"TPU_VISIBLE_CHIPS": "0,1"},
        status=1,
    )
    cases = {case["test"]: case for result in repo.results().values() for case in result["cases"]}
    hung = cases.pop("test_a.py::test_hangs")
    assert "timed out after 4 s" in hung["message"] and "in test_hangs" in hung["message"], output
    assert [case["status"] for case in cases.values()] == ["passed"] * 8
    assert {line.split()[0] for line in (repo / "../cache/seen").read_text().splitlines()} <= {
        "0",
        "1",
    }
    # The controller, two workers, perhaps one in place of the hung one, and the one with both chips.
    assert (repo / "../cache/set-up").read_text().count("x") in (4, 5)
    assert (repo / "on-host").read_text() == "x\n"


def test_a_lane_in_a_container_reuses_by_name(repo, tpu):
    python = python_of(TRACING)
    homes = [f"{home}:{home}:ro" for home in (CACHE, python.resolve().parent.parent)]
    tpu(
        "import lib, subprocess\ndef test_it(): assert lib.a() and subprocess.run(['cat', 'notes.md'])",
        container=f"mounts = {homes}",
        lane=f"reuse = 'traced'\npython = '{python}'\n[reuse]\nignore = ['*.md']",
    )
    repo.write(".gitignore", "out\ntpu.lock")
    repo.write("test_b.py", "import lib\ndef test_it(): assert lib.B")
    for text, notes, due in [("1", "", "ab"), ("2", "", "b"), ("2", "more", "a")]:
        repo.write("lib.py", f"def a(): return 1\nB = {text}")
        repo.write("notes.md", notes)
        repo.run("tpu-tests", command="lane")
        ran = [id for id, status in repo.statuses().items() if status == "passed"]
        assert ran == [f"test_{name}.py" for name in due], repo.output


def test_the_reports_of_a_spread_lane_come_back_from_its_containers(repo, tpu):
    tpu(container=newer_pytest(repo, "pytest8"), lane="spread = true")
    flags = ["--devices-per-worker", 1, *reporting_suite(repo)]
    repo.run("tpu-tests", *flags, command="lane", env={"TPU_VISIBLE_CHIPS": "0,1"})
    check_reports(repo)


@pytest.mark.parametrize("retries", [False, True])
def test_an_ordinary_lane_runs_as_one_worker_in_its_container(repo, tpu, retries):
    container = newer_pytest(repo, "pytest8") + "caches = ['../cache:/cache']"
    tpu(container=container, lane="test_timeout = 60")
    flags = ["--enable-retry", "--retry-wait-seconds", 0] * retries + reporting_suite(repo)
    flaky = "print(os.uname()[1], file=open('/cache/seen', 'a')); assert len(set(open('/cache/seen'))) > 1"
    repo.write("test_d.py", f"import os, pytest\ndef test_it(): {flaky if retries else 'pass'}")
    repo.run("tpu-tests", *flags, command="lane", env={"TPU_VISIBLE_CHIPS": "0,1"})
    check_reports(repo, others=1)
    assert repo.results()["test_d.py"]["devices"] == ["0", "1"]
    assert len(list(repo.root.glob("out/logs/tpu-tests_*"))) == (3 if retries else 1)


def test_a_conftest_that_hangs_in_a_container_is_ended_once_it_stops_computing(repo, tpu):
    tpu(container=newer_pytest(repo), lane="test_timeout = 1")
    computes = "while time.time() < began + 12: sum(range(2_000_000)); time.sleep(0.05)"
    repo.write("conftest.py", f"import time\nbegan = time.time()\n{computes}\ntime.sleep(300)")
    results = repo.run("tpu-tests", command="lane", env={"TPU_VISIBLE_CHIPS": "0"}, status=1)
    assert "timed out after 30 s in the import of conftest.py" in results["tpu-tests"]["reason"]
    assert "line 4 in <module>" in repo.output and repo.report()["duration_s"] > 40


def test_the_projects_own_tpu_lane_can_be_tried_on_the_cpu(repo, engine):
    for name in ("examples/tinyserve", "ci_toolkit", "docker"):
        shutil.copytree(PROJECT / name, repo / name)
    shutil.copy(PROJECT / "tasks.py", repo.root)
    config = (PROJECT / "pyproject.toml").read_text()
    repo.write(
        "pyproject.toml", config.replace("containers.tpu]", "containers.tpu]\nnetwork = 'none'")
    )
    flags = ["--allow-cpu", "--image", IMAGE, "--out", "out", "--", "-k", "softmax or sampling"]
    output = repo.cli("tpu-tests", *flags, program="invoke", env={"TPU_VISIBLE_CHIPS": ""})
    assert (
        "no accelerator was used" in output and repo.results()["tpu-tests"]["counts"]["passed"] == 4
    )


@pytest.mark.parametrize(
    ("test", "container", "lane", "exit_status", "status", "words"),
    [
        ("def test_a(): pass", "", "", 0, "passed", "1 passed"),
        ("", "", "", 1, "empty", "no test"),
        (HANGS, "stop_timeout = 1", "timeout = 3", 1, "timeout", "after 3 s"),
        ("def test_a(): b'x' * 2**30", "memory = '200m'", "", 1, "failed", "out of memory"),
        ("", "setup = ['exit 7']", "", 3, "error", "set-up ended with exit status 7"),
        ("", "", "host_setup = ['exit 8']", 3, "error", "host_setup"),
    ],
    ids=["pass", "empty", "timeout", "memory", "setup", "host_setup"],
)
def test_each_ending_is_named_and_leaves_no_container(
    repo, tpu, test, container, lane, exit_status, status, words
):
    tpu(test, container, lane)
    result = run(repo, status=exit_status)
    assert result["status"] == status and words in result["reason"]


@pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda n: n.name
)
def test_no_container_outlives_a_signal(repo, engine, tpu, number):
    tpu(HANGS, "secrets = ['TOKEN']")
    toolkit = repo.start("tpu-tests", "--out", "out", program="invoke", env={"TOKEN": "s3cret"})
    read_until(toolkit, "hanging")
    assert not any(
        "s3cret" in " ".join(p.cmdline()) for p in psutil.Process(toolkit.pid).children(True)
    )
    toolkit.send_signal(number)
    toolkit.wait(7)
    if number == signal.SIGKILL:
        wait_until(lambda: not engine.others())
    else:
        assert engine.others() == [] and repo.statuses() == {"tpu-tests": "cancelled"}


@pytest.mark.parametrize(
    "sweep", [["clean"], ["lane", "tpu-tests", "--", "--version"]], ids=["clean", "preflight"]
)
def test_only_a_container_whose_owner_is_dead_is_swept_away(repo, engine, tpu, sweep):
    tpu(HANGS)
    toolkit = repo.start("lane", "tpu-tests")
    read_until(toolkit, "hanging")
    assert "0 abandoned" in repo.cli("clean")
    (helper,) = [
        p
        for p in psutil.Process(toolkit.pid).children(True)
        if "ci_toolkit.services.containers.helper" in p.cmdline()
    ]
    helper.kill()
    toolkit.wait(30)
    assert "0 abandoned" in repo.cli("clean", env={"CI_TOOLKIT_LEASE_DIR": str(repo / "elsewhere")})
    assert "1 abandoned" in repo.cli("clean", "--dry-run") and len(engine.others()) == 1
    assert "removing ci-toolkit-" in repo.start(*sweep).communicate(timeout=60)[0]


def test_a_foreign_holder_is_named_and_not_killed_and_a_held_lock_file_stays(repo, tpu):
    nodes = tpu(container="device_wait = 0.5")
    with (nodes / "0").open() as node:
        holder = subprocess.Popen(["sleep", "120"], stdin=node)
    try:
        assert f"held by sleep (pid {holder.pid}" in run(repo, status=3)["reason"]
        assert holder.poll() is None
    finally:
        holder.kill()
        holder.wait()
    with repo.write("tpu.lock", "").open("w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        run(repo)
    assert (repo / "tpu.lock").exists()


def test_no_engine_no_image_and_no_node_each_have_their_own_message(repo, tpu):
    nodes = tpu(container="pull = 'never'")
    absent = {"DOCKER_HOST": f"unix://{repo.root.parent}/absent.sock"}
    assert "no Docker engine answers" in repo.cli("lane", "tpu-tests", env=absent, status=3)
    assert "the image absent:1 is not here" in repo.cli(
        "lane", "tpu-tests", "--image", "absent:1", status=3
    )
    shutil.rmtree(nodes)
    assert "no device node" in repo.cli("lane", "tpu-tests", status=3)


def test_an_image_is_pulled_by_its_policy_with_progress(repo, engine, tpu, tmp_path):
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("nothing"))

    def output(policy, tag="1"):
        # The image has no shell, so the lane gets no further than the start of its container.
        tpu(image=f"image = '{name}:{tag}'", container=f"pull = '{policy}'")
        return repo.cli("lane", "tpu-tests", status=3)

    with image_registry(tmp_path) as address:
        name = f"{address}/tiny"
        engine.import_image_from_data(layer.getvalue(), name, "1")
        assert "error" not in engine.push(name, "1")
        engine.remove_image(f"{name}:1")
        assert "is not here" in output("never") and not engine.images(name)
        assert "Pull complete" in output("missing") and engine.images(name)
        assert "Pulling" not in output("missing")
        assert "Image is up to date" in output("always")
        assert f"could not pull the image {name}:2" in output("missing", tag="2")
        engine.remove_image(f"{name}:1")


def test_shell_opens_in_the_same_surroundings(repo, tpu):
    tpu(container="setup = ['export FROM_SETUP=yes']")
    command = [sys.executable, "-m", "ci_toolkit", "lane", "tpu-tests", "--shell"]
    typed = 'echo "$FROM_SETUP in $PWD"; exit\n'
    done = subprocess.run(
        command,
        cwd=repo.root,
        env=repo.env,
        input=typed,
        capture_output=True,
        text=True,
        timeout=90,
    )
    assert done.returncode == 0 and "yes in /workspace" in done.stdout


def test_a_suite_runs_each_file_in_a_container_under_the_probe(repo, tpu):
    tpu()
    repo.register(
        "test/good.py",
        "def test_a(): mark(os.environ['CI_ARTIFACT_DIR'] + '/cwd', os.getcwd())",
        backend="tpu",
    )
    repo.register(
        "test/bad.py",
        "import pytest\ndef test_a(): assert 0\npytest.main([__file__])",
        backend="tpu",
    )
    results = repo.run("s", "--container", "tpu", "--continue-on-error", status=1)
    assert [(repo / "out" / path).read_text() for path in results["test/good.py"]["artifacts"]] == [
        "/workspace"
    ]
    assert (
        "dropped" in results["test/bad.py"]["reason"]
        and results["test/good.py"]["status"] == "passed"
    )
    (case,) = results["test/bad.py"]["cases"]
    assert (case["test"], case["file"]) == ("test/bad.py::test_a", "test/bad.py")


def inspected(engine, root, name, devices, env=None):
    config = load_config(root)
    run = LaneRun(name=name, lane=config.settings.lanes[name])
    planned = plan(lane_items(name, run.lane, config.root, 1), PlanRequest())
    (step,) = (
        lane_work(run, planned, config, DevicePools("0,1", {}, False, config.settings))
        .jobs[0]
        .steps
    )
    spec = msgspec.json.decode(step.argv[-1], type=Spec).holding(devices)
    id = sdk.create(engine, spec, "inspected", env or {}, {})
    details = engine.inspect_container(id)
    engine.remove_container(id)
    return details["Config"], details["HostConfig"]


def test_marins_tpu_container_field_by_field(engine, monkeypatch):
    monkeypatch.setenv("IMAGE_REGISTRY", "registry.example")
    engine.tag(IMAGE, "registry.example/marin-community/marin/tpu-ci", "latest")
    root = PROJECT / "examples/marin"
    config, host = inspected(
        engine, root, "tpu-tests", [], {"HF_TOKEN": "a", "WANDB_API_KEY": "b", "OTHER": "c"}
    )
    assert config["Image"] == "registry.example/marin-community/marin/tpu-ci:latest"
    assert (host["AutoRemove"], host["ShmSize"], config["StopTimeout"]) == (True, 100 * 2**30, 5)
    assert [(d["PathOnHost"], d["PathInContainer"]) for d in host["Devices"]] == [
        ("/dev/vfio", "/dev/vfio")
    ]
    assert (host["CapAdd"], config["WorkingDir"]) == (["SYS_RESOURCE"], "/workspace")
    assert host["Ulimits"] == [{"Name": "memlock", "Soft": 68719476736, "Hard": 68719476736}]
    assert [bind for bind in host["Binds"] if ":/ci-toolkit/" not in bind] == [
        f"{root}:/workspace-src:ro",
        "/tmp/uv-cache:/tmp/uv-cache",
    ]
    assert {
        line
        for line in config["Env"]
        if not line.startswith(("PATH=", "PYTHONUNBUFFERED=", "CI_TOOLKIT_PROBE", "CI_ARTIFACT"))
    } == {
        *("HF_TOKEN=a", "WANDB_API_KEY=b", "TPU_CI=true", "JAX_COORDINATOR_ADDRESS=127.0.0.1"),
        *(
            "TPU_STDERR_LOG_LEVEL=3",
            "TPU_MIN_LOG_LEVEL=3",
            "PYTHONPATH=/workspace",
            "JAX_PLATFORMS=tpu,cpu",
        ),
        *("PJRT_DEVICE=TPU", "WANDB_MODE=offline", "UV_CACHE_DIR=/tmp/uv-cache"),
    }
    _, do, node, *rest = config["Cmd"]
    assert do == "--do" and "command -v npx" in node and "export PATH=" in node
    names = ("audio", "new_cache", "hf_checkpoints", "hf_gpt2_serialize", "gdn_layer")
    assert rest == [
        *("--cache", "/tmp/uv-cache"),
        *("--copy", "/workspace-src", "/workspace", "--cd", "/workspace", "--run", "890", "5"),
        *(
            "uv",
            "run",
            "--package",
            "marin-levanter",
            "--frozen",
            "--group",
            "test",
            "--with",
            "jax[tpu]==0.8.0",
        ),
        *("python", "/ci-toolkit/ci_toolkit/inside/start.py", "lane"),
        *("pytest", "lib/levanter/tests", "-m", "not entry and not ray and not slow and not torch"),
        *("-n", "0", "-v", "--tb=short", "--log-cli-level=WARNING", "--durations=20"),
        *(f"--ignore=lib/levanter/tests/test_{name}.py" for name in names),
    ]


def test_the_other_presets_get_just_the_leased_devices(repo, engine, monkeypatch):
    monkeypatch.setattr(grp, "getgrnam", lambda name: SimpleNamespace(gr_gid=110))
    lanes = "".join(
        f"[containers.{n}]\nimage = '{IMAGE}'\n[lanes.{n}]\ncontainer = '{n}'\ndevices = 1\n"
        for n in ("gpu", "rocm", "npu")
    )
    repo.write("ci.toml", lanes)
    config, host = inspected(
        engine, repo.root, "gpu", [Device("1", "GPU-bb")], {"CUDA_VISIBLE_DEVICES": "1"}
    )
    (request,) = host["DeviceRequests"]
    assert (request["Driver"], request["Capabilities"], request["DeviceIDs"]) == (
        "nvidia",
        [["gpu"]],
        ["GPU-bb"],
    )
    assert not any("VISIBLE" in line for line in config["Env"])
    _, host = inspected(engine, repo.root, "rocm", [Device("1", "renderD129")])
    assert ([d["PathOnHost"] for d in host["Devices"]], host["GroupAdd"]) == (
        ["/dev/kfd", "/dev/dri/renderD129"],
        ["video", "110"],
    )
    _, host = inspected(engine, repo.root, "npu", [Device("0", "davinci3")])
    assert [d["PathOnHost"] for d in host["Devices"]] == [
        "/dev/davinci_manager",
        "/dev/devmm_svm",
        "/dev/hisi_hdc",
        "/dev/davinci3",
    ]


def test_podman_is_refused_a_request_for_gpus(engine):
    sdk.check_gpu_requests(engine)
    podman = SimpleNamespace(version=lambda: {"Components": [{"Name": "Podman Engine"}]})
    with pytest.raises(HostError, match="Podman, which ignores requests for GPUs"):
        sdk.check_gpu_requests(podman)


def test_the_gpu_dockerfile_builds(repo, engine):
    repo.write("test_a.py", "def test_a(): pass")
    repo.write(
        "ci.toml",
        f"[containers.gpu]\nnetwork = 'none'\nbuild_args = {{BASE = '{IMAGE}', PACKAGES = ''}}\n[lanes.g]\ncontainer = 'gpu'\ndevices = 1",
    )
    assert "Successfully built" in repo.cli("lane", "g", "--devices", "", "--allow-cpu")


@pytest.mark.parametrize("ending", ["timeout", "cancelled"])
def test_a_test_in_a_container_unwinds_when_it_is_stopped(repo, tpu, ending):
    body = "import time\ndef test_a():\n    try: print('hanging'); time.sleep(300)\n    finally: print('un' + 'wound')"
    tpu(body, lane=f"timeout = {8 if ending == 'timeout' else 300}")
    toolkit = repo.start("lane", "tpu-tests", "--out", "out")
    read_until(toolkit, "hanging")
    if ending == "cancelled":
        toolkit.terminate()
    toolkit.communicate(timeout=60)
    assert repo.statuses() == {"tpu-tests": ending} and "unwound" in repo.log("tpu-tests")


def test_any_user_of_a_container_finds_the_compile_cache_at_one_path(repo, tpu):
    test = """
        import os
        from ci_toolkit.inside.caching import store
        def test_it():
            assert store.settings().own == "/ci-toolkit/cache" and os.environ["CCACHE_DIR"] == "/own"
            os.makedirs(os.environ["TRITON_CACHE_DIR"])
            if store.load("jax", "key"):
                return store.note("hit", "jax")
            store.note("miss", "jax"), store.save("jax", "key", files={"program": b""})
    """
    lane = "compile_cache = true\nenv = {CCACHE_DIR = '/own'}"
    tpu(test, container=newer_pytest(repo) + "user = '1234'", lane=lane)
    run(repo)
    assert repo.report()["compile_cache"]["misses"] == 1
    repo.run("tpu-tests", "--spread", command="lane", env={"CI_MERGE_REQUEST_IID": "8"})
    assert "had 1 hit and 0 misses" in repo.output and "1 passed" in repo.output


def test_a_cache_that_exists_keeps_its_mode_and_the_run_says_what_to_do(repo, tpu):
    private, caches = repo / "../private", "['../private:/a', '../new:/b', '../private:/c:ro']"
    private.mkdir(0o700)
    exports = "setup = ['export INNER_TOKEN=$(echo abcdefghijklm | tr a-m n-z)']"
    test = "import os\ndef test_a(): open('/b/entry', 'w'); print(os.environ['INNER_TOKEN'])"
    tpu(test, container=f"user = '1234'\ncaches = {caches}\n{exports}")
    run(repo)
    assert stat.S_IMODE(private.stat().st_mode) == 0o700 and (repo / "../new/entry").exists()
    (warning,) = (text for text in repo.report()["warnings"] if "cannot write" in text)
    assert str(private.resolve()) in warning and "`user`" in warning
    assert "***" in repo.log("tpu-tests") and "nopqrstuvwxyz" not in repo.log("tpu-tests")
