"""One module for each command. Its options are declared there, once, for all three front ends."""

from importlib import import_module

import click

#: Kept here so that --help loads no command.
SUMMARIES = {
    "run": "Run registered test files: whole suites, one part of them, or single files.",
    "list": "List the registrations.",
    "plan": "Show how a suite splits into parts.",
    "lane": "Run one pytest invocation, on the host or in a container.",
    "pipeline": "Build, run and verify examples.",
    "update-est-times": "Rewrite est_time in the test files from measured times.",
    "parse": "Read test reports and logs.",
    "workflow": "Write the GitHub workflow from the config.",
    "clean": "Remove our containers whose run is dead.",
}


def load(name: str) -> click.Command:
    command: click.Command = import_module(f"{__name__}.{name.replace('-', '_')}").command
    return command
