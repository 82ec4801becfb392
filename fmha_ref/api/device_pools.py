"""A large pool on a GPU. The host gets a virtual array with its strides, and only the pages that are read."""

import sys
from collections.abc import Mapping

import numpy as np

from fmha_ref.files.paged import POOL_NAMES, PagedCall
from fmha_ref.problem.arrays import Array, is_torch, to_numpy
from fmha_ref.problem.case import infer_problem
from fmha_ref.problem.pools import SMALL_POOL, likely_strays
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


def fetch_pages(zeros: Tensors, arrays: Mapping[str, Array], call: PagedCall) -> None:
    """Fill the stand-ins where the call, which was made on them, reads its pools or is likely to stray."""
    torch = sys.modules["torch"]
    problem = infer_problem(call.tensors)
    pages = np.union1d(problem.used_slots.pages, likely_strays(problem))
    axis = call.pools[0].layout.index("p")
    for name, host in zeros.items():
        rows_a_page = host.shape[axis] // len(call.tensors["k"])  # a pool may have a row for each token
        rows = (pages[:, None] * rows_a_page + np.arange(rows_a_page)).ravel()
        words = arrays[name].detach().view(getattr(torch, f"int{8 * host.itemsize}"))  # torch may not index fp8
        fetched = words.index_select(axis, torch.as_tensor(rows, device=words.device))
        np.moveaxis(host, axis, 0)[rows] = np.moveaxis(to_numpy(name, fetched).view(host.dtype), axis, 0)
