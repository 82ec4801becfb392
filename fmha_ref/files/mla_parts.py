"""MLA as libraries take it: queries in two parts, and a V that is only a number of K's columns."""

import numpy as np

from fmha_ref.files import paged_names
from fmha_ref.files.pool_layouts import Stated
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.options import MLA_SHAPE
from fmha_ref.problem.tensors import Tensors


def whole_query(given: Tensors) -> tuple[np.ndarray, int | None]:
    """Q, and if it came in MLA's two parts the width of the first. flash-attention calls those qv and q."""
    if "qv" in given:
        names = ["qv", "q"]
    elif "q_pe" in given or "q_nope" in given:
        names = ["q_nope" if "q_nope" in given else "q", "q_pe"]
    else:
        return given["q"], None
    unused = sorted(given.keys() & {"q", *paged_names.QUERIES} - set(names))
    if not given.keys() >= set(names) or unused:
        raise BadInput("MLA's queries are q alone, or q_nope with q_pe, or q with qv: give just one of these")
    nope, rope = (given[name] for name in names)
    if nope.shape[:-1] != rope.shape[:-1] or nope.dtype != rope.dtype or not nope.ndim:
        shapes = " and ".join(f"{name} is {given[name].dtype} {list(given[name].shape)}" for name in names)
        raise BadInput(f"{shapes}; they may differ only in their last axis")
    return np.concatenate([nope, rope], axis=-1), nope.shape[-1]


def mla_hdim_v(k: np.ndarray, hdim_nope: int | None, stated: Stated) -> int:
    """How many of K's columns are V."""
    if hdim_nope and stated.hdim_v not in (None, hdim_nope):
        raise BadInput(f"hdim_v is {stated.hdim_v}, but the first part of MLA's queries has {hdim_nope} columns")
    usual = MLA_SHAPE["hdim_v"] if k.shape[-1] == MLA_SHAPE["hdim"] else None
    hdim_v = hdim_nope or stated.hdim_v or usual
    if hdim_v is None:
        raise BadInput("there is no v. If it is the first columns of k, as in MLA, give their number as hdim_v")
    if hdim_v > k.shape[-1]:
        raise BadInput(f"hdim_v is {hdim_v}, but v is the first columns of k, which has {k.shape[-1]}")
    return hdim_v
