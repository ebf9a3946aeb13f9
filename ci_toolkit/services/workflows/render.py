"""The pieces that our workflows share, and their YAML."""

from collections.abc import Sequence
from typing import Any

import yaml

from ci_toolkit.model.config import Workflow

Table = dict[str, Any]
#: The first majors that run on Node 24: GitHub's runners no longer have Node 20.
CHECKOUT = {"uses": "actions/checkout@v5"}
UPLOAD = {"uses": "actions/upload-artifact@v6"}
DOWNLOAD = {"uses": "actions/download-artifact@v7"}
PATHS_FILTER = {"uses": "dorny/paths-filter@v4"}
HEADER = "# Written by `ci-toolkit workflow`. Change the config and run that again.\n"


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", data, "|" if "\n" in data else None)


_Dumper.add_representer(str, _Dumper.represent_str)


def as_yaml(content: Table) -> str:
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)


def text(words: str) -> str:
    """So that GitHub takes no part of it for an expression."""
    return words.replace("${{", "${{ '${{' }}")


def labels(runs_on: Sequence[str]) -> str | list[str]:
    return runs_on[0] if len(runs_on) == 1 else list(runs_on)


def around(workflow: Workflow, *steps: Table) -> list[Table]:
    own_checkout = any(
        str(step.get("uses")).startswith("actions/checkout@") for step in workflow.before
    )
    return [*([] if own_checkout else [CHECKOUT]), *workflow.before, *steps]
