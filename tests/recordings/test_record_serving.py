"""The long runs that hold `generic` to AITER's Triton kernels for a paged cache, and add to generic.jsonl.

Most are in fp16, since bf16 hides the order of a float32 sum in all but the largest dumps.
"""

from functools import partial

import pytest

from fmha_ref.problem.generate import make_problem
from fmha_ref.problem.options import MLA_SHAPE
from fmha_ref.verify.steps import verify_case
from fmha_ref.workflows.recipe import Recipe
from tests.generic.real_kernels import dump_from
from tests.generic.serving_kernels import extend_attention, mla_decode, pa_decode, unified_attention
from tests.recordings.digests import record

pytestmark = [pytest.mark.wide, pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")]
GQA = {"heads": 8, "kv_heads": 2, "hdim": 128, "page_size": 16, "dtype": "fp16"}
BF16 = {"dtype": "bf16"}


def hold_to(kernel, **problem):
    recipe = Recipe(make_problem(**problem), "forward", "generic:gfx942", seed=problem["seqlen_k"][0])
    dump = dump_from(kernel, recipe.case(), "gfx942")
    found = verify_case(dump)
    assert found.verdict == "identical", str(found)
    record(Recipe(recipe.problem, "forward", found.kernel, recipe.seed), dump, dump.outputs, "emulated")


@pytest.mark.parametrize(
    ("seqlen_q", "seqlen_k", "options"),
    [
        ([37, 1, 20], [200, 333, 20], BF16),
        ([260, 1], [301, 100], {}),
        (1, [200, 333, 20, 500], BF16),
        ([60, 1], [200, 256], {"softcap": 5.0}),
        ([60, 1], [201, 256], {"window": (70, 0), "sink_logits": True}),
        # These have 16, 32, 64 and 128 segments, and then 8.
        ([150, 1], [600, 300], {"sink_logits": True}),
        ([130, 1], [601, 300], {"hdim": 256}),
        ([60, 1], [1000, 300], {"hdim": 64}),
        (1, [2100, 333], BF16 | {"heads": 4, "kv_heads": 1}),
        ([310, 1], [602, 300], {"page_size": 64, "hdim": 64}),
    ],
)
def test_unified_attention(seqlen_q, seqlen_k, options):
    hold_to(unified_attention, seqlen_q=seqlen_q, seqlen_k=seqlen_k, mask="bottom_right", **GQA | options)


@pytest.mark.parametrize(
    ("seqlen_k", "options"),
    [
        ([203, 333, 20, 900], BF16),
        ([204, 70], {"page_size": 64, "hdim": 64}),
        ([2200, 333, 1100], BF16),
        ([3200, 3333, 2100], {"heads": 32, "page_size": 32}),
    ],
)
def test_pa_decode(seqlen_k, options):
    hold_to(pa_decode, seqlen_q=1, seqlen_k=seqlen_k, **GQA | options)


@pytest.mark.parametrize(
    ("seqlen_k", "options"),
    [([300, 100, 40], {}), ([205, 1, 77], BF16 | {"hdim": 256}), ([206, 64, 168], {"hdim": 192, "hdim_v": 128})],
)
def test_extend_attention(seqlen_k, options):
    hold_to(extend_attention, seqlen_q=[100, 1, 40], seqlen_k=seqlen_k, mask="bottom_right", **GQA | options)


@pytest.mark.parametrize(
    ("splits", "seqlen_k", "options"),
    [
        (4, [200, 333, 3], BF16 | {"heads": 16}),
        (3, [70, 33, 90], {"heads": 128}),
        (8, [71, 33, 90], {"heads": 64, "softcap": 3.0}),
        (16, [201, 633, 3], {"heads": 64, "page_size": 16}),
        (1, [202, 77], {"heads": 32, "dtype": "fp8"}),
    ],
)
def test_mla_decode(splits, seqlen_k, options):
    shape = MLA_SHAPE | {"v_in_k": True, "page_size": 1, "dtype": "fp16", "seqlen_q": 1}
    hold_to(partial(mla_decode, splits), seqlen_k=seqlen_k, **shape | options)
