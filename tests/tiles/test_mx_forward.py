"""CK's block-scaled forward. The exact values are those of a second model of the source; no GPU has confirmed them."""

from dataclasses import replace

import numpy as np
import pytest

from fmha_ref.backends.interface import kernel_of, run
from fmha_ref.mx import CastCounts
from fmha_ref.problem.errors import BadInput, NoKernel
from fmha_ref.tiles.host import lay_out
from fmha_ref.workflows.repro.entry import filled, seeded
from fmha_ref.workflows.repro.mx import two_levels, uniform
from tests.support import assert_same_bits, words

ONE = 0x3F800000


@pytest.mark.parametrize("pipeline", ["qr", "qr_async"])
@pytest.mark.parametrize(
    ("scale", "nan"),
    [
        (81.0, False),
        (81.5, True),
        (82.0, False),
        *(
            (np.uint32(b).view(np.float32), n)
            for b, n in [(0x42A276A8, False), (0x42A276A9, True), (0x42A3C794, True), (0x42A3C795, False)]
        ),
    ],
)
def test_the_nan_window_of_the_p_cast(pipeline, scale, nan):
    result = run(two_levels(f"ck_tile:gfx950,pipeline={pipeline}", 64, 32, float(scale)))
    assert np.isnan(result.outputs["o"]).all() if nan else (words(result.outputs["o"]) == ONE).all()
    assert words(result.outputs["lse"]).item() == 0x405DCE9E
    assert result.p_cast == CastCounts(nan=32 * nan)


@pytest.mark.parametrize(
    ("planted", "in_qr", "in_async_too"),
    [
        (None, [], []),
        (("k", 3, 1, 0), [(1, None)], [(0, None)]),
        (("k", 3, 0, 0), [(0, None)], [(1, None)]),
        (("k", 63, 1, 0), [(1, None)], []),
        (("v", 3, 1, 5), [(1, 5)], [(1, 4)]),
        (("v", 3, 1, 0), [(1, 0)], []),
    ],
)
def test_where_a_nan_byte_reaches(planted, in_qr, in_async_too):
    for pipeline, spoiled in (("qr", in_qr), ("qr_async", in_qr + in_async_too)):
        case = uniform(f"ck_tile:gfx950,pipeline={pipeline}", heads=2, seqlen_k=64, hdim=64, softmax_scale=1)
        if planted:
            case.tensors[planted[0]][(0, *planted[1:])] = np.nan
        result = run(case)
        nan_o, nan_lse = np.zeros((2, 64), bool), np.zeros(2, bool)
        for head, column in spoiled:
            nan_o[head, column], nan_lse[head] = True, column is None
        o, lse = result.outputs["o"][0, 0], result.outputs["lse"][0, :, 0]
        assert (np.isnan(o) == nan_o).all() and (words(o)[~nan_o] == ONE).all()
        assert (np.isnan(lse) == nan_lse).all() and (words(lse)[~nan_lse] == 0x40851592).all()
        assert {fault.tensor for fault in result.memory.faults} == ({"k", "v"} if pipeline == "qr_async" else set())


@pytest.mark.parametrize(("dtype", "limit"), [("mxfp8", 0.04), ("mxfp4", 0.05)])
@pytest.mark.parametrize("hdim", [64, 96, 128, 256])
@pytest.mark.parametrize(
    "shape",
    [
        {"batch": 2, "seqlen_q": 70, "seqlen_k": 202},
        {"seqlen_q": [40, 0, 130], "seqlen_k": [70, 10, 162], "mask": "bottom_right"},
        {"seqlen_q": 300, "mask": "top_left", "window": (100, 5)},
    ],
)
def test_close_to_float64_whatever_lies_around(dtype, limit, hdim, shape):
    case = seeded("ck_tile:gfx950", "forward", dtype=dtype, heads=2, kv_heads=1, hdim=hdim, **shape)
    result, exact = run(case), run(case, "float64").outputs
    assert np.linalg.norm(result.outputs["o"] - exact["o"]) < limit * np.linalg.norm(exact["o"])
    np.testing.assert_allclose(result.outputs["lse"], exact["lse"], atol=5e-3)
    assert result.memory.faults == ()
    poisoned = run(replace(case, placement=replace(case.placement, fill=0xFF, tight=True)))
    assert_same_bits(poisoned.outputs["o"], result.outputs["o"])


def test_mxfp4_takes_half_a_byte():
    report = run(seeded("ck_tile:gfx950", "forward", dtype="mxfp4", hdim=128)).memory
    assert (report.sizes["v"], report.highest_byte["v"]) == (128 * 64, 128 * 64 - 1)


def test_mxfp4_casts_p_to_fp6_unless_the_spec_says_fp4():
    """Beside a P of 1 the scale is 1/4, so 0.3 becomes 1.2: that is 1.25 in fp6 and 1 in fp4."""
    for options, p in (("", 0.3125), (",mxfp4_p=fp4", 0.25)):
        case = seeded(f"ck_tile:gfx950{options}", "forward", dtype="mxfp4", seqlen_q=1, seqlen_k=2, softmax_scale=1.204)
        case = filled(case, q=0, k=0, v=0, q_scale=1, k_scale=1, v_scale=1)
        case.tensors["q"][..., 0] = 1
        case.tensors["k"][0, 1, 0, 0] = -1
        case.tensors["v"][0, 1] = 1
        np.testing.assert_allclose(run(case).outputs["o"], p / 1.3, rtol=1e-4)


@pytest.mark.parametrize(("shape", "lost"), [({"seqlen_k": 33}, {"v"}), ({"hdim": 33}, {"q", "k"}), ({}, set())])
def test_mxfp4_loses_the_last_element_of_a_head_whose_rows_are_odd(shape, lost):
    faults = run(seeded("ck_tile:gfx950", "forward", dtype="mxfp4", **shape)).memory.faults
    assert {(fault.kind, fault.tensor) for fault in faults} == {("lost_read", name) for name in lost}
    assert all("Pad their length" in fault.fix for fault in faults)


def test_a_byte_of_mxfp4_s_v_belongs_to_the_sequence_of_its_two_keys():
    case = seeded("ck_tile:gfx950", "forward", dtype="mxfp4", seqlen_q=[4, 6])
    v = lay_out(kernel_of(case).passes["forward"].pipeline, case.problem, case.placement, case.tensors)["v"]
    held, index = v.locate(v.allocation.base + np.arange(5))
    assert held.all() and index["batch"].tolist() == [0, 0, 1, 1, 1]


def test_refusals_name_their_cause():
    with pytest.raises(NoKernel, match="qr_async"):
        run(seeded("ck_tile:gfx950,pipeline=qr_async", "forward", dtype="mxfp4", hdim=128))
    with pytest.raises(NoKernel, match="column-major"):
        run(seeded("ck_tile:gfx950", "forward", {"v": {"strides": [8192, 64, 64, 1]}}, dtype="mxfp8"))
    with pytest.raises(BadInput, match="must be even"):
        run(seeded("ck_tile:gfx950", "forward", dtype="mxfp4", seqlen_q=[3, 4]))
    case = seeded("ck_tile:gfx950", "forward", dtype="mxfp8")
    with pytest.raises(BadInput, match=r"v_scale has shape \[1, 128, 1, 2\].*\[1, 4, 1, 64\]"):
        replace(case, tensors=case.tensors | {"v_scale": case.tensors["k_scale"]})
    with pytest.raises(BadInput, match=r"k_scale is float32.*e8m0"):
        replace(case, tensors=case.tensors | {"k_scale": case.tensors["k_scale"].astype(np.float32)})
