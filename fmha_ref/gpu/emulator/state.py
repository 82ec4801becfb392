"""The machine's state, as numpy records that Python and compiled code share. A buffer appears as its address."""

from typing import Annotated

import numpy as np

LANES = 64  # a wave32 keeps the upper lanes off
ROW_BYTES = 4 * LANES  # a *row* is one vector register, with a word for each lane
POISON = 0x7FFF7FFF  # a NaN as float32, bf16 and fp16
M32 = 0xFFFFFFFF
SCRATCH_BASE = 0x7F00_E000_0000  # in the buffer descriptor through which gfx90a reaches its scratch memory

# Numbers of scalar registers. A *pair* is a register and the next, read as 64 bits. The hardware's come first.
VCC, TTMP, M0, EXEC = 106, 108, 124, 126
# The emulator adds pairs of its own: SCC, all zeros, all ones, the lanes that DPP leaves on, a place for results that
# nobody wants, and the temporaries of one instruction.
SCC, ZERO, ALL, VALID, SINK, SCALAR_TEMPORARIES = 128, 130, 132, 134, 136, 152
SCALARS = 176
TEMPORARIES = 48  # rows for the temporaries of one instruction. The hardware's registers follow them

# What a step returns. From BLOCKED on, the step has had no effect, and runs again when the wave resumes.
CONTINUE, SIGNALLED, ENDED, BLOCKED, UNMAPPED, NEEDS_TURN, TRAPPED = range(7)
FINISHED, DEADLOCKED, OUT_OF_TIME = range(7, 10)  # what `core.run` can return besides
# Why a step trapped.
NOT_DECODED, FLOAT_MODE, BUFFER_KIND, MISALIGNED_ATOMIC, OUTSIDE_SCRATCH, WILD_JUMP, TENSOR_KIND, HALVES_DIFFER = range(
    8
)

LOAD, STORE, ATOMIC, STOPPED = 0, 1, 2, 4  # an access's kind; STOPPED is added if a buffer bound stopped it
READ, PENDING, WRITTEN = 1, 2, 4  # what a workgroup did to a region; a PENDING write is still in its log
MAX_REGIONS = 4096
MAX_RACES = 64
MAX_SAMPLES = 1 << 14
MAX_ACCESSES = MAX_WRITES = 1 << 18


class StepArgs:
    """One step of a decoded instruction. Each handler's docstring says what it reads in which field."""

    handler: int  # the address of its code
    d: int  # the destination: a row or a scalar register
    a: int  # the sources, likewise
    b: int
    c: int
    x: int  # constants
    y: int
    z: int
    mask: int  # the scalar pair that says which lanes are written
    instruction: int  # the index of its instruction
    last: int  # 1 if it ends that instruction


class WaveState:
    """One wave's registers and counters."""

    pc: int  # the index of its next step
    number: int  # within the workgroup
    ended: int
    signals: int  # how many barriers it has reached
    waits: int  # and how many it has passed
    mode: int  # the MODE register
    vectors: int  # its rows
    scratch: int
    origin: int  # the base address of the access under way
    private: int  # 1 if that access is to scratch memory. `address` then holds addresses of the host
    passes: int  # how many passes it has finished; see `passes_on` in `machine.launch`
    adding: int  # 1 if it has made an atomic access in this pass
    pass_load: int  # 1 + the index of the instruction that starts a pass, once that is known
    ftz: np.float32  # for `flush_below`, as MODE has it
    s: Annotated[np.ndarray, np.uint32, SCALARS]  # its scalar registers
    address: Annotated[np.ndarray, np.int64, LANES]  # of each lane in the access under way
    kept: Annotated[np.ndarray, np.int64, LANES]  # how many of that lane's bytes are in range


class GroupState:
    """What the waves of one workgroup share."""

    turn: int  # how many instructions a wave runs before the next one goes on
    current: int  # the wave that is running
    executed: int  # instructions so far, counted once for each wave
    deadline: int  # the count at which `core.run` returns to Python
    arrived: int  # how many barriers every wave has reached
    trap: int  # the reason, after TRAPPED
    wanted: int  # the address, after UNMAPPED
    exclusive: int  # 1 once all earlier workgroups have committed their writes
    lds: int
    lds_bytes: int
    shadow: int  # two TOUCH records for each LDS word, or 0 if races are not checked
    scratch_bytes: int  # for each lane
    regions: int  # the table of REGION records
    recent: int  # the region of the last access
    pass_low: int  # the addresses of the buffer whose read starts a pass
    pass_high: int
    accesses: int  # the four logs, each with its number of entries
    access_count: int
    writes: int
    write_count: int
    samples: int
    sample_count: int
    races: int
    race_count: int
    atomic_ftz: np.float32  # for the inputs of a float32 atomic add
    touched: Annotated[np.ndarray, np.uint8, MAX_REGIONS]  # READ, PENDING and WRITTEN, for each region


def _dtype_of(fields_of: type) -> np.dtype:
    """The layout of one of the classes above, which serve only as types: steps receive elements of such arrays."""
    fields = []
    for name, kind in fields_of.__annotations__.items():
        element_and_length = getattr(kind, "__metadata__", [np.int64 if kind is int else kind])
        fields.append((name, *element_and_length))
    return np.dtype(fields, align=True)


def record(integers: str, *others: tuple) -> np.dtype:
    """A layout with an int64 for each name in `integers`, and then the other fields."""
    return np.dtype([(name, np.int64) for name in integers.split()] + list(others), align=True)


STEP, WAVE, GROUP = map(_dtype_of, (StepArgs, WaveState, GroupState))
REGION = record("low high host")  # simulated addresses [low, high), backed from `host` on
# The entries of the four logs.
ACCESS = record("address origin", ("size", np.int32), ("instruction", np.int32), ("kind", np.int32))
WRITE = record("host", ("size", np.int16), ("operation", np.int16), ("passes", np.int32), ("data", np.uint8, 16))
SAMPLE = record("instruction wave operand register exec", ("values", np.uint32, LANES))
RACE = record("instruction other wave other_wave address count")
# Who has read, or written, an LDS word since a barrier: 16 wave bits for each byte, and the last two waves' marks.
TOUCH = record("waves", ("signals", np.int32), ("last", np.int32), ("other", np.int32))
