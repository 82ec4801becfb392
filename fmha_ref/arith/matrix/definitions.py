"""One step of each matrix core, as defined: a few products and the accumulator in, the next accumulator out.

These hold for any input. They work in float64, where every product and every aligned sum below is exact, and where
infinities and NaNs flow through by IEEE's rules. Each lane of a vector is one output. `cores.py` has the sources.

`e` is the largest exponent among the nonzero products of a group, and `e_c` is the accumulator's. "Cut at n" means
rounded toward zero to a multiple of 2^n, and "floored at n" rounded toward minus infinity. A zero result is +0, except
on CDNA2.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_

import numpy as np

from fmha_ref.arith.vector import Vec, maximum, minimum, total, where

NO_PRODUCT = -500  # stands for minus infinity: below every exponent, scaled or not
AMD_NAN, AMD_OPERAND_NAN, NVIDIA_NAN = 0xFFC00000, 0xFFC00A3D, 0x7FFFFFFF
SMALLEST_NORMAL, LARGEST = 2.0**-126, float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class StepInputs:
    """What one step reads. Values are float32, and exponents int64."""

    a: Sequence[Vec]
    b: Sequence[Vec]
    c: Vec
    a_min_exponent: Vec
    b_min_exponent: Vec
    scales: Sequence[Vec]  # the e8m0 bytes of a and b, on a core that has them
    saturate: Vec  # MODE.FP16_OVFL


@dataclass(frozen=True)
class ExactProduct:
    """An exact product. It can reach almost 4 * 2^exponent."""

    value: Vec
    exponent: Vec  # the sum of the operands' exponents: no core normalises a product


def pow2(e: Vec) -> Vec:
    """2^e, as a float64."""
    return ((e + 1023) << 52).view(np.float64)


def lead(x: Vec) -> Vec:
    """floor(log2 |x|), clamped so that zero, infinity and NaN still give a usable grid."""
    field = wide(x).view(np.int64) >> 52 & 0x7FF  # not by `abs`, which on NVIDIA leaves a NaN its sign
    return minimum(maximum(field - 1023, NO_PRODUCT), -NO_PRODUCT)


def exponent(x: Vec, smallest: Vec | int = -126) -> Vec:
    """The exponent field: zero and subnormals have their format's smallest."""
    return maximum((abs(x).view(np.int32) >> 23).to(np.int64) - 127, smallest)


def wide(x: Vec) -> Vec:
    """float32 to float64."""
    return x.to(np.float64)


def floor(x: Vec, grid: Vec) -> Vec:
    """Round down to a multiple of 2^grid."""
    return (x * pow2(-grid)).generic("floor") * pow2(grid)


def trunc(x: Vec, grid: Vec) -> Vec:
    """Round toward zero to a multiple of 2^grid."""
    return (x * pow2(-grid)).generic("trunc") * pow2(grid)


def flush(x: Vec) -> Vec:
    """A float32 subnormal becomes a zero of its sign."""
    return where(abs(x) < SMALLEST_NORMAL, x * 0.0, x)


def narrow(x: Vec) -> Vec:
    """To the nearest float32; every zero becomes +0."""
    return x.to(np.float32) + 0.0


def replace(d: Vec, condition: Vec, word: Vec | int) -> Vec:
    """d, but the float32 with the bits `word` where the condition holds."""
    return where(condition, word, d.view(np.uint32)).view(np.float32)


def products(step: StepInputs, flushed: bool = False) -> list[ExactProduct]:
    """The step's products. With `flushed`, float32 subnormals among the operands are read as zeros."""

    def product(a: Vec, b: Vec) -> ExactProduct:
        value = wide(a) * wide(b)
        both = exponent(a, step.a_min_exponent) + exponent(b, step.b_min_exponent)
        return ExactProduct(value, where(value == 0, NO_PRODUCT, both))

    return [product(flush(a), flush(b)) if flushed else product(a, b) for a, b in zip(step.a, step.b, strict=True)]


def emax(group: Sequence[ExactProduct]) -> Vec:
    """The group's `e`."""
    return maximum(*(p.exponent for p in group))


def truncated_sum(group: Sequence[ExactProduct], grid: Vec) -> Vec:
    """The sum of the products, each cut at `grid`."""
    return total([trunc(p.value, grid) for p in group])


def cdna2(step: StepInputs) -> Vec:
    """`c + ((p0 + p1) + (p2 + p3))` in float32. Each subnormal result becomes a zero of its sign.

    Subnormal inputs are read as +0, so an fp16 below 2^-14 adds nothing. The NaN payload is unknown; CDNA3's is used.
    """

    def normal(x: Vec, smallest: Vec | int) -> Vec:
        return where((x != 0) & (lead(x) < smallest), 0.0, x)

    pairs = zip(step.a, step.b, strict=True)
    p = [flush(normal(a, step.a_min_exponent) * normal(b, step.b_min_exponent)) for a, b in pairs]
    d = flush(normal(step.c, -126) + flush(flush(p[0] + p[1]) + flush(p[2] + p[3])))
    return replace(d, d != d, AMD_NAN)


def cdna2_fp32(step: StepInputs) -> Vec:
    """The float32 MFMA is a chain of fmas. Its operands here are widened fp8, whose products are exact in float32."""
    d = step.c + step.a[0] * step.b[0]
    return replace(d, d != d, AMD_NAN)


def _cdna_join(step: StepInputs, dot: Vec, e_dot: Vec, drop_far_accumulator: bool) -> Vec:
    """How CDNA3 and CDNA4 add a step's sum to the accumulator. E is the larger of their two exponents.

    The narrow cores first drop a finite accumulator below E - 25. The sum is floored at E - 32 and the accumulator at E
    - 24. Their total is floored to 32 bits and then rounded to nearest even, so negated inputs do not always give the
    negated result. With `saturate`, a NaN becomes +0 and an infinity the largest finite float32.
    """
    c, e_c = wide(step.c), exponent(step.c)
    e = maximum(e_dot, e_c)
    if drop_far_accumulator:
        c = where((e_c < e - 25) & (abs(c) < np.inf), 0.0, c)
    t = floor(dot, e - 32) + floor(c, e - 24)
    d = narrow(floor(t, maximum(lead(t), -126) - 31))
    finite = where(d != d, 0.0, where(abs(d) == np.inf, d.constant(LARGEST).generic("copysign", d), d))
    return where(step.saturate, finite, replace(d, d != d, AMD_NAN))


def cdna3(step: StepInputs) -> Vec:
    """Every product is cut at e - 24. A product of 2^128 or more is an infinity."""
    group = [
        ExactProduct(where(abs(p.value) >= 2.0**128, p.value * np.inf, p.value), p.exponent) for p in products(step)
    ]
    e = emax(group)
    return _cdna_join(step, truncated_sum(group, e - 24), e, drop_far_accumulator=False)


def cdna3_fp8(step: StepInputs) -> Vec:
    """Even and odd k are two groups, each cut at its own e - 24. Both sums are floored at the larger of those."""
    p = products(step)
    e = emax(p)
    dot = total([floor(truncated_sum(group, emax(group) - 24), e - 24) for group in (p[0::2], p[1::2])])
    return _cdna_join(step, dot, e, drop_far_accumulator=True)


def cdna4_narrow(step: StepInputs) -> Vec:
    """Each run of 8 products is cut at its own e - 13, and joins the running sum with both floored at e - 24.

    The two scales then multiply the sum and shift its e. A scale of 255 gives a NaN, even on zeros.
    """
    p = products(step)
    dot = p[0].value.constant(0)
    e = p[0].exponent.constant(NO_PRODUCT)
    for chunk in (p[k : k + 8] for k in range(0, len(p), 8)):
        e = maximum(e, emax(chunk))
        dot = floor(dot, e - 24) + floor(truncated_sum(chunk, emax(chunk) - 13), e - 24)
    a_scale, b_scale = step.scales
    n = a_scale + b_scale - 254
    dot = where((b_scale == 255) | (a_scale == 255), np.nan, dot * pow2(n))
    return _cdna_join(step, dot, e + n, drop_far_accumulator=True)


def _rdna_specials(step: StepInputs, group: Sequence[ExactProduct], d: Vec, invalid: int) -> Vec:
    """Infinities and NaNs on RDNA3 and RDNA4. The later a rule stands here, the higher its priority."""
    dot = total([p.value for p in group])
    t = dot + wide(step.c)
    d = where(abs(t) == np.inf, t.to(np.float32), d)
    d = replace(d, t != t, invalid)
    d = replace(d, step.c != step.c, step.c.view(np.uint32) | 1 << 22)
    d = replace(d, dot != dot, invalid)
    return replace(d, reduce(or_, [x != x for x in (*step.a, *step.b)]), AMD_OPERAND_NAN)


def rdna3(step: StepInputs) -> Vec:
    """Each term's magnitude is cut at e - 24, or at 26 bits below the largest term if that is coarser.

    A term whose sign bit is not c's is subtracted in ones' complement, which takes off one unit too many even if it is
    zero. Subnormal bf16 operands, accumulators and results are flushed.
    """
    group = products(step, flushed=True)
    c = wide(flush(step.c))
    terms = [c, *(p.value for p in group)]
    largest = maximum(*map(lead, terms))
    grid = maximum(emax(group) - 24, largest - 26)
    sizes = [(abs(x) * pow2(-grid)).generic("floor") for x in terms]
    opposed = [(x.view(np.int64) ^ c.view(np.int64)) < 0 for x in terms]
    n = total([where(flip, -1.0 - size, size) for flip, size in zip(opposed, sizes, strict=True)])
    t = n * pow2(grid).generic("copysign", c)
    # The result is flushed after it is rounded to 24 bits. Three zeros end here too, as their grid is tiny.
    d = narrow(where(abs(t) < SMALLEST_NORMAL * (1 - 2.0**-25), 0.0, t))
    return _rdna_specials(step, group, d, AMD_NAN)


def rdna4(step: StepInputs, invalid: int = AMD_NAN) -> Vec:
    """In each half of the step, products are floored at that half's e - 24 and added.

    The two sums and c are floored at max(e - 24, e_c - 26), added, and rounded to nearest even. A c below one unit of
    that grid is dropped. `invalid` is the NaN of an invalid sum, which differs for 8-bit operands.
    """
    p = products(step)
    c = wide(step.c)
    halves = p[: len(p) // 2], p[len(p) // 2 :]
    sums = [total([floor(x.value, emax(half) - 24) for x in half]) for half in halves]
    grid = maximum(emax(p) - 24, exponent(step.c) - 26)
    c = where((abs(c) < pow2(grid)) & (grid > -126), 0.0, c)
    return _rdna_specials(step, p, narrow(total([floor(x, grid) for x in (c, *sums)])), invalid)


def nvidia(step: StepInputs, aligned_bits: int, result_bits: int = 23, zero_exponent: int = -133) -> Vec:
    """The accumulator is one more term. All are cut `aligned_bits` below the largest exponent, and added.

    The total is cut to `result_bits` fraction bits. The NaN is MMA-Sim's: the captures hold none.
    """
    terms = [*products(step), ExactProduct(wide(step.c), where(step.c == 0, NO_PRODUCT, exponent(step.c)))]
    t = truncated_sum(terms, maximum(emax(terms), zero_exponent) - aligned_bits)
    d = narrow(trunc(t, maximum(lead(t), -126) - result_bits))
    return replace(d, d != d, NVIDIA_NAN)


def _two_sum(x: Vec, y: Vec) -> tuple[Vec, Vec]:
    rounded = x + y
    part = rounded - x
    return rounded, (x - (rounded - part)) + (y - part)


def exact(step: StepInputs) -> Vec:
    """The exact sum, rounded once. It is carried as parts that do not overlap (Shewchuk's expansion)."""
    terms = [wide(step.c), *(p.value for p in products(step))]
    parts: list[Vec] = []
    for term in terms:
        for i, part in enumerate(parts):
            term, parts[i] = _two_sum(term, part)
        parts.append(term)
    t = parts.pop()
    error = terms[0].constant(0)
    for part in reversed(parts):
        t, error = (where(error == 0, new, old) for new, old in zip(_two_sum(t, part), (t, error), strict=True))
    # Rounding to odd in float64 leaves the rounding to float32 correct.
    word = t.view(np.int64)
    odd = where((word ^ error.view(np.int64)) < 0, word - 1, word) | 1
    plain = total(terms)
    d = narrow(where(abs(plain) < np.inf, where(error == 0, t, odd.view(np.float64)), plain))
    return replace(d, d != d, NVIDIA_NAN)
