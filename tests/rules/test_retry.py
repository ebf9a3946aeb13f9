import pytest

from ci_toolkit.model.config import Suite
from ci_toolkit.model.job import Retry
from ci_toolkit.model.result import Case, Cause, Status, Verdict
from ci_toolkit.rules.retry import AttemptEnd, after_retry, ran_out_of_memory, why_not_retried

RETRY = Retry(3, 60, Suite().retry_on, Suite().retry_never)
FAILED = Verdict(Status.FAILED, Cause.TESTS_FAILED, "1 failed")
ASSERTION = ["AssertionError: 0.7 < 0.8", "Exception: 0.7 < 0.8"]
SLOW = ["Slow: 5 s", "TimeoutError: 5 s", "OSError: 5 s"]


@pytest.mark.parametrize(
    ("step", "failures", "log", "expected"),
    [
        ({}, [ASSERTION], "", None),
        ({}, [ASSERTION, SLOW], "", None),
        ({"attempt": 2}, [ASSERTION], "", None),
        ({"exit_code": 0}, [ASSERTION], "", None),
        ({}, [], "Traceback\nAssertionError: x", None),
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
    verdict = FAILED._replace(status=step.get("status", Status.FAILED))
    end = AttemptEnd(verdict, failures, log, step.get("exit_code", 1))
    why_not = why_not_retried(RETRY, step.get("attempt", 1), end)
    assert expected in why_not if expected else why_not is None


@pytest.mark.parametrize(
    "message",
    [
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB",
        "HIP out of memory.",
        "CUDA error: out of memory",
        "cudaErrorMemoryAllocation",
        "CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "Cuda failure 2 'out of memory'",
        "Triton Error [CUDA]: out of memory",
        "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8 bytes",
        "RESOURCE_EXHAUSTED: Failed to allocate request for 4.00GiB",
        "CUDA_ERROR_OUT_OF_MEMORY",
        "OOM when allocating tensor with shape[1]",
        "Out of memory allocating 1,024 bytes",
        "Not enough memory. Please try to increase --mem-fraction-static.",
        "Free memory on device (3.1/79.2 GiB) on startup is less than desired",
    ],
)
def test_retry_and_packing_know_the_same_lack_of_memory_wherever_it_is_said(message):
    for end in (
        AttemptEnd(FAILED, [SLOW], f"starting\n{message}\nstopping"),
        AttemptEnd(FAILED, [[f"AssertionError: {message}"]]),
    ):
        assert ran_out_of_memory(end) and why_not_retried(RETRY, 1, end)


@pytest.mark.parametrize(
    "line",
    [
        "FAILED test_a.py::test_out_of_memory_is_handled",
        "    # A smaller batch, so as not to run out of memory.",
        "Free memory on device (78.7/79.2 GiB) on startup. Desired GPU memory utilization is 0.9",
        "429 RESOURCE_EXHAUSTED: quota exceeded",
    ],
)
def test_a_log_that_only_mentions_memory_bars_no_retry(line):
    end = AttemptEnd(FAILED, [ASSERTION], line)
    assert not ran_out_of_memory(end) and why_not_retried(RETRY, 1, end) is None


def test_only_its_own_pass_clears_a_failure():
    def cases(**statuses):
        return [Case(name, status, test=name) for name, status in statuses.items()]

    first = cases(passes="failed", skips="error", fails="failed", other="passed")
    second = cases(passes="passed", skips="skipped", fails="failed", other="skipped")
    assert [(case.status, case.flaky) for case in after_retry(first, second)] == [
        ("passed", True),
        ("error", False),
        ("failed", False),
        ("skipped", False),
    ]
