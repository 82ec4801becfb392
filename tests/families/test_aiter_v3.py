"""AITER v3 on gfx942 and gfx950, without its machine code: the dispatcher, recorded results, and verdicts."""

import json
from dataclasses import replace

import numpy as np
import pytest

from fmha_ref.backends.interface import run
from fmha_ref.families.registry import dispatch, resolve
from fmha_ref.files.case_file import read_case, write_case
from fmha_ref.problem.errors import BadInput, NoKernel, NotModelled
from fmha_ref.problem.generate import make_problem
from fmha_ref.problem.placement import Place, Placement
from fmha_ref.verify.compare import compare
from fmha_ref.workflows.recipe import Recipe
from fmha_ref.workflows.repro.gallery import GALLERY
from tests.support import GOLDEN, assert_same_bits, external

BOTTOM_RIGHT, TOP_LEFT = {"mask": "bottom_right"}, {"mask": "top_left"}
HEADS_FIRST = Placement({"do": Place((49152, 128, 24576, 1))})


def problem_of(**options):
    return make_problem(**{"hdim": 128, "seqlen_q": 192} | options)


def chosen(spec, direction, placement=None, **options):
    return dispatch(f"aiter_v3:{spec}", problem_of(**options), direction, placement)[direction]


@pytest.mark.parametrize(
    ("spec", "options", "expected"),
    [
        ("gfx942", {}, "MI300/fwd_hd128_bf16_rtna"),
        ("gfx942,compute_units=80", TOP_LEFT, "MI308/fwd_hd128_bf16_causal_rtna"),
        ("gfx942,device=mi308,bf16_cast=truncate", {"hdim": 192, "hdim_v": 128}, "MI308/fwd_hd192x128_bf16_rtz"),
        ("gfx950,version=2025", {"hdim": 192, "hdim_v": 128, "seqlen_q": [5]}, "fwd_hd192_hd128_bf16_group"),
        ("gfx950", {"dtype": "fp8"}, "fwd_hd128_fp8"),
    ],
)
def test_the_forward_object(spec, options, expected):
    assert chosen(spec, "forward", **options).require().name == f"fmha_v3_fwd/{expected}.co"


@pytest.mark.parametrize(
    ("spec", "options", "expected"),
    [
        ("gfx942", {}, "128_bf16_a32_rtna"),
        ("gfx942", {"seqlen_q": 128}, "128_bf16_a32_rtna_psskddv"),
        ("gfx942,version=2025", {"seqlen_q": 128}, "128_bf16_a32_rtna"),
        ("gfx942", BOTTOM_RIGHT, "128_bf16_causal_br_a32_rtna_psskddv"),
        ("gfx942,version=2025", BOTTOM_RIGHT, "128_bf16_causal_a32_rtna"),
        ("gfx942,atomic_bits=16", {"hdim": 96, "dtype": "fp16", **BOTTOM_RIGHT}, "128_fp16_causal_a16_pddv"),
        ("gfx942", {"hdim": 136, "seqlen_q": [5]}, "192_bf16_a32_rtna_psskddv_group"),
        ("gfx950", {"hdim": 64}, "64_bf16_a32_rtne_pssk"),
        ("gfx950,version=2025", BOTTOM_RIGHT, "128_bf16_causal_br_a32_psskddv"),
        ("gfx950,atomic_bits=16", {"hdim": 192, "hdim_v": 128, **BOTTOM_RIGHT}, "192_128_bf16_causal_br_a16_pssk"),
        ("gfx950", {"window": (0, 0), **TOP_LEFT}, "128_bf16_swa_a32_rtne_psskddv"),
    ],
)
def test_the_backward_object(spec, options, expected):
    assert chosen(spec, "backward", **options).require().name == f"fmha_v3_bwd/bwd_hd{expected}.co"


def test_only_gfx942_takes_a_device():
    with pytest.raises(BadInput, match=r"has no option 'device'\. Only gfx942"):
        resolve("aiter_v3:gfx950,device=mi308", make_problem(), "forward")


def test_only_2025_tests_the_strides_of_an_unpadded_object():
    names = [chosen(f"gfx942,version={v}", "backward", HEADS_FIRST, heads=2).require().name for v in (2025, 2026)]
    assert ["psskddv" in name for name in names] == [True, False]


@pytest.mark.parametrize(
    ("spec", "direction", "options", "words"),
    [
        ("gfx942", "forward", {"dtype": "fp16"}, "no gfx942 object for fp16"),
        ("gfx942", "forward", {"seqlen_k": 9, **TOP_LEFT}, "mask top_left"),
        ("gfx942", "forward", {"window": (4, 0), **BOTTOM_RIGHT}, "a window"),
        ("gfx942", "forward", {"bias": True}, "no bias"),
        ("gfx942", "backward", {"deterministic": True}, "deterministic"),
        ("gfx942", "backward", {"hdim": 56}, "needs head dim 64"),
        ("gfx942", "backward", {"hdim": 100}, "multiples of 8"),
        ("gfx942,atomic_bits=16", "backward", {"seqlen_q": 100}, "a multiple of 64"),
        ("gfx950,version=2025", "backward", {"window": (0, 0), **TOP_LEFT}, "a side above 0"),
        ("gfx950,version=2025", "backward", {"hdim": 192, "hdim_v": 128, **BOTTOM_RIGHT}, "mask bottom_right"),
    ],
)
def test_what_the_dispatcher_declines(spec, direction, options, words):
    with pytest.raises(NoKernel, match=words):
        chosen(spec, direction, **options).require()


@pytest.mark.parametrize(
    ("spec", "options", "error", "words"),
    [
        ("gfx950", {"softcap": 30.0}, NotModelled, "softcap"),
        ("gfx950", {"softmax_scale": -1.0}, NotModelled, "softmax_scale"),
        ("gfx950,device=mi308", {}, BadInput, "device"),
        ("gfx942,dispatch=forced", {"dtype": "fp16"}, NotModelled, "dispatch=forced"),
    ],
)
def test_what_is_refused_by_name(spec, options, error, words):
    with pytest.raises(error, match=words):
        resolve(f"aiter_v3:{spec}", problem_of(**options), "forward")


def test_strides_that_no_kernel_is_told_are_refused():
    with pytest.raises(BadInput, match="lse contiguous"):
        resolve("aiter_v3:gfx942", problem_of(heads=2), "backward", Placement({"lse": Place((512, 256, 1))}))


def test_a_row_stride_beyond_24_bits_is_refused():
    with pytest.raises(NotModelled, match="24 bits"):
        resolve("aiter_v3:gfx950", problem_of(), "forward", Placement({"k": Place((0, 2**22, 128, 1))}))


def replay(path):
    case = read_case(path)
    outputs = run(case).outputs
    for name, x in case.outputs.items():
        assert_same_bits(outputs[name], x, f"{path.name}: {name}")


@pytest.mark.parametrize("path", sorted(GOLDEN.glob("aiter-gfx9*/*.safetensors")), ids=lambda path: path.stem)
def test_recorded_cases(path):
    replay(path)


def test_external_cases():
    for path in sorted(external("aiter-gfx942").iterdir()):
        replay(path)


@pytest.mark.parametrize(
    ("spec", "options"),
    [
        ("gfx942", {"hdim": 64, "seqlen_q": 640}),
        ("gfx942", {"hdim": 64, "seqlen_q": 1408, "dtype": "fp16", **TOP_LEFT}),
        ("gfx950", {"hdim": 96, "seqlen_q": [21, 40], "seqlen_k": [900, 2000]}),
        ("gfx950", {"seqlen_q": 21, "seqlen_k": 900, "dtype": "fp16"}),
    ],
)
def test_another_order_of_16_bit_atomics_is_legal_and_a_lost_one_is_not(spec, options):
    spec = f"aiter_v3:{spec},atomic_bits=16"
    shuffled = run(Recipe(problem_of(**options), "backward", f"{spec},atomic_order=5").case()).to_case()
    dump = replace(shuffled, kernel=spec, tensors={n: x for n, x in shuffled.tensors.items() if n != "dq_acc"})
    assert compare(replace(shuffled, kernel=spec)).verdict == compare(dump).verdict == "legal"
    without_a_tile = dump.tensors["k"].copy()
    without_a_tile[..., :192, :, :] = 0
    short = run(replace(dump, tensors=dump.tensors | {"k": without_a_tile})).outputs["dq"]
    assert compare(replace(dump, tensors=dump.tensors | {"dq": short})).verdict == "different"


def shown(name, tensor):
    outcome = GALLERY[f"aiter-{name}"].run()
    return [side.outputs[tensor].astype(np.float32) for side in (outcome.faulty, outcome.fixed)]


def test_rows_without_keys_have_no_lse_once_repaired():
    faulty, fixed = shown("empty-rows", "lse")
    assert faulty[0, 0, 767] == 0
    assert np.isneginf(fixed[0, 0, :895]).all()
    assert np.isneginf(shown("no-keys", "lse")[1][0, 127:]).all()


def test_a_huge_score_is_faithful_and_wrong(fmha, tmp_path):
    assert [np.unique(o).tolist() for o in shown("huge-score", "o")] == [[0], [1]]
    case = GALLERY["aiter-huge-score"].cases()[0]
    write_case(tmp_path / "huge.safetensors", run(case).to_case())
    report = json.loads(fmha("verify", tmp_path / "huge.safetensors", "--json").out)
    assert (report["verdict"], report["accuracy"]["verdict"]) == ("faulty", "far")
    assert np.isnan(run(replace(case, problem=problem_of(seqlen_q=64))).outputs["o"].astype(np.float32)).all()


def test_the_second_block_of_the_fp8_forward_is_scaled_twice():
    faulty, fixed = shown("fp8-descale", "lse")
    true = run(GALLERY["aiter-fp8-descale"].cases()[0], "float64").outputs["lse"]
    assert abs(fixed - true).max() < 1e-3
    assert (faulty[..., :256] == fixed[..., :256]).all()
    assert abs(faulty - true)[..., 256:].mean() > 0.1


def test_a_shared_workspace_leaves_the_first_sequence_right():
    faulty, fixed = shown("shared-workspace", "dq")
    assert (faulty[:40] == fixed[:40]).all()
    assert (faulty[40:] != fixed[40:]).mean() > 0.9


def test_one_query_loses_the_gradients_of_a_head_from_0_1_12_on():
    case = GALLERY["aiter-q-bound"].cases()[0]
    result = run(case)
    assert [bool(x.astype(np.float32).any()) for x in result.outputs["dv"][1].swapaxes(0, 1)] == [False, True]
    assert result.memory.count("out_of_bounds_read", "q") == 8064
    for mended in ("version=0.1.11", "equal_strides=false"):
        assert not run(replace(case, kernel=f"aiter_v3:gfx950,{mended}")).memory.faults


def test_a_row_that_a_wrap_cuts_in_two_is_refused():
    case = Recipe(problem_of(hdim=128, seqlen_q=574, seqlen_k=8), "forward", "aiter_v3:gfx942").case()
    with pytest.raises(NotModelled, match="wraps in the middle of row 565"):
        run(replace(case, placement=Placement({"q": Place((128, 3800856, 128, 1))})))


@pytest.mark.parametrize(("version", "defects"), [("0.1.17", ["long-head"]), ("0.1.18", []), ("2026", [])])
def test_keys_past_4_gib_at_192_128(version, defects):
    problem = problem_of(hdim=192, hdim_v=128, seqlen_q=[8], seqlen_k=[16640], **BOTTOM_RIGHT)
    plain = Recipe(problem, "forward", f"aiter_v3:gfx950,version={version}").case()
    wide = run(replace(plain, placement=Placement(dict.fromkeys("kv", Place((131072, 192, 1))))))
    assert [defect.name for defect in wide.defects] == defects
    assert (wide.outputs["lse"] == run(plain).outputs["lse"]).all() == (not defects)


@pytest.mark.parametrize(
    "name",
    ["batch-wrap", "odo-wrap", "unpadded-wrap", "lost-carry", "shared-strides", "long-head", "wide-rows"],
)
def test_repaired_addresses_give_the_bits_of_contiguous_tensors(name):
    faulty, fixed = GALLERY[f"aiter-{name}"].cases()
    got = run(fixed).outputs
    for tensor, x in run(replace(faulty, placement=Placement())).outputs.items():
        assert_same_bits(got[tensor], x, tensor)


@pytest.mark.parametrize("spec", ["gfx942", "gfx950", "gfx950,atomic_bits=16"])
def test_tails_and_a_padded_head_dim_are_no_fault(spec):
    case = Recipe(problem_of(hdim=72, seqlen_q=17, seqlen_k=200), "backward", f"aiter_v3:{spec}").case()
    assert not run(case).memory.faults


def test_tail_atomics_are_dropped():
    report = run(Recipe(problem_of(seqlen_q=17, seqlen_k=200), "backward", "aiter_v3:gfx942").case()).memory
    assert [f.count for f in report.dropped if f.tensor == "dq_acc"] == [15 * 128 * 2]


def test_a_contiguous_q_is_not_told_to_become_contiguous(fmha):
    shape = "--hdim 128 --batch 2 --heads 2 --seqlen-q 1 --seqlen-k 256"
    done = fmha(f"sanitize --kernel aiter_v3:gfx950 --pass backward {shape}")
    assert (done.status, "lost_read: q" in done.out, "Make q contiguous" in done.out) == (1, True, False)
