// Stands in for HIP's headers, so that a kernel builds with a plain clang and no ROCm install.
//
// Only what the supported kernels execute has a body. The rest is declared so that their libraries' headers parse; a
// kernel that calls one of those functions fails to link, and so is never built wrongly.
#pragma once

#include <algorithm>
#include <array>
#include <cassert>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <sstream>
#include <stdexcept>
#include <string>

// Libraries choose their builtins and their bf16 type by this version.
#define HIP_VERSION_MAJOR 7
#define HIP_VERSION_MINOR 1
#define HIP_VERSION_PATCH 0
#define HIP_VERSION (HIP_VERSION_MAJOR * 10000000 + HIP_VERSION_MINOR * 100000 + HIP_VERSION_PATCH)

// ROCm's compiler defines this, and upstream's no longer does. The host half has 64 whatever the GPU.
#ifndef __AMDGCN_WAVEFRONT_SIZE
#if defined(__HIP_DEVICE_COMPILE__) && !defined(__GFX9__)
#define __AMDGCN_WAVEFRONT_SIZE 32
#else
#define __AMDGCN_WAVEFRONT_SIZE 64
#endif
#endif

#define __host__ __attribute__((host))
#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __constant__ __attribute__((constant))
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(threads, waves) \
    __attribute__((amdgpu_flat_work_group_size(1, threads), amdgpu_waves_per_eu(waves)))
#define FMHA_INTRINSIC __device__ __forceinline__

// Types

using ushort = unsigned short;

struct dim3 {
    uint32_t x, y, z;
    constexpr dim3(uint32_t x = 1, uint32_t y = 1, uint32_t z = 1) : x(x), y(y), z(z) {}
};
struct alignas(8) uint2 {
    uint32_t x, y;
};
struct alignas(16) uint4 {
    uint32_t x, y, z, w;
};
constexpr uint2 make_uint2(uint32_t x, uint32_t y) { return {x, y}; }

// threadIdx, blockIdx, blockDim and gridDim: each member is read from the hardware where it is used.

namespace fmha_hip {

enum class Source { thread_id, block_id, block_size, grid_size };

template <Source source>
struct Coordinates {
    static FMHA_INTRINSIC uint32_t hidden_block_count(int axis) {
        return ((const __attribute__((address_space(4))) uint32_t*)__builtin_amdgcn_implicitarg_ptr())[axis];
    }
#define FMHA_AXIS(axis, number)                                                                        \
    static FMHA_INTRINSIC uint32_t read_##axis() {                                                     \
        if constexpr (source == Source::thread_id) return __builtin_amdgcn_workitem_id_##axis();       \
        else if constexpr (source == Source::block_id) return __builtin_amdgcn_workgroup_id_##axis();  \
        else if constexpr (source == Source::block_size) return __builtin_amdgcn_workgroup_size_##axis(); \
        else return hidden_block_count(number);                                                        \
    }                                                                                                  \
    __declspec(property(get = read_##axis)) uint32_t axis;
    FMHA_AXIS(x, 0)
    FMHA_AXIS(y, 1)
    FMHA_AXIS(z, 2)
#undef FMHA_AXIS
};

}  // namespace fmha_hip

extern const __device__ __attribute__((weak)) fmha_hip::Coordinates<fmha_hip::Source::thread_id> threadIdx;
extern const __device__ __attribute__((weak)) fmha_hip::Coordinates<fmha_hip::Source::block_id> blockIdx;
extern const __device__ __attribute__((weak)) fmha_hip::Coordinates<fmha_hip::Source::block_size> blockDim;
extern const __device__ __attribute__((weak)) fmha_hip::Coordinates<fmha_hip::Source::grid_size> gridDim;

// Device functions that kernels execute

FMHA_INTRINSIC void __syncthreads() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

FMHA_INTRINSIC unsigned __lane_id() {
    const unsigned lanes_below = __builtin_amdgcn_mbcnt_lo(~0u, 0);
    return __builtin_amdgcn_wavefrontsize() == 32 ? lanes_below : __builtin_amdgcn_mbcnt_hi(~0u, lanes_below);
}

// As in HIP 7, the address may be in any memory. Where the GPU's own add is not safe there, the compiler emits a
// compare-and-swap loop.
template <class T, class U>
FMHA_INTRINSIC T atomicAdd(T* address, U value) {
    [[clang::atomic(fine_grained_memory, remote_memory)]] {
        return __hip_atomic_fetch_add(address, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
    }
}

FMHA_INTRINSIC void* memcpy(void* to, const void* from, size_t bytes) { return __builtin_memcpy(to, from, bytes); }
FMHA_INTRINSIC unsigned __umulhi(unsigned a, unsigned b) { return (uint64_t{a} * b) >> 32; }
FMHA_INTRINSIC int __clz(int x) { return x == 0 ? 32 : __builtin_clz(x); }
FMHA_INTRINSIC float __frcp_rn(float x) { return 1.0f / x; }
FMHA_INTRINSIC float __logf(float x) { return __builtin_logf(x); }
FMHA_INTRINSIC float exp2f(float x) { return __builtin_exp2f(x); }
FMHA_INTRINSIC float __ocml_exp_f32(float x) { return __builtin_expf(x); }  // as ROCm's device library defines it

// Device functions that libraries only mention

extern const __device__ int warpSize;
template <class T> __device__ T atomicCAS(T*, T, T);
template <class T> __device__ T atomicMax(T*, T);
template <class T> __device__ T __shfl(T, int, int = 64);
template <class T> __device__ T __shfl_down(T, unsigned, int = 64);
template <class T> __device__ T __shfl_up(T, unsigned, int = 64);
template <class T> __device__ T __shfl_xor(T, int, int = 64);
__device__ int abs(int);
__device__ int printf(const char*, ...);
__device__ bool isnan(float);
__device__ bool isnan(double);
__device__ float powf(float, float);
__device__ double pow(double, double);
__device__ float acosf(float), acoshf(float), asinf(float), asinhf(float), atanf(float), atanhf(float), ceilf(float),
    cosf(float), coshf(float), expf(float), expm1f(float), floorf(float), logf(float), sinf(float), sinhf(float),
    tanf(float), tanhf(float), __ocml_native_recip_f32(float);
__device__ double acos(double), acosh(double), asin(double), asinh(double), atan(double), atanh(double), ceil(double),
    cos(double), cosh(double), exp(double), expm1(double), floor(double), log(double), sin(double), sinh(double),
    tan(double), tanh(double);
__device__ _Float16 __ocml_ceil_f16(_Float16), __ocml_exp_f16(_Float16), __ocml_floor_f16(_Float16),
    __ocml_log_f16(_Float16), __ocml_sin_f16(_Float16);

// The host runtime, which libraries' launchers mention. fmha-ref launches kernels itself.

enum hipError_t { hipSuccess };
enum hipMemcpyKind { hipMemcpyHostToHost, hipMemcpyHostToDevice, hipMemcpyDeviceToHost, hipMemcpyDeviceToDevice };
enum hipStreamCaptureStatus { hipStreamCaptureStatusNone, hipStreamCaptureStatusActive };
using hipStream_t = struct ihipStream_t*;
using hipDevice_t = int;
using hipEvent_t = struct ihipEvent_t*;
struct hipDeviceProp_t {
    char gcnArchName[256];
    int major, minor, asicRevision, multiProcessorCount, warpSize;
    size_t sharedMemPerBlock;
};
const char* hipGetErrorString(hipError_t);
hipError_t hipGetDevice(int*);
hipError_t hipGetDeviceProperties(hipDeviceProp_t*, int);
hipError_t hipLaunchHostFunc(hipStream_t, void (*)(void*), void*);
hipError_t hipEventCreate(...), hipEventDestroy(...), hipEventElapsedTime(...), hipEventRecord(...),
    hipEventSynchronize(...), hipExtStreamGetCUMask(...), hipFree(...), hipGetLastError(), hipHostFree(...),
    hipHostMalloc(...), hipMalloc(...), hipMemcpy(...), hipMemcpyAsync(...), hipMemset(...), hipMemsetAsync(...),
    hipOccupancyMaxActiveBlocksPerMultiprocessor(...), hipPeekAtLastError(), hipStreamIsCapturing(...),
    hipStreamSynchronize(...);
extern "C" hipError_t __hipPushCallConfiguration(dim3, dim3, size_t = 0, hipStream_t = nullptr);
extern "C" hipError_t hipLaunchKernel(const void*, dim3, dim3, void**, size_t, hipStream_t);
