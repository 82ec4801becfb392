"""The worker process, which holds a GPU runtime through ctypes. A GPU fault aborts this process alone."""

import contextlib
import ctypes
import importlib.util
import os
import resource
import sys
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from multiprocessing.connection import Connection
from pathlib import Path

from fmha_ref.gpu.device import apis
from fmha_ref.gpu.device.apis import Api, KernelFailure
from fmha_ref.problem.errors import BadInput, FmhaError, Unavailable

_ARGUMENT_ROOM = 4096  # HIP copies as many bytes as the metadata declares, which can be more than are passed
_ELF_ABI_VERSION = 8  # the offset of this byte in a code object; it holds the code object's version less 2
_ROCM_NEEDED = "ROCm 6.3 or later"  # for code objects of version 6, which clang builds by default


class Driver:
    """The first visible device of one runtime. `Device` forwards its calls to the methods here."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._library = _load_library(api)
        self._modules: dict[bytes, c_void_p] = {}
        try:
            self._call("init", 0)
            if not self._output(c_int, "device_count"):
                raise Unavailable("it counts 0 devices")
        except Unavailable as error:
            raise Unavailable(f"the {api.title} ({self._library._name}) finds no usable GPU: {error}") from error
        self._device = self._output(c_int, "device", 0)
        if self._symbol("retain_context"):
            self._call("set_context", self._output(c_void_p, "retain_context", self._device))

    def describe(self) -> tuple[str, str, dict[str, int]]:
        """The device's name, its architecture, and the value of each of `Api.attributes`."""
        name = ctypes.create_string_buffer(256)
        self._call("device_name", name, len(name), self._device)
        found = {
            key: self._output(c_int, "attribute", code, self._device) for key, code in self._api.attributes.items()
        }
        arch = self._arch_name() if self._symbol("properties") else f"sm{found['major']}{found['minor']}"
        return name.value.decode(errors="replace"), arch, found

    def allocate(self, size: int) -> int:
        """The address of so many new bytes."""
        return self._output(c_void_p, "allocate", size)

    def free(self, address: int) -> None:
        """Give an allocation back."""
        self._call("free", address)

    def write(self, address: int, data: bytes) -> None:
        """Copy bytes to the device."""
        self._call("write", address, data, len(data))

    def read(self, address: int, size: int) -> bytes:
        """Copy bytes from the device."""
        buffer = ctypes.create_string_buffer(size)
        self._call("read", buffer, address, size)
        return buffer.raw

    def launch(self, image: bytes, kernel: str, sizes: list[int], arguments: bytes) -> None:
        """Run one kernel to its end. `sizes` are the grid's three, the block's three, and the dynamic LDS."""
        if image not in self._modules:  # the key also keeps the image alive, as a lazy loader needs
            self._modules[image] = self._load(image)
        function = self._output(c_void_p, "function", self._modules[image], kernel.encode())
        buffer = ctypes.create_string_buffer(arguments, len(arguments) + _ARGUMENT_ROOM)
        size = c_size_t(len(arguments))
        pairs = (apis.BUFFER_POINTER, ctypes.addressof(buffer), apis.BUFFER_SIZE, ctypes.addressof(size))
        self._call("launch", function, *sizes, None, None, (c_void_p * 5)(*pairs, self._api.end_of_extra))
        self._call("synchronize")

    def _load(self, image: bytes) -> c_void_p:
        try:
            return c_void_p(self._output(c_void_p, "load_module", image))
        except Unavailable as error:
            if self._api is apis.HIP and image[_ELF_ABI_VERSION] + 2 == 6:
                raise Unavailable(f"{error}. It is a version 6 code object, which needs {_ROCM_NEEDED}") from error
            raise

    def _arch_name(self) -> str:
        properties = ctypes.create_string_buffer(apis.PROPERTIES_BYTES)
        self._call("properties", properties, self._device)
        return properties.raw[apis.ARCH_NAME_OFFSET :].partition(b"\0")[0].decode().partition(":")[0]

    def _symbol(self, role: str) -> str | None:
        return getattr(apis.CALLS[role], self._api.name)

    def _function(self, role: str) -> Callable[..., int]:
        function = getattr(self._library, self._symbol(role) or "", None)
        if function is None:
            advice = f". Use {_ROCM_NEEDED}" if self._api is apis.HIP else ""
            raise Unavailable(f"{self._library._name} is too old: it has no {self._symbol(role)}{advice}")
        function.argtypes, function.restype = apis.CALLS[role].parameters, c_int
        return function

    def _call(self, role: str, *arguments: object) -> None:
        status = self._function(role)(*arguments)
        if not status:
            return
        name = c_char_p()
        self._function("error_name")(status, byref(name))
        message = f"{self._symbol(role)} returned {(name.value or b'an error').decode()} ({status})"
        if self._api is apis.HIP and role == "launch" and status == apis.LAUNCH_FAILURE:
            raise BadInput(f"{message}: the block has more threads than the kernel's launch bounds, so it did not run")
        raise KernelFailure(message) if status in apis.KERNEL_FAULTS else Unavailable(message)

    def _output(self, kind: type[c_int] | type[c_void_p], role: str, *arguments: object) -> int:
        """Make a call whose first parameter receives the result."""
        result = kind()
        self._call(role, byref(result), *arguments)
        return result.value or 0


def _load_library(api: Api) -> ctypes.CDLL:
    chosen = os.environ.get(api.library_variable)
    reasons = []
    for candidate in [chosen] if chosen else _candidates(api):
        try:
            return ctypes.CDLL(candidate)
        except OSError as error:
            reasons.append(str(error))
    raise Unavailable(f"no {api.title} was found ({reasons[0]}). If there is one, set {api.library_variable} to it")


def _candidates(api: Api) -> list[str]:
    """The loader's own search, then ROCm's folder, then the copies inside Python packages."""
    folders = [Path(os.environ.get("ROCM_PATH", "/opt/rocm"))]
    for package in ("_rocm_sdk_core", "torch"):
        spec = importlib.util.find_spec(package)
        if spec and spec.origin:
            folders.append(Path(spec.origin).parent)
    files = [folder / "lib" / name for folder in folders for name in api.libraries]
    return [*api.libraries, *(str(file) for file in files if file.exists())]


def serve(api: Api, channel: Connection) -> None:
    """Answer each request, which names a method of `Driver`, with its result or its error."""
    driver = None
    while True:
        method, arguments = channel.recv()
        try:
            driver = driver or Driver(api)
            channel.send(getattr(driver, method)(*arguments))
        except FmhaError as error:
            channel.send(error)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # an abort is an expected answer, not worth a core file
    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):  # the Device has closed the channel
        serve(apis.APIS[sys.argv[1]], Connection(int(sys.argv[2])))
