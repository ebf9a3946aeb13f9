import re
from xml.etree import ElementTree

import cmarkgfm
from cmarkgfm.cmark import Options

from ci_toolkit.model.result import Case, Status
from ci_toolkit.reports.summary import LIMIT, append_summary
from tests.reports.runs import HOSTILE, failing_cases, result, run_of


def rendered(path):
    """By GitHub's own renderer. Parsing it as XML proves that every element is closed."""
    html = cmarkgfm.github_flavored_markdown_to_html(path.read_text(), Options.CMARK_OPT_UNSAFE)
    return ElementTree.fromstring(f"<body>{html}</body>")


def test_50000_failures_and_a_100_mb_log_fit_with_the_structure_whole(tmp_path):
    with (tmp_path / "log").open("w") as log:
        log.writelines([HOSTILE * 10_000] * 110 + ["the last words"])
    assert (tmp_path / "log").stat().st_size > 10**8
    failed = result(HOSTILE, Status.FAILED, cases=failing_cases(50_000), reason=HOSTILE)
    path = tmp_path / "summary.md"
    path.write_text("earlier " * 20_000)
    append_summary(run_of(failed, result("f", Status.FLAKY), warnings=(HOSTILE,)), tmp_path, path)
    assert path.stat().st_size <= LIMIT
    page = rendered(path)
    assert {element.tag for element in page.iter()} == {
        *(
            "body",
            "p",
            "h2",
            "h3",
            "ul",
            "li",
            "span",
            "details",
            "summary",
            "pre",
            "div",
            "b",
            "br",
        ),
        *("table", "thead", "tbody", "tr", "th", "td"),
    }
    assert [h.text for h in page.findall("h3")] == [
        "Notes",
        "Failures",
        "Flaky",
        "Slowest",
        "Log tails",
    ]
    (group,), (log_tail,) = page.findall("div"), page.findall("details/pre")
    assert group.find("p/b").text == f"50000 failed: {HOSTILE.splitlines()[0]}"
    assert group.find("pre").text.endswith(f"49 {HOSTILE}\nand 49950 more in results.json")
    assert group.find("details/pre").text == (HOSTILE * 3).partition("\n\n")[2]
    assert log_tail.text.endswith("the last words")


def test_groups_that_do_not_fit_are_counted(tmp_path):
    kinds = ("".join(chr(0x67 + int(digit)) for digit in str(n)) for n in range(20_000))
    cases = [Case(kind, "failed", message=f"{kind} {HOSTILE}") for kind in kinds]
    append_summary(run_of(result("a", Status.FAILED, cases=cases)), tmp_path, tmp_path / "md")
    page = rendered(tmp_path / "md")
    assert f"{20_000 - len(page.findall('div'))} of 20000 in Failures" in page[-1].text


def test_a_run_appends_its_summary_and_annotates_its_failures(repo):
    repo.register("test/a, b.py", "def test_a():\n    assert 0, '100% wrong\\n::warning::x'")
    repo.register("off.py", more=", disabled='no driver'")
    env = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(repo / "summary.md")}
    output = repo.cli("run", "s", env=env, status=1)
    line = len((repo / "test/a, b.py").read_text().splitlines())
    (annotation,) = re.findall(r"(?m)^::error .*", output)
    assert annotation.startswith(
        f"::error file=test/a%2C b.py,line={line},title=test/a%2C b.py%3A%3Atest_a::AssertionError: 100%25 wrong%0A"
    )
    text = "".join(rendered(repo / "summary.md").itertext())
    assert all(
        words in text
        for words in (
            "Failed: s",
            "1 skipped, 1 failed",
            "no driver",
            "Where the time went",
            "100% wrong",
        )
    )
    repo.write("summary.md", "x" * (LIMIT - 10))
    assert "already full" in repo.cli("run", "s", env=env, status=1)
    assert (repo / "summary.md").stat().st_size == LIMIT - 10
