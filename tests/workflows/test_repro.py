import sys
from functools import cache

import numpy as np
import pytest

from fmha_ref.backends.interface import run
from fmha_ref.files.case_file import read_case, write_case
from fmha_ref.problem.errors import NoKernel
from fmha_ref.verify.bits import is_nan
from fmha_ref.workflows.repro.gallery import GALLERY
from tests.gpu.emulator_support import needs_decoder
from tests.support import assert_same_bits

MODELLED = [name for name, repro in GALLERY.items() if repro.backend == "model"]


@cache
def outcome(name):
    return GALLERY[name].run()


def faults(result):
    return {(fault.kind, fault.tensor): fault.count for fault in result.memory.faults}


def both(name, tensor):
    return (side.outputs[tensor].astype(np.float32) for side in (outcome(name).faulty, outcome(name).fixed))


@pytest.mark.parametrize("name", MODELLED)
def test_each_shows_a_fault_and_replays_from_its_file(name, tmp_path):
    shown = outcome(name)
    write_case(tmp_path / "faulty.safetensors", shown.to_case())
    saved = read_case(tmp_path / "faulty.safetensors")
    assert name in str(shown)
    if isinstance(shown.faulty, NoKernel):
        with pytest.raises(NoKernel):
            run(saved)
        return
    assert shown.differences or faults(shown.faulty) != faults(shown.fixed)
    replayed = run(saved)
    assert replayed.memory == shown.faulty.memory
    for tensor, values in shown.faulty.outputs.items():
        assert_same_bits(replayed.outputs[tensor], values, tensor)


def test_tail_atomics_change_no_value():
    shown = outcome("tail-atomics")
    assert faults(shown.faulty) == {("neighbour_write", "dq_acc"): 1536, ("out_of_bounds_write", "dq_acc"): 1536}
    assert (shown.differences, faults(shown.fixed)) == ({}, {})


def test_the_nan_fills_24_rows_of_the_other_head():
    faulty, fixed = both("tail-atomics-nan", "dq")
    assert np.isnan(faulty[0, :, 1]).all(1).tolist() == [row < 24 for row in range(40)]
    assert np.isfinite(fixed[0, :, 1]).all()


def test_the_integers_after_dq_acc_are_zeroed():
    assert [x.tolist() for x in both("tail-atomics-integer", "seqstart")] == [[0, 0, 0], [0, 40, 4096]]


def test_padded_keys_take_their_share():
    (faulty, fixed), lses = both("padded-keys", "o"), list(both("padded-keys", "lse"))
    assert (faulty == 65 / 128).all() and (fixed == 1).all()
    np.testing.assert_allclose(np.ravel(lses), np.log([128, 65]), rtol=1e-6)


def test_padded_keys_give_nan_in_dq_alone():
    shown = outcome("padded-keys-nan")
    assert is_nan(shown.faulty.outputs["dq"]).all() and set(shown.differences) == {"dq", "dq_acc"}
    assert [np.unique(shown.fixed.outputs[name]).tolist() for name in ("dq", "dk", "dv")] == [[0], [0], [1]]


@pytest.mark.parametrize("name", ["dk", "dv"])
def test_no_queries_leaves_the_old_bytes(name):
    faulty, fixed = both("no-queries", name)
    assert np.isnan(faulty[:3]).all() and (fixed[:3] == 0).all()
    assert_same_bits(faulty[3:], fixed[3:])
    assert (faults(outcome("no-queries").faulty)["unwritten", name], faults(outcome("no-queries").fixed)) == (384, {})


def test_an_int32_stride_sends_batch_1_backwards():
    shown = outcome("dq-acc-int32-stride")
    assert {fault.bytes[0] for fault in shown.faulty.memory.faults} == {-(2**33)}
    assert ("offset_wrap", "dq_acc") in faults(shown.faulty) and faults(shown.fixed) == {}


def test_the_wrong_strides_of_do_leave_dv_exact():
    assert set(outcome("do-strides").differences) == {"d", "dq", "dq_acc", "dk"}


def test_a_broadcast_do_adds_its_24_padded_rows_to_dv():
    faulty, fixed = both("broadcast-do", "dv")
    do = outcome("broadcast-do").cases[0].tensors["do"][0, 0, 0].astype(np.float32)
    np.testing.assert_allclose(faulty - fixed, np.broadcast_to(24 * do, faulty.shape), rtol=0.02)


@pytest.mark.parametrize(
    ("name", "tensor", "rows"),
    [
        ("gfx1250-partial-block", "dq", (32, 32, 1)),
        ("gfx1250-causal-start", "dq", (18, 47, 24)),
        ("gfx1250-lost-tile", "dv", (0, 95, 96)),
        ("gfx1250-overrun", "dq", (0, 47, 48)),
    ],
)
def test_the_rows_that_a_gfx1250_defect_spoils(name, tensor, rows):
    wrong = np.flatnonzero(outcome(name).differences[tensor].any((0, 2, 3)))
    assert (wrong[0], wrong[-1], len(wrong)) == rows
    assert faults(outcome(name).fixed) == {}


def test_a_wrapped_offset_spoils_batch_1_only():
    assert outcome("gfx1250-offset-wrap").differences["dq"].any((1, 2, 3)).tolist() == [False, True]


def test_small_probabilities_vanish():
    faulty, fixed = both("mx-small-probabilities", "o")
    assert (faulty == 0.349609375).all()  # 1 / (1 + 2047 / e^7), in bf16
    np.testing.assert_allclose(fixed, 1, atol=0.005)
    assert [
        side.p_cast.flushed
        for side in (outcome("mx-small-probabilities").faulty, outcome("mx-small-probabilities").fixed)
    ] == [2047, 0]


def test_the_k_scales_are_read_1024_bytes_too_far():
    shown = outcome("mx-scale-over-read")
    assert ([fault.bytes for fault in shown.faulty.memory.faults], faults(shown.fixed)) == ([(1024, 2048)], {})


@pytest.mark.parametrize(
    ("name", "message"),
    [("default-targets", "invalid argument"), ("build-arch", "no branch for gfx942"), ("dispatch-hole", "160")],
)
def test_a_build_without_a_kernel(name, message):
    assert message in str(outcome(name).faulty)


def emulated(name):
    needs_decoder("gfx942")
    shown = outcome(name)
    assert (shown.faulty.produced_by, shown.fixed.produced_by, faults(shown.fixed)) == ("emulated", "emulated", {})
    return shown


@pytest.mark.kernels
@pytest.mark.wide
def test_the_raw_build_strays_where_the_buffer_build_drops():
    shown, tail = emulated("emulated-tail-atomics"), 24 * 64 * 2  # rows, columns, key tiles
    assert faults(shown.faulty) == {("out_of_bounds_write", "dq_acc"): 2 * tail}
    assert (shown.differences, shown.fixed.memory.count("dropped", "dq_acc")) == ({}, 2 * tail)
    assert "global_atomic_add_f32" in str(shown)


@pytest.mark.kernels
@pytest.mark.wide
def test_the_missing_barrier_spoils_o_and_names_both_instructions():
    shown = emulated("emulated-missing-barrier")
    assert list(faults(shown.faulty)) == [("race", "LDS")]
    assert all(words in str(shown) for words in ("ds_write", "ds_read", "--waves to_barrier"))
    true = run(shown.cases[0], "float64").outputs["o"]
    faulty, fixed = (abs(o - true).max() for o in both("emulated-missing-barrier", "o"))
    assert fixed < 0.01 and not faulty < 0.1


@pytest.mark.kernels
def test_the_shipped_object_stores_batch_2_over_batch_0():
    shown = emulated("emulated-batch-wrap")
    assert faults(shown.faulty) == {("neighbour_write", "o"): 40 * 128, ("unwritten", "o"): 40 * 128}
    assert "buffer_store" in str(shown)
    faulty, fixed = both("emulated-batch-wrap", "o")
    assert_same_bits(faulty[:2], fixed[[2, 1]])


def test_without_the_extra_only_machine_code_is_refused(fmha, monkeypatch):
    for module in ("elftools", "msgpack", "ziglang", "rocm"):
        monkeypatch.setitem(sys.modules, module, None)
    for name in GALLERY.keys() - MODELLED:
        done = fmha("repro", name)
        assert (done.status, "pip install '.[kernels]'" in done.err) == (2, True), done.err
    assert "emulated-batch-wrap" in fmha("repro").out
    assert fmha("repro tail-atomics").status == 0


def test_empty_sequences_have_gradients_from_beyond_their_tensors():
    for name, tensor, rows in (("empty-walk", "dv", slice(None)), ("no-splits", "dq", slice(5))):
        faulty, fixed = both(name, tensor)
        assert np.isnan(faulty[rows]).all() and not fixed[rows].any()
        assert name in [defect.name for defect in outcome(name).faulty.defects]
        assert not outcome(name).fixed.defects and not faults(outcome(name).fixed)
