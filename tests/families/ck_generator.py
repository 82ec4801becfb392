"""Run in CK's example folder: what its generator builds, and what its generated `if` chains pick for some calls.

Reads {"target": ..., "receipt": ..., "optdim": [...], "calls": [...]} as JSON, and prints the names. It takes the
generators of July 2025 to January 2026, and imports nothing of fmha_ref.
"""

import inspect
import json
import re
import sys
from dataclasses import replace
from types import SimpleNamespace

sys.path.insert(0, "")

from codegen.ops import fmha_bwd, fmha_fwd, fmha_fwd_splitkv

# It only asserts that no instance hides another, in quadratic time.
fmha_fwd.check_duplicates_and_paddings = fmha_bwd.check_duplicates_and_paddings = lambda *_: None
# The generator of July 2025 lacks this entry, and so fails with receipt 1.
fmha_fwd.K0_MAX_SUBMAX_MAP[160] = fmha_fwd_splitkv.K0_MAX_SUBMAX_MAP[160] = 256


def generate(function, target, receipt, optdim):
    """Call one of the generator's functions with the arguments that it takes."""
    values = {"targets": [target], "receipt": receipt, "optdim_list": optdim or [-1], "mask_impl": "simplified"}
    return function(**{name: values.get(name, "") for name in inspect.signature(function).parameters})


def by_dtype(pool):
    """Later generators have a level for the architecture above that for the type."""
    first = next(iter(pool), "")
    return pool if isinstance(first, str) else pool[first]


def holds(call, *checks):
    text = re.sub(r"/\*.*?\*/", "", " && ".join(f"({check})" for check in checks))
    for cpp, python in (("&&", " and "), ("||", " or "), ("true", "True"), ("nullptr", "None")):
        text = text.replace(cpp, python)
    return eval(text, {"a": SimpleNamespace(cu_seqlen_k_ptr=None, seqlen_k_ptr=None, **call["shape"])})


def has(trait, features):
    return all(getattr(trait, name, value) == value for name, value in features.items())


def first_bucket(buckets, call):
    hdims = call["shape"]["hdim_q"], call["shape"]["hdim_v"]
    return next((traits for (q, v), traits in buckets if hdims[0] <= int(q) and hdims[1] <= int(v)), [])


def first_forward(kernels, calls):
    """The dispatcher tests the kernels in the order in which they are generated."""
    buckets = {}
    for kernel in kernels:
        trait = kernel.api_trait()
        hdim_v = trait.hdim if "splitkv" in kernel.name else trait.bn1
        buckets.setdefault(trait.dtype, {}).setdefault((trait.hdim, hdim_v), []).append((kernel.name, trait))
    for call in calls:
        bucket = first_bucket(buckets.get(call["dtype"], {}).items(), call)
        largest = max((t.bm0 for _, t in bucket), default=0)
        fitting = (
            name
            for name, t in bucket
            if has(t, call["forward"])
            and holds(call, t.scheck, t.skcheck, t.dcheck, t.dvcheck)
            and (not hasattr(t, "seqtune") or holds(call, t.seqtune(largest)))
        )
        yield next(fitting, None)


def forward(calls, **build):
    _, kernels = generate(fmha_fwd.get_fwd_blobs, **build)
    kernels = [kernel for kernel in kernels if "_v3_" not in kernel.name]  # January's dispatcher never calls these.
    return {"names": [kernel.name for kernel in kernels], "picks": list(first_forward(kernels, calls))}


def backward_checks(trait):
    if callable(trait.scheck):  # July 2025
        return trait.scheck(trait.spad1), trait.skcheck, trait.dcheck, trait.dvcheck
    return trait.scheck, trait.dcheck, trait.dvcheck + trait.max_seq_q_cond + trait.extra_cond


def backward_names(trait):
    convert_dq = trait.convert_dq_kernel
    if callable(trait.scheck):  # July's dispatcher gives convert_dq the flag of dot_do_o, which its trait does not.
        convert_dq = replace(convert_dq, F_spad=trait.spad1)
    converts = not getattr(trait.tile, "max_seq_q", 0)
    return [trait.dot_do_o_kernel.name, trait.dq_dk_dv_kernel.name, convert_dq.name * converts]


def backward(calls, **build):
    pool, *stages = generate(fmha_bwd.get_bwd_blobs, **build)
    order = getattr(pool, "max_seq_q_sort_key", lambda trait: 0)
    picks = []
    for call in calls:
        by_hdim = by_dtype(pool.dq_dk_dv_pool).get(call["dtype"], {})
        traits = sorted(first_bucket([((hdim, hdim), each) for hdim, each in by_hdim.items()], call), key=order)
        fitting = (t for t in traits if has(t, call["backward"]) and holds(call, *backward_checks(t)))
        picks.append(next(map(backward_names, fitting), None))
    return {"names": [kernel.name for kernel in stages[1]], "picks": picks}


def split(calls, **build):
    kernels = generate(fmha_fwd_splitkv.get_fwd_splitkv_blobs, **build)
    if isinstance(kernels, tuple):
        kernels = kernels[1]
    else:  # These kernels have no traits of their own: the API's writer makes them.
        for kernel in kernels:
            kernel.api_trait = split_trait(kernel)
    always_lse = [call | {"forward": call["forward"] | {"lse": "t"}} for call in calls]
    combine = generate(fmha_fwd_splitkv.get_fwd_splitkv_combine_blobs, **build)
    return {"combine": [kernel.name for kernel in combine], "picks": list(first_forward(kernels, always_lse))}


def split_trait(kernel):
    trait = fmha_fwd_splitkv.FmhaFwdSplitKVApiTrait
    values = {"pipeline_tag": kernel.F_pipeline.tag}
    for part in (kernel.F_tile, kernel.F_pipeline, kernel):
        values |= {name.removeprefix("F_"): value for name, value in vars(part).items()}
    return lambda: trait(**{name: values.get(name) for name in inspect.signature(trait).parameters})


if __name__ == "__main__":
    request = json.load(sys.stdin)
    json.dump({each.__name__: each(**request) for each in (forward, backward, split)}, sys.stdout)
