"""Runs launches on a real device, and tells from guard regions and poison what they did besides computing."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fmha_ref.atomics.coverage import WHOLE_LAUNCH, checked_outputs, finding_at
from fmha_ref.atomics.layout import Role
from fmha_ref.atomics.memory import Tensor
from fmha_ref.atomics.report import Finding, MemoryReport
from fmha_ref.gpu.device.apis import KernelFailure
from fmha_ref.gpu.device.arena import Arena
from fmha_ref.gpu.device.device import Device
from fmha_ref.gpu.plan import Plan

_POISON = 0xFF  # a NaN in every format
_SECOND_POISON = 0xFE  # an element that still holds the first may be a computed NaN; a run with this one settles that
_FAILURE_ADVICE = "No output was read back. The emulator backend runs the same code, and names the instruction."


class GuardedRun:
    """A plan bound to a device. Each `run` starts from the same inputs, and leaves its outputs in the plan's memory."""

    def __init__(self, device: Device, plan: Plan) -> None:
        self.device = device
        self.memory = plan.memory
        self.arena = Arena(device, plan.memory)
        self.failed = False  # a kernel faulted or hung: the device is closed, and the outputs hold poison
        self._overwritten: dict[str, np.ndarray] = {}  # inputs as they were before a kernel wrote into them
        in_place = (tensor for tensor in plan.memory.tensors.values() if tensor.layout.role is Role.IN_PLACE)
        self._given = {tensor.name: _words(tensor).copy() for tensor in in_place}
        self._launches = [(launch, launch.arguments(self.arena.bases)) for launch in plan.launches]
        # A flag for each word of an output that has to be stored. In an allocation that is too short, all have to.
        outputs = [tensor for tensor in checked_outputs(plan.memory) if tensor.allocation.size]
        self._required = {tensor.name: np.full(_words(tensor).shape, not tensor.fits) for tensor in outputs}
        for tensor, part in plan.required():
            part.of(self._required[tensor.name]).fill(True)

    def run(self) -> MemoryReport:
        """Run the launches, and again if some output seems unwritten."""
        findings = self._run_once(_POISON)
        stored = self._differing_from(_POISON)
        if not self.failed and not all(stored[name][required].all() for name, required in self._required.items()):
            findings = self._run_once(_SECOND_POISON)
            stored = {name: flags | stored[name] for name, flags in self._differing_from(_SECOND_POISON).items()}
        if self.failed:
            for name, words in self._given.items():
                _words(self.memory[name])[:] = words
        else:
            findings += self._coverage(stored)
            for name, flags in stored.items():
                self._restore(self.memory[name], ~flags)
        return MemoryReport.of(findings, {}, self.memory.sizes)

    def _restore(self, tensor: Tensor, unwritten: np.ndarray) -> None:
        """What nothing wrote holds the caller's values again or, as in the model, the fill."""
        if tensor.name in self._given:
            poisoned = unwritten & self._required[tensor.name]
            _words(tensor)[poisoned] = self._given[tensor.name][poisoned]
        else:
            tensor.allocation.data.reshape(len(unwritten), -1)[unwritten] = tensor.allocation.fill

    def _run_once(self, poison: int) -> list[Finding]:
        self._upload(poison)
        findings: list[Finding] = []
        for launch, arguments in self._launches:
            try:
                self.device.launch(launch.image, launch.kernel, launch.grid, launch.block, arguments, launch.lds)
            except KernelFailure as failure:
                self.failed = True
                return [*findings, self._describe(failure, launch.stage)]
            findings += self.arena.breaches(launch.stage)
        return [*findings, *self._download()]

    def _upload(self, poison: int) -> None:
        for name, words in self._given.items():
            _words(self.memory[name])[:] = words
        for name, tensor in self.memory.tensors.items():
            if name in self._given and name in self._required:
                _words(tensor)[self._required[name]] = int.from_bytes([poison] * tensor.itemsize)
            elif tensor.layout.role in (Role.OUTPUT, Role.ZEROED):
                tensor.allocation.data[:] = poison if tensor.layout.role is Role.OUTPUT else 0
            elif name in self._overwritten:
                tensor.allocation.data[:] = self._overwritten.pop(name)
        for name, tensor in self.memory.tensors.items():  # only now, as the views of one storage may interleave
            if tensor.allocation.size:
                self.device.write(self.arena.bases[name], tensor.allocation.data)

    def _download(self) -> Iterator[Finding]:
        """Copy every allocation back. An input that has changed is a finding."""
        for name, tensor in self.memory.tensors.items():
            if not tensor.allocation.size:
                continue
            data = self.device.read(self.arena.bases[name], tensor.allocation.data.size)
            if tensor.layout.role is Role.INPUT:
                changed = np.flatnonzero(data.view(f"u{tensor.itemsize}") != _words(tensor))
                if not len(changed):
                    continue
                stray = finding_at("out_of_bounds_write", tensor, WHOLE_LAUNCH, changed)
                yield replace(stray, lands_in=f"{name}, which is an input")
                self._overwritten[name] = tensor.allocation.data.copy()
            tensor.allocation.data[:] = data

    def _differing_from(self, poison: int) -> dict[str, np.ndarray]:
        """For each output, which element-sized words of its allocation no longer consist of this byte."""
        return {
            name: _words(tensor) != int.from_bytes([poison] * tensor.itemsize)
            for name, tensor in self.memory.tensors.items()
            if tensor.layout.role is Role.OUTPUT or name in self._required
        }

    def _coverage(self, stored: dict[str, np.ndarray]) -> Iterator[Finding]:
        """What is required and not stored, and what is stored and not required."""
        for name, required in self._required.items():
            in_gaps = self._changed_gaps(name) if name in self._given else stored[name] & ~required
            for kind, wrong in (("unwritten", required & ~stored[name]), ("gap_write", in_gaps)):
                if wrong.any():
                    yield finding_at(kind, self.memory[name], WHOLE_LAUNCH, np.flatnonzero(wrong))

    def _changed_gaps(self, name: str) -> np.ndarray:
        """Which words of a caller's array have changed, though they are no element of any."""
        tensor = self.memory[name]
        changed = _words(tensor) != self._given[name]
        offsets = np.flatnonzero(changed)
        for other in self.memory.tensors.values():
            changed[offsets[other.locate(tensor.allocation.base + offsets * tensor.itemsize)[0]]] = False
        return changed

    def _describe(self, failure: KernelFailure, stage: str) -> Finding:
        fix = f"The runtime's account: {failure}. {_FAILURE_ADVICE}"
        if failure.address is None:
            return Finding(failure.kind, "unknown", stage, count=1, fix=fix)
        name, offset = self.arena.nearest(failure.address)
        return Finding(failure.kind, name, stage, count=1, ranges=((offset, offset + 1),), fix=fix)


def _words(tensor: Tensor) -> np.ndarray:
    """The whole allocation, as integers of an element's size."""
    return tensor.allocation.data.view(f"u{tensor.itemsize}")
