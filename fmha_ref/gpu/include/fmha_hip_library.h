// What ordinary HIP kernels call, on top of fmha_hip.h. It is included before a user's own source.
//
// Functions that ROCm takes from its device library are built from the GPU's instructions here, so their last bits
// may differ from those of a ROCm build. To check those too, launch the code object that hipcc made.
#pragma once

#include <cfloat>
#include <climits>
#include <cstdlib>
#include <type_traits>

#define FMHA_ANYWHERE __host__ __device__ __forceinline__

#undef __launch_bounds__
#define FMHA_SECOND(first, second, ...) second
#define __launch_bounds__(threads, ...)                       \
    __attribute__((amdgpu_flat_work_group_size(1, threads), \
                   amdgpu_waves_per_eu(FMHA_SECOND(0, __VA_OPT__(__VA_ARGS__, ) 1))))
#define __noinline__ __attribute__((noinline))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __HIP_PLATFORM_AMD__ 1
#define hipThreadIdx_x threadIdx.x
#define hipThreadIdx_y threadIdx.y
#define hipThreadIdx_z threadIdx.z
#define hipBlockIdx_x blockIdx.x
#define hipBlockIdx_y blockIdx.y
#define hipBlockIdx_z blockIdx.z
#define hipBlockDim_x blockDim.x
#define hipBlockDim_y blockDim.y
#define hipBlockDim_z blockDim.z
#define hipGridDim_x gridDim.x
#define hipGridDim_y gridDim.y
#define hipGridDim_z gridDim.z
#define HIP_DYNAMIC_SHARED(type, name) extern __shared__ type name[];

constexpr __device__ int warpSize = __AMDGCN_WAVEFRONT_SIZE;

// Vector types

using uint = unsigned;
using uchar = unsigned char;
using ulong = unsigned long;

#define FMHA_PAIR(name, T)                      \
    struct alignas(2 * sizeof(T)) name##2 {     \
        T x, y;                                 \
    };                                          \
    FMHA_ANYWHERE name##2 make_##name##2(T x, T y) { return {x, y}; }
#define FMHA_TRIPLE(name, T) \
    struct name##3 {         \
        T x, y, z;           \
    };                       \
    FMHA_ANYWHERE name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }
#define FMHA_QUAD(name, T)                      \
    struct alignas(4 * sizeof(T)) name##4 {     \
        T x, y, z, w;                           \
    };                                          \
    FMHA_ANYWHERE name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
#define FMHA_VECTOR_OPERATOR(name, T, op)                                                                             \
    FMHA_ANYWHERE name##2 operator op(name##2 a, name##2 b) { return {(T)(a.x op b.x), (T)(a.y op b.y)}; }                \
    FMHA_ANYWHERE name##4 operator op(name##4 a, name##4 b) {                                                         \
        return {(T)(a.x op b.x), (T)(a.y op b.y), (T)(a.z op b.z), (T)(a.w op b.w)};                                  \
    }                                                                                                                 \
    FMHA_ANYWHERE name##2 operator op(name##2 a, T b) { return a op name##2 {b, b}; }                                 \
    FMHA_ANYWHERE name##4 operator op(name##4 a, T b) { return a op name##4 {b, b, b, b}; }                           \
    FMHA_ANYWHERE name##2 operator op(T a, name##2 b) { return name##2 {a, a} op b; }                                 \
    FMHA_ANYWHERE name##4 operator op(T a, name##4 b) { return name##4 {a, a, a, a} op b; }                           \
    template <class U> FMHA_ANYWHERE name##2 & operator op##=(name##2 & a, U b) { return a = a op b; }                \
    template <class U> FMHA_ANYWHERE name##4 & operator op##=(name##4 & a, U b) { return a = a op b; }
#define FMHA_VECTOR_OPERATORS(name, T)                                    \
    FMHA_VECTOR_OPERATOR(name, T, +) FMHA_VECTOR_OPERATOR(name, T, -)     \
    FMHA_VECTOR_OPERATOR(name, T, *) FMHA_VECTOR_OPERATOR(name, T, /)
#define FMHA_VECTORS(name, T) FMHA_PAIR(name, T) FMHA_TRIPLE(name, T) FMHA_QUAD(name, T) FMHA_VECTOR_OPERATORS(name, T)

FMHA_VECTORS(char, signed char)
FMHA_VECTORS(uchar, uchar)
FMHA_VECTORS(short, short)
FMHA_VECTORS(ushort, ushort)
FMHA_VECTORS(int, int)
FMHA_VECTORS(long, long)
FMHA_VECTORS(ulong, ulong)
FMHA_VECTORS(longlong, long long)
FMHA_VECTORS(ulonglong, unsigned long long)
FMHA_VECTORS(float, float)
FMHA_VECTORS(double, double)
FMHA_TRIPLE(uint, uint)
FMHA_VECTOR_OPERATORS(uint, uint)
FMHA_ANYWHERE uint4 make_uint4(uint x, uint y, uint z, uint w) { return {x, y, z, w}; }

// Bits

#define FMHA_BITS_AS(name, To, From) FMHA_ANYWHERE To name(From x) { return __builtin_bit_cast(To, x); }
FMHA_BITS_AS(__float_as_int, int, float)
FMHA_BITS_AS(__float_as_uint, uint, float)
FMHA_BITS_AS(__int_as_float, float, int)
FMHA_BITS_AS(__uint_as_float, float, uint)
FMHA_BITS_AS(__double_as_longlong, long long, double)
FMHA_BITS_AS(__longlong_as_double, double, long long)
FMHA_INTRINSIC int __popc(uint x) { return __builtin_popcount(x); }
FMHA_INTRINSIC int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
FMHA_INTRINSIC int __clzll(long long x) { return x == 0 ? 64 : __builtin_clzll(x); }
FMHA_INTRINSIC int __ffs(int x) { return __builtin_ffs(x); }
FMHA_INTRINSIC int __ffsll(long long x) { return __builtin_ffsll(x); }
FMHA_INTRINSIC uint __brev(uint x) { return __builtin_bitreverse32(x); }
FMHA_INTRINSIC int __mulhi(int a, int b) { return (int64_t{a} * b) >> 32; }
FMHA_INTRINSIC int __mul24(int a, int b) { return (a << 8 >> 8) * (b << 8 >> 8); }
FMHA_INTRINSIC void* memset(void* to, int byte, size_t bytes) { return __builtin_memset(to, byte, bytes); }
template <class T> FMHA_INTRINSIC T __ldg(const T* address) { return *address; }

#include "fmha_hip_math.h"
#include "fmha_hip_halves.h"
#include "fmha_hip_threads.h"

// Host code that may stand beside a kernel. It is parsed, and never runs.

hipError_t hipDeviceSynchronize(), hipDeviceReset(), hipSetDevice(int), hipGetDeviceCount(int*), hipMallocManaged(...),
    hipStreamCreate(...), hipStreamDestroy(...), hipMemcpyToSymbol(...), hipMemcpyFromSymbol(...);
#define HIP_KERNEL_NAME(...) __VA_ARGS__
#define HIP_SYMBOL(name) name
#define hipLaunchKernelGGL(kernel, grid, block, lds, stream, ...) kernel<<<grid, block, lds, stream>>>(__VA_ARGS__)
