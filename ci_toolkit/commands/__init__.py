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
    "cloud": "Run a bundle on rented devices.",
    "bundle": "Pack a build with its tests, or a run's results, as a zip.",
    "merge": "Give one verdict from a run's parts, and prove that they add up.",
    "report": "Write a run's HTML report.",
    "update-est-times": "Rewrite est_time in the test files from measured times.",
    "parse": "Read test reports and logs.",
    "history": "Show the slowest, flakiest and slowing files, and what each suite costs.",
    "init": "Write the config, noxfile.py and tasks.py for this repository.",
    "check": "Lint the config, the registrations and the workflows.",
    "doctor": "Show what this host has and lacks, with the remedies.",
    "schema": "Print the JSON Schema of the config.",
    "workflow": "Write the GitHub workflow from the config.",
    "clean": "Remove our containers whose run is dead.",
}


def load(name: str) -> click.Command:
    command: click.Command = import_module(f"{__name__}.{name.replace('-', '_')}").command
    return command
