"""A keeper runs one step at a time, and answers only when the step's last descendant is gone.

A command brings the output pipe and then the step's leases, as descriptors. When the channel
closes, whether by the toolkit's choice or by its death, the keeper ends its step and exits. An
empty message says that the step's time is up, unless it brings more leases to hold. The step
inherits its leases too, so they last as long as it does even if all above it are killed.
"""

from __future__ import annotations

import os
import signal
import socket
import time
from contextlib import suppress

from ci_toolkit.inside import STACK_SIGNAL
from ci_toolkit.inside.keeping import libc, tree, warm, wire
from ci_toolkit.inside.keeping.wakeup import Wakeup

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MOST_STACKS = 32
#: Files are stamped by a coarser clock than ours.
_FILE_CLOCK_LAG = 0.02


def serve(channel: socket.socket, inherited: dict[str, str]) -> dict[str, Any]:
    """Serve until the channel closes. Returns only in a forked step, with its command."""
    os.setsid()
    adopting = libc.adopt_orphans()
    wakeup = Wakeup()
    _send_report(channel, {"keeper": os.getpid()})
    while (message := wire.receive(channel)) and message[0]:
        command, descriptors = message
        began = time.time() - _FILE_CLOCK_LAG
        try:
            os.chdir(command["cwd"])
            pid = os.fork() if command["fork"] else _spawn(command, descriptors, inherited)
        except (OSError, ValueError) as error:
            report: dict[str, Any] = {"end": "unstarted", "error": str(error)}
        else:
            if pid == 0:
                channel.close()
                wakeup.remove()
                warm.become_step(command, descriptors, inherited)
                return command
            step = tree.ProcessTree(pid, wakeup, adopting)
            report = _watch(step, command, wakeup, channel, descriptors)
            unwind = command["unwinds"] and report["end"] != "exited"
            report["survivors"] = step.end(command["grace"], unwind)
            report["exit_code"], report["host_mb"] = step.exit_code, step.peak_mb
            if report["survivors"]:
                _send_report(channel, report)
                _wait_for_survivors(step, wakeup)
                break
            if command["artifacts"] and report["end"] != "stopped":
                _save_artifacts(command, began)
        for descriptor in descriptors:
            os.close(descriptor)
        if not _send_report(channel, report):
            _hide_secrets(command)
        _remove(command["scratch"])
    os._exit(0)


def _spawn(command: dict[str, Any], descriptors: list[int], inherited: dict[str, str]) -> int:
    env = {**inherited, **command["env"]}
    actions = [(os.POSIX_SPAWN_DUP2, descriptors[0], target) for target in (1, 2)]
    if command["interactive"]:
        actions.append((os.POSIX_SPAWN_DUP2, descriptors[-1], 0))
    if command["pass_descriptor"]:
        actions.append((os.POSIX_SPAWN_DUP2, descriptors[1], command["pass_descriptor"]))
    else:
        for lease in descriptors[1:]:
            os.set_inheritable(lease, True)
    os.environ["PATH"] = env.get("PATH", os.defpath)  # posix_spawnp searches our own.
    pid = os.posix_spawnp(
        command["argv"][0],
        command["argv"],
        env,
        file_actions=actions,
        setpgroup=0,
        setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
    )
    if command["pass_descriptor"]:
        os.close(descriptors.pop(1))
    return pid


def _watch(
    step: tree.ProcessTree,
    command: dict[str, Any],
    wakeup: Wakeup,
    channel: socket.socket,
    leases: list[int],
) -> dict[str, Any]:
    deadline = time.monotonic() + command["timeout"]
    while True:
        step.reap()
        if step.exit_code is not None:
            return {"end": "exited"}
        left = deadline - time.monotonic()
        if left <= 0:
            if command["stacks"]:
                _dump_stacks(step)
            return {"end": "timeout"}
        if wakeup.wait(left, channel):
            if not (message := wire.receive(channel)):
                return {"end": "stopped"}
            leases += message[1]
            deadline = deadline if message[1] else 0


def _dump_stacks(step: tree.ProcessTree) -> None:
    """Asks each process for its stacks in turn, so that their lines do not mix."""
    for pid in sorted(step.members(), key=lambda pid: (pid != step.leader, pid))[:_MOST_STACKS]:
        tree.send(pid, STACK_SIGNAL)
        time.sleep(0.3 if pid == step.leader else 0.05)


def _save_artifacts(command: dict[str, Any], began: float) -> None:
    scratch, left_files = command["scratch"], False
    with suppress(OSError):
        left_files = bool(scratch) and _has_files(scratch)
    if left_files or command["artifact_globs"]:
        from ci_toolkit.inside.keeping import artifacts

        artifacts.copy_matches(command["artifact_globs"], began, command["artifacts"])
        if left_files:
            secrets = [secret.strip() for secret in command["secrets"] if secret.strip()]
            artifacts.move_dumps(scratch, command["artifacts"], secrets)


def _hide_secrets(command: dict[str, Any]) -> None:
    """Does what the toolkit would have done, since a cancelled job's results are uploaded too."""
    for path in command["unmasked"]:
        with suppress(OSError):
            os.unlink(path)
    if command["artifacts"]:
        from ci_toolkit.inside.masking.files import mask_text_files
        from ci_toolkit.inside.masking.mask import Mask

        mask_text_files(command["artifacts"], Mask(command["secrets"]))


def _has_files(folder: str) -> bool:
    return not all(os.path.islink(f"{folder}/{name}") for name in os.listdir(folder))


def _wait_for_survivors(step: tree.ProcessTree, wakeup: Wakeup) -> None:
    """Keep the leases for as long as anything may still be using the devices."""
    while step.alive():
        wakeup.wait(1)


def _send_report(channel: socket.socket, report: dict[str, Any]) -> bool:
    try:
        wire.send(channel, report)
    except OSError:
        return False
    return True


def _remove(folder: str | None) -> None:
    try:
        if folder:
            for name in os.listdir(folder):
                os.unlink(f"{folder}/{name}")
            os.rmdir(folder)
    except OSError:
        import shutil

        shutil.rmtree(folder or "", ignore_errors=True)
