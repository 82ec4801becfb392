"""`legal` passes every real order of the atomic adds, and no fault that merely fits the bound on them.

The dumps here come from the model, so this compares the model with itself and says nothing about real kernels.
"""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from benchmarks.atomic_orders import Recording, backward_case
from benchmarks.legal import GFX942_16, GFX950_16
from fmha_ref.arith.casts import widen
from fmha_ref.arith.formats import BF16
from fmha_ref.backends.interface import kernel_of
from fmha_ref.files.digits import digits_of
from fmha_ref.problem.generate import make_problem
from fmha_ref.problem.selection import Selection
from fmha_ref.verify.compare import compare
from fmha_ref.verify.legal.addends import BY_BOUND, BY_SET, UNEXPLAINED
from fmha_ref.verify.legal.orders import explain_dsink
from fmha_ref.verify.legal.statistics import AddendSample
from fmha_ref.verify.near.check import judge
from tests.verify.dumps import ONE_THREAD, dump_of, examined, posed

NOT_ROUNDING = "do not look like the rounding of any order"


@cache
def shuffled(kernel, seqlen_q, seqlen_k, heads=1):
    case = posed(kernel, "backward", seqlen_q=seqlen_q, seqlen_k=seqlen_k, heads=heads, hdim=128)
    return dump_of(case, f"{kernel},atomic_order=3", without=("d", "dk", "dv", "dq_acc"))


def with_dq(dump, change):
    dq = dump.tensors["dq"]
    return replace(dump, tensors=dump.tensors | {"dq": change(widen(dq).copy()).astype(dq.dtype)})


def as_text(dump, name, form="%g"):
    words = [form % value for value in dump.tensors[name].ravel()]
    read = np.array(words, np.float32).reshape(dump.tensors[name].shape)
    return replace(dump, tensors=dump.tensors | {name: read}, digits={name: digits_of(set(words))})


@pytest.mark.parametrize(
    ("change", "figure"),
    [(lambda dq: dq * 1.01, "the gain is +0.97%"), (lambda dq: dq + 0.0002, "the mean error +0.00021")],
)
def test_a_gain_or_an_offset_inside_the_16_bit_bound_fails(change, figure):
    found = compare(with_dq(shuffled(GFX942_16, 2048, 2048), change), ONE_THREAD)
    assert found.verdict == "different"
    assert NOT_ROUNDING in found.notes[-1] and figure in found.notes[-1]


@pytest.mark.parametrize(
    ("seqlen_k", "change"),
    [
        (8192, lambda dq: dq * 1.05),
        (8192, lambda dq: dq * 0.99),
        (2048, lambda dq: dq + np.random.default_rng(0).normal(0, 0.0003, dq.shape)),
        (1024, lambda dq: dq * 1.005),
    ],
)
def test_such_a_fault_is_not_near_either(seqlen_k, change):
    right = shuffled(GFX950_16, 32, seqlen_k)
    assert compare(right).verdict == "legal"
    assert judge(compare(with_dq(right, change)), thorough=True).beyond["dq"].any()


def test_accepting_near_does_not_pass_a_gain():
    dump = with_dq(shuffled(GFX950_16, 32, 1792), lambda dq: dq * 1.01)
    found = examined(dump, accept="near")
    assert (found.verdict, found.passed) == ("different", False)


def test_a_fault_in_a_few_rows_of_one_head_is_not_diluted():
    def change(dq):
        dq[0, 32:48, 2] *= 1.01
        return dq

    wrong = compare(with_dq(shuffled(GFX950_16, 96, 2048, 4), change)).tensors["dq"].wrong
    assert wrong.sum() == wrong[0, 32:48, 2].sum() > 1500


def test_a_fault_too_faint_for_any_head_shows_in_the_whole_tensor():
    recording = Recording(backward_case(GFX950_16, make_problem(seqlen_q=16, seqlen_k=2048, heads=12, hdim=128)))
    right = next(total for name, total in recording.orders(0) if name == "shuffled")
    nudged = np.where(np.random.default_rng(0).random(right.shape) < 0.11, right * (1 + 2.0**-7), right)
    one_head = np.where(np.arange(12)[:, None] == 5, nudged, right)
    assert recording.unexplained(one_head) == 0
    assert recording.unexplained(nudged) > right.size / 2


def test_float32_atomics_that_lean_to_one_side_fail_too():
    recording = Recording(backward_case("ck_tile:gfx942", make_problem(seqlen_q=512, seqlen_k=2048, hdim=128)))
    right = next(total for name, total in recording.orders(0) if name == "shuffled")
    leaning = right + np.float32(2.0**-27)
    assert recording.unexplained(np.where(np.arange(512)[:, None, None] == 7, leaning, right)) == 0
    assert recording.unexplained(leaning) > right.size / 2


def test_only_the_chosen_rows_count():
    def change(dq):
        dq[0, 8:] *= 1.01
        return dq

    dump = with_dq(shuffled(GFX950_16, 96, 2048, 4), change)
    assert compare(replace(dump, selection=Selection(rows=tuple(range(8))))).verdict == "legal"
    assert compare(replace(dump, selection=Selection(heads=(1,), rows=tuple(range(8, 16))))).verdict == "different"


@pytest.mark.parametrize(
    ("kernel", "problem", "kind", "values"),
    [
        (GFX950_16, {}, "as drawn", "extreme"),
        (GFX950_16, {"seqlen_q": 128}, "nearly equal rows and columns", "normal"),
        (GFX950_16, {}, "equal rows", "normal"),
        (GFX950_16, {"seqlen_q": 1, "heads": 4}, "positive", "normal"),
        (GFX950_16, {"seqlen_k": 8192, "mask": "bottom_right"}, "values that rise along the keys", "normal"),
        (GFX950_16, {"dtype": "fp16"}, "tiny gradients", "normal"),
        (GFX950_16, {}, "one key takes most weight", "normal"),
        ("ck_tile:gfx942", {"seqlen_q": 128}, "keys with an offset", "normal"),
    ],
)
def test_no_real_order_fails(kernel, problem, kind, values):
    problem = make_problem(**{"seqlen_q": 32, "seqlen_k": 2048, "hdim": 128} | problem)
    recording = Recording(backward_case(kernel, problem, kind, values))
    assert [name for name, total in recording.orders(seed=1) if recording.unexplained(total)] == []


def test_the_sample_does_not_grow_with_the_key_tiles():
    sizes = [AddendSample(np.arange(4096), 128, tiles, BF16).addends.nbytes for tiles in (32, 256, 4096)]
    assert sizes == [2**24] * 3


@pytest.mark.parametrize("form", ["%g", "%f"])
@pytest.mark.parametrize(
    ("kernel", "seqlen_k"), [("ck_tile:gfx942", 512), ("flash_attn_2:sm90", 2048), (GFX950_16, 1024), (GFX950_16, 2048)]
)
def test_dq_acc_of_another_order_may_be_saved_as_text(kernel, seqlen_k, form):
    case = posed(kernel, "backward", seqlen_q=64, seqlen_k=seqlen_k, hdim=128)
    right = dump_of(case, f"{kernel},atomic_order=3")
    found = compare(as_text(right, "dq_acc", form))
    assert found.verdict == "legal"
    assert found.tensors["dq_acc"].differing > 0

    spoilt = right.tensors["dq_acc"].copy()
    spoilt[0, 5, 0, 7] += 0.01 if kernel == GFX950_16 else 2e-6
    check = compare(as_text(replace(right, tensors=right.tensors | {"dq_acc": spoilt}), "dq_acc", form)).tensors
    assert check["dq_acc"].unexplained == 1


def test_dq_follows_from_a_sum_that_prints_as_the_dumps_dq_acc():
    case = posed("ck_tile:gfx942", "backward", seqlen_q=256, seqlen_k=2048, hdim=128, dtype="fp16")
    right = dump_of(case, f"{case.kernel},atomic_order=3")
    text = as_text(right, "dq_acc", "%.4g")
    recast = kernel_of(case).backward.finish_dq(text.tensors["dq_acc"])
    assert ((recast != right.tensors["dq"]) & (right.tensors["dq"] != dump_of(case).tensors["dq"])).any()
    assert compare(text).tensors["dq"].verdict == "legal"
    assert compare(with_dq(text, lambda dq: dq * 1.002)).tensors["dq"].verdict == "different"


@pytest.mark.parametrize(("seqlen_q", "method"), [([100, 90], BY_SET), ([300, 0, 333], BY_BOUND)])
def test_dsink_may_come_from_any_order_of_its_atomics(seqlen_q, method):
    case = posed("ck_tile:gfx942", "backward", seqlen_q=seqlen_q, seqlen_k=40, heads=8, sink_logits=True)
    model = dump_of(case).outputs
    other = dump_of(case, f"{case.kernel},atomic_order=descending")
    differing = other.tensors["dsink"] != model["dsink"]
    assert differing.any()

    def methods(dump):
        return explain_dsink(kernel_of(case).backward, dump, case.tensors["lse"], model)

    assert (methods(other)[differing] == method).all()
    assert (methods(as_text(other, "dsink")) == method).all()
    spoilt = replace(other, tensors=other.tensors | {"dsink": other.tensors["dsink"] * np.float32(1.0001)})
    assert (methods(spoilt) == UNEXPLAINED).all()
    assert (examined(other).verdict, examined(spoilt).exit_status) == ("legal", 1)
