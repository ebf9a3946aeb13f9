"""The process that stands in for a remote job under a keeper: `… upload|run ORDER`.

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
from ci_toolkit.cloud.flow import Flow
from ci_toolkit.cloud.jobs import Order
from ci_toolkit.cloud.provider import JobState
from ci_toolkit.cloud.providers import PROVIDERS
from ci_toolkit.inside import record
from ci_toolkit.model.errors import HostError, Interrupted, ToolkitError
from ci_toolkit.repo.files import slug, write_whole, writing
from ci_toolkit.runner.mask import Mask
from ci_toolkit.stop import STOP_SIGNALS, on_stop_signal


def main(action: str, encoded: str) -> NoReturn:
    out = Path(os.environ[record.VARIABLE]).parents[1]
    record.begin()
    order = msgspec.json.decode(encoded, type=Order)
    flow, status = None, 0
    with on_stop_signal(_interrupt):
        try:
            flow = Flow(PROVIDERS[order.settings.provider](order.settings), order.settings, _say)
            if action == "upload":
                _upload(flow, order)
            else:
                _run(flow, order, out)
        except ToolkitError as error:
            _say(f"error: {error}")
            record.write("verdict", "error", str(error))
            status = error.exit_status
        except Interrupted as stop:
            status = 128 + stop.number
        finally:
            _hold_off_signals()
            if flow:
                flow.leave()
                record.write("remote", flow.job)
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


def _upload(flow: Flow, order: Order) -> None:
    if not any(flow.retried(partial(flow.provider.find_target, name)) for name in order.devices):
        raise HostError(f"there is no device {' or '.join(order.devices)}. Check --device")
    artifact = flow.retried(partial(flow.provider.upload, Path(order.bundle)))
    write_whole(Path(f"{order.bundle}.id"), artifact.encode())
    _say("uploaded the bundle")


def _run(flow: Flow, order: Order, out: Path) -> None:
    (device,), settings = order.devices, order.settings
    job = flow.job = order.resume
    if not job:
        if not (target := flow.retried(partial(flow.provider.find_target, device))):
            raise HostError(f"there is no device {device}. Check --device")
        flow.wait_for_capacity()
        job = flow.submit(target, Path(f"{order.bundle}.id").read_text())
    record.write("remote", job)
    if not (state := flow.wait_for_end(job, settings.job_timeout)):
        flow.abort(job)
    folder = out / "cloud" / slug(device)
    shutil.rmtree(folder, ignore_errors=True)  # An earlier run's, in the same --out.
    with writing(folder):
        folder.mkdir(parents=True)
    mask = Mask(os.environ.get(name, "") for name in settings.secrets)
    try:
        fetched = logs.fetch(flow, flow.wait_for_logs(job), folder, settings, mask)
    except HostError as error:
        fetched = logs.Logs(faults=[str(error)])
    _testify(fetched, state, order, out)


def _testify(fetched: logs.Logs, state: JobState | None, order: Order, out: Path) -> None:
    cases = logs.read_cases(fetched, order.settings)
    record.write("session", "cloud")
    for case in cases:
        record.write("case", case.id, case.status, case.duration_s, [], case.message, "", 0)
        if case.red:
            _say(f"{case.status} {case.id}: {case.message}")
    record.write("end", 0)
    for path in logs.worth_showing(fetched, order.settings):
        record.write("attachment", str(path.relative_to(out)))
    for fault in fetched.faults:
        _say(f"warning: {fault}")
    if state is None:
        record.write("verdict", "timeout", f"timed out after {order.settings.job_timeout:g} s")
    elif red := sum(case.red for case in cases):
        record.write("verdict", "failed", f"{red} of {len(cases)} tests failed")
    elif state.fault:
        record.write("verdict", state.fault, f"the job ended as: {state.text}")
    elif fetched.faults:
        record.write("verdict", "error", f"a log could not be read: {fetched.faults[0]}")


if __name__ == "__main__":
    main(*sys.argv[1:])
