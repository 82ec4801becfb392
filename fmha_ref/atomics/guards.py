"""What stops an access that runs past the end of its data: a kernel's coordinate tests, and a GPU's buffer bound."""

from dataclasses import dataclass

import numpy as np

U32 = 2**32
REJECTED = 2**31  # a kernel may add this to the offset of a store that fails a test, so that the bound stops it


@dataclass(frozen=True)
class RangeRule:
    """One generation's check of a raw buffer access against `num_records`."""

    wraps: bool  # offsets and num_records have 32 bits
    spare: int  # bytes that a dword must leave free when its vector crosses the end

    def keeps(
        self, offsets: np.ndarray, size: int, within: np.ndarray, lane_bytes: int, bound: np.ndarray | int
    ) -> np.ndarray:
        """Which elements of `size` bytes are in range. Each lies `within` bytes into an access of `lane_bytes`."""
        start = offsets - within
        if lane_bytes <= 4:
            return start + max(lane_bytes, size) <= bound
        return (start + lane_bytes <= bound) | (start + within // 4 * 4 + 4 + self.spare <= bound)


DWORD_RULE = RangeRule(wraps=True, spare=0)  # measured on gfx950, gfx1100 and gfx1201; assumed on gfx90a and gfx942
GFX1250_RULE = RangeRule(wraps=False, spare=4)
RANGE_RULES = {"dword_rule": DWORD_RULE, "gfx1250_rule": GFX1250_RULE}  # by the name in `Gpu.range_rule`


@dataclass(frozen=True)
class Checks:
    """How one kind of access is tested. Rows and columns are those of the matrix in memory."""

    rows: bool = False  # a coordinate test: a load beyond the last row gives `filler`, and a store is not made
    columns: bool = False
    rule: RangeRule = DWORD_RULE
    lane_bytes: int = 0  # of one lane's access, if more than an element; the column test looks at its first element
    filler: int = 0  # the byte that a failed coordinate test gives; a failed bound always gives 0
    lanes_off: bool = False  # a failed coordinate test turns the lane off, so nothing is left to the bound
