"""A kernel of our own with a dQ-like tail, for AMD and NVIDIA GPUs, and the memory that it runs on."""

import struct
from dataclasses import dataclass

import numpy as np

from fmha_ref.atomics.layout import Layout, Role
from fmha_ref.atomics.memory import Memory
from fmha_ref.gpu.compiler import compile_cuda, compile_kernel
from fmha_ref.problem.placement import Placement

TILE, COLUMNS = 32, 64
# Workgroup x takes 32 rows. Those past `rows` load zeros; `added` and `stored` bound the two kinds of write.
SOURCE = """
extern "C" __global__ void accumulate(const float* q, float* dq_acc, float* dq,
                                      int rows, int added, int stored, int spin) {
    for (int row = 32 * blockIdx.x; row < 32 * blockIdx.x + 32; ++row) {
        const float value = row < rows ? q[64 * row + threadIdx.x] : 0.0f;
        if (row < added) ADD(dq_acc + 64 * row + threadIdx.x, value);
        if (row < stored) dq[64 * row + threadIdx.x] = value;
    }
    while (spin && *(volatile float*)q == *(volatile float*)q) {}
}
"""


def image_for(arch):
    if arch.startswith("sm"):
        return compile_cuda(SOURCE.replace("ADD", "atomicAdd"), arch)
    return compile_kernel(SOURCE.replace("ADD", "__builtin_amdgcn_global_atomic_fadd_f32"), arch).read_bytes()


def memory_for(rows, placement=None):
    roles = {"q": Role.INPUT, "dq_acc": Role.ZEROED, "dq": Role.OUTPUT}
    shape = ("row", "column"), (rows, COLUMNS), (COLUMNS, 1)
    layouts = [Layout(name, np.dtype(np.float32), role, *shape) for name, role in roles.items()]
    memory = Memory(layouts, placement or Placement())
    memory["q"].array[...] = np.random.default_rng(0).standard_normal((rows, COLUMNS))
    return memory


@dataclass(frozen=True)
class Accumulate:
    image: bytes
    rows: int
    added: int
    stored: int
    dq_offset: int = 0  # bytes
    spin: bool = False
    stage, kernel, block, lds = "dq_dk_dv", "accumulate", (COLUMNS, 1, 1), 0

    @property
    def grid(self):
        return -(-self.rows // TILE), 1, 1

    def arguments(self, bases):
        pointers = bases["q"], bases["dq_acc"], bases["dq"] + self.dq_offset
        return struct.pack("<3Q4i", *pointers, self.rows, self.added, self.stored, self.spin)
