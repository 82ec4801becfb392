"""The shapes of a grid that no instance takes."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from fmha_ref.families.choice import Choice
from fmha_ref.problem.problem import Problem


class Hole(NamedTuple):
    hdim: int
    seqlen_q: int
    seqlen_k: int
    cause: str


def find_holes(
    choose: Callable[[Problem], Choice[Any]],
    like: Problem,
    hdims: Iterable[int],
    seqlens_q: Iterable[int],
    seqlens_k: Iterable[int],
) -> list[Hole]:
    """Ask a dispatcher for every shape of the grid, with the type, mode and features of `like`."""
    shapes = itertools.product(hdims, seqlens_q, seqlens_k)
    choices = ((shape, choose(_reshaped(like, *shape))) for shape in shapes)
    return [Hole(*shape, choice.cause) for shape, choice in choices if choice.instance is None]


def _reshaped(like: Problem, hdim: int, seqlen_q: int, seqlen_k: int) -> Problem:
    def starts(length: int) -> tuple[int, ...] | None:
        return tuple(length * entry for entry in range(like.batch + 1)) if like.varlen else None

    return replace(
        like,
        hdim_q=hdim,
        hdim_v=hdim,
        seqlens_q=(seqlen_q,) * like.batch,
        seqlens_k=(seqlen_k,) * like.batch,
        starts_q=starts(seqlen_q),
        starts_k=starts(seqlen_k),
        launch_seqlen_q=like.launch_seqlen_q and max(like.launch_seqlen_q, seqlen_q),
        launch_seqlen_k=like.launch_seqlen_k and max(like.launch_seqlen_k, seqlen_k),
    )
