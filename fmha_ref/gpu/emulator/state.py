"""The machine's state, as records that Python and compiled code share. A field named for a buffer is its address."""

import numpy as np

LANES = 64  # a wave32 keeps the upper lanes off
ROW_BYTES = 4 * LANES
POISON = 0x7FFF7FFF  # a NaN as float32, bf16 and fp16
M32 = 0xFFFFFFFF

# Scalar registers: the hardware's, then the emulator's own. Each of those is a pair.
VCC, TTMP, M0, EXEC = 106, 108, 124, 126
SCC, ZERO, ALL, VALID, SINK, SCALAR_TEMPORARIES = 128, 130, 132, 134, 136, 152
SCALARS = 176
# Rows of the vector file: the temporaries of one instruction, then the hardware's registers.
TEMPORARIES = 48

# What a step returns. From BLOCKED on, the step has had no effect, and runs again when the wave resumes.
CONTINUE, SIGNALLED, ENDED, BLOCKED, UNMAPPED, NEEDS_TURN, TRAPPED = range(7)
FINISHED, DEADLOCKED, OUT_OF_TIME = range(7, 10)  # what the core adds
# Why a step trapped.
NOT_DECODED, FLOAT_MODE, BUFFER_KIND, MISALIGNED_ATOMIC, OUTSIDE_SCRATCH, WILD_JUMP, TENSOR_KIND = range(7)

LOAD, STORE, ATOMIC, STOPPED = 0, 1, 2, 4  # an access's kind; STOPPED is added if a buffer bound stopped it
READ, PENDING, WRITTEN = 1, 2, 4  # what a workgroup did to a region
MAX_REGIONS, MAX_RACES, MAX_ACCESSES, MAX_WRITES, MAX_SAMPLES = 4096, 64, 1 << 18, 1 << 18, 1 << 14


def _record(integers: str, *others: tuple) -> np.dtype:
    return np.dtype([(name, np.int64) for name in integers.split()] + list(others), align=True)


# d, a, b and c are rows or scalar registers; `mask` is the scalar pair that says which lanes are written.
STEP = _record("handler d a b c x y z mask instruction last")
WAVE = _record(
    "pc number ended signals waits mode vectors scratch origin passes adding pass_load",
    ("flush_limit", np.float32),
    ("s", np.uint32, SCALARS),
    ("address", np.int64, LANES),  # of the access under way
    ("kept", np.int64, LANES),  # its bytes that are in range
)
GROUP = _record(
    "turn current executed deadline arrived trap wanted exclusive"
    " lds lds_bytes shadow scratch_bytes regions recent pass_low pass_high"
    " accesses access_count writes write_count samples sample_count races race_count",
    ("atomic_limit", np.float32),
    ("touched", np.uint8, MAX_REGIONS),
)
REGION = _record("low high host")  # simulated addresses [low, high), backed from `host` on
ACCESS = _record("address origin", ("size", np.int32), ("instruction", np.int32), ("kind", np.int32))
WRITE = _record("host", ("size", np.int16), ("operation", np.int16), ("passes", np.int32), ("data", np.uint8, 16))
SAMPLE = _record("instruction wave operand register exec", ("values", np.uint32, LANES))
RACE = _record("instruction other wave other_wave address count")
# Who has read, or written, an LDS word since a barrier: 16 wave bits for each byte, and the last two waves' marks.
TOUCH = _record("waves", ("signals", np.int32), ("last", np.int32), ("other", np.int32))
