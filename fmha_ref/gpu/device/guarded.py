"""Runs launches on a real device, and tells from guard regions and poison what they did besides computing."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from fmha_ref.atomics.coverage import WHOLE_LAUNCH, checked_outputs, element_holes
from fmha_ref.atomics.layout import Role
from fmha_ref.atomics.memory import Memory, Tensor
from fmha_ref.atomics.owners import Owners
from fmha_ref.atomics.report import Finding, MemoryReport, byte_ranges
from fmha_ref.gpu.device.arena import Arena
from fmha_ref.gpu.device.device import Device, KernelFailure
from fmha_ref.gpu.plan import Bases, Dim3

_POISON = 0xFF  # a NaN in every format
_SECOND_POISON = 0xFE  # an element that still holds the first may be a computed NaN; a run with this one settles that
_FAILURE_ADVICE = "No output was read back. The emulator backend runs the same code, and names the instruction."


class DeviceLaunch(Protocol):
    """What a device needs of a launch. Unlike a `KernelLaunch`, it may be for an NVIDIA GPU."""

    @property
    def stage(self) -> str:
        """The name under which findings list it."""

    @property
    def image(self) -> bytes:
        """The code object."""

    @property
    def kernel(self) -> str:
        """The kernel's symbol."""

    @property
    def grid(self) -> Dim3:
        """The grid, in workgroups."""

    @property
    def block(self) -> Dim3:
        """A workgroup, in threads."""

    def arguments(self, bases: Bases) -> bytes:
        """The packed kernel arguments, for allocations at these addresses."""


class GuardedRun:
    """Launches bound to a device. Each `run` starts from the same inputs, and leaves its outputs in `memory`."""

    def __init__(
        self, device: Device, memory: Memory, launches: Sequence[DeviceLaunch], owners: Owners | None = None
    ) -> None:
        self.device = device
        self.memory = memory
        self.launches = launches
        self.arena = Arena(device, memory)
        self.failed = False  # a kernel faulted or hung: the device is closed, and the outputs hold poison
        self._overwritten: dict[str, np.ndarray] = {}  # inputs as they were before a kernel wrote into them
        self._arguments = [launch.arguments(self.arena.bases) for launch in launches]
        self._required = {
            tensor.name: _required(tensor, owners or Owners())
            for tensor in checked_outputs(memory)
            if tensor.allocation.size
        }

    def run(self) -> MemoryReport:
        """Run the launches, and again if some output seems unwritten."""
        findings = self._run_once(_POISON)
        stored = self._differing_from(_POISON)
        if not self.failed and not all(stored[name][required].all() for name, required in self._required.items()):
            findings = self._run_once(_SECOND_POISON)
            stored = {name: flags | stored[name] for name, flags in self._differing_from(_SECOND_POISON).items()}
        if not self.failed:
            findings += self._coverage(stored)
            for name, flags in stored.items():  # as in the model, what nothing wrote holds the fill
                allocation = self.memory[name].allocation
                allocation.data.reshape(len(flags), -1)[~flags] = allocation.fill
        return MemoryReport.of(findings, {}, self.memory.sizes)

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
        """Copy every allocation back. An input that has changed is a finding."""
        for name, tensor in self.memory.tensors.items():
            if not tensor.allocation.size:
                continue
            data = self.device.read(self.arena.bases[name], tensor.allocation.data.size)
            if tensor.layout.role is Role.INPUT:
                changed = _words(tensor, data) != _words(tensor, tensor.allocation.data)
                if not changed.any():
                    continue
                yield _stray_writes("out_of_bounds_write", tensor, changed, lands_in=f"{name}, which is an input")
                self._overwritten[name] = tensor.allocation.data.copy()
            tensor.allocation.data[:] = data

    def _differing_from(self, poison: int) -> dict[str, np.ndarray]:
        """For each output, which element-sized words of its allocation no longer consist of this byte."""
        poisoned = np.full(8, poison, np.uint8)
        return {
            name: _words(tensor, tensor.allocation.data) != _words(tensor, poisoned)[0]
            for name, tensor in self.memory.tensors.items()
            if tensor.layout.role is Role.OUTPUT
        }

    def _coverage(self, stored: dict[str, np.ndarray]) -> Iterator[Finding]:
        """What is required and not stored, and what is stored and not required."""
        for name, required in self._required.items():
            tensor = self.memory[name]
            for hole in element_holes(tensor, stored[name], np.flatnonzero(required)):
                yield hole.unwritten(tensor, WHOLE_LAUNCH)
            in_gaps = stored[name] & ~required
            if in_gaps.any():
                yield _stray_writes("gap_write", tensor, in_gaps)

    def _describe(self, failure: KernelFailure, stage: str) -> Finding:
        fix = f"The runtime's account: {failure}. {_FAILURE_ADVICE}"
        if failure.address is None:
            return Finding(failure.kind, "unknown", stage, count=1, fix=fix)
        name, offset = self.arena.nearest(failure.address)
        return Finding(failure.kind, name, stage, count=1, ranges=((offset, offset + 1),), fix=fix)


def _words(tensor: Tensor, data: np.ndarray) -> np.ndarray:
    return data.view(f"u{tensor.itemsize}")


def _required(tensor: Tensor, owners: Owners) -> np.ndarray:
    """Which element-sized words of an output's allocation a kernel has to store. If it is too short, all of them."""
    required = np.full(tensor.allocation.data.size // tensor.itemsize, not tensor.fits)
    for matrix in owners.required(tensor) if tensor.fits else ():
        required[matrix.elements()] = True
    return required


def _stray_writes(kind: str, tensor: Tensor, words: np.ndarray, lands_in: str | None = None) -> Finding:
    offsets = np.flatnonzero(words) * tensor.itemsize
    ranges = byte_ranges(offsets, tensor.itemsize)
    return Finding(kind, tensor.name, WHOLE_LAUNCH, len(offsets), ranges, lands_in=lands_in)
