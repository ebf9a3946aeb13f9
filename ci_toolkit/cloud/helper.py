"""The process that stands in for a remote job under a keeper: `… upload|run INPUT`.

On SIGTERM, or any fault, it aborts its remote job before it exits.
"""

import os
import shutil
import signal
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

import msgspec

from ci_toolkit.cloud import logs
from ci_toolkit.cloud.jobs import PROVIDERS, HelperInput
from ci_toolkit.cloud.provider import JobState
from ci_toolkit.cloud.remote_job import RemoteJob
from ci_toolkit.inside.probing import record
from ci_toolkit.model.errors import HostError, Interrupted, ToolkitError
from ci_toolkit.parsers.junit import node_id
from ci_toolkit.repo.paths import slug
from ci_toolkit.repo.writing import write_whole, writing
from ci_toolkit.runner.mask import mask_for
from ci_toolkit.stop import STOP_SIGNALS, on_stop_signal


def main(action: str, encoded: str) -> NoReturn:
    out = Path(os.environ[record.VARIABLE]).parents[1]
    record.begin()
    given = msgspec.json.decode(encoded, type=HelperInput)
    remote, status = None, 0
    with on_stop_signal(_interrupt):
        try:
            remote = RemoteJob(
                PROVIDERS[given.settings.provider](given.settings), given.settings, _say
            )
            if action == "upload":
                _upload(remote, given)
            else:
                _run(remote, given, out)
        except ToolkitError as error:
            _say(f"error: {error}")
            record.write("verdict", "error", "environment", str(error))
            status = error.exit_status
        except Interrupted as stop:
            status = 128 + stop.number
        finally:
            _hold_off_signals()
            if remote:
                remote.leave()
                record.write("field", "remote_id", remote.job)
    os._exit(status)  # A thread may still be waiting on the provider.


def _interrupt(number: int) -> NoReturn:
    _hold_off_signals()
    raise Interrupted(number)


def _hold_off_signals() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)


def _say(line: str) -> None:
    with suppress(OSError):  # The toolkit is gone, and the abort must still be made.
        print(line, flush=True)


def _upload(remote: RemoteJob, given: HelperInput) -> None:
    if not any(
        remote.retried(partial(remote.provider.find_target, name)) for name in given.devices
    ):
        raise HostError(f"there is no device {' or '.join(given.devices)}. Check --device")
    artifact = remote.retried(partial(remote.provider.upload, Path(given.bundle)))
    write_whole(Path(f"{given.bundle}.id"), artifact.encode())
    _say("uploaded the bundle")


def _run(remote: RemoteJob, given: HelperInput, out: Path) -> None:
    (device,), settings = given.devices, given.settings
    job = remote.job = given.resume
    if not job:
        if not (target := remote.retried(partial(remote.provider.find_target, device))):
            raise HostError(f"there is no device {device}. Check --device")
        remote.wait_for_capacity()
        job = remote.submit(target, Path(f"{given.bundle}.id").read_text())
    record.write("field", "remote_id", job)
    if not (state := remote.wait_for_end(job, settings.job_timeout)):
        remote.abort(job)
    folder = out / "cloud" / slug(device)
    shutil.rmtree(folder, ignore_errors=True)  # An earlier run's, in the same --out.
    with writing(folder):
        folder.mkdir(parents=True)
    mask = mask_for([os.environ], settings.secrets)
    try:
        fetched = logs.fetch(remote, remote.wait_for_logs(job), folder, settings, mask)
    except HostError as error:
        fetched = logs.Logs(faults=[str(error)])
    _record_results(fetched, state, given, out)


def _record_results(
    fetched: logs.Logs, state: JobState | None, given: HelperInput, out: Path
) -> None:
    cases = logs.read_cases(fetched, given.settings)
    record.write("session", "cloud")
    for case in cases:
        # The fields that are left out get the defaults of `CaseEnded`.
        facts: tuple[object, ...] = (case.status, case.duration_s, [([], case.message)])
        record.write("case", case.id, node_id(case), *facts)
        if case.red:
            _say(f"{case.status} {case.id}: {case.message}")
    record.write("end", 0)
    shown = logs.worth_showing(fetched, given.settings)
    record.write("field", "attachments", tuple(str(path.relative_to(out)) for path in shown))
    for fault in fetched.faults:
        _say(f"warning: {fault}")
    if state is None:
        reason = f"timed out after {given.settings.job_timeout:g} s"
        record.write("verdict", "timeout", "time_limit", reason)
    elif red := sum(case.red for case in cases):
        record.write("verdict", "failed", "tests_failed", f"{red} of {len(cases)} tests failed")
    elif state.fault:
        cause = "tests_failed" if state.fault == "failed" else "environment"
        record.write("verdict", state.fault, cause, f"the job ended as: {state.text}")
    elif fetched.faults:
        reason = f"a log could not be read: {fetched.faults[0]}"
        record.write("verdict", "error", "environment", reason)


if __name__ == "__main__":
    main(*sys.argv[1:])
