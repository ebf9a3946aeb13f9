"""Qualcomm Device Cloud, through its SDK (0.2.3 to 0.4.1).

The SDK's error texts may hold parts of the key or a signed URL, so only their codes are passed on.
"""

import importlib
import json
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ci_toolkit.cloud.provider import JobState, LogState, QueueFull, TransientError
from ci_toolkit.model.config import Cloud
from ci_toolkit.model.errors import HostError, InputError, nearest

KEY_VARIABLE = "QDC_API_KEY"
_SDK = "qualcomm_device_cloud_sdk"
_ACTIVE = ("submitted", "dispatched", "setup", "running")
#: 401 and 403 have been seen with a valid key.
_REFUSED_FOR_NOW = (401, 403, 429)
_SERVER_FAULTS = (500, 502, 503, 504)
_LONGEST_NAME = 31
_PAGE_SIZE = 50
#: The list has every job that ever ended, newest first. Active ones are among the newest.
_RECENT_PAGES = 4
_LOG_STATES: dict[str, LogState] = {"completed": "ready", "failed": "failed", "nologs": "none"}


class Qdc:
    def __init__(self, settings: Cloud) -> None:
        if not (key := os.environ.get(KEY_VARIABLE, "").strip()):
            raise HostError(
                f"{KEY_VARIABLE} is not set. Set it, or try the bundle with --provider local."
            )
        try:
            self._api = importlib.import_module(f"{_SDK}.api.qdc_api")
            self._models = importlib.import_module(f"{_SDK}.models")
        except ImportError as error:
            raise HostError(
                f"Qualcomm's SDK ({_SDK}) is not installed, and is on no public index. Get its zip "
                "from the Qualcomm Software Center, and pip install the wheel that is inside."
            ) from error
        logging.getLogger("qualcomm_device_cloud").disabled = True  # It prints whole replies.
        known = self._models.JobSubmissionParameter.__members__
        for name in settings.parameters:
            if name.upper() not in known:
                raise InputError(f"QDC has no parameter {name!r}. {nearest(name.upper(), known)}")
        self._settings = settings
        self._unlimited = self._api.get_public_api_client_using_api_key(
            api_key_header=key,
            app_name_header=settings.app_name,
            on_behalf_of_header=settings.app_name,
            client_type_header="Python",
        )
        self._client = self._unlimited.with_timeout(settings.call_timeout)

    def find_target(self, device: str) -> str | None:
        target = self._call("get_target_id", device)
        return None if target is None else str(target)

    def upload(self, bundle: Path) -> str:
        call, kind = self._newest("upload_file"), self._models.ArtifactType.TESTSCRIPT
        return str(_given(self._call(call, str(bundle), kind, slow=True), "artifact id"))

    def active_jobs(self) -> int:
        return sum(_word(job.state) in _ACTIVE for job in self._recent_jobs())

    def submit(self, target: str, artifact: str, token: str) -> str:
        models, settings = self._models, self._settings
        job = self._call(
            "submit_job",
            target_id=int(target) if target.isdigit() else target,
            job_name=settings.job_name[:_LONGEST_NAME],
            external_job_id=token,
            job_type=models.JobType.AUTOMATED,
            job_mode=models.JobMode.APPLICATION,
            timeout=max(int(settings.job_timeout // 60), 1),
            test_framework=models.TestFramework[settings.framework.upper()],
            entry_script=settings.entry_script,
            job_artifacts=[artifact],
            monkey_events=None,
            monkey_session_timeout=None,
            job_parameters=[models.JobSubmissionParameter[p.upper()] for p in settings.parameters],
        )
        return str(_given(job, "job id"))

    def find_submitted(self, token: str) -> str | None:
        recent = self._recent_jobs()
        ours = (job for job in recent if getattr(job, "external_job_id", None) == token)
        return next((str(job.job_id) for job in ours), None)

    def state(self, job: str) -> JobState:
        state = _word(_given(self._call("get_job_status", job), "state"))
        if state in _ACTIVE:
            return JobState(state, False)
        details = self._call("get_job_by_id", job) if hasattr(self._api, "get_job_by_id") else None
        result = _word(getattr(details, "result", None))
        text = f"{state} {result}".strip()
        # Completed says only that it ended, and a good job may have no result at all.
        if state != "completed" or result in ("error", "aborted"):
            return JobState(text, True, "error")
        return JobState(text, True, "failed" if result == "unsuccessful" else None)

    def abort(self, job: str) -> None:
        self._call("abort_job", job)

    def log_state(self, job: str) -> LogState:
        return _LOG_STATES.get(_word(self._call("get_job_log_upload_status", job)), "pending")

    def log_files(self, job: str) -> list[str]:
        names = (
            getattr(file, "filename", None) for file in self._call("get_job_log_files", job) or ()
        )
        return [name for name in names if isinstance(name, str) and name]

    def download(self, name: str, target: Path) -> None:
        self._call(self._newest("download_job_log_files"), name, str(target), slow=True)
        if not target.is_file():
            raise TransientError("QDC gave no file")
        with target.open("rb") as file:
            # A failed transfer saves the storage's error page in the file's place.
            if re.match(rb"(?:\xef\xbb\xbf)?\s*(?:<\?xml[^>]*>\s*)?<Error>", file.read(200)):
                raise TransientError("QDC's storage gave an error page")

    def _newest(self, call: str) -> str:
        return f"{call}_v2" if hasattr(self._api, f"{call}_v2") else call

    def _recent_jobs(self) -> Iterator[Any]:
        for number in range(_RECENT_PAGES):
            page = self._call("get_jobs_list", number, _PAGE_SIZE)
            jobs = getattr(page if number else _given(page, "job list"), "data", None) or ()
            yield from filter(None, jobs)
            if len(jobs) < _PAGE_SIZE:
                return

    def _call(self, name: str, *arguments: object, slow: bool = False, **keywords: object) -> Any:
        client = (
            self._unlimited.with_timeout(self._settings.transfer_timeout) if slow else self._client
        )
        try:
            return getattr(self._api, name)(client, *arguments, **keywords)
        except Exception as error:  # The SDK raises nothing narrower.
            if name == "get_job_status" and isinstance(error, AttributeError):
                return "unknown"  # A state that its enum lacks, and so no active one.
            raise _translated(name, error) from None


def _translated(call: str, error: Exception) -> HostError:
    if coded := re.search(r"status code (\d{3})", str(error)):
        code = int(coded[1])
        message = f"QDC answered {call} with {code}"
        if (
            code == 400
            and call == "submit_job"
            and re.search(r"already has \d+ pending", str(error))
        ):
            return QueueFull("QDC's queue is full")
        if code in _REFUSED_FOR_NOW + _SERVER_FAULTS:
            return TransientError(message, maybe_done=code in _SERVER_FAULTS)
        return HostError(message)
    cause: BaseException | None = error
    while cause:
        network = any(kind.__name__ == "TransportError" for kind in type(cause).__mro__)
        if network or isinstance(cause, OSError | json.JSONDecodeError | UnicodeDecodeError):
            return TransientError(f"QDC gave no answer to {call} ({type(cause).__name__})")
        cause = cause.__cause__
    return HostError(f"QDC's {call} raised {type(error).__name__}")


def _given(value: Any, what: str) -> Any:
    if value is None:
        raise TransientError(f"QDC gave no {what}")
    return value


def _word(member: object) -> str:
    """An enum's member in lower case; nothing for None or the SDK's Unset."""
    return str(getattr(member, "value", member)).lower() if isinstance(member, str) else ""
