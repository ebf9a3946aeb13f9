"""One module for each command. Its options are declared there, once, for all three front ends."""

from importlib import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    import click

#: Kept here so that --help loads no command.
_BY_TASK = {
    "Run your pytest tests": {
        "pytest": "Run pytest on every device at once, with no config.",
        "triage": "Find the cause of each failure, by experiment.",
        "history": "Show slow and flaky tests, and where the hours go.",
        "report": "Write a run's HTML report.",
    },
    "Set up CI": {
        "init": "Write the config, noxfile.py and tasks.py.",
        "lane": "Run a lane: a pytest invocation that the config names.",
        "workflow": "Write the GitHub workflow from the config.",
        "plan": "Show how a lane or a suite splits into parts.",
        "merge": "Prove that a run's parts add up, and give one verdict.",
        "check": "Lint the config, the test files and the workflows.",
    },
    "Give each test file a process": {
        "run": "Run test files: suites, parts, single files or single tests.",
        "list": "List the files that are registered in suites.",
        "update-est-times": "Rewrite est_time in the test files from measured times.",
    },
    "Test compiled code": {
        "pipeline": "Build, run and verify examples.",
        "bundle": "Pack a build with its tests, or a run's results, as a zip.",
        "cloud": "Run a bundle on rented devices.",
    },
    "Look after a host and its files": {
        "doctor": "Show what this host has and lacks, with the remedies.",
        "clean": "Remove the containers that a killed run left behind.",
        "parse": "Read test reports and logs.",
        "schema": "Print the JSON Schema of the config.",
    },
}
SUMMARIES = {name: summary for group in _BY_TASK.values() for name, summary in group.items()}
#: In nox and invoke, these win over a suite or lane of the same name. A newer command does not.
NAMES_TAKEN = tuple(name for name in SUMMARIES if name not in ("pytest", "triage"))

_START = """\
Usage: ci-toolkit COMMAND [ARGS]...

  Type `ci-toolkit pytest -n auto` where you would type `pytest`.
  `ci-toolkit COMMAND --help` shows a command's flags and an example.
"""
_END = """
Options:
  --version         Show the version and exit.
  -h, --help        Show this message and exit."""


def overview() -> str:
    groups = (
        f"\n{task}:\n" + "".join(f"  {name:<18}{summary}\n" for name, summary in group.items())
        for task, group in _BY_TASK.items()
    )
    return _START + "".join(groups) + _END


def load(name: str) -> "click.Command":
    command: click.Command = import_module(f"{__name__}.{name.replace('-', '_')}").command
    return command
