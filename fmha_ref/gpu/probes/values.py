"""Inputs for probes: the boundaries of a format, and random values of chosen spreads."""

import numpy as np

from fmha_ref.arith.formats import Format


def random_bits(rng: np.random.Generator, form: Format, shape: tuple[int, ...]) -> np.ndarray:
    """Every code equally likely."""
    return rng.integers(0, 2**form.bits, shape, np.dtype(f"u{form.dtype.itemsize}")).view(form.dtype)


def boundary_values(rng: np.random.Generator, form: Format, shape: tuple[int, ...], finite: bool) -> np.ndarray:
    """Exponents at the ends and the middle of the range, with fractions that are empty, full or one bit."""
    top, bias, full = 2 ** (form.bits - 1 - form.fraction_bits) - 1, 1 - form.min_exponent, 2**form.fraction_bits - 1
    exponents = rng.choice([0, 0, 1, 2, bias - 1, bias, bias, bias + 1, top - 1, top], shape)
    fractions = rng.choice([0, 0, 1, full, full - 1, (full + 1) // 2, full // 2], shape)
    codes = rng.integers(0, 2, shape) << (form.bits - 1) | exponents << form.fraction_bits | fractions
    values = codes.astype(f"u{form.dtype.itemsize}").view(form.dtype)
    if finite:
        with np.errstate(invalid="ignore"):
            values[~np.isfinite(values.astype(np.float32))] = 0
    return values


def spread_values(rng: np.random.Generator, form: Format, shape: tuple[int, ...], octaves: int) -> np.ndarray:
    """Normal values, each scaled by a power of two within `octaves` of 1."""
    values = rng.standard_normal(shape) * 2.0 ** rng.integers(-octaves, octaves + 1, shape)
    return np.clip(values, -form.largest, form.largest).astype(np.float32).astype(form.dtype)
