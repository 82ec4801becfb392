import functools
import subprocess
import sys

import pytest

from fmha_ref.families.choice import find_holes
from fmha_ref.families.ck import targets
from fmha_ref.families.ck.backward_dispatch import choose_backward
from fmha_ref.families.ck.forward_dispatch import choose_forward
from fmha_ref.families.ck.releases import CK_2025, CK_2026
from fmha_ref.problem.errors import BadInput, NoKernel
from tests.families.problems import ck, problem
from tests.support import ROOT


def forward(spec, p, **options):
    return choose_forward(ck(spec), p, **options).require()


def backward(spec, p, **options):
    return choose_backward(ck(spec), p, **options).require()


@pytest.mark.parametrize(
    ("spec", "p", "expected"),
    [
        ("gfx942,version=2025", problem(64), "qr_async 128x64 tttt"),
        ("gfx942,version=2025", problem(128, seqlen_k=256), "qr_async 128x128 tftt"),
        ("gfx942,version=2025", problem(128, 128, 256, bias=(1, 1)), "qr 128x128 ffff"),
        ("gfx942,version=2025,pipeline=qr", problem(64, 128, 256), "qr 128x64 tttt"),
        ("gfx90a", problem(256), "qr 128x128 ttff"),
        ("gfx942", problem(128, 64 * 152), "qr_async 64x128 tttt"),
        ("gfx942", problem(128, 64 * 152 + 1), "qr_async 128x128 tttt"),
        ("gfx942,compute_units=7", problem(128), "qr_async 128x128 tttt"),
        ("gfx950,version=2025", problem(64, 16), "qr_async_trload 16x32 ffff"),
        ("gfx950,version=2025", problem(64, 32), "qr_async_trload 32x32 ffff"),
        ("gfx950,version=2025", problem(64, 33), "qr_async 128x64 tttt"),
        ("gfx950,version=2025", problem(104), "qr_async_trload 128x64 fftt"),
        ("gfx950,version=2025", problem(128, group=True), "qr_async 128x128 tttt"),
        ("gfx950", problem(128, 20000, group=True), "qr_async_trload 128x64 ttff"),
        ("gfx950", problem(256), "qr 128x64 ttff"),
        ("gfx950", problem(80, dtype="mxfp8"), "qr 128x128 tttt"),
        ("gfx950,pipeline=qr_async", problem(256, 128, 128, dtype="mxfp8"), "qr_async 128x128 ffff"),
        ("gfx1100", problem(64, 4095), "qr 64x64 ttff"),
        ("gfx1100", problem(40, 4096), "qr_hpad 128x64 tttt"),
        ("gfx1151", problem(64, 4096), "qr 64x64 ttff"),
        ("gfx1201,version=2025", problem(128), "qr 64x64 tttt"),
        ("gfx1201", problem(128), "qr 128x64 ttff"),
        ("gfx1250", problem(64, 128, 128), "qr_tdm_sched 128x64 ffff"),
        ("gfx1250", problem(128, 128), "qr_tdm_sched 128x128 tttt"),
        ("gfx1250", problem(128, 127), "qr_tdm 64x64 ttff"),
        ("gfx1250", problem(96, 128, 128), "qr_tdm 128x64 ffff"),
        ("gfx1250", problem(128, sink_logits=True), "qr_tdm 128x64 ttff"),
        ("gfx1250", problem(192, 512, 512, hdim_v=128), "qr_tdm_sched 128x128 fftt"),
        ("gfx1250", problem(192, 512, 511, hdim_v=128, group=True), "qr_tdm_sched 128x64 tttt"),
        ("gfx1250", problem(128, dropout_p=0.1), "qr 128x64 tttt"),
        ("gfx1250", problem(59), "qr 128x64 tttt"),
        ("gfx1250", problem(512), "qr_tdm 64x64 ttff"),
    ],
)
def test_forward_choice(spec, p, expected):
    i = forward(spec, p)
    assert f"{i.pipeline} {i.bm0}x{i.bn0} {i.pad}" == expected
    assert not i.custom
    # A resolved spec picks the same instance again.
    again = ck(spec).with_options(pipeline=i.pipeline, tile=f"{i.bm0}x{i.bn0}", pad=i.pad)
    assert choose_forward(again, p).instance == i


@pytest.mark.parametrize(
    ("spec", "p", "expected"),
    [
        ("gfx942", problem(64), "kr_ktr_vr_iglp 32x128 00 M16x2"),
        ("gfx942", problem(72), "kr_ktr_vr_iglp 32x128 88 M16x2"),
        ("gfx942", problem(128, hdim_v=59), "kr_ktr_vr 16x128 01 M16x2"),
        ("gfx942", problem(192), "kr_ktr_vr_iglp 16x64 88 M16x2"),
        ("gfx950,version=2025", problem(32, 32), "trload_qr_qtr_dor 32x16 88 M16"),
        ("gfx950", problem(32, 32), "kr_ktr_vr_iglp 32x128 00 M32"),
        ("gfx950,version=2025", problem(64, 32, 256, mask="top_left"), "trload_kr_ktr_vr 32x128 00 M32D"),
        ("gfx950,version=2025", problem(64, 33, 257), "kr_ktr_vr_iglp 32x128 00 M32"),
        ("gfx950", problem(64, 33, 257), "trload_kr_ktr_vr 32x256 00 M32D"),
        ("gfx950,version=2025", problem(128, 16, 200, batch=2, group=True), "trload_kr_ktr_vr 16x192 00 M32D"),
        ("gfx950", problem(128, 17, 200, batch=2, group=True), "trload_kr_ktr_vr 32x128 00 M32D"),
        ("gfx950", problem(128, 16, group=True), "trload_qr_qtr_dor 16x16 00 M16"),
        ("gfx1151", problem(64), "kr_ktr_vr_iglp 32x64 00 W11"),
        ("gfx1201", problem(96), "kr_ktr_vr_iglp 16x64 88 W12"),
        ("gfx1250", problem(64), "tdm_kr_ktr 64x128 00 W125"),
        ("gfx1250", problem(128, 32, heads=767), "tdm_kr_ktr 32x64 00 W125"),
        ("gfx1250", problem(128, 32, heads=768, mask="top_left"), "trload_qr_qtr_dor_tdm 32x32 00 W125"),
    ],
)
def test_backward_choice(spec, p, expected):
    i = backward(spec, p)
    assert f"{i.pipeline} {i.bm0}x{i.bn0} {i.dpad}{i.dvpad} {i.kmap_4}" == expected
    assert (i.convert_dq_name is None) == ("qr_qtr_dor" in expected)
    assert backward(f"{spec},tile_backward={i.bm0}x{i.bn0},pad_backward={i.dpad}{i.dvpad}", p) == i


def test_names_of_2026():
    assert forward("gfx1250", problem(64, 100, mask="top_left"), lse=False).name == (
        "fmha_fwd_d64_bf16_batch_b64x64x32x64x32x64_r4x1x1_r4x1x1_w16x16x32_w16x16x32_qr_tdm_vr_pssk"
        "_nlogits_nbias_mc_nlse_ndropout_nskip_nqscale_ntrload_kvlp_plk_nsink"
    )
    i = backward("gfx1250", problem(72, dropout_p=0.5))
    assert i.name.endswith("_w16x16x32_maxq0_dmaxq2048_q2_tdm_pd8dv8_nbias_ndbias_nmask_dropout_w16_ndeterministic_ntl")
    assert i.convert_dq_name == "fmha_bwd_convert_dq_d128_bf16_b64_batch_o2_psd_dqaccrow_ndeterministic"


def test_a_short_causal_grid_takes_64_rows_on_gfx1250():
    p = problem(128, 256, 256, mask="bottom_right", alibi=(1,))
    assert [forward("gfx1250", p, heads_first=first).bm0 for first in (False, True)] == [128, 64]


@pytest.mark.parametrize(
    ("spec", "p", "options", "cause"),
    [
        ("gfx950,pipeline=qr_async", problem(dtype="mxfp4"), {}, "mxfp4 .* no pipeline qr_async, only qr"),
        ("gfx950", problem(dtype="mxfp8"), {"v_layout": "row"}, "V must be column-major"),
        ("gfx950", problem(dtype="mxfp8"), {"lse": False}, "only built for LSE"),
        ("gfx950", problem(dtype="mxfp8", dropout_p=0.1), {}, "not built for dropout"),
        ("gfx942", problem(dtype="mxfp8"), {}, "no mxfp8 tiles .* gfx950, gfx1250"),
        ("gfx942", problem(160, hdim_v=128, dropout_p=0.1), {}, "192/128, not built for dropout"),
        ("gfx942", problem(264), {}, "above the largest, 256"),
        ("gfx942,version=2025", problem(36), {}, "hdim_q 36 is not a multiple of 8"),
        ("gfx942,version=2025", problem(sink_logits=True), {}, "2025 has no sinks"),
        ("gfx1250,version=2025", problem(), {}, "no tiles for gfx1250; use version=2026"),
        ("gfx1100,version=2025", problem(), {}, "no tiles for gfx1100; use version=2026"),
    ],
)
def test_forward_refusals_name_the_cause(spec, p, options, cause):
    with pytest.raises(NoKernel, match=cause):
        forward(spec, p, **options)


@pytest.mark.parametrize(
    ("p", "cause"),
    [(problem(softcap=30), "no soft cap"), (problem(dtype="mxfp8"), "not mxfp8"), (problem(264), "above the largest")],
)
def test_backward_refusals_name_the_cause(p, cause):
    with pytest.raises(NoKernel, match=cause):
        backward("gfx950", p)


def test_every_earlier_candidate_has_its_reason():
    choice = choose_forward(ck("gfx950,version=2025"), problem(128, alibi=(1,), seqlen_k=300))
    reasons = [reason for _, reason in choice.refused]
    assert reasons == ["not built for ALiBi"] * 6 + ["seqlen_k 300 is not a positive multiple of 128"]


@pytest.mark.parametrize("choose", [forward, backward])
@pytest.mark.parametrize(
    ("built_for", "device", "outcome"),
    [
        ("default", "gfx942", None),
        ("default", "gfx950", None),
        *(("default", arch, "invalid argument for fmha_") for arch in ("gfx1250", "gfx1201", "gfx1100")),
        ("gfx1250", "gfx1250", None),
        ("gfx942+gfx1250", "gfx1250", None),
        ("gfx1250", "gfx942", "no branch for gfx942"),
        ("gfx942", "gfx950", "enters the gfx9 branch"),
        ("gfx1030", "gfx942", "Unsupported device target"),
    ],
)
def test_targets(choose, built_for, device, outcome):
    if outcome is None:
        assert choose(f"{device},targets={built_for}", problem()) == choose(device, problem())
    else:
        with pytest.raises(NoKernel, match=outcome):
            choose(f"{device},targets={built_for}", problem())


def test_tables_by_prefix():
    words = ("gfx950", "gfx90a", "gfx1151", "gfx1100", "gfx1250", "gfx1201", "gfx1030")
    assert [targets.table_of(word, CK_2025) for word in words] == ["gfx950", "gfx9", None, None, "gfx12", "gfx12", None]
    assert [targets.table_of(word) for word in words] == ["gfx950", "gfx9", "gfx115", "gfx11", "gfx125", "gfx12", None]
    assert targets.table_of("gfx1151", CK_2026, "backward") == "gfx11"


def test_the_hole_of_pr6526():
    def holes(spec):
        choose = functools.partial(choose_forward, ck(spec))
        return [hole[:3] for hole in find_holes(choose, problem(dtype="fp16"), (16, 128, 160), (100,), (255, 256))]

    assert holes("gfx942") == []
    assert holes("gfx942,instances=pr6526") == [(16, 100, 256), (160, 100, 256)]


def test_a_users_own_forward():
    listed = forward("gfx942,tile=128x128", problem(128))
    assert (listed.custom, listed.warp_qk) == (True, (32, 32, 16))
    own = forward("gfx942,tile=64x32", problem(64, seqlen_k=96))
    assert (own.custom, own.bm0, own.bn0, own.pad) == (True, 64, 32, "tftt")
    against_the_shape = forward("gfx942,pad=tftt", problem(64))
    assert (against_the_shape.custom, against_the_shape.skpad) == (True, False)
    in_a_hole = forward("gfx942,version=2025,pad=tttt", problem(36))
    assert (in_a_hole.custom, in_a_hole.pipeline) == (True, "qr_async")


def test_a_users_own_backward():
    p = problem(64)
    assert not backward("gfx942,tile=16x64,pad=tttt", p).custom
    own = backward("gfx942,tile=16x64,pad=tttt", p, alone=True)
    assert (own.custom, own.bm0, own.bn0, own.dpad, own.dvpad) == (True, 16, 64, 8, 8)
    assert backward("gfx950,tile_backward=16x16", problem(128, 16)).short_q
    assert not backward("gfx950,tile_backward=16x32", problem(128, 16)).short_q


@pytest.mark.parametrize(
    "spec",
    [
        *(f"gfx942,{option}" for option in ("tile=128", "tile=0x64", "tile=48x64", "pad=tf", "pipeline=fast")),
        *("gfx942,version=2024", "gfx942,version=2025,instances=pr6526", "gfx942,compute_units=0", "sm90"),
    ],
)
def test_bad_options(spec):
    with pytest.raises(BadInput):
        forward(spec, problem(64))


def test_dispatch_does_not_import_numba():
    code = (
        "import sys, fmha_ref.families.ck.forward_dispatch, fmha_ref.families.ck.rocm_ck.registry; print(*sys.modules)"
    )
    modules = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True)
    assert "numba" not in modules.stdout.split()
