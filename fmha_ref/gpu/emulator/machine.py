"""Launches a kernel on an address space."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from fmha_ref.arith.float_mode import ieee_mode
from fmha_ref.atomics.space import AddressSpace, Allocation, align
from fmha_ref.gpu.code_object import CodeObject
from fmha_ref.gpu.emulator import state
from fmha_ref.gpu.emulator.instruction_sets import emulated_gpu
from fmha_ref.gpu.emulator.observations import Observations
from fmha_ref.gpu.emulator.program import decode
from fmha_ref.gpu.emulator.region_table import RegionTable, Tracking
from fmha_ref.gpu.emulator.scheduler import Observer, Scheduler
from fmha_ref.gpu.emulator.settings import EmulatorSettings
from fmha_ref.gpu.emulator.startup import Startup
from fmha_ref.gpu.emulator.workgroup import Launch
from fmha_ref.gpu.plan import Dim3
from fmha_ref.problem.errors import BadInput


def ascending(grid: Dim3) -> Iterator[Dim3]:
    """Every workgroup of a grid, with x counting fastest."""
    return ((x, y, z) for z in range(grid[2]) for y in range(grid[1]) for x in range(grid[0]))


def launch(
    space: AddressSpace,
    code: CodeObject,
    grid: Dim3,
    block: Dim3,
    arguments: bytes,
    *,
    kernel: str | None = None,
    dynamic_lds: int = 0,
    settings: EmulatorSettings | None = None,
    workgroups: Iterable[Dim3] | None = None,
    passes_on: Allocation | None = None,
    spare_reads: bool = False,
    tracking: Mapping[int, Tracking] | None = None,
    observer: Observer | None = None,
) -> Observations:
    """Run `workgroups` (by default all, ascending) in that order.

    `passes_on` is for kernels in which workgroup x does piece x of the work, and then the x-th from the end. A wave
    that reads that allocation after an atomic has begun its second pass. The atomics of second passes land after those
    of the first, in the opposite order of x, so that all land in the order of the pieces.
    """
    settings = settings or EmulatorSettings()
    info = code.kernel(kernel)
    startup = Startup(code, info, emulated_gpu(code.arch), grid, block, arguments, dynamic_lds)
    program = decode(code, info.name, settings.for_decoding())
    program.check_complete()
    regions = RegionTable(space, tracking or {}, settings.races)
    regions.add(state.ARGUMENTS_BASE, startup.argument_segment)
    regions.add(state.PACKET_BASE, startup.dispatch_packet)
    image = code.relocated(state.CODE_BASE)
    image = image.ljust(align(len(image) + 64, 4), b"\0")  # a scalar load of constants is up to 64 bytes
    regions.add(state.CODE_BASE, np.frombuffer(image, np.uint8), Tracking(races=bool(code.variables)))
    marker = (passes_on.base, passes_on.end) if passes_on else (0, 0)
    scheduler = Scheduler(Launch(program, startup, regions, settings, marker, spare_reads), observer)
    threads = min(settings.threads or len(os.sched_getaffinity(0)), math.prod(grid))
    with ieee_mode():
        return scheduler.run(ascending(grid) if workgroups is None else _inside(workgroups, grid), threads)


def _inside(workgroups: Iterable[Dim3], grid: Dim3) -> Iterator[Dim3]:
    for workgroup in workgroups:
        if not all(0 <= index < size for index, size in zip(workgroup, grid, strict=True)):
            raise BadInput(f"the grid is {grid}, so there is no workgroup {workgroup}")
        yield workgroup
