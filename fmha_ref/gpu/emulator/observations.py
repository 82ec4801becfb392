"""What a run shows besides memory: races in LDS, and the operands of watched instructions."""

from dataclasses import dataclass, field

import numpy as np

from fmha_ref.gpu.emulator.program import DecodedKernel
from fmha_ref.gpu.plan import Dim3


@dataclass
class Race:
    """Two waves touched an LDS word with no barrier between, and one changed it. The fields tell of the first time."""

    instruction: str
    wave: int
    other_instruction: str  # the one that ran earlier
    other_wave: int
    workgroup: Dim3
    address: int
    count: int = 0

    def __str__(self) -> str:
        return f"wave {self.wave} at {self.instruction}, after wave {self.other_wave} at {self.other_instruction}"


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

    instructions: int = 0  # counted once for each wave
    races: dict[tuple[str, str], Race] = field(default_factory=dict)  # by the pair of instructions
    samples: list[OperandSample] = field(default_factory=list)  # of what `EmulatorSettings.watch` names

    def add(self, program: DecodedKernel, workgroup: Dim3, races: np.ndarray, samples: np.ndarray) -> None:
        """Take in two of a workgroup's logs."""
        for instruction, other, wave, other_wave, address, count in races.tolist():
            first = Race(program.describe(instruction), wave, program.describe(other), other_wave, workgroup, address)
            self.races.setdefault((first.instruction, first.other_instruction), first).count += count
        lanes = np.arange(program.gpu.wave_size)
        words = samples["values"][:, lanes]
        active = samples["exec"][:, None] >> lanes & 1 != 0
        labels = samples[["instruction", "wave", "operand", "register"]].tolist()
        for n, (instruction, wave, operand, register) in enumerate(labels):
            address, text = program.instructions[instruction]
            self.samples.append(OperandSample(workgroup, wave, address, text, operand, register, words[n], active[n]))
