"""Runs launches on a real device, and tells from guards and poison what they did besides computing."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from fmha_ref.atomics.layout import Role
from fmha_ref.atomics.memory import Memory, Tensor
from fmha_ref.atomics.report import Finding, MemoryReport
from fmha_ref.gpu.device.arena import Arena, byte_ranges
from fmha_ref.gpu.device.device import Device, KernelFailure
from fmha_ref.gpu.plan import Bases, Dim3
from fmha_ref.problem.tensors import row_range

# 0xFF is a NaN in every format. An element that still holds it may be a computed NaN: the second byte settles that.
_POISONS = (0xFF, 0xFE)
_WHOLE_PASS = "the launch"
_FAILURE_ADVICE = "No output was read back. The emulator backend runs the same code, and names the instruction."


class DeviceLaunch(Protocol):
    @property
    def stage(self) -> str: ...
    @property
    def image(self) -> bytes: ...
    @property
    def kernel(self) -> str: ...
    @property
    def grid(self) -> Dim3: ...
    @property
    def block(self) -> Dim3: ...
    def arguments(self, bases: Bases) -> bytes: ...


class GuardedRun:
    """Launches bound to a device. Each `run` starts from the same inputs, and leaves its outputs in `memory`."""

    def __init__(self, device: Device, memory: Memory, launches: Sequence[DeviceLaunch]) -> None:
        self.device, self.memory, self.launches = device, memory, launches
        self.arena = Arena(device, memory)
        self.failed = False  # a kernel faulted or hung: the device is closed, and the outputs hold poison
        self._overwritten: dict[str, np.ndarray] = {}  # inputs as they were before a kernel wrote into them
        self._arguments = [launch.arguments(self.arena.bases) for launch in launches]

    def run(self) -> MemoryReport:
        findings = self._run_once(_POISONS[0])
        untouched = self._holding(_POISONS[0])
        if not self.failed and any((untouched[t.name] & _elements(t)).any() for t in self._checked_outputs()):
            findings = self._run_once(_POISONS[1])
            untouched = {name: same & untouched[name] for name, same in self._holding(_POISONS[1]).items()}
        if not self.failed:
            findings += [finding for t in self._checked_outputs() for finding in _coverage(t, untouched[t.name])]
            for name, same in untouched.items():  # as in the model, what nothing wrote holds the fill
                self.memory[name].allocation.data.reshape(len(same), -1)[same] = self.memory[name].allocation.fill
        sizes = {name: tensor.allocation.size for name, tensor in self.memory.tensors.items()}
        return MemoryReport.of(findings, {}, sizes)

    def _run_once(self, poison: int) -> list[Finding]:
        self._upload(poison)
        findings: list[Finding] = []
        for launch, arguments in zip(self.launches, self._arguments, strict=True):
            try:
                self.device.launch(launch.image, launch.kernel, launch.grid, launch.block, arguments)
            except KernelFailure as failure:
                self.failed = True
                return [*findings, self._describe(failure, launch.stage)]
            findings += self.arena.breaches(launch.stage)
        return [*findings, *self._download()]

    def _upload(self, poison: int) -> None:
        self.arena.arm()
        for name, tensor in self.memory.tensors.items():
            if tensor.layout.role is not Role.INPUT:
                tensor.allocation.data[:] = poison if tensor.layout.role is Role.OUTPUT else 0
            elif name in self._overwritten:
                tensor.allocation.data[:] = self._overwritten.pop(name)
            if tensor.allocation.size:
                self.device.write(self.arena.bases[name], tensor.allocation.data)

    def _download(self) -> Iterator[Finding]:
        for name, tensor in self.memory.tensors.items():
            if not tensor.allocation.size:
                continue
            data = self.device.read(self.arena.bases[name], tensor.allocation.data.size)
            if tensor.layout.role is not Role.INPUT:
                tensor.allocation.data[:] = data
            elif (changed := _words(tensor, data) != _words(tensor, tensor.allocation.data)).any():
                yield _finding("out_of_bounds_write", tensor, changed, lands_in=f"{name}, which is an input")
                self._overwritten[name], tensor.allocation.data[:] = tensor.allocation.data.copy(), data

    def _holding(self, poison: int) -> dict[str, np.ndarray]:
        """For each output's allocation, which element-sized words consist of this byte."""
        outputs = [tensor for tensor in self.memory.tensors.values() if tensor.layout.role is Role.OUTPUT]
        return {t.name: _words(t, t.allocation.data) == _words(t, np.full(8, poison, np.uint8))[0] for t in outputs}

    def _checked_outputs(self) -> list[Tensor]:
        tensors = self.memory.tensors.values()
        return [t for t in tensors if t.layout.role is Role.OUTPUT and not t.layout.scratch and t.allocation.size]

    def _describe(self, failure: KernelFailure, stage: str) -> Finding:
        name, offset = ("", 0) if failure.address is None else self.arena.nearest(failure.address)
        return Finding(
            kind=failure.kind,
            tensor=name or "unknown",
            stage=stage,
            count=1,
            ranges=((offset, offset + 1),) if name else (),
            fix=f"The runtime's account: {failure}. {_FAILURE_ADVICE}",
        )


def _words(tensor: Tensor, data: np.ndarray) -> np.ndarray:
    return data.view(f"u{tensor.itemsize}")


def _elements(tensor: Tensor) -> np.ndarray:
    """Which element-sized words of an output's allocation a kernel has to store."""
    layout, problem = tensor.layout, tensor.problem
    held = np.zeros(tensor.allocation.data.size // tensor.itemsize, bool)
    if not tensor.fits:  # dK or dV of the KV heads only, which the query heads more than fill
        return ~held
    by_row = np.moveaxis(np.ndarray(layout.shape, bool, held, 0, layout.strides), layout.axes.index("row"), 0)
    for sequence in problem.sequences if problem.varlen else problem.sequences[:1]:
        if not (tensor.name in ("o", "lse") and 0 < sequence.seqlen_q <= problem.min_seqlen_q):
            by_row[row_range(problem, tensor.name, sequence)] = True
    return held


def _coverage(tensor: Tensor, untouched: np.ndarray) -> Iterator[Finding]:
    held = _elements(tensor)
    for kind, wrong in (("unwritten", held & untouched), ("gap_write", ~held & ~untouched)):
        if wrong.any():
            yield _finding(kind, tensor, wrong)


def _finding(kind: str, tensor: Tensor, words: np.ndarray, lands_in: str | None = None) -> Finding:
    offsets = np.flatnonzero(words) * tensor.itemsize
    ranges = byte_ranges(offsets, tensor.itemsize)
    return Finding(kind, tensor.name, _WHOLE_PASS, len(offsets), ranges, lands_in=lands_in)
