"""Fifteen faults that were reported upstream: the right value, the faulty one, and what `verify` says of it.

Each fault is put into the model, and the right value is the model's or float64's. No real kernel runs here.
"""

from dataclasses import replace

import numpy as np
import pytest

import fmha_ref
from fmha_ref.backends.interface import kernel_of, run
from fmha_ref.backends.model import walk
from fmha_ref.families.registry import dispatch
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.tensors import ceil_div, round_up
from fmha_ref.tiles.operand import RAW
from fmha_ref.workflows.repro.entry import filled, seeded
from fmha_ref.workflows.repro.gallery import GALLERY
from tests.faults.injection import Rig
from tests.support import assert_same_bits, words
from tests.verify.dumps import CK, changed, dump_of, examined, verdicts


def from_gallery(name, without=()):
    """The faulty kernel's outputs, as a dump that claims to be of the fixed one."""
    faulty, fixed = GALLERY[name].cases()
    return dump_of(fixed, faulty.kernel, without)


def outputs(case, options=""):
    found = run(replace(case, kernel=case.kernel + options)).outputs
    return {name: x.astype(np.float32) for name, x in found.items()}


@pytest.mark.parametrize(
    ("kernel", "dtype", "keys"),
    [("ck_tile:gfx1250", "bf16", 65), ("ck_tile:gfx1250", "fp16", 191), ("ck_tile:gfx1201", "bf16", 1)],
)
def test_padded_keys_enter_the_sum(kernel, dtype, keys):
    """ROCm/rocm-libraries#10309."""
    case = filled(seeded(kernel, "forward", dtype=dtype, seqlen_q=1, seqlen_k=keys, hdim=128), q=0, v=1)
    for options, counted in (("", keys), (",key_tail=unmasked", round_up(keys, 64))):
        found = outputs(case, options)
        assert found["o"] == pytest.approx(keys / counted, rel=2**-10)
        assert found["lse"] == pytest.approx(np.log(counted), rel=1e-6)


def test_padded_keys_are_counted():
    """ROCm/rocm-libraries#10309."""
    diagnosis = examined(from_gallery("padded-keys")).diagnosis
    assert "63 extra keys that score 0: keys 65-127" in str(diagnosis)
    assert diagnosis.identification.explains
    assert diagnosis.identification.mistakes == ("the padding of the last key tile is not masked",)


@pytest.mark.parametrize(("kernel", "dtype"), [(CK, "bf16"), ("flash_attn_2:sm90", "fp16")])
def test_padded_keys_give_nan_in_dq_alone(kernel, dtype):
    """Dao-AILab/flash-attention#443."""
    case = filled(seeded(kernel, "both", dtype=dtype, seqlen_q=1), q=4, k=-4, v=1, do=1)
    right, faulty = outputs(case), outputs(case, ",key_tail=unmasked_backward")
    assert right["lse"] == pytest.approx(-128)
    assert (right["dq"] == 0).all() and np.isnan(faulty["dq"]).all()
    assert all((each["dk"] == 0).all() and (each["dv"] == 1).all() for each in (right, faulty))


def test_a_nan_in_dq_alone_is_traced_to_a_padded_key():
    """Dao-AILab/flash-attention#443."""
    found = examined(from_gallery("padded-keys-nan"))
    origin = found.diagnosis.origin
    assert found.diagnosis.location.stage == "dq_acc"
    assert (origin.operation, origin.row, origin.key) == ("p", 0, 1)
    assert "inf at row 0, key 1 (padding: there are 1)" in str(found)


@pytest.mark.parametrize("layout", "ABC")
@pytest.mark.parametrize("hdim", [64, 128])
def test_tail_rows_of_the_dq_atomics_stray_and_change_no_value(layout, hdim):
    """ROCm/rocm-libraries#7586."""
    kernel = f"ck_tile:gfx1100,dq_acc_layout={layout}"
    height = kernel_of(seeded(kernel, "backward", hdim=hdim)).backward.tile.block_m
    case = seeded(kernel, "backward", heads=2, seqlen_q=height + 1, seqlen_k=64, hdim=hdim)
    right, faulty = run(case), run(replace(case, kernel=f"{kernel},atomics=raw"))
    tail = 2 * (height - 1) * hdim * ceil_div(64, right.kernel.backward.tile.block_n)
    assert (right.memory.faults, right.memory.count("dropped", "dq_acc")) == ((), tail)
    assert sum(faulty.memory.count(kind, "dq_acc") for kind in ("out_of_bounds_write", "neighbour_write")) == tail
    assert_same_bits(faulty.outputs["dq"], right.outputs["dq"])


@pytest.mark.parametrize(("rows", "keys"), [(4, 656), (1, 33), (17, 100)])
def test_no_access_strays_without_sequence_padding(rows, keys):
    """pytorch/pytorch#187152, whose shape is the first. Only the buffer bounds stand between it and a fault."""
    case = seeded("ck_tile:gfx950,version=2025", "forward", batch=5, heads=2, seqlen_q=rows, seqlen_k=keys, hdim=128)
    kernel = kernel_of(case)
    instance, report = kernel.passes["forward"].instance, run(case).memory
    assert (instance.pipeline, instance.spad, report.faults) == ("qr_async_trload", False, ())
    assert report.highest_byte == {name: report.sizes[name] - 1 for name in ("q", "k", "v", "o", "lse")}
    padding = 10 * (instance.bm0 - rows)
    assert [report.count("dropped", "lse"), report.count("zero_filled", "q")] == [padding, 128 * padding]

    guards = dict.fromkeys(kernel.forward.guards["forward"], RAW)
    unbounded = Rig(kernel, case).altered("forward", guards={"forward": guards})
    report = walk(unbounded.kernel, case.problem)
    assert report.highest_byte["lse"] == report.sizes["lse"] - 1 + 4 * (instance.bm0 - rows)
    assert {fault.tensor for fault in report.find("out_of_bounds_write")} == {"o", "lse"}


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
@pytest.mark.parametrize(("rows", "keys"), [([0, 4], [3, 5]), ([0, 256, 256], [503, 265, 768])])
def test_keys_without_queries_get_zeros_or_keep_the_old_bytes(arch, rows, keys):
    """ROCm/rocm-libraries#5790."""
    case = seeded(f"ck_tile:{arch}", "backward", {"fill": 0xFF}, seqlen_q=rows, seqlen_k=keys, hdim=128)
    right, faulty = outputs(case), outputs(case, ",version=2025")
    for name in ("dk", "dv"):
        assert (right[name][: keys[0]] == 0).all() and np.isnan(faulty[name][: keys[0]]).all()
        assert np.isfinite(faulty[name][keys[0] :]).all()


def test_gradients_that_are_never_stored_are_told_from_zeros():
    """ROCm/rocm-libraries#5790."""
    found = examined(from_gallery("no-queries"))
    assert found.diagnosis.location.where == "only sequence 0, every key"
    assert "version=2025" in found.identified


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
def test_rows_without_keys(arch):
    """ROCm/aiter#1442."""
    empty = seeded(f"aiter_v3:{arch}", "forward", seqlen_q=[127, 129], seqlen_k=[129, 0], hdim=128)
    tall = seeded(f"aiter_v3:{arch}", "forward", seqlen_q=1024, seqlen_k=129, hdim=128, mask="bottom_right")
    for case, rows in ((empty, slice(127, None)), (tall, slice(895))):
        right, faulty = outputs(case), outputs(case, ",version=2025")
        assert (right["o"][..., rows, :, :] == 0).all() and np.isneginf(right["lse"][..., rows]).all()
        assert not np.isneginf(faulty["lse"][..., rows]).all()
        assert np.isnan(faulty["o"][..., rows, :, :]).all() == (case is empty)


def test_a_row_without_keys_has_an_lse_of_minus_infinity_and_a_nan_there_stands_out():
    """ROCm/aiter#1442."""
    dump = dump_of(seeded(CK, "forward", seqlen_q=[127, 129], seqlen_k=[129, 0]))
    assert (dump.tensors["lse"][:, 127:] == -np.inf).all()
    assert (examined(dump).verdict, examined(dump).diagnosis) == ("identical", None)
    found = examined(changed(dump, "lse", (0, slice(127, None)), np.nan))
    assert (verdicts(found), found.diagnosis.location.where) == ({"lse": "different"}, "only sequence 1, every row")


@pytest.mark.parametrize(("name", "stride", "wrapped"), [("q", 2**30, 2), ("k", 2**30, 2), ("v", 2**29, 4)])
def test_a_batch_offset_wraps_at_4_gib(name, stride, wrapped):
    """ROCm/aiter#2189. The batch that starts at 4 GiB reads batch 0, which is in bounds."""
    dense = seeded("aiter_v3:gfx950", "forward", batch=wrapped + 1, seqlen_q=64, hdim=128)
    case = replace(dense, placement=Placement.parse({name: {"strides": [stride, 128, 128, 1]}}))
    assert_same_bits(run(case).outputs["o"], run(dense).outputs["o"])
    faulty, aliased = dump_of(case, f"{case.kernel},version=2025"), dense.tensors[name][0]
    expected = dump_of(changed(dense, name, wrapped, aliased), f"{case.kernel},version=2025")
    assert_same_bits(faulty.tensors["o"], expected.tensors["o"])
    found = examined(replace(faulty, kernel=f"{case.kernel},version=2025,addressing=repaired"))
    assert found.diagnosis.location.where == f"only batch {wrapped}, every row"


@pytest.mark.parametrize(("heads", "length"), [(8, 16384), pytest.param(32, 8192, marks=pytest.mark.wide)])
def test_the_deterministic_workspace_outgrows_int32_strides(heads, length):
    """ROCm/composable_kernel#3615, from the shape alone. At this length one batch has 2^31 elements."""

    def faults(kernel, rows):
        shape = {"batch": 2, "heads": heads, "seqlen_q": rows, "hdim": 128, "deterministic": True}
        return {(fault.kind, fault.tensor) for fault in fmha_ref.sanitize(kernel, pass_="backward", **shape).faults}

    assert faults(f"{CK},dq_acc_layout=B", length - 128) == faults("ck_tile:gfx942", length) == set()
    assert ("offset_wrap", "dq_acc") in faults(f"{CK},dq_acc_layout=B", length)


@pytest.mark.parametrize("has_strides", [True, False])
@pytest.mark.parametrize(("without", "wrong"), [((), {"d"}), (("d", "dq_acc"), {"dk", "dq"})])
def test_wrong_dq_and_dk_with_an_exact_dv_are_traced_to_the_strides_of_do(without, wrong, has_strides):
    """ROCm/aiter#2379."""
    dump = from_gallery("do-strides", without)
    found = examined(dump if has_strides else replace(dump, placement=Placement()))
    assert verdicts(found).keys() == wrong
    assert found.diagnosis.identification.explains
    assert "do is read with the strides of o when D is computed" in str(found)


@pytest.mark.parametrize("lengths", [[40, 60], [64, 17, 30]])
def test_sequences_that_share_a_workspace(lengths):
    """ROCm/TransformerEngine#657, where dQ is right in the first sequence only."""
    case = seeded("aiter_v3:gfx950,atomic_bits=16", "backward", hdim=128, heads=2, seqlen_q=lengths)
    shared = replace(case, placement=Placement.parse({"dq_acc": {"strides": [0, 128, 64 * 128, 1]}}))
    found = examined(replace(dump_of(shared, without=("dq_acc",)), placement=Placement()))
    assert (verdicts(found), examined(dump_of(case)).accuracy.verdict) == ({"dq": "different"}, "close")
    assert found.diagnosis.location.region.batches == tuple(range(1, len(lengths)))
    assert ("every sequence but the first" if len(lengths) > 2 else "only sequence 1") in str(found)


def test_a_kernel_can_be_faithful_and_wrong():
    """ROCm/aiter#5086 and ROCm/aiter#5535."""
    huge = seeded("aiter_v3:gfx942", "forward", seqlen_q=64, hdim=128, softmax_scale=1)
    huge, peaked = filled(huge, q=2.0**60, k=-1.125 * 2.0**60, v=1), GALLERY["mx-small-probabilities"].cases()[0]
    for case, o, verdict in ((huge, 0, "faulty"), (peaked, 0.349609375, "identical")):  # 1 / (1 + 2047 / e^7), in bf16
        found = examined(dump := dump_of(case))
        assert (found.verdict, found.accuracy.verdict) == (verdict, "far")
        assert (dump.tensors["o"] == o).all()
        assert run(case, "float64").outputs["o"] == pytest.approx(1)
    assert examined(dump_of(GALLERY["mx-small-probabilities"].cases()[1])).accuracy.verdict == "close"


@pytest.mark.parametrize("family", [CK, "aiter_v3:gfx942"])
@pytest.mark.parametrize(
    ("rule", "bits"),
    [("nearest_even", [0x3F80, 0x3F81]), ("nearest_away", [0x3F81, 0x3F81]), ("truncate", [0x3F80, 0x3F80])],
)
def test_the_bf16_rule_is_identified_from_two_means(family, rule, bits):
    """ROCm/flash-attention#78."""
    u, given = 1 + 2.0**-7, "truncate" if rule != "truncate" else "nearest_even"
    columns = np.tile([[1, 1], [1, u], [u, u], [u, u]], 64)[:, None]
    case = filled(seeded(f"{family},bf16_cast={given}", "forward", seqlen_q=1, seqlen_k=4, hdim=128), q=0, v=columns)
    dump = dump_of(case, f"{family},bf16_cast={rule}")
    assert words(dump.tensors["o"]).reshape(-1, 2).tolist() == [bits] * 64
    assert f"bf16_cast={rule}" in examined(dump).identified


def test_truncation_passes_the_tolerances_and_shows_in_the_signed_error():
    """ROCm/aiter#5151."""
    case = seeded(CK, "forward", seqlen_q=256, hdim=128, mask="bottom_right")
    even, cut = (
        examined(dump_of(replace(case, kernel=f"{CK},bf16_cast={x}"))).accuracy for x in ("nearest_even", "truncate")
    )
    assert cut.rules["AITER"] or cut.rules["flash-attention"]
    assert cut.tensors["o"].gain < -0.004 and abs(even.tensors["o"].gain) < 0.0002


@pytest.mark.parametrize("kernel", ["aiter_v3:gfx1250", "ck_tile:gfx950"])
@pytest.mark.parametrize("keys", [256, 1024, 8192])
def test_two_scalings_of_one_k_give_one_o(kernel, keys):
    """ROCm/aiter#4154. Its cause is not given; here the faulty kernel takes every scale of K as 1."""
    case = seeded(kernel, "forward", dtype="mxfp8", seqlen_q=256 if keys == 256 else 16, seqlen_k=keys, hdim=128)
    draws = np.random.default_rng(keys)
    k, scales = (
        draws.integers(-3, 4, case.tensors["k"].shape),
        2.0 ** draws.integers(-2, 3, case.tensors["k_scale"].shape),
    )
    plain, scaled = filled(case, k=k, k_scale=1), filled(case, k=k / scales.repeat(32, -1), k_scale=scales)
    assert_same_bits(run(scaled).outputs["o"], run(plain).outputs["o"])

    found = examined(Rig(kernel_of(case), scaled, seen={"k_scale": plain.tensors["k_scale"]}).dump())
    assert (found.verdict, found.accuracy.verdict, found.diagnosis.identification.explains) == (
        "different",
        "far",
        True,
    )
    assert "k_scale is ignored" in str(found)


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
@pytest.mark.parametrize("left", [1, 7])
def test_a_window_that_runs_as_plain_causal(arch, left):
    """ROCm/aiter#1139: the selector took a v3 kernel, which has no window."""
    case = seeded(f"aiter:{arch}", "forward", seqlen_q=[64], hdim=128, mask="bottom_right", window=(left, 0))
    case = filled(case, q=0, v=np.arange(64)[:, None, None])
    (refusal, *_), right, faulty = (
        dispatch(case.kernel, case.problem, "forward")["forward"].refused,
        dump_of(case),
        dump_of(case, window=(-1, 0)),
    )
    assert refusal == ("aiter_v3", "needs no window")
    for dump, o, keys in ((right, 63 - left / 2, left + 1), (faulty, 31.5, 64)):
        assert (dump.tensors["o"][63] == o).all()
        assert dump.tensors["lse"][0, 63] == pytest.approx(np.log(keys), rel=1e-6)
    cause = examined(faulty).diagnosis.identification
    assert (cause.explains, cause.mistakes) == (True, ("the window is ignored (--mask bottom_right)",))
