"""What a kernel spec and a selection mean for an emulated launch: which workgroups run, in which order, and how."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from fmha_ref.backends.interface import Settings
from fmha_ref.families.plans.owners import AttentionLaunch
from fmha_ref.families.plans.sources import MAIN_STAGES
from fmha_ref.gpu.emulator.settings import EmulatorSettings
from fmha_ref.gpu.plan import Dim3
from fmha_ref.problem.errors import NotModelled
from fmha_ref.problem.problem import Problem, Sequence
from fmha_ref.problem.selection import Selection
from fmha_ref.problem.tensors import ceil_div
from fmha_ref.tiles.backward import Backward
from fmha_ref.tiles.forward import Forward
from fmha_ref.tiles.launch import Order, arranged


def emulation_for(pipeline: Forward | Backward, settings: Settings) -> EmulatorSettings:
    """The machine code gets the matrix core and the special functions that the spec gives the model."""
    chosen = settings.emulator
    return replace(
        chosen,
        core=chosen.core or pipeline.gemm_qk.core.name,
        functions=pipeline.functions.name if chosen.functions == "amd" else chosen.functions,
        threads=chosen.threads or settings.threads,
    )


@dataclass(frozen=True)
class WorkgroupOrder:
    """Called with a launch, it yields the workgroups that the selection needs, in the order of the spec's atomics."""

    pipeline: Forward | Backward
    problem: Problem
    selection: Selection
    order: Order
    only: Dim3 | None  # the (tile, head, batch) of the one workgroup of the main kernel that is to run

    def __call__(self, launch: AttentionLaunch) -> Iterator[Dim3]:
        """The workgroups of one launch."""
        if self.only and launch.stage in MAIN_STAGES:
            yield launch.workgroup_at(*self.only)
        elif launch.remapped:
            yield from launch.needed_by(self.selection, self.problem.batch)
        else:
            for sequence, head in arranged(self.selection.slices(self.problem), self.order):
                for tile in self._tiles(launch, sequence, head):
                    yield launch.workgroup_at(tile, head, sequence.batch)

    def _tiles(self, launch: AttentionLaunch, sequence: Sequence, head: int) -> list[int]:
        pipeline = self.pipeline
        every = list(range(launch.extents[0]))
        if isinstance(pipeline, Forward):
            if not self.selection.rows or pipeline.combine:  # Split-KV's two grids count splits and columns too.
                return every
            # Under a mask, kernels count tiles from the end, or pair each with its mirror image.
            block_m = pipeline.tile.block_m
            tiles = {row // block_m for row in self.selection.rows}
            ends = {ceil_div(rows, block_m) - 1 for rows in (sequence.seqlen_q, self.problem.host_seqlen_q)}
            return [x for x in every if x in tiles or any(end - x in tiles for end in ends)]
        if self.order == "ascending" or launch.stage != "dq_dk_dv" or pipeline.unordered_add is None:
            return every
        if launch.paired_tiles > 2:
            raise NotModelled(
                f"each workgroup of {launch.code.label} does two key tiles, so the emulator cannot give the atomic "
                f"order {self.order}. It can give ascending"
            )
        works = arranged(pipeline.schedule(sequence, head).rows(), self.order, (sequence.batch, head))
        return list(dict.fromkeys([*(work.block for work in works if work.block < len(every)), *every]))
