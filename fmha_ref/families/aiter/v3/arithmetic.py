"""What several of the gfx942 and gfx950 objects compute alike."""

import numpy as np

from fmha_ref.arith.arrays import flush_array, fma_array
from fmha_ref.arith.casts import Cast, NanRule, Rounding
from fmha_ref.arith.formats import Format
from fmha_ref.arith.special import SpecialFunctions
from fmha_ref.families.common import runs
from fmha_ref.tiles.elementwise import LOG2E
from fmha_ref.tiles.softmax import Scalars

_LOWEST = np.finfo(np.float32).min


def cast_of(elements: Format, rounding: Rounding | None) -> Cast:
    """None is the hardware's conversion. The others are integer code, which turns a NaN into 0x7FFF if it rounds."""
    if rounding is None:
        return Cast(elements)
    return Cast(elements, rounding, NanRule.UPPER_HALF if rounding is Rounding.TRUNCATE else NanRule.CANONICAL)


def interleaved(run: int, lanes: int, reads: int) -> tuple[int, ...]:
    """The order of a sum in which each of `lanes` holds `reads` runs that are adjacent, and gives one at a time."""
    return runs(run, *(run * (lane * reads + read) for read in range(reads) for lane in range(lanes)))


def product(a: np.float32, b: np.float32) -> np.float32:
    with np.errstate(all="ignore"):
        return np.float32(flush_array(np.array([a * b]))[0])


def lowest_maximum(functions: SpecialFunctions, factor: np.float32) -> float:
    """Where the running maximum starts: the lowest float32 that stays finite times `factor`."""
    return float(np.fmax(_LOWEST, product(_LOWEST, np.float32(functions.rcp(factor)))))


def lse_of(
    nan_to_minus_inf: bool, functions: SpecialFunctions, m: np.ndarray, total: np.ndarray, scalars: Scalars
) -> np.ndarray:
    """log2(l) / log2(e) + m * scale, as one fma."""
    lse = flush_array(fma_array(functions.log2(total), functions.rcp(LOG2E), flush_array(m * scalars.scale)))
    return np.where(np.isnan(lse), np.float32(-np.inf), lse) if nan_to_minus_inf else lse


def reciprocal_or_zero(functions: SpecialFunctions, total: np.ndarray) -> np.ndarray:
    """1 / l by v_rcp_f32, and 0 for a row that saw no key."""
    return np.where(total == 0, np.float32(0), functions.rcp(total))
