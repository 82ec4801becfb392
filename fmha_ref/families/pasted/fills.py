"""The values that C++ test programs fill a tensor with, as libstdc++'s engines and distributions give them.

A fill runs through a tensor in the order of its memory. Only the rows that are asked for are computed: `minstd_rand`
jumps ahead to each, and `mt19937` runs past the others.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from fmha_ref.arith.casts import Cast
from fmha_ref.arith.host_math import cosf, logf
from fmha_ref.problem.tensors import row_index
from fmha_ref.problem.untouched import untouched_zeros

# From the places at which some rows start, and their length, to float32 [rows, length]. Places only ever ascend.
Stream = Callable[[np.ndarray, int], np.ndarray]

_CHUNK = 1 << 16  # elements made at a time: the temporaries stay in the cache
_MINSTD_MODULUS = 2**31 - 1
_MINSTD_MULTIPLIER = 48271
_BELOW_ONE = np.nextafter(np.float32(1), np.float32(0))


@dataclass(frozen=True)
class Uniform:
    """`uniform_real_distribution<float>`, on `mt19937` or on `minstd_rand`."""

    low: float
    high: float
    integers: bool = False  # Each value goes through `std::round`.
    minstd: bool = False

    def stream(self, seed: int) -> Stream:
        """The values for this seed."""
        words = _minstd(seed) if self.minstd else _in_order(_mt19937_blocks(seed))
        low = np.float32(self.low)
        width = np.float32(self.high) - low

        def values(starts: np.ndarray, length: int) -> np.ndarray:
            x = _canonical(words(starts, length), 31 if self.minstd else 32) * width + low
            return _round_away(x) if self.integers else x

        return values


@dataclass(frozen=True)
class Normal:
    """`normal_distribution<float>` on `mt19937`."""

    mean: float
    variance: float
    integers: bool = False

    def stream(self, seed: int) -> Stream:
        """The values for this seed."""
        standard = _in_order(map(_polar_method, _mt19937_blocks(seed)))
        deviation = np.sqrt(np.float32(self.variance))

        def values(starts: np.ndarray, length: int) -> np.ndarray:
            x = standard(starts, length) * deviation + np.float32(self.mean)
            return _round_away(x) if self.integers else x

        return values


@dataclass(frozen=True)
class WholeCosine:
    """The cosine of each element's place, converted to `int`. Nearly all are 0."""

    def stream(self, seed: int) -> Stream:
        """The values, which need no seed."""
        return lambda starts, length: cosf(starts[:, None] + np.arange(length)).astype(np.int32).astype(np.float32)


Distribution = Uniform | Normal | WholeCosine


def mt19937(seed: int) -> Iterator[int]:
    """The words of `std::mt19937(seed)`, which is torch's CPU generator too."""
    return itertools.chain.from_iterable(block.tolist() for block in _mt19937_blocks(seed, 624))


def fill(
    stream: Stream, cast: Cast, shape: Mapping[str, int], order: str, rows: np.ndarray | None = None
) -> np.ndarray:
    """A tensor with the axes of `shape`, whose memory has them in `order`, from the slowest to the fastest.

    With `rows`, which are numbered over all axes of `shape` but the last, the others may be left 0.
    """
    tensor = untouched_zeros(tuple(shape.values()), cast.format.dtype)
    axes = [list(shape).index(axis) for axis in order]
    memory = tensor.transpose(axes)
    length = memory.shape[-1]
    if rows is None or axes[-1] != tensor.ndim - 1:
        memory_rows = np.arange(math.prod(memory.shape[:-1]) if length else 0)
    else:
        index = row_index(tensor, rows)
        memory_rows = np.sort(np.ravel_multi_index([index[axis] for axis in axes[:-1]], memory.shape[:-1]))
    step = max(_CHUNK // max(length, 1), 1)
    for first in range(0, len(memory_rows), step):
        chunk = memory_rows[first : first + step]
        memory[row_index(memory, chunk)] = cast.encode(stream(chunk * length, length))
    return tensor


def _mt19937_blocks(seed: int, size: int = _CHUNK) -> Iterator[np.ndarray]:
    state = np.random.RandomState(seed)  # numpy keeps this stream frozen
    while True:
        yield state.randint(0, 2**32, size, dtype=np.uint32)


def _in_order(blocks: Iterator[np.ndarray]) -> Stream:
    """Pick rows out of a sequence that can only be read from its start."""
    block = next(blocks)
    block_start = 0

    def pick(starts: np.ndarray, length: int) -> np.ndarray:
        nonlocal block, block_start
        places = (starts[:, None] + np.arange(length)).ravel()
        parts = []
        while True:
            count = np.searchsorted(places, block_start + len(block))
            parts.append(block[places[:count] - block_start])
            places = places[count:]
            if not len(places):
                return np.concatenate(parts).reshape(-1, length)
            block_start += len(block)
            block = next(blocks)

    return pick


def _minstd(seed: int) -> Stream:
    """`minstd_rand`'s words, less their minimum of 1. Word n is the seed times the multiplier to the power n + 1."""
    state = seed % _MINSTD_MODULUS or 1

    def words(starts: np.ndarray, length: int) -> np.ndarray:
        before_row = _multiplier_to(starts) * state % _MINSTD_MODULUS
        products = before_row[:, None] * _multiplier_to(np.arange(1, length + 1))
        products -= products // _MINSTD_MODULUS * _MINSTD_MODULUS  # numpy's `%` is several times slower
        return products.astype(np.int32) - 1

    return words


def _multiplier_to(exponents: np.ndarray) -> np.ndarray:
    powers = np.ones(len(exponents), np.int64)
    for bit in range(int(exponents.max()).bit_length()):
        factor = pow(_MINSTD_MULTIPLIER, 2**bit, _MINSTD_MODULUS)
        powers = np.where(exponents >> bit & 1, powers * factor % _MINSTD_MODULUS, powers)
    return powers


def _canonical(words: np.ndarray, bits: int) -> np.ndarray:
    """`generate_canonical<float>`, which takes one word. A word that rounds up to 1 gives the float below."""
    return np.minimum(words.astype(np.float32) * np.float32(2.0**-bits), _BELOW_ONE)


def _polar_method(words: np.ndarray) -> np.ndarray:
    """Marsaglia's: each pair of words that lands inside the unit circle gives two values, y's first."""
    x, y = (2 * _canonical(words, 32) - 1).reshape(-1, 2).T
    squared = x * x + y * y
    inside = (squared <= 1) & (squared != 0)
    squared = squared[inside]
    factor = np.sqrt(-2 * logf(squared) / squared)
    return np.stack([y[inside] * factor, x[inside] * factor], axis=1).ravel()


def _round_away(x: np.ndarray) -> np.ndarray:
    """`std::round`: ties go away from zero, and a small negative value gives -0."""
    return np.trunc(x.astype(np.float64) + np.copysign(0.5, x)).astype(np.float32)
