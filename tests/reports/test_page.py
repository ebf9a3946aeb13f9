"""The HTML report, in real Chromium."""

import shutil

import msgspec
import pytest
from playwright.sync_api import sync_playwright

from ci_toolkit.model.result import Status
from ci_toolkit.reports import charts
from tests.harness import need
from tests.reports.runs import HOSTILE, failing_cases, result, run_of
from tests.stand_ins import gpus

pytestmark = pytest.mark.xdist_group("browser")


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("google-chrome")
    need(path, "Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=path, args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )


@pytest.fixture
def opened(browser):
    """Opens a report, and in the end checks that it asked for nothing and raised nothing."""
    page, seen = browser.new_page(), []
    page.on("request", lambda request: request.is_navigation_request() or seen.append(request.url))
    page.on("dialog", lambda dialog: (seen.append(dialog.message), dialog.dismiss()))
    page.on("pageerror", seen.append)
    page.on("console", lambda message: seen.append(message.text))
    yield lambda path: (page.goto(path.as_uri()), page)[1]
    page.close()
    assert seen == []


def report_of(repo, run):
    repo.write("out/results.json", msgspec.json.encode(run))
    repo.write("out/log", HOSTILE.encode())
    repo.cli("report", "out")
    return repo / "out/report.html"


def column(page, number=1):
    return page.locator(f"#jobs tbody td:nth-child({number})").all_text_contents()


def test_a_real_run_shows_its_failure_its_retry_and_a_row_for_each_device(repo, opened):
    repo.register("bad.py", "print('the cause'); sys.exit(1)", backend="cuda")
    repo.register(
        "flaky.py", "if not os.path.exists('once'): mark('once'); assert 0", backend="cuda"
    )
    repo.register("slow.py", "until('once'); time.sleep(3)", backend="cuda")
    flags = [
        "--devices",
        "0,1,2,3",
        "--devices-per-file",
        "1",
        "--enable-retry",
        "--retry-wait-seconds",
        "0",
        "--continue-on-error",
    ]
    repo.run("s", *flags, status=1)
    page = opened(repo / "out/report.html")
    assert (
        page.inner_text("h1") == "Failed s"
        and page.locator(".log pre").first.inner_text() == "the cause"
    )
    page.click("details[open] > summary")
    page.locator(".rows .bar.failed[title^='bad.py']").first.click()
    assert "bad.py" in page.inner_text("details[open]")
    assert page.locator(".rows .name").all_text_contents() == [f"cuda {n}" for n in range(4)]
    assert page.locator(".rows .retry").get_attribute("title").startswith("flaky.py")
    assert page.inner_text(".rows .last") == "slow.py"
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light


def test_hostile_names_and_output_stay_text(repo, opened):
    page = opened(
        report_of(
            repo,
            run_of(
                result(HOSTILE, Status.FAILED, cases=failing_cases(1), reason=HOSTILE),
                result('" onclick="alert(1)'),
            ),
        )
    )
    assert (
        column(page) == [HOSTILE, '" onclick="alert(1)']
        and page.locator(".log pre").text_content() == HOSTILE
    )
    assert page.locator("img, [onclick], h1 ~ h1").count() == 0


def test_10000_jobs_sort_and_filter_by_keyboard(repo, opened):
    jobs = [
        result(
            f"t{n}.py",
            Status.SKIPPED if n == 77 else Status.PASSED,
            n // 8 * 20,
            1 + n % 11,
            str(n % 8),
        )
        for n in range(10_000)
    ]
    page = opened(report_of(repo, run_of(*jobs)))
    assert page.inner_text("#count") == "300 of 10000 shown"
    page.get_by_role("button", name="Job", exact=True).press("Enter")
    assert column(page)[:11] == [f"t{n}.py" for n in range(11)]
    page.keyboard.press("Tab"), page.keyboard.press("Tab"), page.keyboard.press("Enter")
    assert column(page, 3)[0] == "11.0s"
    page.keyboard.press("Enter")
    assert column(page, 3)[0] == "1.0s"
    page.locator("#filter").press_sequentially("T9999")
    assert column(page) == ["t9999.py"]
    page.fill("#filter", ""), page.select_option("#status", "skipped")
    assert column(page) == ["t77.py"]
    page.locator(".rows .last").press("Enter")
    assert page.evaluate("document.activeElement.cells[0].textContent") == "t9998.py"


def test_in_a_very_large_run_rows_of_passes_are_joined_but_gaps_and_failures_stay(monkeypatch):
    monkeypatch.setattr(charts, "_MOST_BARS", 3)
    starts = {"a": 0, "b": 1, "bad": 2, "c": 3, "after a gap": 6, "d": 7, "last": 8}
    run = run_of(
        *(
            result(id, Status.FAILED if id == "bad" else Status.PASSED, at)
            for id, at in starts.items()
        )
    )
    (row,) = charts.timeline(run).rows
    assert [(bar.result.id, bar.more) for bar in row.bars] == [
        ("a", 1),
        ("bad", 0),
        ("c", 0),
        ("after a gap", 1),
        ("last", 0),
    ]


def test_sharers_are_stacked_above_their_devices_memory(repo, opened):
    gpus.install(repo, count=1)
    for name, other in ("ab", "ba"):
        body = f"import gpus; held = gpus.allocate(20_389); mark('{name}'); until('{other}'); gpus.await_reading(); mark('{name}.read'); until('{other}.read')"
        repo.register(f"{name}.py", body, backend="cuda")
    repo.write(
        "ci.toml",
        "[defaults]\npack_by_memory = true\njobs_per_device = 2\nmemory_mb = {'*' = 21000}",
    )
    repo.run("s")
    page = opened(repo / "out/report.html")
    upper, lower = (bar.bounding_box() for bar in page.locator(".track .bar").all())
    chart, area = (page.locator(name).bounding_box() for name in (".memory", ".memory polygon"))
    assert upper["y"] + upper["height"] <= lower["y"] < chart["y"]
    assert area["height"] == pytest.approx(chart["height"] / 2, abs=1)
    assert "peak 39.8 of 80 GB" in page.inner_text("#timeline")
