"""The loop that runs the waves of one workgroup."""

import numpy as np

from fmha_ref.arith.jit import inline, jit
from fmha_ref.gpu.emulator import state
from fmha_ref.gpu.emulator.commit import commit
from fmha_ref.gpu.emulator.native import call
from fmha_ref.gpu.emulator.state import GroupState

_EVERYONE = 1 << 62


@inline
def _fewest_signals(waves: np.ndarray) -> int:
    """How many barriers are complete. A wave that has ended holds nobody up."""
    fewest = _EVERYONE
    for wave in waves:
        if not wave.ended:
            fewest = min(fewest, wave.signals)
    return fewest


@inline
def _take_turns(group: GroupState, waves: np.ndarray, steps: np.ndarray) -> int:
    idle = 0
    while group.arrived != _EVERYONE:
        wave = waves[group.current]
        left = group.turn
        idle += 1
        while left and not wave.ended:
            step = steps[wave.pc]
            wave.pc += 1
            status = call(step.handler, group, wave, step)
            if status >= state.BLOCKED:
                wave.pc -= 1
                if status == state.BLOCKED:
                    break
                return status
            idle = 0
            left -= step.last
            group.executed += step.last
            if status == state.POLLING:
                return status
            if status != state.CONTINUE:
                wave.ended = status == state.ENDED
                group.arrived = _fewest_signals(waves)
            if group.executed >= group.deadline and left:
                return state.OUT_OF_TIME
        group.current = group.current + 1 if group.current + 1 < len(waves) else 0
        if idle > len(waves):
            return state.DEADLOCKED
        if group.executed >= group.deadline:
            return state.OUT_OF_TIME
    return state.FINISHED


@jit
def run(groups: np.ndarray, waves: np.ndarray, steps: np.ndarray) -> int:
    """Give each wave turns of `group.turn` instructions. After any return, a second call goes on from there.

    A workgroup that is exclusive has committed its writes when this returns. NEEDS_TURN then means that a log is full.
    """
    group = groups[0]
    while True:
        status = _take_turns(group, waves, steps)
        if not group.exclusive or group.committed == group.access_count:
            return status
        commit(group)
        if status != state.NEEDS_TURN:
            return status
