import click

from ci_toolkit.commands import SUMMARIES
from ci_toolkit.commands.wiring import options
from ci_toolkit.commands.wiring.output import say
from ci_toolkit.config import load_config
from ci_toolkit.model.errors import InputError, ToolkitError
from ci_toolkit.registry.configured import scan_configured
from ci_toolkit.repo.reading import read_text
from ci_toolkit.repo.writing import write_whole
from ci_toolkit.services.workflows import est_times
from ci_toolkit.services.workflows.render import HEADER, as_yaml
from ci_toolkit.services.workflows.tests import tests_workflow


@click.command("workflow")
@click.option(
    "--est-times", "weekly", is_flag=True, help="The weekly job that proposes new estimates."
)
@click.option("--check", is_flag=True, help="Exit 1 if the committed file has drifted.")
@options.dry_run
def command(weekly: bool, check: bool, dry_run: bool) -> int:
    """Write the GitHub workflow from the config.

    \b
    Example:
      ci-toolkit workflow --check
    """
    config = load_config()
    settings = config.settings
    if weekly:
        file, content = est_times.FILE, est_times.est_times_workflow(settings.workflow)
    else:
        enabled = [r for r in scan_configured(config).checked() if r.disabled is None]
        # Unless it is named, a suite that its own flag would leave empty gets no job.
        named = settings.workflow.suites is not None
        suites = {r.suite for r in enabled if named or r.nightly == settings.suite(r.suite).nightly}
        file = settings.workflow.file
        content = tests_workflow(settings, sorted(suites), list(SUMMARIES))
    text, path = HEADER + as_yaml(content), config.root / file
    present = read_text(path).replace("\r\n", "\n") if path.exists() else None
    if check and present != text:
        again = "ci-toolkit workflow --est-times" if weekly else "ci-toolkit workflow"
        raise ToolkitError(f"{file} does not match the config. Run `{again}`.")
    if dry_run:
        click.echo(text, nl=False)
    elif present != text:
        if present and not present.startswith(HEADER):
            raise InputError(f"{file} was not written by us. Move it, or set [workflow] file.")
        write_whole(path, text.encode())
        say(f"wrote {file}")
    if not settings.workflow.before and not check:
        say("note: nothing installs ci_toolkit in the jobs. Add such steps as [[workflow.before]].")
    return 0
