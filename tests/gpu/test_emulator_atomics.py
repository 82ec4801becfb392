"""gfx11's tail atomics on a small kernel of our own: through a raw pointer, and through a buffer."""

import struct

import numpy as np
import pytest

from fmha_ref.arith.gpus import GPUS
from fmha_ref.atomics.owners import Owners
from fmha_ref.gpu.emulator.device import run_plan
from fmha_ref.gpu.emulator.settings import EmulatorSettings
from fmha_ref.gpu.plan import KernelLaunch, Plan
from fmha_ref.gpu.probes.buffers import descriptor
from tests.gpu.emulator_support import compile_hip
from tests.gpu.small_kernels import COLUMNS, TILE, memory_for
from tests.support import assert_same_bits

pytestmark = [pytest.mark.kernels, pytest.mark.parametrize("arch", ["gfx1100", "gfx90a"])]
ROWS, PADDED, KEY_TILES = 40, 2 * TILE, 2
ROW_BYTES = 4 * COLUMNS
TAIL = (PADDED - ROWS) * COLUMNS * KEY_TILES
# Each workgroup is a key tile, and adds whole tiles of rows. `sharing` lanes add to the same word.
SOURCE = """
template <bool raw>
FMHA_INTRINSIC void add_tiles(const float* q, float* dq_acc, float* dq, int rows, int padded, int sharing) {
    for (int row = 0; row < padded; ++row) {
        const int own = 64 * row + threadIdx.x, shared = own - own % sharing;
        const float value = row < rows ? q[own] : 0.0f;
        if (raw) atomicAdd(dq_acc + shared, value);
        else __builtin_amdgcn_raw_ptr_buffer_atomic_fadd_f32(value, BUFFER, 4 * shared, 0, 0);
        if (row < rows) dq[own] = value;
    }
}
#define KERNEL(name, raw) extern "C" __global__ void name(float* q, float* acc, float* dq, int r, int p, int s) { \\
    add_tiles<raw>(q, acc, dq, r, p, s); }
KERNEL(raw, true)
KERNEL(buffer, false)
"""


def run(arch, kernel, memory, sharing=1):
    code = compile_hip(arch, SOURCE.replace("BUFFER", descriptor(GPUS[arch], "dq_acc", "256 * rows")))

    def pack(bases):
        return struct.pack("<3Q3i", bases["q"], bases["dq_acc"], bases["dq"], ROWS, PADDED, sharing)

    grid, block = (KEY_TILES, 1, 1), (COLUMNS, 1, 1)
    launch = KernelLaunch(stage="dq_dk_dv", code=code, kernel=kernel, grid=grid, block=block, pack=pack)
    return run_plan(Plan(memory, (launch,), Owners()), EmulatorSettings(threads=2)).report


def test_a_buffer_drops_the_tail(arch):
    memory = memory_for(ROWS)
    report = run(arch, "buffer", memory)
    assert (report.faults, report.count("dropped", "dq_acc")) == ((), TAIL)
    assert_same_bits(memory["dq_acc"].array, KEY_TILES * memory["q"].array)


@pytest.mark.parametrize("sharing", [1, 4])
def test_a_swap_loop_strays_once_for_each_add_however_often_it_tries(arch, sharing):
    memory = memory_for(ROWS)
    q = memory["q"].array
    q[...] = np.rint(8 * q)  # so that the order of the adds does not matter
    (fault,) = run(arch, "raw", memory, sharing).faults
    assert (fault.kind, fault.tensor, fault.count) == ("out_of_bounds_write", "dq_acc", TAIL)
    assert (fault.ranges[0][0], fault.ranges[-1][1]) == (ROWS * ROW_BYTES, PADDED * ROW_BYTES - 4 * (sharing - 1))
    assert "global_atomic_cmpswap" in fault.instruction
    assert np.array_equal(memory["dq_acc"].array[:, ::sharing], KEY_TILES * q.reshape(ROWS, -1, sharing).sum(-1))


def test_a_stray_load_that_is_part_of_no_swap_is_reported(arch):
    memory = memory_for(ROWS - 1)
    report = run(arch, "raw", memory)
    assert report.count("out_of_bounds_read", "q") == COLUMNS * KEY_TILES
    assert not report.count("out_of_bounds_read", "dq_acc")
