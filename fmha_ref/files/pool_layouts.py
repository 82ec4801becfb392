"""The ways in which a pool of pages is stored, each as letters for its axes. Only shapes decide between them.

p is the page, s the slot in it, h the KV head and d the column. 2 chooses between K and V. A last x holds 16 bytes of
the axis two before it: vLLM's K is `phdsx`, and its V is `phds`, or for AITER `phsdx`.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.paging import VECTOR_BYTES

LOGICAL = "pshd"
COUNTS = ("page_size", "kv_heads", "hdim_v", "pool_pages")  # the numbers among what can be `Stated`
_OF_K = {5: ("phdsx",), 4: (LOGICAL, "phsd"), 3: ("phd", "psd"), 2: ("pd",)}  # by rank, the likeliest first
_OF_V_BESIDE_VECTORS = {4: "phds", 5: "phsdx"}
_OF_BOTH = ("2pshd", "p2shd", "2phsd", "p2hsd")
_AS_VLLM_SPLITS = "2phdsx"  # on ROCm vLLM allocates [2, pages, page_size, heads, dim], and views it as phdsx and phds
_WORDS = {"nhd": (LOGICAL, "2pshd", "p2shd"), "hnd": ("phsd", "2phsd", "p2hsd")}
_AXIS_NAMES = {"p": "pages", "s": "page_size", "h": "heads", "d": "dim"}


@dataclass(frozen=True)
class StoredPool:
    """A pool as the user has it."""

    array: np.ndarray
    order: str

    @cached_property
    def _axes(self) -> dict[str, list[int]]:
        """For each logical axis, the stored ones that make it up."""
        axes = {letter: [self.order.index(letter)] if letter in self.order else [] for letter in LOGICAL}
        if self.order.endswith("x"):
            axes[self.order[-3]].append(len(self.order) - 1)
        return axes

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """[pages, page_size, kv_heads, dim]."""
        return tuple(math.prod(self.array.shape[axis] for axis in axes) for axes in self._axes.values())

    @property
    def by_page(self) -> np.ndarray:
        """A view with the axes in logical order. It has the logical shape, unless it has vectors."""
        view = self.array.transpose([axis for axes in self._axes.values() for axis in axes])
        return view if self.order.endswith("x") else view.reshape(self.shape)


class Pools(NamedTuple):
    """One way to read K and V."""

    layout: str  # what the user gives to choose it
    k: StoredPool
    v: StoredPool | None  # MLA has none

    @property
    def axes(self) -> str:
        """The layout in words."""
        return f"[{', '.join(_AXIS_NAMES.get(letter, letter) for letter in self.layout)}]"


@dataclass(frozen=True)
class Stated:
    """What the user or the call says about the pools. None leaves it to their shapes."""

    layout: str | None = None  # of K, or of K and V in one tensor
    v_layout: str | None = None
    page_size: int | None = None
    kv_heads: int | None = None
    hdim_v: int | None = None
    pool_pages: int | None = None  # if only the `held_pages` are given


def readings(k: np.ndarray, v: np.ndarray | None, q: np.ndarray, stated: Stated) -> list[Pools]:
    """Each way to read these arrays that the stated layout allows, the likeliest first. Without `v`, `k` holds both."""
    orders = _orders(stated.layout)
    if v is None and (k.ndim == 5 or (k.ndim == 3 and len(k) == 2 and k.shape[-1] > q.shape[-1])):
        found = list(_of_both(k, q, orders or (*_OF_BOTH, _AS_VLLM_SPLITS), stated))
    else:
        orders = orders or _OF_K.get(k.ndim, ())
        fitting = [order for order in orders if len(order) == k.ndim and "2" not in order]
        found = [Pools(order, StoredPool(k, order), _v_beside(order, v, stated)) for order in fitting]
    if not found and stated.layout:
        raise BadInput(f"the cache has shape {list(k.shape)}, which cannot be the layout {stated.layout}")
    if not found:
        raise BadInput(f"the cache has shape {list(k.shape)}; give it as [pages, page_size, kv_heads, dim]")
    return found


def _orders(layout: str | None) -> tuple[str, ...]:
    """A dense cache has its batch where a pool has its pages, so b may stand for p."""
    if layout is None:
        return ()
    order = layout.strip().lower().replace("b", "p")
    if order in _WORDS:
        return _WORDS[order]
    letters = order.removesuffix("x")
    has_each_once = len(set(letters)) == len(letters) and {*"pd"} <= set(letters) <= {*LOGICAL, "2"}
    if not has_each_once or (order != letters and order[-3:] not in ("dsx", "sdx")):
        raise BadInput(f"a cache's layout is {layout!r}; use NHD, HND, or its axes in order, such as pshd or p2hsd")
    return (order,)


def _v_beside(order: str, v: np.ndarray | None, stated: Stated) -> StoredPool | None:
    if v is None:
        return None
    if stated.v_layout:
        order = _orders(stated.v_layout)[0]
    elif order.endswith("x"):
        order = _OF_V_BESIDE_VECTORS.get(v.ndim, "phds")
    if len(order) != v.ndim or "2" in order:
        raise BadInput(f"v has shape {list(v.shape)}, which cannot be the layout {order}")
    return StoredPool(v, order)


def _of_both(kv: np.ndarray, q: np.ndarray, orders: tuple[str, ...], stated: Stated) -> Iterator[Pools]:
    for order in orders:
        if order == _AS_VLLM_SPLITS:
            yield from _as_vllm_splits(kv, q, stated)
        elif len(order) == kv.ndim and "2" in order and kv.shape[order.index("2")] == 2:
            k, v = (StoredPool(half, order.replace("2", "")) for half in np.moveaxis(kv, order.index("2"), 0))
            yield Pools(order, k, v)


def _as_vllm_splits(kv: np.ndarray, q: np.ndarray, stated: Stated) -> Iterator[Pools]:
    """Older releases allocate [2, pages, all of a page], whose shape gives neither the heads nor the page size."""
    hdim = q.shape[-1]
    vector = VECTOR_BYTES // q.itemsize
    rows, spare = divmod(math.prod(kv.shape[2:]), max(hdim, 1))
    if len(kv) != 2 or spare or hdim % vector or not kv.flags.c_contiguous or not kv.size:
        return
    heads = kv.shape[3] if kv.ndim == 5 else stated.kv_heads or (stated.page_size and rows // stated.page_size)
    if heads is None:
        raise BadInput(f"the cache has shape {list(kv.shape)}, which hides its heads: give kv_heads or page_size")
    if heads and rows % heads == 0:
        k = kv[0].reshape(-1, heads, hdim // vector, rows // heads, vector)
        v = kv[1].reshape(-1, heads, hdim, rows // heads)
        yield Pools(_AS_VLLM_SPLITS, StoredPool(k, "phdsx"), StoredPool(v, "phds"))
