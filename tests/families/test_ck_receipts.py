"""Which instances each release's build has. test_ck_generator.py holds the same to the generators that can be had."""

import re

import pytest

from fmha_ref.families.ck.releases import RELEASES
from fmha_ref.families.pasted.reader import parse_command
from fmha_ref.families.registry import dispatch, resolve
from fmha_ref.problem.errors import BadInput, NoKernel, NotModelled
from tests.families.problems import ck, problem
from tests.support import ROOT

WINDOW = {"mask": "bottom_right", "window": (16, 0)}


def picked(spec, p, direction="forward"):
    return dispatch(spec, p, direction)[direction].require()


def pasted_pick(line, kernel):
    pasted = parse_command(line)
    return picked(pasted.kernel(kernel), pasted.problem, pasted.pass_)


def test_the_kernels_in_the_log_of_composable_kernel_3369():
    instance = pasted_pick(
        "tile_example_fmha_bwd -prec=bf16 -b=1 -h=4 -h_k=2 -s=480 -d=256 -d_v=108", "gfx90a,version=2025"
    )
    assert instance.dot_do_o_name == "fmha_bwd_dot_do_o_d256_bf16_b64_batch_o2_psdv"
    assert instance.convert_dq_name == "fmha_bwd_convert_dq_d256_bf16_b64x0_batch_o2_psd_ndeterministic"
    assert instance.name == (
        "fmha_bwd_d256_bf16_batch_b16x64x256x16x256x16x32x256x256_r1x4x1_r4x1x1_r1x4x1_w16x16x32_w16x16x16_o1_maxq0"
        "_pd1dv1_nbias_ndbias_nmask_ndropout_ndeterministic_ntrload"
    )


@pytest.mark.parametrize(
    ("line", "kernel", "start"),
    [
        ("tile_example_fmha_fwd -d=80", "gfx942", "fmha_fwd_d80_"),
        ("tile_example_fmha_fwd -d=80", "gfx942,version=2025", "fmha_fwd_d128_"),
        ("tile_example_fmha_fwd -d=96", "gfx942", "fmha_fwd_d128_"),
        ("tile_example_fmha_fwd -d=192 -d_v=128", "gfx950", "fmha_fwd_d256_"),
        ("tile_example_fmha_fwd -d=192", "gfx950,optdim=all", "fmha_fwd_d192_"),
        ("tile_example_fmha_fwd -d=512", "gfx1250", "fmha_fwd_d512_"),
        ("tile_example_fmha_bwd -d=96", "gfx942", "fmha_bwd_d96_"),
        ("tile_example_fmha_bwd -d=96 -deterministic=1", "gfx942", "fmha_bwd_d96_"),
        ("tile_example_fmha_bwd -d=128 -deterministic=1", "gfx942,version=2026.01", "fmha_bwd_d128_"),
        ("benchmark_mha_fwd -d=192", "gfx942", "fmha_fwd_d192_"),
    ],
)
def test_a_pasted_line_takes_its_programs_build(line, kernel, start):
    assert pasted_pick(line, kernel).name.startswith(start)


def test_a_line_that_the_shipped_example_cannot_run_says_so():
    assert any("with --receipt 3" in note for note in parse_command("tile_example_fmha_bwd -deterministic=1").notes)


@pytest.mark.parametrize(
    ("spec", "p", "direction", "words"),
    [
        ("gfx942,version=flash-attn-2.8.3", problem(96), "forward", "_d128_"),
        ("gfx942,version=flash-attn-2.8.3", problem(256), "forward", "_qr_async_"),
        ("gfx950,version=flash-attn-2.8.3", problem(40), "backward", "_o1_kr_ktr_vr_psskddv_"),
        ("gfx942,version=2026.01", problem(128), "forward", "_b128x128x32x128x32x128_"),
        ("gfx942,version=aiter-0.1.11", problem(128), "forward", "_b64x128x32x128x32x128_"),
        ("gfx942,version=aiter-0.1.11", problem(64, dtype="fp8"), "forward", "_d128_"),
        ("gfx950,version=aiter-0.1.13", problem(128, 900, heads=64, group=True), "forward", "_qr_async_vr_"),
        ("gfx950,version=aiter-0.1.17", problem(128, 900, heads=64, group=True), "forward", "_qr_async_trload_vr_"),
        ("gfx942,optdim=128,optdim_backward=all", problem(96), "backward", "_d96_"),
        ("gfx942,optdim=128,optdim_backward=all", problem(96), "forward", "_d128_"),
        ("gfx950,version=2026", problem(dtype="fp8", **WINDOW), "forward", "_qr_async_trload_v3_"),
        ("gfx950,version=1.4.0", problem(dtype="fp8", **WINDOW), "forward", "_qr_async_vr_"),
        ("gfx950,version=1.4.0", problem(dtype="fp8", mask="bottom_right"), "forward", "_qr_async_trload_v3_"),
        ("gfx1201,version=1.4.0", problem(64, 1024), "forward", "_b128x128x32x64x128x64_"),
        ("gfx1201,version=1.4.0", problem(64, 1024, mask="top_left"), "forward", "_b64x64x32x64x32x64_"),
        ("gfx1100,version=1.4.0", problem(120), "forward", "_b128x64x64x128x64x128_"),
    ],
)
def test_each_release_has_its_own_instances(spec, p, direction, words):
    assert words in picked(ck(spec), p, direction).name


@pytest.mark.parametrize("arch", ["gfx1100", "gfx1151", "gfx1201"])
@pytest.mark.parametrize("features", [{}, {"bias": (1, 1)}, {"alibi": (1,)}])
def test_the_retuned_tiles_leave_no_call_without_a_kernel(arch, features):
    for hdim in (24, 32, 56, 64, 72, 128, 200, 256):
        for others in ({}, WINDOW, {"dropout_p": 0.5}, WINDOW | {"dropout_p": 0.5}):
            for rows in (100, 9000):
                resolve(ck(f"{arch},version=1.4.0"), problem(hdim, rows, heads=16, **features, **others), "forward")


@pytest.mark.parametrize(
    ("spec", "p", "direction", "error", "words"),
    [
        ("gfx942,version=2026.01", problem(deterministic=True), "backward", NoKernel, "--receipt 3.*receipt=0"),
        ("gfx942,version=flash-attn-2.8.3", problem(bias=(1, 1)), "forward", NoKernel, "not built for a bias"),
        ("gfx942,version=flash-attn-2.8.3", problem(hdim_v=64), "backward", NoKernel, "both head dims or neither"),
        ("gfx1100,version=flash-attn-2.8.3", problem(), "forward", NoKernel, "no tiles for gfx1100"),
        ("gfx950,version=aiter-0.1.13", problem(dtype="mxfp8"), "forward", NoKernel, "not built for mxfp8"),
        ("gfx942,version=2026.01", problem(sink_logits=True), "forward", NoKernel, "no sink logits"),
        ("gfx942,optdim=64", problem(128), "forward", NoKernel, "above the largest, 64"),
        ("gfx942,optdim=48", problem(32), "backward", NoKernel, "keeps none of its tiles"),
        ("gfx942,optdim=64-128", problem(), "forward", BadInput, "as in 32"),
        ("gfx942,receipt_backward=5", problem(), "forward", BadInput, "receipt_backward=5"),
        ("gfx1250,version=1.4.0", problem(128, 16, heads=1024), "forward", NotModelled, "qr_tdm_pingpong"),
        ("gfx1250,version=1.4.0", problem(256, dtype="fp8"), "forward", NotModelled, "qr_tdm_fp8_sched"),
        ("gfx942,version=flash-attn-2.8.3,optdim=all,splits=2", problem(96), "forward", NotModelled, "on qr_async"),
    ],
)
def test_what_a_build_lacks_is_refused_by_name(spec, p, direction, error, words):
    with pytest.raises(error, match=words):
        resolve(ck(spec), p, direction)


def test_the_manual_lists_every_release_with_its_flags():
    page = (ROOT / "docs/reference/kernels.md").read_text()
    table = page[page.index("| `version` | CK") :].partition("\n\n")[0]
    listed = {}
    for row in table.splitlines()[2:]:
        names, _, flags = (cell.strip() for cell in row.strip("|").split("|"))
        names = re.findall("`(.*?)`", names)
        if " to " in row.split("|")[1]:
            tags = sorted((name for name in RELEASES if name.startswith("aiter-")), key=_numbers)
            names = tags[tags.index(names[0]) : tags.index(names[1]) + 1]
        listed |= dict.fromkeys(names, re.findall("`(.*?)`", flags))
    assert listed == {
        name: list(dict.fromkeys(map(str, (release.forward_flags, release.backward_flags))))
        for name, release in RELEASES.items()
    }


def _numbers(name):
    return [int(number) for number in re.findall(r"\d+", name)]
