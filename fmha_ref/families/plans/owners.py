"""Which head of which sequence each workgroup of a real kernel owns, so that the emulator can tell a stray access."""

import itertools
import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from typing import Protocol

import numpy as np

from fmha_ref.arith.float_mode import ieee_mode
from fmha_ref.atomics.layout import Matrix
from fmha_ref.atomics.memory import Index, Tensor
from fmha_ref.atomics.owners import Owners, Share
from fmha_ref.gpu.plan import Dim3, KernelLaunch, Plan
from fmha_ref.problem.problem import Sequence
from fmha_ref.problem.selection import Selection
from fmha_ref.problem.tensors import Tensors, round_up
from fmha_ref.tiles import host
from fmha_ref.tiles.backward import Backward
from fmha_ref.tiles.findings import WORDING
from fmha_ref.tiles.forward import Forward
from fmha_ref.tiles.launch import Launch
from fmha_ref.tiles.launches import launches_of
from fmha_ref.tiles.memory import AttentionMemory
from fmha_ref.tiles.pool import Pool
from fmha_ref.tiles.tensors import AttentionTensor
from fmha_ref.tiles.work import Schedule

Head = tuple[int, int]  # a query head and its batch


class Deal(Protocol):
    """How a kernel deals out its work again. Each place is a (tile, head, batch)."""

    def taken(self, place: Dim3) -> Dim3:
        """The work of the workgroup that has this place in the grid."""

    def taker(self, work: Dim3) -> Dim3:
        """The reverse of `taken`."""


@dataclass(frozen=True, kw_only=True)
class AttentionLaunch(KernelLaunch):
    """A launch whose workgroups each take a tile of one head. `stage` is forward, dot_do_o, dq_dk_dv or convert_dq."""

    axes: tuple[str, str, str] = ("tile", "head", "batch")  # what x, y and z count
    remapped: bool = False  # the kernel deals its tiles and heads out again, so only the batch follows from `axes`
    merged_heads: int = 1  # a workgroup takes so many query heads as its rows, and the grid counts those groups
    deal: Deal | None = None  # the same, where it is known how
    tile_columns: int = 0  # of a kernel that is built for a wider tile than its pipeline's
    paired_tiles: int = 0  # if not 0, workgroup x does tile x and then tile `paired_tiles - 1 - x`
    # For a persistent kernel, whose workgroups may span heads: which block of the model's schedule workgroup x does.
    worker: Callable[[int], int] | None = None

    @property
    def extents(self) -> Dim3:
        """How many tiles, heads and batch entries the grid has."""
        return self._by_axis(self.grid)

    def place_of(self, workgroup: Dim3) -> Dim3:
        """A workgroup's (tile, head, batch)."""
        place = self._by_axis(workgroup)
        return self.deal.taken(place) if self.deal else place

    def workgroup_at(self, tile: int, head: int, batch: int) -> Dim3:
        """The reverse of `place_of`."""
        if self.deal:
            tile, head, batch = self.deal.taker((tile, head, batch))
        place = {"tile": tile, "head": head, "batch": batch}
        x, y, z = self.axes
        return place[x], place[y], place[z]

    def needed_by(self, selection: Selection, batch: int) -> Iterator[Dim3]:
        """If `remapped`: the workgroups to run. Which has which head is not known, so only batches can be left out."""
        batches = selection.batches if self.extents[2] == batch else None
        for z, y, x in itertools.product(*map(range, reversed(self.grid))):
            if not batches or self.place_of((x, y, z))[2] in batches:
                yield x, y, z

    def _by_axis(self, numbers: Dim3) -> Dim3:
        place = dict(zip(self.axes, numbers, strict=True))
        return place["tile"], place["head"], place["batch"]


@dataclass(frozen=True)
class HeadOwners(Owners):
    """Each workgroup owns one head of one sequence. A persistent one owns all the heads that it has jobs in."""

    memory: AttentionMemory
    schedule: Schedule  # of the main kernel
    launches: dict[str, AttentionLaunch]  # by stage
    heads: Selection  # those whose outputs must be written
    launched: Mapping[str, Launch] = field(default_factory=dict)  # the model's launches, by stage

    wording = WORDING

    def required(self, tensor: Tensor) -> list[Matrix]:
        """What the chosen heads have to store in an output."""
        return list(self.memory[tensor.name].required(self.heads.slices(self.memory.problem)))

    def name(self, stage: str, workgroup: Dim3) -> Dim3:
        """A workgroup's (tile, head, batch)."""
        return self.launches[stage].place_of(workgroup)

    def share(self, stage: str, workgroup: Dim3, tensor: Tensor, lowest_address: int) -> Share:
        """The workgroup's heads."""
        problem = self.memory.problem
        tensor = self.memory[tensor.name]
        heads = self._heads(stage, workgroup, tensor, lowest_address)
        tile, _, _ = self.name(stage, workgroup)
        places = [(problem.sequences[batch % problem.batch], head) for head, batch in heads]
        overlaps = tensor.layout.overlaps and "row" in tensor.layout.axes
        matrices = tuple(tensor.slice(*place) for place in places) if overlaps else ()
        padded = tuple(matrix for place in places for matrix in self._padded(stage, tensor, *place))
        owns = partial(_for_any, tensor.owns, heads)
        return Share((tile, *heads[0]), owns, matrices, padded, partial(_for_any, self._pads(stage, tensor), heads))

    def _pads(self, stage: str, tensor: AttentionTensor) -> Callable[[Index, int, int], np.ndarray | bool]:
        """In a pool, the loads that fail the test of their column are padding too."""
        launch = self.launched.get(stage)
        operand = launch and launch.operands.get(tensor.name)
        if isinstance(tensor, Pool) and operand and operand.guard.bound and operand.guard.columns:
            return partial(tensor.pads, width=operand.extent.width)
        return tensor.pads

    def _padded(self, stage: str, tensor: AttentionTensor, sequence: Sequence, head: int) -> Iterator[Matrix]:
        """A load that fails a coordinate test is still made if it lies within the bound. That is no fault."""
        launch = self.launched.get(stage)
        operand = launch and launch.operands.get(tensor.name)
        if not (launch and operand and operand.guard.bound) or isinstance(tensor, Pool):
            return
        guard = operand.guard
        width = operand.extent.width
        if width > 1:
            width = max(width, self.launches[stage].tile_columns)
        if operand.extent.side == "scores" or tensor.layout.column_major:
            width = self.memory.problem.max_seqlen_k + launch.tile.block_n
        splits = operand.extent.splits(sequence, head) if operand.extent.splits else 1
        for split in range(splits):
            matrix = tensor.slice(sequence, head, split)
            rows = matrix.rows - 1  # The bound ends with the last row's own columns,
            if split < splits - 1:  # unless it also spans the later splits.
                rows = round_up(matrix.rows, launch.tile.block_m) if guard.rows else matrix.rows
            if guard.columns or rows > matrix.rows:
                yield replace(matrix, rows=rows, columns=width if guard.columns else matrix.columns)

    def _heads(self, stage: str, workgroup: Dim3, tensor: AttentionTensor, lowest_address: int) -> list[Head]:
        """Where a kernel deals out single heads in its own way, the lowest address tells which one that is."""
        launch = self.launches[stage]
        tile, head, batch = launch.place_of(workgroup)
        if launch.worker and launch.worker(tile) in self._heads_of_blocks:
            return self._heads_of_blocks[launch.worker(tile)]
        if launch.merged_heads > 1:
            return [(head * launch.merged_heads + n, batch) for n in range(launch.merged_heads)]
        if launch.remapped:
            held, index = tensor.locate(np.array([lowest_address]))
            if held[0] and "head" in index:
                head = int(index["head"][0]) * self.memory.problem.heads // tensor.layout.extent("head")
        return [(head, batch)]

    @cached_property
    def _heads_of_blocks(self) -> dict[int, list[Head]]:
        heads: dict[int, list[Head]] = {}
        for sequence, head in Selection().slices(self.memory.problem):
            for block in np.unique(self.schedule(sequence, head).block).tolist():
                heads.setdefault(block, []).append((head, sequence.batch))
        return heads


@dataclass(frozen=True)
class AttentionPlan(Plan[AttentionLaunch]):
    """A plan for one pass of a problem."""

    memory: AttentionMemory
    owners: HeadOwners
    pipeline: Forward | Backward = field(repr=False)
    tables: Collection[str]  # the host's own arrays, which are no results
    heads_to_copy: Selection = field(default_factory=Selection)  # see `Case`

    def results(self) -> Tensors:
        """The host's last steps: the logical tensors, with GQA groups summed."""
        with ieee_mode(), np.errstate(all="ignore"):
            outputs = host.download(self.pipeline, self.memory, self.heads_to_copy)
        return {name: x for name, x in outputs.items() if name not in self.tables}

    def for_heads(self, heads: Selection) -> "AttentionPlan":
        """The same plan, for a run in which only these heads' outputs must be written."""
        launched = {launch.name: launch for launch in launches_of(self.pipeline)}
        return replace(self, owners=replace(self.owners, heads=heads, launched=launched))


def _for_any(
    test: Callable[[Index, int, int], np.ndarray | bool], heads: list[Head], index: Index
) -> np.ndarray | bool:
    return reduce(operator.or_, (test(index, head, batch) for head, batch in heads))
