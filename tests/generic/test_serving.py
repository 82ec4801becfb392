"""`verify` finds AITER's Triton kernels for a paged cache, and kernels that differ from them."""

from dataclasses import replace

import pytest

import fmha_ref
from fmha_ref.families.registry import resolve
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import NotModelled
from fmha_ref.problem.generate import make_problem
from fmha_ref.verify.blocks import Block
from fmha_ref.verify.compare import compare
from fmha_ref.verify.near.bounds import Bounds
from tests.recordings.digests import read_digests
from tests.verify.dumps import changed, dump_of, examined, posed

OPEN = "generic:gfx942"
PAGED = {"heads": 8, "kv_heads": 2, "seqlen_q": 1, "seqlen_k": [300, 77], "page_size": 16}


def recorded_dump(seqlens_k):
    """What a real kernel gave: the model's O, once it is seen to have that kernel's digest."""
    (digest,) = (
        each for each in read_digests() if each.recipe.problem.paging and each.recipe.problem.seqlens_k == seqlens_k
    )
    dump = dump_of(digest.case(), without=("lse",))
    assert not digest.differing(dump, dump.outputs)
    return replace(dump, kernel=OPEN)


@pytest.mark.parametrize(
    ("seqlens_k", "choices"),
    [
        ((600, 300), {"splits": "16", "merge": "undivided", "block_n": "16"}),
        ((2200, 333, 1100), {"split_keys": "1024", "merge": "shares", "row_sum_type": "narrow"}),
        ((200, 333, 3), {"splits": "4", "split_keys": "even", "qk_first": "rope"}),
        ((300, 100, 40), {"walk": "prefix_first", "qk_order": "4x2x4"}),
    ],
    ids=["unified_attention", "pa_decode", "mla_decode", "extend_attention"],
)
def test_a_real_kernel_is_found_from_an_open_spec(seqlens_k, choices):
    found = examined(recorded_dump(seqlens_k))
    assert found.verdict == "identical", str(found)
    assert choices.items() <= Spec.parse(found.kernel).options.items()


def test_a_narrow_row_sum_gets_a_note_and_fails_if_float32_is_stated():
    case = posed(OPEN, "forward", **PAGED | {"seqlen_k": [40, 17]})
    others = f"{OPEN},block_n=16,scale_at=q,log2e_at=exponent,row_sum=4x4.packed.far"
    dump = dump_of(case, f"{others},row_sum_type=narrow", without=("lse",))
    assert any(note.startswith("row_sum_type=narrow") for note in examined(dump).notes)
    assert not examined(replace(dump, kernel=f"{others},row_sum_type=float32"), strict=True).passed


def test_a_wrong_element_fails_alone():
    found = examined(changed(recorded_dump((200, 333, 3)), "o", (0, 0, 5, 9), 0.75))
    assert not found.passed and found.comparison.unexplained == 1


@pytest.mark.parametrize(
    "choices",
    ["block_n=32,splits=3,split_keys=even", pytest.param("split_keys=256,split_o=cast", marks=pytest.mark.wide)],
)
def test_a_kernel_that_is_not_listed_is_found(choices):
    found = examined(dump_of(posed(OPEN, "forward", **PAGED), f"{OPEN},{choices}", without=("lse",)))
    assert found.verdict == "identical", str(found)


def test_a_wrong_dump_is_judged_where_splits_outnumber_the_keys():
    case = posed(f"{OPEN},block_n=16,splits=8,split_keys=even", "forward", **PAGED | {"seqlen_k": [3, 2]})
    bounds = Bounds(compare(changed(dump_of(case), "o", (1, 0, 5, 9), 8)), 2.0**-22)
    span = bounds.of("o", Block("forward", case.problem.sequences[1], 5, 0, 1))
    assert (span.high < 8).all()


def test_a_trace_takes_the_first_new_key_from_the_tile_after_the_prefix():
    case = posed(f"{OPEN},walk=prefix_first", "forward", seqlen_q=20, seqlen_k=90, mask="bottom_right")
    result = fmha_ref.forward(*(case.tensors[name] for name in "qkv"), causal=True, kernel=case.kernel)
    assert [fmha_ref.trace(result, row=19, key=key).keys.start for key in (69, 70)] == [64, 70]


def test_a_resolved_spec_leaves_out_the_defaults_that_older_ones_lack():
    problem = make_problem(hdim=192, hdim_v=128)
    assert not {"split_keys", "qk_first", "row_sum_type"} & resolve(OPEN, problem, "forward").spec.options.keys()


@pytest.mark.parametrize(
    ("choices", "problem", "message"),
    [
        ("split_keys=2", {}, "150 splits"),
        ("row_sum_type=narrow,row_sum=1x1.chain.chain", {}, "over 20 adds"),
        ("splits=2,merge=undivided,split_o=cast", {}, "split_o=float32 only"),
        ("splits=2,merge=shares,sink=last", {"sink_logits": True}, "sink=first only"),
        ("splits=2,walk=prefix_first", {}, "not modelled with key splits"),
        ("qk_first=rope", {"hdim": 40, "hdim_v": 24}, "multiples of 16"),
    ],
)
def test_what_cannot_be_combined_is_refused(choices, problem, message):
    with pytest.raises(NotModelled, match=message):
        resolve(f"{OPEN},{choices}", make_problem(**PAGED | problem), "forward")
