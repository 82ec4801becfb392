"""Hypothesis strategies for attention problems. A failure shrinks to the smallest shape with the fewest options."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, get_args

import numpy as np

from fmha_ref.problem.errors import BadInput, missing_extra
from fmha_ref.problem.generate import Values, generate, make_problem
from fmha_ref.problem.masks import Mask, resolve_mask
from fmha_ref.problem.problem import DType, Problem
from fmha_ref.problem.tensors import Tensors

try:
    from hypothesis import strategies as st
except ImportError as error:
    raise ModuleNotFoundError(str(missing_extra("test", "fmha_ref.testing.strategies")), name="hypothesis") from error

__all__ = ["Example", "examples", "lengths", "problems"]

LAYOUTS = ("bshd", "bhsd", "sbhd", "padded")
_PROBLEM_KEYS = ("batch", "heads", "kv_heads", "seqlen_q", "seqlen_k", "hdim", "dtype", "mask", "window", "page_size")
_TILES = (1, 16, 32, 64, 128)
_ROW_PADDING = 8  # elements: kernels load 16 bytes at a time


@dataclass(frozen=True, repr=False)
class Example:
    """Seeded inputs as numpy arrays. Its repr is the expression that makes it again."""

    problem: Problem
    values: Values = "normal"
    layout: str = "bshd"
    seed: int = 0

    def __post_init__(self) -> None:
        _check_layouts([self.layout])

    @cached_property
    def _tensors(self) -> Tensors:
        return generate(self.problem, "forward" if self.problem.paging else "both", self.seed, self.values)

    q = cached_property(lambda self: _laid_out(self._tensors["q"], self.layout))
    k = cached_property(lambda self: _laid_out(self._tensors["k"], self.layout))
    v = cached_property(lambda self: _laid_out(self._tensors["v"], self.layout))
    do = cached_property(lambda self: _laid_out(self._tensors["do"], self.layout))

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of `fmha_ref.forward` and `fmha_ref.backward`."""
        problem = self.problem
        options: dict[str, Any] = {name: x for name, x in self._tensors.items() if name not in ("q", "k", "v", "do")}
        return options | {name: getattr(problem, name) for name in ("softmax_scale", "mask", "window")}

    def __repr__(self) -> str:
        problem = self.problem
        keywords: dict[str, object] = {
            "batch": problem.batch,
            "heads": problem.heads,
            "kv_heads": problem.kv_heads,
            "seqlen_q": list(problem.seqlens_q) if problem.varlen else problem.max_seqlen_q,
            "seqlen_k": list(problem.seqlens_k) if problem.varlen or problem.paging else problem.max_seqlen_k,
            "hdim": problem.hdim_q,
            "dtype": problem.dtype,
            "mask": problem.mask,
        }
        if problem.masking != resolve_mask(problem.mask):
            keywords["window"] = problem.window
        if problem.paging:
            keywords["page_size"] = problem.paging.page_size
        shape = ", ".join(f"{name}={value!r}" for name, value in keywords.items())
        return f"Example.of({shape}, values={self.values!r}, layout={self.layout!r}, seed={self.seed})"

    @classmethod
    def of(cls, *, values: Values = "normal", layout: str = "bshd", seed: int = 0, **problem: Any) -> "Example":
        """An example from the keywords that its repr shows. Others are refused, since `options` would lose them."""
        unknown = problem.keys() - set(_PROBLEM_KEYS)
        if unknown:
            raise BadInput(f"an example has no {min(unknown)}; it takes {', '.join(_PROBLEM_KEYS)}")
        return cls(make_problem(**problem), values, layout, seed)


def _check_layouts(layouts: Sequence[str]) -> None:
    unknown = set(layouts) - set(LAYOUTS)
    if unknown:
        raise BadInput(f"there is no layout {min(unknown)!r}; use any of {', '.join(LAYOUTS)}")


def _laid_out(x: np.ndarray, layout: str) -> np.ndarray:
    """The same values and shape, as a view of other memory."""
    if layout == "padded":  # with NaN between the rows, which shows a read of the gap
        wide = np.full((*x.shape[:-1], x.shape[-1] + _ROW_PADDING), np.nan, x.dtype)
        wide[..., :-_ROW_PADDING] = x
        return wide[..., :-_ROW_PADDING]
    axes = "bshd"[-x.ndim :]
    order = [axes.index(axis) for axis in layout if axis in axes]
    return np.ascontiguousarray(x.transpose(order)).transpose(np.argsort(order))


@st.composite
def lengths(draw: st.DrawFn, least: int = 1, most: int = 300) -> int:
    """Any length, and often one at or next to a multiple of a tile."""
    # A plain length comes first and is only ever lowered, so that shrinking can drop the tile and keep the failure.
    length = draw(st.integers(least, most))
    tile = draw(st.sampled_from(_TILES))
    edge = length - length % tile + (draw(st.sampled_from((0, 1, -1))) if tile > 1 else 0)
    return edge if max(least, 2) <= edge <= length else length


@st.composite
def problems(
    draw: st.DrawFn,
    *,
    dtypes: Sequence[DType] = ("bf16", "fp16"),
    hdims: Sequence[int] = (32, 64, 72, 128),
    masks: Sequence[Mask] = get_args(Mask),
    max_seqlen: int = 300,
    max_batch: int = 3,
    max_heads: int = 4,
    windows: bool = True,
    varlen: bool = True,
    empty: bool = True,
    page_sizes: Sequence[int] = (),
) -> Problem:
    """Shapes and masks, without values. Each list shrinks to its first item. `empty` allows lengths of 0 in varlen.

    With `page_sizes` the keys lie in a pool, and their lengths differ in batch mode too. Such problems have no `do`.
    """
    batch = draw(st.integers(1, max_batch))
    heads = draw(st.integers(1, max_heads))
    kv_heads = draw(st.sampled_from([n for n in range(heads, 0, -1) if heads % n == 0]))
    sides: list[Any] = [draw(lengths(1, max_seqlen)), draw(lengths(1, max_seqlen))]
    mask = draw(st.sampled_from(masks))
    shape: dict[str, Any] = {
        "hdim": draw(st.sampled_from(hdims)),
        "dtype": draw(st.sampled_from(dtypes)),
        "mask": mask,
    }
    if windows and mask != "none" and draw(st.booleans()):
        shape["window"] = draw(st.integers(0, max_seqlen)), draw(st.integers(0, max_seqlen))
    is_group_mode = varlen and draw(st.booleans())
    if is_group_mode or page_sizes:
        other = st.just(0) | lengths(1, max_seqlen) if empty else lengths(1, max_seqlen)
        place = draw(st.integers(0, batch - 1))
        for side in (0, 1) if is_group_mode else (1,):
            sides[side] = [sides[side] if at == place else draw(other) for at in range(batch)]
    if page_sizes:
        shape["page_size"] = draw(st.sampled_from(page_sizes))
    return make_problem(batch, heads, kv_heads, *sides, **shape)


def examples(
    *, values: Sequence[Values] = get_args(Values), layouts: Sequence[str] = LAYOUTS, **shape: Any
) -> "st.SearchStrategy[Example]":
    """Problems with inputs. `shape` is for `problems`."""
    _check_layouts(layouts)
    parts = st.tuples(problems(**shape), st.sampled_from(values), st.sampled_from(layouts), st.integers(0, 2**16))
    return parts.map(lambda drawn: Example(*drawn))
