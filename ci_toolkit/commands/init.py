import os
import shutil
import sys
import tomllib
from pathlib import Path

import click
from msgspec.structs import replace

from ci_toolkit.adopt.config_text import config_text
from ci_toolkit.adopt.lint import run_by_nothing
from ci_toolkit.adopt.propose import Proposal, propose, propose_ignore, propose_lanes, savings
from ci_toolkit.adopt.source import own_source
from ci_toolkit.commands import options
from ci_toolkit.commands.output import say, stdout_screen, warn
from ci_toolkit.config import load_config
from ci_toolkit.config.load import settings_of
from ci_toolkit.devices import find_pool
from ci_toolkit.model.config import Settings, Workflow, task_name
from ci_toolkit.model.errors import InputError
from ci_toolkit.model.registration import Registration
from ci_toolkit.registry.configured import scan_configured
from ci_toolkit.repo.git import default_branch
from ci_toolkit.repo.reading import decode, read_bytes
from ci_toolkit.repo.writing import write_whole
from ci_toolkit.reports.screen import Screen
from ci_toolkit.reports.text import columns, duration

_FRONT_ENDS = {
    "noxfile.py": "from ci_toolkit.nox import add_sessions\n\nadd_sessions()\n",
    "tasks.py": "from ci_toolkit.invoke import collection\n\nns = collection()\n",
}
_MOST_SUITES = 15
_MANY_FILES = 100
#: What the saving is worked out for, on a host that has no device.
_USUAL_HOST = 8


@click.command("init")
@click.option("--pyproject", is_flag=True, help="Add a table to pyproject.toml instead of ci.toml.")
@options.dry_run
def command(pyproject: bool, dry_run: bool) -> int:
    """Write the config, noxfile.py and tasks.py for this repository. Nothing is overwritten.

    \b
    Example:
      ci-toolkit init --pyproject
    """
    config, screen = load_config(), stdout_screen()
    found = scan_configured(config)
    if not config.file and (count := len(found.registrations or found.unregistered)) > _MANY_FILES:
        say(f"following the imports of {count} test files, to see which can run side by side")
    files: dict[str, bytes] = {}
    if config.file:
        screen.line(f"kept {config.file.name}")
        settings, reasons = config.settings, []
    else:
        if found.registrations or found.findings:
            proposal = propose(config.root, found.registrations)
        else:
            has_gpu = any(find_pool(b, None, os.environ).on_host for b in ("cuda", "amd"))
            proposal = propose_lanes(config.root, found.unregistered, has_gpu)
        propose_ignore(config.root, proposal)
        source = own_source(config.root)
        if source.requirement:
            proposal.tables["workflow"] = {"install": source.requirement}
        if (branch := default_branch(config.root)) not in ("", *Workflow().branches):
            proposal.tables.setdefault("workflow", {})["branches"] = [branch]
        if source.warning:
            warn(source.warning)
        files.update([_config_file(config.root, proposal, pyproject)])
        settings = settings_of(proposal.tables)
        reasons = [
            f"{key}: {reason}" for key, listed in proposal.reasons.items() for reason in listed
        ]
    for name, text in _FRONT_ENDS.items():
        if not os.path.lexists(config.root / name):
            files[name] = text.encode()
        elif b"ci_toolkit" not in read_bytes(config.root / name):
            screen.line(f"kept {name}; add to it: {'; '.join(filter(None, text.splitlines()))}")
    for name, content in files.items():
        screen.line(f"{'would write' if dry_run else 'wrote'} {name}", "bold")
        if dry_run:
            click.echo(decode(content))
        else:
            write_whole(config.root / name, content)
    screen.lines(reasons)
    if not config.file:
        _mention_reuse(screen, "lane" if settings.lanes else "suite")
    if found.findings or run_by_nothing(replace(config, settings=settings), found):
        warn("some test files are unreadable, or nothing runs them: run `ci-toolkit check`.")
    if any(r.backend != "cpu" for r in found.registrations) and not config.file:
        screen.line("before `ci-toolkit workflow`, give each suite the `runs_on` of its devices")
    _show_savings(screen, settings, found.registrations)
    return 0


def _mention_reuse(screen: Screen, table: str) -> None:
    screen.line(
        f'add reuse = "traced" to a {table}, and a pull request runs only what it can affect'
    )
    screen.line("to try that first, run with --reuse-audit: all files run, and it names any miss")


def _config_file(root: Path, proposal: Proposal, pyproject: bool) -> tuple[str, bytes]:
    if not pyproject:
        return "ci.toml", config_text(proposal).encode()
    path = root / "pyproject.toml"
    old = read_bytes(path) if path.exists() else b""
    newline = "\r\n" if b"\r\n" in old else "\n"
    gap = "" if not old else "\n" if old.endswith(b"\n") else "\n\n"
    new = (
        old + (gap + config_text(proposal, ("tool", "ci_toolkit"))).replace("\n", newline).encode()
    )
    try:
        tomllib.loads(new.decode("utf-8-sig"))
    except ValueError as error:
        raise InputError(
            f"{path} cannot have [tool.ci_toolkit] added at its end ({error}). Drop --pyproject."
        ) from error
    return path.name, new


def _show_savings(screen: Screen, settings: Settings, registrations: list[Registration]) -> None:
    backends = {r.backend for r in registrations}
    pools = {b: find_pool(settings.vendor(b), None, os.environ) for b in backends - {"cpu"}}
    for failure in sorted({pool.failure for pool in pools.values() if pool.failure}):
        warn(f"{failure}. Repair the driver.")
    here = {"cpu": 1} | {backend: len(pool.devices) for backend, pool in pools.items()}
    devices = {backend: count or _USUAL_HOST for backend, count in here.items()}
    ranked = sorted(savings(settings, registrations, devices), key=lambda s: s.after - s.before)
    if not ranked:
        lanes = [name for name, lane in settings.lanes.items() if not lane.template]
        if lanes:
            screen.line(f"try: ci-toolkit lane {lanes[0]}")
        elif settings.suites:
            screen.line(
                "No file is registered yet: `ci-toolkit check --fix --suite NAME` does that."
            )
        else:
            screen.line("try: ci-toolkit pytest -n auto")
        return
    # Under pipx, the nox that can import the toolkit is not on PATH.
    has_nox = os.path.dirname(shutil.which("nox") or "") == os.path.dirname(sys.executable)
    session = f"nox -s {task_name(ranked[0].suite).replace('-', '_')}"
    screen.line(f"try: {session if has_nox else f'ci-toolkit run {ranked[0].suite}'}")
    screen.line(
        "By the estimates, one file at a time against side by side (warm start not counted):",
        "bold",
    )
    rows = [
        (
            *(s.suite, duration(s.before), "to", duration(s.after), f"{s.at_once} at a time"),
            "on this host"
            if here[s.backend]
            else f"given {_USUAL_HOST} {s.backend} devices; "
            + ("this host's are not known" if pools[s.backend].failure else "this host has none"),
        )
        for s in ranked[:_MOST_SUITES]
    ]
    screen.lines(columns(rows, "<>>><<"), "  ")
