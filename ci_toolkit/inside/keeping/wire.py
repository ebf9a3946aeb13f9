"""Messages between the toolkit, a parent and its keepers: JSON, with descriptors attached."""

from __future__ import annotations

import json
import os
import socket
from collections.abc import Sequence

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MOST_DESCRIPTORS = 250


def send(channel: socket.socket, message: dict[str, Any], descriptors: Sequence[int] = ()) -> None:
    body = json.dumps(message).encode()
    packet = len(body).to_bytes(4, "big") + body
    sent = socket.send_fds(channel, [packet], descriptors) if descriptors else 0
    if sent < len(packet):
        channel.sendall(packet[sent:])


def receive(channel: socket.socket) -> tuple[dict[str, Any], list[int]] | None:
    """The next message, or None once the other end has closed."""
    try:
        header, descriptors, _, _ = socket.recv_fds(channel, 4, _MOST_DESCRIPTORS)
        size = int.from_bytes(header, "big")
        body = b""
        while len(body) < size and (more := channel.recv(size - len(body))):
            body += more
    except ConnectionError:
        return None
    if not size or len(body) < size:
        return None
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return json.loads(body), descriptors
