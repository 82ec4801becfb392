"""`near` bounds each element by its own visible terms, and refuses a gain or an offset inside those bounds.

The dumps here come from the model, so this compares the model with itself and says nothing about real kernels.
"""

import numpy as np
import pytest

from benchmarks.near import EXACT, UNFUSED, control
from fmha_ref.arith.casts import widen
from fmha_ref.verify.compare import compare
from fmha_ref.verify.near.check import judge
from tests.verify.dumps import changed, dump_of, examined, posed

KERNEL = "ck_tile:gfx942"


def verdict_of(name, dump, at, change):
    """That of one output, with these elements changed. It spares the search for a cause."""
    spoilt = changed(dump, name, at, change(widen(dump.tensors[name][at])))
    beyond = judge(compare(spoilt), thorough=True).beyond[name]
    return "near" if beyond is None else "different"


def with_huge_last_key(name="k", pass_="both"):
    case = posed(KERNEL, pass_, seqlen_q=256, seqlen_k=256, mask="top_left")
    return changed(case, name, (0, -1), 1e6)


@pytest.mark.parametrize("rows", [slice(0, 255), slice(255, 256)])
def test_zeros_are_not_near_beside_a_huge_key(rows):
    dump = dump_of(with_huge_last_key(pass_="forward"))
    found = examined(changed(dump, "o", (0, rows), 0), accept="near")
    assert (found.verdict, found.passed) == ("different", False)


@pytest.mark.parametrize(
    ("huge", "name", "at", "factor"),
    [
        ("k", "o", (0, 200), 1.01),
        ("k", "lse", (0, 0, 200), 1.00001),
        ("k", "dq", (0, 200), 1.01),
        ("k", "dq_acc", (0, 200), 1.001),
        ("k", "dv", (0, 100), 1.01),
        ("v", "dq", (0, 200), 1.01),
    ],
)
def test_a_huge_key_gives_no_room_to_the_elements_that_it_is_no_term_of(huge, name, at, factor):
    assert verdict_of(name, dump_of(with_huge_last_key(huge)), at, lambda x: x * factor) == "different"


def test_a_huge_value_gives_no_room_to_the_dk_of_rows_that_do_not_see_it():
    case = posed(KERNEL, seqlen_q=100, seqlen_k=128, mask="top_left")
    dump = dump_of(changed(case, "v", (0, -1), 1e6))
    assert verdict_of("dk", dump, (0, 50), lambda x: x * 1.01) == "different"


def test_a_huge_column_of_o_gives_d_no_room_where_do_is_zero():
    case = changed(changed(posed(KERNEL), "v", (..., 0), 1e6), "do", (..., 0), 0)
    assert verdict_of("d", dump_of(case), (0, 0, 7), lambda x: x + 0.001) == "different"


@pytest.mark.parametrize("change", [np.zeros_like, lambda x: x * 1.001])
def test_dsink_is_bounded_by_its_own_head(change):
    case = changed(posed(KERNEL, heads=4, sink_logits=True), "sink", ..., -3)
    assert verdict_of("dsink", dump_of(case), 1, change) == "different"


@pytest.mark.parametrize("bias", [True, (1, 1)])
@pytest.mark.parametrize("change", [np.negative, np.zeros_like, lambda x: x * 1.02])
def test_dbias_is_not_bounded_by_its_rows_largest(bias, change):
    case = changed(posed(KERNEL, batch=2, heads=2, seqlen_q=64, seqlen_k=128, bias=bias), "bias", (..., 0), 12)
    assert verdict_of("dbias", dump_of(case), (0, 0, slice(8), slice(16, 24)), change) == "different"


@pytest.mark.parametrize(
    ("name", "change"),
    [("lse", lambda x: x + np.float32(4e-6)), ("d", lambda x: x + np.float32(2.5e-6) * np.sign(x))],
)
def test_a_gain_or_an_offset_inside_the_bounds_is_not_near(name, change):
    dump = dump_of(posed(KERNEL, seqlen_q=512))
    assert verdict_of(name, dump, (0, 0, slice(None, None, 16)), change) == "near"
    assert verdict_of(name, dump, ..., change) == "different"


@pytest.mark.parametrize(
    "case",
    [
        with_huge_last_key("v"),
        changed(posed(KERNEL, heads=4, sink_logits=True), "sink", ..., -3),
        posed(KERNEL, batch=2, heads=2, seqlen_q=100, bias=(1, 1), dropout_p=0.1),
        posed(KERNEL, "forward", softcap=30.0),
        posed(KERNEL, seqlen_q=600, seqlen_k=600, alibi=True, mask="top_left"),
        posed("aiter_v3:gfx950,atomic_bits=16", "backward", seqlen_q=64, seqlen_k=2048, hdim=128),
    ],
    ids=["huge value", "small sinks", "shared bias", "soft cap", "alibi", "16-bit atomics"],
)
def test_other_last_bits_are_still_near(case):
    order = "" if case.pass_ == "forward" else ",atomic_order=5"
    beyond = judge(compare(dump_of(case, f"{case.kernel},{EXACT}{order}")), thorough=True).beyond
    assert beyond
    assert [name for name, mask in beyond.items() if mask is not None] == []


def test_a_truncating_cast_may_move_o_one_way():
    dump = control(KERNEL, "bf16", UNFUSED, {"seqlen_q": 128, "hdim": 128, "mask": "top_left"}, "positive")
    assert judge(compare(dump), thorough=True).beyond["o"] is None
