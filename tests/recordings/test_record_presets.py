"""The long runs that hold each preset of `generic` to its real kernel, and write golden/digests/generic.jsonl."""

from functools import partial
from itertools import product

import pytest

from fmha_ref.problem.generate import make_problem
from fmha_ref.verify.steps import verify_case
from fmha_ref.workflows.recipe import Recipe
from tests.generic import real_kernels
from tests.recordings.digests import record

pytestmark = pytest.mark.wide
TYPES = ("bf16", "fp16")


def hold_to(kernel, arch, preset, **problem):
    """A dQ that is summed in any order has no digest, unless its two addends commute."""
    recipe = Recipe(make_problem(**problem), "both", f"generic:{arch},preset={preset}", seed=problem["seqlen_q"])
    dump = real_kernels.dump_from(kernel, recipe.case(), arch)
    found = verify_case(dump)
    assert found.passed, str(found)
    backward = found.comparison.resolved.backward
    is_ordered = not backward.unordered_add or problem["seqlen_k"] <= 2 * backward.tile.block_n
    outputs = {name: x for name, x in dump.outputs.items() if is_ordered or name != "dq"}
    recipe = Recipe(recipe.problem, "both", found.kernel, recipe.seed)
    record(recipe, dump, outputs, "hardware" if arch == "sm90" else "emulated")


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "hdim", "kind"), [*product(TYPES, (40, 64, 128, 256), ("none", "top_left", "bias"))])
def test_cudnn(dtype, hdim, kind):
    features = {"bias": True} if kind == "bias" else {"mask": kind}
    shape = {"heads": 2, "kv_heads": 1 + hdim // 64 % 2, "seqlen_q": 150, "seqlen_k": 250 if hdim == 128 else 300}
    hold_to(real_kernels.sdpa, "sm90", "cudnn", dtype=dtype, hdim=hdim, **shape, **features)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "hdim", "mask"), [*product(TYPES, (64, 128), ("none", "top_left"))])
def test_pytorchs_efficient_attention(dtype, hdim, mask):
    kernel = partial(real_kernels.sdpa, backend="EFFICIENT_ATTENTION")
    hold_to(
        kernel, "sm90", "pytorch_efficient", dtype=dtype, hdim=hdim, mask=mask, seqlen_q=hdim - 9, seqlen_k=hdim - 3
    )


@pytest.mark.parametrize("arch", [pytest.param("sm90", marks=pytest.mark.gpu), "gfx942", "gfx950"])
@pytest.mark.parametrize(("hdim", "mask"), [*product((64, 128), ("none", "top_left"))])
def test_tritons_tutorial(arch, hdim, mask):
    shape = {"dtype": "fp16", "hdim": hdim, "seqlen_q": 384, "seqlen_k": 384, "softmax_scale": 0.11}
    hold_to(partial(real_kernels.tutorial, arch), arch, "triton_tutorial", mask=mask, **shape)


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
@pytest.mark.parametrize(("dtype", "hdim", "mask"), [*product(TYPES, (64, 128), ("none", "bottom_right"))])
def test_aiters_triton_attention(arch, dtype, hdim, mask):
    """AITER caches the architecture, so give each its own process."""
    shape = {"heads": 2, "kv_heads": 1, "seqlen_q": 208, "seqlen_k": 304}
    hold_to(real_kernels.aiter_triton, arch, "aiter_triton", dtype=dtype, hdim=hdim, mask=mask, **shape)
