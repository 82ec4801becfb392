"""What a run shows besides memory: hazards, and the operands of watched instructions."""

from dataclasses import dataclass, field

import numpy as np

from fmha_ref.gpu.emulator import state
from fmha_ref.gpu.emulator.program import DecodedKernel
from fmha_ref.gpu.plan import Dim3


@dataclass
class Hazard:
    """Two instructions whose order nothing guarantees, or one that strays outside the tensors.

    The fields tell of the first time.
    """

    kind: int  # see `state.py`
    instruction: int  # its index in the program
    wave: int
    workgroup: Dim3
    other_instruction: int  # the one that ran earlier
    other_wave: int
    other_workgroup: Dim3
    address: int  # a flat one, or 0
    count: int = 0


@dataclass(frozen=True)
class OperandSample:
    """One register of one operand, at one execution. Operand 0 is as written, the others as read."""

    workgroup: Dim3
    wave: int
    address: int
    text: str
    operand: int
    register: int  # within the operand
    words: np.ndarray  # uint32, by lane
    active: np.ndarray  # bool, by lane: EXEC


def values_of(samples: list[OperandSample], operand: int = 1) -> np.ndarray:
    """Every float32 that the watched instructions had in that operand, in lanes that were on."""
    words = [sample.words[sample.active] for sample in samples if sample.operand == operand]
    return np.concatenate([np.empty(0, np.uint32), *words]).view(np.float32)


@dataclass
class Observations:
    """What a launch showed, besides its effect on memory."""

    program: DecodedKernel
    instructions: int = 0  # counted once for each wave
    hazards: dict[tuple[int, int, int], Hazard] = field(default_factory=dict)  # by kind and pair of instructions
    samples: list[OperandSample] = field(default_factory=list)  # of what `EmulatorSettings.watch` names

    def add_hazards(self, workgroup: Dim3, hazards: np.ndarray, segments: np.ndarray) -> None:
        """Take in a workgroup's log."""
        for address, count, kind, instruction, other, wave, other_wave, owner, _ in hazards.tolist():
            key = kind, instruction, other
            if key not in self.hazards:
                earlier = segments[["x", "y", "z"]][owner].item() if owner else workgroup
                self.hazards[key] = Hazard(kind, instruction, wave, workgroup, other, other_wave, earlier, address)
            self.hazards[key].count += count

    def add_own_writes(self, workgroup: Dim3, writes: np.ndarray) -> None:
        """Take in a workgroup's writes to its code object, and keep those that lie in no variable."""
        for address, size, instruction, wave in writes[["address", "size", "instruction", "wave"]].tolist():
            start = address - state.CODE_BASE
            holder = next((each for each in self.program.code.variables if start in each), range(start, start))
            if start + size > holder.stop:
                party = instruction, wave, workgroup
                stray = Hazard(state.VARIABLE_STRAY_WRITE, *party, *party, state.CODE_BASE + holder.stop)
                words = (start + size - holder.stop + 3) // 4
                self.hazards.setdefault((stray.kind, instruction, instruction), stray).count += words

    def add_samples(self, workgroup: Dim3, samples: np.ndarray) -> None:
        """Take in a workgroup's log."""
        program = self.program
        lanes = np.arange(program.gpu.wave_size)
        words = samples["values"][:, lanes]
        active = samples["exec"][:, None] >> lanes & 1 != 0
        labels = samples[["instruction", "wave", "operand", "register"]].tolist()
        for n, (instruction, wave, operand, register) in enumerate(labels):
            address, text = program.instructions[instruction]
            self.samples.append(OperandSample(workgroup, wave, address, text, operand, register, words[n], active[n]))
