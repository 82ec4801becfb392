"""Messages between a device and its worker: a JSON object, then raw byte strings."""

import json
import socket
import struct
from typing import Any

_LENGTH = struct.Struct("<Q")


def send(channel: socket.socket, message: dict[str, Any]) -> None:
    """Values are JSON, or bytes."""
    raw = {name: value for name, value in message.items() if isinstance(value, bytes)}
    plain = {name: value for name, value in message.items() if name not in raw}
    for part in (json.dumps([plain, list(raw)], default=int).encode(), *raw.values()):
        channel.sendall(_LENGTH.pack(len(part)))
        channel.sendall(part)


def receive(channel: socket.socket) -> dict[str, Any]:
    """Raises EOFError once the other side has gone."""
    plain, raw_names = json.loads(_part(channel))
    return {**plain, **{name: _part(channel) for name in raw_names}}


def _part(channel: socket.socket) -> bytes:
    return _exactly(channel, _LENGTH.unpack(_exactly(channel, _LENGTH.size))[0])


def _exactly(channel: socket.socket, size: int) -> bytes:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        if not (count := channel.recv_into(rest)):
            raise EOFError
        rest = rest[count:]
    return bytes(data)
