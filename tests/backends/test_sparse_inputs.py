"""Seeded inputs that exist only where they are read give the results of whole ones, and cost little."""

import subprocess
import sys

import numpy as np
import pytest

import fmha_ref
from fmha_ref.backends import rows_read
from fmha_ref.backends.interface import kernel_of, run
from fmha_ref.backends.model_memory import memory_with_inputs
from fmha_ref.files.case_file import write_case
from fmha_ref.files.safetensors_file import write_safetensors
from fmha_ref.problem.generate import make_problem
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.selection import Selection
from fmha_ref.verify.steps import verify_run
from fmha_ref.workflows.recipe import Recipe
from tests.support import words

SHAPE = {"batch": 3, "heads": 4, "seqlen_q": 20, "seqlen_k": 30, "hdim": 128}
GAPS = {"batch": 2, "seqlen_q": [20, 7], "seqlen_k": [30, 9], "starts_q": (0, 50, 90), "starts_k": (4, 60, 70)}
HEADS_FIRST = {"strides": [4 * 20 * 128, 128, 20 * 128, 1]}
WRAPS = {"strides": [2**30, 512, 128, 1]}  # batch 2 reads batch 0
LAST = Selection(batches=(2,), heads=(2, 3))


@pytest.mark.parametrize(
    ("spec", "pass_", "options", "memory", "selection"),
    [
        ("aiter_v3:gfx942", "both", {"kv_heads": 2}, {"o": HEADS_FIRST, "dq": HEADS_FIRST}, LAST),
        ("aiter_v3:gfx950,version=2025", "backward", {}, {"q": WRAPS, "v": WRAPS, "fill": 255}, LAST),
        ("aiter_v3:gfx950", "backward", {"hdim": 72}, {"tight": True, "fill": 255}, Selection(heads=(1,))),
        ("aiter:gfx942", "both", {"hdim": 125}, {}, LAST),
        ("ck_tile:gfx942", "both", {"bias": True}, {}, LAST),
        ("ck_tile:gfx942", "both", GAPS | {"kv_heads": 2}, {"fill": 255}, Selection()),
    ],
)
def test_the_same_bits_and_findings(monkeypatch, spec, pass_, options, memory, selection):
    monkeypatch.setattr(rows_read, "_WORTH_IT", 1)
    recipe = Recipe(make_problem(**SHAPE | options), pass_, spec, 5, "normal", Placement.parse(memory), selection)
    whole = run(recipe.case())
    sparse = run(recipe.sparse(kernel_of(recipe)).case())
    assert np.count_nonzero(words(sparse.case.tensors["q"])) < 0.7 * whole.case.tensors["q"].size
    assert sparse.memory == whole.memory
    for name, x in whole.outputs.items():
        covered = np.broadcast_to(whole.case.covered(name, x), x.shape)
        assert (words(sparse.outputs[name])[covered] == words(x)[covered]).all(), name
    assert verify_run(sparse).verdict == verify_run(whole).verdict


@pytest.mark.kernels
@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss counts KiB on Linux only")
def test_one_head_of_tensors_past_4_gib_takes_little_memory():
    pytest.importorskip("elftools")
    flags = "--kernel aiter_v3:gfx942,version=2025 --pass forward --hdim 128 --batch 700 --heads 96 --seqlen-q 256"
    command = f"diff {flags} --only-batches 699 --only-heads 95 --poison --backend emulator"
    measure = "import resource, subprocess, sys; subprocess.run(sys.argv[1:]); print(resource.getrusage(-1).ru_maxrss)"
    line = [sys.executable, "-c", measure, sys.executable, "-m", "fmha_ref", *command.split()]
    *report, peak = subprocess.run(line, capture_output=True, text=True).stdout.splitlines()
    assert "verdict: faulty" in report  # its offsets wrap, and the bits are the model's
    assert int(peak) < 2**20


@pytest.fixture
def all_is_large(monkeypatch):
    monkeypatch.setattr(rows_read, "_WORTH_IT", 1)
    monkeypatch.setattr("fmha_ref.problem.sparse.LARGE_INPUTS", 1)
    monkeypatch.setattr("fmha_ref.files.safetensors_file.MAPPED_FROM", 1)


@pytest.mark.parametrize(
    ("spec", "options", "memory"),
    [
        ("ck_tile:gfx942", {"kv_heads": 2, "bias": True}, {}),
        ("flash_attn_2:sm90", {"batch": None, "seqlen_q": [5, 20, 9], "seqlen_k": [7, 3, 30]}, {}),
        ("aiter_v3:gfx950,version=2025", {}, {"q": WRAPS, "v": WRAPS, "fill": 255}),
        ("aiter_v3:gfx950", {"hdim": 72}, {"tight": True, "fill": 255}),
    ],
)
def test_a_selection_of_a_large_file_gets_the_same_report(request, tmp_path, spec, options, memory):
    recipe = Recipe(make_problem(**SHAPE | options), "backward", spec, 5, "normal", Placement.parse(memory))
    case = run(recipe.case()).to_case()
    path = tmp_path / "case.safetensors"
    write_case(path, case)
    expected = fmha_ref.check(path, batches=[2], heads=[2, 3])
    request.getfixturevalue("all_is_large")
    found = fmha_ref.check(path, batches=[2], heads=[2, 3])
    assert found.comparison.verdict == "identical"
    assert str(found) == str(expected)
    assert np.count_nonzero(words(found.comparison.case.tensors["q"])) < 0.3 * case.tensors["q"].size


def test_what_is_loaded_does_not_change_with_its_file(all_is_large, tmp_path):
    case = Recipe(make_problem(**SHAPE), "forward", "ck_tile:gfx942").case()
    path = tmp_path / "case.safetensors"
    write_case(path, case)
    loaded = fmha_ref.load(path)
    path.write_bytes(bytes(path.stat().st_size))
    assert (words(loaded.q) == words(case.tensors["q"])).all()


def test_a_selection_is_stored_with_its_own_rows_and_zeros(all_is_large, fmha, tmp_path):
    whole = run(Recipe(make_problem(**SHAPE), "both", "ck_tile:gfx942").case()).to_case().tensors
    paths = [tmp_path / f"{name}.safetensors" for name in ("command", "python")]
    shape = "--batch 3 --heads 4 --seqlen-q 20 --seqlen-k 30 --hdim 128"
    assert fmha(f"run --kernel ck_tile:gfx942 {shape} --only-batches 2 --only-heads 1-2 -o", paths[0]).status == 0
    inputs = (whole[name] for name in ("do", "q", "k", "v", "o", "lse"))
    fmha_ref.backward(*inputs, kernel="ck_tile:gfx942", batches=[2], heads=[1, 2]).save(paths[1])
    for path in paths:
        stored = fmha_ref.load(path).tensors
        for name in stored.keys() - {"lse", "d"}:
            expected = np.zeros_like(whole[name])
            expected[2, :, 1:3] = whole[name][2, :, 1:3]
            assert (words(stored[name]) == words(expected)).all(), name
        assert fmha("verify", path).status == 0


def test_tensors_without_a_stray_access_lie_heads_first(all_is_large):
    recipe = Recipe(make_problem(**SHAPE), "forward", "ck_tile:gfx942", selection=LAST)
    kernel = kernel_of(recipe)
    case = recipe.sparse(kernel).case()
    memory = memory_with_inputs(kernel.forward, case, {})
    assert memory["o"].array[2, :, 2].flags.c_contiguous
    assert np.shares_memory(memory["k"].array, case.tensors["k"])


def test_what_lacks_inputs_is_never_taken_for_the_whole(all_is_large, fmha, tmp_path):
    q, k, v = (Recipe(make_problem(**SHAPE), "forward", "ck_tile:gfx942").case().tensors[name] for name in "qkv")
    result = fmha_ref.forward(q, k, v, kernel="ck_tile:gfx942", heads=[1])
    assert result.o.flags.c_contiguous  # its strides are simulated in the backward
    path = tmp_path / "case.safetensors"
    result.save(path)
    assert fmha_ref.load(path).options["heads"] == (1,)
    for subject in (result, path):
        assert fmha_ref.trace(subject, head=1).s.any()
        with pytest.raises(fmha_ref.BadInput, match="head 2 was not chosen"):
            fmha_ref.trace(subject, head=2)
        with pytest.raises(fmha_ref.BadInput, match="need whole tensors"):
            fmha_ref.compare(subject, against={"kernel": "ck_tile:gfx942", "quantise": "fp8"})
    seeded = "--kernel ck_tile:gfx942 --heads 4 --hdim 128 --pass forward --quantise fp8 --only-heads 1"
    assert fmha(f"run {seeded} -o", tmp_path / "fp8.safetensors").status == 0


def test_another_reading_of_what_is_loaded_does_not_need_its_file(all_is_large, tmp_path):
    tensors = run(Recipe(make_problem(**SHAPE), "forward", "ck_tile:gfx942").case()).to_case().tensors
    path = tmp_path / "dump.safetensors"
    with path.open("wb") as stream:
        write_safetensors(stream, tensors | {"o": -tensors["o"]}, {"sliding_window": "8"})
    loaded = fmha_ref.load(path)
    path.write_bytes(bytes(path.stat().st_size))
    reading = loaded._as_case().other_readings[0]
    assert (words(reading.read().tensors["q"]) == words(tensors["q"])).all()
