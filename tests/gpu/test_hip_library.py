"""HIP source in the ordinary style, against numpy on every instruction set."""

import math

import ml_dtypes
import numpy as np
import pytest

import fmha_ref
from fmha_ref.arith.gpus import GPUS
from fmha_ref.gpu.compiler import compile_users_source
from tests.gpu.emulator_support import ARCHS, needs_decoder

pytestmark = pytest.mark.kernels
THREADS = 128
T = np.arange(THREADS)
F16, BF16, F32 = np.float16, ml_dtypes.bfloat16, np.float32

# C++ of the float x in (-4, 4), the positive y, and the thread t; and numpy's word for it, given the wave's size.
EXACT = {
    "__hadd(__float2half(x), __float2half(y))": lambda x, y, w: x.astype(F16) + y.astype(F16),
    "__hfma(x, y, __float2half(x))": lambda x, y, w: (x.astype(F16) * (y.astype(F16).astype(np.float64) + 1)).astype(
        F16
    ),
    "__high2float(__hmul2(__floats2half2_rn(y, x), __float2half2_rn(y)))": lambda x, y, w: (
        x.astype(F16) * y.astype(F16)
    ),
    "__bfloat162float(__float2bfloat16(x))": lambda x, y, w: x.astype(BF16),
    "hip_bfloat16(x) * hip_bfloat16(y)": lambda x, y, w: x.astype(BF16) * y.astype(BF16),
    "half(x) < half(y)": lambda x, y, w: x.astype(F16) < y.astype(F16),
    "half(short(t - 70))": lambda x, y, w: T - 70,
    "(make_float4(x, y, 1, 2) * 2.0f + make_float4(1, 1, 1, 1)).y": lambda x, y, w: 2 * y + 1,
    "sqrtf(y)": lambda x, y, w: np.sqrt(y),
    "fmaxf(floorf(x), roundf(-y))": lambda x, y, w: np.maximum(np.floor(x), -np.floor(y + F32(0.5))),
    "max(double(x), double(y)) + min(t, 5)": lambda x, y, w: np.maximum(x, y).astype(np.float64) + np.minimum(T, 5),
    "__clz(t) + __ffs(t) + __popc(t)": lambda x, y, w: [
        32 - t.bit_length() + (t & -t).bit_length() + t.bit_count() for t in range(THREADS)
    ],
    "(long long)(x * 1e12f) / 1000003": lambda x, y, w: np.trunc((x * F32(1e12)).astype(np.float64) / 1000003),
    "__shfl_xor(x, 5)": lambda x, y, w: x[T ^ 5],
    "__shfl_down(x, 3, 16)": lambda x, y, w: x[np.where(T % 16 < 13, T + 3, T)],
    "__shfl_up(double(x), 1)": lambda x, y, w: x[np.where(T % w, T - 1, T)],
    "__shfl(t, 2)": lambda x, y, w: T // w * w + 2,
    "__popcll(__ballot(x > 0))": lambda x, y, w: (x > 0).reshape(-1, w).sum(1).repeat(w),
    "__syncthreads_count(x > 0) + warpSize": lambda x, y, w: np.full(THREADS, (x > 0).sum() + w),
    "triple(table[t % 4])": lambda x, y, w: 3 * (T % 4 + 1),
    "picked(x, blockDim.x % 7 + 3)": lambda x, y, w: x * 5,
}
CLOSE = {
    **{f"{name}f(x)": getattr(np, name) for name in ("exp", "exp2", "expm1", "sin", "cos", "tan", "tanh", "cosh")},
    "logf(x * x) + log2f(x * x)": lambda x: np.log(x * x) + np.log2(x * x),
    "log10f(x * x) + log1pf(x * x)": lambda x: np.log10(x * x) + np.log1p(x * x),
    "erff(x)": np.vectorize(math.erf),
    "powf(x, 3) + pow(2.5, double(x))": lambda x: x**3 + 2.5**x,
    "rsqrtf(x * x) + sqrt(double(x * x))": lambda x: 1 / abs(x) + abs(x),
    "__expf(x) + __sinf(x) + __frsqrt_rn(x * x)": lambda x: np.exp(x) + np.sin(x) + 1 / abs(x),
    "std::tanh(x) + std::exp(x) + std::abs(x)": lambda x: np.tanh(x) + np.exp(x) + abs(x),
}
SOURCE = """#include <hip/hip_runtime.h>
#include <hip/hip_fp16.h>
#include <hip/hip_bf16.h>
#include <iostream>
#include <vector>

__constant__ float table[4] = {1, 2, 3, 4};
__device__ __noinline__ float triple(float x) { return 3 * x; }
__device__ float picked(float x, int n) {
    float multiples[16];
    for (int i = 0; i < 16; ++i) multiples[i] = x * i;
    multiples[n + 1] = 0;
    return multiples[n];
}

__global__ void __launch_bounds__(128) expressions(const float* __restrict__ xs, const float* ys, float* out) {
    const int t = threadIdx.x;
    const float x = xs[t], y = ys[t];
    STATEMENTS
}

__global__ void atomics(float* f, double* d, int* i, unsigned long long* q, half* h, const float* xs) {
    __shared__ int counts[4];
    volatile __shared__ float sum[2];
    const int t = threadIdx.x;
    if (t < 4) counts[t] = sum[t & 1] = 0;
    __syncthreads();
    atomicAdd(&counts[t & 3], t);
    atomicAdd((float*)sum, 0.5f);
    __syncthreads();
    if (t < 4) i[t] = counts[t] + sum[0];
    atomicAdd(f, 1.0f), atomicMax(f + 1, xs[t]), unsafeAtomicAdd(f + 2, 2.0f);
    atomicAdd(d, 0.25), atomicMin(d + 1, double(xs[t]));
    atomicMin(i + 4, -t), atomicOr(i + 5, 1 << t % 20), atomicInc((unsigned*)i + 6, 99), atomicSub(i + 7, 2);
    atomicAdd(q, 1ull << 33), atomicMax(q + 1, 1ull * t << 40);
    atomicAdd(h + (t & 1), __float2half(1)), atomicAdd((half2*)h + 1, __floats2half2_rn(1, 2));
}

int main() {
    std::vector<float> host(128);
    float* device;
    if (hipMalloc(&device, 512) != hipSuccess) std::cerr << "no memory" << std::endl;
    hipMemcpy(device, host.data(), 512, hipMemcpyHostToDevice);
    expressions<<<1, 128>>>(device, device, device);
    hipLaunchKernelGGL(expressions, dim3(1), dim3(128), 0, 0, device, device, device);
    printf("%d", hipDeviceSynchronize());
}
""".replace("STATEMENTS", "\n".join(f"out[t + {n * THREADS}] = {text};" for n, text in enumerate([*EXACT, *CLOSE])))
X, Y = np.random.default_rng(0).uniform([[-4], [0.1]], 4, (2, THREADS)).astype(F32)
BUILDS = [*((arch, ()) for arch in ARCHS), *((arch, ("-O0",)) for arch in ("gfx90a", "gfx942", "gfx1201", "gfx1250"))]


@pytest.fixture(params=BUILDS, ids=lambda build: " ".join([build[0], *build[1]]), scope="module")
def code(request):
    arch, flags = request.param
    needs_decoder(arch)
    return compile_users_source(SOURCE, arch, flags)


def test_expressions(code):
    out = np.zeros((len(EXACT) + len(CLOSE), THREADS), F32)
    run = fmha_ref.launch(code, symbol="expressions", grid=1, block=THREADS, args=[X, Y, fmha_ref.Out(out)])
    assert not run.memory.faults, str(run)
    assert "v_sin_f32" in run.assumed
    for got, (text, expected) in zip(out, EXACT.items(), strict=False):
        np.testing.assert_array_equal(got, np.asarray(expected(X, Y, GPUS[run.arch].wave_size)).astype(F32), text)
    for got, (text, expected) in zip(out[len(EXACT) :], CLOSE.items(), strict=True):
        np.testing.assert_allclose(got, expected(X.astype(np.float64)), rtol=2e-6, atol=1e-6, err_msg=text)


def test_atomics(code):
    f, d, i, q, h = np.zeros(3, F32), np.zeros(2), np.zeros(8, np.int32), np.zeros(2, np.uint64), np.zeros(4, F16)
    run = fmha_ref.launch(code, symbol="atomics", grid=1, block=THREADS, args=[f, d, i, q, h, X])
    assert not run.memory.faults, str(run)
    assert (f.tolist(), d.tolist()) == ([128, X.max(), 256], [32, X.min()])
    assert i.tolist() == [*(T[n::4].sum() + 64 for n in range(4)), -127, 2**20 - 1, 28, -256]
    assert (q.tolist(), h.tolist()) == ([128 << 33, 127 << 40], [64, 64, 128, 256])
