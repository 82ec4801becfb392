"""A kernel decoded once: every instruction that can be reached, as one array of steps."""

import re
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import numpy as np

from fmha_ref.arith.gpus import Gpu
from fmha_ref.gpu.code_object import CodeObject
from fmha_ref.gpu.emulator.disassembler import disassemble
from fmha_ref.gpu.emulator.instruction_sets import emulated_gpu, gfx9_name, isa_of
from fmha_ref.gpu.emulator.lower.builder import Step
from fmha_ref.gpu.emulator.lower.instruction import Lowered, lower
from fmha_ref.gpu.emulator.settings import EmulatorSettings
from fmha_ref.gpu.emulator.state import EXEC, M32, SCC, STEP, TEMPORARIES, VCC, ZERO
from fmha_ref.gpu.emulator.steps import control, scalar
from fmha_ref.gpu.emulator.syntax import operand
from fmha_ref.problem.errors import NotModelled

CODE_BASE = 0x7F00_0000_0000  # where the image is mapped
_BRANCHES = {  # the scalar register tested, and whether the branch is taken if it is not zero
    "s_branch": (ZERO, False),
    "s_cbranch_scc0": (SCC, False), "s_cbranch_scc1": (SCC, True),
    "s_cbranch_vccz": (VCC, False), "s_cbranch_vccnz": (VCC, True),
    "s_cbranch_execz": (EXEC, False), "s_cbranch_execnz": (EXEC, True),
}  # fmt: skip
_PRELOAD_PROLOGUE = 256  # bytes that load the arguments where the firmware cannot preload them

Place = tuple[int, int]  # an address, and the state of s_set_vgpr_msb: code reached in two states is decoded twice


@dataclass(frozen=True, eq=False)
class DecodedKernel:
    """The reachable instructions of a kernel, and the steps of each."""

    code: CodeObject
    gpu: Gpu
    instructions: list[tuple[int, str]]  # address and text
    refusals: dict[int, str]  # by instruction: what the emulator lacks
    rows: int  # how many vector registers a wave needs, temporaries included
    chains: list[tuple[Step, ...]]  # by instruction
    jump_table: np.ndarray  # for computed jumps: the step at each dword of the code, or -1

    def describe(self, instruction: int) -> str:
        """An instruction's address and text, for a message."""
        return "{:#x}: {}".format(*self.instructions[instruction])


@lru_cache(maxsize=32)
def link(program: DecodedKernel) -> np.ndarray:
    """The steps with their handlers' addresses. This compiles those that the cache lacks."""
    rows = [
        (step.handler.address, *step[1:], instruction, position == len(chain))
        for instruction, chain in enumerate(program.chains)
        for position, step in enumerate(chain, 1)
    ]
    return np.array(rows, np.int64).view(STEP).reshape(-1)


@lru_cache(maxsize=32)
def decode(code: CodeObject, kernel: str, settings: EmulatorSettings) -> DecodedKernel:
    """Follow every branch from the entry, and lower what is reached. Nothing is compiled yet."""
    return _Decoder(code, kernel, settings).program()


class _Decoder:
    def __init__(self, code: CodeObject, kernel: str, settings: EmulatorSettings) -> None:
        self.code = code
        self.gpu = emulated_gpu(code.arch)
        self.settings = settings
        info = code.kernel(kernel)
        if info.wave_size != self.gpu.wave_size:
            raise NotModelled(f"{code.label} is wave{info.wave_size}; the emulator runs {code.arch} in the other size")
        self.listing = disassemble(code)
        self.following = dict(pairwise([*self.listing, code.text.address + code.text.size]))
        skips = info.descriptor.preload & 127 and isa_of(self.gpu).preload_prologue
        self.pending: list[Place] = [(info.descriptor.entry + _PRELOAD_PROLOGUE * bool(skips), 0)]
        self.seen: dict[Place, int] = {}
        self.instructions: list[tuple[int, str]] = []
        self.lowered: list[Lowered] = []
        self.destinations: dict[int, Place] = {}
        self.jump_table = np.full(code.text.size // 4, -1, np.int64)
        self.jumps = False

    def program(self) -> DecodedKernel:
        while self.pending:
            place: Place | None = self.pending.pop()
            while place and place not in self.seen:
                place = self._add(place)
                if place in self.seen:  # it falls into code that is already decoded
                    self._go_to(place)
        starts = np.cumsum([0, *(len(each.steps) for each in self.lowered)]).tolist()
        chains = [each.steps for each in self.lowered]
        for instruction, destination in self.destinations.items():
            *before, last = chains[instruction]
            chains[instruction] = (*before, last._replace(x=starts[self.seen[destination]]))
        for (address, banks), instruction in self.seen.items():
            if self.jumps and not banks and address in self.listing:
                self.jump_table[(address - self.code.text.address) // 4] = starts[instruction]
        refusals = {n: each.refusal for n, each in enumerate(self.lowered) if each.refusal}
        rows = max(TEMPORARIES + 1, *(each.rows for each in self.lowered))
        return DecodedKernel(self.code, self.gpu, self.instructions, refusals, rows, chains, self.jump_table)

    def _go_to(self, place: Place) -> None:
        self.destinations[len(self.lowered)] = place
        self.instructions.append(self.instructions[-1])
        self.lowered.append(Lowered((Step(control.branch, a=ZERO),), 0))

    def _add(self, place: Place) -> Place | None:
        """Lower the instruction at a place. Returns the place after it, unless control never gets there."""
        address, banks = place
        index = len(self.instructions)
        text = self.listing.get(address, "(not the start of an instruction)")
        mnemonic, _, rest = text.partition(" ")
        name = gfx9_name(self.gpu, mnemonic)
        self.seen[place] = index
        self.instructions.append((address, text))
        if name in _BRANCHES:
            lowered = self._branch(place, name)
        elif name == "s_getpc_b64" and rest.startswith("s["):
            here = CODE_BASE + self.following[address]
            lowered = Lowered((Step(scalar.constant, d=operand(rest).index, x=here, y=2),), 0)
        elif name == "s_setpc_b64" and rest.startswith("s[") and not banks:
            lowered = self._jump(operand(rest).index)
        else:
            watched = bool(self.settings.watch and re.search(self.settings.watch, f"{address:#x} {text}"))
            lowered = lower(self.gpu, self.settings, banks, text, watched)
        self.lowered.append(lowered)
        if lowered.refusal or name in ("s_endpgm", "s_branch", "s_setpc_b64"):
            return None
        if name == "s_set_vgpr_msb":
            banks = int(rest, 0) & 255
        return self.following[address], banks

    def _branch(self, place: Place, name: str) -> Lowered:
        address, banks = place
        register, if_set = _BRANCHES[name]
        dwords = int.from_bytes(self.code.loaded[address : address + 2], "little", signed=True)
        destination = address + 4 + 4 * dwords, banks
        self.destinations[len(self.lowered)] = destination
        self.pending.append(destination)
        bits = -1 if self.gpu.wave_size == 64 else M32  # in wave32, vcc_hi is an ordinary register
        return Lowered((Step(control.branch, a=register, y=bits, z=if_set),), 0)

    def _jump(self, register: int) -> Lowered:
        """To a computed address, as in a long branch. Every instruction can then be reached."""
        if not self.jumps:
            self.jumps = True
            self.pending += [(address, 0) for address in reversed(self.listing)]
        table = self.jump_table
        start = CODE_BASE + self.code.text.address
        return Lowered((Step(control.jump, a=register, x=table.ctypes.data, y=start, z=len(table)),), 0)
