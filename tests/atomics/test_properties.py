from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fmha_ref
from fmha_ref.atomics.guards import Checks
from fmha_ref.atomics.layout import Layout, Matrix, Role
from fmha_ref.atomics.memory import Memory
from fmha_ref.atomics.view import Box, View
from fmha_ref.atomics.walk import Walk
from fmha_ref.backends.interface import Settings, run
from fmha_ref.problem.errors import NoKernel
from fmha_ref.problem.placement import Place, Placement
from fmha_ref.problem.tensors import logical_shapes
from fmha_ref.workflows.repro.entry import seeded
from tests.support import assert_same_bits
from tests.tiles.touched import run_and_compare_with_the_walk

ARCHS = st.sampled_from(["gfx942", "gfx1100", "gfx1201"])
LAYOUTS = st.sampled_from("ABC")


@st.composite
def shapes(draw, hdims=(32, 64, 128), varlen=True, least=0):
    lengths = st.integers(least, 150) | st.sampled_from([32, 64, 128])
    if varlen and draw(st.booleans()):
        rows, keys = zip(*draw(st.lists(st.tuples(lengths, lengths), min_size=1, max_size=3)), strict=True)
        shape = {"seqlen_q": list(rows), "seqlen_k": list(keys)}
    else:
        shape = {"batch": draw(st.integers(1, 2)), "seqlen_q": draw(lengths) or 1, "seqlen_k": draw(lengths) or 1}
    heads, kv_heads = draw(st.sampled_from([(1, 1), (2, 1), (2, 2)]))
    mask = draw(st.sampled_from(["none", "bottom_right"]))
    return shape | {"heads": heads, "kv_heads": kv_heads, "hdim": draw(st.sampled_from(hdims)), "mask": mask}


@st.composite
def placements(draw, problem):
    """Any order of the outer axes, padding between rows, poison around, and neighbours."""
    places = {}
    for name in ("q", "k", "v", "o", "do", "dq") + ("dk", "dv") * (problem.group == 1):
        shape = logical_shapes(problem)[name]
        strides, step = [1] * len(shape), shape[-1] + draw(st.sampled_from([0, 8]))
        for axis in draw(st.permutations(range(len(shape) - 1))):
            strides[axis], step = step, step * (shape[axis] + draw(st.integers(0, 1)) or 1)
        places[name] = Place(strides=tuple(strides))
    return Placement(places, draw(st.sampled_from([0, 0xFF])), draw(st.booleans()))


@given(ARCHS, LAYOUTS, shapes(hdims=(32, 40, 64, 128)), st.booleans())
def test_buffer_atomics_never_leave_their_slice(arch, layout, shape, deterministic):
    case = seeded(
        f"ck_tile:{arch},dq_acc_layout={layout}", "backward", {"tight": True}, deterministic=deterministic, **shape
    )
    report = run(case).memory
    assert report.faults == report.padding == ()
    assert all(report.highest_byte[name] < report.sizes[name] for name in report.highest_byte)


@given(ARCHS, LAYOUTS, shapes(least=1))
def test_raw_atomics_stray_exactly_when_seqlen_q_has_a_tail(arch, layout, shape):
    case = seeded(f"ck_tile:{arch},atomics=raw,dq_acc_layout={layout}", "backward", **shape | {"mask": "none"})
    result, problem = run(case), case.problem
    tile = result.kernel.backward.tile
    tails = sum(-s.seqlen_q % tile.block_m * -(-s.seqlen_k // tile.block_n) for s in problem.sequences)
    assert sum(fault.count for fault in result.memory.faults) == tails * problem.heads * problem.hdim_q
    assert {fault.kind for fault in result.memory.faults} <= {"out_of_bounds_write", "neighbour_write"}


@given(st.sampled_from(["ck_tile:gfx942", "ck_tile:gfx1201", "flash_attn_2:sm90"]), shapes(), st.data())
def test_strides_and_placement_change_no_bit(kernel, shape, data):
    case = seeded(kernel, "both", deterministic=data.draw(st.booleans()), **shape)
    moved = run(replace(case, placement=data.draw(placements(case.problem))), settings=Settings(threads=2))
    spare_columns = moved.kernel.forward.guards["forward"]["k"].spare_columns  # qr_async has some at head dim 32
    assert {(fault.tensor, fault.stage) for fault in moved.memory.faults} <= (
        {("k", "forward")} if spare_columns else set()
    )
    for name, tensor in run(case, settings=Settings(threads=1)).outputs.items():
        assert_same_bits(moved.outputs[name], tensor, name)


KERNELS = [
    "ck_tile:gfx942,version=2025,atomics=raw",
    "ck_tile:gfx942,pipeline=qr",
    "ck_tile:gfx950",
    "ck_tile:gfx1100,atomics=raw,atomic_order=descending",
    "ck_tile:gfx1250",
    "flash_attn_2:sm90,compute_units=8",
]


@settings(max_examples=60)
@given(st.sampled_from(KERNELS), shapes(hdims=(40, 64, 128)), st.data())
def test_the_walk_has_the_addresses_that_a_run_touches(kernel, shape, data):
    options = {"deterministic": data.draw(st.booleans())}
    if kernel.startswith("ck") and shape["mask"] != "none":
        options["window"] = data.draw(st.sampled_from([(-1, 0), (20, 3)]))
    case = seeded(kernel, "both", **shape, **options)
    case = replace(case, placement=data.draw(placements(case.problem)))
    run_and_compare_with_the_walk(case)


@given(shapes(hdims=(128,), varlen=False), st.sampled_from(["shipped", "repaired"]))
def test_the_walk_has_gfx1250s_defects(shape, addressing):
    case = seeded(f"aiter_v3:gfx1250,dispatch=forced,addressing={addressing}", "backward", **shape)
    report = run_and_compare_with_the_walk(case).memory
    if addressing == "repaired":
        assert report.faults == ()
    elif shape["seqlen_q"] % 128:
        assert report.count("out_of_bounds_write", "d") > 0


@pytest.mark.parametrize(
    ("kernel", "memory"),
    [
        ("aiter_v3:gfx1250", {"q": {"strides": [2**31, 256, 128, 1]}, "dk": {"strides": [2**31 + 256, 256, 128, 1]}}),
        ("ck_tile:gfx942", {"k": {"strides": [256, 2**23, 128, 1]}, "dv": {"strides": [256, 2**23, 128, 1]}}),
        ("ck_tile:gfx942,atomics=raw,borrowed_strides=dq_dk_dv.do:q", {"do": {"strides": [131072, 128, 65536, 1]}}),
        ("ck_tile:gfx942,atomics=raw", {"dq_acc": {"size": 100000}}),
    ],
)
def test_counting_whole_rectangles_equals_counting_elements(monkeypatch, kernel, memory):
    def counts(small):
        monkeypatch.setattr("fmha_ref.atomics.walk.SMALL", small)
        report = fmha_ref.sanitize(kernel, pass_="backward", memory=memory, batch=2, heads=2, seqlen_q=512, hdim=128)
        assert report.faults
        return [(f.kind, f.tensor, f.stage, f.count, f.row, f.column) for f in report.findings], report.highest_byte

    in_bulk = counts(2**10)
    monkeypatch.setattr(Walk, "_common_landing", lambda *_: None)
    assert in_bulk == counts(2**30)


def test_offsets_that_wrap_are_found_from_the_shape_alone():
    shape = {"pass_": "backward", "heads": 40, "seqlen_q": 75648, "hdim": 128}
    assert fmha_ref.sanitize("aiter_v3:gfx1250", batch=2, **shape).faults == ()
    report = fmha_ref.sanitize("aiter_v3:gfx1250", batch=3, **shape)  # batch x heads x seqlen_q passes 2^23
    (wrap,) = report.find("offset_wrap")
    assert (wrap.tensor, wrap.workgroup[1:]) == ("dq_acc", (31, 2))


def test_the_deterministic_workspace_of_2025_outgrows_32_bits():
    shape = {"pass_": "backward", "heads": 8, "hdim": 128, "deterministic": True}
    assert fmha_ref.sanitize("ck_tile:gfx942,version=2025", seqlen_q=2048, **shape).faults == ()
    report = fmha_ref.sanitize("ck_tile:gfx942,version=2025", seqlen_q=16384, **shape)
    assert report.sizes["dq_acc"] == 4 * 2**31
    assert [(fault.tensor, fault.stage) for fault in report.find("offset_wrap")] == [("dq_acc", "convert_dq")]


def test_reading_past_an_allocation_gives_the_fill():
    shape = {"seqlen_q": 33, "seqlen_k": 130, "hdim": 128}
    zeros, poison = (
        run(seeded("aiter_v3:gfx1250,dispatch=forced", "backward", {"fill": f}, **shape)) for f in (0, 255)
    )
    beyond = np.arange(128) // 16 % 2 == 1
    assert (zeros.outputs["dq"][0, 32, 0, beyond] == 0).all()
    assert np.isnan(poison.outputs["dq"].astype(np.float32)).sum() == beyond.sum()


def test_shapes_that_aiter_declines_are_refused():
    with pytest.raises(NoKernel, match="multiple of 128"):
        fmha_ref.sanitize("aiter_v3:gfx1250", pass_="backward", seqlen_q=33, hdim=128)


def test_the_values_that_a_view_samples_do_not_depend_on_the_order_of_its_loads():
    """Threads decide that order."""
    layout = Layout("x", np.dtype(np.float32), Role.INPUT, ("row", "column"), (40, 8), (8, 1))
    memory = Memory([layout], Placement())
    memory["x"].array[...] = np.arange(320).reshape(40, 8)
    x = memory["x"]

    def value_after_loading(rows):
        view = View(
            space=memory.space, tensor=x, matrix=Matrix(0, 40, 4, 8), guard=Checks(), base=x.address(0), stride=32
        )
        for row in rows:
            view.load(Box(row, row + 1, 0, 8))
        return view.sample_value(Box(0, 40, 4, 8), np.array(True))

    assert value_after_loading(range(40)) == value_after_loading(reversed(range(40))) == 4
