"""The host's side of `printf` in a kernel, and so of Triton's `device_print` and `device_assert`.

ROCm's device library takes a packet from a free stack, fills it, pushes it on a ready stack, and polls until the host
has answered. A message is the format and its arguments as 64-bit words, up to seven in each packet for each lane.
"""

import re
import struct
from collections.abc import Iterator

import numpy as np

from fmha_ref.gpu.emulator.errors import UnknownInstruction
from fmha_ref.gpu.emulator.region_table import RegionTable
from fmha_ref.gpu.emulator.state import HOSTCALL_BASE, LANES
from fmha_ref.problem.printing import printable

_PACKETS = 256
_PRINTF = 2  # the number of the service
_BEGIN, _END = 1, 2  # in a payload's first word. Its length follows from bit 5, and the message's number from bit 8
_HEADER = np.dtype([("next", "u8"), ("lanes", "u8"), ("service", "u4"), ("control", "u4")])
_BUFFER = np.dtype(
    [
        *((name, "u8") for name in ("headers_at", "payloads_at", "doorbell_at", "free", "ready", "index_mask")),
        ("doorbell", "u8", 8),
        ("headers", _HEADER, _PACKETS),
        ("payloads", "u8", (_PACKETS, LANES, 8)),
    ]
)
_CONVERSION = re.compile(r"%([-+ #0]*\d*(?:\.\d*)?)(hh|h|ll|l|z|j|t)?([diouxXfFeEgGaAcsp%])")
_INTEGER_BITS = {"hh": 8, "h": 16, None: 32}


class Hostcalls:
    """The buffer that a kernel finds in its hidden arguments."""

    def __init__(self, regions: RegionTable) -> None:
        memory = np.zeros(1, _BUFFER)
        self.buffer = memory[0]
        for name in ("headers", "payloads", "doorbell"):
            self.buffer[f"{name}_at"] = HOSTCALL_BASE + self.buffer[name].ctypes.data - memory.ctypes.data
        self.buffer["index_mask"] = _PACKETS - 1
        self.buffer["headers"]["next"][1:] = np.arange(_PACKETS - 1)
        self.buffer["free"] = _PACKETS - 1
        self.messages: dict[int, bytes] = {}
        self.begun = 0
        regions.add(HOSTCALL_BASE, memory.view(np.uint8))

    def serve(self) -> bool:
        """Answer the packets that are ready, oldest first. Returns whether there were any."""
        indices: list[int] = []
        link = int(self.buffer["ready"])
        while link and len(indices) < _PACKETS:
            indices.append(link % _PACKETS)
            link = int(self.buffer["headers"]["next"][indices[-1]])
        self.buffer["ready"] = 0
        for index in reversed(indices):
            header = self.buffer["headers"][index]
            if header["service"] != _PRINTF:
                raise UnknownInstruction(
                    f"the kernel calls the host's service {header['service']}; only printf is emulated"
                )
            for lane in range(LANES):
                if int(header["lanes"]) >> lane & 1:
                    self._take(self.buffer["payloads"][index, lane])
            header["control"] = 0
        return bool(indices)

    def _take(self, payload: np.ndarray) -> None:
        first = int(payload[0])
        self.begun += first & _BEGIN
        number = self.begun if first & _BEGIN else first >> 8
        self.messages[number] = self.messages.get(number, b"") + payload[1 : 1 + (first >> 5 & 7)].tobytes()
        payload[0] = number << 8
        if first & _END:
            print(printable(_formatted(self.messages.pop(number)[8:])), end="")  # The first word picks a stream.


def _formatted(message: bytes) -> str:
    words = iter(message[at : at + 8] for at in range(0, len(message), 8))

    def convert(found: re.Match[str]) -> str:
        flags, length, letter = found.groups()
        if letter == "%":
            return "%"
        if letter == "s":
            return f"%{flags}s" % _string(words)
        word = next(words, bytes(8))
        if letter in "fFeEgGaA":
            (number,) = struct.unpack("<d", word)
            return number.hex() if letter in "aA" else f"%{flags}{letter}" % number
        if letter == "p":
            return hex(int.from_bytes(word, "little"))
        size = 1 if letter == "c" else _INTEGER_BITS.get(length, 64) // 8
        return f"%{flags}{letter}" % int.from_bytes(word[:size], "little", signed=letter in "di")

    return _CONVERSION.sub(convert, _string(words))


def _string(words: Iterator[bytes]) -> str:
    text = b""
    for word in words:
        text += word
        if 0 in word:
            break
    return text.partition(b"\0")[0].decode(errors="replace")
