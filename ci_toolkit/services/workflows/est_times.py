"""The weekly workflow that opens a pull request with new estimates."""

from ci_toolkit.model.config import Workflow
from ci_toolkit.services.workflows.render import INSTALL_VARIABLES, Table, around, labels

FILE = ".github/workflows/ci-toolkit-est-times.yml"
_BRANCH = "ci-toolkit/est-times"
_PROPOSE = f"""\
git ls-files -z --others --exclude-standard -- '*durations*' | xargs -0 -r git add --intent-to-add
git diff --quiet && exit 0
git config user.name 'github-actions[bot]'
git config user.email 'github-actions[bot]@users.noreply.github.com'
git switch -C {_BRANCH}
git commit -am 'Update est_time'
git -c credential.helper= -c 'credential.helper=!gh auth git-credential' \\
  push --force origin {_BRANCH}
if [ -n "$(gh pr list --head {_BRANCH} --json number --jq '.[].number')" ]; then
  gh pr edit {_BRANCH} --body-file "$RUNNER_TEMP/body.md"
else
  gh pr create --head {_BRANCH} --title 'Update est_time' --body-file "$RUNNER_TEMP/body.md"
fi
"""


def est_times_workflow(workflow: Workflow) -> Table:
    env = {"GH_TOKEN": "${{ github.token }}"}
    # A pull request that is made with the workflow's own token starts no checks.
    author = {"GH_TOKEN": "${{ secrets.CI_TOOLKIT_PR_TOKEN || github.token }}"}
    update = 'exec ci-toolkit update-est-times --markdown "$RUNNER_TEMP/body.md"'
    job = {
        "runs-on": labels(workflow.runs_on),
        "timeout-minutes": 60,
        "permissions": {"actions": "read", "contents": "write", "pull-requests": "write"},
        "steps": around(
            workflow,
            {"name": "Update the estimates", "run": update, "env": env},
            {"name": "Open a pull request", "run": _PROPOSE, "env": author},
        ),
    }
    return {
        "name": "Update est_time",
        "on": {"schedule": [{"cron": "17 5 * * 1"}], "workflow_dispatch": {}},
        "permissions": {},
        "concurrency": {"group": "${{ github.workflow }}"},
        "env": INSTALL_VARIABLES,
        "jobs": {"update": job},
    }
