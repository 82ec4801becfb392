"""Launches a kernel on an address space.

The result is that of running the workgroups one after another. They run ahead of their turn on other threads, with
their writes held back; one that has read an allocation which an earlier one then wrote is run again.
"""

import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from fmha_ref.arith.float_mode import ieee_mode
from fmha_ref.atomics.space import AddressSpace, Allocation, align
from fmha_ref.gpu.code_object import CodeObject
from fmha_ref.gpu.emulator import state
from fmha_ref.gpu.emulator.observations import Observations
from fmha_ref.gpu.emulator.program import CODE_BASE, DecodedKernel, decode
from fmha_ref.gpu.emulator.settings import EmulatorSettings
from fmha_ref.gpu.emulator.startup import ARGUMENTS_BASE, PACKET_BASE, Startup
from fmha_ref.gpu.emulator.steps.regions import commit
from fmha_ref.gpu.emulator.swap_loops import SwapLoops
from fmha_ref.gpu.emulator.workgroup import RegionTable, WorkgroupRunner
from fmha_ref.gpu.plan import Dim3
from fmha_ref.problem.errors import BadInput

Observer = Callable[[DecodedKernel, Dim3, np.ndarray], None]
"""Given a workgroup's accesses (`state.ACCESS`), in order, in one part or more, just before its writes land.

A compare-and-swap loop appears as one atomic, without its reads."""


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
    observer: Observer | None = None,
) -> Observations:
    """Run `workgroups` (by default all, ascending) in that order.

    `passes_on` is for kernels in which workgroup x does piece x of the work, and then the x-th from the end. A wave
    that reads that allocation after an atomic has begun its second pass. The atomics of second passes land after those
    of the first, in the opposite order of x, so that all land in the order of the pieces.
    """
    settings = settings or EmulatorSettings()
    info = code.kernel(kernel)
    program = decode(code, info.name, settings.for_decoding())
    startup = Startup(code, info, program.gpu, grid, block, arguments, dynamic_lds)
    regions = RegionTable(space)
    regions.add(ARGUMENTS_BASE, startup.argument_segment)
    regions.add(PACKET_BASE, startup.dispatch_packet)
    image = code.loaded.ljust(align(len(code.loaded) + 64, 4), b"\0")  # a scalar load of constants is up to 64 bytes
    regions.add(CODE_BASE, np.frombuffer(bytearray(image), np.uint8))
    marker = (passes_on.base, passes_on.end) if passes_on else (0, 0)
    scheduler = _Scheduler(program, lambda: WorkgroupRunner(program, startup, regions, settings), marker, observer)
    threads = settings.threads or len(os.sched_getaffinity(0))
    with ieee_mode():
        return scheduler.run(ascending(grid) if workgroups is None else _inside(workgroups, grid), threads)


def _inside(workgroups: Iterable[Dim3], grid: Dim3) -> Iterator[Dim3]:
    for workgroup in workgroups:
        if not all(0 <= index < size for index, size in zip(workgroup, grid, strict=True)):
            raise BadInput(f"the grid is {grid}, so there is no workgroup {workgroup}")
        yield workgroup


class _Scheduler:
    """Runs workgroups ahead on threads, and commits their writes in turn."""

    def __init__(
        self,
        program: DecodedKernel,
        new: Callable[[], WorkgroupRunner],
        passes_on: tuple[int, int],
        observer: Observer | None,
    ) -> None:
        self.new = new
        self.passes_on = passes_on
        self.observer = observer
        self.swap_loops = SwapLoops(program)
        self.cancelled = threading.Event()
        self.result = Observations()
        self.turn = 0  # how many workgroups have landed
        self.written_in = np.full(state.MAX_REGIONS, -1)  # the last turn that wrote each region
        self.second_passes: list[list[np.ndarray]] = []  # of each workgroup of the current row
        self.row: tuple[int, ...] = ()
        self.atomic_ftz = np.float32(0)

    def run(self, workgroups: Iterator[Dim3], threads: int) -> Observations:
        if threads == 1:
            group = self.new()
            for workgroup in workgroups:
                self._land(self._begin(group, workgroup), self.turn)
        else:
            self._run_ahead(workgroups, threads)
        self._land_second_passes()
        return self.result

    def _run_ahead(self, workgroups: Iterator[Dim3], threads: int) -> None:
        with ThreadPoolExecutor(threads, "emulator") as pool:
            running: deque[tuple[Future[WorkgroupRunner], int]] = deque()
            try:
                for workgroup in itertools.islice(workgroups, 2 * threads):
                    running.append((pool.submit(self._begin, self.new(), workgroup), self.turn))
                while running:
                    future, began = running.popleft()
                    group = future.result()
                    self._land(group, began)
                    for workgroup in itertools.islice(workgroups, 1):
                        running.append((pool.submit(self._begin, group, workgroup), self.turn))
            finally:
                self.cancelled.set()

    def _begin(self, group: WorkgroupRunner, workgroup: Dim3) -> WorkgroupRunner:
        group.start(workgroup, self.passes_on)
        group.advance(self.cancelled)
        return group

    def _land(self, group: WorkgroupRunner, began: int) -> None:
        """Take the workgroup's turn: run it again if it read stale bytes, finish it, and commit its writes."""
        touched = group.state["touched"]
        if np.any(self.written_in[touched & state.READ != 0] >= began):
            self._begin(group, group.id)
        if group.id[1:] != self.row:
            self._land_second_passes()
        self.row = group.id[1:]
        self.atomic_ftz = group.state["atomic_ftz"]
        group.state["exclusive"] = 1
        self.second_passes.append([])
        while group.failure is None:
            self._commit(group)
            self.written_in[touched & (state.PENDING | state.WRITTEN) != 0] = self.turn
            touched[:] = 0
            if group.finished:
                break
            group.advance(self.cancelled)
        if group.failure:
            raise group.failure
        self.result.instructions += int(group.state["executed"])
        self.turn += 1

    def _commit(self, group: WorkgroupRunner) -> None:
        accesses = group.take("accesses", "access_count")
        writes = group.take("writes", "write_count")
        if self.observer:
            in_user_memory = (accesses["address"] - CODE_BASE) >> 32 != 0  # not the code or the arguments
            shown = self.swap_loops.without_reads(accesses.compress(in_user_memory), group.finished)
            self.observer(group.program, group.id, shown)
        if self.passes_on[1]:
            self.second_passes[-1].append(writes.compress(writes["passes"] > 0))
            writes = writes.compress(writes["passes"] == 0)
        commit(writes, self.atomic_ftz)
        races = group.take("races", "race_count")
        self.result.add(group.program, group.id, races, group.take("samples", "sample_count"))

    def _land_second_passes(self) -> None:
        while self.second_passes:
            for writes in self.second_passes.pop():
                commit(writes, self.atomic_ftz)
