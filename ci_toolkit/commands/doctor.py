import os

import click

from ci_toolkit.adopt.diagnose import diagnose
from ci_toolkit.commands.wiring.output import stdout_screen
from ci_toolkit.config import load_config
from ci_toolkit.model.errors import HostError
from ci_toolkit.registry.configured import scan_configured


@click.command("doctor")
def command() -> int:
    """Show what this host has and lacks. Exit 3 if it lacks what the config needs.

    \b
    Example:
      ci-toolkit doctor
    """
    config, screen, status = load_config(), stdout_screen(), 0
    registrations = scan_configured(config).registrations
    for topic, finding, remedy, needed in diagnose(config, registrations, os.environ):
        mark, style = (
            ("ok", None) if not remedy else ("FAULT", "red") if needed else ("note", "yellow")
        )
        screen.line(f"{mark:<6}{topic:<8} {finding}", style)
        if remedy:
            screen.line(f"{'':15}{remedy}")
            status = HostError.exit_status if needed else status
    return status
