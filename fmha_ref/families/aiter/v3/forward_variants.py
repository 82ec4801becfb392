"""The order of operations in each of AITER's gfx942 and gfx950 forwards, as read off the machine code."""

from collections.abc import Callable
from typing import NamedTuple

from fmha_ref.families.aiter.v3.arithmetic import interleaved
from fmha_ref.families.aiter.v3.objects import ForwardObject
from fmha_ref.families.common import runs
from fmha_ref.tiles.sums import Carry, RowSum, Tree

Keys = tuple[int, ...]


class Variant(NamedTuple):
    keys: int
    column_order: Keys  # in Q K^T
    key_order: Keys  # in P V
    row_sum: RowSum
    core: str = "cdna3"


def _held(half: int, keys: int) -> Keys:
    """The keys of a tile whose scores lie in lanes 0-31, or in lanes 32-63, by register."""
    return runs(4, *range(4 * half, keys, 8))


def _by_half(keys: int, tree: Callable[[Keys], Tree]) -> RowSum:
    """Each half of a wave keeps a running sum, and they meet after the last tile."""
    return RowSum(tuple(tree(_held(half, keys)) for half in (0, 1)), (0, 1))


def _by_tile(keys: int, tree: Callable[[Keys], Tree]) -> RowSum:
    """The halves meet in every tile."""
    return RowSum((Carry((tree(_held(0, keys)), tree(_held(1, keys))), fused=False),))


def _one_chain(keys: Keys) -> Tree:
    return Carry(keys, fused=False)


def _two_chains(keys: Keys) -> Tree:
    """v_pk_add_f32."""
    return Carry((keys[::2], keys[1::2]), fused=False)


def _onto_the_sum(keys: Keys) -> Tree:
    return (Carry(keys[0], fused=False), *keys[1:])


_FOURS, _EIGHTS = interleaved(4, 2, 2), interleaved(8, 2, 2)
_VARIANTS = {
    ("mi300", "bf16"): Variant(32, _FOURS, (), _by_half(32, _one_chain)),
    ("mi308", "bf16"): Variant(32, _FOURS, (), _by_half(32, _two_chains)),
    ("mi300", "fp8"): Variant(64, _EIGHTS, _FOURS, _by_half(64, _one_chain), "cdna3_fp8"),
    ("mi308", "fp8"): Variant(64, _EIGHTS, _FOURS, _by_half(64, _two_chains), "cdna3_fp8"),
    (128, "bf16"): Variant(64, (), _FOURS, _by_tile(64, lambda keys: keys)),
    (192, "bf16"): Variant(128, (), _FOURS, _by_tile(128, lambda keys: (keys[:32] + keys[32::2], keys[33::2]))),
    (128, "fp8"): Variant(128, (), _held(0, 32) + _held(1, 32), _by_half(128, _onto_the_sum), "cdna4_narrow"),
}


def variant_of(kernel: ForwardObject) -> Variant:
    """On gfx942 the device decides, and on gfx950 the head dim."""
    return _VARIANTS[kernel.device or kernel.hdim_q, kernel.dtype]
