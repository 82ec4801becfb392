"""Comparison with a float32 tensor that went through decimal text (`Case.digits`)."""

import numpy as np

FLOAT32_DIGITS = 9  # as many always give the same float32 back


def printed_alike(read: np.ndarray, exact: np.ndarray, digits: int) -> np.ndarray:
    """Where `exact`, rounded to `digits` significant digits, can have been read back as `read`."""
    with np.errstate(all="ignore"):
        a, b = read.astype(np.float64), exact.astype(np.float64)
        half_digit = 0.5 * 10.0 ** (np.floor(np.log10(np.abs(b))) + 1 - digits)
        half_ulp = 0.5 * np.abs(np.spacing(read))  # of the reading, which rounds once more
        close = np.isfinite(b) & (np.abs(a - b) <= half_digit + half_ulp)
        return close | (a == b) | (np.isnan(a) & np.isnan(b))


def restore_digits(read: np.ndarray, exact: np.ndarray, digits: int) -> np.ndarray:
    """`read`, with the bits of `exact` wherever text cannot tell them apart. What still differs is real."""
    return np.where(printed_alike(read, exact.astype(read.dtype), digits), exact, read)
