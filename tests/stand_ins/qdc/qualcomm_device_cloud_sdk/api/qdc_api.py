"""The script lists each call's replies in turn; the last repeats. A reply that starts with ! is a
fault. Every call is appended to QDC_SCRIPT.calls."""

import json
import os
import shutil
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

from qualcomm_device_cloud_sdk.models import JobResult, JobState, LogUploadStatus

_SCRIPT = Path(os.environ["QDC_SCRIPT"])
_turns = Counter()
_submitted = []


class TransportError(Exception):
    pass


class _Client(SimpleNamespace):
    def with_timeout(self, seconds):
        return _Client(**vars(self) | {"timeout": seconds})


def _reply(client, call, default, **arguments):
    assert client.timeout, "a client with no time limit"
    with open(f"{_SCRIPT}.calls", "a") as calls:
        calls.write(json.dumps({"call": call, "app": client.app, **arguments}) + "\n")
    replies = json.loads(_SCRIPT.read_text()).get(call, [default])
    reply = replies[min(_turns[call], len(replies) - 1)]
    _turns[call] += 1
    if reply == "!hang":
        time.sleep(300)
    if reply == "!network":
        raise Exception(f"failed with key {client.key}") from TransportError()
    if reply == "!html":
        json.loads("<html>")
    if isinstance(reply, str) and reply.startswith("!"):
        raise Exception(f"status code {reply[1:]}, key {client.key}")
    return reply


def get_public_api_client_using_api_key(
    *, api_key_header, app_name_header, on_behalf_of_header, client_type_header
):
    return _Client(
        key=api_key_header,
        app=[app_name_header, on_behalf_of_header, client_type_header],
        timeout=None,
    )


def get_target_id(public_api_client, chipset):
    return _reply(public_api_client, "target", {"SM8750": 7, "SM8650": 8}.get(chipset))


def upload_file(public_api_client, path, kind):
    assert isinstance(path, str) and os.path.getsize(path)
    return _reply(public_api_client, "upload", "artifact-1", kind=kind)


def get_jobs_list(public_api_client, page_number, page_size):
    states = _reply(public_api_client, "list", [], page=page_number)
    if states is None:
        return None
    jobs = [*_submitted, *(state and SimpleNamespace(state=JobState(state)) for state in states)]
    return SimpleNamespace(data=jobs[page_number * page_size :][:page_size] or None)


def submit_job(
    public_api_client,
    target_id,
    job_name,
    external_job_id,
    job_type,
    job_mode,
    timeout,
    test_framework,
    entry_script,
    job_artifacts,
    monkey_events,
    monkey_session_timeout,
    job_parameters=None,
):
    arguments = {name: value for name, value in locals().items() if name != "public_api_client"}
    assert len(job_name) < 32
    job = _reply(public_api_client, "submit", 1000 + target_id, **arguments)
    if job == "lost":
        _submitted.append(
            SimpleNamespace(state=JobState.RUNNING, job_id=555, external_job_id=external_job_id)
        )
        raise Exception("status code 504")
    return job


def get_job_status(public_api_client, job_id):
    return getattr(JobState, _reply(public_api_client, "status", "Completed", job=job_id).upper())


def get_job_by_id(public_api_client, job_id):
    result = _reply(public_api_client, "result", "unset")
    return result and SimpleNamespace(result=object() if result == "unset" else JobResult(result))


def abort_job(public_api_client, job_id):
    _reply(public_api_client, "abort", None, job=job_id)


def get_job_log_upload_status(public_api_client, job_id):
    status = _reply(public_api_client, "log_status", "Completed")
    return status and LogUploadStatus(status)


def get_job_log_files(public_api_client, job_id):
    there = sorted(str(path) for path in _SCRIPT.with_name("device").rglob("*") if path.is_file())
    files = _reply(public_api_client, "files", "all")
    return (
        [SimpleNamespace(), *(SimpleNamespace(filename=name) for name in there)]
        if files == "all"
        else files
    )


def download_job_log_files(public_api_client, filename, local_path):
    if _reply(public_api_client, "download", "file", name=filename) == "error page":
        Path(local_path).write_text('<?xml version="1.0"?><Error><Code>Expired</Code></Error>')
    else:
        shutil.copyfile(filename, local_path)
