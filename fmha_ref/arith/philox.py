"""The random bytes of CK Tile's dropout: Philox-4x32 with seven rounds.

A byte depends on the seed, the offset, the (batch, head) slice, the row and the key, and on no tile or architecture.
"""

import numpy as np
from numpy import uint64

from fmha_ref.arith.jit import inline, jit

_ROUNDS = 7
_MULTIPLIERS = uint64(0xD2511F53), uint64(0xCD9E8D57)
_KEY_STEPS = uint64(0x9E3779B9), uint64(0xBB67AE85)
_LOW, _HALF = uint64(0xFFFFFFFF), uint64(32)
_BLOCK = 32  # a wave draws 32 rows by 32 keys at once, 16 bytes in each of its 64 lanes
_LANES = 64


def dropout_bytes(seed: int, offset: int, slice_index: int, row0: int, rows: int, key0: int, keys: int) -> np.ndarray:
    """uint8 [keys, rows], C-contiguous. `slice_index` is batch * heads + query head."""
    first, skipped = divmod(row0, _BLOCK)
    words = np.empty((keys, -(-(skipped + rows) // _BLOCK) * _BLOCK // 8), uint64)
    _draw(uint64(seed), uint64((int(offset) + _LANES * int(slice_index)) % 2**64), first, key0, words)
    return np.ascontiguousarray(words.view(np.uint8)[:, skipped : skipped + rows])


def keep_threshold(dropout_p: float) -> int:
    """An element is kept if its byte is at most this."""
    return int((np.float32(1) - np.float32(dropout_p)) * np.float32(255))


@inline
def philox(seed: uint64, low: uint64, high: uint64) -> tuple[uint64, uint64]:
    """The 128 random bits of a 128-bit counter, both as their low and high halves."""
    x0, x1, x2, x3 = low & _LOW, low >> _HALF, high & _LOW, high >> _HALF
    key0, key1 = seed & _LOW, seed >> _HALF
    for _ in range(_ROUNDS):
        a, b = _MULTIPLIERS[0] * x0, _MULTIPLIERS[1] * x2
        x0, x1, x2, x3 = b >> _HALF ^ x1 ^ key0, b & _LOW, a >> _HALF ^ x3 ^ key1, a & _LOW
        key0, key1 = key0 + _KEY_STEPS[0] & _LOW, key1 + _KEY_STEPS[1] & _LOW
    return x0 | x1 << _HALF, x2 | x3 << _HALF


@jit
def _draw(seed: uint64, offset: uint64, first_block: int, key0: int, words: np.ndarray) -> None:
    """A word is eight rows of one key. Lane `key % 32` has rows 0-7 and 16-23 of a block; 32 lanes on are the rest."""
    keys = len(words)
    low, high = np.empty(keys, uint64), np.empty(keys, uint64)
    for block in range(words.shape[1] // 4):
        for half in range(2):
            for j in range(keys):  # apart from the strided stores below, so that it vectorises
                key = key0 + j
                position = uint64(first_block + block) | uint64(key // _BLOCK) << _HALF
                low[j], high[j] = philox(seed, offset + uint64(key % _BLOCK + _BLOCK * half), position)
            for j in range(keys):
                words[j, 4 * block + half], words[j, 4 * block + half + 2] = low[j], high[j]
