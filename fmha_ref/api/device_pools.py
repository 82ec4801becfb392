"""A large pool on a GPU. The host gets a virtual array with its strides, and only the pages that are read."""

import sys
from collections.abc import Mapping

import numpy as np

from fmha_ref.files.paged import POOL_NAMES
from fmha_ref.problem.arrays import Array, is_torch, to_numpy
from fmha_ref.problem.pools import SMALL_POOL
from fmha_ref.problem.tensors import Tensors
from fmha_ref.problem.untouched import untouched


def is_on_a_gpu(x: Array) -> bool:
    """Whether reading it takes a copy."""
    return is_torch(x) and x.device.type != "cpu"


def stand_ins(arrays: Mapping[str, Array]) -> Tensors:
    """Zeros for each large pool that is on a GPU. Views of one storage stay views of one array, as MLA's V must."""
    pools = {name: x for name, x in arrays.items() if name in POOL_NAMES and is_on_a_gpu(x)}
    if "held_pages" in arrays or all(x.numel() <= SMALL_POOL for x in pools.values()):
        return {}
    storages: dict[int, np.ndarray] = {}
    zeros = {}
    for name, x in pools.items():
        storage = x.untyped_storage()
        data = storages.setdefault(storage.data_ptr(), untouched(storage.nbytes()))
        dtype = to_numpy(name, x.new_empty(0)).dtype
        strides = [stride * dtype.itemsize for stride in x.stride()]
        zeros[name] = np.ndarray(tuple(x.shape), dtype, data, x.storage_offset() * dtype.itemsize, strides)
    return zeros


def download(
    zeros: Tensors, arrays: Mapping[str, Array], layout: str, shape: tuple[int, ...], pages: np.ndarray
) -> None:
    """Fill these pages of the stand-ins. `shape` is that of the logical K, whose pages may have been cut short."""
    torch = sys.modules["torch"]
    axis = layout.index("p")
    for name, whole in zeros.items():
        words = arrays[name].detach().view(getattr(torch, f"int{8 * whole.itemsize}"))  # torch may not index fp8
        has_slots = "s" in layout and not layout.endswith("x")
        kept = (*[slice(None)] * layout.index("s"), slice(shape[1])) if has_slots else ...
        host = whole[kept]
        rows_a_page = host.shape[axis] // shape[0]  # a pool may have a row for each token
        rows = (pages[:, None] * rows_a_page + np.arange(rows_a_page)).ravel()
        fetched = words[kept].index_select(axis, torch.as_tensor(rows, device=words.device))
        np.moveaxis(host, axis, 0)[rows] = np.moveaxis(to_numpy(name, fetched).view(host.dtype), axis, 0)
