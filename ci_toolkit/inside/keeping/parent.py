"""The parent of the keepers: it forks one for each channel that the toolkit sends it.

With modules to preload, or with imports to follow, it is a warm parent. Either way it adopts what
a killed keeper leaves behind, and holds that keeper's channel open until all of it is dead.
"""

from __future__ import annotations

import os
import socket
from contextlib import suppress

from ci_toolkit.inside import FOLLOW, START_SCRIPT, exiting
from ci_toolkit.inside.keeping import keeper, libc, tree, warm, wire
from ci_toolkit.inside.keeping.wakeup import Wakeup
from ci_toolkit.inside.probing.launch import run

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def main(arguments: list[str]) -> None:
    command = _serve(int(arguments[1]), arguments[2:])
    # Only a forked step gets here.
    argv = command["argv"]
    status = run(*argv[argv.index(START_SCRIPT) + 1 :])
    if command["fast_exit"] or exiting.skips_teardown:
        exiting.exit_without_teardown(status)
    raise SystemExit(status)


def _serve(descriptor: int, modules: list[str]) -> dict[str, Any]:
    """Serve until the toolkit is gone and the keepers have ended. Returns only in a forked step."""
    os.set_inheritable(descriptor, False)
    control = socket.socket(fileno=descriptor)
    inherited, follower = dict(os.environ), None
    if modules[:1] == [FOLLOW]:
        from ci_toolkit.inside.preloading import hidden
        from ci_toolkit.inside.preloading.follower import Follower

        follower = Follower(modules[1])
        wire.send(control, {"left_out": {}, "seconds": 0})
    elif modules:
        obstacle = warm.preload(modules)
        wire.send(control, {"obstacle": obstacle})
        if obstacle:
            os._exit(0)
    adopting = libc.adopt_orphans()
    wakeup = Wakeup()
    channels: dict[int, socket.socket] = {}

    def take_over() -> None:
        """In a copy of the parent. The keepers so far stay with the original."""
        nonlocal wakeup
        while channels:
            channels.popitem()[1].close()
        wakeup.remove()
        wakeup = Wakeup()
        libc.adopt_orphans()

    listening = True
    while listening or channels:
        if wakeup.wait(None, control if listening else None):
            message = wire.receive(control)
            listening = message is not None
            if message and message[0] and follower:
                if listening := (answer := follower.load(message[0], take_over)) is not None:
                    with suppress(OSError):
                        wire.send(control, answer)
                else:
                    control.close()
            elif message:
                channel = socket.socket(fileno=message[1][0])
                if (pid := os.fork()) == 0:
                    wakeup.remove()
                    for other in (control, *channels.values()):
                        other.close()
                    command = keeper.serve(channel, inherited)
                    if follower:
                        hidden.hide(follower.env)
                    return command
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
