import click

from ci_toolkit.commands.output import print_json
from ci_toolkit.config.descriptions import described_schema
from ci_toolkit.model.config import Settings


@click.command("schema")
def command() -> int:
    """Print the JSON Schema of ci.toml, for an editor.

    \b
    Example:
      ci-toolkit schema > ci.schema.json
    """
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    print_json(dialect | described_schema(Settings))
    return 0
