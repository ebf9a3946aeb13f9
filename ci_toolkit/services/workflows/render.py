"""The pieces that our workflows share, and their YAML."""

from collections.abc import Sequence
from typing import Any

import yaml

from ci_toolkit.model.config import Workflow

Table = dict[str, Any]
#: The first majors that run on Node 24: GitHub's runners no longer have Node 20.
CHECKOUT: Table = {"uses": "actions/checkout@v5", "with": {"persist-credentials": False}}
UPLOAD = {"uses": "actions/upload-artifact@v6"}
DOWNLOAD = {"uses": "actions/download-artifact@v7"}
RESTORE_CACHE = {"uses": "actions/cache/restore@v5"}
SAVE_CACHE = {"uses": "actions/cache/save@v5"}
PATHS_FILTER = {"uses": "dorny/paths-filter@v4"}
IS_A_PULL_REQUEST = "github.event_name == 'pull_request'"
HEADER = "# Written by `ci-toolkit workflow`. Change the config and run that again.\n"
# Only three programs go on PATH, so that `python3` stays the tests' own.
_INSTALL = """\
missing=
for program in ci-toolkit nox invoke; do command -v "$program" >/dev/null || missing=1; done
[ -n "$missing" ] || exit 0
if [ -z "$SOURCE" ]; then
  echo "::error::ci-toolkit, nox or invoke is missing. Set [workflow] install in the config."
  exit 1
fi
home="$RUNNER_TEMP/ci-toolkit"
for python in python3 python3.14 python3.13 python3.12 python3.11 \\
  "$RUNNER_TOOL_CACHE"/Python/3.1[1-4]*/*/bin/python3; do
  if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null &&
    "$python" -m venv --clear "$home/venv"; then
    "$home/venv/bin/python" -m pip install --quiet --disable-pip-version-check "$SOURCE"
    mkdir -p "$home/bin"
    for program in ci-toolkit nox invoke; do ln -sf "$home/venv/bin/$program" "$home/bin/"; done
    echo "$home/bin" >>"$GITHUB_PATH"
    exit 0
  fi
done
echo "::error::ci-toolkit needs Python 3.11 or later, with venv. Install one in [workflow] before."
exit 1
"""
#: For the top of a workflow, so that the script stands there once.
INSTALL_VARIABLES = {"CI_TOOLKIT_INSTALL": _INSTALL}


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", data, "|" if "\n" in data else None)


_Dumper.add_representer(str, _Dumper.represent_str)


def as_yaml(content: Table) -> str:
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)


def text(words: str) -> str:
    """Escapes text, so that GitHub takes no part of it for an expression."""
    return words.replace("${{", "${{ '${{' }}")


def labels(runs_on: Sequence[str]) -> str | list[str]:
    return runs_on[0] if len(runs_on) == 1 else list(runs_on)


def literal(words: str) -> str:
    """A string inside an expression."""
    return "'" + words.replace("'", "''") + "'"


def expression(*conditions: str) -> str:
    return f"${{{{ {' && '.join(conditions)} }}}}"


def around(
    workflow: Workflow, *steps: Table, before: Sequence[Table] = (), checkout: Table = CHECKOUT
) -> list[Table]:
    """The steps, after those that provide the checkout and the toolkit."""
    first = [*workflow.before, *before]
    own_checkout = any(str(step.get("uses")).startswith("actions/checkout@") for step in first)
    install = {
        "name": "Install ci-toolkit",
        "run": 'eval "$CI_TOOLKIT_INSTALL"',
        "env": {"SOURCE": workflow.install or ""},
    }
    return [*([] if own_checkout else [checkout]), *first, install, *steps]
