"""The manual's commands, configs and programs are run, page by page, in a copy of the project."""

import contextlib
import json
import re
import runpy
import shutil
import sys
import tomllib
from statistics import mean, median

import msgspec
import pytest

from benchmarks import chart
from ci_toolkit.commands import SUMMARIES
from ci_toolkit.config import load_config
from ci_toolkit.config.document import Document
from ci_toolkit.model import config, result
from tests.environments import TRACING, python_of
from tests.harness import PROJECT, need
from tests.stand_ins import gpus
from tests.stand_ins.github import TOKEN, GitHub, actions_log

PAGES = [PROJECT / "README.md", *sorted((PROJECT / "docs").glob("*.md"))]
INSTALL = re.compile(r"python3 -m venv .* && pip install [^&]* && ")
#: Other tests run these against a real engine, a real cluster and a stand-in SDK.
ONLY_PLANNED = re.compile(r"[tg]pu-tests|--slurm|--device SM")
#: These tests themselves, and the benchmarks.
NOT_RUN = re.compile(r"nox -s lint tests|python -m benchmarks")
NEXT = "the-next-command"
#: What a command must print. The first row that matches it counts.
PRINTS = [
    (r"^cd ", r"^$"),
    (r"--slurm", r"#!/bin/(ba)?sh"),
    (r"tpu-tests --container=", r"python\S* -m pytest"),
    (r"tpu-tests", r"docker run --rm"),
    (r"--device SM", r"SM8650"),
    (r"--repeat 3", r"0 of 3"),
    (r"run .*--failed", r"--failed: \d+ file"),
    (r"^ci-toolkit list", r"test_softmax\.py"),
    (r"^ci-toolkit plan", r"part 1/\d"),
    (r"^ci-toolkit history", r"slowest\n +\S+ +unit-cpu "),
    (r"update-est-times --dry-run", r"read 1 log"),
    (r"update-est-times", r"estimate"),
    (r"^ci-toolkit parse", r'"passed":[1-9]'),
    (r"^ci-toolkit bundle", r"\.zip"),
    (r"workflow --check", r"^$|matches|up to date"),
    (r"^ci-toolkit workflow", r"wrote \.github/workflows/"),
    (r"^ci-toolkit init", r"try: nox -s runtime_1gpu"),
    (r"^ci-toolkit check", r"0 finding"),
    (r"^ci-toolkit doctor", r"ok +python"),
    (r"^ci-toolkit schema", r'"compile_cache"'),
    (r"^python -c", r"True"),
    (r"^(ci-toolkit|nox|invoke) ", r"(?m)^PASSED \S+.*: .*[1-9]\d* passed"),
]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if (blocks(p, "sh") or blocks(p, "python")) and p.name != "walkthrough.md"],
    ids=lambda page: page.name,
)
def test_commands_and_programs_run(repo, page):
    shutil.copytree(PROJECT / "examples", repo / "examples")
    for name in ("pyproject.toml", "noxfile.py", "tasks.py", ".gitignore"):
        shutil.copy(PROJECT / name, repo.root)
    repo.git("remote", "add", "origin", "https://github.com/o/r")
    repo.commit()
    repo.tool("sinfo", "#!/bin/sh\nexit 1")
    with contextlib.closing(GitHub()) as github:
        github.add_run(("runtime-1gpu", "success", actions_log("filename='/w/a.py', elapsed=1,")))
        hidden = dict.fromkeys(["CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES"], "")
        repo.env |= {
            "GITHUB_API_URL": github.url,
            "GH_TOKEN": TOKEN,
            "DOCKER_HOST": f"unix://{repo.root.parent}/none",
            **hidden,
        }
        for block in blocks(page, "sh"):
            if "presmoke" in block:
                need(shutil.which("cmake") and shutil.which("cc"), "cmake and a C compiler")
            lines = [
                INSTALL.sub("", line.partition("  #")[0])
                for line in block.splitlines()
                if not NOT_RUN.search(line)
            ]
            planned = [
                re.sub(r"( -- -k .*)?$", r" --dry-run\1", line, count=1)
                if ONLY_PLANNED.search(line)
                else line
                for line in lines
            ]
            # doctor rightly finds that this host lacks the engine that the example's lanes need.
            script = f"\necho {NEXT}\n".join(planned).replace("doctor", "doctor || [ $? = 3 ]")
            outputs = repo.cli("-ec", script, program="bash").split(f"{NEXT}\n")
            for line, output in zip(planned, outputs, strict=False):
                expected = next(text for command, text in PRINTS if re.search(command, line))
                assert re.search(expected, output), (line, output)
        for program in blocks(page, "python"):
            repo.cli(repo.write("sample.py", program), program=sys.executable)


def steady(line):
    """Without what differs from run to run: times, seeds, commits, and the order in which files end."""
    line = line.replace("--devices none --jobs 2 ", "")  # These make any host one with two cores.
    return " ".join(re.sub(r"\b[0-9a-f]{12}\b|[\d.]+ ?s\b|\[\d+/|SEED=\d+|==+", "N", line).split())


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "console")], ids=lambda p: p.name)
def test_the_console_shows_what_the_page_says(repo, page):
    """A block that begins with a file's name in a comment is written to that file."""
    shutil.copytree(PROJECT / "examples/plain", repo.root, dirs_exist_ok=True)
    repo.env["PATH"] = f"{python_of(TRACING).parent}:{repo.env['PATH']}"
    repo.env["CI_TOOLKIT_JOBS"] = "2"
    if page.name == "sharing.md":
        gpus.install(repo, count=1)
    else:
        repo.env["CI_TOOLKIT_DEVICES"] = "none"
    repo.env |= {"PYTEST_XDIST_AUTO_NUM_WORKERS": "2", "EMAIL": "test@example.invalid"}
    repo.env |= dict.fromkeys(("GIT_AUTHOR_NAME", "GIT_COMMITTER_NAME"), "test")
    repo.commit()
    for language, block in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", page.read_text()):
        if named := re.match(r"# (\S+\.(?:py|toml))\n", block):
            repo.write(named[1], block)
        for entry in re.split(r"(?m)^\$ ", block)[1:] if language == "console" else ():
            command, *shown = entry.splitlines()
            is_red = any(line.startswith("FAILED") for line in shown)
            output = repo.cli("-c", command, program="bash", status=int(is_red))
            printed = list(map(steady, output.splitlines()))
            expected = [steady(line) for line in shown if line != "…"]
            assert set(expected) <= set(printed) if "…" in shown else expected == printed, output


def test_troubleshooting_quotes_messages_that_exist():
    source = "".join(path.read_text() for path in (PROJECT / "ci_toolkit").rglob("*.py"))
    source = re.sub(r'"\s*\n\s*f?"', "", source)
    quoted = re.findall(r"(?m)^\| `(.*?)` \|", (PROJECT / "docs/troubleshooting.md").read_text())
    assert len(quoted) > 25
    missing = {text for text in quoted if not all(piece in source for piece in text.split(" … "))}
    assert missing <= {"ModuleNotFoundError", "Address already in use"}


def test_config_samples_load(tmp_path):
    samples = [sample for page in PAGES for sample in blocks(page, "toml")]
    assert len(samples) > 5
    for sample in samples:
        (tmp_path / "ci.toml").write_text(sample)
        if "example.toml" in sample.partition("\n")[0]:
            document = Document(tmp_path / "ci.toml")
            document.convert(document.table, config.Example)
        else:
            load_config(tmp_path)


def section(page, start, end):
    """The text of a page from the one line that starts so, up to the next that matches `end`."""
    text = (PROJECT / "docs" / page).read_text()
    (found,) = re.findall(rf"(?ms)^{re.escape(start)}.*?(?=^{end}|\Z)", text)
    return found


def keys_of(table):
    return set(table.__struct_encode_fields__)


def test_the_config_reference_is_current_and_has_every_table():
    reference = runpy.run_path(str(PROJECT / "docs/config_reference.py"))
    assert reference["page"]() == (PROJECT / "docs/config.md").read_text(), "run `nox -s docs`"
    _, tables = msgspec.json.schema_components([config.Settings, config.Example])
    assert set(tables) <= {table.__name__ for _, table in reference["SECTIONS"]}


@pytest.mark.parametrize(
    ("start", "table"),
    [
        ("| Field |", result.Run),
        ("| `device_use`", result.DeviceUse),
        ("| In a result |", result.Result),
        ("| `counts`", result.Counts),
        ("| `cases`", result.Case),
        ("| `steps`", result.StepResult),
    ],
)
def test_every_field_of_the_results_is_in_the_reference_in_its_own_place(start, table):
    text = section("results.md", start, r"\|" if "`" in start else "$")
    assert keys_of(table) <= set(re.findall(r"`(\w+)`", text))


def test_links_lead_somewhere_and_every_page_and_command_is_listed():
    readme = PAGES[0].read_text()
    for page in PAGES:
        assert all(
            (page.parent / target).exists()
            for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
        ), page
        for target, anchor in re.findall(r"\]\(([^)#:]*)#([^)]+)\)", page.read_text()):
            headings = re.findall(
                r"(?m)^#+ (.*)", (page.parent / (target or page.name)).read_text()
            )
            assert anchor in [
                re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings
            ], page
        assert page == PAGES[0] or f"docs/{page.name}" in readme
    assert all(f"`{name}" in (PROJECT / "docs/commands.md").read_text() for name in SUMMARIES)


def test_the_architecture_page_gives_the_layers_that_the_linter_holds():
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())
    layers = project["tool"]["importlinter"]["contracts"][0]["layers"]
    rows = re.findall(r"(?m)^\| (`.*?) \|", section("architecture.md", "## Layers", "## "))
    assert [row.replace("`", "").replace(",", " |") for row in rows] == layers


def test_every_figure_of_the_readme_stands_on_the_performance_page():
    figures = re.findall(r"\*\*([\d.]+[\N{MULTIPLICATION SIGN}%])\*\*", PAGES[0].read_text())
    page = (PROJECT / "docs/performance.md").read_text()
    assert len(figures) >= 3 and [figure for figure in figures if f" {figure}" not in page] == []


def test_the_chart_and_the_performance_page_show_what_was_measured():
    assert chart.chart() == chart.CHART.read_text(), "run `python -m benchmarks.chart`"
    for file in chart.MEASURED.glob("*.json"):
        times = json.loads(file.read_text())
        ours, row = times["ci-toolkit"], section("performance.md", f"| {file.stem} |", r"\||$")
        figures = (*map(mean, times.values()), median(ours), max(ours))
        assert re.findall(r"([\d.]+) s", row) == [f"{seconds:.1f}" for seconds in figures]


def test_the_architecture_page_names_only_files_that_exist():
    names = set(re.findall(r"`([\w/]+/\w+\.py)`", (PROJECT / "docs/architecture.md").read_text()))
    assert len(names) > 30
    assert [n for n in names if not any((PROJECT / top / n).exists() for top in (".", "ci_toolkit"))] == []  # fmt: skip
