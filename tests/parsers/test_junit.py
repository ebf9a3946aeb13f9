import gzip
import json
import zipfile

import msgspec
import pytest

from ci_toolkit.model.errors import InputError
from ci_toolkit.model.result import Counts
from ci_toolkit.parsers import inputs, parse
from tests.harness import SHARED, needs_shared

REPORT = """<?xml version="1.0" encoding="{}"?>
<testsuites><testsuite name="outer"><testsuite name="inner">
<testcase classname="k" name="é" time="1,234.5"/>
<testcase classname="k" name="é" time="0,25"><flakyFailure message="once"/></testcase>
<testcase name="rerun"><failure message="a\x1b[0m&#27;&#x0;&amp;b"/><rerunFailure/></testcase>
<testcase name="both"><skipped/><failure/><error>\x00why</error></testcase>
<testcase name="off" status="notrun" time="nan"/>
<testcase/>
</testsuite><error message="class set-up"/></testsuite></testsuites>"""


@needs_shared
def test_public_reports_give_their_expected_counts():
    expected = json.loads((SHARED / "reports/expected.json").read_text())
    assert set(expected) == {path.name for path in (SHARED / "reports").glob("*.xml")}
    for name, counts in expected.items():
        if counts == "error":
            with pytest.raises(InputError, match=name):
                parse(SHARED / "reports" / name)
        else:
            assert msgspec.structs.asdict(parse(SHARED / "reports" / name).counts) == counts, name


@pytest.mark.parametrize("block", [1 << 20, 61])
@pytest.mark.parametrize(
    ("declared", "encoding"),
    [
        ("UTF-8", "utf-8"),
        ("UTF-8", "utf-8-sig"),
        ("UTF-16", "utf-16"),
        ("UTF-8", "utf-16"),
        ("UTF-16", "utf-16-be"),
        ("UTF-16", "utf-8"),
        ("UTF-16", "utf-16-le"),
        ("ISO-8859-1", "latin-1"),
        ("ISO-8859-1", "utf-16"),
        ("GBK", "gbk"),
        ("no-such-encoding", "utf-8"),
    ],
)
def test_reports_are_read_as_they_are_really_written(
    tmp_path, monkeypatch, declared, encoding, block
):
    monkeypatch.setattr(inputs, "BLOCK", block * 2)
    (tmp_path / "r").write_bytes(REPORT.format(declared).encode(encoding))
    assert [(c.id, c.status, c.duration_s, c.message) for c in parse(tmp_path / "r").cases] == [
        ("k::é", "passed", 1234.5, ""),
        ("k::é", "passed", 0.25, ""),
        ("rerun", "failed", 0, "a[0m&b"),
        ("both", "error", 0, "why"),
        ("off", "skipped", 0, ""),
        ("(unnamed)", "passed", 0, ""),
        ("outer", "error", 0, "class set-up"),
    ]


def test_a_failure_that_only_the_totals_tell_is_not_lost(tmp_path):
    (tmp_path / "r").write_text(
        '<testsuites errors="1"><testsuite errors="1"><testcase/></testsuite></testsuites>'
    )
    assert parse(tmp_path / "r").counts == Counts(passed=1, error=1)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (REPORT.format("UTF-8")[:200].encode(), "cut short"),
        (b"<?xml version='1.0'?><coverage/>", "not JUnit"),
        (b"<!DOCTYPE t [<!ENTITY a 'b'>]><testsuite name='&a;'/>", "entity"),
        (b"", "no test results"),
        (b"<html>Bad gateway</html>", "no test results"),
        (b'{"format": 1, "results": [', "damaged"),
        (b'{"format": 99, "results": []}', "Upgrade"),
        (gzip.compress(b"<testsuite/>" * 99)[:-12], "cut short"),
        (b"PK\x03\x04 and no more", "damaged"),
        (gzip.compress(gzip.compress(gzip.compress(gzip.compress(b"x")))), "packed over"),
    ],
    ids=range(10),
)
def test_a_damaged_or_foreign_file_is_an_error_that_names_it(repo, content, words):
    repo.write("my report", content)
    output = repo.dispatch("parse", "my report", "--json", status=2)
    assert output.startswith("error: ") and "my report" in output and words in output


def test_folders_and_archives_are_read_and_other_files_passed_over(repo):
    one = b"<testsuite><testcase/></testsuite>"
    repo.write("all/a.xml.gz", gzip.compress(one))
    repo.write("all/notes.txt", "nothing")
    with zipfile.ZipFile(repo / "all/b.zip", "w") as archive:
        archive.writestr("x/b.xml", one)
        archive.writestr("c.gz", gzip.compress(one))
    repo.register("a.py", "def test_a(): pass")
    repo.cli("run", "s", "--out", "all/ours")
    assert repo.json("parse", "all")["counts"] == {
        "passed": 4,
        "failed": 0,
        "error": 0,
        "skipped": 0,
    }
    assert "passed over all/notes.txt" in repo.cli("parse", "all")


def test_an_archive_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "MOST_UNPACKED", 1000)
    (tmp_path / "a.gz").write_bytes(gzip.compress(b" " * 2000))
    with pytest.raises(InputError, match="unpacks to over"):
        parse(tmp_path / "a.gz")
