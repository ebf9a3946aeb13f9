"""The warm parent of a lane's workers, which imports each library that it is told of.

An import cannot be undone. So a copy of the parent stands by during each, and takes over if the
import has spoilt the parent. It then keeps the other libraries that the failed one had loaded.
"""

from __future__ import annotations

import atexit
import json
import os
import select
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ci_toolkit.inside import forking, tracing
from ci_toolkit.inside.keeping import libc, warm
from ci_toolkit.inside.preloading import hidden, recording
from ci_toolkit.inside.probing import probe, questions
from ci_toolkit.inside.probing.settings import settings_in
from ci_toolkit.inside.workers.thread_counts import apply_defaults

#: The seconds after which an import is taken to hang, as on a lock that the leader holds.
_PATIENCE = 120
#: Each worker has its own value of these.
_IDENTITY = (
    *("PYTEST_XDIST_WORKER", "PYTEST_XDIST_WORKER_COUNT", "PYTEST_XDIST_TESTRUNUID"),
    *("CI_SLOT", "CI_PORT_BASE", "MASTER_PORT", "PET_MASTER_PORT", "CI_ARTIFACT_DIR"),
)
#: Why an import has failed, unless that is not worth saying, and the libraries that it had loaded,
#: each with its variables.
Failure = tuple[str, list[tuple[str, Any]]]


class Follower:
    def __init__(self, program: str) -> None:
        """It loads pytest, as the `program` of `run_pytest.for_lane` would. That may raise."""
        _leave_a_root()
        self._settings = settings_in(os.environ)
        if self._settings.traced_root:  # Libraries must meet the variables that a worker has.
            tracing.pass_on(f"{os.devnull}\n{self._settings.traced_root}")
        self._path = list(sys.path)
        self._barred: set[str] = set()
        atexit.register(hidden.keep_from_teardown)  # First, so that it runs last.
        warm.begin_preloading()
        probe.install(pytest_only=True)
        # A library may take these functions by name, before any fork could watch them.
        questions.watch(self._settings.questions)
        self.env = dict(os.environ)
        if program == "-m" and not getattr(sys.flags, "safe_path", False):
            sys.path.insert(0, os.getcwd())
        __import__("pytest")
        __import__("ci_toolkit.inside.workers.worker_plugin")
        __import__("ci_toolkit.inside.workers.identity")
        sys.path[:] = self._path
        warm.end_preloading()

    def load(
        self, request: dict[str, Any], on_takeover: Callable[[], None]
    ) -> dict[str, Any] | None:
        """Returns the answer for the toolkit, or None in a process that the import has spoilt."""
        began, waiting, left_out = time.monotonic(), [(request["name"], request["env"])], {}
        while waiting:
            name, env = waiting.pop(0)
            if name in sys.modules or name in self._barred:
                continue
            importer, (reader, writer) = os.getpid(), os.pipe()
            if standby := forking.fork():
                os.close(reader)
                # A parent ignores this signal, and the end of a run would then wait for the import.
                usual = signal.signal(signal.SIGTERM, signal.SIG_DFL)
                failure = self._try(name, request | {"env": env})
                signal.signal(signal.SIGTERM, usual)
                if failure:
                    with open(writer, "w") as pipe:
                        print(json.dumps(failure), file=pipe)
                    return None
                os.kill(standby, signal.SIGKILL)
                os.waitpid(standby, 0)
                os.close(writer)
                continue
            os.close(writer)
            why, loaded = _failure_of(importer, reader)
            on_takeover()
            package = name.partition(".")[0]
            self._barred.update(
                [name], (one for one, _ in loaded if one.partition(".")[0] == package)
            )
            waiting[:0] = loaded
            left_out.update({name: why} if why else {})
        return {"left_out": left_out, "seconds": time.monotonic() - began}

    def _try(self, name: str, request: dict[str, Any]) -> Failure | None:
        recorder, argv = recording.Recorder(self._barred, request["rewritten"]), list(sys.argv)
        apply_defaults(self._settings.defaults)
        hidden.set_variables(request["env"])
        sys.path[:], sys.argv[:] = request["path"], request["argv"]
        try:
            with recording.watching_state() as changed:
                made = recorder.record(name)
            why = "" if recorder.is_barred else self._obstacle(made, changed, request)
        except BaseException:  # A worker's own import will show the error.
            why = ""
        if why is not None:
            return why, [
                (
                    one,
                    hidden.changes(
                        self.env, {os.fsdecode(k): os.fsdecode(v) for k, v in env.items()}
                    ),
                )
                for one, env in list(recorder.sought.items())
                if hidden.is_library(recording.file_of(sys.modules.get(one)))
            ]
        hidden.made.append(made)
        hidden.set_variables(hidden.changes(dict(os.environ), self.env))
        sys.path[:], sys.argv[:] = self._path, argv
        warm.end_preloading()
        return None

    def _obstacle(
        self, made: hidden.Import, changed: list[str], request: dict[str, Any]
    ) -> str | None:
        if obstacle := forking.obstacle():
            return obstacle
        if forking.has_native_threads():
            return "started a thread, which a fork would lose"
        for name in sorted(made.variables_read & {*_IDENTITY, *self._settings.guarded}):
            return f"read {name}, which each worker has its own value of"
        for what in changed:
            return f"changed {what}"
        own = tuple(f"{path}/" for _, path in made.paths_added)
        for name, module in () if request.get("is_listed") else made.modules.items():
            file = recording.file_of(module)
            if file.startswith("/") and not (hidden.is_library(file) or file.startswith(own)):
                return f"loaded {name}, which is not an installed library"
        return None


def _leave_a_root() -> None:
    """The keeper above ends everything once its own child ends, so that one only waits."""
    libc.adopt_orphans()
    if os.fork():
        os.closerange(3, 256)
        with suppress(ChildProcessError):
            while True:
                os.wait()
        os._exit(0)


def _failure_of(importer: int, reader: int) -> Failure:
    with open(reader) as pipe:
        if not select.select([pipe], [], [], _PATIENCE)[0]:
            os.kill(importer, signal.SIGKILL)
            return f"did not end within {_PATIENCE} s", []
        why, loaded = json.loads(pipe.readline() or '["ended its process", []]')
    return why, loaded
