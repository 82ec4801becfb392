"""The machine's state, as numpy records that Python and compiled code share. A buffer appears as its address."""

from typing import Annotated

import numpy as np

LANES = 64  # a wave32 keeps the upper lanes off
ROW_BYTES = 4 * LANES  # a *row* is one vector register, with a word for each lane
POISON = 0x7FFF7FFF  # a NaN as float32, bf16 and fp16
M32 = 0xFFFFFFFF
FP16_OVFL = 1 << 23  # the bit of MODE under which narrow floats saturate
MAX_WAVES = 32
LARGEST_FLAG = 8  # bytes. A wave that stores more in a row stores data, through which nobody synchronises

# The emulator's own mappings. They lie away from the addresses of a process, which kernels may find in their arrays.
CODE_BASE = 0x0800_0000_0000
ARGUMENTS_BASE = 0x0800_8000_0000
PACKET_BASE = 0x0800_C000_0000
HOSTCALL_BASE = 0x0800_D000_0000
SCRATCH_BASE = 0x0800_E000_0000  # in the buffer descriptor through which gfx90a reaches its scratch memory
# The apertures through which a flat address reaches LDS, and the lane's scratch memory.
SHARED_BASE = 1 << 48
PRIVATE_BASE = 2 << 48

# Numbers of scalar registers. A *pair* is a register and the next, read as 64 bits. The hardware's come first.
VCC, TTMP, M0, EXEC = 106, 108, 124, 126
# The emulator adds pairs of its own: SCC, all zeros, all ones, the lanes that DPP leaves on, a place for results that
# nobody wants, and the temporaries of one instruction.
SCC, ZERO, ALL, VALID, SINK, SCALAR_TEMPORARIES = 128, 130, 132, 134, 136, 160
IN_GLOBAL, IN_LDS, IN_SCRATCH = 152, 154, 156  # the lanes of a flat access that go to each kind of memory
SCALARS = 192
TEMPORARIES = 48  # rows for the temporaries of one instruction. The hardware's registers follow them
MAX_REGISTERS = SCALARS + TEMPORARIES + 1040  # where both kinds are counted together, row r is number SCALARS + r

# What a step returns. From BLOCKED on, the step has had no effect, and runs again when the wave resumes.
CONTINUE, SIGNALLED, ENDED, POLLING, BLOCKED, UNMAPPED, NEEDS_TURN, TRAPPED = range(8)
FINISHED, DEADLOCKED, OUT_OF_TIME = range(8, 11)  # what `core.run` can return besides
# Why a step trapped.
NOT_DECODED, FLOAT_MODE, BUFFER_KIND, MISALIGNED_ATOMIC, OUTSIDE_SCRATCH = range(5)
WILD_JUMP, TENSOR_KIND, HALVES_DIFFER, SCALES_DIFFER, TRAP_INSTRUCTION = range(5, 10)

# A wave's memory instructions join *queues*, and get *tickets* from 1 up. Those of one queue complete in order, except
# the scalar loads. A wait counter covers one or more queues.
VECTOR_LOADS, VECTOR_STORES, LDS_ACCESSES, SCALAR_LOADS, ASYNC_LOADS, ASYNC_STORES, TENSORS = range(7)
QUEUES = 8
CLOCKS = MAX_WAVES * QUEUES  # a *clock* is one queue of one wave: wave * QUEUES + queue
NEVER_PENDING = 2**31 - 1  # in place of the last complete ticket

# What a hazard is.
REGISTER_NOT_READY, LDS_NOT_READY, LDS_NOT_RETIRED, LDS_RACE, GLOBAL_RACE, LANES_COLLIDE = range(6)
LDS_STRAY_READ, LDS_STRAY_WRITE, LDS_UNWRITTEN, VARIABLE_STRAY_WRITE = range(6, 10)  # These involve one instruction.

LOAD, STORE, ATOMIC = range(3)  # an access's kind
STOPPED, UNWRITTEN = 4, 8  # added to it if a buffer bound stopped it, or if it read bytes that nothing had written
# How an access takes part in synchronisation. Two CONCURRENT ones do not race.
CONCURRENT, ACQUIRES, RELEASES = 1, 2, 4
READ, PENDING, WRITTEN = 1, 2, 4  # what a workgroup did to a region; a PENDING write is still in its log
MAX_REGIONS = 4096
MAX_INSTRUCTIONS = 1 << 18  # of a kernel
MAX_HAZARDS = MAX_SAMPLES = 1 << 14
MAX_ACCESSES = 1 << 18
MAX_DATA = 1 << 22  # bytes of stores that are held back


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
    first_address: int  # the flat address that its first lane loads, or 0
    anchor: int  # an address that it has read. With the next four, this shows whether it polls: see `regions.polls`
    trail: int
    last_trail: int
    laps: int
    reads: int
    marks: int  # a MARK for each register
    passes: int  # how many passes it has finished; see `passes_on` in `machine.launch`
    adding: int  # 1 if it has made an atomic access in this pass
    pass_load: int  # 1 + the index of the instruction that starts a pass, once that is known
    ftz: np.float32  # for `flush_below`, as MODE has it
    s: Annotated[np.ndarray, np.uint32, SCALARS]  # its scalar registers
    address: Annotated[np.ndarray, np.int64, LANES]  # of each lane in the access under way
    kept: Annotated[np.ndarray, np.int64, LANES]  # how many of that lane's bytes are in range
    issued: Annotated[np.ndarray, np.int32, QUEUES]  # the last ticket of each queue
    done: Annotated[np.ndarray, np.int32, QUEUES]  # and the last that it has waited for
    seen: Annotated[np.ndarray, np.int32, CLOCKS]  # the last ticket of each clock that is ordered before its next step
    marked: Annotated[np.ndarray, np.int64, MAX_REGISTERS // 64 + 1]  # a bit for each register that may await a load


class GroupState:
    """What the waves of one workgroup share."""

    turn: int  # how many instructions a wave runs before the next one goes on
    current: int  # the wave that is running
    executed: int  # instructions so far, counted once for each wave
    deadline: int  # the count at which `core.run` returns to Python
    arrived: int  # how many barriers every wave has reached
    trap: int  # the reason, after TRAPPED
    wanted: int  # the address, after UNMAPPED
    exclusive: int  # 1 while no other workgroup may commit its writes
    patience: int  # how often a wave may repeat its reads before the workgroup gives way to others
    spare_reads: int  # 1 if waves load values that they do not use: see `KernelLaunch.spare_reads`
    unwritten_lds: int  # as in `EmulatorSettings`
    wave_count: int
    lds: int
    lds_bytes: int  # as the hardware allocates them
    lds_asked: int  # as the launch asks for them
    shadow: int  # three stamps for each LDS word, or 0 if races are not checked
    scratch_bytes: int  # for each lane
    regions: int  # the table of REGION records
    recent: int  # the region of the last access
    pass_low: int  # the addresses of the buffer whose read starts a pass
    pass_high: int
    accesses: int  # the logs, each with its number of entries
    access_count: int
    data: int  # the bytes of the logged stores and atomics
    data_count: int
    early_reads: int  # the parts of accesses that were UNWRITTEN
    early_count: int
    samples: int
    sample_count: int
    hazards: int
    hazard_count: int
    newest_hazards: int  # for each instruction, an int32: 1 + the index of its newest hazard
    committed: int  # how many of the logged accesses have taken effect
    changes: int  # how many writes have changed global memory
    history: int  # the launch's HISTORY
    identity: int  # the SEGMENT that stands for this workgroup
    acquired: int  # the number of segments at its last acquire
    atomic_ftz: np.float32  # for the inputs of a float32 atomic add
    segments: Annotated[np.ndarray, np.int32, MAX_WAVES]  # the current SEGMENT of each wave, or 0
    # For the last four barriers and each clock: the last ticket that was issued before it, and that was waited for.
    issued_at: Annotated[np.ndarray, np.int32, 4 * CLOCKS]
    done_at: Annotated[np.ndarray, np.int32, 4 * CLOCKS]
    released: Annotated[np.ndarray, np.int32, CLOCKS]  # the tickets that an LDS atomic has made known
    touched: Annotated[np.ndarray, np.uint8, MAX_REGIONS]  # READ, PENDING and WRITTEN, for each region's storage


def _dtype_of(fields_of: type) -> np.dtype:
    """The layout of one of the classes above, which serve only as types: steps receive elements of such arrays."""
    fields = []
    for name, kind in fields_of.__annotations__.items():
        element_and_length = getattr(kind, "__metadata__", [np.int64 if kind is int else kind])
        fields.append((name, *element_and_length))
    return np.dtype(fields, align=True)


def record(longs: str, words: str = "", *others: tuple) -> np.dtype:
    """A layout with an int64 for each name in `longs`, an int32 for each in `words`, and then the other fields."""
    fields = [(name, np.int64) for name in longs.split()] + [(name, np.int32) for name in words.split()]
    return np.dtype(fields + list(others), align=True)


STEP, WAVE, GROUP = map(_dtype_of, (StepArgs, WaveState, GroupState))
# The simulated addresses [low, high), backed from `host` on. Regions over the same bytes have one `storage`: the index
# of the first. `written` has a flag for each byte, and `shadow` two stamps for each word. Either may be 0.
REGION = record("low high host storage written shadow")
# The last load into a register. One through a flat address also has a ticket in LDS_ACCESSES.
MARK = record("lanes address", "queue ticket lds_ticket halves instruction")
# What one wave of a workgroup, its `owner`, did between two barriers or releases. They are numbered in the order of
# time. The first of a workgroup stands for it: it has its place, and the number of segments at its last release.
SEGMENT = record("", "owner wave signals released x y z")
HISTORY = record("segments count")
# The entries of the logs.
ACCESS = record("address origin", "size instruction kind data operation unit order passes wave signals waits")
SAMPLE = record("instruction wave operand register exec", "", ("values", np.uint32, LANES))
HAZARD = record("address count", "kind instruction other wave other_wave other_owner next")
