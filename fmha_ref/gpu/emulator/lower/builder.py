"""Collects the steps of one instruction. Every register number that compiled code sees has passed through here."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fmha_ref.arith.gpus import Gpu
from fmha_ref.gpu.emulator.instruction_sets import InstructionSet, isa_of
from fmha_ref.gpu.emulator.native import Handler
from fmha_ref.gpu.emulator.settings import EmulatorSettings
from fmha_ref.gpu.emulator.state import (
    ALL,
    EXEC,
    M32,
    SCALAR_LOADS,
    SCALAR_TEMPORARIES,
    SCALARS,
    SINK,
    TEMPORARIES,
    VECTOR_LOADS,
    ZERO,
)
from fmha_ref.gpu.emulator.steps import conversions, floats, integers, lanes, scalar, scaled, waits
from fmha_ref.gpu.emulator.steps.lanewise import LaneType, Operation
from fmha_ref.gpu.emulator.syntax import AsmOperand, Modifiers, Unsupported

SRC0, SRC1, SRC2, DST = range(4)  # the fields of s_set_vgpr_msb
OPERATIONS = integers.OPERATIONS | floats.OPERATIONS | conversions.OPERATIONS | scaled.OPERATIONS
_TABLES: dict[bytes, np.ndarray] = {}


class Step(NamedTuple):
    """A step before it is compiled. `state.StepArgs` explains the fields."""

    handler: Handler
    d: int = 0
    a: int = 0
    b: int = 0
    c: int = 0
    x: int = 0
    y: int = 0
    z: int = 0
    mask: int = ALL


class Use(NamedTuple):
    """Registers that an instruction reads or writes. Row r has the number SCALARS + r."""

    first: int
    length: int
    halves: int = 3  # a bit for each half of a register
    is_result: bool = False


@cache
def operation(name: str) -> Operation:
    """The lanewise operation of this name."""
    if name not in OPERATIONS:
        raise Unsupported("the opcode")
    return Operation(name.replace(" ", "_"), *OPERATIONS[name])


def table(values: ArrayLike, dtype: DTypeLike) -> int:
    """The address of an array of these values, which lasts as long as the process."""
    array = np.array(values, dtype, order="C")
    return int(_TABLES.setdefault(array.tobytes(), array).ctypes.data)


@dataclass
class StepBuilder:
    """One instruction's operands, and the steps emitted for it so far. Methods give rows and registers by number."""

    gpu: Gpu
    settings: EmulatorSettings
    banks: int  # the state of s_set_vgpr_msb, and above it that of s_set_gpr_idx_on
    before_swap: bool = False  # A compare-and-swap follows soon, so a load of a word may start an atomic update.
    text: str = ""
    operands: list[AsmOperand] = field(default_factory=list)
    modifiers: Modifiers = field(default_factory=dict)  # a lowering pops those that it honours
    steps: list[Step] = field(default_factory=list)
    mask: int = EXEC  # the lanes that the instruction writes
    rows: int = TEMPORARIES  # how many the vector file needs
    uses: list[Use] = field(default_factory=list)
    queue: int = -1  # that of a load which writes its result after those that came before it
    assumed: bool = False  # The last bit of its result has not been measured.
    _free_row: int = 0
    _free_scalar: int = SCALAR_TEMPORARIES

    @property
    def isa(self) -> InstructionSet:
        """The details of the GPU's instruction set."""
        return isa_of(self.gpu)

    def emit(self, handler: Handler, **fields: int) -> None:
        """Append a step."""
        as_int64 = {name: (int(value) + 2**63) % 2**64 - 2**63 for name, value in fields.items()}
        self.steps.append(Step(handler, **as_int64))

    def temporary(self, count: int = 1) -> int:
        """The first of `count` rows that are free until the instruction ends."""
        self._free_row += count
        if self._free_row > TEMPORARIES:
            raise Unsupported("an instruction with so many operands")
        return self._free_row - count

    def scalar_temporary(self) -> int:
        """A scalar pair that is free until the instruction ends."""
        self._free_scalar += 2
        if self._free_scalar > SCALARS:
            raise Unsupported("an instruction with so many operands")
        return self._free_scalar - 2

    def register(self, operand: AsmOperand, slot: int | None, count: int = 1) -> int:
        """The first of `count` rows that an operand names. `slot` picks the bank that s_set_vgpr_msb gives it."""
        if operand.kind == "row":
            return operand.index
        if operand.kind != "v" or operand.count < count:
            raise Unsupported("this kind of operand")
        first = TEMPORARIES + operand.index + (0 if slot is None else 256 * (self.banks >> 2 * slot & 3))
        self.rows = max(self.rows, first + operand.count)
        self.uses.append(Use(SCALARS + first, operand.count, _halves(operand.half), slot == DST))
        return first

    def scalar(self, operand: AsmOperand, bits: int = 32) -> int:
        """A scalar register that holds the operand."""
        if operand.kind == "constant":
            return self.scalar_constant(operand.value(bits))
        if operand.kind == "v" or operand.neg or operand.abs:
            raise Unsupported("this kind of operand")
        return ZERO if operand.kind == "none" else self._used_scalar(operand)

    def _used_scalar(self, operand: AsmOperand) -> int:
        self.uses.append(Use(operand.index, operand.count))
        return operand.index

    def scalar_constant(self, value: int) -> int:
        """A scalar pair that holds this value."""
        if value in (0, -1):
            return ALL if value else ZERO
        register = self.scalar_temporary()
        self.emit(scalar.constant, d=register, x=value, y=2)
        return register

    def scalar_result(self, operand: AsmOperand) -> int:
        """The scalar register that a destination names."""
        if operand.kind not in ("s", "none"):
            raise Unsupported("this kind of operand")
        return SINK if operand.kind == "none" else self._used_scalar(operand)

    def into_temporary(self, handler: Handler, **fields: int) -> int:
        """Append a step that writes one row, and return that row."""
        row = self.temporary()
        self.emit(handler, d=row, **fields)
        return row

    def constant(self, value: int) -> int:
        """A row with this value in every lane."""
        return self.into_temporary(lanes.broadcast, a=ZERO, x=value & M32)

    def by_lane(self, values: ArrayLike) -> int:
        """A row with a constant for each lane."""
        return self.into_temporary(lanes.fill, x=table(np.asarray(values) & M32, np.uint32))

    def flags(self, mask: int) -> int:
        """A row with each lane's bit of a scalar pair."""
        return self.into_temporary(lanes.spread, a=mask)

    def words(self, operand: AsmOperand, slot: int | None, bits: int = 32, is_float: bool = False) -> int:
        """A row that holds the operand, or two for 64 bits. No modifier is applied."""
        count = 2 if bits == 64 else 1
        if operand.kind in ("v", "row"):
            return self.register(operand, slot, count)
        first = self.temporary(count)
        for word in range(count):
            if operand.kind == "s":
                self.emit(lanes.broadcast, d=first + word, a=self._used_scalar(operand.part(word)))
            else:
                self.emit(lanes.broadcast, d=first + word, a=ZERO, x=operand.value(bits, is_float) >> 32 * word & M32)
        return first

    def with_signs(self, row: int, operand: AsmOperand, kind: LaneType) -> int:
        """A row with the operand's abs and neg applied."""
        if not (operand.abs or operand.neg):
            return row
        wide = int(kind.bits == 64)
        sign = 1 << (kind.bits - 1) % 32
        out = self.temporary(1 + wide)
        if wide:
            self.compute("mov_b32", row, into=out)
        if operand.neg:
            self.compute("or_b32" if operand.abs else "xor_b32", row + wide, self.constant(sign), into=out + wide)
        else:
            self.compute("and_b32", row + wide, self.constant(~sign), into=out + wide)
        return out

    def compute(self, name: str, *sources: int, into: int | None = None, mask: int = ALL) -> int:
        """A lanewise operation on rows: by default on every lane, into a temporary."""
        chosen = operation(name)
        if len(sources) != len(chosen.sources):
            raise Unsupported("this form of the opcode")
        into = self.temporary(2 if chosen.result.bits == 64 else 1) if into is None else into
        self.assumed |= name in floats.ASSUMED
        self.emit(chosen.handler, d=into, mask=mask, **dict(zip("abc", sources, strict=False)))
        return into

    def write(self, destination: AsmOperand, name: str, *sources: int) -> None:
        """Compute the instruction's result into its destination, in the lanes that it writes."""
        row = self.register(destination, DST, 2 if operation(name).result.bits == 64 else 1)
        self.compute(name, *sources, into=row, mask=self.mask)

    def extract(self, row: int, low: int, width: int, signed: bool = False) -> int:
        """A row with `width` bits of another, from bit `low` up."""
        return self.compute("bfe_i32" if signed else "bfe_u32", row, self.constant(low), self.constant(width))

    def insert(self, destination: AsmOperand, row: int, low: int, width: int, keep: bool = True) -> None:
        """Write a row into a bit field of the destination. The register's other bits are kept, or cleared."""
        moved = self.compute("lshlrev_b32", self.constant(low), row) if low else row
        rest = self.register(destination, DST) if keep else self.constant(0)
        self.write(destination, "bfi_b32", self.constant((1 << width) - 1 << low), moved, rest)

    def issue(self, queue: int, result: AsmOperand | None = None, half: int | None = None, flat: bool = False) -> None:
        """End a memory instruction: it joins a queue, and its result is not ready until that has been waited for."""
        if result is None or result.kind == "none":
            self.emit(waits.issue, x=queue, z=flat)
        elif queue == SCALAR_LOADS:
            self.emit(waits.issue, x=queue, d=result.index, y=result.count, c=_halves(None))
        else:
            first = SCALARS + self.register(result, DST)
            halves = _halves(half if self.isa.d16_keeps_other_half else None)
            self.emit(waits.issue, x=queue, z=flat, d=first, y=result.count, c=halves, mask=EXEC)
            self.uses = [use._replace(halves=halves) if use.is_result else use for use in self.uses]
            if queue != VECTOR_LOADS or self.isa.loads_write_in_order:
                self.queue = queue


def _halves(half: int | None) -> int:
    return 3 if half is None else 1 << half


Lowering = Callable[..., None]  # (builder, the groups of its pattern)
LOWERINGS: dict[str, Lowering] = {}  # by a pattern of the gfx9 name. The first that matches is taken


def lowers(pattern: str) -> Callable[[Lowering], Lowering]:
    """A decorator that enters a function in LOWERINGS. No two files may have patterns that match one name."""
    return partial(LOWERINGS.setdefault, pattern)
