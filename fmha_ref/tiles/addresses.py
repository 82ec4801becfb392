"""Address-only mode: a pass's accesses from its schedule alone, one rectangle for each workgroup and tensor."""

from collections.abc import Iterator

import numpy as np

from fmha_ref.atomics.view import Box
from fmha_ref.problem.problem import Sequence
from fmha_ref.tiles import backward, forward
from fmha_ref.tiles.findings import Access
from fmha_ref.tiles.head import row_stage
from fmha_ref.tiles.ports import Port, Ports
from fmha_ref.tiles.records import Backward, Forward
from fmha_ref.tiles.schedule import Work
from fmha_ref.tiles.tensors import AttentionMemory

WORKSPACES = ("dq_acc", "o_acc", "lse_acc")


def forward_accesses(kernel: Forward, memory: AttentionMemory, sequence: Sequence, head: int) -> Iterator[Access]:
    ports = Ports(memory, kernel.main, forward.main_uses(kernel), kernel.tile, sequence, head)
    work = kernel.schedule(sequence, head).table()
    yield from _main(ports, work)
    for name, use in ports.uses.items():
        if use.side != "rows" and work.prefix.any():
            yield from _access(ports, ports[name], work._replace(left=0 * work.left, right=work.prefix))
    if combine := kernel.combine:
        yield from _rows(
            *row_stage(kernel, combine.stage, forward.combine_uses(kernel), memory, sequence, head), combine.splits
        )


def backward_accesses(kernel: Backward, memory: AttentionMemory, sequence: Sequence, head: int) -> Iterator[Access]:
    yield from _rows(*row_stage(kernel, kernel.dot_do_o, backward.dot_uses(kernel), memory, sequence, head))
    ports = Ports(memory, kernel.main, backward.main_uses(kernel), kernel.tile, sequence, head)
    accumulator = kernel.accumulator
    if accumulator is None:
        del ports.uses["dq"]
    yield from _main(ports, kernel.schedule(sequence, head).table())
    if accumulator is None:
        stage = kernel.main._replace(rows=kernel.tile.rows)
        yield from _rows(*row_stage(kernel, stage, backward.main_uses(kernel)[-1:], memory, sequence, head))
    elif accumulator.convert:
        splits = accumulator.splits(sequence, head) if accumulator.splits else 1
        yield from _rows(
            *row_stage(kernel, accumulator.convert, backward.convert_uses(kernel), memory, sequence, head), splits
        )


def _main(ports: Ports, work: Work) -> Iterator[Access]:
    for name in ports.uses:
        if name not in WORKSPACES:
            yield from _access(ports, ports[name], work)
            continue
        places, which = np.unique(np.stack([work.split, work.origin, work.bound], 1), axis=0, return_inverse=True)
        for n, place in enumerate(places.tolist()):
            yield from _access(ports, ports.at(name, *place), Work(*(field[which.ravel() == n] for field in work)))


def _rows(ports: Ports, work: Work, splits: int = 1) -> Iterator[Access]:
    work = work._replace(x=np.array([work.x])).table()
    for name in ports.uses:
        for split in range(splits if name in WORKSPACES else 1):
            yield from _access(ports, ports.at(name, split, splits=splits if name == "dq_acc" else 1), work)


def _access(ports: Ports, port: Port, work: Work) -> Iterator[Access]:
    box = port.issued(work)
    if port.view.guard.lookahead:
        box = Box(box.top, port.ahead(box).bottom, box.left, box.right)
    boxes = np.stack(np.broadcast_arrays(*box), 1)
    yield Access(ports.stage.name, port.use.writing, port.view, port.tile_rows, work.x, boxes)
