"""One module for each command. Its options are declared there, once, for all three front ends."""

from importlib import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    import click

#: Kept here so that --help loads no command.
SUMMARIES = {
    "run": "Run test files: suites, parts, single files or single tests.",
    "pytest": "Run pytest on every device at once, with no config.",
    "list": "List the registrations.",
    "plan": "Show how a suite or a lane splits into parts.",
    "lane": "Run one pytest invocation, on the host or in a container.",
    "pipeline": "Build, run and verify examples.",
    "cloud": "Run a bundle on rented devices.",
    "bundle": "Pack a build with its tests, or a run's results, as a zip.",
    "merge": "Prove that a run's parts add up, and give one verdict.",
    "report": "Write a run's HTML report.",
    "update-est-times": "Rewrite est_time in the test files from measured times.",
    "parse": "Read test reports and logs.",
    "history": "Show slow, flaky and failing tests, and each suite's cost.",
    "triage": "Find the cause of each failure, by experiment.",
    "init": "Write the config, noxfile.py and tasks.py.",
    "check": "Lint the config, the registrations and the workflows.",
    "doctor": "Show what this host has and lacks, with the remedies.",
    "schema": "Print the JSON Schema of the config.",
    "workflow": "Write the GitHub workflow from the config.",
    "clean": "Remove the containers that a killed run left behind.",
}
#: In nox and invoke, these win over a suite or lane of the same name. A newer command does not.
NAMES_TAKEN = tuple(name for name in SUMMARIES if name not in ("pytest", "triage"))

_OVERVIEW = """\
Usage: ci-toolkit COMMAND [ARGS]...

  CI for accelerator monorepos. Commands work from any folder of the repository.

Options:
  --version   Show the version and exit.
  -h, --help  Show this message; after a command, its flags and an example.

Commands:
"""


def overview() -> str:
    return _OVERVIEW + "\n".join(f"  {name:<18}{summary}" for name, summary in SUMMARIES.items())


def load(name: str) -> "click.Command":
    command: click.Command = import_module(f"{__name__}.{name.replace('-', '_')}").command
    return command
