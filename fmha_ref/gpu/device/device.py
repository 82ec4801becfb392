"""A GPU behind a worker process, so that a fault or a hang there is an exception here."""

import contextlib
import math
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from typing import Any, Self

import numpy as np

from fmha_ref.gpu.device.apis import APIS, KERNEL_FAULTS
from fmha_ref.gpu.device.wire import receive, send
from fmha_ref.gpu.plan import Dim3
from fmha_ref.problem.errors import BadInput, Unavailable

DEFAULT_TIMEOUT = 60.0  # seconds for one kernel; $FMHA_REF_GPU_TIMEOUT replaces it
_HOST_TIMEOUT = 300.0  # for any other request
_CHUNK = 2**26
_ROCM_FAULT = re.compile(r"Memory access fault.* on address (0x[0-9a-f]+|\(nil\)).*")


class KernelFailure(Unavailable):
    """A kernel faulted or did not end. The device is closed."""

    def __init__(self, kind: str, message: str, address: int | None = None) -> None:
        super().__init__(message)
        self.kind, self.address = kind, address  # gpu_fault or gpu_hang; the faulting page, if the runtime names it


class Device:
    """The first visible GPU of a runtime, `hip` or `cuda`. Name, architecture and compute units are its own answers."""

    def __init__(self, api: str, timeout: float | None = None) -> None:
        self.api, self.timeout = api, timeout or _timeout_from_environment()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._channel, far_end = socket.socketpair()
        with far_end:
            self._worker = subprocess.Popen(
                [sys.executable, "-P", "-m", "fmha_ref.gpu.device.worker", api, str(far_end.fileno())],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(path or "." for path in sys.path)},
                pass_fds=[far_end.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
            )
        try:
            found = self._ask("describe")
        except BaseException:
            self.close()
            raise
        self.name: str = found["name"]
        self.arch: str = found["arch"]
        self.compute_units: int = found["compute_units"]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """The driver frees whatever the worker held."""
        self._channel.close()
        self._worker.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process inside a stuck driver cannot be reaped
            self._worker.wait(5)
        self._log.close()

    def allocate(self, size: int) -> int:
        return int(self._ask("allocate", size=size))

    def free(self, address: int) -> None:
        self._ask("free", address=address)

    def write(self, address: int, values: np.ndarray) -> None:
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        for start in range(0, data.size, _CHUNK):
            self._ask("write", address=address + start, data=data[start : start + _CHUNK].tobytes())

    def read(self, address: int, size: int) -> np.ndarray:
        data = np.empty(size, np.uint8)
        for start in range(0, size, _CHUNK):
            part = data[start : start + _CHUNK]
            part[:] = np.frombuffer(self._ask("read", address=address + start, size=part.size), np.uint8)
        return data

    def launch(self, image: bytes, kernel: str, grid: Dim3, block: Dim3, arguments: bytes) -> None:
        """Run one kernel to its end. An empty grid, which the runtimes refuse, does nothing."""
        if 0 not in grid:
            self._ask("launch", image=image, kernel=kernel, grid=grid, block=block, arguments=arguments)

    def _ask(self, method: str, **arguments: Any) -> Any:
        launching, title = method == "launch", APIS[self.api].title
        self._channel.settimeout(self.timeout if launching else _HOST_TIMEOUT)
        try:
            send(self._channel, {"method": method, **arguments})
            answer = receive(self._channel)
        except TimeoutError:
            self.close()
            if launching:
                raise KernelFailure("gpu_hang", f"the kernel had not ended after {self.timeout:g} s") from None
            raise Unavailable(f"the {title} did not answer `{method}` in {_HOST_TIMEOUT:g} s") from None
        except (EOFError, ConnectionError):
            failure = self._last_words()
            raise (failure if launching else Unavailable(f"the {title} ended during `{method}`: {failure}")) from None
        if "error" not in answer:
            return answer["result"]
        if launching and answer["status"] in KERNEL_FAULTS:
            self.close()
            raise KernelFailure("gpu_fault", answer["error"])
        raise Unavailable(answer["error"])

    def _last_words(self) -> KernelFailure:
        """ROCm prints a fault and aborts the process."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._worker.wait(5)
        self._log.seek(0)
        text, status = self._log.read().decode(errors="replace"), self._worker.returncode
        self.close()
        if fault := _ROCM_FAULT.search(text):
            return KernelFailure("gpu_fault", fault[0], 0 if fault[1] == "(nil)" else int(fault[1], 16))
        ending = signal.strsignal(-status) if status and status < 0 else f"exit status {status}"
        return KernelFailure("gpu_fault", f"{(text.strip().splitlines() or ['no message'])[-1]} ({ending})")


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
        if math.isfinite(seconds := float(text)) and 0 < seconds < 1e6:
            return seconds
    raise BadInput(f"FMHA_REF_GPU_TIMEOUT is {text!r}; give a positive number of seconds")
