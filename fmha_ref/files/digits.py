"""Float32 values that went through decimal text: how much they kept (`Case.digits`), and comparison with them."""

from collections.abc import Collection

import numpy as np

from fmha_ref.problem.case import Digits

FLOAT32_DIGITS = 9  # as many always give the same float32 back
STREAM_DIGITS = 6  # what a C++ stream and %g print
_ENOUGH_WORDS = 16  # among so many distinct values, some show every digit that their format keeps


def digits_of(words: Collection[str]) -> Digits:
    """The precision of the format that printed these distinct numbers.

    `%g` and `%e` keep a number of significant digits, and `%f` a number of decimals.
    """
    finite = [word for word in words if "n" not in word]  # neither inf nor nan
    mantissas = [word.partition("e")[0].lstrip("+-") for word in finite]
    significant = max((len(mantissa.replace(".", "").lstrip("0")) for mantissa in mantissas), default=0)
    fractions = [mantissa.partition(".")[2] for mantissa in mantissas]
    decimals = max(map(len, fractions), default=0)
    keeps_zeros = any(len(fraction) > 1 and fraction.endswith("0") for fraction in fractions)
    if len(finite) < _ENOUGH_WORDS and not keeps_zeros and decimals < STREAM_DIGITS:
        return Digits(max(significant, STREAM_DIGITS))  # %g may have dropped zeros from every one
    full_length = sum(len(fraction) == decimals for fraction in fractions)
    fixed_point = 2 * full_length > len(finite) and not any("e" in word for word in finite)
    return Digits(max(significant, 1), decimals if fixed_point else None)


def gives_float32_back(values: np.ndarray, digits: Digits) -> bool:
    """Whether the text of each value tells it from its neighbours in float32."""
    magnitudes = np.abs(values[np.isfinite(values) & (values != 0)])
    if digits.decimals is None or not magnitudes.size:
        return digits.significant >= FLOAT32_DIGITS
    return bool(np.floor(np.log10(magnitudes.min())) + 1 + digits.decimals >= FLOAT32_DIGITS)


def printed_alike(read: np.ndarray, exact: np.ndarray, digits: Digits) -> np.ndarray:
    """Where `exact`, printed with these digits, can have been read back as `read`."""
    with np.errstate(all="ignore"):
        a = read.astype(np.float64)
        b = exact.astype(np.float64)
        last_digit = 10.0 ** (np.floor(np.log10(np.abs(b))) + 1 - digits.significant)
        if digits.decimals is not None:
            last_digit = np.maximum(last_digit, 10.0**-digits.decimals)
        half_ulp = 0.5 * np.abs(np.spacing(read))  # of the reading, which rounds once more
        close = np.isfinite(b) & (np.abs(a - b) <= 0.5 * last_digit + half_ulp)
        return close | (a == b) | (np.isnan(a) & np.isnan(b))


def restore_digits(read: np.ndarray, exact: np.ndarray, digits: Digits) -> np.ndarray:
    """`read`, with the bits of `exact` wherever text cannot tell them apart. What still differs is real."""
    return np.where(printed_alike(read, exact.astype(read.dtype), digits), exact, read)
