import pytest

from fmha_ref.families.ck.releases import CK_2026
from fmha_ref.families.ck.rocm_ck import registry
from fmha_ref.families.ck.rocm_ck.registry import DQDKDV_VARIANTS, HOST_BLOCK_N0, DqDkDvVariant, choose
from fmha_ref.families.ck.tile_tables import backward_rows
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import BadInput, NoKernel
from tests.families.problems import problem


def query(dtype="fp16", hdim=128, **fields):
    return DqDkDvVariant(dtype=dtype, **{"hdim_q": hdim, "hdim_v": hdim} | fields)


def launches(p, options=""):
    return choose(Spec.parse(f"rocm_ck:gfx942{options}"), p).require()


def find_dqdkdv(asked):
    return registry._by_features(asked, registry.DQDKDV_VARIANTS).instance


def other_stages(p):
    return [step.partition(": ")[2] for step in choose(Spec.parse("rocm_ck:gfx942"), p).path[1:3]]


def test_counts():
    assert [len(DQDKDV_VARIANTS), len(set(registry._DOT_DO_O.split())), 4 * len(registry._CONVERT_DQ_HDIMS)] == [
        30,
        9,
        12,
    ]


@pytest.mark.parametrize(
    ("asked", "name"),
    [
        (query("bf16", 64), "bf16_d64_batch"),
        (query("fp16", 64, group=True), None),
        (query("bf16", 128, mask=True), None),
        (query("fp16", 80), None),
        (query("fp16", 128, mask=True), "fp16_d128_batch_cmask"),
        (query("fp16", 128), "fp16_d128_batch"),
    ],
)
def test_find_dqdkdv(asked, name):
    found = find_dqdkdv(asked)
    assert (found and found.name) == (name and f"fmha_bwd_dqdkdv_{name}")


def test_d64_came_with_pr7804():
    assert all(variant.differences(query("bf16", 64)) for variant in list(DQDKDV_VARIANTS.values())[:28])


def test_two_variants_are_reached_only_by_name():
    shadowed = [v.name for v in DQDKDV_VARIANTS.values() if find_dqdkdv(v) != v]
    assert shadowed == ["fmha_bwd_dqdkdv_fp16_d128_batch_cmask_br", "fmha_bwd_dqdkdv_fp16_d128_batch_swa"]


def test_find_the_other_stages():
    assert other_stages(problem(seqlen_q=128, dtype="fp16"))[0] == "fmha_bwd_ograd_dot_o_fp16_d128_batch_npad"
    assert other_stages(problem(seqlen_q=100, dtype="fp16"))[0] == "fmha_bwd_ograd_dot_o_fp16_d128_batch"
    assert other_stages(problem(seqlen_q=128, dtype="bf16"))[0] == "fmha_bwd_ograd_dot_o_bf16_d128_batch"
    assert other_stages(problem(dtype="bf16", group=True))[1] == "fmha_bwd_convert_dq_bf16_d128_group_det"


def test_the_lists_do_not_cover_each_other():
    lacking = {
        (dtype, hdim): launches(problem(hdim, dtype=dtype)).fallbacks
        for dtype in ("fp16", "bf16")
        for hdim in HOST_BLOCK_N0
    }
    assert [key for key, stages in lacking.items() if "dot_do_o" in stages] == [("bf16", d) for d in (32, 64, 96, 256)]
    assert {hdim for (_, hdim), stages in lacking.items() if "convert_dq" in stages} == {32, 96}


def test_the_base_tiles_are_those_of_ck_tile():
    tiles = {row.tile.hdim: row.tile for row in backward_rows(CK_2026, "gfx9")}
    assert {hdim: tile.bn0 for hdim, tile in tiles.items()} == HOST_BLOCK_N0
    assert all(tile.warps_4 == ((1, 4, 1) if hdim % 64 == 0 else (2, 2, 1)) for hdim, tile in tiles.items())


@pytest.mark.parametrize("own", DQDKDV_VARIANTS.values(), ids=DQDKDV_VARIANTS)
def test_every_variant_resolves_by_name(own):
    p = problem(
        own.hdim_q,
        dtype=own.dtype,
        group=own.group,
        mask="top_left" if own.mask else "none",
        dropout_p=0.25 * own.dropout,
        deterministic=own.deterministic,
        bias=(1, 1) if own.bias == "bias" else None,
        alibi=(1,) if own.bias == "alibi" else None,
    )
    chosen = launches(p, f",variant={own.name}")
    i = chosen.ck
    assert (chosen.name, i.dbias, i.dpad, i.warps_02, i.custom) == (own.name, own.dbias, 8, (1, 4, 1), False)
    assert chosen.host_block_n0 == i.bn0


@pytest.mark.parametrize(
    ("seqlen_k", "launched", "needed"), [(64, 1, 1), (65, 1, 2), (128, 1, 2), (129, 2, 3), (200, 2, 4), (256, 2, 4)]
)
def test_the_short_grid(seqlen_k, launched, needed):
    p = problem(256, seqlen_k=seqlen_k, dtype="fp16")
    assert launches(p).grid(p, 304) == (needed, 2, 1)
    assert launches(p, ",host_block_n0=128").grid(p, 304) == (launched, 2, 1)


def test_a_deterministic_grid_is_one_workgroup_for_each_compute_unit():
    p = problem(dtype="fp16", deterministic=True)
    assert launches(p).grid(p, 304) == (304, 1, 1)


def test_refusals():
    with pytest.raises(NoKernel, match=r"returns null\. The nearest .* has mask=false, and the problem has mask=true"):
        launches(problem(mask="top_left"))
    with pytest.raises(NoKernel, match="has dtype=fp16, and the problem has dtype=bf16"):
        launches(problem(), ",variant=fp16_d128_batch")
    with pytest.raises(BadInput, match="Did you mean bf16_d64_batch"):
        launches(problem(64), ",variant=bf16_d64")
    with pytest.raises(NoKernel, match="only gfx90a and gfx942"):
        choose(Spec.parse("rocm_ck:gfx1201"), problem()).require()


def test_a_named_variant_pads_a_smaller_head_dim():
    assert launches(problem(80), ",variant=bf16_d128_batch").ck.hdim == 128
