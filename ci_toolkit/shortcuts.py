"""The names that nox and invoke offer, and the command line that each stands for."""

from pathlib import Path
from typing import NamedTuple

import click

from ci_toolkit import commands
from ci_toolkit.config import load_config
from ci_toolkit.model.config import is_suite_glob, task_name
from ci_toolkit.model.errors import ToolkitError
from ci_toolkit.registry.configured import scan_configured

#: As --suite, which would also ask for the old runners' closing block.
SESSION_FLAG = "--session-suite"


class Shortcut(NamedTuple):
    #: With dashes, as invoke spells it.
    name: str
    command: str
    summary: str
    #: The suite, lane or the like that the command is given first.
    subject: str | None = None

    @property
    def arguments(self) -> list[str]:
        if self.subject is None:
            return [self.command]
        return [self.command, *([SESSION_FLAG] if self.command == "run" else []), self.subject]


def shortcuts(folder: Path) -> list[Shortcut]:
    """Every name that the front ends offer. Where two are equal, the first wins.

    If the config or a marker cannot be read, only the names that come from it are missing.
    """
    own = [Shortcut(name, name, summary) for name, summary in commands.SUMMARIES.items()]
    found = [shortcut for shortcut in own if shortcut.name in commands.NAMES_TAKEN]
    try:
        config = load_config(folder)
        suites = {name for name in config.settings.suites if not is_suite_glob(name)}
        found += [_named("run", "suite", suite) for suite in sorted(suites)]
        lanes = (name for name, lane in config.settings.lanes.items() if not lane.template)
        found += [_named("lane", "lane", name) for name in lanes]
        found += [_named("pipeline", "pipeline", name) for name in config.settings.pipelines]
        found += [_named("cloud", "cloud job", name) for name in config.settings.cloud]
        registered = {r.suite for r in scan_configured(config).registrations}
        found += [_named("run", "suite", suite) for suite in sorted(registered - suites - {""})]
    except ToolkitError as error:
        click.echo(f"error: {error}", err=True)
    found += own
    return list({shortcut.name: shortcut for shortcut in reversed(found)}.values())[::-1]


def _named(command: str, kind: str, subject: str) -> Shortcut:
    return Shortcut(task_name(subject), command, f"Run the {kind} {subject}.", subject)
