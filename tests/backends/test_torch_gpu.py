"""The torch backend: against stand-in libraries that have upstream's signatures, and on a real GPU if there is one.

The stand-ins compute with the model, so without a GPU this compares the model with itself and tests only the calls.
"""

import sys
import types

import numpy as np
import pytest

from benchmarks.gpu_agreement import diff, random_flags
from fmha_ref.backends import interface, torch_gpu
from fmha_ref.backends.interface import Settings
from fmha_ref.families.aiter.releases import RELEASES
from fmha_ref.problem.case import Case, infer_problem
from fmha_ref.problem.errors import BadInput, FmhaError, NotModelled, Unavailable
from fmha_ref.problem.generate import make_problem
from fmha_ref.problem.placement import Place, Placement
from fmha_ref.problem.tensors import ELEMENT_TYPES
from fmha_ref.verify.compare import compare
from fmha_ref.verify.steps import verify_run
from fmha_ref.workflows.grids.grid import Grid
from fmha_ref.workflows.recipe import Recipe
from fmha_ref.workflows.sweeps.job import SweepJob, run_chunk
from tests.backends.upstream_signatures import SIGNATURES

torch = pytest.importorskip("torch")


def case_for(kernel=None, pass_="both", placement=None, **fields):
    shape = {"heads": 2, "kv_heads": 1, "seqlen_q": 33, "seqlen_k": 70, "hdim": 64, "dtype": "bf16"}
    return Recipe(make_problem(**shape | fields), pass_, kernel, placement=placement or Placement()).case()


def pretend(monkeypatch, arch, compute_units=132):
    gpu = torch_gpu.TorchDevice(torch.device("cpu"), "Stand-in", arch, compute_units)
    monkeypatch.setattr(torch_gpu, "current_gpu", lambda: gpu)
    monkeypatch.setattr(torch.version, "hip", "7.0" if arch.startswith("gfx") else None)


def by_model(pass_, names, causal, scale, **tensors):
    """What the H100 would return, from nothing but the operator's arguments."""
    given = {name: x for name, x in tensors.items() if x is not None}
    arrays = {
        name: x.view(torch.int16).numpy().view(ELEMENT_TYPES["bf16"][0]) if x.dtype == torch.bfloat16 else x.numpy()
        for name, x in given.items()
    }
    options = {"softmax_scale": scale, "deterministic": torch.are_deterministic_algorithms_enabled()}
    problem = infer_problem(arrays, mask="bottom_right" if causal else "none", **options)
    assert problem.hdim_q % 8 == 0
    outputs = interface.run(Case(problem, pass_, arrays, "flash_attn_2:sm90")).outputs
    return [
        torch.from_numpy(outputs[n].astype(np.float32)).to(torch.float32 if n == "lse" else torch.bfloat16)
        for n in names
    ]


@pytest.fixture
def h100(monkeypatch):
    """PyTorch's two operators, with their real schemas, computed on the CPU. Yields a list of hooks on dk."""
    hooks = []

    def forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout_p, causal, debug, *, scale):
        tensors = {"q": q, "k": k, "v": v, "cu_seqlens_q": cu_q, "cu_seqlens_k": cu_k}
        return *by_model("forward", ["o", "lse"], causal, scale, **tensors), *[torch.zeros(2)] * 3

    def backward(do, q, k, v, o, lse, cu_q, cu_k, max_q, max_k, dropout_p, causal, state, unused, *, scale):
        tensors = {"q": q, "k": k, "v": v, "o": o, "lse": lse, "do": do, "cu_seqlens_q": cu_q, "cu_seqlens_k": cu_k}
        gradients = by_model("backward", ["dq", "dk", "dv"], causal, scale, **tensors)
        if hooks:
            hooks.pop(0)(*gradients)
        return tuple(gradients)

    pretend(monkeypatch, "sm90")
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", forward, "CPU")
    library.impl("_flash_attention_backward", backward, "CPU")
    yield hooks
    library._destroy()


@pytest.mark.parametrize(
    "fields",
    [
        {"mask": "bottom_right", "batch": 2, "softmax_scale": 0.3},
        {"hdim": 36, "deterministic": True},
        {"seqlen_q": [5, 40], "seqlen_k": [70, 9], "pass_": "backward"},
        {"placement": Placement({"q": Place(strides=(9000, 64, 4000, 1))})},
    ],
)
def test_pytorch_gets_the_problem_that_was_posed(h100, fields):
    run = interface.run(case_for(**fields), "torch")
    assert str(run.kernel).startswith("flash_attn_2:sm90,compute_units=132")
    assert compare(run.to_case()).verdict == "identical"
    assert not torch.are_deterministic_algorithms_enabled()


def test_repeats_tell_a_race_from_the_order_of_atomics(h100):
    def vary(which):
        h100[:] = [lambda *gradients: None, lambda *gradients: gradients[which].view(-1)[:3].mul_(2)]
        return interface.run(case_for(), "torch", Settings(repeat=3))

    atomics, race = vary(0), vary(1)
    assert "Over 3 runs, varies: dq in 3 of 4224 elements; steady: o, lse, dk, dv." in atomics.notes
    assert (atomics.unstable, (atomics.outputs["dq_alt"] != atomics.outputs["dq"]).sum()) == ((), 3)
    verification = compare(race.to_case())
    assert (race.unstable, verification.verdict, verify_run(race).verdict) == (
        ("dk",),
        "identical",
        "different",
    )


@pytest.mark.parametrize(
    ("fields", "settings", "error", "message"),
    [
        ({"kernel": "flash_attn_2:sm80"}, {}, Unavailable, "names sm80, but this GPU is a sm90"),
        ({"kernel": "ck_tile:gfx942"}, {}, Unavailable, "names gfx942, but this GPU is a sm90"),
        ({"kernel": "aiter:gfx942"}, {}, Unavailable, "names gfx942, but this GPU is a sm90"),
        ({"mask": "top_left"}, {}, NotModelled, "top_left"),
        ({"placement": Placement(tight=True)}, {}, NotModelled, "tight"),
        ({}, {"library": "cudnn"}, BadInput, "no library 'cudnn'"),
        ({}, {"library": "flash_attn"}, Unavailable, "cannot import flash_attn"),
        ({}, {"repeat": 0}, BadInput, "repeat is 0"),
    ],
)
def test_refusals(monkeypatch, fields, settings, error, message):
    pretend(monkeypatch, "sm90")
    monkeypatch.setitem(sys.modules, "flash_attn.flash_attn_interface", None)
    with pytest.raises(error, match=message):
        interface.run(case_for(pass_="forward", **fields), "torch", Settings(**settings))


def test_no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", bool)
    with pytest.raises(Unavailable, match="needs a GPU"):
        interface.run(case_for(), "torch")


def install(monkeypatch, library):
    """Puts in a module whose functions take what upstream's take. Returns the list of (function, arguments) called."""
    calls, package = [], library.partition(" ")[0]

    def record(name, given):
        calls.append((name, given))
        q, v = given["q"], given["v"]
        lse = torch.zeros((*q.shape[:-3], q.shape[-2], q.shape[-3]))
        if "dout" in given:
            return lse if name.startswith("_") else (given["dq"], given["dk"], given["dv"], lse)
        return torch.zeros((*q.shape[:-1], v.shape[-1]), dtype=torch.bfloat16), lse, None, None

    module = types.ModuleType({"aiter": "aiter.ops.mha", "flash_attn": "flash_attn.flash_attn_interface"}[package])
    module.record, module.__version__ = record, "2.8.4"
    for name, parameters in SIGNATURES[library].items():
        exec(f"def {name}({parameters}): return record({name!r}, locals())", vars(module))
    for name in (package, module.__name__):
        monkeypatch.setitem(sys.modules, name, module)
    pretend(monkeypatch, "gfx942", 228)
    return calls


@pytest.mark.parametrize("library", ["aiter 2025", "aiter 2026", "flash_attn"])
def test_every_call_fits_upstreams_signature(library):
    from fmha_ref.families.aiter import torch_call as aiter
    from fmha_ref.families.flash_attn_2 import torch_call as flash_attn

    if library == "flash_attn":
        calls = {name: keywords.split() for name, keywords in flash_attn.FUNCTIONS.values()}
    else:
        release = RELEASES[library.removeprefix("aiter ")]
        calls = {each.name: each.keywords(release) for row in aiter.FUNCTIONS.values() for each in row}
    for function, keywords in calls.items():
        parameters = SIGNATURES[library][function].replace(",", " ").split()
        required = {name for name in parameters if "=" not in name}
        assert required <= set(keywords) <= {name.partition("=")[0] for name in parameters}, function


@pytest.mark.parametrize(
    ("library", "family", "varlen", "functions"),
    [
        ("aiter 2025", None, False, "_flash_attn_forward _flash_attn_backward"),
        ("aiter 2026", "aiter_v3", False, "fmha_v3_fwd fmha_v3_bwd"),
        ("aiter 2025", "ck_tile", False, "mha_fwd mha_bwd"),
        ("aiter 2026", "ck_tile", True, "mha_varlen_fwd mha_varlen_bwd"),
        ("flash_attn", None, False, "_flash_attn_forward _flash_attn_backward"),
        ("flash_attn", None, True, "_flash_attn_varlen_forward _flash_attn_varlen_backward"),
    ],
)
def test_the_library_and_the_device_decide_the_spec_and_the_calls(monkeypatch, library, family, varlen, functions):
    calls, lengths = install(monkeypatch, library), [140, 20] if varlen else 140
    case = case_for(family and f"{family}:gfx942", hdim=128, seqlen_q=lengths, seqlen_k=lengths, mask="bottom_right")
    run = interface.run(case, "torch", Settings(library=library.partition(" ")[0]))
    assert [name for name, _ in calls] == functions.split()
    assert run.kernel.spec.family == (family or {"a": "aiter", "f": "ck_tile"}[library[0]])
    assert (run.kernel.spec.options["version"], run.kernel.spec.options["compute_units"]) == (
        "2025" if "2025" in library else "2026",
        "228",
    )
    for _, given in calls:
        assert given.get("causal", given.get("is_causal")) is True
        assert (given["window_size_left"], given["window_size_right"]) == (-1, -1)
        assert given["softmax_scale"] == case.problem.softmax_scale
        assert not varlen or (given["cu_seqlens_k"].tolist(), given["max_seqlen_q"]) == ([0, 140, 160], 140)
    assert sorted(run.outputs) == ["d", "dk", "dq", "dv", "lse", "o"]


def test_options_reach_aiter(monkeypatch):
    calls = install(monkeypatch, "aiter 2026")
    interface.run(case_for("aiter_v3:gfx942,bf16_cast=truncate", "backward", hdim=128), "torch")
    assert (calls[0][1]["how_v3_bf16_cvt"], calls[0][1]["is_v3_atomic_fp32"]) == (2, True)
    padded = interface.run(case_for("aiter:gfx942,bf16_cast=truncate", "backward", hdim=100), "torch")
    assert (calls[1][1]["how_v3_bf16_cvt"], calls[1][1]["q"].shape[-1], padded.outputs["dq"].shape[-1]) == (2, 104, 100)
    windowed = case_for("ck_tile:gfx942", mask="bottom_right", window=(9, 2), alibi=True, deterministic=True)
    interface.run(windowed, "torch", Settings(library="aiter"))
    given = calls[-1][1]
    assert [given[name] for name in ("is_causal", "window_size_left", "window_size_right")] == [False, 9, 2]
    assert given["deterministic"]
    assert given["alibi_slopes"].tolist() == windowed.tensors["alibi_slopes"][0].tolist()


def test_num_splits_keeps_aiter_off_its_split_kv_kernel(monkeypatch):
    calls = install(monkeypatch, "aiter 2026")
    interface.run(case_for("aiter:gfx942,num_splits=1", "forward", seqlen_k=2048), "torch")
    assert calls[0][1]["num_splits"] == 1


def test_a_call_that_the_library_rejects_does_not_end_a_sweep(monkeypatch):
    def reject(name, given):
        raise RuntimeError("invalid argument for fmha_fwd")

    install(monkeypatch, "aiter 2026")
    monkeypatch.setattr(sys.modules["aiter"], "record", reject)
    point = Grid('kernel = "aiter:gfx942"\nseqlen_q = 20')[0]
    (record,) = run_chunk(SweepJob("torch", "model"), [(0, point)])
    assert record["status"] == "error"
    assert record["message"] == "aiter failed in the forward: invalid argument for fmha_fwd"


@pytest.mark.parametrize(
    ("library", "fields", "message"),
    [
        ("flash_attn", {"softcap": 5.0}, "cannot be given softcap"),
        ("flash_attn", {"bias": True}, "cannot be given bias"),
        ("flash_attn", {"kernel": "aiter_v3:gfx942"}, "has the kernels of ck_tile, not of aiter_v3"),
        ("aiter 2025", {"hdim": 36, "kernel": "ck_tile:gfx942,pipeline=qr"}, "multiple of 8"),
    ],
)
def test_what_a_library_cannot_be_given_is_refused(monkeypatch, library, fields, message):
    calls = install(monkeypatch, library)
    with pytest.raises(FmhaError, match=message):
        interface.run(case_for(pass_="forward", **fields), "torch", Settings(library=library.partition(" ")[0]))
    assert not calls


def test_a_feature_that_no_keyword_is_listed_for_is_refused(monkeypatch):
    from fmha_ref.families.flash_attn_2 import torch_call

    calls = install(monkeypatch, "aiter 2026")
    monkeypatch.delitem(torch_call._KEYWORDS_OF_FEATURE, "alibi")
    with pytest.raises(NotModelled, match="cannot be given alibi"):
        interface.run(case_for("aiter:gfx942", "forward", alibi=True), "torch")
    assert not calls


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_this_gpu_agrees_with_the_model(seed):
    if not torch.cuda.is_available():
        pytest.skip("torch finds no GPU")
    assert diff(random_flags(seed))["verdict"] in ("identical", "legal")
