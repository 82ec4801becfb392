"""Run in CK's example folder: what its generator builds, and what its generated `if` chains pick for some calls.

Reads {"target": ..., "calls": [...]} as JSON, and prints the names. It imports nothing of fmha_ref.
"""

import json
import re
import sys
from types import SimpleNamespace

sys.path.insert(0, "")

from codegen.ops import fmha_bwd, fmha_fwd, fmha_fwd_splitkv

# It only asserts that no instance hides another, in quadratic time.
fmha_fwd.check_duplicates_and_paddings = fmha_bwd.check_duplicates_and_paddings = lambda *_: None


def holds(call, *checks):
    text = re.sub(r"/\*.*?\*/", "", " && ".join(f"({check})" for check in checks))
    for cpp, python in (("&&", " and "), ("||", " or "), ("true", "True"), ("nullptr", "None")):
        text = text.replace(cpp, python)
    return eval(text, {"a": SimpleNamespace(cu_seqlen_k_ptr=None, **call["shape"])})


def has(trait, features):
    return all(getattr(trait, name) == value for name, value in features.items())


def identity(trait):
    return trait.name, trait.pipeline_tag, trait.bn1


def first_bucket(buckets, call):
    hdims = call["shape"]["hdim_q"], call["shape"]["hdim_v"]
    return next((traits for (q, v), traits in buckets if hdims[0] <= int(q) and hdims[1] <= v), [])


def forward(target, calls):
    pool, kernels = fmha_fwd.get_fwd_blobs([target], "", 0, [-1], "simplified")
    names = {identity(kernel.api_trait()): kernel.name for kernel in kernels}
    (by_dtype,) = pool.pool.values()
    picks = []
    for call in calls:
        traits = first_bucket(by_dtype[call["dtype"]].items(), call)
        largest = max((t.bm0 for t in traits), default=0)
        fitting = (
            names[identity(t)]
            for t in traits
            if has(t, call["forward"]) and holds(call, t.scheck, t.seqtune(largest), t.skcheck, t.dcheck, t.dvcheck)
        )
        picks.append(next(fitting, None))
    receipt_1 = fmha_fwd.get_fwd_blobs([target], "", 1, [-1], "simplified")[1]
    return {"names": [kernel.name for kernel in receipt_1], "picks": picks}


def backward(target, calls):
    pool, *stages = fmha_bwd.get_bwd_blobs([target], "", 0, "simplified", [-1])
    (by_dtype,) = pool.dq_dk_dv_pool.values()
    picks = []
    for call in calls:
        buckets = [((hdim, hdim), traits) for hdim, traits in by_dtype.get(call["dtype"], {}).items()]
        fitting = (
            [t.dot_do_o_kernel.name, t.dq_dk_dv_kernel.name, t.convert_dq_kernel.name * (not t.tile.max_seq_q)]
            for t in sorted(first_bucket(buckets, call), key=pool.max_seq_q_sort_key)
            if has(t, call["backward"]) and holds(call, t.scheck, t.dcheck, t.dvcheck + t.max_seq_q_cond + t.extra_cond)
        )
        picks.append(next(fitting, None))
    return {"names": [kernel.name for kernel in stages[1]], "picks": picks}


def split(target, calls):
    kernels = fmha_fwd_splitkv.get_fwd_splitkv_blobs([target], "", 0, "simplified", [-1])
    kernels += fmha_fwd_splitkv.get_fwd_splitkv_combine_blobs([target], "", 0, [-1])
    return [kernel.name for kernel in kernels]


if __name__ == "__main__":
    request = json.load(sys.stdin)
    json.dump({each.__name__: each(**request) for each in (forward, backward, split)}, sys.stdout)
