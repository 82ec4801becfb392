"""AITER's gfx942 and gfx950 objects on the emulator against their models: bits, stray writes and head offsets."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest

from fmha_ref.atomics.layout import dense_strides
from fmha_ref.backends.interface import Settings, run
from fmha_ref.families.aiter.v3.objects import ARCHS, BackwardObject
from fmha_ref.problem.generate import make_problem
from fmha_ref.problem.placement import Place, Placement
from fmha_ref.problem.tensors import axis_names, logical_shapes
from fmha_ref.workflows.repro.gallery import GALLERY
from tests.families import aiter_objects as objects
from tests.families.aiter_objects import case_for, find, label, modelled, problem_for, seeded_case, sources_of

pytestmark = pytest.mark.kernels
pytest.importorskip("elftools")

BY_DEFAULT = (
    "2025/gfx942/MI300/fwd_hd128_bf16_causal_rtna_group",
    "2025/gfx942/MI308/fwd_hd128_bf16_causal_rtne",
    "2025/gfx942/bwd_hd128_bf16_causal_br_a32_rtna_pssk_group",
    "2025/gfx942/bwd_hd128_fp16_causal_a16",
    "2025/gfx942/bwd_hd128_bf16_swa_a32_rtz_psskddv",
    "2025/gfx950/fwd_hd128_bf16_causal",
    "2025/gfx950/fwd_hd192_hd128_bf16",
    "2025/gfx950/bwd_hd128_bf16_causal_br_a16_psskddv_group",
    "2025/gfx950/bwd_hd128_bf16_a32_psskddv",
)


def each_of(kernels, by_default=()):
    return [pytest.param(x, id=label(x), marks=() if label(x) in by_default else pytest.mark.wide) for x in kernels]


def stray_writes(report):
    return {(f.kind, f.tensor, f.count) for f in report.faults if f.kind in ("out_of_bounds_write", "neighbour_write")}


def check(case, addresses=True):
    model = run(case)
    outputs, emulated = objects.emulate(case, model.outputs.get("d"))
    assert objects.differences(case, model.outputs, outputs) == {}
    assert not addresses or stray_writes(model.memory) == stray_writes(emulated.report)
    return model, outputs


@pytest.mark.parametrize("kernel", each_of(modelled(2025) + modelled(2026), BY_DEFAULT))
def test_seeded_shapes(kernel):
    for n, seed in enumerate(objects.SEEDS):
        case = seeded_case(kernel, seed)
        model, outputs = check(case)
        assert model.kernel.passes[case.pass_].instance == kernel
        if kernel.release.name == "2026":
            assert json.loads(objects.DIGESTS.read_text())[label(kernel)].split()[n] == objects.digest(case, outputs)


@pytest.mark.parametrize("version", [2025, 2026])
def test_every_object_is_modelled_or_has_a_reason(version):
    hsa = objects.hsa_of(version)
    files = {str(path.relative_to(hsa)) for arch in ARCHS for path in (hsa / arch).glob("fmha_v[34]_*/**/*.co")}
    stages = ("name", "dot_do_o", "convert_dq")
    reached = {f"{x.arch}/{file}" for x in modelled(version) for stage in stages if (file := getattr(x, stage, None))}
    assert reached == {file for file in files if not objects.why_unmodelled(version, file)}


@pytest.mark.wide
@pytest.mark.parametrize(
    "name",
    [
        "2025/gfx942/bwd_hd64_bf16_a32_rtz_pssk",
        "2025/gfx942/bwd_hd192_fp16_causal_a32_psskddv_group",
        "2025/gfx950/bwd_hd192_hd128_bf16_a32_pssk",
    ],
)
def test_with_the_kernels_that_2025_takes_from_ck(name):
    case = seeded_case(find(name), 0)
    assert objects.differences(case, run(case).outputs, run(case, "emulator").outputs) == {}


@pytest.mark.wide
@pytest.mark.parametrize(("arch", "hdim"), [("gfx942", 125), ("gfx950", 123)])
def test_the_family_aiter_launches_on_padded_copies(arch, hdim):
    kernel = find("2026/gfx950/fwd_hd128_bf16")
    case = replace(case_for(kernel, make_problem(hdim=hdim, seqlen_q=130)), kernel=f"aiter:{arch}")
    emulated = run(case, "emulator", Settings(sources=sources_of(2026)))
    assert objects.differences(case, run(case).outputs, emulated.outputs) == {}


def one_of_each_design(backward):
    """Rounding and element type change no branch."""
    kernels = (x for x in modelled(2025) + modelled(2026) if isinstance(x, BackwardObject) == backward)
    return [x for x in kernels if x.dtype != "fp16" and x.rounding in (None, "truncate")]


def short(kernel, rows, keys):
    lengths = {"seqlen_q": [rows, 20], "seqlen_k": [keys, 9]} if kernel.group else {"seqlen_q": rows, "seqlen_k": keys}
    like = problem_for(kernel, 0)
    return make_problem(
        dtype=like.dtype, hdim=like.hdim_q, hdim_v=like.hdim_v, mask=like.mask, window=like.window, **lengths
    )


@pytest.mark.parametrize("kernel", each_of(one_of_each_design(False), ["2025/gfx950/fwd_hd128_bf16_causal"]))
def test_rows_without_keys(kernel):
    for keys in (0, 33):
        check(case_for(kernel, short(kernel, 2 * kernel.rows + 40, keys)))


@pytest.mark.parametrize("kernel", each_of(x for x in one_of_each_design(True) if x.pads_lengths))
def test_tall_problems_empty_sequences_and_a_nan_in_lse(kernel):
    check(case_for(kernel, short(kernel, 70, 33)))
    case = case_for(kernel, short(kernel, 45, 70))
    case.tensors["lse"].flat[5] = np.nan
    check(case)
    if kernel.group:
        check(case_for(kernel, short(kernel, 40, 0)))
        case = case_for(kernel, short(kernel, 0, 40), placement=Placement(fill=0xFF))
        dk = check(case)[1]["dk"][:40].astype(np.float32)
        zeroes = not kernel.returns_without_queries
        assert (dk == 0 if zeroes else np.isnan(dk)).all()


@pytest.mark.parametrize(
    "kernel", each_of(x for x in modelled(2025) + modelled(2026) if x.rounding in (None, "truncate"))
)
def test_offsets_beyond_4_gib(kernel):
    """The last head has a product above 32 bits in its batch term and in its head term, and their low halves carry."""
    like, rows = problem_for(kernel, 0), 8 if getattr(kernel, "pads_lengths", True) else 192
    keys = rows + (rows == 8)
    options = {
        "heads": 3,
        "dtype": like.dtype,
        "hdim": like.hdim_q,
        "hdim_v": like.hdim_v,
        "mask": like.mask,
        "window": like.window,
    }
    if kernel.group:
        problem = make_problem(
            seqlen_q=[rows] * 2, seqlen_k=[keys] * 2, starts_q=(0, 2049, 2058), starts_k=(0, 2049, 2058), **options
        )
        strides = (2**21, 2**30 + 2**22 + 256, 1)
    else:
        problem, strides = (
            make_problem(batch=3, seqlen_q=rows, seqlen_k=keys, **options),
            (2**31 - 2**19, 256, 2**30 + 2**21, 1),
        )
    names = ("q", "k", "v", "o", *(("do", "dq", "dk", "dv") if isinstance(kernel, BackwardObject) else ()))
    in_bytes = Place((*(2 * n for n in strides[:-1]), 1))
    places = {name: in_bytes if kernel.dtype == "fp8" and name != "o" else Place(strides) for name in names}
    check(case_for(kernel, problem, placement=Placement(places)), addresses=False)


@pytest.mark.parametrize("kernel", each_of(one_of_each_design(False) + one_of_each_design(True)))
def test_each_tensor_in_an_order_of_its_own(kernel):
    """The unpadded objects of 2026 then read and write other elements than they should."""
    problem, rng = problem_for(kernel, 2, heads=2, kv_heads=2), random.Random(label(kernel))
    shapes, places, shared = (
        logical_shapes(problem),
        {},
        kernel.release.name == "2025" and not getattr(kernel, "pads_lengths", True),
    )
    for names in ("q do dq", "k v dk dv", "o") if shared else ("q", "k", "v", "o", "do", "dq", "dk dv"):
        axes = axis_names("q", problem.varlen)
        order = ("batch", "head", "row") if shared else rng.sample(axes[:-1], len(axes) - 1)
        places |= {name: Place(dense_strides(axes, shapes[name], (*order, "column"))) for name in names.split()}
    check(case_for(kernel, problem, placement=Placement(places)), addresses=False)


@pytest.mark.parametrize(
    "kernel",
    each_of((x for x in one_of_each_design(True) if not x.pads_lengths), ["2025/gfx942/bwd_hd64_bf16_a16_rtz"]),
)
def test_a_gap_between_the_batches_of_q(kernel):
    """Most unpadded objects find a batch's LSE, D and dq_acc by Q's stride. The gap is of one head."""
    like = problem_for(kernel, 0)
    problem = make_problem(batch=3, heads=2, seqlen_q=192, dtype=like.dtype, hdim=like.hdim_q, mask=like.mask)
    place = Place((3 * 192 * like.hdim_q, 2 * like.hdim_q, like.hdim_q, 1))
    case = case_for(kernel, problem, placement=Placement(dict.fromkeys(("q", "do", "dq"), place)))
    model, _ = check(case, addresses=kernel.atomic_bits == 16)  # the others also add zeros, which the model leaves out
    assert model.kernel.passes["backward"].instance == kernel
    mended = (kernel.release.name, kernel.atomic_bits) == ("2026", 16) and not (kernel.pads_hdim and kernel.paired)
    assert bool(model.memory.find("neighbour_read", "lse")) != mended


@pytest.mark.parametrize("name", [name for name in GALLERY if name.startswith("aiter-") and "window" not in name])
@pytest.mark.wide
def test_the_gallery_on_the_machine_code(name):
    case = GALLERY[name].cases()[0]
    case = replace(case, kernel=case.kernel.replace(",atomic_order=descending", ""))
    check(replace(case, pass_="forward") if case.pass_ == "both" else case, addresses=False)
