"""A dispatcher's answer: the instance that runs, and why the others do not. Also the shapes for which it has none."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, Protocol, TypeVar

from fmha_ref.problem.errors import NoKernel
from fmha_ref.problem.paging import shuffled_paging
from fmha_ref.problem.printing import ShownAsText
from fmha_ref.problem.problem import Problem


class KernelInstance(Protocol):
    """One compiled kernel of upstream's. Each family has its own frozen record, and equal kernels have equal reprs."""

    @property
    def name(self) -> str:
        """Upstream's name for the kernel."""


InstanceT = TypeVar("InstanceT", bound=KernelInstance, covariant=True)


class Refusal(NamedTuple):
    """A kernel that the dispatcher passed over, by upstream's name, and the reason."""

    candidate: str
    reason: str


@dataclass(frozen=True, repr=False)
class Choice(ShownAsText, Generic[InstanceT]):
    """What a dispatcher picks for one pass. `instance` is None if upstream has no kernel for the problem."""

    instance: InstanceT | None
    refused: tuple[Refusal, ...] = ()  # the candidates that were tried before the instance, or all of them
    path: tuple[str, ...] = ()  # the dispatcher's steps, in words
    cause: str = ""  # without an instance: one message that says why
    doubts: tuple[str, ...] = ()  # why a checkout's own dispatcher might pick another

    @property
    def name(self) -> str | None:
        """Upstream's name for the instance."""
        return self.instance.name if self.instance else None

    def __repr__(self) -> str:
        return f"Choice({self.name or 'no kernel'})"

    def __str__(self) -> str:
        lines = [self.name or "no kernel", *(f"  {step}" for step in (*self.path, *self.doubts))]
        for reason, refusals in itertools.groupby(self.refused, lambda refusal: refusal.reason):
            first, *others = (name for name, _ in refusals)
            lines.append(f"  not {first} and {len(others)} more" if others else f"  not {first}")
            lines.append(f"      {reason}")
        return "\n".join(lines)

    def require(self) -> InstanceT:
        """Return the instance, or raise NoKernel with the cause."""
        if self.instance is None:
            raise NoKernel(self.cause)
        return self.instance


def total_lengths(problem: Problem) -> tuple[int, int]:
    """The seqlen_q and seqlen_k that AITER and flash-attention pass on, which in group mode are the totals."""
    if problem.starts_q and problem.starts_k:
        return problem.starts_q[-1], problem.starts_k[-1]
    return problem.max_seqlen_q, problem.max_seqlen_k


class DispatchHole(NamedTuple):
    """A shape that no instance takes."""

    hdim: int
    seqlen_q: int
    seqlen_k: int
    cause: str


def find_holes(
    choose: Callable[[Problem], Choice[KernelInstance]],
    like: Problem,
    hdims: Iterable[int],
    seqlens_q: Iterable[int],
    seqlens_k: Iterable[int],
) -> list[DispatchHole]:
    """Ask a dispatcher for every shape of the grid, with the type, mode and features of `like`."""
    holes = []
    for shape in itertools.product(hdims, seqlens_q, seqlens_k):
        choice = choose(_reshaped(like, *shape))
        if choice.instance is None:
            holes.append(DispatchHole(*shape, choice.cause))
    return holes


def _reshaped(like: Problem, hdim: int, seqlen_q: int, seqlen_k: int) -> Problem:
    def starts(length: int) -> tuple[int, ...] | None:
        return tuple(length * entry for entry in range(like.batch + 1)) if like.varlen else None

    seqlens_k = (seqlen_k,) * like.batch
    paging = like.paging and shuffled_paging(seqlens_k, like.paging.page_size, v_in_k=like.paging.v_in_k)
    return replace(
        like,
        hdim_q=hdim,
        hdim_v=hdim,
        seqlens_q=(seqlen_q,) * like.batch,
        seqlens_k=seqlens_k,
        starts_q=starts(seqlen_q),
        starts_k=None if paging else starts(seqlen_k),
        paging=paging,
        launch_seqlen_q=like.launch_seqlen_q and max(like.launch_seqlen_q, seqlen_q),
        launch_seqlen_k=like.launch_seqlen_k and max(like.launch_seqlen_k, seqlen_k),
    )
