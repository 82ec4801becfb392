"""From the addresses that machine code touched to the same memory report as the model's.

Machine code shows where an access went, not where it was meant to go. So the kinds that need the intention
(`misplaced_*`, `lost_*`, `offset_wrap`) appear here as what they cause: `neighbour_*`, `dropped`, `unwritten`.

A run is one record of a workgroup's log: `size` contiguous bytes at `address`, accessed by one instruction.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fmha_ref.atomics.coverage import finding_at
from fmha_ref.atomics.fates import Fate, Landing
from fmha_ref.atomics.layout import Role
from fmha_ref.atomics.memory import Tensor
from fmha_ref.atomics.owners import Share
from fmha_ref.atomics.report import Finding, MemoryReport, byte_ranges, merge_ranges, merge_runs
from fmha_ref.gpu.emulator.observations import Race
from fmha_ref.gpu.emulator.program import DecodedKernel
from fmha_ref.gpu.emulator.state import ATOMIC, LOAD, STOPPED, STORE
from fmha_ref.gpu.plan import Dim3, Plan
from fmha_ref.problem.untouched import untouched


class _Source(NamedTuple):
    """Who made some accesses, and through which tensor."""

    stage: str
    program: DecodedKernel
    tensor: Tensor
    writing: bool
    share: Share


class Accounts:
    """Gathers findings from the log of each workgroup as it ends."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.findings: dict[tuple[str, str, str], Finding] = {}
        self.highest: dict[str, int] = {}
        self.writers: dict[str, str] = {}  # the last stage that stored to each output
        tensors = plan.memory.by_address()
        written = [tensor for tensor in tensors if tensor.layout.role is not Role.INPUT] or tensors
        added = [tensor for tensor in tensors if tensor.layout.role is Role.ZEROED] or written
        self.candidates = {LOAD: tensors, STORE: written, ATOMIC: added}  # what each kind of access may be meant for
        self.stored = {  # a flag for each element
            tensor.name: untouched(tensor.allocation.size // tensor.itemsize)
            for tensor in tensors
            if tensor.layout.role is Role.OUTPUT
        }

    def add(self, stage: str, program: DecodedKernel, workgroup: Dim3, log: np.ndarray) -> None:
        """Account for one workgroup's runs."""
        for kind, candidates in self.candidates.items():
            of_kind = log.compress(log["kind"] & ~STOPPED == kind)  # on records, far quicker than indexing
            nearest = _nearest(candidates, np.where(of_kind["origin"], of_kind["origin"], of_kind["address"]))
            for n in np.flatnonzero(np.bincount(nearest)).tolist():
                tensor = candidates[n]
                runs = of_kind.compress(nearest == n)
                stopped = runs["kind"] & STOPPED != 0
                source = _Source(stage, program, tensor, kind != LOAD, Share(self.plan.owners.name(stage, workgroup)))
                self._record(source, Fate.STOPPED.kind(source.writing), runs.compress(stopped), lands=False)
                runs = runs.compress(~stopped)
                if len(runs):
                    share = self.plan.owners.share(stage, workgroup, tensor, int(runs["address"].min()))
                    source = source._replace(share=share)
                    self._find_strays(source, runs)
                    self._track_stores(source, runs)

    def add_races(self, stage: str, races: list[Race]) -> None:
        """Account for a launch's races in LDS."""
        if races:
            self.findings["race", "LDS", stage] = Finding(
                kind="race",
                tensor="LDS",
                stage=stage,
                count=sum(race.count for race in races),
                ranges=merge_ranges((race.address, race.address + 4) for race in races),
                workgroup=self.plan.owners.name(stage, races[0].workgroup),
                instruction=str(races[0]),
                fix="Put a barrier between the two instructions.",
                wording=self.plan.owners.wording,
            )

    def report(self, stored_rows: Sequence[int] | None) -> MemoryReport:
        """The report so far. An output that is not written in `stored_rows` is a fault. None is every row."""
        findings = list(self.findings.values())
        for tensor, part in self.plan.required():
            rows = np.arange(part.rows)
            if stored_rows is not None:
                rows = rows[np.isin(rows, stored_rows)]
            places, columns = np.nonzero(part.of(self.stored[tensor.name])[rows] == 0)
            rows = rows[places]
            if len(rows):
                stage = self.writers.get(tensor.name, "no stage")
                hole = finding_at("unwritten", tensor, stage, part.offset + rows * part.stride + columns)
                findings.append(replace(hole, row=int(rows[0]), column=int(columns[0])))
        with_rows = [name for name, tensor in self.plan.memory.tensors.items() if "row" in tensor.layout.axes]
        highest = {name: self.highest[name] for name in with_rows if name in self.highest}
        return MemoryReport.of(findings, highest, self.plan.memory.sizes)

    def _find_strays(self, source: _Source, runs: np.ndarray) -> None:
        tensor = source.tensor
        clean = _wholly_owned(source, runs)
        self._reach(tensor, (runs["address"] + runs["size"])[clean])
        if clean.all():
            return
        elements = _elements(runs.compress(~clean), tensor.itemsize)
        addresses = elements["address"]
        held, index = tensor.locate(addresses)
        owned = held & source.share.owns(index)
        for matrix in source.share.matrices:
            owned |= tensor.in_matrix(matrix, addresses)
        used = np.ones_like(held)
        for matrix in () if source.writing else source.share.padded:
            used &= owned | ~tensor.in_matrix(matrix, addresses)
        self._reach(tensor, addresses[used] + tensor.itemsize)
        landing = Landing(inside=tensor.allocation.holds(addresses), held=held, correct=owned)
        for fate, chosen in landing.fates(used, real=False, scratch=tensor.layout.scratch):
            self._record(source, fate.kind(source.writing), elements[chosen])

    def _reach(self, tensor: Tensor, ends: np.ndarray) -> None:
        """Note the highest byte of accesses that end at these addresses."""
        if len(ends):
            last = int(ends.max()) - 1 - tensor.allocation.base
            self.highest[tensor.name] = max(last, self.highest.get(tensor.name, last))

    def _track_stores(self, source: _Source, runs: np.ndarray) -> None:
        """Flag the elements of an output that are stored, and report a read of one that is not yet."""
        tensor = source.tensor
        if tensor.name not in self.stored:
            return
        stored = self.stored[tensor.name]
        elements = _elements(runs, tensor.itemsize)
        elements = elements.compress(tensor.allocation.holds(elements["address"]))
        offsets = (elements["address"] - tensor.allocation.base) // tensor.itemsize
        if source.writing:
            stored[offsets] = 1
            self.writers[tensor.name] = source.stage
            return
        early = elements[stored[offsets] == 0]
        if len(early):
            held, index = tensor.locate(early["address"])
            self._record(source, "unwritten_read", early[held & source.share.owns(index)])

    def _record(self, source: _Source, kind: str, runs: np.ndarray, lands: bool = True) -> None:
        if not len(runs):
            return
        tensor = source.tensor
        offsets = runs["address"] - tensor.allocation.base
        sizes = runs["size"]
        ranges = byte_ranges(offsets, sizes)
        if "column" not in tensor.layout.axes:  # many lanes hold each row's one value; as in the model, it counts once
            lows, highs = merge_runs(offsets, sizes)
            sizes = highs - lows
        count = int(_element_counts(sizes, tensor.itemsize).sum())
        key = kind, tensor.name, source.stage
        earlier = self.findings.get(key) or Finding(
            *key,
            count=0,
            workgroup=source.share.workgroup,
            instruction=source.program.describe(int(runs["instruction"][0])),
            lands_in=tensor.describe_place(int(runs["address"][0]), self.plan.memory.space) if lands else None,
            wording=self.plan.owners.wording,
        )
        self.findings[key] = replace(earlier, count=earlier.count + count, ranges=merge_ranges(earlier.ranges + ranges))


def _nearest(tensors: list[Tensor], addresses: np.ndarray) -> np.ndarray:
    """The tensor through which each address is taken to go: the one that holds it, or else the closest."""
    borders = [(low.allocation.end + high.allocation.base) // 2 for low, high in pairwise(tensors)]
    return np.searchsorted(np.array(borders, np.int64), addresses, "right")


def _wholly_owned(source: _Source, runs: np.ndarray) -> np.ndarray:
    """A run is the workgroup's own if both its ends are, and they are as many elements apart as it is long."""
    tensor = source.tensor
    steps = (runs["size"] - 1) // tensor.itemsize
    ends = np.stack([runs["address"], runs["address"] + steps * tensor.itemsize])
    held, index = tensor.locate(ends)
    owned = held & source.share.owns(index)
    outer, inner = ("column", "row") if tensor.layout.column_major else ("row", "column")
    number = index.get(outer, np.zeros_like(ends)) * tensor.layout.extent(inner) + index.get(inner, 0)
    return owned[0] & owned[1] & (number[1] - number[0] == steps)


def _element_counts(sizes: np.ndarray, itemsize: int) -> np.ndarray:
    return (sizes + itemsize - 1) // itemsize


def _elements(runs: np.ndarray, itemsize: int) -> np.ndarray:
    """Split runs into runs of one element each."""
    counts = _element_counts(runs["size"], itemsize)
    elements = np.repeat(runs, counts)
    position_in_run = np.arange(len(elements)) - np.repeat(counts.cumsum() - counts, counts)
    elements["address"] += itemsize * position_in_run
    elements["size"] = itemsize
    return elements
