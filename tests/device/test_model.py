"""Whole passes with `device="cuda"`: the CPU's bits, and a note of what ran where."""

import importlib.util
from dataclasses import replace

import numpy as np
import pytest

import fmha_ref
from benchmarks.device import differences, random_case
from fmha_ref.backends.interface import Settings, run
from fmha_ref.files.case_file import write_case
from fmha_ref.problem.errors import BadInput, Unavailable
from fmha_ref.problem.generate import make_problem
from fmha_ref.problem.selection import Selection
from fmha_ref.verify.compare import compare
from fmha_ref.verify.legal.addends import Addends
from fmha_ref.workflows.recipe import Recipe, usual_pass
from tests.support import assert_same_bits

CK = "ck_tile:gfx942"
ON_GPU = Settings(device="cuda")


def case_of(kernel=CK, **options):
    problem = make_problem(**{"heads": 2, "seqlen_q": 64, "seqlen_k": 130, "hdim": 64} | options)
    return Recipe(problem, usual_pass(problem), kernel).case()


def notes_of_equal_run(case):
    got = run(case, "model", ON_GPU)
    assert not differences(got, run(case))
    return " ".join(got.notes)


@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        (CK, {"kv_heads": 1, "seqlen_q": 150, "window": (60, 5)}),
        (CK, {"seqlen_q": [1, 40], "seqlen_k": [70, 3], "dtype": "fp16", "deterministic": True}),
        ("flash_attn_2:sm90", {"seqlen_q": 100, "causal": True}),
        ("ck_tile:gfx950", {"dtype": "mxfp8", "hdim": 128, "seqlen_k": 256}),
    ],
)
def test_ordinary_problems_stay_on_the_gpu(gpu, kernel, options):
    notes = notes_of_equal_run(case_of(kernel, **options))
    assert "The model's forward was computed on" in notes
    assert "CPU" not in notes


@pytest.mark.parametrize(("options", "part"), [({"alibi": True}, "ALiBi"), ({"dropout_p": 0.3}, "dropout")])
def test_a_step_on_the_cpu_is_named(gpu, options, part):
    assert notes_of_equal_run(case_of(**options)).count(f"but on the CPU: {part}") == 2


def test_a_selection(gpu):
    notes_of_equal_run(replace(case_of(heads=3, seqlen_q=150), selection=Selection(heads=(1,), rows=(3, 140))))


def test_a_nan_sends_the_pass_to_the_cpu(gpu):
    case = case_of()
    case.tensors["do"][0, 3, 1, 5] = np.nan
    notes = notes_of_equal_run(case)
    assert "forward was computed on" in notes
    assert "backward was computed on" not in notes
    assert "left the rest of the model to the CPU: it met a NaN" in notes


def test_stray_writes_run_on_the_cpu(gpu):
    notes = notes_of_equal_run(case_of(f"{CK},atomics=raw", seqlen_q=40))
    assert "backward ran on the CPU: its workgroups may write to the same addresses" in notes


@pytest.mark.wide
@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        ("aiter_v3:gfx942,atomic_bits=16", {"seqlen_q": 256, "seqlen_k": 256, "hdim": 128, "heads": 1}),
        ("aiter_v3:gfx1250", {"seqlen_q": 128, "seqlen_k": 128, "hdim": 128}),
        ("aiter_v3:gfx1250", {"seqlen_q": 128, "seqlen_k": 128, "hdim": 128, "dtype": "mxfp8"}),
        ("ck_tile:gfx950", {"seqlen_k": 256, "hdim": 128, "dtype": "mxfp4"}),
        (f"{CK},functions=exact", {"softcap": 3.0}),
        (CK, {"bias": True, "dtype": "fp16"}),
        (CK, {"sink_logits": True, "causal": True}),
        ("generic:gfx942,splits=2", {}),
        ("generic:gfx942,scale_at=q,log2e_at=scores,group_sum=float32", {"kv_heads": 1}),
        ("generic:gfx942,bias_fma=accumulator,subnormals=keep", {"bias": True}),
    ],
)
def test_rarer_parts(gpu, kernel, options):
    notes_of_equal_run(case_of(kernel, **options))


@pytest.mark.wide
@pytest.mark.parametrize("seed", range(64))
def test_random_problems(gpu, seed):
    notes_of_equal_run(random_case(seed, longest=160))


def test_other_orders_of_atomics_are_judged_as_on_the_cpu(gpu, monkeypatch):
    """The rows have 6 or 7 addends, so both the set of orders and the bound decide."""
    dump = run(case_of(f"{CK},atomic_order=descending", seqlen_q=32, seqlen_k=784, hdim=128, causal=True)).to_case()
    dump.tensors["dq"][0, 7, 0, 3] += 1
    dump = replace(dump, kernel=CK)
    expected = compare(dump)
    monkeypatch.delattr(Addends, "record")  # no addend comes to the host
    got = compare(dump, ON_GPU)
    assert got.tensors == expected.tensors
    assert got.tensors["dq"].unexplained == 1
    assert {check.method for check in got.tensors.values()} >= {"bound"}
    assert set(expected.notes) < set(got.notes)


def test_the_functions_and_commands_take_a_device(gpu, fmha, tmp_path):
    case = case_of(heads=1, seqlen_k=64)
    q, k, v, do = (case.tensors[name] for name in ("q", "k", "v", "do"))
    expected = run(case)
    forward = fmha_ref.forward(q, k, v, kernel=CK, device="cuda")
    backward = fmha_ref.backward(do, q, k, v, forward.o, forward.lse, kernel=CK, device="cuda")
    assert_same_bits(backward.dq, expected.outputs["dq"])
    assert all("was computed on" in each.notes[-1] for each in (forward, backward))
    path = tmp_path / "case.safetensors"
    write_case(path, expected.to_case(), False)
    printed = [
        str(fmha_ref.check(path, device="cuda")),
        str(fmha_ref.compare(path, kernel=CK, against={"backend": "float64"}, device="cuda")),
        fmha("run --device cuda", path, "-o", tmp_path / "again.safetensors").out,
        fmha("verify --device cuda", path).out,
        fmha("compare --device cuda", path, "--against", CK).out,
    ]
    for text in printed:
        assert "backward was computed on" in text


def test_refusals(fmha, tmp_path):
    q = case_of().tensors["q"]
    with pytest.raises(BadInput, match="there is no device 'gpu'; use cpu or cuda"):
        fmha_ref.forward(q, q, q, kernel=CK, device="gpu")
    with pytest.raises(BadInput, match="it is not for the float64 backend"):
        fmha_ref.forward(q, q, q, backend="float64", device="cuda")
    finished = fmha(f"run --kernel {CK} --backend emulator --device cuda -o", tmp_path / "out.safetensors")
    assert finished.status == 2
    assert "it is not for the emulator backend" in finished.err


def test_a_machine_without_a_gpu_or_without_triton_is_told_so(monkeypatch, tmp_path):
    torch = pytest.importorskip("torch")
    pytest.importorskip("triton", reason="needs the device extra")
    path = tmp_path / "case.safetensors"
    write_case(path, run(case_of()).to_case(), False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(Unavailable, match=r"^--device cuda needs a GPU, and torch .* finds none"):
        fmha_ref.check(path, device="cuda")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(Unavailable, match=r"pip install '.\[device\]'"):
        fmha_ref.check(path, device="cuda")
