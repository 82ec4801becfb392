"""The behaviours in which CK's releases differ. tests/recordings/test_record_releases.py holds some to machine code."""

from dataclasses import replace

import numpy as np
import pytest

from fmha_ref.backends.interface import kernel_of, run
from fmha_ref.problem.errors import NotModelled
from fmha_ref.workflows.repro.entry import filled, seeded
from tests.families.test_ck_features import LSE_TOLERANCE, TOLERANCE, case_of, errors
from tests.support import assert_same_bits

SLIDING = {"mask": "bottom_right", "window": (30, 0), "seqlen_q": 330, "seqlen_k": 400}
EVERY_INSTANCE = "receipt=0,optdim=all"


def defects_of(result):
    return [defect.name for defect in result.defects]


@pytest.mark.parametrize(
    ("spec", "is_nan"),
    [
        ("version=2025", True),
        ("version=2026.01", True),
        ("version=aiter-0.1.13", False),
        ("version=2026", False),
        ("version=2026,hidden_row=nan", True),
        ("version=1.4.0", False),
    ],
)
def test_a_row_that_the_bias_hides(spec, is_nan):
    case = case_of(f"gfx942,{spec}", bias=True)
    case.tensors["bias"][0, 1, 5] = -np.inf
    result = run(case)
    np.testing.assert_array_equal(result.outputs["o"][0, 5, 1].astype(np.float32), np.nan if is_nan else 0)
    assert result.outputs["lse"][0, 1, 5] == -np.inf
    assert defects_of(result) == ["bias-hides-row"] * is_nan


@pytest.mark.parametrize(("version", "sinks"), [("aiter-0.1.13", 4), ("2026", 2), ("1.4.0", 1)])
def test_how_often_split_kv_counts_the_sink_logit(version, sinks):
    """The example of rocm-libraries #12227. Every score is 0, so exp(lse) counts a row's 65 keys and its sinks."""
    shape = {"seqlen_q": 64, "seqlen_k": 1024, "mask": "bottom_right", "window": (64, 0), "sink_logits": True}
    result = run(filled(case_of(f"gfx942,version={version},splits=4", **shape), q=0, k=0, v=1, sink=0))
    np.testing.assert_allclose(np.exp(result.outputs["lse"]) - 65, sinks, atol=1e-3)
    assert defects_of(result) == ["sink-split"] * (sinks > 1)


@pytest.mark.parametrize("version", ["2026", "1.4.0"])
def test_the_sink_counts_once_where_the_first_split_has_keys_or_none_has(version):
    result = run(case_of(f"gfx942,version={version},splits=3", seqlen_q=300, mask="bottom_right", sink_logits=True))
    assert errors(result)["lse"] < LSE_TOLERANCE
    assert defects_of(result) == []


@pytest.mark.parametrize("spec", ["gfx942", "gfx942,splits=2", "gfx1201"], ids=["qr_async", "split", "qr"])
@pytest.mark.parametrize("version", ["aiter-0.1.13", "2026", "1.4.0"])
def test_the_sink_logit_under_a_soft_cap(spec, version):
    result = run(filled(case_of(f"{spec},version={version}", softcap=20, sink_logits=True), sink=3))
    right = version == "1.4.0" or (version, spec) == ("2026", "gfx1201")
    assert (errors(result)["lse"] < LSE_TOLERANCE) == right
    assert defects_of(result) == ["sink-unscaled"] * (not right)


@pytest.mark.parametrize(
    ("version", "options", "defects"),
    [
        ("2026.01", {"sink_tokens": 4}, ["sink-tokens-jump"]),
        ("2026.01", {"sink_tokens": 4, "seqlen_q": 100, "seqlen_k": 120}, []),
        ("2026.01", {"sink_tokens": 64, "bias": True}, []),
        ("2026.01", {"sink_tokens": 65, "bias": True}, ["sink-tokens-jump"]),
        ("aiter-0.1.13", {"sink_tokens": 3, "seqlen_q": 100, "seqlen_k": 100}, ["sink-tokens-ahead"]),
        ("aiter-0.1.13", {"sink_tokens": 2, "seqlen_q": 100, "seqlen_k": 100}, []),
        ("aiter-0.1.14", {"sink_tokens": 3, "seqlen_q": 100, "seqlen_k": 100}, []),
        ("aiter-0.1.20", {"sink_tokens": 4}, ["sink-tokens-jump"]),
        ("1.4.0", {"sink_tokens": 65}, []),
    ],
    ids=str,
)
def test_sink_tokens_are_wrong_exactly_where_a_defect_is_named(version, options, defects):
    result = run(case_of(f"gfx942,version={version}", **SLIDING | options))
    assert defects_of(result) == defects
    assert (errors(result)["lse"] > LSE_TOLERANCE) == bool(defects)


@pytest.mark.parametrize(
    ("options", "words"),
    [({"sink_tokens": 4, "dropout_p": 0.1}, "dropout"), ({"sink_logits": True, "bias": True}, "has_sink")],
    ids=str,
)
def test_what_else_a_missed_jump_does_is_refused(options, words):
    with pytest.raises(NotModelled, match=words):
        run(case_of("gfx942,version=aiter-0.1.20", **SLIDING, **options))


def test_1_4_0_has_the_right_bias_in_the_short_q_backward():
    result = run(case_of(f"gfx950,version=1.4.0,{EVERY_INSTANCE}", "both", seqlen_q=20, bias=True))
    assert result.kernel.passes["backward"].instance.short_q
    assert max(errors(result).values()) < TOLERANCE["bf16"]
    assert not result.defects and not result.memory.faults


@pytest.mark.parametrize(("arch", "forward"), [("gfx942", "truncate"), ("gfx1100", "nearest_even")])
def test_1_4_0_rounds_every_backward_to_nearest(arch, forward):
    kernel = kernel_of(case_of(f"{arch},version=1.4.0", "both"))
    assert kernel.forward.o_cast.rounding == forward
    assert kernel.backward.dkv_cast.rounding == kernel.backward.p_ds_cast.rounding == "nearest_even"
    assert kernel_of(replace(case_of(arch, "both"), kernel=str(kernel))).backward.dkv_cast.rounding == "nearest_even"


@pytest.mark.parametrize("hdim", [32, 96, 256])
def test_1_4_0_sums_d_in_another_order_and_says_what_it_assumes(hdim):
    def case_with(options):
        return seeded(f"ck_tile:gfx942,{options}", "backward", hdim=hdim, dtype="fp16", seqlen_q=70, seqlen_k=40)

    lanes = run(case_with("version=1.4.0"))
    one_lane = run(case_with("version=1.4.0,dot_do_o_lanes=1"))
    assert_same_bits(one_lane.outputs["d"], run(case_with("version=2026")).outputs["d"])
    assert (lanes.outputs["d"] != one_lane.outputs["d"]).any()
    np.testing.assert_allclose(lanes.outputs["d"], one_lane.outputs["d"], atol=1e-4)
    assert [any("dot_do_o is assumed" in note for note in each.notes) for each in (lanes, one_lane)] == [True, False]


def test_a_sink_of_minus_infinity_has_no_gradient_even_in_rows_without_keys():
    case = filled(case_of("gfx942", "both", seqlen_q=200, mask="bottom_right", sink_logits=True), sink=-np.inf)
    assert not run(case).outputs["dsink"].any()
