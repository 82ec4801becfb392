"""What a kernel spec and a selection mean for an emulated launch: which workgroups run, in which order, and how."""

from collections.abc import Iterator
from dataclasses import replace

from fmha_ref.backends.interface import Settings
from fmha_ref.families.plans.owners import AttentionLaunch
from fmha_ref.gpu.emulator.machine import ascending
from fmha_ref.gpu.emulator.settings import EmulatorSettings
from fmha_ref.gpu.plan import Dim3
from fmha_ref.problem.errors import NotModelled
from fmha_ref.problem.problem import Problem, Sequence
from fmha_ref.problem.selection import Selection
from fmha_ref.problem.tensors import ceil_div
from fmha_ref.tiles.backward import Backward
from fmha_ref.tiles.forward import Forward
from fmha_ref.tiles.runner import Order, arranged


def emulation_for(pipeline: Forward | Backward, settings: Settings) -> EmulatorSettings:
    """The machine code gets the matrix core and the special functions that the spec gives the model."""
    gemm, chosen = pipeline.gemm_qk, settings.emulator
    functions = pipeline.functions.name if chosen.functions == "amd" else chosen.functions
    return replace(
        chosen, core=chosen.core or gemm.core.name, functions=functions, threads=chosen.threads or settings.threads
    )


def workgroups_of(
    pipeline: Forward | Backward,
    problem: Problem,
    selection: Selection,
    order: Order,
    alone: Dim3 | None,
    launch: AttentionLaunch,
) -> Iterator[Dim3]:
    """`alone` is the (tile, head, batch) of the one workgroup of the main stage that is to run."""
    if alone and launch.stage in ("forward", "dq_dk_dv"):
        yield launch.workgroup_at(*alone)
    elif launch.remapped:  # which workgroup has which head is not known
        one_batch_each = launch.place_of(launch.grid)[2] == problem.batch and selection.batches
        batches = one_batch_each or range(launch.place_of(launch.grid)[2])
        yield from (workgroup for workgroup in ascending(launch.grid) if launch.place_of(workgroup)[2] in batches)
    else:
        for sequence, head in arranged(selection.slices(problem), order):
            for tile in _tiles(pipeline, problem, selection, order, launch, sequence, head):
                yield launch.workgroup_at(tile, head, sequence.batch)


def _tiles(
    pipeline: Forward | Backward,
    problem: Problem,
    selection: Selection,
    order: Order,
    launch: AttentionLaunch,
    sequence: Sequence,
    head: int,
) -> list[int]:
    every = list(range(launch.place_of(launch.grid)[0]))
    if isinstance(pipeline, Forward) and selection.rows:
        # Under a mask, kernels count tiles from the end, or pair each with its mirror image.
        tiles = {row // pipeline.tile.block_m for row in selection.rows}
        ends = {ceil_div(rows, pipeline.tile.block_m) - 1 for rows in (sequence.seqlen_q, problem.host_seqlen_q)}
        return [x for x in every if x in tiles or any(end - x in tiles for end in ends)]
    if order == "ascending" or launch.stage != "dq_dk_dv" or not isinstance(pipeline, Backward):
        return every
    if pipeline.unordered_add is None:
        return every
    if launch.paired_tiles > 2:
        raise NotModelled(
            f"each workgroup of {launch.code.label} does two key tiles, so the emulator cannot give the atomic order "
            f"{order}. It can give ascending"
        )
    works = arranged(pipeline.schedule(sequence, head).rows(), order, (sequence.batch, head))
    return list(dict.fromkeys([*(work.block for work in works if work.block < len(every)), *every]))
