"""What a caller states reaches the kernel, or is named."""

import importlib
import json
from dataclasses import replace

import numpy as np
import pytest

import fmha_ref
from fmha_ref.backends.interface import kernel_of, run
from fmha_ref.backends.model import walk
from fmha_ref.families.registry import resolve, with_call
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.generate import make_problem
from fmha_ref.problem.placement import Placement
from fmha_ref.workflows.grids.point import recipe_of
from fmha_ref.workflows.repro.entry import seeded
from tests.support import assert_same_bits


def instance(kernel, pass_, **shape):
    return resolve(kernel, make_problem(**shape), pass_).instances[pass_]


def test_max_seqlen_is_the_longest_or_more_and_only_in_group_mode():
    assert make_problem(seqlen_q=[5, 9], launch_seqlen_q=9) == make_problem(seqlen_q=[5, 9])
    with pytest.raises(BadInput, match="max_seqlen_k is 8, but the longest sequence has 9"):
        make_problem(seqlen_q=[5, 9], launch_seqlen_k=8)
    with pytest.raises(BadInput, match="only in group mode"):
        make_problem(seqlen_q=9, launch_seqlen_q=10)


@pytest.mark.parametrize(
    ("kernel", "pass_", "shape", "given", "before", "after"),
    [
        ("ck_tile:gfx950", "backward", {}, {"launch_seqlen_q": 64}, "_b32x16x", "_b32x256x"),
        ("aiter:gfx950", "backward", {"hdim": 128, "deterministic": True, "seqlen_q": [40, 9]},
            {"launch_seqlen_k": 257}, "_b32x128x", "_b16x192x"),
        ("ck_tile:gfx1100", "forward", {}, {"launch_seqlen_q": 4096}, "_b64x64x", "_b128x64x"),
        ("aiter:gfx942", "forward", {"mask": "bottom_right", "window": (20, 20)}, {"launch_seqlen_k": 21},
            "_nmask_", "_mask_"),
        ("flash_attn_2:sm90", "forward", {"seqlen_q": [1, 1], "seqlen_k": [9, 600], "heads": 2, "kv_heads": 1},
            {"launch_seqlen_k": 1200}, "splits=3", "splits=5"),
    ],
)  # fmt: skip
def test_dispatchers_read_the_max_seqlen_that_was_passed(kernel, pass_, shape, given, before, after):
    shape = {"seqlen_q": [20, 9], **shape}
    assert before in instance(kernel, pass_, **shape)
    assert after in instance(kernel, pass_, **shape, **given)


def test_max_seqlen_sizes_the_workspace_and_changes_no_bit():
    shape = {"seqlen_q": [20, 9], "hdim": 128}
    tight = run(seeded("aiter_v3:gfx950,atomic_bits=16", "backward", **shape))
    roomy = run(seeded("aiter_v3:gfx950,atomic_bits=16", "backward", **shape, launch_seqlen_q=64))
    assert (tight.memory.sizes["dq_acc"], roomy.memory.sizes["dq_acc"]) == (2 * 32 * 256, 2 * 64 * 256)
    assert_same_bits(tight.outputs["dq"], roomy.outputs["dq"])


CALL = {"how_v3_bf16_cvt": 2, "is_v3_atomic_fp32": 0}


@pytest.mark.parametrize("family", ["aiter", "aiter_v3"])
def test_stored_arguments_choose_the_object(family):
    case = replace(seeded(f"{family}:gfx942", "backward", hdim=128), call=CALL)
    assert run(case).kernel.instances["backward"] == "fmha_v3_bwd/bwd_hd128_bf16_a16_rtz.co"


@pytest.mark.parametrize("option", ["bf16_cast=nearest_even", "v3_bf16_cast=nearest_away", "atomic_bits=32"])
def test_a_spec_that_contradicts_them_is_refused(option):
    with pytest.raises(BadInput, match=f"{option}, but the stored (\\w+) is .* --ignore \\1"):
        with_call(Spec.parse(f"aiter:gfx942,{option}"), CALL)


@pytest.mark.parametrize("kernel", ["ck_tile:gfx942,bf16_cast=nearest_even", "flash_attn_2:sm90", "aiter:gfx1250"])
def test_they_mean_nothing_to_other_kernels(kernel):
    assert str(with_call(Spec.parse(kernel), CALL)) == kernel


@pytest.mark.parametrize("kernel", ["aiter:gfx942", "aiter:gfx950", "aiter_v3:gfx942", "aiter_v3:gfx950"])
@pytest.mark.parametrize("call", [CALL, {"how_v3_bf16_cvt": 1, "is_v3_atomic_fp32": 1}])
def test_a_resolved_spec_still_agrees_with_them(kernel, call):
    case = replace(seeded(kernel, "both", hdim=128, seqlen_q=192), call=call)
    resolved = kernel_of(case)
    assert with_call(resolved.spec, call) == resolved.spec
    assert kernel_of(replace(case, kernel=str(resolved))).instances == resolved.instances


@pytest.mark.parametrize(
    ("kernel", "flags", "option"),
    [
        ("aiter:gfx942", "--seqlen-q 200", "atomic_bits=16"),
        ("aiter:gfx942", "--pass forward", "device=mi308"),
        ("aiter:gfx942", "--hdim 128 --seqlen-q 200", "ck_bf16_cast=truncate"),
        ("aiter:gfx942", "--hdim 128 --seqlen-q 200", "atomics=raw"),
        ("aiter:gfx950", "", "num_splits=4"),
        ("aiter_v3:gfx950", "--hdim 128", "bf16_cast=truncate"),
        ("ck_tile:gfx942", "--dtype fp16", "bf16_cast=truncate"),
        ("ck_tile:gfx950", "--seqlen-q 16", "atomics=raw"),
        ("ck_tile:gfx1250", "", "rescale_fma=false"),
    ],
)
def test_an_option_that_the_kernel_lacks_is_named(fmha, tmp_path, kernel, flags, option):
    done = fmha(f"run --kernel {kernel},{option} {flags} -o", tmp_path / "case.safetensors")
    assert done.status == 0
    assert (done.out + done.err).count(f"{option} is not an option of this kernel") == 1


@pytest.mark.parametrize(
    "kernel", ["aiter:gfx942", "aiter:gfx950", "aiter:gfx1250", "ck_tile:gfx950", "rocm_ck:gfx942"]
)
@pytest.mark.parametrize("shape", [{}, {"seqlen_q": 16}, {"dtype": "fp16"}, {"deterministic": True, "dtype": "fp16"}])
def test_a_resolved_spec_gets_no_such_note_in_any_pass(kernel, shape):
    problem = make_problem(**{"hdim": 128, "seqlen_q": 300, **shape})
    resolved = resolve(kernel, problem, "both").spec
    assert [resolve(resolved, problem, pass_).option_notes for pass_ in ("forward", "backward", "both")] == [()] * 3


def test_nor_does_an_option_of_the_pass_that_does_not_run():
    assert resolve("aiter:gfx942,atomic_bits=16", make_problem(seqlen_q=200), "forward").option_notes == ()


ONE_HEAD = [{"size": 64 * 128 * 2}, {"strides": [64 * 128, 128, 128, 1]}]


@pytest.mark.parametrize("kernel", ["aiter:gfx942", "aiter_v3:gfx950,version=2025", "ck_tile:gfx942"])
@pytest.mark.parametrize("place", ONE_HEAD)
def test_dk_and_dv_of_one_kv_head_are_overrun(fmha, kernel, place):
    shape = "--pass backward --heads 4 --kv-heads 1 --seqlen-q 64 --hdim 128"
    done = fmha(f"sanitize --kernel {kernel} {shape} --memory", json.dumps({"dk": place, "dv": place}))
    assert done.status == 1
    assert "out_of_bounds_write: dk" in done.out and "out_of_bounds_write: dv" in done.out
    assert "for each of the 4 query heads" in done.out


@pytest.mark.parametrize("place", ONE_HEAD)
def test_from_python_too(place):
    t = seeded("aiter_v3:gfx942", "backward", heads=4, kv_heads=1, seqlen_q=64, hdim=128).tensors
    arrays = [t[name] for name in ("do", "q", "k", "v", "o", "lse")]
    result = fmha_ref.backward(*arrays, kernel="aiter_v3:gfx942", memory={"dk": place})
    assert result.memory.count("out_of_bounds_write", "dk") == (3 * 64 * 128 if "size" in place else 6 * 128)


@pytest.mark.parametrize(("heads", "overrun"), [(2, True), (4, False)])
def test_strides_with_heads_first_need_room_for_every_query_head(heads, overrun):
    memory = {"dk": {"strides": [heads * 64 * 64, 64, 64 * 64, 1]}}
    case = seeded("ck_tile:gfx942", "backward", memory, batch=2, heads=4, kv_heads=2, seqlen_q=64)
    assert bool(run(case).memory.find("out_of_bounds_write", "dk")) == overrun
    assert bool(run(case).memory.faults) == overrun


@pytest.mark.parametrize("kernel", ["aiter:gfx942", "aiter_v3:gfx942", "ck_tile:gfx942"])
def test_the_strides_of_a_dumps_summed_dk_raise_no_alarm(kernel):
    case = seeded(kernel, "backward", batch=2, heads=4, kv_heads=2, seqlen_q=192, hdim=128)
    transposed = np.zeros((2, 2, 192, 128), case.tensors["k"].dtype).swapaxes(1, 2)
    placement = Placement().with_strides_of({"dk": transposed, "dv": transposed})
    lent = replace(case, placement=placement)
    assert walk(kernel_of(lent), case.problem, placement).faults == ()
    assert kernel_of(lent).defects == ()


@pytest.mark.parametrize("layout", ["bhsd", "sbhd"])
@pytest.mark.parametrize("kv_heads", [1, 2])
def test_nor_does_a_grids_layout(layout, kv_heads):
    point = {"kernel": "ck_tile:gfx942", "seed": 0, "values": "normal", "heads": 4, "seqlen_q": [5, 9]}
    assert run(recipe_of(point | {"layout": layout, "kv_heads": kv_heads}).case()).memory.faults == ()


def test_aiters_assembly_computes_the_sequences_that_ck_skips():
    shape = {"seqlen_q": [1, 40], "seqlen_k": [30, 40], "mask": "bottom_right"}
    assembly = run(seeded("aiter:gfx942", "forward", hdim=128, min_seqlen_q=1, **shape))
    assert_same_bits(assembly.outputs["o"], run(seeded("aiter:gfx942", "forward", hdim=128, **shape)).outputs["o"])
    assert not assembly.kernel.skips_short_sequences and "ignores min_seqlen_q" in assembly.kernel.notes[-1]
    ck = run(seeded("aiter:gfx942", "forward", hdim=96, min_seqlen_q=1, **shape))
    assert ck.kernel.skips_short_sequences and not ck.outputs["o"][0].any()


def test_the_drop_in_takes_min_seqlen_q_as_vllm_gives_it():
    torch = pytest.importorskip("torch", reason="needs the torch extra")
    from fmha_ref.compat.aiter import flash_attn_varlen_func

    q = torch.randn(41, 2, 128, generator=torch.Generator().manual_seed(0)).bfloat16()
    starts = torch.tensor([0, 1, 41], dtype=torch.int32)
    out = flash_attn_varlen_func(q, q, q, starts, starts, 40, 40, min_seqlen_q=1, causal=True)
    assert torch.equal(out, flash_attn_varlen_func(q, q, q, starts, starts, 40, 40, causal=True))
    assert torch.equal(out[0], q[0])


@pytest.mark.parametrize(("dtype", "rounding"), [("mxfp8", 0.08), ("mxfp4", 0.4)])
@pytest.mark.parametrize("hdims", [{"hdim": 100}, {"hdim": 128, "hdim_v": 61}, {"hdim": 33, "hdim_v": 128}])
def test_aiter_pads_block_scaled_inputs(dtype, rounding, hdims):
    case = seeded("aiter:gfx950", "forward", dtype=dtype, seqlen_q=70, **hdims)
    got, exact = run(case).outputs["o"], run(case, "float64").outputs["o"]
    assert abs(got - exact).max() < rounding * abs(exact).max()


@pytest.mark.parametrize("module", ["flash_attn", "aiter"])
def test_the_drop_ins_pass_max_seqlen_on(module):
    torch = pytest.importorskip("torch", reason="needs the torch extra")
    drop_in = importlib.import_module(f"fmha_ref.compat.{module}")
    q = torch.ones(29, 1, 64, dtype=torch.bfloat16, requires_grad=True)
    starts = torch.tensor([0, 20, 29], dtype=torch.int32)
    with drop_in.modelling("gfx950,version=2026") as calls:
        for max_seqlen in (20, 64):
            drop_in.flash_attn_varlen_func(q, q, q, starts, starts, max_seqlen, max_seqlen).sum().backward()
    assert ["dq_acc" in call.tensors for call in calls[1::2]] == [False, True]  # the short-Q backward has none
