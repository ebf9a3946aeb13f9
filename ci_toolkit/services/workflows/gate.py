"""When a job runs, and the one required check, which proves that all that was due has passed."""

from collections.abc import Mapping, Sequence

from ci_toolkit.model.config import Workflow
from ci_toolkit.services.workflows.entries import EVENTS, WorkflowEntry
from ci_toolkit.services.workflows.render import Table, expression, labels, literal, text

NAME = "ci-passed"
CHANGES = "changes"
CHECK = "check"
#: A self-hosted runner may have any other label, `ubuntu-h100` too.
_GITHUB_HOSTED = {
    *("ubuntu-latest", "ubuntu-slim", "windows-latest", "windows-11-arm", "macos-15-intel"),
    *(f"ubuntu-{year}.04{arm}" for year in (22, 24, 26) for arm in ("", "-arm")),
    *(f"windows-{year}" for year in (2022, 2025)),
    *(f"macos-{v}{size}" for v in ("latest", 14, 15, 26) for size in ("", "-large", "-xlarge")),
}
_NOT_A_FORK = (
    "(github.event_name != 'pull_request' || "
    "github.event.pull_request.head.repo.full_name == github.repository)"
)
# GitHub limits the length of a script that holds an expression, so the facts come as variables.
_VERDICT = """\
status=0
for n in $(seq "$JOBS"); do
  read -r due allowed results name <<END
$(printenv "JOB_$n")
END
  if [ "$due" != true ]; then
    echo "not due: $name"
  elif [ "$allowed" = skip ]; then
    echo "not due for a fork: $name" | tee -a "$GITHUB_STEP_SUMMARY"
  elif [ "$allowed" != true ]; then
    echo "::error::$name was withheld from a fork. Push the branch to this repository."
    status=1
  else
    case ",$results," in
      *,failure,*) echo "::error::$name failed."; status=1 ;;
      *,cancelled,*) echo "::error::$name was cancelled."; status=1 ;;
      *,skipped,* | *,,*) echo "::error::$name was due, but did not run."; status=1 ;;
      *) echo "passed: $name" ;;
    esac
  fi
done
exit "$status"
"""


def for_us(entries: Sequence[WorkflowEntry], workflow: Workflow) -> str:
    """A condition that is false if a label that is not ours has started the run.

    It is empty where no label starts the workflow.
    """
    names = sorted({entry.settings.pr_label for entry in entries if entry.settings.pr_label})
    ours = [f"github.event.label.name == {literal(name)}" for name in names]
    if workflow.label_prefix is not None:
        ours.append(f"startsWith(github.event.label.name, {literal(workflow.label_prefix)})")
    return f"(github.event.action != 'labeled' || {' || '.join(ours)})" if ours else ""


def due(entry: WorkflowEntry, is_for_us: str) -> list[str]:
    """The conditions under which it must run."""
    own, conditions = entry.settings, [is_for_us] if is_for_us else []
    if len(entry.events) < len(EVENTS):
        events = (f"github.event_name == '{event}'" for event in EVENTS if event in entry.events)
        conditions.append(f"({' || '.join(events) or 'github.event_name == null'})")
    if own.pr_label:
        has_label = f"contains(github.event.pull_request.labels.*.name, {literal(own.pr_label)})"
        conditions.append(f"(github.event_name != 'pull_request' || {has_label})")
    if own.paths:  # If the filter itself fails, it runs.
        conditions.append(f"needs.{CHANGES}.outputs.{entry.id} != 'false'")
    return conditions


def is_hosted(runs_on: Sequence[str]) -> bool:
    return len(runs_on) == 1 and runs_on[0] in _GITHUB_HOSTED


def allowed(entry: WorkflowEntry, workflow: Workflow, split: bool) -> list[str]:
    """A fork's code must not reach our own runners, and a fork has no secrets for the cloud."""
    hosted = is_hosted(entry.runs_on) and (not split or is_hosted(workflow.runs_on))
    return [] if hosted and entry.command != "cloud" else [_NOT_A_FORK]


def not_failed(job: str) -> str:
    return f"needs.{job}.result != 'failure' && needs.{job}.result != 'cancelled'"


def required_check(
    entries: Sequence[WorkflowEntry], jobs_of: Mapping[str, Sequence[str]], workflow: Workflow
) -> Table:
    """The `ci-passed` job. It checks nothing out, so it is safe on any runner."""
    env: Table = {"JOBS": len(entries)}
    is_for_us = for_us(entries, workflow)
    for number, entry in enumerate(entries, 1):
        jobs = jobs_of[entry.id]
        conditions = (due(entry, is_for_us), allowed(entry, workflow, split=len(jobs) > 1))
        results = ",".join(expression(f"needs.{job}.result") for job in jobs)
        name = " ".join([*entry.name.split(), *entry.variant])
        facts = [*(expression(*own) if own else "true" for own in conditions), results]
        if conditions[1] and entry.settings.forks == "skip":
            facts[1] = expression(*conditions[1], "'true' || 'skip'")
        env[f"JOB_{number}"] = " ".join([*facts, text(name)])
    changes = [CHANGES] if any(entry.settings.paths for entry in entries) else []
    return {
        # A run in which nothing is due must not replace the verdict of the one that tested.
        "name": expression(is_for_us, f"'{NAME}' || 'label-ignored'") if is_for_us else NAME,
        "needs": [*changes, *(job for jobs in jobs_of.values() for job in jobs)],
        # With any further condition it could be skipped, and a skipped check counts as passed.
        "if": "always()",
        "runs-on": labels(workflow.runs_on),
        "timeout-minutes": 10,
        "steps": [{"name": "Check every job that was due", "run": _VERDICT, "env": env}],
    }
