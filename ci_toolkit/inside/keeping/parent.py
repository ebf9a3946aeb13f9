"""The parent of the keepers: it forks one for each channel that the toolkit sends it.

With modules to preload it is the warm parent. Either way it adopts what a killed keeper leaves
behind, and holds that keeper's channel open until all of it is dead.
"""

from __future__ import annotations

import os
import socket

from ci_toolkit.inside.keeping import keeper, libc, tree, warm, wire
from ci_toolkit.inside.keeping.wakeup import Wakeup
from ci_toolkit.inside.probing.launch import run

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def main(arguments: list[str]) -> None:
    command = _serve(int(arguments[1]), arguments[2:])
    # Only a forked test file gets here.
    status = run(*command["argv"][2:])
    if command["fast_exit"]:
        warm.exit_without_teardown(status)
    raise SystemExit(status)


def _serve(descriptor: int, modules: list[str]) -> dict[str, Any]:
    """Serve until the toolkit is gone and the keepers have ended. Returns only in a forked step."""
    os.set_inheritable(descriptor, False)
    control = socket.socket(fileno=descriptor)
    inherited = dict(os.environ)
    if modules:
        obstacle = warm.preload(modules)
        wire.send(control, {"obstacle": obstacle})
        if obstacle:
            os._exit(0)
    adopting = libc.adopt_orphans()
    wakeup = Wakeup()
    channels: dict[int, socket.socket] = {}
    listening = True
    while listening or channels:
        if wakeup.wait(None, control if listening else None):
            message = wire.receive(control)
            listening = message is not None
            if message:
                channel = socket.socket(fileno=message[1][0])
                if (pid := os.fork()) == 0:
                    wakeup.remove()
                    for other in (control, *channels.values()):
                        other.close()
                    return keeper.serve(channel, inherited)
                channels[pid] = channel
        _reap_keepers(channels, wakeup, adopting)
    os._exit(0)


def _reap_keepers(channels: dict[int, socket.socket], wakeup: Wakeup, adopting: bool) -> None:
    while ended := [(pid, status) for pid in channels if (status := _ended(pid)) is not None]:
        closing = [channels.pop(pid) for pid, _ in ended]
        if adopting and any(status for _, status in ended):
            while orphans := list(tree.descendants(spared=channels)):
                tree.kill_all(iter(orphans))
                wakeup.wait(0.02)
                for pid, (parent, _) in orphans:
                    if parent == os.getpid():
                        _ended(pid)
        for channel in closing:
            channel.close()


def _ended(child: int) -> int | None:
    pid, status = os.waitpid(child, os.WNOHANG)
    return status if pid else None
