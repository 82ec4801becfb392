"""The operands of one block of outputs, ROWS by LANES, as the adders see them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from fmha_ref.arith.matrix.isa import LANES
from fmha_ref.arith.vector import Array, Vec, minimum

SCALE_BLOCK = 32


@dataclass(frozen=True)
class Block:
    """Indices of k count from the start of the current step."""

    left: Array
    left_width: Vec
    right: Array
    left_scales: Array  # [ROWS, blocks]
    right_scales: Array  # [blocks, columns]
    scale_blocks: Vec
    columns: Vec

    def at(self, k: Vec) -> "Block":
        return replace(
            self,
            left=self.left + k,
            right=self.right + k * (2 * LANES),
            left_scales=self.left_scales + (k >> 5),
            right_scales=self.right_scales + (k >> 5) * self.columns,
        )

    def a(self, row: Vec | int, k: int) -> Vec:
        return (self.left + self.left_width * row)[k]

    def b(self, k: int) -> Vec:
        return self.right.load(2 * LANES * k, LANES)

    def scales(self, row: Vec | int) -> tuple[Vec, Vec]:
        return self.left_scales[self.scale_blocks * row], self.right_scales.load(0, LANES)

    def depth(self, ks: Iterable[int]) -> Vec:
        """For each row and column, as a byte: the depth of the largest of these products."""

        def of_product(k: int) -> Vec:
            a = self.a(4, k).broadcast(LANES).view(np.uint8)
            return a.generic("uadd.sat", self.right.load(2 * LANES * k + LANES, LANES).view(np.uint8))

        return minimum(*map(of_product, ks))
