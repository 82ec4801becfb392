"""Counts and byte ranges that were measured on CK's and AITER's own machine code."""

from dataclasses import replace

import numpy as np
import pytest

from fmha_ref.backends.interface import kernel_of, run
from fmha_ref.problem.selection import Selection
from fmha_ref.tiles.host import lay_out
from fmha_ref.tiles.operand import Operand
from fmha_ref.verify.bits import differs, is_nan
from fmha_ref.workflows.repro.entry import seeded
from tests.support import assert_same_bits

TAIL = {"heads": 2, "seqlen_q": 40, "seqlen_k": 64, "hdim": 64}
RDNA = pytest.mark.parametrize("arch", ["gfx1100", "gfx1201"])


def backward(kernel, memory=None, **shape):
    return run(seeded(kernel, "backward", memory, **shape))


def only(report, kind, tensor="dq_acc"):
    (finding,) = report.find(kind, tensor)
    return finding


def atomics_issued(kernel, **shape):
    """All of them, by taking the allocation away."""
    report = backward(kernel, {"dq_acc": {"size": 0}}, **shape).memory
    return only(report, "out_of_bounds_write")


@RDNA
def test_raw_tail_in_layout_a_lies_past_the_allocation(arch):
    report = backward(f"ck_tile:{arch},atomics=raw,dq_acc_layout=A", **TAIL).memory
    stray = only(report, "out_of_bounds_write")
    assert (report.sizes["dq_acc"], stray.count, stray.ranges) == (20480, 3072, ((20480, 32768),))
    assert (stray.stage, stray.workgroup, stray.tile, stray.row) == ("dq_dk_dv", (0, 0, 0), 32, 40)
    assert stray.value == "0x00000000 (0.0)"
    assert report.faults == (stray,)
    assert report.highest_byte["dq_acc"] == 32767


@pytest.mark.parametrize("head", [0, 1])
def test_each_heads_tail_in_layout_a(head):
    case = seeded("ck_tile:gfx1201,atomics=raw,dq_acc_layout=A", "backward", **TAIL)
    stray = only(run(replace(case, selection=Selection(heads=(head,)))).memory, "out_of_bounds_write")
    assert stray.ranges == tuple((512 * row + 256 * head, 512 * row + 256 * head + 256) for row in range(40, 64))


@RDNA
@pytest.mark.parametrize("layout", "BC")
def test_raw_tail_with_heads_first_hits_the_next_head(arch, layout):
    report = backward(f"ck_tile:{arch},atomics=raw,dq_acc_layout={layout}", **TAIL).memory
    found = [(fault.kind, fault.count, fault.ranges) for fault in report.faults]
    assert found == [("neighbour_write", 1536, ((10240, 16384),)), ("out_of_bounds_write", 1536, ((20480, 26624),))]
    assert only(report, "neighbour_write").lands_in == "dq_acc[batch 0, row 0, head 1, column 0]"


@RDNA
@pytest.mark.parametrize("layout", "ABC")
def test_buffer_atomics_drop_the_tail_and_give_the_same_bits(arch, layout):
    bounded, raw = (
        backward(f"ck_tile:{arch},atomics={way},dq_acc_layout={layout}", **TAIL) for way in ("buffer", "raw")
    )
    assert (bounded.memory.faults, bounded.memory.count("dropped", "dq_acc")) == ((), 3072)
    for name, tensor in bounded.outputs.items():
        assert_same_bits(raw.outputs[name], tensor, name)


@pytest.mark.parametrize(("layout", "strides", "records"), [("A", (128, 64), 20224), ("B", (64, 2560), 10240)])
def test_strides_and_num_records(layout, strides, records):
    case = seeded(f"ck_tile:gfx1201,dq_acc_layout={layout}", "backward", **TAIL)
    pipeline, sequence = kernel_of(case).backward, case.problem.sequences[0]
    memory = lay_out(pipeline, case.problem, case.placement, {})
    view = Operand("dq_acc", pipeline.guards["dq_dk_dv"]["dq_acc"]).view(memory, sequence, 1)
    assert ((view.matrix.stride, view.matrix.offset), view.bound) == (strides, records)
    assert pipeline.schedule(sequence, 0).block.tolist() == [0]


def test_all_atomics_of_the_example():
    assert atomics_issued("ck_tile:gfx1201,atomics=raw", **TAIL).count == 8192


def test_padded_columns_issue_no_raw_atomic():
    shape = TAIL | {"hdim": 40, "seqlen_k": 100}
    issued = atomics_issued("ck_tile:gfx1201,atomics=raw,dq_acc_layout=B", **shape)
    assert (issued.count, issued.ranges) == (10240, ((0, 16640),))
    assert backward("ck_tile:gfx1201,dq_acc_layout=B", **shape).memory.sizes["dq_acc"] == 12800


@pytest.mark.parametrize(
    ("shape", "dropped", "past", "span", "neighbour"),
    [
        ((1, 64, 1), 0, 0, None, 0),
        ((1, 50, 1), 1792, 1792, (12800, 16384), 0),
        ((2, 40, 2), 12288, 6144, (40960, 40960 + 12288), 6144),
    ],
)
def test_gfx942_built_with_and_without_buffer_atomics(shape, dropped, past, span, neighbour):
    shape = dict(zip(("batch", "seqlen_q", "heads"), shape, strict=True), seqlen_k=150)
    bounded, raw = (backward(f"ck_tile:gfx942,version=2025,atomics={way}", **shape) for way in ("buffer", "raw"))
    assert (bounded.memory.faults, bounded.memory.count("dropped", "dq_acc")) == ((), dropped)
    assert (raw.memory.count("out_of_bounds_write"), raw.memory.count("neighbour_write")) == (past, neighbour)
    assert [fault.bytes for fault in raw.memory.find("out_of_bounds_write")] == [span] * bool(span)
    for name, tensor in bounded.outputs.items():
        assert_same_bits(raw.outputs[name], tensor, name)


@pytest.mark.parametrize(("way", "rows"), [("raw", list(range(24))), ("buffer", [])])
def test_an_infinity_in_batch_0_reaches_batch_1_by_raw_atomics(way, rows):
    case = seeded(f"ck_tile:gfx942,version=2025,atomics={way}", "backward", batch=2, seqlen_q=40, seqlen_k=150)
    case.tensors["v"][0, 3, 0, 5] = np.inf
    assert np.flatnonzero(is_nan(run(case).outputs["dq_acc"][1]).any((1, 2))).tolist() == rows


def test_a_negative_scale_makes_the_tail_add_minus_zero():
    report = backward("ck_tile:gfx1201,atomics=raw", softmax_scale=-0.125, **TAIL).memory
    assert only(report, "out_of_bounds_write").value == "0x80000000 (-0.0)"


def test_padding_dq_acc_to_whole_tiles_is_a_fix():
    padded = {"dq_acc": {"strides": [2 * 64 * 64, 64, 64 * 64, 1], "size": 2 * 64 * 64 * 4}}
    report = backward("ck_tile:gfx1100,atomics=raw", padded, **TAIL).memory
    assert (report.faults, report.count("padding", "dq_acc")) == ((), 3072)


SHORT = {"dtype": "fp16", "heads": 2, "seqlen_q": 32, "hdim": 256}


@pytest.mark.parametrize(("seqlen_k", "first"), [(64, 64), (65, 64), (128, 64), (129, 128), (200, 128), (256, 128)])
def test_a_short_grid_leaves_rows_unwritten(seqlen_k, first):
    short, right = (backward(f"rocm_ck:gfx942{o}", seqlen_k=seqlen_k, **SHORT) for o in (",host_block_n0=128", ""))
    expected = [
        ("unwritten", name, (seqlen_k - first) * 512, ((first * 1024, seqlen_k * 1024),)) for name in ("dk", "dv")
    ]
    assert [(f.kind, f.tensor, f.count, f.ranges) for f in short.memory.faults] == expected * (seqlen_k > first)
    assert right.memory.faults == ()
    for name in ("dk", "dv"):
        assert_same_bits(short.outputs[name][:, :first], right.outputs[name][:, :first])
    assert differs(short.outputs["dq"], right.outputs["dq"]).any((0, 2, 3)).tolist() == [seqlen_k > first] * 32


@pytest.mark.parametrize(("mask", "first_wrong"), [("bottom_right", 128 - (200 - 150)), ("top_left", 128)])
def test_rows_that_see_no_lost_key_stay_right(mask, first_wrong):
    shape = {"dtype": "fp16", "seqlen_q": 150, "seqlen_k": 200, "hdim": 128, "mask": mask}
    short, right = (backward(f"rocm_ck:gfx942,host_block_n0={n}", **shape).outputs["dq_acc"] for n in (256, 128))
    assert np.flatnonzero(differs(short, right).any((0, 2, 3))).tolist() == list(range(first_wrong, 150))


def test_too_many_blocks_change_nothing():
    shape = {"seqlen_q": 40, "seqlen_k": 200, "hdim": 64}
    many, right = (backward(f"rocm_ck:gfx942,host_block_n0={n}", **shape) for n in (64, 128))
    assert many.memory.faults == ()
    assert many.memory.count("dropped", "dk") == right.memory.count("dropped", "dk") + 2 * 128 * 64
    for name, tensor in right.outputs.items():
        assert_same_bits(many.outputs[name], tensor, name)


@pytest.mark.parametrize(("layout", "kind"), [("A", "out_of_bounds_write"), ("B", "neighbour_write")])
def test_too_many_blocks_store_to_splits_that_do_not_exist(layout, kind):
    shape = {"dtype": "fp16", "heads": 2, "seqlen_q": 32, "seqlen_k": 200, "hdim": 128, "deterministic": True}
    report = backward(f"rocm_ck:gfx942,version=2025,host_block_n0=64,dq_acc_layout={layout}", **shape).memory
    assert report.count("out_of_bounds_write") + report.count("neighbour_write") == 2 * 2 * 32 * 128
    assert "split 2" in only(report, kind).fix


def test_a_short_grid_makes_convert_dq_read_unwritten_splits():
    shape = {"dtype": "fp16", "seqlen_q": 32, "seqlen_k": 200, "hdim": 128, "deterministic": True}
    finding = only(backward("rocm_ck:gfx942,version=2025,host_block_n0=256", **shape).memory, "unwritten_read")
    assert (finding.stage, finding.count, finding.bytes) == ("convert_dq", 32 * 128, (16384, 32768))


def test_gfx1250_overruns_d_and_dq():
    report = backward("aiter_v3:gfx1250,dispatch=forced", seqlen_q=33, seqlen_k=130, hdim=128).memory
    past = {name: report.highest_byte[name] + 1 - report.sizes[name] for name in ("d", "dq")}
    assert past == {"d": 380, "dq": 7936}


def test_gfx1250_causal_range_is_too_long():
    report = backward(
        "aiter_v3:gfx1250,dispatch=forced", seqlen_q=64, seqlen_k=144, hdim=128, mask="bottom_right"
    ).memory
    stray = only(report, "out_of_bounds_write")
    assert (stray.bytes[1] - report.sizes["dq_acc"], stray.value) == (8192, "0x00000000 (0.0)")
