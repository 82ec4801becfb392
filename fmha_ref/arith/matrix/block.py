"""The operands of one block of outputs, ROWS by LANES, as the adders see them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from fmha_ref.arith.matrix.isa import LANES
from fmha_ref.arith.matrix.packing import LEFT_STRIDE, RIGHT_STRIDE
from fmha_ref.arith.vector import Array, Vec, minimum

SCALE_BLOCK = 32


@dataclass(frozen=True)
class Scales:
    """e8m0 bytes [K / SCALE_BLOCK, lines]."""

    codes: Array
    lines: Vec

    def at(self, k: Vec) -> "Scales":
        """The scales from the block that holds k on."""
        return Scales(self.codes + (k >> SCALE_BLOCK.bit_length() - 1) * self.lines, self.lines)


@dataclass(frozen=True)
class BlockOperands:
    """Indices of k count from the start of the current step."""

    step: int
    left: Array
    left_depths: Array
    right: Array
    left_scales: Scales
    right_scales: Scales

    def at(self, k: Vec) -> "BlockOperands":
        """The same operands, with k as the start of the step."""
        return replace(
            self,
            left=self.left + k * LEFT_STRIDE,
            left_depths=self.left_depths + k * LEFT_STRIDE,
            right=self.right + k * RIGHT_STRIDE,
            left_scales=self.left_scales.at(k),
            right_scales=self.right_scales.at(k),
        )

    def a(self, row: Vec | int, k: int) -> Vec:
        """a[row, k], a scalar."""
        return (self.left + row)[LEFT_STRIDE * k]

    def b(self, k: int) -> Vec:
        """b[k, :], with a column in each lane."""
        return self.right.load(RIGHT_STRIDE * k, LANES)

    def scales(self, row: Vec | int) -> tuple[Vec, Vec]:
        """The step's scale of a row of a, and those of the columns of b."""
        return self.left_scales.codes[row], self.right_scales.codes.load(0, LANES)

    def depth(self, ks: Iterable[int]) -> Vec:
        """For each column and row, as a byte: the depth of the largest of these products."""

        def of_product(k: int) -> Vec:
            a = self.left_depths[LEFT_STRIDE * k].broadcast(LANES).view(np.uint8)
            return a.generic("uadd.sat", self.right.load(RIGHT_STRIDE * k + LANES, LANES).view(np.uint8))

        return reduce(minimum, map(of_product, ks))
