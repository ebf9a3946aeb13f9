import pytest
from msgspec.structs import replace

from ci_toolkit.model.config import Suite
from ci_toolkit.model.job import Retry
from ci_toolkit.model.result import Status
from ci_toolkit.runner.retry import NextAttempt, next_attempt
from tests.reports.runs import result

RETRY = Retry(3, 60, Suite().retry_on, Suite().retry_never)
FAILED = replace(result("a.py", Status.FAILED).steps[0], exit_code=1)
ASSERTION = ["AssertionError: 0.7 < 0.8", "Exception: 0.7 < 0.8"]
SLOW = ["Slow: 5 s", "TimeoutError: 5 s", "OSError: 5 s"]


@pytest.mark.parametrize(
    ("step", "failures", "log", "number"),
    [
        ({}, [ASSERTION], "", 2),
        ({}, [ASSERTION, SLOW], "", 2),
        ({"attempt": 2}, [ASSERTION], "", 3),
        ({"exit_code": 0}, [ASSERTION], "", 2),
        ({}, [], "Traceback\nAssertionError: x", 2),
        ({"attempt": 3}, [ASSERTION], "", None),
        ({}, [ASSERTION, ["ValueError: x"]], "", None),
        ({}, [["ValueError: x"]], "AssertionError: only printed", None),
        ({}, [["AssertionError: CUDA out of memory"]], "", None),
        ({}, [SLOW], "server: torch.OutOfMemoryError", None),
        ({}, [], "AssertionError: x\nImportError: y", None),
        ({}, [], "", None),
        ({"exit_code": -11}, [ASSERTION], "", None),
        ({"exit_code": 139}, [ASSERTION], "", None),
        ({"status": Status.TIMEOUT}, [ASSERTION], "", None),
        ({"status": Status.ERROR}, [ASSERTION], "", None),
        ({"status": Status.PASSED}, [], "AssertionError: x", None),
    ],
)
def test_only_failures_that_may_pass_get_another_attempt(step, failures, log, number):
    decided = next_attempt(RETRY, replace(FAILED, **step), failures, log)
    assert decided == (NextAttempt(number, 60) if number else None)
