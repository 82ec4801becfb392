"""A pipeline as a list of launches, with the tensors that each uses."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from fmha_ref.problem.tensors import MX_BLOCK
from fmha_ref.tiles import backward, forward
from fmha_ref.tiles.access import Tiles
from fmha_ref.tiles.backward import Backward
from fmha_ref.tiles.backward_jobs import backward_jobs
from fmha_ref.tiles.batch import Batch, Heads
from fmha_ref.tiles.dq import ChainedDq, SplitDq
from fmha_ref.tiles.forward import Forward
from fmha_ref.tiles.forward_jobs import forward_jobs
from fmha_ref.tiles.launch import LEAST_ROWS, Grain, Job, Jobs, Launch, Select, all_rows, without_padding
from fmha_ref.tiles.operand import Extent, Operand
from fmha_ref.tiles.pipeline import Pipeline

WORKSPACES = ("dq_acc", "o_acc", "lse_acc", "l_acc")
_ROW_TILES = 8  # the tensors of a launch without steps may be this many times as large as the tile of a step


def launches_of(kernel: Forward | Backward) -> list[Launch]:
    """In the order in which the host enqueues them."""
    if isinstance(kernel, Forward):
        return [main_launch(kernel), *_combine(kernel)]
    return [dot_do_o_launch(kernel), main_launch(kernel), *_convert_dq(kernel)]


def main_launch(kernel: Forward | Backward) -> Launch:
    """The launch that walks the scores."""
    return _forward(kernel) if isinstance(kernel, Forward) else _dq_dk_dv(kernel)


def _operands(kernel: Pipeline, launch: str, **extents: Extent) -> dict[str, Operand]:
    """Those of these tensors that the kernel has."""
    present = {layout.name for layout in kernel.layouts}
    displacements = kernel.displacements.get(launch, {})
    return {
        name: Operand(name, kernel.guards[launch][name], extent, displacements.get(name))
        for name, extent in extents.items()
        if name in present
    }


def _forward(kernel: Forward) -> Launch:
    tile = kernel.tile
    o, lse = ("o_acc", "lse_acc") if kernel.combine else ("o", "lse")
    operands = _operands(
        kernel,
        "forward",
        q=Extent("rows", tile.hdim_q),
        k=Extent("keys", tile.hdim_q, walked=True),
        v=Extent("keys", tile.hdim_v, walked=True),
        q_scale=Extent("rows", tile.hdim_q // MX_BLOCK),
        k_scale=Extent("keys", tile.hdim_q // MX_BLOCK),
        v_scale=Extent("keys", tile.hdim_v, keys_a_row=MX_BLOCK),
        bias=Extent("scores"),
        **{o: Extent("rows", tile.hdim_v, writing=True), lse: Extent("rows", writing=True)},
        l_acc=Extent("rows", writing=True),
    )
    if "v" not in operands:  # MLA reads it from K
        operands["v"] = Operand("k", kernel.guards["forward"]["v"], Extent("keys", tile.hdim_v, walked=True))
    return _launch(kernel, "forward", operands, forward_jobs(kernel, operands), can_trim=not kernel.waves)


def _launch(kernel: Pipeline, name: str, operands: dict[str, Operand], jobs: Jobs, can_trim: bool = False) -> Launch:
    facts = kernel.kind_of_head, kernel.knows_addresses
    return Launch(name, kernel.tile, kernel.schedule, operands, jobs, *facts, can_trim=can_trim)


def _dq_dk_dv(kernel: Backward) -> Launch:
    tile = kernel.tile
    chained = isinstance(kernel.dq, ChainedDq)
    operands = _operands(
        kernel,
        "dq_dk_dv",
        q=Extent("rows", tile.hdim_q, walked=True),
        k=Extent("keys", tile.hdim_q),
        v=Extent("keys", tile.hdim_v),
        do=Extent("rows", tile.hdim_v, walked=True),
        lse=Extent("rows", walked=True),
        d=Extent("rows", walked=True),
        bias=Extent("scores"),
        dk=Extent("keys", tile.hdim_q, writing=True),
        dv=Extent("keys", tile.hdim_v, writing=True),
        dbias=Extent("scores", writing=True),
        **{kernel.dq.target: Extent("rows", tile.hdim_q, writing=True, once_a_head=chained)},
    )
    return _launch(kernel, "dq_dk_dv", operands, backward_jobs(kernel))


def _combine(kernel: Forward) -> Iterator[Launch]:
    if (combine := kernel.combine) is None:
        return
    every_split = Extent("rows", splits=lambda sequence, head: combine.splits)
    hdim_v = combine.columns * combine.column_tiles if combine.columns else kernel.tile.hdim_v
    operands = _operands(
        kernel,
        "combine",
        o_acc=every_split._replace(width=hdim_v, padding_splits=combine.o_padding_splits),
        lse_acc=every_split._replace(repeats=combine.column_tiles, padding_splits=combine.lse_padding_splits),
        l_acc=every_split,
        o=Extent("rows", hdim_v, writing=True),
        lse=Extent("rows", writing=True, repeats=combine.column_tiles),
    )
    yield _row_launch(kernel, "combine", combine.rows, operands, partial(forward.combine_splits, kernel, combine))


def dot_do_o_launch(kernel: Backward) -> Launch:
    """The launch that computes D."""
    extents = {
        "o": Extent("rows", kernel.tile.hdim_v),
        "do": Extent("rows", kernel.tile.hdim_v),
        "d": Extent("rows", writing=True),
    }
    if kernel.dot_do_o.sink_addends:
        extents["lse"] = Extent("rows")
    operands = _operands(kernel, "dot_do_o", **extents)
    launch = _row_launch(kernel, "dot_do_o", kernel.dot_do_o.rows, operands, partial(backward.dot_do_o, kernel))
    return replace(launch, can_trim=False, one_thread=True) if kernel.dot_do_o.sink_addends else launch


def _convert_dq(kernel: Backward) -> Iterator[Launch]:
    dq = kernel.dq
    if isinstance(dq, ChainedDq) or dq.convert_rows is None:
        return
    dq_acc = Extent("rows", kernel.tile.hdim_q)
    if isinstance(dq, SplitDq):
        dq_acc = dq_acc._replace(splits=dq.splits, least_splits=dq.least_splits)
    operands = _operands(kernel, "convert_dq", dq_acc=dq_acc, dq=Extent("rows", kernel.tile.hdim_q, writing=True))
    yield _row_launch(kernel, "convert_dq", dq.convert_rows, operands, partial(backward.convert_dq, kernel, dq))


def _row_launch(
    kernel: Pipeline, name: str, rows: int, operands: dict[str, Operand], program: Callable[[Batch, Tiles], None]
) -> Launch:
    """A launch whose workgroups each map `rows` query rows to the same rows. A job takes whole heads."""
    schedule = partial(all_rows, block_m=rows)

    def jobs(heads: Heads, select: Select, grain: Grain) -> Iterator[Job]:
        if heads.sequence.seqlen_q:
            (work,) = heads.work(schedule)
            rect = without_padding(work.rect, heads.sequence.seqlen_q) if grain.trims else work.rect
            size = max(rect.height, LEAST_ROWS) * kernel.tile.hdim_q // _ROW_TILES
            yield Job(partial(program, Batch(heads, (rect,))), scores=0, size=size)

    launch = _launch(kernel, name, operands, jobs, can_trim=True)
    return replace(launch, tile=kernel.tile._replace(block_m=rows), schedule=schedule, walks_scores=False)
