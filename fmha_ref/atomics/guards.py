"""How a kernel forms a tensor's addresses, and what stops an access that runs past its end."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fmha_ref.atomics.layout import Slice

U32 = 2**32
REJECTED = 2**31  # CK adds this to the offset of a store whose coordinate test fails, and leaves it to the bound


@dataclass(frozen=True)
class RangeRule:
    """One generation's check of a raw buffer access against `num_records`."""

    wraps: bool  # offsets and num_records have 32 bits
    spare: int  # bytes that a dword must leave free when its vector crosses the end

    def keeps(self, offsets: np.ndarray, size: int, within: np.ndarray, lane_bytes: int, bound: int) -> np.ndarray:
        """Which elements of `size` bytes are in range. Each lies `within` bytes into an access of `lane_bytes`."""
        start = offsets - within
        if lane_bytes <= 4:
            return start + max(lane_bytes, size) <= bound
        return (start + lane_bytes <= bound) | (start + within // 4 * 4 + 4 + self.spare <= bound)


DWORD_RULE = RangeRule(wraps=True, spare=0)  # measured on gfx950, gfx1100 and gfx1201; assumed on gfx90a and gfx942
GFX1250_RULE = RangeRule(wraps=False, spare=4)
RANGE_RULES = {"dword_rule": DWORD_RULE, "gfx1250_rule": GFX1250_RULE}  # by the name in `Gpu.range_rule`


# Bounds, in elements from the slice's base.


def last_element(slice_: Slice) -> int:
    return (slice_.rows - 1) * slice_.stride + slice_.columns if slice_.rows and slice_.columns else 0


def last_row(slice_: Slice) -> int:
    return slice_.rows * slice_.stride


# A slice's offset from its tensor, in bytes.


def wide(slice_: Slice, itemsize: int) -> int:
    return slice_.offset * itemsize


def int32_strides(slice_: Slice, itemsize: int) -> int:
    """64-bit products of strides that were passed as int32."""
    return sum(position * ((stride + 2**31) % U32 - 2**31) for position, stride in slice_.terms.values()) * itemsize


def summed_in_32_bits(slice_: Slice, itemsize: int) -> int:
    return slice_.offset * itemsize % U32


@dataclass(frozen=True)
class Guard:
    """One stage's way into one tensor. Rows and columns are those of the matrix in memory."""

    rows: bool = False  # a coordinate test: a load beyond the last row gives `filler`, and a store is not made
    columns: bool = False
    bound: Callable[[Slice], int] | None = last_element  # None is a raw pointer
    rule: RangeRule = DWORD_RULE
    lane_bytes: int = 0  # of one lane's access, if more than an element
    filler: int = 0  # the byte that a failed coordinate test gives; a failed bound always gives 0
    offset: Callable[[Slice, int], int] = wide
    strides_of: str | None = None  # the kernel uses this other tensor's strides
    assumed: tuple[tuple[str, int], ...] = ()  # by axis, strides in elements that it uses in place of the true ones
    batch_from: str | None = None  # the assumed batch stride is computed from this other tensor's
    spans_splits: bool = False  # one descriptor covers all splits, so the split's offset is part of the lane's
    lanes_off: bool = False  # a failed coordinate test turns the lane off, so nothing is left to the bound
    needs_work: bool = False  # a workgroup whose tile the mask hides whole returns before this load
    lookahead: int = 0  # rows that are prefetched beyond those used
    spills: bool = False  # by design, columns of padding fall on the head's next row; that is reported as padding


PREDICATED = Guard(rows=True, columns=True, bound=None)
RAW = Guard(bound=None)
