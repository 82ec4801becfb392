"""What the gfx942 and gfx950 objects compute alike in both directions."""

from fmha_ref.arith.casts import Cast, NanRule, Rounding
from fmha_ref.arith.formats import Format
from fmha_ref.kernels.common import runs

__all__ = ["cast_of", "interleaved"]


def cast_of(elements: Format, rounding: Rounding | None) -> Cast:
    """None is the hardware's conversion. The others are integer code, which turns a NaN into 0x7FFF if it rounds."""
    if rounding is None:
        return Cast(elements)
    return Cast(elements, rounding, NanRule.UPPER_HALF if rounding is Rounding.TRUNCATE else NanRule.CANONICAL)


def interleaved(run: int, lanes: int, reads: int) -> tuple[int, ...]:
    """The order of a sum in which each of `lanes` holds `reads` runs that are adjacent, and gives one at a time."""
    return runs(run, *(run * (lane * reads + read) for read in range(reads) for lane in range(lanes)))
