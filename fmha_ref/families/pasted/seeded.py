"""The choices that upstream's programs draw from a seed, and that change the problem."""

from collections.abc import Iterator

import numpy as np

from fmha_ref.problem.errors import BadInput

MAX_MOVES = 2**19


def mt19937(seed: int) -> Iterator[int]:
    """The words of `std::mt19937(seed)`, which is torch's CPU generator too. numpy keeps this stream frozen."""
    state = np.random.RandomState(seed)
    while True:
        yield from state.randint(0, 2**32, 624, dtype=np.uint32).tolist()


def _below(words: Iterator[int], count: int) -> int:
    """`std::uniform_int_distribution` of libstdc++ 11 and later: Lemire's method."""
    product = next(words) * count
    while product % 2**32 < 2**32 % count:
        product = next(words) * count
    return product >> 32


def draw_lengths(words: Iterator[int], count: int, mean: int, most: int) -> list[int]:
    """CK's `generate_seqlens`: equal lengths, then single rows moved between random sequences. -1 is no limit."""
    most = most if most > 0 else 2**31 - 1
    lengths = [min(max(mean, 1), most)] * count
    if (moves := mean * (count // 2)) > MAX_MOVES:
        raise BadInput(f"drawing {count} lengths around {mean} takes too long: list each one in -s and -s_k")
    for _ in range(moves):
        giver = _below(words, count)
        if lengths[giver] > 1:
            taker = (giver + 1 + _below(words, count - 1)) % count
            if lengths[taker] < most:
                lengths[giver] -= 1
                lengths[taker] += 1
    return lengths
