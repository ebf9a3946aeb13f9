"""The lane that `ci-toolkit pytest` runs, which no config declares."""

import os

from ci_toolkit.model.config import A_YEAR, Config, Lane

PLAIN_NAME = "pytest"


def plain_lane(config: Config) -> Lane:
    """As pytest does, it runs in the current folder and has no time limit."""
    return Lane(
        spread=True,
        cwd=os.path.relpath(os.getcwd(), config.root),
        timeout=A_YEAR,
        secrets=config.settings.defaults.secrets,
    )
