"""A GPU runtime whose device is the emulator. It runs in the worker process, behind symbols.c.

$FAKE_GPU is JSON: `arch` (null for no device), and optionally `compute_units` and the emulator's `settings`.
Like ROCm, it prints a message and aborts when a kernel touches an unmapped page; like CUDA, it then returns 700.
With `aborts` false, it prints the message of newer ROCm runtimes and returns 700.
"""

import ctypes
import inspect
import json
import os
import struct
import sys
import time
from ctypes import c_char_p, c_int, c_uint64

import numpy as np

from fmha_ref.atomics.space import AddressSpace, Allocation
from fmha_ref.gpu.code_object import CodeObject

CONFIGURATION = json.loads(os.environ["FAKE_GPU"])
INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE, NO_CONTEXT, NO_BINARY, NOT_FOUND, ILLEGAL_ADDRESS = (
    1,
    2,
    100,
    201,
    209,
    500,
    700,
)
LAUNCH_FAILURE = 719
ERROR_NAMES = {
    1: b"InvalidValue",
    2: b"OutOfMemory",
    100: b"NoDevice",
    209: b"NoBinaryForGpu",
    700: b"IllegalAddress",
    719: b"LaunchFailure",
}
DEVICE_BYTES = 2**31


class Refusal(Exception):
    """Its argument is the status to return."""


class Unmapped(Exception):
    """Its argument is the address."""


class MappedOnly(AddressSpace):
    def page_at(self, address):
        raise Unmapped(address)


def require(condition, status=INVALID_VALUE):
    if not condition:
        raise Refusal(status)


def put(address, kind, value):
    kind.from_address(address).value = value


class Runtime:
    def __init__(self):
        self.hip, self.context, self.sticky_error = True, False, 0
        self.allocations, self.handles, self.top = {}, [None], 0x7F12_3400_0000

    def handle(self, out, thing):
        self.handles.append(thing)
        put(out, c_uint64, len(self.handles) - 1)

    def bytes_at(self, address, size):
        inside = [a for a in self.allocations.values() if a.base <= address and address + size <= a.end]
        require(inside)
        return inside[0].data[address - inside[0].base :][:size]

    def init(self, flags):
        require(flags == 0)
        require(CONFIGURATION["arch"], NO_DEVICE)

    def error_name(self, error, out):
        put(out, c_char_p, ERROR_NAMES[error])

    def device_count(self, out):
        put(out, c_int, 1)

    def device(self, out, ordinal):
        put(out, c_int, ordinal)

    def device_name(self, out, length, device):
        ctypes.memmove(out, b"Emulated GPU\0", 13)

    def attribute(self, out, which, device):
        units = CONFIGURATION.get("compute_units", 304)
        # 69, 67 and 68 give a PCI address that no machine has.
        put(out, c_int, ({63: units, 69: 0xFA4E, 67: 0xC1, 68: 0} if self.hip else {16: units, 75: 9, 76: 0})[which])

    def properties(self, out, device):
        name = f"{CONFIGURATION['arch']}:sramecc+:xnack-".encode()
        ctypes.memmove(out, (b"\x55" * 1160 + name.ljust(256, b"\0")).ljust(1472, b"\x55"), 1472)

    def retain_context(self, out, device):
        self.handle(out, "context")

    def set_context(self, context):
        self.context = self.handles[context] == "context"

    def allocate(self, out, size):
        require(self.hip or self.context, NO_CONTEXT)
        require(size <= DEVICE_BYTES, OUT_OF_MEMORY)
        self.allocations[self.top] = Allocation(hex(self.top), self.top, size, fill=0xA5)
        put(out, c_uint64, self.top)
        self.top += (size >> 24) + 2 << 24

    def free(self, address):
        require(self.allocations.pop(address, None))

    def write(self, address, source, size):
        self.bytes_at(address, size)[:] = np.frombuffer(ctypes.string_at(source, size), np.uint8)

    def read(self, target, address, size):
        ctypes.memmove(target, self.bytes_at(address, size).tobytes(), size)

    def load_module(self, out, image):
        sections, entry_size, count = struct.unpack_from("<40xQ10xHH", ctypes.string_at(image, 64))
        code = CodeObject.load(ctypes.string_at(image, sections + entry_size * count))
        require(code.arch == CONFIGURATION["arch"], NO_BINARY)
        self.handle(out, code)

    def function(self, out, module, name):
        code, name = self.handles[module], ctypes.string_at(name).decode()
        require(name in code.kernels, NOT_FOUND)
        self.handle(out, (code, name))

    def launch(self, function, gx, gy, gz, bx, by, bz, lds, stream, parameters, extra):
        from fmha_ref.gpu.emulator import errors, machine, settings

        pointer_key, buffer, size_key, size, end = (c_uint64 * 5).from_address(extra)
        require((pointer_key, size_key, end, parameters) == (1, 2, 3 if self.hip else 0, 0) and gx * gy * gz)
        (code, name), arguments = self.handles[function], ctypes.string_at(buffer, c_uint64.from_address(size).value)
        require(bx * by * bz <= code.kernel(name).max_workgroup_size, LAUNCH_FAILURE if self.hip else INVALID_VALUE)
        chosen = settings.EmulatorSettings(threads=1, races=False, **CONFIGURATION.get("settings", {}))
        space = MappedOnly(list(self.allocations.values()), fill=0)
        try:
            machine.launch(
                space, code, (gx, gy, gz), (bx, by, bz), arguments, kernel=name, dynamic_lds=lds, settings=chosen
            )
        except Unmapped as stray:
            self.sticky_error = ILLEGAL_ADDRESS
            page = stray.args[0] & ~0xFFF
            if self.hip and not CONFIGURATION.get("aborts", True):
                message = f"Memory Fault Error [host: node, GPU index: 0, faulting addr: {page:#x}, kernel: {name}]"
                print(":0:rocdevice.cpp :3896:", message, file=sys.stderr, flush=True)
            elif self.hip:
                message = f"Memory access fault by GPU node-1 (Agent handle: 0x55d0c0de) on address {page:#x}."
                print(message, "Reason: Page not present or supervisor privilege.", file=sys.stderr, flush=True)
                os.abort()
        except (errors.EndlessLoop, errors.Deadlock):
            time.sleep(600)

    def synchronize(self):
        require(not self.sticky_error, self.sticky_error)


RUNTIME = Runtime()


def call(symbol, part, *words):
    RUNTIME.hip, method = symbol.startswith("hip"), getattr(RUNTIME, part)
    try:
        method(*words[: len(inspect.signature(method).parameters)])
    except Refusal as refusal:
        return refusal.args[0]
    return 0
