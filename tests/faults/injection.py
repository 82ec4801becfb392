"""What a fault is made of: a resolved kernel and a case, and ways to alter their records. No pipeline knows a fault."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from fmha_ref.atomics.adds import AtomicAdd
from fmha_ref.backends.interface import Settings
from fmha_ref.backends.model import execute
from fmha_ref.families.kernel import Direction, Kernel
from fmha_ref.problem.case import Case
from fmha_ref.problem.problem import Problem, Sequence
from fmha_ref.problem.tensors import Tensors
from fmha_ref.tiles.mask import Window
from fmha_ref.tiles.work import Work, WorkRow


class Site(NamedTuple):
    """Where a fault lies, as its author states it: the first output that it reaches, and which part. None is all."""

    stage: str
    batches: range | None = None
    heads: range | None = None
    rows: range | None = None
    columns: range | None = None
    terms: range | None = None  # of the output's sum: keys in o and dq, query rows in dk and dv


@dataclass(frozen=True)
class Rig:
    """A run that is about to be made."""

    kernel: Kernel
    case: Case
    between: Callable[[Tensors], Tensors] = dict  # from the forward's outputs, or D, to what the backward reads
    seen: Tensors = field(default_factory=dict)  # inputs as the kernel reads them, where that is not as they are

    @property
    def problem(self) -> Problem:
        return self.case.problem

    def altered(self, direction: Direction, **fields: Any) -> "Rig":
        pass_kernel = self.kernel.passes[direction]
        passes = {
            **self.kernel.passes,
            direction: pass_kernel._replace(pipeline=replace(pass_kernel.pipeline, **fields)),
        }
        return replace(self, kernel=replace(self.kernel, passes=passes))

    def with_part(self, direction: Direction, name: str, **fields: Any) -> "Rig":
        """Other fields in one part of a pipeline, such as its softmax."""
        return self.altered(
            direction, **{name: replace(getattr(self.kernel.passes[direction].pipeline, name), **fields)}
        )

    def with_window(self, direction: Direction, alter: Callable[[Window], Any]) -> "Rig":
        return self.altered(direction, score=self.kernel.passes[direction].pipeline.with_window(alter).score)

    def with_schedule(self, direction: Direction, site: Site, alter: Callable[[list[WorkRow]], list[WorkRow]]) -> "Rig":
        """Another list of workgroups for the site's batches and heads."""
        usual = self.kernel.passes[direction].pipeline.schedule

        def schedule(sequence: Sequence, head: int) -> Work:
            work = usual(sequence, head)
            hit = sequence.batch in (site.batches or [sequence.batch]) and head in (site.heads or [head])
            return Work(*map(np.array, zip(*alter(work.rows()), strict=True))) if hit else work

        return self.altered(direction, schedule=schedule, kind_of_head=lambda sequence, head: (sequence, head))

    def with_add(self, land: "Landing") -> "Rig":
        return self.with_part("backward", "dq", add=_Add("faulty", land=land))

    def dump(self) -> Case:
        """The true inputs and spec, with this run's outputs. One thread, since some altered records count calls."""
        read = replace(self.case, tensors=self.case.tensors | self.seen)
        run = execute(self.kernel, read, Settings(threads=1), self.between)
        return replace(self.case, tensors=self.case.inputs | run.outputs)


Landing = Callable[[np.ndarray, np.ndarray, np.ndarray], None]
"""In place of an atomic add: dq_acc's elements, the index of each row's first, and the rows."""


@dataclass(frozen=True)
class _Add(AtomicAdd):
    land: Any = None

    def add_rows(self, elements: np.ndarray, starts: np.ndarray, values: np.ndarray) -> None:
        self.land(elements, starts, values)


class Masking(NamedTuple):
    """In place of a Window: `hide(s, key, row)` may do anything to the [heads, keys, rows] scores of some tiles."""

    hide: Callable[[np.ndarray, int, int], None]


class Fault(NamedTuple):
    name: str
    inject: Callable[[Rig], tuple[Rig, Site]]
    logic: bool = True  # otherwise it is a choice of precision that upstream also ships on purpose
    masks: tuple[str, ...] = ("none", "bottom_right")  # under which it has an effect


def one(at: int) -> range:
    return range(at, at + 1)


def last_tile(length: int, size: int) -> range:
    return range((length - 1) // size * size, length)
