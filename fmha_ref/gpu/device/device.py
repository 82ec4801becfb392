"""A GPU behind a worker process, so that a fault or a hang there is an exception here."""

import contextlib
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import tempfile
from typing import Any, Self

import numpy as np

from fmha_ref.gpu.device import pci
from fmha_ref.gpu.device.apis import APIS, KernelFailure
from fmha_ref.gpu.plan import Dim3
from fmha_ref.problem.errors import BadInput, FmhaError, Unavailable

DEFAULT_TIMEOUT = 60.0  # seconds for one kernel; $FMHA_REF_GPU_TIMEOUT replaces it
_HOST_TIMEOUT = 300.0  # for any other request
_CHUNK = 2**26
# ROCm prints a fault in the first form and aborts. Newer runtimes print the second, and may return 700 instead.
_ROCM_FAULT = re.compile(r"Memory (?:access fault.* on address|Fault Error.*faulting addr:) (0x[0-9a-f]+|\(nil\)).*")


class Device:
    """The first visible GPU of a runtime, `hip` or `cuda`. It has a `name`, `arch`, `compute_units` and `pci_id`."""

    def __init__(self, api: str, timeout: float | None = None) -> None:
        self._title = APIS[api].title
        self.timeout = timeout or _timeout_from_environment()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._channel, far_end = multiprocessing.Pipe()
        with far_end:
            self._worker = subprocess.Popen(
                [sys.executable, "-P", "-m", "fmha_ref.gpu.device.driver", api, str(far_end.fileno())],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(path or "." for path in sys.path)},
                pass_fds=[far_end.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
            )
        try:
            self.name, self.arch, attributes = self._ask("describe")
        except BaseException:
            self.close()
            raise
        self.compute_units: int = attributes["compute_units"]
        self.pci_id: int | None = None
        if "pci_bus" in attributes:
            self.pci_id = pci.device_id(attributes["pci_domain"], attributes["pci_bus"], attributes["pci_slot"])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the worker. The driver frees whatever it held."""
        self._channel.close()
        self._worker.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process inside a stuck driver cannot be reaped
            self._worker.wait(5)
        self._log.close()

    def allocate(self, size: int) -> int:
        """The address of so many new bytes of device memory."""
        return int(self._ask("allocate", int(size)))

    def free(self, address: int) -> None:
        """Give back what `allocate` returned."""
        self._ask("free", int(address))

    def write(self, address: int, values: np.ndarray) -> None:
        """Copy an array's bytes to the device."""
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        for start in range(0, data.size, _CHUNK):
            self._ask("write", int(address) + start, data[start : start + _CHUNK].tobytes())

    def read(self, address: int, size: int) -> np.ndarray:
        """Copy bytes from the device, as uint8."""
        data = np.empty(size, np.uint8)
        for start in range(0, size, _CHUNK):
            part = data[start : start + _CHUNK]
            part[:] = np.frombuffer(self._ask("read", int(address) + start, part.size), np.uint8)
        return data

    def launch(self, image: bytes, kernel: str, grid: Dim3, block: Dim3, arguments: bytes, lds: int = 0) -> None:
        """Run one kernel to its end. An empty grid, which the runtimes refuse, does nothing."""
        if 0 not in grid:
            sizes = [int(size) for size in (*grid, *block, lds)]  # ctypes does not take numpy's integers
            self._ask("launch", image, kernel, sizes, arguments)

    def _ask(self, method: str, *arguments: object) -> Any:
        """Call a method of the worker's `Driver`."""
        launching = method == "launch"
        try:
            self._channel.send((method, arguments))
            if not self._channel.poll(self.timeout if launching else _HOST_TIMEOUT):
                raise TimeoutError
            answer = self._channel.recv()
        except TimeoutError:
            self.close()
            if launching:
                raise KernelFailure(f"the kernel had not ended after {self.timeout:g} s", "gpu_hang") from None
            raise Unavailable(f"the {self._title} did not answer `{method}` in {_HOST_TIMEOUT:g} s") from None
        except (EOFError, OSError):
            failure = self._failure_from_log()
            if launching:
                raise failure from None
            raise Unavailable(f"the {self._title} ended during `{method}`: {failure}") from None
        if isinstance(answer, KernelFailure):
            answer = _fault_in(self._read_log()) or answer
            self.close()
        if isinstance(answer, FmhaError):
            raise answer
        return answer

    def _failure_from_log(self) -> KernelFailure:
        """Why the worker has ended. ROCm prints a fault and aborts the process."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._worker.wait(5)
        text = self._read_log()
        status = self._worker.returncode
        self.close()
        if fault := _fault_in(text):
            return fault
        ending = signal.strsignal(-status) if status and status < 0 else f"exit status {status}"
        return KernelFailure(f"{(text.strip().splitlines() or ['no message'])[-1]} ({ending})")

    def _read_log(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace")


def _fault_in(log: str) -> KernelFailure | None:
    """The memory fault that ROCm has printed, with its address."""
    fault = _ROCM_FAULT.search(log)
    if fault is None:
        return None
    return KernelFailure(fault[0], address=0 if fault[1] == "(nil)" else int(fault[1], 16))


def open_any_device() -> Device:
    """An AMD GPU, or else an NVIDIA one."""
    reasons = []
    for api in APIS:
        try:
            return Device(api)
        except Unavailable as error:
            reasons.append(str(error))
    raise Unavailable("no GPU was found:\n  " + "\n  ".join(reasons))


def _timeout_from_environment() -> float:
    text = os.environ.get("FMHA_REF_GPU_TIMEOUT") or str(DEFAULT_TIMEOUT)
    with contextlib.suppress(ValueError):
        if 0 < float(text) < 1e6:
            return float(text)
    raise BadInput(f"FMHA_REF_GPU_TIMEOUT is {text!r}; give a positive number of seconds")
