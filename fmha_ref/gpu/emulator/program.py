"""A kernel decoded once: every instruction that can be reached, as one array of steps."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise

import numpy as np

from fmha_ref.arith.gpus import Gpu
from fmha_ref.gpu.code_object import CodeObject
from fmha_ref.gpu.emulator.disassembler import disassemble
from fmha_ref.gpu.emulator.errors import UnknownInstruction
from fmha_ref.gpu.emulator.instruction_sets import emulated_gpu, gfx9_name, isa_of
from fmha_ref.gpu.emulator.lower.builder import Step
from fmha_ref.gpu.emulator.lower.instruction import Context, Lowered, lower
from fmha_ref.gpu.emulator.lower.lanes import indexing_state
from fmha_ref.gpu.emulator.settings import EmulatorSettings
from fmha_ref.gpu.emulator.state import (
    CODE_BASE,
    EXEC,
    M32,
    MAX_INSTRUCTIONS,
    SCALAR_TEMPORARIES,
    SCC,
    STEP,
    TEMPORARIES,
    VCC,
    ZERO,
)
from fmha_ref.gpu.emulator.steps import control, scalar
from fmha_ref.gpu.emulator.syntax import split
from fmha_ref.gpu.source_lines import source_line
from fmha_ref.problem.errors import NotModelled

_BRANCHES = {  # the scalar register tested, and whether the branch is taken if it is not zero
    "s_branch": (ZERO, False),
    "s_cbranch_scc0": (SCC, False), "s_cbranch_scc1": (SCC, True),
    "s_cbranch_vccz": (VCC, False), "s_cbranch_vccnz": (VCC, True),
    "s_cbranch_execz": (EXEC, False), "s_cbranch_execnz": (EXEC, True),
}  # fmt: skip
_ENDS_OF_A_PATH = ("s_endpgm", "s_branch", "s_setpc_b64", "s_add_pc_i64", "s_trap", "s_code_end")
_PRELOAD_PROLOGUE = 256  # bytes that load the arguments where the firmware cannot preload them
_SWAP = re.compile("_cmpswap|_cmpst")
_SWAP_LOOP = 48  # the most instructions from the first load of a compare-and-swap loop to its swap
_ADDS_A_LITERAL = re.compile(r"s_add\w*_[ui](?:32|64) \S+ \S+ (?:lit(?:64)?\()?(-?\w+)\)?")

Place = tuple[int, int]  # an address, and `StepBuilder.banks`: code that is reached in two states is decoded twice


@dataclass(frozen=True, eq=False)
class DecodedKernel:
    """The reachable instructions of a kernel, and the steps of each."""

    code: CodeObject
    gpu: Gpu
    instructions: list[tuple[int, str]]  # address and text
    certain: int  # how many of them are on the kernel's paths. Only a jump through a pointer could reach the others
    refusals: dict[int, str]  # by instruction: what the emulator lacks
    assumed: tuple[str, ...]  # the opcodes whose last bit has not been measured
    rows: int  # how many vector registers a wave needs, temporaries included
    chains: list[tuple[Step, ...]]  # by instruction
    jump_table: np.ndarray  # for computed jumps: the step at each dword of the code, or -1

    def describe(self, instruction: int) -> str:
        """An instruction's address and text, for a message."""
        return "{:#x}: {}".format(*self.instructions[instruction])

    def source_of(self, instruction: int) -> str | None:
        """Its file and line, if the object has line tables."""
        return source_line(self.code, self.instructions[instruction][0])

    def check_complete(self) -> None:
        """Raise UnknownInstruction, with all that the emulator lacks on the kernel's paths."""
        lacking = {n: (self.instructions[n][1].split()[0], why) for n, why in self.refusals.items() if n < self.certain}
        first = {kind: n for n, kind in reversed(lacking.items())}
        lines = [
            f"  {self.describe(first[kind])}: it does not know {kind[1]}" + f" ({count} places)" * (count > 1)
            for kind, count in Counter(lacking.values()).items()
        ]
        if lines:
            heading = f"{self.code.label} was not started, as the emulator lacks some of its instructions:"
            raise UnknownInstruction("\n".join([heading, *lines]))

    @cached_property
    def steps(self) -> np.ndarray:
        """The steps with their handlers' addresses. This compiles those that the cache lacks."""
        rows = [
            (step.handler.address, *step[1:], instruction, position == len(chain))
            for instruction, chain in enumerate(self.chains)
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
        addresses = list(self.listing)
        swaps = (n for n, text in enumerate(self.listing.values()) if _SWAP.search(text))
        self.before_swap = {address for n in swaps for address in addresses[max(n - _SWAP_LOOP, 0) : n]}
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
        self._follow_pending()
        certain = len(self.instructions)
        if self.jumps:
            self.pending = [(address, 0) for address in reversed(self.listing)]
            self._follow_pending()
        if len(self.instructions) > MAX_INSTRUCTIONS:
            raise NotModelled(f"{self.code.label} has more than {MAX_INSTRUCTIONS} instructions")
        starts = np.cumsum([0, *(len(each.steps) for each in self.lowered)]).tolist()
        chains = [each.steps for each in self.lowered]
        for instruction, destination in self.destinations.items():
            *before, last = chains[instruction]
            chains[instruction] = (*before, last._replace(x=starts[self.seen[destination]]))
        for (address, banks), instruction in self.seen.items():
            if self.jumps and not banks and address in self.listing:
                self.jump_table[(address - self.code.text.address) // 4] = starts[instruction]
        on_paths = zip(self.instructions[:certain], self.lowered, strict=False)
        return DecodedKernel(
            code=self.code,
            gpu=self.gpu,
            instructions=self.instructions,
            certain=certain,
            refusals={n: each.refusal for n, each in enumerate(self.lowered) if each.refusal},
            assumed=tuple(sorted({re.sub("_e32|_e64", "", text.split()[0]) for (_, text), x in on_paths if x.assumed})),
            rows=max(TEMPORARIES + 1, *(each.rows for each in self.lowered)),
            chains=chains,
            jump_table=self.jump_table,
        )

    def _follow_pending(self) -> None:
        while self.pending:
            place: Place | None = self.pending.pop()
            while place and place not in self.seen:
                place = self._add(place)
                if place in self.seen:  # it falls into code that is already decoded
                    self.instructions.append(self.instructions[-1])
                    self.lowered.append(self._branch_to(place))

    def _add(self, place: Place) -> Place | None:
        """Lower the instruction at a place. Returns the place after it, unless control never gets there."""
        address, banks = place
        text = self.listing.get(address, "(not the start of an instruction)")
        mnemonic, _, rest = text.partition(" ")
        name = gfx9_name(self.gpu, mnemonic)
        self.seen[place] = len(self.instructions)
        self.instructions.append((address, text))
        self.lowered.append(self._lower_control(place, name, rest) or self._lower_other(place, text))
        if address not in self.listing or mnemonic == ".long" or name in _ENDS_OF_A_PATH:
            return None
        if name == "s_set_vgpr_msb":
            banks = int(rest, 0) & 255
        elif name.startswith("s_set_gpr_idx_o"):
            banks = indexing_state(rest)
        return self.following[address], banks

    def _lower_other(self, place: Place, text: str) -> Lowered:
        address, banks = place
        watched = bool(self.settings.watch and re.search(self.settings.watch, f"{address:#x} {text}"))
        return lower(Context(self.gpu, self.settings, banks, address in self.before_swap), text, watched)

    def _lower_control(self, place: Place, name: str, rest: str) -> Lowered | None:
        """An instruction that reads or sets the program counter."""
        address, banks = place
        if name in _BRANCHES:
            dwords = int.from_bytes(self.code.loaded[address : address + 2], "little", signed=True)
            return self._branch_to((address + 4 + 4 * dwords, banks), *_BRANCHES[name])
        if name not in ("s_getpc_b64", "s_setpc_b64", "s_swappc_b64", "s_add_pc_i64"):
            return None
        operands, _ = split(rest)
        first, last = operands[0], operands[-1]
        after = self.following[address]
        if name == "s_add_pc_i64" and first.kind == "constant":
            return self._branch_to((after + _signed_word(first.value()), banks))
        if name == "s_add_pc_i64" or first.kind != "s" or last.kind != "s" or (banks and name != "s_getpc_b64"):
            return None
        link = Step(scalar.constant, d=first.index, x=CODE_BASE + after, y=2)
        if name == "s_getpc_b64":
            self._follow_literal(after)
            return Lowered((link,))
        self.jumps = True
        table, start = self.jump_table, CODE_BASE + self.code.text.address
        jump = Step(control.jump, a=SCALAR_TEMPORARIES, x=table.ctypes.data, y=start, z=len(table))
        target = Step(scalar.handler("mov"), d=SCALAR_TEMPORARIES, a=last.index, x=-1, y=2)
        return Lowered((target, link, jump) if name == "s_swappc_b64" else (target, jump))

    def _branch_to(self, destination: Place, register: int = ZERO, if_set: bool = False) -> Lowered:
        self.destinations[len(self.lowered)] = destination
        self.pending.append(destination)
        bits = -1 if self.gpu.wave_size == 64 else M32  # in wave32, vcc_hi is an ordinary register
        return Lowered((Step(control.branch, a=register, y=bits, z=if_set),))

    def _follow_literal(self, after: int) -> None:
        """A call or a long branch adds a literal to what s_getpc_b64 gave. If that leads to code, it is on a path."""
        address = after
        for _ in range(4):
            if found := _ADDS_A_LITERAL.fullmatch(self.listing.get(address, "")):
                if re.match(r"-?\d", found[1]) and (target := after + _signed_word(int(found[1], 0))) in self.listing:
                    self.pending.append((target, 0))
                return
            address = self.following.get(address, address)


def _signed_word(value: int) -> int:
    return (value + 2**31) % 2**32 - 2**31
