// Math in device code. Part of fmha_hip_library.h.
#pragma once

// One instruction, or a sequence that the compiler knows. It has overloads for float and double.
#define FMHA_UNARY(name)                                                      \
    FMHA_INTRINSIC float name##f(float x) { return __builtin_##name##f(x); }  \
    FMHA_INTRINSIC float name(float x) { return __builtin_##name##f(x); }     \
    FMHA_INTRINSIC double name(double x) { return __builtin_##name(x); }
#define FMHA_BINARY(name)                                                                 \
    FMHA_INTRINSIC float name##f(float a, float b) { return __builtin_##name##f(a, b); }  \
    FMHA_INTRINSIC float name(float a, float b) { return __builtin_##name##f(a, b); }     \
    FMHA_INTRINSIC double name(double a, double b) { return __builtin_##name(a, b); }
FMHA_UNARY(sqrt)
FMHA_UNARY(fabs)
FMHA_UNARY(floor)
FMHA_UNARY(ceil)
FMHA_UNARY(trunc)
FMHA_UNARY(rint)
FMHA_UNARY(nearbyint)
FMHA_UNARY(round)
FMHA_BINARY(fmin)
FMHA_BINARY(fmax)
FMHA_BINARY(fmod)
FMHA_BINARY(copysign)
FMHA_INTRINSIC float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
FMHA_INTRINSIC float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
FMHA_INTRINSIC double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
FMHA_INTRINSIC float ldexpf(float x, int n) { return __builtin_ldexpf(x, n); }
FMHA_INTRINSIC double ldexp(double x, int n) { return __builtin_ldexp(x, n); }
FMHA_INTRINSIC float rsqrtf(float x) { return 1.0f / __builtin_sqrtf(x); }
FMHA_INTRINSIC float rsqrt(float x) { return rsqrtf(x); }
FMHA_INTRINSIC double rsqrt(double x) { return 1.0 / __builtin_sqrt(x); }
FMHA_INTRINSIC float expf(float x) { return __builtin_expf(x); }
FMHA_INTRINSIC float logf(float x) { return __builtin_logf(x); }
FMHA_INTRINSIC float log2f(float x) { return __builtin_log2f(x); }
FMHA_INTRINSIC float log10f(float x) { return __builtin_log10f(x); }
FMHA_INTRINSIC int abs(int x) { return x < 0 ? -x : x; }
FMHA_INTRINSIC long long abs(long long x) { return x < 0 ? -x : x; }
FMHA_INTRINSIC long abs(long x) { return x < 0 ? -x : x; }
FMHA_INTRINSIC float abs(float x) { return __builtin_fabsf(x); }
FMHA_INTRINSIC double abs(double x) { return __builtin_fabs(x); }
#define FMHA_TEST(name)                                                \
    FMHA_INTRINSIC bool name(float x) { return __builtin_##name(x); }  \
    FMHA_INTRINSIC bool name(double x) { return __builtin_##name(x); }
FMHA_TEST(isnan)
FMHA_TEST(isinf)
FMHA_TEST(isfinite)
FMHA_TEST(signbit)

#define FMHA_EXTREME(name, op)                                                                     \
    template <class A, class B>                                                                    \
        requires(std::is_arithmetic_v<A> && std::is_arithmetic_v<B>)                               \
    FMHA_ANYWHERE std::common_type_t<A, B> name(A a, B b) {                                        \
        if constexpr (std::is_floating_point_v<std::common_type_t<A, B>>)                          \
            return __builtin_elementwise_##name(std::common_type_t<A, B>(a), std::common_type_t<A, B>(b)); \
        else return a op b ? a : b;                                                                \
    }
FMHA_EXTREME(min, <)
FMHA_EXTREME(max, >)

// The fast forms

FMHA_INTRINSIC float __expf(float x) { return __builtin_amdgcn_exp2f(x * 0x1.715476p+0f); }
FMHA_INTRINSIC float __log2f(float x) { return __builtin_amdgcn_logf(x); }
FMHA_INTRINSIC float __powf(float x, float y) { return __builtin_amdgcn_exp2f(y * __builtin_amdgcn_logf(x)); }
FMHA_INTRINSIC float __sinf(float x) { return __builtin_sinf(x); }
FMHA_INTRINSIC float __cosf(float x) { return __builtin_cosf(x); }
FMHA_INTRINSIC float __frsqrt_rn(float x) { return __builtin_amdgcn_rsqf(x); }
FMHA_INTRINSIC float __fsqrt_rn(float x) { return __builtin_sqrtf(x); }
FMHA_INTRINSIC float __fdividef(float a, float b) { return a / b; }
FMHA_INTRINSIC float __fdiv_rn(float a, float b) { return a / b; }
FMHA_INTRINSIC float __fadd_rn(float a, float b) { return a + b; }
FMHA_INTRINSIC float __fsub_rn(float a, float b) { return a - b; }
FMHA_INTRINSIC float __fmul_rn(float a, float b) { return a * b; }
FMHA_INTRINSIC float __fmaf_rn(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
FMHA_INTRINSIC float __saturatef(float x) { return fminf(fmaxf(x, 0.0f), 1.0f); }
FMHA_INTRINSIC int __float2int_rn(float x) { return __builtin_rintf(x); }
FMHA_INTRINSIC int __float2int_rz(float x) { return x; }
FMHA_INTRINSIC int __float2int_rd(float x) { return __builtin_floorf(x); }
FMHA_INTRINSIC int __float2int_ru(float x) { return __builtin_ceilf(x); }
FMHA_INTRINSIC float __int2float_rn(int x) { return x; }

// Series in double, each within a few of its last bits. The float forms round those.

namespace fmha_hip {

constexpr double ln2_high = 0x1.62e42feep-1, ln2_low = 0x1.a39ef35793c76p-33;
constexpr double half_pi_high = 0x1.921fb54442d18p+0, half_pi_low = 0x1.1a62633145c07p-54;

// exp(x) - 1, for |x| up to 1.
FMHA_INTRINSIC double small_expm1(double x) {
    double sum = 0;
    for (int n = 20; n > 0; --n) sum = (sum + 1) * x * (1.0 / n);
    return sum;
}

// sin(x + quarters * pi / 2), for |x| up to about 2^50.
FMHA_INTRINSIC double shifted_sin(double x, int quarters) {
    const double turns = __builtin_rint(x / half_pi_high);
    const double rest = __builtin_fma(-turns, half_pi_low, __builtin_fma(-turns, half_pi_high, x));
    const int quadrant = int(turns - 4 * __builtin_floor(turns / 4)) + quarters;
    double sum = 1;
    for (int n = 20; n > 0; n -= 2) sum = 1 - sum * rest * rest * (quadrant & 1 ? 1.0 / (n * (n - 1)) : 1.0 / (n * (n + 1)));
    return (quadrant & 2 ? -sum : sum) * (quadrant & 1 ? 1 : rest);
}

}  // namespace fmha_hip

__device__ inline double exp(double x) {
    x = x < -1100 ? -1100 : x > 1100 ? 1100 : x;
    const double n = __builtin_rint(x / (fmha_hip::ln2_high + fmha_hip::ln2_low));
    return __builtin_ldexp(1 + fmha_hip::small_expm1(x - n * fmha_hip::ln2_high - n * fmha_hip::ln2_low), int(n));
}

__device__ inline double log(double x) {
    if (!(x > 0 && x <= DBL_MAX)) return x == 0 ? -__builtin_inf() : x > 0 ? x : __builtin_nan("");
    const int n = __builtin_amdgcn_frexp_exp(x) - (__builtin_amdgcn_frexp_mant(x) < 0.7071067811865476);
    const double m = __builtin_ldexp(x, -n), z = (m - 1) / (m + 1);
    double sum = 0;
    for (int k = 23; k > 0; k -= 2) sum = sum * z * z + 1.0 / k;
    return n * fmha_hip::ln2_high + (2 * z * sum + n * fmha_hip::ln2_low);
}

__device__ inline double erf(double x) {
    if (!(__builtin_fabs(x) < 6)) return x != x ? x : __builtin_copysign(1.0, x);
    double term = x, sum = x;
    for (int n = 1; __builtin_fabs(term) > 0x1p-56 * __builtin_fabs(sum); ++n) sum += term *= 2 * x * x / (2 * n + 1);
    return 1.1283791670955126 * exp(-x * x) * sum;
}

__device__ inline double pow(double x, double y) {
    if (y == 0 || x == 1) return 1;
    if (x < 0 && __builtin_rint(y) != y) return __builtin_nan("");
    const double size = exp(y * log(__builtin_fabs(x)));
    return __builtin_signbit(x) && __builtin_fabs(y - 2 * __builtin_rint(y / 2)) == 1 ? -size : size;
}

FMHA_INTRINSIC double expm1(double x) { return __builtin_fabs(x) < 1 ? fmha_hip::small_expm1(x) : exp(x) - 1; }
FMHA_INTRINSIC double log1p(double x) { return 1 + x == 1 || x > DBL_MAX ? x : log(1 + x) * (x / (1 + x - 1)); }
FMHA_INTRINSIC double exp2(double x) { return exp(x * 0.6931471805599453); }
FMHA_INTRINSIC double log2(double x) { return log(x) / 0.6931471805599453; }
FMHA_INTRINSIC double sin(double x) { return fmha_hip::shifted_sin(x, 0); }
FMHA_INTRINSIC double cos(double x) { return fmha_hip::shifted_sin(x, 1); }
FMHA_INTRINSIC double tan(double x) { return sin(x) / cos(x); }
FMHA_INTRINSIC double sinh(double x) { return (expm1(x) - expm1(-x)) / 2; }
FMHA_INTRINSIC double cosh(double x) { return (exp(x) + exp(-x)) / 2; }
FMHA_INTRINSIC double tanh(double x) {
    const double e = expm1(-2 * __builtin_fabs(x));
    return __builtin_copysign(e / (e + 2), x);
}

#define FMHA_BY_DOUBLE(name)                                           \
    FMHA_INTRINSIC float name##f(float x) { return name(double{x}); }  \
    FMHA_INTRINSIC float name(float x) { return name##f(x); }
FMHA_BY_DOUBLE(sin)
FMHA_BY_DOUBLE(cos)
FMHA_BY_DOUBLE(tan)
FMHA_BY_DOUBLE(sinh)
FMHA_BY_DOUBLE(cosh)
FMHA_BY_DOUBLE(tanh)
FMHA_BY_DOUBLE(erf)
FMHA_BY_DOUBLE(expm1)
FMHA_BY_DOUBLE(log1p)
FMHA_INTRINSIC float powf(float x, float y) { return pow(double{x}, double{y}); }
FMHA_INTRINSIC float pow(float x, float y) { return powf(x, y); }
FMHA_INTRINSIC float exp(float x) { return expf(x); }
FMHA_INTRINSIC float exp2(float x) { return exp2f(x); }
FMHA_INTRINSIC float log(float x) { return logf(x); }
FMHA_INTRINSIC float log2(float x) { return log2f(x); }
FMHA_INTRINSIC void sincosf(float x, float* sine, float* cosine) { *sine = sinf(x), *cosine = cosf(x); }

namespace std {
using ::abs, ::ceil, ::copysign, ::cos, ::cosh, ::erf, ::exp, ::exp2, ::expm1, ::fabs, ::floor, ::fma, ::fmax, ::fmin,
    ::fmod, ::isfinite, ::isinf, ::isnan, ::log, ::log1p, ::log2, ::pow, ::rint, ::round, ::sin, ::sinh, ::sqrt, ::tan,
    ::tanh, ::trunc;
}

// assert stops the launch, and prints nothing.
__device__ inline void __assert_fail(const char*, const char*, int, const char*) { __builtin_trap(); }
