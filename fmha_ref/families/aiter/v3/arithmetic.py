"""The casts and the orders of sums in AITER's gfx942 and gfx950 objects, as read off the machine code.

In a forward, lanes 0-31 of a wave hold the scores of keys 0-3, 8-11 and so on, and lanes 32-63 hold the others. Each
half of the wave sums its own share of P.
"""

from collections.abc import Callable
from typing import NamedTuple

from fmha_ref.arith.casts import Cast, NanRule, Rounding
from fmha_ref.arith.formats import BF16
from fmha_ref.families.aiter.v3.objects import BackwardObject, ForwardObject
from fmha_ref.families.common import runs
from fmha_ref.tiles.sums import Carry, RowSum, Tree

Keys = tuple[int, ...]


def bf16_cast(rounding: Rounding | None) -> Cast:
    """None is the hardware's conversion. A rounding is integer code, which makes a NaN 0x7FFF unless it truncates."""
    if rounding is None:
        return Cast(BF16)
    return Cast(BF16, rounding, NanRule.UPPER_HALF if rounding is Rounding.TRUNCATE else NanRule.CANONICAL)


def ck_rounding(kernel: BackwardObject) -> Rounding:
    """How CK's convert_dq rounds to bf16 after this main kernel. AITER's build leaves that to CK, which truncates."""
    rounds = kernel.arch.startswith(kernel.release.ck.rounds_bf16_on)
    return Rounding.NEAREST_EVEN if rounds else Rounding.TRUNCATE


def interleaved(run: int) -> Keys:
    """Each half of a wave holds two adjacent runs, and the halves take turns. Runs of 4 give 0-3, 8-11, 4-7, 12-15."""
    return runs(run, 0, 2 * run, run, 3 * run)


class ForwardOrders(NamedTuple):
    """One forward's key tile, and the order of its sums. An empty order is the natural one."""

    keys: int
    column_order: Keys  # in Q K^T
    key_order: Keys  # in P V
    row_sum: RowSum


def _keys_of_half(half: int, keys: int) -> Keys:
    """The keys of a tile whose scores lie in lanes 0-31, or in lanes 32-63, by register."""
    return runs(4, *range(4 * half, keys, 8))


def _by_half(keys: int, tree: Callable[[Keys], Tree]) -> RowSum:
    """Each half of a wave keeps a running sum, and they meet after the last tile."""
    return RowSum(tuple(tree(_keys_of_half(half, keys)) for half in (0, 1)), (0, 1))


def _by_tile(keys: int, tree: Callable[[Keys], Tree]) -> RowSum:
    """The halves meet in every tile."""
    return RowSum((Carry((tree(_keys_of_half(0, keys)), tree(_keys_of_half(1, keys))), fused=False),))


def _one_chain(keys: Keys) -> Tree:
    """The tile's keys are added in turn, and their total to the running sum."""
    return Carry(keys, fused=False)


def _two_chains(keys: Keys) -> Tree:
    """v_pk_add_f32 adds the even and the odd registers apart."""
    return Carry((keys[::2], keys[1::2]), fused=False)


def _onto_the_sum(keys: Keys) -> Tree:
    """Each key is added straight to the running sum."""
    return (Carry(keys[0], fused=False), *keys[1:])


_FOURS = interleaved(4)
_EIGHTS = interleaved(8)
_FORWARD_ORDERS = {
    ("mi300", "bf16"): ForwardOrders(32, _FOURS, (), _by_half(32, _one_chain)),
    ("mi308", "bf16"): ForwardOrders(32, _FOURS, (), _by_half(32, _two_chains)),
    ("mi300", "fp8"): ForwardOrders(64, _EIGHTS, _FOURS, _by_half(64, _one_chain)),
    ("mi308", "fp8"): ForwardOrders(64, _EIGHTS, _FOURS, _by_half(64, _two_chains)),
    (128, "bf16"): ForwardOrders(64, (), _FOURS, _by_tile(64, lambda keys: keys)),
    (192, "bf16"): ForwardOrders(128, (), _FOURS, _by_tile(128, lambda keys: (keys[:32] + keys[32::2], keys[33::2]))),
    (128, "fp8"): ForwardOrders(128, (), _keys_of_half(0, 32) + _keys_of_half(1, 32), _by_half(128, _onto_the_sum)),
}


def forward_orders(kernel: ForwardObject) -> ForwardOrders:
    """The orders of an object. On gfx942 the device decides, and on gfx950 the head dim."""
    return _FORWARD_ORDERS[kernel.device or kernel.hdim_q, kernel.dtype]
