"""The order in which the workgroups of a launch take effect.

The result is that of running them one after another. They run ahead of their turn on other threads, with their writes
held back; one that has read an allocation which an earlier one then wrote is run again. One that polls memory is set
aside while the others run, for as long as the GPU would have room for them all.
"""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from fmha_ref.gpu.emulator import state
from fmha_ref.gpu.emulator.commit import apply_held
from fmha_ref.gpu.emulator.hostcalls import Hostcalls
from fmha_ref.gpu.emulator.observations import Observations
from fmha_ref.gpu.emulator.program import DecodedKernel
from fmha_ref.gpu.emulator.swap_loops import SwapLoops
from fmha_ref.gpu.emulator.workgroup import Launch, WorkgroupRunner
from fmha_ref.gpu.plan import Dim3

Observer = Callable[[DecodedKernel, Dim3, np.ndarray], None]
"""Given a workgroup's accesses (`state.ACCESS`), in one part or more, just after its writes have landed.

A compare-and-swap loop appears as one atomic, without its reads."""

_WORTH_A_THREAD = 2000  # instructions of a workgroup. With fewer, the Python round it takes most of the time
_MOST_PATIENCE = 1 << 12
_FUTILE_SHARE = 20  # Polling that changes nothing may take 1 in so many of `max_instructions`.


class _Running(NamedTuple):
    """A workgroup that has had its first turn."""

    group: WorkgroupRunner
    swap_loops: SwapLoops


class Scheduler:
    """Runs workgroups ahead on threads, and gives each its turn."""

    def __init__(self, launch: Launch, observer: Observer | None) -> None:
        self.launch = launch
        self.observer = observer
        self.result = Observations(launch.program)
        self.hostcalls = Hostcalls(launch.regions)
        self.any_group = WorkgroupRunner(launch)
        self.idle = [self.any_group]
        self.polling: list[_Running] = []
        self.turn = 0  # how many turns have been taken
        self.recent_length = 4.0 * _WORTH_A_THREAD  # a moving mean of the instructions of a workgroup
        self.written_in = np.full(state.MAX_REGIONS, -1)  # the last turn that wrote each storage
        self.segments = np.empty(0, state.SEGMENT)
        self.second_passes: list[list[tuple[np.ndarray, np.ndarray]]] = []  # of each workgroup of the current row
        self.row: tuple[int, ...] = ()
        launch.history["count"] = 1

    def run(self, workgroups: Iterator[Dim3], threads: int) -> Observations:
        """Run them all to their end."""
        running: deque[tuple[Future[WorkgroupRunner], int]] = deque()

        def land_oldest() -> None:
            future, began = running.popleft()
            self._first_turn(future.result(), began)

        with ThreadPoolExecutor(max(threads, 1), "emulator") as pool:
            try:
                for workgroup in workgroups:
                    ahead = 2 * threads if threads > 1 and self.recent_length >= _WORTH_A_THREAD else 0
                    while running and len(running) >= ahead:
                        land_oldest()
                    if ahead:
                        running.append((pool.submit(self._begin, self._runner(), workgroup), self.turn))
                    else:
                        self._first_turn(self._begin(self._runner(), workgroup), self.turn)
                while running:
                    land_oldest()
            except BaseException:
                self.launch.cancelled.set()
                raise
        self._resume_polling(until=0)
        self._land_second_passes()
        return self.result

    def _runner(self) -> WorkgroupRunner:
        return self.idle.pop() if self.idle else WorkgroupRunner(self.launch)

    def _begin(self, group: WorkgroupRunner, workgroup: Dim3) -> WorkgroupRunner:
        group.start(workgroup)
        group.advance()
        return group

    def _first_turn(self, group: WorkgroupRunner, began: int) -> None:
        """A workgroup that has read stale bytes starts again."""
        if np.any(self.written_in[group.state["touched"] & state.READ != 0] >= began):
            self._begin(group, group.id)
        if group.id[1:] != self.row:
            self._land_second_passes()
        self.row = group.id[1:]
        self.second_passes.append([])
        self._reserve_segments()
        identity = int(self.launch.history["count"][0])
        self.launch.history["count"] += 1
        self.segments[identity] = identity, 0, 0, 0, *group.id
        group.state["identity"] = identity
        group.state["exclusive"] = 1
        self._take_turn(_Running(group, SwapLoops(self.launch.program)))
        if self.polling:
            self._resume_polling(until=self.launch.startup.residents - 1)

    def _take_turn(self, running: _Running) -> None:
        """Run a workgroup until it ends or polls."""
        group = running.group
        while group.failure is None:
            self._reserve_segments()
            group.advance()
            self._take_logs(running)
            served = self.hostcalls.serve()
            if group.status == state.FINISHED or (group.status == state.POLLING and not served):
                break
        if group.failure:
            raise group.failure
        touched = group.state["touched"]
        self.written_in[touched & state.WRITTEN != 0] = self.turn
        touched[:] = 0
        self.turn += 1
        if group.status == state.POLLING:
            self.polling.append(running)
        else:
            self.result.instructions += int(group.state["executed"])
            self.recent_length += (int(group.state["executed"]) - self.recent_length) / 8
            self.idle.append(group)

    def _resume_polling(self, until: int) -> None:
        """Give turns to the workgroups that poll, until only so many are left."""
        futile = 0  # instructions since one of them wrote or ended
        while len(self.polling) > until:
            resumed, self.polling = self.polling[::-1], []  # Each round goes the other way, which suits any chain.
            for running in resumed:
                group = running.group
                changes, executed = int(group.state["changes"]), int(group.state["executed"])
                self._take_turn(running)
                if group.status == state.FINISHED or group.state["changes"] != changes:
                    futile = 0
                    continue
                futile += int(group.state["executed"]) - executed
                if futile > len(resumed) * _MOST_PATIENCE:
                    group.state["patience"] = min(2 * group.state["patience"], _MOST_PATIENCE)
                if futile > self.launch.settings.max_instructions // _FUTILE_SHARE:
                    room = f", and the GPU has room for only {until + 1} at once" if until else ""
                    raise group.endless(f"it polls memory that no running workgroup changes{room}")

    def _take_logs(self, running: _Running) -> None:
        group = running.group
        logs = group.take_logs()
        accesses = logs["accesses"]
        if self.observer:
            shown = np.concatenate([accesses, logs["early_reads"]]) if len(logs["early_reads"]) else accesses
            is_own = (shown["address"] - state.CODE_BASE) >> 32 == 0  # the code object or the arguments
            is_write = (shown["kind"] == state.STORE) | (shown["kind"] == state.ATOMIC)
            is_variable = shown["address"] < state.ARGUMENTS_BASE
            self.result.add_own_writes(group.id, shown.compress(is_own & is_write & is_variable))
            shown = shown.compress(~is_own)
            self.observer(
                group.program, group.id, running.swap_loops.without_reads(shown, group.status == state.FINISHED)
            )
        if self.launch.passes_on[1] and accesses["passes"].any():
            self.second_passes[-1].append((accesses.compress(accesses["passes"] > 0), logs["data"].copy()))
        self.result.add_hazards(group.id, logs["hazards"], self.segments)
        if len(logs["samples"]):
            self.result.add_samples(group.id, logs["samples"])

    def _reserve_segments(self) -> None:
        """Each entry of a log may start one."""
        count = int(self.launch.history["count"][0])
        if len(self.segments) <= count + state.MAX_ACCESSES + 1:
            larger = np.empty(2 * (count + state.MAX_ACCESSES), state.SEGMENT)
            larger[:count] = self.segments[:count] if len(self.segments) else 0
            self.segments = larger
            self.launch.history["segments"] = larger.ctypes.data

    def _land_second_passes(self) -> None:
        while self.second_passes:
            for accesses, data in self.second_passes.pop():
                apply_held(self.any_group.groups, accesses, data)
