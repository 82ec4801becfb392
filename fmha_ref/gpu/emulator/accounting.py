"""From the addresses that machine code touched to the same memory report as the model's.

Machine code shows where an access went, not where it was meant to go. So the kinds that need the intention
(`misplaced_*`, `lost_*`, `offset_wrap`) appear here as what they cause: `neighbour_*`, `dropped`, `unwritten`.
Many lanes hold each row's LSE and D. As in the model, a workgroup counts as accessing it once.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fmha_ref.atomics.advice import describe_place
from fmha_ref.atomics.layout import Role
from fmha_ref.atomics.memory import Memory, Tensor
from fmha_ref.atomics.report import Finding, MemoryReport, merge_ranges
from fmha_ref.atomics.space import Allocation
from fmha_ref.gpu.emulator.observations import Race
from fmha_ref.gpu.emulator.program import Program
from fmha_ref.gpu.emulator.state import ATOMIC, LOAD, STOPPED, STORE
from fmha_ref.gpu.plan import Dim3, Launch
from fmha_ref.problem.problem import Sequence


class _Source(NamedTuple):
    """Who made some accesses."""

    launch: Launch
    program: Program
    place: Dim3  # tile, head, batch


class Accounts:
    def __init__(self, memory: Memory, column_tested: Collection[str] = ()) -> None:
        self.memory, self.column_tested = memory, column_tested
        self.findings: dict[tuple[str, str, str], Finding] = {}
        self.highest: dict[str, int] = {}
        self.writers: dict[str, str] = {}
        tensors = sorted(memory.tensors.values(), key=lambda tensor: (tensor.allocation.base, tensor.allocation.size))
        written = [tensor for tensor in tensors if tensor.layout.role is not Role.INPUT] or tensors
        added = [tensor for tensor in tensors if tensor.layout.role is Role.ZEROED] or written
        self.candidates = {LOAD: tensors, STORE: written, ATOMIC: added}
        self.stored = {  # a flag for each element
            tensor.name: Allocation("", 0, tensor.allocation.size // tensor.itemsize, 0).data
            for tensor in tensors
            if tensor.layout.role is Role.OUTPUT
        }

    def add(self, launch: Launch, program: Program, workgroup: Dim3, accesses: np.ndarray) -> None:
        source = _Source(launch, program, launch.place_of(workgroup))
        for kind, candidates in self.candidates.items():
            of_kind = accesses.compress(accesses["kind"] & ~STOPPED == kind)  # on records, far quicker than indexing
            owners = _nearest(candidates, np.where(of_kind["origin"], of_kind["origin"], of_kind["address"]))
            for owner in np.flatnonzero(np.bincount(owners)).tolist():
                self._through(
                    source, candidates[owner], of_kind.compress(owners == owner), "read" if kind == LOAD else "write"
                )

    def add_races(self, launch: Launch, races: list[Race]) -> None:
        if races:
            first, count = races[0], sum(race.count for race in races)
            self.findings["race", "LDS", launch.stage] = Finding(
                "race", "LDS", launch.stage, count, merge_ranges((race.address, race.address + 4) for race in races),
                workgroup=launch.place_of(first.workgroup), instruction=str(first),
                fix="Put a barrier between the two instructions.",
            )  # fmt: skip

    def report(self, slices: Iterable[tuple[Sequence, int]]) -> MemoryReport:
        """`slices` are the heads that ran whole, whose outputs should be written."""
        tensors = self.memory.tensors
        unwritten = [finding for sequence, head in slices for finding in self._unwritten(sequence, head)]
        matrices = [name for name, tensor in tensors.items() if "row" in tensor.layout.axes]  # not lengths or scalars
        highest = {name: self.highest[name] for name in matrices if name in self.highest}
        sizes = {name: tensor.allocation.size for name, tensor in tensors.items()}
        return MemoryReport.of([*self.findings.values(), *unwritten], highest, sizes)

    def _through(self, source: _Source, tensor: Tensor, runs: np.ndarray, verb: str) -> None:
        stopped = runs["kind"] & STOPPED != 0
        self._found(source, "zero_filled" if verb == "read" else "dropped", tensor, runs.compress(stopped))
        if not len(runs := runs.compress(~stopped)):
            return
        allocation, size = tensor.allocation, tensor.itemsize
        source = _with_true_head(source, tensor, runs)
        clean = _within_own(source, tensor, runs)
        elements = _elements(runs.compress(~clean), size)
        if verb == "read" and tensor.name in self.column_tested:
            elements = elements.compress(~_between_own_rows(source, tensor, elements["address"]))
        ends = np.append((runs["address"] + runs["size"])[clean], elements["address"] + size)
        if len(ends):
            top = int(ends.max()) - 1 - allocation.base
            self.highest[tensor.name] = max(top, self.highest.get(tensor.name, top))
        if len(elements):
            inside = (allocation.base <= elements["address"]) & (elements["address"] < allocation.end)
            held, own, _ = _place(source, tensor, elements["address"])
            self._found(source, f"out_of_bounds_{verb}", tensor, elements[~inside])
            self._found(source, f"neighbour_{verb}", tensor, elements[held & ~own])
            self._found(source, "padding" if tensor.layout.scratch else f"gap_{verb}", tensor, elements[inside & ~held])
        if (flags := self.stored.get(tensor.name)) is not None:
            elements = _elements(runs, size)
            elements = elements.compress(
                (allocation.base <= elements["address"]) & (elements["address"] < allocation.end)
            )
            index = (elements["address"] - allocation.base) // size
            if verb == "write":
                flags[index], self.writers[tensor.name] = 1, source.launch.stage
            elif len(fresh := elements[flags[index] == 0]):
                self._found(source, "unwritten_read", tensor, fresh[_place(source, tensor, fresh["address"])[1]])

    def _found(self, source: _Source, kind: str, tensor: Tensor, runs: np.ndarray) -> None:
        if not len(runs):
            return
        key, lows = (kind, tensor.name, source.launch.stage), runs["address"] - tensor.allocation.base
        lows, highs = _merged(lows, lows + runs["size"])
        sizes = runs["size"] if "column" in tensor.layout.axes else highs - lows
        count, ranges = int((-(-sizes // tensor.itemsize)).sum()), _ranges(lows, highs)
        if not (earlier := self.findings.get(key)):
            landed = kind not in ("dropped", "zero_filled")
            earlier = Finding(
                *key, 0, workgroup=source.place, instruction=source.program.describe(int(runs["instruction"][0])),
                lands_in=describe_place(tensor, self.memory.space, int(runs["address"][0])) if landed else None,
            )  # fmt: skip
        self.findings[key] = replace(earlier, count=earlier.count + count, ranges=merge_ranges(earlier.ranges + ranges))

    def _unwritten(self, sequence: Sequence, head: int) -> Iterator[Finding]:
        skipped = self.memory.problem.min_seqlen_q
        for name, flags in self.stored.items():
            tensor = self.memory[name]
            if tensor.layout.scratch or (skipped and sequence.seqlen_q <= skipped and name in ("o", "lse")):
                continue
            if not tensor.fits:  # its stray writes are reported
                continue
            own = tensor.slice(sequence, head)
            index = own.offset + own.stride * np.arange(own.rows)[:, None] + np.arange(own.columns)
            if (missing := flags[index] == 0).any():
                lows, (row, column) = index[missing] * tensor.itemsize, np.argwhere(missing)[0].tolist()
                ranges = _ranges(*_merged(lows, lows + tensor.itemsize))
                stage = self.writers.get(name, "no stage")
                yield Finding("unwritten", name, stage, len(lows), ranges, row=row, column=column)


def _nearest(tensors: list[Tensor], addresses: np.ndarray) -> np.ndarray:
    """The tensor through which each address is taken to go: the one that holds it, or else the closest."""
    ends, bases = [t.allocation.end for t in tensors[:-1]], [t.allocation.base for t in tensors[1:]]
    borders = np.array([(end + base) // 2 for end, base in zip(ends, bases, strict=True)], np.int64)
    return np.searchsorted(borders, addresses, "right")


def _with_true_head(source: _Source, tensor: Tensor, runs: np.ndarray) -> _Source:
    """Where a kernel deals out the heads itself, the lowest address tells which one this workgroup has."""
    if not source.launch.remapped:
        return source
    held, index = tensor.locate(runs["address"].min(keepdims=True))
    if not held[0] or "head" not in index:
        return source
    head = int(index["head"][0]) * tensor.problem.heads // tensor.layout.extent("head")
    return source._replace(place=(source.place[0], head, source.place[2]))


def _place(source: _Source, tensor: Tensor, addresses: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Whether each address holds an element, whether the workgroup owns it, and its number within its head."""
    (_, head, batch), layout = source.place, tensor.layout
    held, index = tensor.locate(addresses)
    own = held.copy()
    if "head" in index:
        own &= index["head"] == head * layout.extent("head") // tensor.problem.heads
    if "batch" in index and (layout.extent("batch") > 1 or tensor.problem.varlen):
        own &= (index["batch"] == batch) | (layout.stride("batch") == 0 and "batch" in layout.axes)
    outer, inner = ("column", "row") if layout.column_major else ("row", "column")
    return held, own, index.get(outer, 0 * addresses) * layout.extent(inner) + index.get(inner, 0)


def _within_own(source: _Source, tensor: Tensor, runs: np.ndarray) -> np.ndarray:
    """A run is, if both its ends are, with as many of the head's elements between them as it is long."""
    steps = (runs["size"] - 1) // tensor.itemsize
    _, own, number = _place(source, tensor, np.stack([runs["address"], runs["address"] + steps * tensor.itemsize]))
    return own[0] & own[1] & (number[1] - number[0] == steps)


def _between_own_rows(source: _Source, tensor: Tensor, addresses: np.ndarray) -> np.ndarray:
    _, head, batch = source.place
    own = tensor.slice(tensor.problem.sequences[batch % tensor.problem.batch], head)
    row, column = np.divmod((addresses - tensor.address(own)) // tensor.itemsize, max(own.stride, 1))
    return (row >= 0) & (row < own.rows - 1) & (column >= own.columns)


def _elements(runs: np.ndarray, size: int) -> np.ndarray:
    counts = -(-runs["size"] // size)
    elements = np.repeat(runs, counts)
    elements["address"] += size * (np.arange(len(elements)) - np.repeat(counts.cumsum() - counts, counts))
    elements["size"] = size
    return elements


def _merged(lows: np.ndarray, highs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    order = lows.argsort()
    lows, highs = lows[order], np.maximum.accumulate(highs[order])
    apart = lows[1:] > highs[:-1]
    return lows[np.append(True, apart)], highs[np.append(apart, True)]


def _ranges(lows: np.ndarray, highs: np.ndarray) -> tuple[tuple[int, int], ...]:
    return merge_ranges(zip(lows.tolist(), highs.tolist(), strict=True))
