"""Runs a plan's launches on its memory."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from fmha_ref.atomics.layout import Role
from fmha_ref.atomics.memory import Memory
from fmha_ref.atomics.report import MemoryReport
from fmha_ref.gpu.emulator import machine
from fmha_ref.gpu.emulator.accounting import Accounts
from fmha_ref.gpu.emulator.settings import Settings
from fmha_ref.gpu.plan import Dim3, Launch, Plan
from fmha_ref.problem.selection import Selection

Order = Callable[[Launch], Iterable[Dim3]]
"""The workgroups of a launch to run, in order."""


@dataclass(frozen=True)
class Emulated:
    report: MemoryReport
    runs: dict[str, machine.Run]  # by stage


def run_plan(
    plan: Plan,
    settings: Settings | None = None,
    order: Order | None = None,
    *,
    heads: Selection | None = None,
    whole: bool = True,
    column_tested: Collection[str] = (),
) -> Emulated:
    """Afterwards, `plan.results()` has the tensors.

    By default every workgroup runs, ascending, and atomics land by ascending key tile. The outputs of `heads` (by
    default all) are poisoned first. Unless `order` leaves parts of those heads out (`whole`), they must be written.

    CK loads a tile's padding columns from beyond the row, and then selects zeros. For the tensors named as
    `column_tested`, such a load is no fault.
    """
    memory, accounts, runs = plan.memory, Accounts(plan.memory, column_tested), {}
    slices = (heads or Selection()).slices(memory.problem)
    _poison_outputs(memory, slices)
    for launch in plan.launches:
        paired = launch.stage == "dq_dk_dv" and launch.paired_tiles > 2
        runs[launch.stage] = run = machine.launch(
            memory.space, launch.code, launch.grid, launch.block, launch.arguments(plan.bases),
            kernel=launch.kernel, settings=settings, workgroups=order(launch) if order else None,
            passes_on=memory["k"].allocation if paired else None, observer=partial(accounts.add, launch),
        )  # fmt: skip
        accounts.add_races(launch, run.races)
    return Emulated(accounts.report(slices if whole else ()), runs)


def _poison_outputs(memory: Memory, slices: Sequence[tuple]) -> None:
    """Every element becomes a NaN. Padding keeps the fill that the user chose."""
    for tensor in memory.tensors.values():
        if tensor.layout.role is Role.OUTPUT and not tensor.layout.scratch and tensor.fits:
            for own in (tensor.slice(sequence, head) for sequence, head in slices):
                if own.rows and own.columns:
                    size = tensor.itemsize
                    shape, strides = (own.rows, own.columns * size), (own.stride * size, 1)
                    np.ndarray(shape, np.uint8, tensor.allocation.data, own.offset * size, strides).fill(0xFF)
