"""The parent of the keepers: it forks one for each channel that the toolkit sends it.

With modules to preload it is the warm parent. Either way it adopts what a killed keeper leaves
behind, and holds that keeper's channel open until all of it is dead.
"""

from __future__ import annotations

import os
import socket

from ci_toolkit.inside import keeper, libc, tree, warm, wire
from ci_toolkit.inside.bell import Bell

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def serve(descriptor: int, modules: list[str]) -> dict[str, Any]:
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
    bell = Bell()
    channels: dict[int, socket.socket] = {}
    listening = True
    while listening or channels:
        if bell.wait(None, control if listening else None):
            message = wire.receive(control)
            listening = message is not None
            if message:
                channel = socket.socket(fileno=message[1][0])
                if (pid := os.fork()) == 0:
                    bell.remove()
                    for other in (control, *channels.values()):
                        other.close()
                    return keeper.serve(channel, inherited)
                channels[pid] = channel
        _bury(channels, bell, adopting)
    os._exit(0)


def _bury(channels: dict[int, socket.socket], bell: Bell, adopting: bool) -> None:
    while ended := [(pid, status) for pid in channels if (status := _ended(pid)) is not None]:
        closing = [channels.pop(pid) for pid, _ in ended]
        if adopting and any(status for _, status in ended):
            while orphans := list(tree.descendants(spared=channels)):
                tree.kill_all(iter(orphans))
                bell.wait(0.02)
                for pid, (parent, _) in orphans:
                    if parent == os.getpid():
                        _ended(pid)
        for channel in closing:
            channel.close()


def _ended(child: int) -> int | None:
    pid, status = os.waitpid(child, os.WNOHANG)
    return status if pid else None
