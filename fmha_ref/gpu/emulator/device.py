"""Runs a plan's launches on its memory."""

from collections.abc import Callable, Iterable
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

__all__ = ["Emulated", "Order", "run_plan"]

Order = Callable[[Launch], Iterable[Dim3]]
"""The workgroups of a launch to run, in order."""


@dataclass(frozen=True)
class Emulated:
    report: MemoryReport
    runs: dict[str, machine.Run]  # by stage


def run_plan(
    plan: Plan, settings: Settings | None = None, order: Order | None = None, selection: Selection | None = None
) -> Emulated:
    """Afterwards, `plan.results()` has the tensors.

    Without `order`, every workgroup runs, and atomics land by ascending key tile. With it they land as the
    workgroups run. Outputs are checked for unwritten elements in the heads of `selection`; by default in all of them.
    """
    memory, accounts, runs = plan.memory, Accounts(plan.memory), {}
    _poison_outputs(memory)
    for launch in plan.launches:
        paired = order is None and launch.stage == "dq_dk_dv" and launch.paired_tiles > 2
        runs[launch.stage] = run = machine.launch(
            memory.space, launch.code, launch.grid, launch.block, launch.arguments(plan.bases),
            kernel=launch.kernel, settings=settings, workgroups=order(launch) if order else None,
            passes_on=memory["k"].allocation if paired else None, observer=partial(accounts.add, launch),
        )  # fmt: skip
        accounts.add_races(launch, run.races)
    return Emulated(accounts.report((selection or Selection()).slices(memory.problem)), runs)


def _poison_outputs(memory: Memory) -> None:
    """Every element becomes a NaN. Padding keeps the fill that the user chose."""
    for tensor in memory.tensors.values():
        if tensor.layout.role is Role.OUTPUT and not tensor.layout.scratch:
            for sequence, head in Selection().slices(memory.problem):
                own, size = tensor.slice(sequence, head), tensor.itemsize
                if own.rows and own.columns:
                    shape, strides = (own.rows, own.columns * size), (own.stride * size, 1)
                    np.ndarray(shape, np.uint8, tensor.allocation.data, own.offset * size, strides).fill(0xFF)
