"""Operands and accumulators at the edges of the matrix cores' arithmetic."""

import numpy as np

from fmha_ref.arith.formats import FP32


def spread(low, high, fraction_bits=23, density=1.0):
    """Both signs, and exponents from low to high. Short fractions make ties and exact cancellations common."""

    def make(rng, shape, _):
        fraction = rng.integers(0, 2**fraction_bits, shape) / 2**fraction_bits
        x = rng.choice([-1, 1], shape) * (1 + fraction) * 2.0 ** rng.integers(low, high + 1, shape)
        return x * (rng.random(shape) < density)

    return make


def normal(rng, shape, _):
    return rng.standard_normal(shape)


def zeros(rng, shape, _):
    return rng.choice([0.0, -0.0], shape)


def near_power_of_two(rng, shape, number_format):
    return spread(0, 20, 0)(rng, shape, number_format) * (1 + rng.integers(-8, 9, shape) * 2.0**-24)


def largest_fraction(rng, shape, number_format):
    return np.full(shape, 2 - 2.0**-number_format.fraction_bits)


def largest_by_column(rng, shape, number_format):
    return largest_fraction(rng, shape, number_format) * rng.choice([-1, 1], shape[1])


def mostly_large(rng, shape, number_format):
    """Sums near their limit, with a few low bits set."""
    small = rng.random(shape) < 0.06
    large = largest_fraction(rng, shape, number_format) * 4
    return np.where(small, spread(-9, -4)(rng, shape, number_format), large)


def peaked(rng, shape, _):
    return 2.0 ** -np.abs(60 * rng.standard_normal(shape))


def subnormal(rng, shape, number_format):
    low = number_format.min_exponent
    return spread(low - number_format.fraction_bits - 1, low + 2)(rng, shape, number_format)


def whole_range(rng, shape, number_format):
    top = int(np.log2(number_format.largest))
    return spread(max(number_format.min_exponent - 3, -45), min(top, 23), density=0.7)(rng, shape, number_format)


def banded(rng, shape, _):
    """Zero above or below a diagonal, as a causal tile is."""
    return rng.choice([np.tril, np.triu])(rng.standard_normal(shape), rng.integers(-40, 40))


def with_specials(rng, shape, number_format):
    special = rng.choice([np.inf, -np.inf, np.nan], shape)
    return np.where(rng.random(shape) < 0.003, special, spread(-2, 2, density=0.7)(rng, shape, number_format))


def any_bits(rng, shape, number_format):
    codes = rng.integers(0, 2**number_format.bits, shape).astype(f"u{number_format.dtype.itemsize}")
    return codes.view(number_format.dtype)


FAMILIES = {  # a, b, c
    "normal": (normal, normal, zeros),
    "spread": (spread(-14, 14), spread(-14, 14), spread(-40, 40)),
    "whole range": (whole_range, whole_range, spread(-30, 40, density=0.8)),
    "large c": (spread(-8, 0), spread(-8, 0), spread(0, 36)),
    "ties": (spread(-14, 0, 0, 0.5), spread(-14, 0, 0, 0.5), spread(0, 24)),
    "binade crossing": (spread(-10, 0), normal, near_power_of_two),
    "ties across a binade": (spread(-14, 0, 0, 0.6), spread(-12, 0, 1), near_power_of_two),
    "cancellation": (spread(0, 1, 0, 0.8), spread(-1, 0, 0), spread(-30, 2, 1, 0.3)),
    "zeros": (spread(-2, 2, density=0.2), spread(-2, 2, density=0.2), spread(-2, 2, 1, 0.2)),
    "all zeros": (zeros, normal, spread(-2, 2, 0, 0.5)),
    "causal": (banded, banded, zeros),
    "largest total": (largest_fraction, largest_by_column, spread(-1, 7)),
    "large sum against c": (mostly_large, mostly_large, spread(8, 11, 3)),
    "peaked softmax": (peaked, normal, spread(-96, 0, density=0.2)),
    "peaked onto a large c": (peaked, normal, spread(-62, 0)),
    "low edge": (spread(-48, -46), spread(-47, -46, density=0.3), spread(-95, -60, density=0.3)),
    "cancellation at the low edge": (spread(-48, -47, 1), spread(-47, -46, 1, 0.3), spread(-95, -93, 1, 0.5)),
    "on the low edge": (spread(-48, -47), spread(-48, -47, density=0.3), spread(-95, -90)),
    "below the low edge": (spread(-110, -94), spread(-6, 0), spread(-75, -55)),
    "tiny products onto a small c": (spread(-110, -99), spread(-6, 0), spread(-90, -88)),
    "underflowing products": (spread(-110, -100), spread(-60, 0), spread(-10, 10, 2)),
    "high edge": (spread(10, 23), spread(10, 23), spread(-95, 99)),
    "above the high edge": (spread(24, 40), spread(24, 40), spread(-95, -80)),
    "large times small": (spread(70, 77), spread(-80, -60), spread(-10, 10)),
    "subnormal": (subnormal, spread(-20, 15), spread(-150, -120)),
    "subnormal a": (subnormal, spread(50, 70), zeros),
    "subnormal b": (normal, subnormal, zeros),
    "overflow": (spread(60, 64), spread(58, 63), spread(120, 127)),
    "Inf and NaN": (with_specials, with_specials, with_specials),
    "any bits": (any_bits, any_bits, any_bits),
}


def quantise(x, number_format):
    with np.errstate(all="ignore"):
        x = x.astype(np.float32)
        finite = np.where(np.isfinite(x), x.clip(-number_format.largest, number_format.largest), x)
        return finite.astype(number_format.dtype).astype(np.float32)


def draw(gemm, family, seed, sizes):
    """a, b, c, and the scales of a and b."""
    (m, n, k), rng = sizes, np.random.default_rng(seed)
    formats = gemm.format, gemm.right_format or gemm.format, FP32
    makers = zip(FAMILIES[family], [(m, k), (k, n), (m, n)], formats, strict=True)
    a, b, c = (quantise(make(rng, shape, kind), kind) for make, shape, kind in makers)
    if not gemm.core.scaled:
        return a, b, c, (None, None)
    low, high = [(127, 127), (120, 134), (120, 134), (72, 86), (140, 152), (0, 255), (253, 255)][rng.integers(7)]
    blocks = -(-k // 32)
    return a, b, c, [rng.integers(low, high + 1, shape).astype(np.uint8) for shape in ((m, blocks), (blocks, n))]
