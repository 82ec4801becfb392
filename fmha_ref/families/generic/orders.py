"""The text by which a spec gives an order of adds: in a sum across lanes, or inside a matrix product."""

import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from fmha_ref.problem.errors import BadInput, NotModelled
from fmha_ref.tiles.sums import Tree, butterfly, pairwise_tree


def _chain(terms: Sequence[Tree]) -> Tree:
    return tuple(terms) if len(terms) > 1 else terms[0]


def _far(terms: Sequence[Tree]) -> Tree:
    """A butterfly in which the missing lanes of the upper half hold 0."""
    if len(terms) & len(terms) - 1 == 0:
        return butterfly(terms)
    half = 1 << len(terms).bit_length() - 1
    return butterfly([_chain(terms[lane::half]) for lane in range(half)])


def _near(terms: Sequence[Tree]) -> Tree:
    """A tree of neighbours in which the missing terms at the end are 0."""
    if len(terms) & len(terms) - 1 == 0:
        return pairwise_tree(terms)
    half = 1 << len(terms).bit_length() - 1
    return pairwise_tree(terms[:half]), _near(terms[half:])


def _pairs(terms: Sequence[Tree]) -> Tree:
    return _chain([_chain(terms[first : first + 2]) for first in range(0, len(terms), 2)])


def _packed(terms: Sequence[Tree]) -> Tree:
    return _chain([_near(terms[parity::2]) for parity in range(min(len(terms), 2))])


JOINS: dict[str, Callable[[Sequence[Tree]], Tree]] = {
    "chain": _chain,  # from left to right
    "near": _near,  # a tree: neighbours first
    "far": _far,  # a tree: term i and term i + n/2 first
    "pairs": _pairs,  # a chain of the sums of two neighbours
    "packed": _packed,  # a tree of the even terms plus a tree of the odd ones, as packed adds give it
}
_LEAST_DEPTH = 16  # of a matrix instruction
_JOIN = "|".join(JOINS)
_NUMBER = "[1-9][0-9]{0,2}"
_SUM = re.compile(rf"({_NUMBER})x({_NUMBER})\.({_JOIN})\.({_JOIN})(?:/({_NUMBER})x({_NUMBER})\.({_JOIN}))?")


class SumOrder(NamedTuple):
    """`4x2.chain.far/2x8.far`: runs of 8 terms go to 2 waves in turn, and a wave's runs of 2 to its 4 lanes in turn.

    A lane adds its terms as a `chain`, `far` joins the lanes, and the last `far` the waves. One wave needs no `/` part.
    """

    lanes: int
    run: int
    in_lane: str
    across_lanes: str
    waves: int = 1
    wave_run: int = 1
    across_waves: str = "chain"

    @classmethod
    def parse(cls, option: str, text: str) -> "SumOrder":
        """Read the value of an option."""
        match = _SUM.fullmatch(text)
        if not match:
            raise BadInput(
                f"{option}={text} is not LANESxRUN.JOIN.JOIN or LANESxRUN.JOIN.JOIN/WAVESxRUN.JOIN, as in "
                f"4x2.chain.far/2x8.far. A JOIN is one of {', '.join(JOINS)}"
            )
        lanes, run, in_lane, across_lanes, waves, wave_run, across_waves = match.groups()
        order = cls(int(lanes), int(run), in_lane, across_lanes)
        return order._replace(waves=int(waves), wave_run=int(wave_run), across_waves=across_waves) if waves else order

    def lane_sums(self, count: int) -> list[list[Tree]]:
        """For each wave, the sum of each of its lanes. One that gets none of the `count` terms is left out."""
        by_wave = _dealt(list(range(count)), self.waves, self.wave_run)
        return [[JOINS[self.in_lane](own) for own in _dealt(terms, self.lanes, self.run)] for terms in by_wave]

    def joined(self, lane_sums: Sequence[Sequence[Tree]]) -> Tree:
        """The total of what `lane_sums` gave."""
        return JOINS[self.across_waves]([JOINS[self.across_lanes](lanes) for lanes in lane_sums])

    def tree(self, count: int) -> Tree:
        """The whole sum of so many terms."""
        return self.joined(self.lane_sums(count))


def roundings(tree: Tree) -> int:
    """The most adds that one term goes through."""
    if not isinstance(tree, tuple):
        return 0
    return max(roundings(branch) + len(tree) - max(place, 1) for place, branch in enumerate(tree))


def _dealt(terms: list[int], lanes: int, run: int) -> list[list[int]]:
    dealt: list[list[int]] = [[] for _ in range(lanes)]
    for place, term in enumerate(terms):
        dealt[place // run % lanes].append(term)
    return [hand for hand in dealt if hand]


@cache
def product_order(option: str, text: str) -> tuple[int, ...]:
    """The `order` of a Gemm. With `AxBxC`, each of A groups of lanes holds B runs of C neighbouring products.

    The instruction takes the first run of every group, then the second, and so on. `natural` is ascending.
    """
    if text == "natural":
        return ()
    if not re.fullmatch(r"[1248]x([1248]|16)x([1248]|16|32)", text):
        raise BadInput(f"{option}={text} is not natural or AxBxC, three small powers of two as in 2x2x4")
    shape = [int(extent) for extent in text.split("x")]
    return tuple(np.arange(np.prod(shape)).reshape(shape).swapaxes(0, 1).ravel().tolist())


@cache
def rotated(order: tuple[int, ...], first: int, depth: int) -> tuple[int, ...]:
    """The `order` of two products that share an accumulator: that of the terms from `first` on, and then the rest."""
    period = max(len(order), _LEAST_DEPTH)
    if first % period or depth % period:
        raise NotModelled(f"qk_first=rope is modelled only where both head dims are multiples of {period}")
    runs = np.roll(np.arange(depth), -first).reshape(-1, len(order) or 1)
    return tuple(runs[:, list(order) or [0]].ravel().tolist())
