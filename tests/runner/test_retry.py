import pytest
from msgspec.structs import replace

from ci_toolkit.model.config import Suite
from ci_toolkit.model.job import Retry
from ci_toolkit.model.result import Status
from ci_toolkit.runner.retry import NextAttempt, NoRetry, next_attempt
from tests.reports.runs import result

RETRY = Retry(3, 60, Suite().retry_on, Suite().retry_never)
FAILED = replace(result("a.py", Status.FAILED).steps[0], exit_code=1)
ASSERTION = ["AssertionError: 0.7 < 0.8", "Exception: 0.7 < 0.8"]
SLOW = ["Slow: 5 s", "TimeoutError: 5 s", "OSError: 5 s"]


@pytest.mark.parametrize(
    ("step", "failures", "log", "expected"),
    [
        ({}, [ASSERTION], "", 2),
        ({}, [ASSERTION, SLOW], "", 2),
        ({"attempt": 2}, [ASSERTION], "", 3),
        ({"exit_code": 0}, [ASSERTION], "", 2),
        ({}, [], "Traceback\nAssertionError: x", 2),
        ({"attempt": 3}, [ASSERTION], "", "all of its 3 attempt"),
        ({}, [ASSERTION, ["ValueError: x"]], "", "'ValueError: x' matches nothing in retry_on"),
        (
            {},
            [["ValueError: x"]],
            "AssertionError: only printed",
            "'ValueError: x' matches nothing",
        ),
        ({}, [["AssertionError: CUDA out of memory"]], "", "matches retry_never"),
        ({}, [SLOW], "server: torch.OutOfMemoryError", "OutOfMemoryError"),
        ({}, [], "AssertionError: x\nImportError: y", "'ImportError: y' matches retry_never"),
        ({}, [], "", "the end of its log matches nothing"),
        ({"exit_code": -11}, [ASSERTION], "", "signal"),
        ({"exit_code": 139}, [ASSERTION], "", "signal"),
        ({"status": Status.TIMEOUT}, [ASSERTION], "", "its status is timeout"),
        ({"status": Status.ERROR}, [ASSERTION], "", "its status is error"),
        ({"status": Status.PASSED}, [], "AssertionError: x", "its status is passed"),
    ],
)
def test_only_failures_that_may_pass_get_another_attempt(step, failures, log, expected):
    decided = next_attempt(RETRY, replace(FAILED, **step), failures, log)
    if isinstance(expected, int):
        assert decided == NextAttempt(expected, 60)
    else:
        assert isinstance(decided, NoRetry) and expected in decided.why
