"""The config keys that mean the same in several tables, each with its type, default and meaning.

The order of a table's fields is public, so tables cannot inherit these. Each declares the key as
`name: Key = default(Key)`.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, field

from ci_toolkit.model.failure_patterns import OUT_OF_MEMORY

A_YEAR = 365 * 24 * 3600

Count = Annotated[int, Meta(ge=1, le=4096)]
Seconds = Annotated[float, Meta(ge=0, le=A_YEAR)]
Limit = Annotated[float, Meta(gt=0, le=A_YEAR)]
Text = Annotated[str, Meta(pattern=r"^[^\x00]*$")]
Texts = tuple[Text, ...]
Event = Literal["push", "pull_request", "merge_group", "schedule", "workflow_dispatch"]
ReuseMode = Literal["off", "exact", "traced"]
Steps = tuple[dict[str, Any], ...]
_NEVER_RETRIED = (r"^(SyntaxError|ImportError|ModuleNotFoundError|MemoryError):", *OUT_OF_MEMORY)


def default(key: Any) -> Any:
    return key.__metadata__[-1]


InContainer = Annotated[str | None, field(default=None)]
"""Run the tests or steps in this container."""
Parts = Annotated[Count | None, field(default=None)]
"""The number of parts that `plan` and the workflow make. Default: 1"""
Cwd = Annotated[Text, field(default=".")]
"""The folder in which the tests run. A lane's paths are relative to it."""
Args = Annotated[Texts, field(default=())]
"""Further arguments, for each of a suite's files or for a lane's pytest."""
SetupTimeout = Annotated[Limit, field(default=3600)]
"""The time limit for each set-up command, and for each of a suite's `warmup` and `after_each`."""
EnableRetry = Annotated[bool, field(default=False)]
"""Run a failed file or test again in a new process, if `retry_on` and `retry_never` allow it."""
MaxAttempts = Annotated[Count, field(default=2)]
"""The most attempts when retry is on, counting the first."""
RetryWait = Annotated[Seconds, field(default=60)]
"""The pause before a retry."""
RetryOn = Annotated[Texts, field(default=(r"^(AssertionError|Failed|TimeoutError):",))]
"""Regular expressions for `Kind: message`. A failure is retried only if it matches one.
Default: assertions and `TimeoutError`"""
RetryNever = Annotated[Texts, field(default=_NEVER_RETRIED)]
"""Regular expressions for the failures that are never retried. They win over `retry_on`.
Default: syntax and import errors, and out-of-memory"""
Exclusive = Annotated[Texts, field(default=())]
"""Globs for the files that get the host to themselves."""
Locks = Annotated[dict[str, Texts], field(default_factory=dict)]
"""Named locks, each with the globs of the files that hold it. Those files never overlap."""
FailOnUnrun = Annotated[bool | None, field(default=None)]
"""With `true`, fail if any test did not run or every test skipped. With `false`, only warn.
Default: fail if a test cannot run, or if a whole run on an accelerator skipped every test"""
ExitWait = Annotated[Seconds, field(default=120)]
"""How long a process may take to exit once its tests have ended. 0 means no limit."""
Artifacts = Annotated[Texts, field(default=())]
"""Globs for the files to keep with the results."""
ReusePasses = Annotated[ReuseMode, field(default="off")]
"""Skip the files or cells whose stored pass still holds. Only suites have `traced`."""
CompileCache = Annotated[bool, field(default=False)]
"""Keep what JAX, Triton, Inductor and ccache compile, for later runs."""

Paths = Annotated[Texts, field(default=())]
"""Globs for the files that matter to it. `--changed-since` and the workflow skip it if none of them
has changed."""
RunsOn = Annotated[Texts, field(default=("ubuntu-latest",))]
"""The labels of the runner for the workflow's job."""
TimeoutMinutes = Annotated[Count | None, field(default=None)]
"""The time limit of the workflow's job. Default: a lane's own limits added up, or else 360"""
Needs = Annotated[Texts, field(default=())]
"""Names or globs of the earlier stages. The workflow's job runs only if none of them has failed."""
Events = Annotated[tuple[Event, ...] | None, field(default=None)]
"""The GitHub events on which the workflow's job is due. Default: all events"""
PrLabel = Annotated[Text | None, field(default=None)]
"""For a pull request, the workflow's job is due only if it has this label."""
MaxParallel = Annotated[Count | None, field(default=None)]
"""The most parts that the workflow runs at once."""
Before = Annotated[Steps, field(default=())]
"""Workflow steps to run before the tests, each as a table."""
After = Annotated[Steps, field(default=())]
"""Workflow steps to run after the tests, each as a table."""
