"""The process that stands in for a container under a keeper: `… image SPEC` or `… run SPEC`.

Its output is the container's, and its exit status the tests'. On SIGTERM it removes the container
before it exits, so the lease that its keeper holds outlasts the container.
"""

import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import msgspec
from msgspec.structs import replace

from ci_toolkit.devices import vendor_of
from ci_toolkit.inside import STACK_SIGNAL
from ci_toolkit.inside.probing import record
from ci_toolkit.model.caches import OFFER_VARIABLE, Offer
from ci_toolkit.model.errors import HostError
from ci_toolkit.model.job import ARTIFACTS_VARIABLE, HELD_DEVICES_VARIABLE, Device
from ci_toolkit.repo.globs import matcher
from ci_toolkit.repo.paths import state_folder
from ci_toolkit.repo.writing import writing
from ci_toolkit.runner.cache_variables import variables_of
from ci_toolkit.services.containers import engine, images, owners, preflight
from ci_toolkit.services.containers.copying import copy_script
from ci_toolkit.services.containers.spec import EXCHANGE, Spec
from ci_toolkit.stop import on_stop_signal

#: Within the keeper's grace for helpers, with time left for the removal.
_TERM_TO_KILL = 2.5
_LEASED_VARIABLES = (
    "CI_SLOT",
    "CI_PORT_BASE",
    "MASTER_PORT",
    "PET_MASTER_PORT",
    record.SHARES_VARIABLE,
)


def main(action: str, encoded: str) -> NoReturn:
    probe_file = Path(os.environ[record.VARIABLE])
    record.begin()
    spec = msgspec.json.decode(encoded, type=Spec)
    try:
        api = engine.connect()
        if action == "image":
            images.provide_image(api, spec.container, _show)
            status = 0
        else:
            status = _run(api, _ready(api, spec), probe_file)
    except HostError as error:
        _show(f"error: {error}")
        record.write("verdict", "error", "environment", str(error))
        status = error.exit_status
    os._exit(status)  # A thread may still be waiting on the engine.


def _show(line: str) -> None:
    _relay([f"{line}\n".encode(errors="replace")])


def _relay(blocks: Iterable[bytes]) -> None:
    with suppress(OSError, *engine.FAULTS):  # The toolkit, or the engine, is gone.
        for block in blocks:
            sys.stdout.buffer.write(block)
            sys.stdout.buffer.flush()


def _ready(api: engine.Api, spec: Spec) -> Spec:
    devices = msgspec.json.decode(os.environ.pop(HELD_DEVICES_VARIABLE, "[]"), type=list[Device])
    for id, name in owners.abandoned(api):
        _show(f"removing {name}, which a killed run left behind")
        owners.remove(api, id)
    vendor = vendor_of(spec.container.backend or "")
    spec = spec.holding(devices)
    if spec.gpu_ids:
        engine.check_gpu_requests(api)
    preflight.prepare(spec, [node for d in devices if (node := vendor.node_of(d))], _show)
    return replace(_with_caches(api, spec), by_name=(*spec.by_name, *_LEASED_VARIABLES))


def _with_caches(api: engine.Api, spec: Spec) -> Spec:
    if not (encoded := os.environ.pop(OFFER_VARIABLE, None)):
        return spec
    offer, container = msgspec.json.decode(encoded, type=Offer), spec.container
    with engine.explained(f"look at the image {container.image}"):
        of_image = (api.inspect_image(container.image)["Config"] or {}).get("Env") or ()
    given = dict(entry.partition("=")[::2] for entry in of_image) | container.env
    given |= {name: os.environ[name] for name in spec.by_name if name in os.environ}
    env, mounts = container.env | variables_of(offer, given), (*container.mounts, *offer.mounts)
    return replace(spec, container=replace(container, env=env, mounts=mounts))


def _run(api: engine.Api, spec: Spec, probe_file: Path) -> int:
    stops: list[int] = []
    name = spec.name or f"ci-toolkit-{os.urandom(8).hex()}"
    with on_stop_signal(stops.append):
        state = state_folder(Path.cwd())  # The entry script does not copy this folder.
        with writing(state):
            private = tempfile.TemporaryDirectory(dir=state, ignore_cleanup_errors=True)
        with private, owners.owning(api, name) as labels, engine.explained("run the container"):
            # Open to the container's user, inside a folder that only we may enter.
            exchange = Path(private.name, "out")
            exchange.mkdir()
            exchange.chmod(0o777)
            (exchange / "artifacts").mkdir()
            (exchange / "artifacts").chmod(0o777)
            if "--copy" in spec.command:
                with writing(exchange):
                    (exchange / "copy").write_bytes(
                        os.fsencode(copy_script(Path.cwd(), spec.container))
                    )
                    (exchange / "copy").chmod(0o644)
            mounts = (*spec.container.mounts, f"{exchange}:{EXCHANGE}")
            spec = replace(spec, container=replace(spec.container, mounts=mounts))
            watch = _Watch(api, engine.create(api, spec, name, os.environ, labels))
            status = watch.run(stops)
            _bring_back(exchange / "probe", probe_file)
            _bring_back(exchange / "probe.xml", Path(f"{probe_file}.xml"))
            if ARTIFACTS_VARIABLE in spec.container.env:
                target = Path(os.environ[ARTIFACTS_VARIABLE])
                _bring_back_all(exchange / "artifacts", target, lambda path: True)
                globs = [os.path.normpath(glob) for glob in spec.artifacts]
                _bring_back_all(
                    exchange / "found", target, matcher([*globs, *(f"{g}/**" for g in globs)])
                )
            _warn_of_unwritable_caches(exchange / "unwritable", spec)
            _explain(status, watch.out_of_memory, exchange, spec)
    return status


class _Watch:
    """Follows a container's events, since one that has removed itself cannot be inspected."""

    def __init__(self, api: engine.Api, id: str) -> None:
        self._api, self._id = api, id
        self._ended = threading.Event()
        self._status: int | None = None
        self.out_of_memory = False

    def run(self, stops: list[int]) -> int:
        if stops:
            return 128 + stops[0]
        api, id = self._api, self._id
        events = api.events(decode=True, filters={"container": id})
        output = threading.Thread(target=_relay, args=[api.attach(id, stream=True)], daemon=True)
        output.start()
        threading.Thread(target=self._listen, args=[events], daemon=True).start()
        api.start(id)
        asked: list[int] = []
        signal.signal(STACK_SIGNAL, lambda number, _: asked.append(number))
        while not self._ended.is_set() and not stops:
            time.sleep(0.05)
        if asked and not self._ended.is_set():
            self._log_stacks()
        if stops:
            with suppress(*engine.FAULTS):
                api.kill(id, "TERM")
            self._ended.wait(_TERM_TO_KILL)
            return 128 + stops[0]
        output.join(30)
        if self._status is None:
            raise HostError("the Docker engine went away while the container ran")
        return self._status

    def _log_stacks(self) -> None:
        with suppress(*engine.FAULTS):
            command = ["sh", "-c", "kill -s URG -- -1; sleep 0.3"]
            self._api.exec_start(self._api.exec_create(self._id, command))

    def _listen(self, events: Iterable[dict[str, Any]]) -> None:
        with suppress(OSError, *engine.FAULTS):
            for event in events:
                self.out_of_memory |= event.get("Action") == "oom"
                if event.get("Action") == "die":
                    self._status = int(event["Actor"]["Attributes"]["exitCode"])
                if event.get("Action") == "destroy":
                    break
        self._ended.set()


def _bring_back(source: Path, target: Path) -> None:
    """A copy, which belongs to the calling user whoever wrote the original."""
    if source.is_file() and not source.is_symlink():
        with writing(target), source.open("rb") as original, target.open("ab") as copy:
            shutil.copyfileobj(original, copy)


def _bring_back_all(source: Path, target: Path, wanted: Callable[[str], bool]) -> None:
    for folder, _, names in () if source.is_symlink() else os.walk(source):
        for path in filter(wanted, (os.path.relpath(f"{folder}/{name}", source) for name in names)):
            with suppress(OSError, HostError):  # A killed container may have kept it to itself.
                (target / path).parent.mkdir(parents=True, exist_ok=True)
                (target / path).unlink(missing_ok=True)
                _bring_back(source / path, target / path)


def _warn_of_unwritable_caches(listing: Path, spec: Spec) -> None:
    inside = os.fsdecode(listing.read_bytes()).splitlines() if listing.exists() else []
    for host, place, *_ in (cache.split(":") for cache in spec.container.caches):
        if place in inside:
            text = (
                f"the container's user cannot write to the cache {host}. Set the container's "
                "`user` to that folder's owner, or name a new folder under `caches`."
            )
            record.write("warning", text)


def _explain(status: int, out_of_memory: bool, exchange: Path, spec: Spec) -> None:
    if (exchange / "timed-out").exists():
        record.write("verdict", "timeout", "time_limit", f"timed out after {spec.limit:g} s")
    elif status and out_of_memory:
        reason = f"the container ran out of memory (exit status {status})"
        record.write("verdict", "failed", "out_of_memory", reason)
    elif not (exchange / "ready").exists():
        reason = f"the container's set-up ended with exit status {status}"
        record.write("verdict", "error", "setup_failed", reason)


if __name__ == "__main__":
    main(*sys.argv[1:])
