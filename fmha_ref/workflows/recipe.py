"""A case whose inputs come from a seed. It can be dispatched, costed and walked before any tensor exists."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from fmha_ref.arith.formats import E4M3_FNUZ
from fmha_ref.arith.gpus import GPUS
from fmha_ref.atomics.layout import overlap
from fmha_ref.backends.interface import lse_unit, rounded
from fmha_ref.backends.portable import portable_forward
from fmha_ref.backends.rows_read import pages_read, rows_read
from fmha_ref.families.kernel import Kernel
from fmha_ref.families.pasted.command import RunnerInputs
from fmha_ref.families.spec import Spec
from fmha_ref.problem.case import Case, check_pass
from fmha_ref.problem.generate import Fp8, Values, generate
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.pools import existing_pages, fill_unused_slots
from fmha_ref.problem.problem import Pass, Problem
from fmha_ref.problem.selection import Selection
from fmha_ref.problem.tensors import INDEX_TENSORS, Tensors
from fmha_ref.tiles.grouped_heads import with_kv_gradient_sizes
from fmha_ref.tiles.threads import in_blocks

POISON = 0xFF  # as a fill, it reads as NaN in every float type


def usual_pass(problem: Problem) -> Pass:
    """The pass to run if the user names none: both, where kernels have a backward."""
    forward_only = problem.paging or any(option.forward_only for option in problem.options_in_use)
    return "both" if problem.dtype in ("bf16", "fp16") and not forward_only else "forward"


@dataclass(frozen=True)
class Recipe:
    """A `Case` with a seed and a kind of `values` in place of its tensors."""

    problem: Problem
    pass_: Pass
    kernel: str | None = None
    seed: int = 0
    values: Values = "normal"
    placement: Placement = field(default_factory=Placement)
    selection: Selection = field(default_factory=Selection)
    notes: tuple[str, ...] = ()
    call: Mapping[str, int] = field(default_factory=dict)
    runner: RunnerInputs | None = None  # a test program's own inputs, in place of those of the seed
    drawn_rows: Tensors = field(default_factory=dict, repr=False, compare=False)  # as in `Case`
    held_pages: np.ndarray | None = field(default=None, repr=False, compare=False)  # None is the sequences' own

    def __post_init__(self) -> None:
        check_pass(self.problem, self.pass_)
        # Here strides of dk and dv always describe the kernel's buffers, which have a slice for each query head.
        object.__setattr__(self, "placement", with_kv_gradient_sizes(self.problem, self.placement))

    def sparse(self, kernel: Kernel | None) -> "Recipe":
        """The same, with inputs only where they are read: by this kernel's model, or else by float64 attention."""
        return replace(self, drawn_rows=rows_read(kernel, self), held_pages=pages_read(kernel, self))

    def case(self, threads: int = 1) -> Case:
        """Draw the inputs."""
        if self.runner:
            tensors = self._as_stored(self.runner.draw(self.pass_, self.selection, self.drawn_rows))
            inputs = self.runner.description
        else:
            tensors = self._seeded(threads)
            inputs = f"{self.values}, seed {self.seed}"
        case = Case(self.problem, self.pass_, tensors, self.kernel, self.placement, self.selection)
        case = replace(case, held_pages=existing_pages(self.problem, self.held_pages))
        return replace(
            case, provenance={"inputs": inputs}, notes=self.notes, call=self.call, drawn_rows=self.drawn_rows
        )

    def _seeded(self, threads: int) -> Tensors:
        """A backward alone gets `o` and `lse` from float64 attention."""
        gpu = GPUS.get(Spec.parse(self.kernel).arch) if self.kernel and self.problem.dtype == "fp8" else None
        fnuz = gpu is not None and gpu.fp8 is E4M3_FNUZ
        fp8: Fp8 = "fnuz" if fnuz else "ocp"
        for_each = partial(in_blocks, threads=threads)
        pages = existing_pages(self.problem, self.held_pages)
        drawn = generate(self.problem, self.pass_, self.seed, self.values, fp8, self.drawn_rows, for_each, pages)
        if self.placement.fill:
            fill_unused_slots(self.problem, drawn, self.placement.fill, pages)
        tensors = self._as_stored({name: x for name, x in drawn.items() if name not in INDEX_TENSORS})
        if self.pass_ == "backward":
            selection = replace(self.selection, rows=None)
            forward = Case(self.problem, "forward", tensors, selection=selection, drawn_rows=self.drawn_rows)
            exact = portable_forward(forward, threads)
            if (unit := lse_unit(self)) != 1:
                exact["lse"] /= unit
            tensors = tensors | self._as_stored(rounded(forward, exact))
        return tensors

    def _as_stored(self, tensors: Tensors) -> Tensors:
        return {name: _sharing_values(x, self.placement[name].strides) for name, x in tensors.items()}


def _sharing_values(x: np.ndarray, strides: tuple[int, ...] | None) -> np.ndarray:
    """Where strides give several elements one address, as a stride of 0 does, they all take the first one's value."""
    if strides is None or len(strides) != x.ndim or not overlap(x.shape, strides):
        return x
    distinct = x[tuple(slice(None if stride else 1) for stride in strides)]
    if overlap(distinct.shape, strides):
        offsets = np.tensordot(strides, np.indices(distinct.shape), 1)
        _, first, shared = np.unique(offsets, return_index=True, return_inverse=True)
        distinct = distinct.ravel()[first][shared].reshape(distinct.shape)
    return np.broadcast_to(distinct, x.shape).copy()
