"""The torch backend: against stand-in libraries that have upstream's signatures, and on a real GPU if there is one.

The stand-ins compute with the model, so without a GPU this compares the model with itself and tests only the calls.
"""

import importlib.metadata
import itertools
import sys
import types

import numpy as np
import pytest

from benchmarks.gpu_agreement import diff, random_flags
from fmha_ref.backends import interface, torch_gpu
from fmha_ref.backends.interface import Settings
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
from tests.backends.upstream_signatures import CHANGES, signatures

torch = pytest.importorskip("torch")


def case_for(kernel=None, pass_="both", placement=None, **fields):
    shape = {"heads": 2, "kv_heads": 1, "seqlen_q": 33, "seqlen_k": 70, "hdim": 64, "dtype": "bf16"}
    return Recipe(make_problem(**shape | fields), pass_, kernel, placement=placement or Placement()).case()


def pretend(monkeypatch, arch, compute_units=132, pci_id=None):
    gpu = torch_gpu.TorchDevice(torch.device("cpu"), "Stand-in", arch, compute_units, pci_id)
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


def install(monkeypatch, library, **changed):
    """Puts in a module whose functions take what upstream's take. Returns the list of (function, arguments) called."""
    package, version = library.split()
    calls = []

    def record(name, given):
        calls.append((name, given))
        q, v = given["q"], given["v"]
        lse = torch.zeros((*q.shape[:-3], q.shape[-2], q.shape[-3]))
        if "dout" in given:
            d = torch.zeros_like(given["softmax_lse"])
            returns_d_alone = name.startswith("_") and not version.startswith("2.6")
            return d if returns_d_alone else (given["dq"], given["dk"], given["dv"], d)
        o = torch.zeros((*q.shape[:-1], v.shape[-1]), dtype=torch.bfloat16)
        return (o, q, given["k"], v, o, lse, None, None) if version.startswith("2.6") else (o, lse, None, None)

    module = types.ModuleType({"aiter": "aiter.ops.mha", "flash_attn": "flash_attn.flash_attn_interface"}[package])
    module.record, module.__version__ = record, version
    for name, parameters in (signatures(package, version) | changed).items():
        exec(f"def {name}(*, {', '.join(parameters)}): return record({name!r}, locals())", vars(module))
    for name in (package, module.__name__, f"{package}._version"):
        monkeypatch.setitem(sys.modules, name, module)
    pretend(monkeypatch, "gfx942", 304)
    return calls


def run_with(library, case):
    return interface.run(case, "torch", Settings(library=library.split()[0]))


# The oldest release that is supported, and each that changed a signature.
GENERATIONS = ["aiter 0.1.4", "flash_attn 2.6.3"]
GENERATIONS += sorted({f"{package} {change[0]}" for package, changes in CHANGES.items() for change in changes})


@pytest.mark.parametrize("library", GENERATIONS)
def test_every_release_is_given_the_problem(monkeypatch, library):
    calls = install(monkeypatch, library)
    families = ["ck_tile"] if library.startswith("flash") else ["aiter", "aiter_v3", "ck_tile"]
    for family, lengths in itertools.product(families, (140, [140, 20])):
        case = case_for(f"{family}:gfx942", hdim=128, seqlen_q=lengths, seqlen_k=lengths, mask="bottom_right")
        if (library, family, case.problem.varlen) == ("aiter 0.1.4", "aiter_v3", True):
            with pytest.raises(NotModelled, match="the installed aiter has no fmha_v3_varlen_fwd"):
                run_with(library, case)
            continue
        calls.clear()
        assert sorted(run_with(library, case).outputs) == ["d", "dk", "dq", "dv", "lse", "o"]
        assert len(calls) == 2
        for name, given in calls:
            assert name.startswith({"aiter_v3": "fmha_v3_", "ck_tile": ("mha_", "_flash")}.get(family, "_flash"))
            assert ("varlen" in name, given.get("causal", given.get("is_causal"))) == (case.problem.varlen, True)
            assert given.get("window_size", (given.get("window_size_left"), given.get("window_size_right"))) == (-1, -1)
            assert given["softmax_scale"] == case.problem.softmax_scale
            if case.problem.varlen:
                assert (given["cu_seqlens_k"].tolist(), given["max_seqlen_q"]) == ([0, 140, 160], 140)


@pytest.mark.parametrize(
    ("library", "family", "options", "guessed"),
    [
        ("aiter 0.1.13+rocm7.2", None, "aiter version=0.1.13", False),
        ("aiter 0.1.12.post2", "aiter_v3", "aiter_v3 version=0.1.12", False),
        ("aiter 0.1.13", "ck_tile", "ck_tile version=aiter-0.1.13", False),
        ("aiter 0.1.7.post2.dev18", None, "aiter version=2025", False),
        ("aiter 0.1.4", None, "aiter version=0.1.7", True),
        ("aiter 0.1.21.dev3+gabc", None, "aiter version=2026", True),
        ("flash_attn 2.8.3.post2", None, "ck_tile version=flash-attn-2.8.3 bf16_cast=nearest_even", False),
        ("flash_attn 2.8.4", None, "ck_tile version=flash-attn-main bf16_cast=nearest_even", True),
        ("flash_attn 2.6.3", None, "ck_tile version=flash-attn-2.8.3 bf16_cast=truncate", True),
    ],
)
def test_the_installed_version_decides_the_release(monkeypatch, library, family, options, guessed):
    install(monkeypatch, library)
    run = run_with(library, case_for(family and f"{family}:gfx942", "forward", hdim=128, seqlen_q=140))
    expected_family, *expected = options.split()
    assert run.kernel.spec.family == expected_family
    assert {*expected, "compute_units=304"} <= set(str(run.kernel).split(","))
    assert any("so this takes version=" in note for note in run.notes) == guessed


@pytest.mark.parametrize(("library", "release"), [("aiter 0.1.7", "2025"), ("aiter 0.1.20", "2026")])
def test_without_a_version_the_signature_decides_and_a_stated_one_wins(monkeypatch, library, release):
    install(monkeypatch, library)
    monkeypatch.setitem(sys.modules, "aiter._version", None)
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "0.1.0")
    run = run_with(library, case_for(None, "forward"))
    assert f"aiter does not give its version, so this takes version={release}." in " ".join(run.notes)
    stated = run_with(library, case_for("aiter:gfx942,version=0.1.9", "forward"))
    assert (stated.kernel.spec.options["version"], "so this takes" in " ".join(stated.notes)) == ("0.1.9", False)


@pytest.mark.parametrize(("library", "device"), [("aiter 0.1.11", "mi300"), ("aiter 0.1.12", "mi308")])
def test_later_releases_tell_an_mi308_by_its_pci_id(monkeypatch, library, device):
    install(monkeypatch, library)
    pretend(monkeypatch, "gfx942", 304, pci_id=0x74A2)
    assert run_with(library, case_for(None, "forward", hdim=128, seqlen_q=140)).kernel.spec.options["device"] == device
    assert "pci_id" not in run_with(library, case_for("ck_tile:gfx942", "forward")).kernel.spec.options


@pytest.mark.parametrize("name", ["mha_fwd", "wrapper_mha_fwd"])
def test_a_wrapper_that_hides_its_parameters_is_read_from_its_operator(monkeypatch, name):
    calls = install(monkeypatch, "aiter 0.1.7")
    module = sys.modules["aiter"]
    monkeypatch.setattr(module, "mha_fwd", lambda *arguments, **given: module.record("mha_fwd", given))
    case = case_for("ck_tile:gfx942", "forward")
    with pytest.raises(Unavailable, match="mha_fwd of aiter does not say which parameters"):
        run_with("aiter", case)
    operators = torch.library.Library("aiter", "FRAGMENT")
    operators.define(f"{name}(Tensor dummy, Tensor q, Tensor k, Tensor v, float softmax_scale, int novel=0) -> Tensor")
    try:
        run_with("aiter", case)
    finally:
        operators._destroy()
    assert list(calls[0][1]) == ["q", "k", "v", "softmax_scale"]


def test_flash_attn_2_6_keeps_a_padded_lse_in_group_mode(monkeypatch):
    def record(name, given):
        if "dout" in given:
            return given["dq"], given["dk"], given["dv"], -given["softmax_lse"]
        return given["q"], None, None, None, None, torch.arange(12.0).reshape(2, 2, 3), None, None

    install(monkeypatch, "flash_attn 2.6.3")
    monkeypatch.setattr(sys.modules["flash_attn"], "record", record)
    outputs = run_with("flash_attn", case_for(seqlen_q=[1, 3], seqlen_k=[4, 5])).outputs
    assert outputs["lse"].tolist() == (-outputs["d"]).tolist() == [[0, 6, 7, 8], [3, 9, 10, 11]]


@pytest.mark.parametrize(("seqlen_q", "lse"), [(33, False), (140, True)])
def test_fp8_asks_for_lse_only_from_a_kernel_that_stores_it(monkeypatch, seqlen_q, lse):
    calls = install(monkeypatch, "aiter 0.1.20")  # The stand-in answers with an LSE in either case.
    run = run_with("aiter", case_for("aiter:gfx942", "forward", dtype="fp8", hdim=128, seqlen_q=seqlen_q))
    assert (calls[0][1]["return_lse"], "lse" in run.outputs) == (lse, lse)
    assert calls[0][1]["q_descale"].numel() == 1


def test_a_sink_reaches_aiter_even_where_its_assembly_drops_it(monkeypatch):
    calls = install(monkeypatch, "aiter 0.1.20")
    case = case_for("aiter:gfx942", "forward", hdim=128, seqlen_q=140, sink_logits=True)
    assert [defect.name for defect in run_with("aiter", case).defects] == ["dropped-sink"]
    assert calls[0][1]["sink_ptr"].tolist() == case.tensors["sink"].tolist()


def test_without_ck_only_the_assembly_can_be_checked(monkeypatch):
    install(monkeypatch, "aiter 0.1.13")
    monkeypatch.setattr(sys.modules["aiter"], "ENABLE_CK", False, raising=False)
    for kernel in (None, "ck_tile:gfx942"):
        with pytest.raises(NotModelled, match=r"ENABLE_CK=0.*Triton.*--kernel aiter_v3:gfx942"):
            run_with("aiter", case_for(kernel, "forward", hdim=128))
    assert "o" in run_with("aiter", case_for("aiter_v3:gfx942", "forward", hdim=128)).outputs


def test_pypis_aiter_is_passed_over_and_never_recommended(monkeypatch):
    install(monkeypatch, "flash_attn 2.8.3")
    monkeypatch.setitem(sys.modules, "aiter", types.ModuleType("aiter"))  # which has no `ops`
    assert "Ran flash_attn 2.8.3" in interface.run(case_for(pass_="forward"), "torch").notes[0]
    monkeypatch.setattr(torch.backends.cuda, "is_ck_sdpa_available", bool, raising=False)
    for library in ("aiter", "pytorch"):
        with pytest.raises(FmhaError, match=r"github\.com/ROCm/aiter\. The package called aiter on PyPI is unrelated"):
            run_with(library, case_for(pass_="forward"))


@pytest.fixture
def pytorch_with_ck(monkeypatch):
    """PyTorch's two operators on ROCm. They return zeros."""

    def forward(q, *rest, **keywords):
        return torch.zeros_like(q), torch.zeros(q.shape[:-1]).transpose(-1, -2), *[torch.zeros(2)] * 3

    def backward(do, q, k, v, *rest, **keywords):
        return torch.zeros_like(q), torch.zeros_like(k), torch.zeros_like(v)

    pretend(monkeypatch, "gfx942", 304)
    monkeypatch.setattr(torch.backends.cuda, "is_ck_sdpa_available", lambda: True, raising=False)
    monkeypatch.setattr(torch.backends.cuda, "preferred_rocm_fa_library", lambda name=None: name)
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", forward, "CPU")
    library.impl("_flash_attention_backward", backward, "CPU")
    yield
    library._destroy()


def test_pytorchs_ck_backward_is_held_to_aiters_assembly(pytorch_with_ck):
    for kernel in (None, "aiter:gfx942,host=pytorch"):
        passes = interface.run(case_for(kernel, hdim=128), "torch").kernel.passes
        assert passes["forward"].instance.name.startswith("fmha_fwd_d128")
        assert "bwd_hd128_bf16_a32_rtna" in passes["backward"].instance.name
    run_with("pytorch", case_for("aiter_v3:gfx942", "backward", hdim=128))
    run_with("pytorch", case_for("ck_tile:gfx942", hdim=256))
    for kernel, message in [
        ("ck_tile:gfx942", "PyTorch runs aiter_v3 for this backward"),
        ("aiter_v3:gfx942", "PyTorch runs ck_tile for this forward"),
        ("aiter:gfx942,v3_bf16_cast=truncate", "only with atomic_bits=32 and the rounding nearest_away"),
    ]:
        with pytest.raises(FmhaError, match=message):
            run_with("pytorch", case_for(kernel, hdim=128))


def test_options_reach_aiter(monkeypatch):
    calls = install(monkeypatch, "aiter 0.1.20")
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
    calls = install(monkeypatch, "aiter 0.1.20")
    interface.run(case_for("aiter:gfx942,num_splits=1", "forward", seqlen_k=2048), "torch")
    assert calls[0][1]["num_splits"] == 1


def test_a_call_that_the_library_rejects_does_not_end_a_sweep(monkeypatch):
    def reject(name, given):
        raise RuntimeError("invalid argument for fmha_fwd")

    install(monkeypatch, "aiter 0.1.20")
    monkeypatch.setattr(sys.modules["aiter"], "record", reject)
    point = Grid('kernel = "aiter:gfx942"\nseqlen_q = 20')[0]
    (record,) = run_chunk(SweepJob("torch", "model"), [(0, point)])
    assert record["status"] == "error"
    assert record["message"] == "aiter 0.1.20 failed in the forward: invalid argument for fmha_fwd"


@pytest.mark.parametrize(
    ("library", "fields", "message"),
    [
        ("flash_attn 2.8.3", {"softcap": 5.0}, "cannot be given softcap"),
        ("flash_attn 2.8.3", {"bias": True, "kernel": "ck_tile:gfx942,receipt=0"}, "cannot be given bias"),
        ("flash_attn 2.8.3", {"kernel": "aiter_v3:gfx942"}, "has the kernels of ck_tile, not of aiter_v3"),
        ("aiter 0.1.7", {"hdim": 36, "kernel": "ck_tile:gfx942,pipeline=qr"}, "multiple of 8"),
        ("flash_attn 2.8.3", {"kernel": "ck_tile:gfx942,lse=false"}, r"lse=false \(it has no return_lse\)"),
        (
            "aiter 0.1.6",
            {"kernel": "aiter_v3:gfx942,bf16_cast=truncate", "hdim": 128},
            r"fmha_v3_fwd cannot be given bf16_cast=truncate \(it has no how_v3_bf16_cvt\)",
        ),
        ("aiter 0.1.9", {"kernel": "aiter:gfx942,version=2026", "sink_logits": True}, "it has no sink_ptr"),
        ("aiter 0.1.7", {"kernel": "ck_tile:gfx942,version=2026", "dtype": "fp8", "hdim": 128}, "it has no q_descale"),
        (
            "aiter 0.1.11",
            {"kernel": "ck_tile:gfx942,version=2026", "sink_logits": True, "pass_": "backward"},
            r"mha_bwd cannot be given dsink \(it has no d_sink\)",
        ),
    ],
)
def test_what_a_library_cannot_be_given_is_refused(monkeypatch, library, fields, message):
    calls = install(monkeypatch, library)
    with pytest.raises(FmhaError, match=message):
        run_with(library, case_for(**{"pass_": "forward"} | fields))
    assert not calls


def test_a_required_parameter_that_we_do_not_know_is_named(monkeypatch):
    parameters = [*signatures("aiter", "0.1.20")["mha_fwd"], "novel", "optional=0"]
    install(monkeypatch, "aiter 0.1.20", mha_fwd=parameters)
    with pytest.raises(NotModelled, match="mha_fwd requires novel, which fmha-ref does not know"):
        run_with("aiter", case_for("ck_tile:gfx942", "forward"))


def test_a_feature_that_no_keyword_is_listed_for_is_refused(monkeypatch):
    from fmha_ref.families.flash_attn_2 import torch_keywords

    calls = install(monkeypatch, "aiter 0.1.20")
    monkeypatch.delitem(torch_keywords._KEYWORDS_OF_FEATURE, "alibi")
    with pytest.raises(NotModelled, match="cannot be given alibi"):
        interface.run(case_for("aiter:gfx942", "forward", alibi=True), "torch")
    assert not calls


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_this_gpu_agrees_with_the_model(seed):
    if not torch.cuda.is_available():
        pytest.skip("torch finds no GPU")
    assert diff(random_flags(seed))["verdict"] in ("identical", "legal")
