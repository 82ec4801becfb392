// fp16 and bf16, as in hip_fp16.h, hip_bf16.h and hip_bfloat16.h. Part of fmha_hip_library.h.
#pragma once

namespace fmha_hip {

template <class Native>
struct Narrow {
    Native data;

    Narrow() = default;
    template <class T>
        requires(std::is_arithmetic_v<T> || std::is_same_v<T, Native>)
    FMHA_ANYWHERE Narrow(T x) : data(static_cast<Native>(x)) {}
    FMHA_ANYWHERE operator float() const { return data; }

#define FMHA_ARITHMETIC(op)                                                                                  \
    template <class A, class B>                                                                              \
        requires(std::is_same_v<A, Narrow> && std::is_same_v<B, Narrow>)                                     \
    friend FMHA_ANYWHERE Narrow operator op(A a, B b) { return Native(a.data op b.data); }                   \
    FMHA_ANYWHERE Narrow& operator op##=(Narrow b) { return *this = *this op b; }
    FMHA_ARITHMETIC(+)
    FMHA_ARITHMETIC(-)
    FMHA_ARITHMETIC(*)
    FMHA_ARITHMETIC(/)
    FMHA_ANYWHERE Narrow operator-() const { return Native(-data); }
};

template <class Native>
struct alignas(4) NarrowPair {
    Narrow<Native> x, y;

#define FMHA_PAIR_ARITHMETIC(op)                                                                                 \
    friend FMHA_ANYWHERE NarrowPair operator op(NarrowPair a, NarrowPair b) { return {a.x op b.x, a.y op b.y}; } \
    FMHA_ANYWHERE NarrowPair& operator op##=(NarrowPair b) { return *this = *this op b; }
    FMHA_PAIR_ARITHMETIC(+)
    FMHA_PAIR_ARITHMETIC(-)
    FMHA_PAIR_ARITHMETIC(*)
    FMHA_PAIR_ARITHMETIC(/)
};

}  // namespace fmha_hip

using __half = fmha_hip::Narrow<_Float16>;
using __half2 = fmha_hip::NarrowPair<_Float16>;
using __hip_bfloat16 = fmha_hip::Narrow<__bf16>;
using __hip_bfloat162 = fmha_hip::NarrowPair<__bf16>;
using half = __half;
using half2 = __half2;
using hip_bfloat16 = __hip_bfloat16;

#define FMHA_NARROW_FUNCTIONS(One, Two, name)                                                                  \
    FMHA_ANYWHERE One __float2##name(float x) { return x; }                                                    \
    FMHA_ANYWHERE One __float2##name##_rn(float x) { return x; }                                               \
    FMHA_ANYWHERE One __int2##name##_rn(int x) { return x; }                                                   \
    FMHA_ANYWHERE float __##name##2float(One x) { return x; }                                                  \
    FMHA_ANYWHERE Two __float2##name##2_rn(float x) { return {x, x}; }                                         \
    FMHA_ANYWHERE Two __floats2##name##2_rn(float x, float y) { return {x, y}; }                               \
    FMHA_ANYWHERE Two __float22##name##2_rn(float2 a) { return {a.x, a.y}; }                                   \
    FMHA_ANYWHERE float2 __##name##22float2(Two a) { return {a.x, a.y}; }                                      \
    FMHA_ANYWHERE Two __##name##2##name##2(One x) { return {x, x}; }                                           \
    FMHA_ANYWHERE Two __halves2##name##2(One x, One y) { return {x, y}; }                                      \
    FMHA_ANYWHERE Two make_##name##2(One x, One y) { return {x, y}; }                                          \
    FMHA_ANYWHERE One __low2##name(Two a) { return a.x; }                                                      \
    FMHA_ANYWHERE One __high2##name(Two a) { return a.y; }                                                     \
    FMHA_ANYWHERE float __low2float(Two a) { return a.x; }                                                     \
    FMHA_ANYWHERE float __high2float(Two a) { return a.y; }                                                    \
    FMHA_BITS_AS(__##name##_as_ushort, ushort, One)                                                            \
    FMHA_BITS_AS(__##name##_as_short, short, One)                                                              \
    FMHA_BITS_AS(__ushort_as_##name, One, ushort)                                                              \
    FMHA_BITS_AS(__short_as_##name, One, short)                                                                \
    FMHA_NARROW_BINARY(One, Two, __hadd, x + y)                                                                \
    FMHA_NARROW_BINARY(One, Two, __hsub, x - y)                                                                \
    FMHA_NARROW_BINARY(One, Two, __hmul, x * y)                                                                \
    FMHA_NARROW_BINARY(One, Two, __hdiv, x / y)                                                                \
    FMHA_NARROW_BINARY(One, Two, __hmax, __builtin_fmaxf(x, y))                                                \
    FMHA_NARROW_BINARY(One, Two, __hmin, __builtin_fminf(x, y))                                                \
    FMHA_INTRINSIC One __hfma(One a, One b, One c) { return __builtin_elementwise_fma(a.data, b.data, c.data); } \
    FMHA_INTRINSIC Two __hfma2(Two a, Two b, Two c) { return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)}; } \
    FMHA_INTRINSIC One __hneg(One x) { return -x; }                                                            \
    FMHA_INTRINSIC One __habs(One x) { return __builtin_fabsf(x); }                                            \
    FMHA_INTRINSIC One hexp(One x) { return expf(x); }                                                         \
    FMHA_INTRINSIC One hexp2(One x) { return exp2f(x); }                                                       \
    FMHA_INTRINSIC One hlog(One x) { return logf(x); }                                                         \
    FMHA_INTRINSIC One hsqrt(One x) { return sqrtf(x); }                                                       \
    FMHA_INTRINSIC One hrsqrt(One x) { return rsqrtf(x); }                                                     \
    FMHA_INTRINSIC One hrcp(One x) { return 1.0f / x; }                                                        \
    FMHA_INTRINSIC bool __hisnan(One x) { return x != x; }                                                     \
    FMHA_INTRINSIC bool __heq(One x, One y) { return x == y; }                                                 \
    FMHA_INTRINSIC bool __hne(One x, One y) { return x < y || x > y; }                                         \
    FMHA_INTRINSIC bool __hlt(One x, One y) { return x < y; }                                                  \
    FMHA_INTRINSIC bool __hle(One x, One y) { return x <= y; }                                                 \
    FMHA_INTRINSIC bool __hgt(One x, One y) { return x > y; }                                                  \
    FMHA_INTRINSIC bool __hge(One x, One y) { return x >= y; }
#define FMHA_NARROW_BINARY(One, Two, name, result)             \
    FMHA_INTRINSIC One name(One x, One y) { return result; }   \
    FMHA_INTRINSIC Two name##2(Two a, Two b) { return {name(a.x, b.x), name(a.y, b.y)}; }

FMHA_NARROW_FUNCTIONS(__half, __half2, half)
FMHA_NARROW_FUNCTIONS(__hip_bfloat16, __hip_bfloat162, bfloat16)
