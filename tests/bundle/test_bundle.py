import ast
import hashlib
import json
import os
import random
import stat
import subprocess
import tomllib
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ci_toolkit.bundle import Entry, write_zip
from ci_toolkit.bundle.entries import FILE
from ci_toolkit.bundle.templates import fill_template
from ci_toolkit.bundle.unpack import unpack_bundle
from ci_toolkit.model.errors import InputError
from tests.harness import PROJECT


def bundle(repo, files, *arguments, **options):
    repo.write("ci.toml", f"[bundles.b]\nfiles = [{files}]")
    return repo.cli("bundle", "b", "--out", "b.zip", *arguments, **options)


def names(path):
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
        return archive.namelist()


@pytest.mark.parametrize(
    ("variant", "tests"),
    [
        ([], ["bench"]),
        (["--test", "backend-ops"], ["backend_ops"]),
        (["--test", "all"], ["backend_ops", "bench"]),
    ],
)
def test_llama_cpps_layout(repo, variant, tests):
    repo.write("pkg/bin/llama-cli", "", executable=True)
    (repo / "pkg/lib.so").symlink_to(repo.write("elsewhere/lib.so.1", "library"))
    flags = ["--pkg-dir", repo / "pkg", "--model-url", "https://x.test/m", "--out", repo / "b.zip"]
    repo.cli("bundle", "phone", *variant, *flags, cwd=PROJECT / "examples/phone")
    assert names(repo / "b.zip") == [
        *(
            "llama_cpp_bundle/bin/llama-cli",
            "llama_cpp_bundle/lib.so",
            "pytest.ini",
            "requirements.txt",
            "tests/conftest.py",
        ),
        *(f"tests/test_{name}_posix.py" for name in tests),
        *("tests/utils.py", "MANIFEST.toml"),
    ]
    with zipfile.ZipFile(repo / "b.zip") as archive:
        assert archive.read("pytest.ini") == b"[pytest]\naddopts = --junitxml=results.xml\n"
        assert archive.read("llama_cpp_bundle/lib.so") == b"library"


def test_the_same_input_gives_the_same_bytes_with_modes_links_and_a_manifest(repo):
    noise = random.Random(0).randbytes(3 << 20)
    mixed = b"text " * 500_000 + noise + bytes(byte % 16 for byte in noise[: 2 << 20])
    contents = {"weights": noise, "lib/é mixed.so.1": mixed, "run": b"#!/bin/sh"}
    for name, content in contents.items():
        repo.write(f"pkg/{name}", content, executable=name == "run")
    repo.write("pkg/lib/debug.o", "")
    (repo / "pkg/lib/short.so").symlink_to(repo / "pkg/lib/é mixed.so.1")
    (repo / "pkg/empty").mkdir()
    repo.write("ci.toml", "[bundles.b]\nexclude = ['*.o']\nfiles = [{from = 'pkg', to = ''}]")
    repo.cli("bundle", "b", "--out", "pkg/b.zip")
    first = (repo / "pkg/b.zip").read_bytes()
    os.utime(repo / "pkg/run", (0, 0))
    (repo / "pkg/weights").chmod(0o600)
    repo.cli("bundle", "b", "--out", "pkg/b.zip", env={"TZ": "Asia/Tokyo"}, preexec_fn=one_core)
    assert (repo / "pkg/b.zip").read_bytes() == first
    assert names(repo / "pkg/b.zip") == [
        "empty/",
        "lib/short.so",
        "lib/é mixed.so.1",
        "run",
        "weights",
        "MANIFEST.toml",
    ]
    with zipfile.ZipFile(repo / "pkg/b.zip") as archive:
        assert archive.getinfo("weights").compress_type == zipfile.ZIP_STORED
        assert archive.getinfo("lib/é mixed.so.1").compress_size < 0.6 * len(mixed)
    unpack_bundle(repo / "pkg/b.zip", repo / "back")
    assert (
        os.readlink(repo / "back/lib/short.so") == "é mixed.so.1"
        and (repo / "back/lib/short.so").read_bytes() == mixed
    )
    assert stat.S_IMODE((repo / "back/run").stat().st_mode) == 0o755
    listed = {
        name: {"sha256": hashlib.sha256(data).hexdigest(), "size": len(data)}
        for name, data in contents.items()
    }
    assert tomllib.loads((repo / "back/MANIFEST.toml").read_text()) == {
        "format": 1,
        "files": listed,
    }


def one_core():
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])


def test_globs_and_renames(repo):
    for name in ("build/a.so", "build/sub/b.so", "build/c.txt"):
        repo.write(name, "")
    bundle(
        repo,
        "{from = 'build/**/*.so', to = 'lib'}, {from = 'build/c.txt', to = 'doc/'}, {from = 'build/c.txt', to = 'd'}",
    )
    assert names(repo / "b.zip") == ["d", "doc/c.txt", "lib/a.so", "lib/sub/b.so", "MANIFEST.toml"]


def test_files_past_the_limit_of_plain_zip(repo, monkeypatch):
    """With that limit lowered from 2 GiB, which saves a minute."""
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 1 << 20)
    content = b"weights " * (1 << 19)
    write_zip([Entry("big", FILE, len(content), repo.write("big", content))], repo / "b.zip")
    with zipfile.ZipFile(repo / "b.zip") as archive:
        assert archive.getinfo("big").extract_version == zipfile.ZIP64_VERSION
        assert archive.read("big") == content


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ("{from = 'absent'}", "absent is missing"),
        ("{from = 'pkg/*.none'}", "holds no file"),
        ("{from = 'pkg/t.py', template = true}", "t.py:2: it needs a value for <<MODEL_URL>>"),
        ("{from = '<<PKG_DIR>>'}", "--pkg-dir"),
        ("{from = 'pkg/t.py', to = 'x'}, {content = '', to = './x'}", "would both be at x"),
        ("{from = 'pkg/t.py', to = 'x'}, {content = '', to = 'x/y'}", "would both be at x"),
        ("{from = 'pkg/t.py', to = '../x'}", "not a valid path inside"),
        ("{from = 'pkg'}", "leaves its source folder"),
        ("{from = 'loop', follow_links = true}", "in a circle"),
        ("{to = 'x'}", "ci.toml:2"),
    ],
)
def test_a_fault_is_found_before_anything_is_written(repo, files, words):
    repo.write("pkg/t.py", "#\nURL = '<<MODEL_URL>>'")
    (repo / "pkg/out").symlink_to("../b.zip")
    (repo.write("loop/a", "").parent / "again").symlink_to(".")
    repo.write("b.zip", "the old one")
    assert words in bundle(repo, files, status=2)
    assert (repo / "b.zip").read_text() == "the old one"


VALUES = st.text(st.sampled_from("a/é😀'\"\\\n\r{}$`&;# <>"))


@given(
    VALUES,
    st.sampled_from(
        ['"<<K>>"', "'''<<K>>'''", 'f"{""}<<K>>"'.replace('""', "''"), "r'<<K>>'", "<<K>>"]
    ),
)
def test_a_value_cannot_change_the_python_around_it(value, form):
    try:
        filled = fill_template("t", "t.py", f"# é <<K>>\nx = {form}\n".encode(), {"K": value})
    except InputError:
        assert form.startswith("r")
        return
    assert len(ast.parse(filled).body) == 1
    namespace = {}
    exec(filled, namespace)
    assert namespace["x"] == value


@given(VALUES)
def test_a_value_stays_text_in_shell_and_json(value):
    script = fill_template("t", "t.sh", b'# it\'s\nprintf %s "<<K>>" -<<K>>', {"K": value})
    assert subprocess.check_output(["sh", "-c", script]).decode() == f"{value}-{value}"
    assert json.loads(fill_template("t", "t.json", b'["<<K>>"]', {"K": value})) == [value]


def test_results_are_packed_for_upload(repo):
    repo.register("a.py")
    log = repo.run("s")["a.py"]["log"]
    repo.cli("bundle", "--results", "out", "--out", "out/all.zip")
    assert {"results.json", "junit.xml", log} < set(names(repo / "out/all.zip"))
    assert repo.json("parse", "out/all.zip")["counts"]["passed"] == 1
