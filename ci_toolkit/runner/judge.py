"""Decides a step's status from how its process ended and what the probe recorded. Pure."""

import signal
from collections.abc import Collection

from ci_toolkit.inside.probing.id_patterns import matcher
from ci_toolkit.model.job import Step
from ci_toolkit.model.result import Cause, Counts, Status, Verdict
from ci_toolkit.rules.verdict import NO_TEST, first_line, some_of, verdict_of
from ci_toolkit.runner.host.supervisor import Ending
from ci_toolkit.runner.probe_report import ProbeReport
from ci_toolkit.stop import SHELL_SIGNAL, signal_name

#: How pytest, and unittest from Python 3.12, say that they found no test.
_NO_TESTS = 5
_MEANINGS = {
    2: " (interrupted, or a file could not be collected)",
    3: " (an error inside pytest or a plugin)",
    4: " (a conftest did not load, or an argument or setting was refused)",
}


def judge(step: Step, ending: Ending, report: ProbeReport) -> Verdict:
    during = _progress(report)
    if ending.survivors:
        pids = ", ".join(map(str, ending.survivors))
        reason = f"SIGKILL did not end pid {pids}; its devices stay leased"
        return Verdict(Status.ERROR, Cause.ENVIRONMENT, reason)
    if ending.end == "unstarted":
        return Verdict(Status.ERROR, Cause.NOT_STARTED, f"could not start: {ending.error}")
    if ending.end == "timeout":
        reason = f"timed out after {step.timeout:g} s{during}"
        return Verdict(Status.TIMEOUT, Cause.TIME_LIMIT, reason)
    if ending.end == "stopped":
        return Verdict(Status.CANCELLED, Cause.OTHER, "stopped")
    if ending.exit_code is None:
        return Verdict(Status.ERROR, Cause.ENVIRONMENT, "the process that watched it was killed")
    if report.verdict:
        cut_short = report.verdict.cause in (Cause.TIME_LIMIT, Cause.OUT_OF_MEMORY)
        return report.verdict._replace(reason=report.verdict.reason + (during if cut_short else ""))
    if report.exit_wait and ending.exit_code in (-signal.SIGALRM, SHELL_SIGNAL + signal.SIGALRM):
        reason = f"{_tests_ended(report)}, but the process did not exit in {report.exit_wait:g} s"
        return Verdict(Status.TIMEOUT, Cause.NO_EXIT, reason)
    if ending.exit_code < 0:
        return _failure(step, Cause.CRASH, f"killed by {signal_name(-ending.exit_code)}{during}")
    if step.probed:
        verdict = _judge_tests(ending.exit_code, report, during)
        if (step.worker or step.controller) and verdict == NO_TEST:  # The coordinator has them.
            return Verdict(Status.PASSED, None, f"exit status {ending.exit_code}")
        if step.named_tests and (missing := _not_found(step.named_tests, verdict, report)):
            return Verdict(Status.EMPTY, Cause.NO_TESTS, f"it has no test {some_of(missing)}")
        unrun = {True: report.unrun, None: report.cannot_run, False: []}[step.fail_on_unrun]
        if unrun and verdict.status.green:
            return Verdict(Status.FAILED, Cause.UNRUN_TESTS, unrun_text(unrun))
        return verdict
    if ending.exit_code:
        return _failure(step, Cause.EXIT_STATUS, f"exit status {ending.exit_code}")
    return Verdict(Status.PASSED, None, "")


def _failure(step: Step, cause: Cause, reason: str) -> Verdict:
    if step.prepares:
        return Verdict(Status.ERROR, Cause.SETUP_FAILED, reason)
    return Verdict(Status.FAILED, cause, reason)


def _not_found(named: Collection[str], verdict: Verdict, report: ProbeReport) -> list[str]:
    if not (verdict.status.green or verdict.status is Status.EMPTY) or report.module_skipped:
        return []
    # A class or a file that skips itself has one case for all of its tests.
    ran = tuple(case.test for case in report.cases)
    return [t for t in named if not (any(map(matcher((t,), False), ran)) or matcher(ran, False)(t))]


def nothing_else_went_wrong(code: int, report: ProbeReport) -> bool:
    """Whether the failed tests are all that went wrong, and kept no other test from running."""
    complete = report.sessions == report.finished_sessions and not report.stopped_early
    has_failed = report.uncaught or report.session_failure
    return complete and not has_failed and {code, *report.statuses} <= {0, 1}


def _judge_tests(code: int, report: ProbeReport, during: str) -> Verdict:
    verdict, counts = verdict_of(report.cases), Counts.of(report.cases)
    exited = f"exit status {code}"
    if verdict.cause is Cause.TESTS_FAILED:
        if verdict.status is Status.QUARANTINED and nothing_else_went_wrong(code, report):
            return verdict
        dropped = "" if code else ", yet the file dropped that result"
        if report.sessions > report.finished_sessions:
            reason = f"{exited}: {counts}, before its tests had ended{during}"
            return Verdict(Status.FAILED, Cause.TESTS_FAILED, reason)
        return Verdict(Status.FAILED, Cause.TESTS_FAILED, f"{exited}: {counts}{dropped}")
    if not report.began and not report.sessions:
        fix = "`python` must start Python 3.9 or later, with its arguments and environment"
        reason = f"{exited} with no sign that the file was started; {fix}"
        return Verdict(Status.ERROR, Cause.NOT_STARTED, reason)
    if report.uncaught:
        return Verdict(Status.FAILED, Cause.EXCEPTION, f"{exited}: {first_line(report.uncaught)}")
    if report.sessions > report.finished_sessions:
        reason = f"{exited} before its tests had ended{during}"
        return Verdict(Status.FAILED, Cause.UNFINISHED, reason)
    if refusals := [status for status in report.statuses if status not in (0, _NO_TESTS)]:
        reason = f"{exited}: pytest ended with status {refusals[0]}{_MEANINGS.get(refusals[0], '')}"
        return Verdict(
            Status.FAILED, Cause.EXIT_STATUS, reason + (during if report.running else "")
        )
    if report.session_failure:
        return Verdict(Status.FAILED, Cause.EXIT_STATUS, f"{exited}: {report.session_failure}")
    if report.module_skipped is not None and not code and not counts.passed:
        reason = f"skipped itself: {first_line(report.module_skipped)}"
        return Verdict(Status.SKIPPED, Cause.SKIPPED_ITSELF, reason)
    if report.idle_main_block and not code:
        reason = "it ran no test: its __main__ block calls nothing that the file defines"
        return Verdict(Status.EMPTY, Cause.NO_TESTS, reason)
    if not report.sessions and not report.statuses:
        reason = f"{exited}; judged by that alone, as it started neither pytest nor unittest"
        if code:
            return Verdict(Status.FAILED, Cause.EXIT_STATUS, reason)
        return Verdict(Status.PASSED, None, reason)
    if code and (code != _NO_TESTS or counts.passed):
        return Verdict(Status.FAILED, Cause.EXIT_STATUS, exited)
    if verdict.status is Status.FLAKY:  # A plugin's reruns are within one attempt of ours.
        return Verdict(Status.PASSED, None, str(counts))
    if verdict == NO_TEST and report.tests_in_other_parts:
        reason = "the selected tests are all in other parts"
        return Verdict(Status.SKIPPED, Cause.DESELECTED, reason)
    return verdict


def unrun_text(tests: Collection[str]) -> str:
    return f"{len(tests)} test(s) that it defines did not run: {some_of(tests)}"


def _progress(report: ProbeReport) -> str:
    """How far the tests had come, for a process that did not end by itself."""
    if report.running:
        return f", during {some_of(report.running)}"
    if report.exit_wait or 0 < report.sessions == report.finished_sessions:
        return f"; {_tests_ended(report)}"
    return ""


def _tests_ended(report: ProbeReport) -> str:
    counts = str(Counts.of(report.cases))
    return f"its tests had ended ({counts})" if counts else "its tests had ended"
