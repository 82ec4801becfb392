"""Problems and specs in few words."""

import itertools

from fmha_ref.families.spec import Spec
from fmha_ref.problem.masks import resolve_mask
from fmha_ref.problem.problem import Problem


def problem(hdim=128, seqlen_q=200, seqlen_k=300, *, batch=1, heads=2, group=False, **options):
    lengths = {"seqlens_q": (seqlen_q,) * batch, "seqlens_k": (seqlen_k,) * batch}
    if group:
        lengths |= {f"starts_{side}": (0, *itertools.accumulate(lengths[f"seqlens_{side}"])) for side in "qk"}
    defaults = {"dtype": "bf16", "hdim_v": hdim, "window": resolve_mask(options.get("mask")).window}
    return Problem(heads=heads, kv_heads=1, hdim_q=hdim, softmax_scale=0.125, **lengths, **defaults | options)


def ck(text):
    return Spec.parse(f"ck_tile:{text}")
