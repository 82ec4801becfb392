"""The types of a paged call: one for q and the cache, and in fp8 a scale for each."""

import numpy as np

from fmha_ref.problem.errors import BadInput, NotModelled
from fmha_ref.problem.tensors import DESCALES, Tensors


def check_cache_type(q: np.ndarray, pools: Tensors) -> None:
    """A problem has one type for q, k and v."""
    for name, x in pools.items():
        if x.itemsize == 1 < q.itemsize:
            raise NotModelled(f"{name} is {x.dtype} and q is {q.dtype}: an 8-bit cache with a wider q is not modelled")


def descales_of(given: Tensors) -> Tensors:
    """MLA has one scale for K and V."""
    scales = {name: given[name] for name in (*DESCALES, "kv_descale") if name in given}
    for name, x in scales.items():
        if x.dtype.kind in "OUSc":
            raise BadInput(f"{name} is {x.dtype}; it must be a number")
        if x.size != 1:
            raise NotModelled(f"{name} has shape {list(x.shape)}: a scale for each head or token is not modelled")
    if "kv_descale" in scales:
        if scales.keys() & {"k_descale", "v_descale"}:
            raise BadInput("kv_descale stands for k_descale and v_descale, so it cannot be given with them")
        scales |= dict.fromkeys(("k_descale", "v_descale"), scales.pop("kv_descale"))
    return {name: x.reshape(1).astype(np.float32) for name, x in scales.items()}
