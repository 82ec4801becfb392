"""From the addresses that machine code touched to the same memory report as the model's.

Machine code shows where an access went, not where it was meant to go. So the kinds that need the intention
(`misplaced_*`, `lost_*`, `offset_wrap`) appear here as what they cause: `neighbour_*`, `dropped`, `unwritten`.
Only in a tensor that has `wraps` can an `offset_wrap` be told, and only in a share that `is_unmasked` a `lost_read`.

A run is one record of a workgroup's log: `size` contiguous bytes at `address`, accessed by one instruction.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fmha_ref.atomics.coverage import finding_at
from fmha_ref.atomics.fates import Fate, Landing
from fmha_ref.atomics.host_arrays import ArrayTensor
from fmha_ref.atomics.layout import Layout, Matrix, Role
from fmha_ref.atomics.memory import Tensor
from fmha_ref.atomics.owners import Share
from fmha_ref.atomics.report import Finding, MemoryReport, byte_ranges, merge_ranges, merge_runs
from fmha_ref.atomics.space import Allocation
from fmha_ref.gpu.emulator.hazard_findings import hazard_findings
from fmha_ref.gpu.emulator.observations import Observations
from fmha_ref.gpu.emulator.program import DecodedKernel
from fmha_ref.gpu.emulator.region_table import Tracking
from fmha_ref.gpu.emulator.state import ATOMIC, LOAD, STOPPED, STORE, UNWRITTEN, record
from fmha_ref.gpu.plan import Dim3, Plan

_RUN = record("address origin", "size instruction kind")
_NOTHING = Tensor(Layout("memory", np.dtype(np.uint8), Role.IN_PLACE, (), (), (), 0), Allocation("memory", 0, 0, 0))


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
        self.hazards: list[Finding] = []
        # In tensors that have `wraps`: the ranges that any workgroup aimed at, and the loads of padding that may have
        # been meant for some other address. Many workgroups load the same padding, so only the end can tell.
        self.reached: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {}
        self.maybe_wrapped: list[tuple[_Source, np.ndarray]] = []
        self.writers: dict[str, tuple[_Source, int]] = {}  # the last to store to each tensor, and its instruction
        self.tensors = tensors = plan.memory.by_address() or [_NOTHING]
        written = [n for n, tensor in enumerate(tensors) if tensor.layout.role is not Role.INPUT]
        added = [n for n, tensor in enumerate(tensors) if tensor.layout.role is Role.ZEROED]
        every = list(range(len(tensors)))
        self.meant = {  # what each kind of access may be meant for
            LOAD: _Nearest(tensors, every),
            STORE: _Nearest(tensors, written or every),
            ATOMIC: _Nearest(tensors, added or written or every),
        }
        self.lows = np.array([tensor.allocation.base for tensor in tensors])
        self.highs = np.array([tensor.allocation.end for tensor in tensors])
        self.is_dense = np.array([isinstance(tensor, ArrayTensor) and tensor.is_dense for tensor in tensors])
        self.written = plan.memory.written_flags()
        self.tracking = {base: Tracking(flags) for base, flags in self.written.items()}
        for tensor in tensors:
            if tensor.layout.role is Role.INPUT and tensor.allocation.size:  # A write there is a stray anyway.
                self.tracking[tensor.allocation.base] = Tracking(races=False)

    def add(self, stage: str, program: DecodedKernel, workgroup: Dim3, log: np.ndarray) -> None:
        """Account for one workgroup's runs."""
        log = self._without_plain_runs(log)
        if not len(log):
            return
        log = log[list(_RUN.names or ())].astype(_RUN)
        kinds = log["kind"] & ~(STOPPED | UNWRITTEN)
        origins = np.where(log["origin"], log["origin"], log["address"])
        for kind in np.flatnonzero(np.bincount(kinds)).tolist():
            chosen = kinds == kind
            of_kind = log.compress(chosen)  # on records, far quicker than indexing
            nearest = self.meant[kind](origins[chosen])
            for n in np.flatnonzero(np.bincount(nearest)).tolist():
                named = Share(self.plan.owners.name(stage, workgroup))
                source = _Source(stage, program, self.tensors[n], kind != LOAD, named)
                self._add_runs(source, workgroup, of_kind.compress(nearest == n))

    def _without_plain_runs(self, log: np.ndarray) -> np.ndarray:
        """Nothing is to be learnt from a run within a caller's dense array, once a store to it has been seen."""
        if not self.is_dense.any():
            return log
        nearest = self.meant[LOAD](log["address"])
        is_inside = (log["address"] >= self.lows[nearest]) & (log["address"] + log["size"] <= self.highs[nearest])
        is_known = np.array([tensor.name in self.writers for tensor in self.tensors])[nearest] | (log["kind"] == LOAD)
        return log.compress(~(self.is_dense[nearest] & is_inside & is_known & (log["kind"] < STOPPED)))

    def _add_runs(self, source: _Source, workgroup: Dim3, runs: np.ndarray) -> None:
        stopped, early = runs["kind"] & STOPPED != 0, runs["kind"] & UNWRITTEN != 0
        landed = runs.compress(~stopped)
        lowest = int((landed if len(landed) else runs)["address"].min())
        share = self.plan.owners.share(source.stage, workgroup, source.tensor, lowest)
        self._add_stopped(source, share, runs.compress(stopped))
        if source.tensor.wraps:
            self.reached.setdefault(source.tensor.name, []).append(merge_runs(runs["address"], runs["size"]))
        if not len(landed):
            return
        source = source._replace(share=share)
        self._find_strays(source, runs.compress(~stopped & ~early))
        if source.writing:
            self.writers[source.tensor.name] = source, int(landed["instruction"][0])
        if early.any():
            elements = _elements(runs.compress(early), source.tensor.itemsize)
            held, index = source.tensor.locate(elements["address"])
            held &= ~source.tensor.has_values(elements["address"])
            self._record(source, "unwritten_read", elements[held & share.owns(index)])

    def _add_stopped(self, source: _Source, share: Share, runs: np.ndarray) -> None:
        if share.is_unmasked and not source.writing and len(runs):
            runs = _elements(runs, source.tensor.itemsize)
            held, index = source.tensor.locate(runs["address"])
            is_lost = held & share.owns(index)
            self._record(source, Fate.LOST.kind(writing=False), runs[is_lost])
            runs = runs[~is_lost]
        self._record(source, Fate.STOPPED.kind(source.writing), runs, lands=False)

    def add_hazards(self, stage: str, run: Observations) -> None:
        """Account for a launch's races, missing waits, and strays in LDS."""
        self.hazards += hazard_findings(self.plan, stage, run, lambda address: self.tensors[self.meant[LOAD](address)])

    def report(self, stored_rows: Sequence[int] | None) -> MemoryReport:
        """The report so far. An output that is not written in `stored_rows` is a fault. None is every row."""
        while self.maybe_wrapped:
            source, elements = self.maybe_wrapped.pop(0)
            lows, highs = map(np.concatenate, zip(*self.reached[source.tensor.name], strict=True))
            self._record(source, "offset_wrap", elements[_wrapped(source, elements["address"], lows, highs - lows)])
        findings = [*self.findings.values(), *(each for each in self.hazards if not self._follows_from_a_stray(each))]
        for tensor, part in self.plan.required():
            rows = np.arange(part.rows)
            if stored_rows is not None:
                rows = rows[np.isin(rows, stored_rows)]
            is_missing = part.of(self._written_elements(tensor))[rows] == 0
            if is_missing.any():
                places, columns = np.nonzero(is_missing)
                findings.append(self._hole(tensor, part, rows[places], columns))
        with_rows = [
            name for name, tensor in self.plan.memory.tensors.items() if {"row", "page"} & {*tensor.layout.axes}
        ]
        highest = {name: self.highest[name] for name in with_rows if name in self.highest}
        return MemoryReport.of(findings, highest, self.plan.memory.sizes)

    def _follows_from_a_stray(self, hazard: Finding) -> bool:
        """An access that lands on another workgroup's elements races with it too. Only the cause is reported."""
        tensor = next((each for each in self.tensors if each.name == hazard.tensor), None)
        if hazard.kind != "global_race" or not tensor:
            return False
        held, _ = tensor.locate(np.array([tensor.allocation.base + low for low, _ in hazard.ranges]))
        return not held.any() or any(
            (kind, hazard.tensor, hazard.stage) in self.findings for kind in Fate.NEIGHBOUR.value
        )

    def _written_elements(self, tensor: Tensor) -> np.ndarray:
        """For each element from the tensor's base on, a number that is 0 if none of its bytes has been written."""
        own = tensor.allocation
        (around,) = self.plan.memory.space.touching(own.base, own.base + 1)
        flags = self.written[around.base][own.base - around.base :]
        return flags[: own.size - own.size % tensor.itemsize].view(f"u{tensor.itemsize}")

    def _hole(self, tensor: Tensor, part: Matrix, rows: np.ndarray, columns: np.ndarray) -> Finding:
        hole = finding_at("unwritten", tensor, "no stage", part.offset + rows * part.stride + columns)
        if not hole.element:
            hole = replace(hole, row=int(rows[0]), column=int(columns[0]))
        if tensor.name not in self.writers:
            return hole
        (stage, program, *_), instruction = self.writers[tensor.name]
        store = f"{program.describe(instruction)} stores other elements"
        return replace(hole, stage=stage, instruction=store, source=program.source_of(instruction))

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
        landing = landing._replace(padding=not source.writing and source.share.pads(index))
        for fate, chosen in landing.fates(used, real=False, scratch=tensor.layout.scratch):
            self._record(source, fate.kind(source.writing), elements[chosen])
            if not tensor.wraps:
                continue
            wrapped = elements[chosen][_wrapped(source, addresses[chosen], runs["address"], runs["size"])]
            if fate is not Fate.PADDING:
                self._record(source, "offset_wrap", wrapped)
            elif len(wrapped):
                self.maybe_wrapped.append((source, wrapped))

    def _reach(self, tensor: Tensor, ends: np.ndarray) -> None:
        """Note the highest byte of accesses that end at these addresses."""
        if len(ends):
            last = int(ends.max()) - 1 - tensor.allocation.base
            self.highest[tensor.name] = max(last, self.highest.get(tensor.name, last))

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
            source=source.program.source_of(int(runs["instruction"][0])),
            element=tensor.element_at(int(runs["address"][0])) if lands else None,
            lands_in=tensor.describe_place(int(runs["address"][0]), self.plan.memory.space) if lands else None,
            wording=self.plan.owners.wording,
            real=kind == "lost_read",
        )
        self.findings[key] = replace(earlier, count=earlier.count + count, ranges=merge_ranges(earlier.ranges + ranges))


class _Nearest:
    """The tensor through which each address is taken to go: the one that holds it, or else the closest."""

    def __init__(self, tensors: list[Tensor], candidates: list[int]) -> None:
        self.candidates = np.array(candidates)
        allocations = [tensors[n].allocation for n in candidates]
        self.borders = np.array([(low.end + high.base) // 2 for low, high in pairwise(allocations)], np.int64)

    def __call__(self, addresses: np.ndarray | int) -> np.ndarray:
        return self.candidates[self.borders.searchsorted(addresses, "right")]


def _wholly_owned(source: _Source, runs: np.ndarray) -> np.ndarray:
    """A run is the workgroup's own if both its ends are, and they are as many elements apart as it is long."""
    tensor = source.tensor
    steps = (runs["size"] - 1) // tensor.itemsize
    ends = np.stack([runs["address"], runs["address"] + steps * tensor.itemsize])
    held, index = tensor.locate(ends)
    owned = held & source.share.owns(index)
    return owned[0] & owned[1] & tensor.is_one_run(index, steps)


def _wrapped(source: _Source, strays: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Which stray addresses lie a multiple of a 32-bit range before an element that the workgroup owns, and missed."""
    lows, highs = merge_runs(starts, sizes)
    wrapped = np.zeros(len(strays), bool)
    for shift in source.tensor.wraps:
        meant = strays + shift
        held, index = source.tensor.locate(meant)
        is_reached = lows.searchsorted(meant, "right") > highs.searchsorted(meant, "right")
        wrapped |= held & source.share.owns(index) & ~is_reached
    return wrapped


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
