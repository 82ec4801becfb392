"""HIP kernels against numpy. The compiler picks the instructions, so it checks our reading of each."""

import numpy as np
import pytest

from fmha_ref.gpu.emulator.errors import KernelFault
from tests.gpu.emulator_support import ARCHS, compile_hip, run
from tests.support import assert_same_bits

pytestmark = pytest.mark.kernels
COUNT = 256
U32, I32, U64, F32, F64 = np.uint32, np.int32, np.uint64, np.float32, np.float64

# C++ of the words a, b, c, as ints i, j and as floats x, y; and numpy's word for it.
INTEGERS = {
    "a / (b | 1)": lambda a, b, c: a // (b | 1),
    "a % ((b >> 20) | 1)": lambda a, b, c: a % (b >> 20 | 1),
    "i / ((j >> 12) | 3)": lambda a, b, c: np.trunc(a.view(I32) / (b.view(I32) >> 12 | 3)).astype(I32),
    "(long(a) * b + (long(c) << 17)) >> 24": lambda a, b, c: a.astype(U64) * b + (c.astype(U64) << 17) >> 24,
    "(long(i) * j) >> 32": lambda a, b, c: a.view(I32).astype(np.int64) * b.view(I32) >> 32,
    "(a << (b & 31)) | (c >> 7)": lambda a, b, c: a << (b & 31) | c >> 7,
    "(a & b) ^ (~c & (a | c << 1))": lambda a, b, c: (a & b) ^ (~c & (a | c << 1)),
    "i < j ? min(a, c) : max(i >> 3, j)": lambda a, b, c: np.where(
        a.view(I32) < b.view(I32), np.minimum(a, c), np.maximum(a.view(I32) >> 3, b.view(I32)).view(U32)
    ),
    "__builtin_bswap32(a) + __builtin_popcount(b)": lambda a, b, c: a.byteswap() + np.bitwise_count(b),
    "ushort(ushort(a) * ushort(b >> 16)) + (signed char)(c >> 8)": lambda a, b, c: (
        (a * (b >> 16) & 0xFFFF) + (c >> 8).astype(np.int8).astype(U32)
    ),
    "a > b ? a - b : 0": lambda a, b, c: np.where(a > b, a - b, 0),
    "(ulong(a) << 32 | b) < (ulong(a & ~1) << 32 | c)": lambda a, b, c: (a & 1 == 0) & (b < c),
}
FLOATS = {
    "x / y": lambda x, y: x / y,
    "float(double(x) / y)": lambda x, y: (x.astype(F64) / y).astype(F32),
    "x + y": lambda x, y: x + y,
    "-__builtin_fabsf(x) * y": lambda x, y: -abs(x) * y,
    "__builtin_fmaxf(x, y)": lambda x, y: np.fmax(x, y),
    "float(_Float16(x))": lambda x, y: x.astype(np.float16).astype(F32),
    "x >= y ? __builtin_truncf(x) : __builtin_rintf(y)": lambda x, y: np.where(x >= y, np.trunc(x), np.rint(y)),
    "__builtin_isfinite(x) ? 1.f : 2.f": lambda x, y: np.where(np.isfinite(x), F32(1), F32(2)),
}
SOURCE = """
using ulong = unsigned long;
#define min(p, q) ((p) < (q) ? (p) : (q))
#define max(p, q) ((p) > (q) ? (p) : (q))
extern "C" __global__ void expressions(const uint32_t* in, uint32_t* words, float* floats) {{
    const int t = blockIdx.x * blockDim.x + threadIdx.x;
    const uint32_t a = in[t], b = in[t + {count}], c = in[t + 2 * {count}];
    const int i = a, j = b;
    const float x = __builtin_bit_cast(float, a), y = __builtin_bit_cast(float, b);
    {statements}
}}
extern "C" __global__ void divergent(const uint32_t* in, uint32_t* out) {{
    __shared__ uint16_t shared[100];
    uint32_t history[100];
    uint32_t n = in[threadIdx.x] % 25 + 1, steps = 0;
    for (; n != 1; n = n & 1 ? 3 * n + 1 : n / 2) history[steps++] = n;
    shared[threadIdx.x] = steps ? steps + history[steps - 1] : 0;
    __syncthreads();
    out[threadIdx.x] = shared[99 - threadIdx.x] + gridDim.x;
}}
"""


@pytest.fixture(params=ARCHS, scope="module")
def code(request):
    statements = [f"words[t + {n * COUNT}] = {text};" for n, text in enumerate(INTEGERS)]
    statements += [f"floats[t + {n * COUNT}] = {text};" for n, text in enumerate(FLOATS)]
    return compile_hip(request.param, SOURCE.format(count=COUNT, statements="\n".join(statements)))


def test_expressions_equal_numpy(code):
    inputs = np.random.default_rng(0).integers(0, 2**32, (3, COUNT), U32)
    edges = np.array([0, 1, 0x7FFFFF, 0x800000, 0x3F800000, 0x7F7FFFFF, 0x7F800000, 0xFFC00000, 0xFE800001], U32)
    inputs[0, :81], inputs[1, :81] = edges.repeat(9), np.tile(edges, 9)
    inputs[:2, 81:160] = np.random.default_rng(1).normal(0, 50, (2, 79)).astype(F32).view(U32)
    words, floats = np.zeros((len(INTEGERS), COUNT), U32), np.zeros((len(FLOATS), COUNT), F32)
    run(code, inputs, words, floats, grid=2, threads=COUNT // 2, kernel="expressions")
    for got, (text, expected) in zip(words, INTEGERS.items(), strict=True):
        assert_same_bits(got, expected(*inputs).astype(U32), text)
    with np.errstate(all="ignore"):
        for got, (text, expected) in zip(floats, FLOATS.items(), strict=True):
            np.testing.assert_array_equal(got, expected(*inputs[:2].view(F32)), text)


def test_divergent_loops_scratch_and_a_partial_wave(code):
    def steps(n):
        return 0 if n == 1 else 1 + steps(3 * n + 1 if n & 1 else n // 2)

    inputs, out = np.arange(100, dtype=U32), np.zeros(100, U32)
    result = run(code, inputs, out, grid=3, threads=100, kernel="divergent")
    expected = [count and count + 2 for count in (steps(n % 25 + 1) for n in range(100))]  # each path ends 2, 1
    assert out.tolist() == [value + 3 for value in expected[::-1]]
    assert not result.hazards


def test_gfx90a_s_descriptor_does_not_reach_past_the_lane_s_scratch_memory():
    source = """extern "C" __global__ void poke(uint32_t* at) {
        uint32_t own[200];
        own[at[0]] = at[2];
        at[2] = own[at[1]] + 1;
    }"""
    code = compile_hip("gfx90a", source)
    last = np.array([199, 199, 6], U32)
    run(code, last)
    assert last[2] == 7
    with pytest.raises(KernelFault, match=r"buffer_store_dword.*scratch"):
        run(code, np.array([256, 0, 6], U32))
