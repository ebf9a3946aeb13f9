"""Decides a step's status, and whether to try again. Pure."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ci_toolkit.model.job import Evidence, Retry, Step
from ci_toolkit.model.result import Counts, Status
from ci_toolkit.runner.host.supervisor import Ending
from ci_toolkit.runner.probe_report import ProbeReport
from ci_toolkit.stop import signal_name

#: How pytest, and unittest from Python 3.12, say that they found no test.
_NO_TESTS = 5
#: A server that the test started ran out of memory, and the test saw only a timeout.
_OUT_OF_MEMORY = re.compile(r"OutOfMemoryError|(?:CUDA|HIP|NPU|XPU)(?: error:)? out of memory")
#: A shell reports its command's death by signal n as 128 + n.
_SHELL_SIGNAL = 128


class Verdict(NamedTuple):
    status: Status
    reason: str


def judge(step: Step, ending: Ending, report: ProbeReport | None) -> Verdict:
    during = f", during {report.running}" if report and report.running else ""
    if ending.survivors:
        pids = ", ".join(map(str, ending.survivors))
        return Verdict(Status.ERROR, f"SIGKILL did not end pid {pids}; its devices stay leased")
    if ending.end == "unstarted":
        return Verdict(Status.ERROR, f"could not start: {ending.error}")
    if ending.end == "timeout":
        return Verdict(Status.TIMEOUT, f"timed out after {step.timeout:g} s{during}")
    if ending.end == "stopped":
        return Verdict(Status.CANCELLED, "stopped")
    if ending.exit_code is None:
        return Verdict(Status.ERROR, "the process that watched it was killed")
    if report and report.verdict:
        return Verdict(*report.verdict)
    failure = Status.ERROR if step.prepares else Status.FAILED
    if ending.exit_code < 0:
        return Verdict(failure, f"killed by {signal_name(-ending.exit_code)}{during}")
    if report and step.evidence is not Evidence.NONE:
        return _judge_tests(ending.exit_code, report, during)
    if ending.exit_code:
        return Verdict(failure, f"exit status {ending.exit_code}")
    return Verdict(Status.PASSED, "")


def _judge_tests(code: int, report: ProbeReport, during: str) -> Verdict:
    counts = Counts.of(report.cases)
    exited = f"exit status {code}"
    if counts.failed or counts.error:
        dropped = "" if code else ", yet the file dropped that result"
        return Verdict(Status.FAILED, f"{exited}: {counts}{dropped}")
    if not report.began and not report.sessions:
        fix = "`python` must start Python 3.9 or later, with its arguments and environment"
        return Verdict(Status.ERROR, f"{exited} with no sign that the file was started; {fix}")
    if report.uncaught:
        return Verdict(Status.FAILED, f"{exited}: {_first_line(report.uncaught)}")
    if report.sessions > report.finished_sessions:
        return Verdict(Status.FAILED, f"{exited} before its tests had ended{during}")
    if refusals := [status for status in report.statuses if status not in (0, _NO_TESTS)]:
        return Verdict(Status.FAILED, f"{exited}: pytest ended with status {refusals[0]}")
    if report.module_skipped is not None and not code and not counts.passed:
        return Verdict(Status.SKIPPED, f"skipped itself: {_first_line(report.module_skipped)}")
    if not report.sessions and not report.statuses:
        reason = f"{exited}; judged by that alone, as it started neither pytest nor unittest"
        return Verdict(Status.FAILED if code else Status.PASSED, reason)
    if code and (code != _NO_TESTS or counts.passed):
        return Verdict(Status.FAILED, exited)
    if counts.passed:
        return Verdict(Status.PASSED, str(counts))
    if counts.skipped:
        why = _first_line(report.cases[0].message)
        return Verdict(Status.SKIPPED, f"every test skipped itself: {why}")
    return Verdict(Status.EMPTY, "it ran no test")


def worth_retrying(
    retry: Retry, status: Status, code: int | None, failures: Sequence[Sequence[str]], log_tail: str
) -> bool:
    """Whether every failure may pass next time. With none recorded, the log's end stands in."""
    if status is not Status.FAILED or not 0 <= (code or 0) <= _SHELL_SIGNAL:
        return False
    if _OUT_OF_MEMORY.search(log_tail):
        return False
    return all(
        _any_match(retry.on, texts) and not _any_match(retry.never, texts)
        for texts in failures or [log_tail.splitlines()]
    )


def _any_match(patterns: Sequence[str], texts: Sequence[str]) -> bool:
    return any(re.search(pattern, text) for pattern in patterns for text in texts)


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0][:200] or "no reason given"
