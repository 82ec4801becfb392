"""Runs a plan's launches on the emulator, and reports what they did to its memory."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from fmha_ref.atomics.report import MemoryReport
from fmha_ref.gpu.emulator import machine
from fmha_ref.gpu.emulator.accounting import Accounts
from fmha_ref.gpu.emulator.errors import KernelStopped
from fmha_ref.gpu.emulator.observations import Observations
from fmha_ref.gpu.emulator.settings import EmulatorSettings
from fmha_ref.gpu.plan import Dim3, LaunchType, Plan


@dataclass(frozen=True)
class Emulated:
    """What running a plan showed, besides its results."""

    report: MemoryReport
    runs: dict[str, Observations]  # by stage


def run_plan(
    plan: Plan[LaunchType],
    settings: EmulatorSettings | None = None,
    order: Callable[[LaunchType], Iterable[Dim3]] | None = None,
    *,
    stored_rows: Sequence[int] | None = None,
) -> Emulated:
    """Run the launches. Their results are then in `plan.memory`.

    `order` gives the workgroups of a launch that are to run, by default all in ascending order. What `plan.owners`
    requires of the outputs must be written. If `order` leaves some out, only in `stored_rows`.
    """
    memory = plan.memory
    accounts = Accounts(plan)
    runs = {}
    for launch in plan.launches:
        try:
            runs[launch.stage] = machine.launch(
                memory.space,
                launch.code,
                launch.grid,
                launch.block,
                launch.arguments(plan.bases),
                kernel=launch.kernel,
                dynamic_lds=launch.lds,
                settings=settings,
                workgroups=order(launch) if order else None,
                passes_on=memory[launch.passes_on].allocation if launch.passes_on else None,
                spare_reads=launch.spare_reads,
                tracking=accounts.tracking,
                observer=partial(accounts.add, launch.stage),
            )
        except KernelStopped as error:
            error.findings = MemoryReport.of(accounts.findings.values(), {}, {}).faults
            raise
        accounts.add_hazards(launch.stage, runs[launch.stage])
    return Emulated(accounts.report(stored_rows), runs)
