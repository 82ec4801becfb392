"""The loop that runs the waves of one workgroup."""

import numpy as np

from fmha_ref.arith.jit import inline, jit
from fmha_ref.gpu.emulator.native import call
from fmha_ref.gpu.emulator.state import BLOCKED, CONTINUE, DEADLOCKED, ENDED, FINISHED, OUT_OF_TIME

_EVERYONE = 1 << 62


@inline
def _fewest_signals(waves: np.ndarray) -> int:
    """How many barriers are complete. A wave that has ended holds nobody up."""
    fewest = _EVERYONE
    for wave in waves:
        if not wave.ended:
            fewest = min(fewest, wave.signals)
    return fewest


@jit
def run(groups: np.ndarray, waves: np.ndarray, steps: np.ndarray) -> int:
    """Give each wave turns of `group.turn` instructions. After any return, a second call goes on from there."""
    group = groups[0]
    idle = 0
    while group.arrived != _EVERYONE:
        wave = waves[group.current]
        left = group.turn
        idle += 1
        while left and not wave.ended:
            step = steps[wave.pc]
            wave.pc += 1
            status = call(step.handler, group, wave, step)
            if status >= BLOCKED:
                wave.pc -= 1
                if status == BLOCKED:
                    break
                return status
            if status != CONTINUE:
                wave.ended = status == ENDED
                group.arrived = _fewest_signals(waves)
            idle = 0
            left -= step.last
            group.executed += step.last
            if group.executed >= group.deadline and left:
                return OUT_OF_TIME
        group.current = group.current + 1 if group.current + 1 < len(waves) else 0
        if idle > len(waves):
            return DEADLOCKED
        if group.executed >= group.deadline:
            return OUT_OF_TIME
    return FINISHED
