import os
from itertools import chain

import click

from ci_toolkit.adopt.diagnose import diagnose
from ci_toolkit.adopt.trial import try_devices
from ci_toolkit.commands.output import stdout_screen
from ci_toolkit.config import load_config
from ci_toolkit.model.errors import HostError
from ci_toolkit.registry.configured import scan_configured


@click.command("doctor")
@click.option("--try", "tries", is_flag=True, help="Also start torch or JAX on each device.")
def command(tries: bool) -> int:
    """Show what this host has and lacks. Exit 3 if it lacks what the config needs.

    \b
    Example:
      ci-toolkit doctor --try
    """
    config, screen, status = load_config(), stdout_screen(), 0
    registrations = scan_configured(config).registrations
    trials = try_devices(config, registrations, os.environ) if tries else ()
    for topic, finding, remedy, needed in chain(
        diagnose(config, registrations, os.environ), trials
    ):
        mark, style = (
            ("ok", None) if not remedy else ("FAULT", "red") if needed else ("note", "yellow")
        )
        screen.line(f"{mark:<6}{topic:<8} {finding}", style)
        if remedy:
            screen.line(f"{'':15}{remedy}")
            status = HostError.exit_status if needed else status
    return status
