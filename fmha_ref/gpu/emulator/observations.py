"""What a run shows besides memory: races in LDS, and the operands of watched instructions."""

from dataclasses import dataclass

import numpy as np

from fmha_ref.gpu.emulator.program import DecodedKernel
from fmha_ref.gpu.plan import Dim3


@dataclass(frozen=True)
class Race:
    """Two waves touched an LDS word with no barrier between, and one changed it. The fields tell of the first time."""

    instruction: str
    wave: int
    other_instruction: str  # the one that ran earlier
    other_wave: int
    workgroup: Dim3
    address: int
    count: int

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
    exec: int

    @property
    def active(self) -> np.ndarray:
        """The words of the lanes that were on."""
        return self.words[np.uint64(self.exec) >> np.arange(len(self.words), dtype=np.uint64) & np.uint64(1) != 0]


def values_of(samples: list[OperandSample], operand: int = 1) -> np.ndarray:
    """Every float32 that the watched instructions had in that operand, in lanes that were on."""
    words = [sample.active for sample in samples if sample.operand == operand]
    return np.concatenate([np.empty(0, np.uint32), *words]).view(np.float32)


def races_of(program: DecodedKernel, workgroup: Dim3, log: np.ndarray) -> list[Race]:
    """The races in one workgroup's log."""
    return [
        Race(program.describe(instruction), wave, program.describe(other), other_wave, workgroup, address, count)
        for instruction, other, wave, other_wave, address, count in log.tolist()
    ]


def samples_of(program: DecodedKernel, workgroup: Dim3, log: np.ndarray) -> list[OperandSample]:
    """The samples in one workgroup's log."""
    words = log["values"][:, : program.gpu.wave_size].copy()
    labels = log[["instruction", "wave", "operand", "register", "exec"]].tolist()
    samples = []
    for (instruction, wave, operand, register, on), lanes in zip(labels, words, strict=True):
        address, text = program.instructions[instruction]
        samples.append(OperandSample(workgroup, wave, address, text, operand, register, lanes, on % 2**64))
    return samples
