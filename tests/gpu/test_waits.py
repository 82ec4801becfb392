"""Missing waits and LDS races, in assembly that has just the hazard or just enough to avoid it."""

import numpy as np
import pytest

from fmha_ref.arith.gpus import GPUS
from tests.gpu.emulator_support import ARCHS, assemble, findings_of

pytestmark = pytest.mark.kernels
START = "v_lshlrev_b32 v1, 2, v0"


def spelled(arch, body):
    """`load`, `store`, `read`, `write` and `scalar` move a word. `wait(COUNTER, N)` and `barrier` are the GPU's own."""
    gfx9, gfx12 = GPUS[arch].wave_size == 64, arch.startswith("gfx12")
    word = "dword" if gfx9 else "b32"
    words = {
        "load": f"global_load_{word}",
        "store": f"global_store_{word}",
        "flat": f"flat_load_{word}",
        "read": "ds_read_b32" if gfx9 else "ds_load_b32",
        "write": "ds_write_b32" if gfx9 else "ds_store_b32",
        "scalar": f"s_load_{word}",
        "barrier": "s_barrier_signal -1 | s_barrier_wait -1" if gfx12 else "s_barrier",
    }
    for ours, old in (("load", "vmcnt"), ("ds", "lgkmcnt"), ("km", "lgkmcnt")):
        for n in range(3):
            words[f"wait({ours},{n})"] = f"s_wait_{ours}cnt {n}" if gfx12 else f"s_waitcnt {old}({n})"
    return " ".join(words.get(each, each) for each in f"{START} | {body}".split())


def kinds(arch, body, waves=1, **options):
    code = assemble(arch, spelled(arch, body), lds=2048)
    faults = findings_of(code, np.arange(1024, dtype=np.uint32), threads=waves * GPUS[arch].wave_size, **options)
    return [fault.kind for fault in faults]


LOADS = "load v2, v1, s[8:9] | load v3, v1, s[8:9]"
FLAT = "v_mov_b32 v4, s8 | v_mov_b32 v5, s9 | flat v2, v[4:5]"
REGISTERS = {  # whether a wait is missing
    f"{LOADS} | v_mov_b32 v4, v2": True,
    f"{LOADS} | wait(load,1) | v_mov_b32 v4, v2": False,
    f"{LOADS} | wait(load,1) | v_mov_b32 v4, v3": True,
    f"{LOADS} | wait(ds,0) | v_mov_b32 v4, v2": True,
    f"{LOADS} | v_mov_b32 v3, 0": True,
    f"{LOADS} | store v1, v2, s[10:11]": True,
    f"{LOADS} | barrier | v_mov_b32 v4, v2": True,
    "read v2, v1 | read v3, v1 | wait(ds,1) | v_mov_b32 v4, v2": False,
    "read v2, v1 | read v3, v1 | wait(ds,1) | v_mov_b32 v4, v3": True,
    "read v2, v1 | read v2, v1 offset:4 | wait(ds,0)": False,
    "read v2, v1 | read v2, v2": True,
    "read v2, v1 | load v2, v1, s[8:9]": True,
    "read v2, v1 | " + "read v3, v1 | " * 70 + "v_mov_b32 v4, v2": True,
    "ds_bpermute_b32 v2, v1, v0 | v_mov_b32 v4, v2": True,
    "scalar s4, s[8:9], 0 | scalar s5, s[8:9], 4 | wait(km,1) | s_mov_b32 s6, s4": True,
    "scalar s4, s[8:9], 0 | scalar s5, s[8:9], 4 | wait(km,0) | s_mov_b32 s6, s4": False,
    "s_mov_b32 exec_lo, 1 | read v2, v1 | s_not_b32 exec_lo, 1 | s_mov_b32 exec_hi, 0 | v_mov_b32 v2, 0": False,
    "s_mov_b32 exec_lo, 1 | read v2, v1 | s_mov_b32 exec_lo, 2 | v_readlane_b32 s4, v2, 0": True,
    f"{FLAT} | wait(load,0) | v_mov_b32 v3, v2": True,
    f"{FLAT} | wait(load,0) | wait(ds,0) | v_mov_b32 v3, v2": False,
}


@pytest.mark.parametrize("arch", ARCHS)
def test_a_register_is_ready_only_after_its_wait(arch):
    assert {body: kinds(arch, body) == ["missing_wait"] for body in REGISTERS} == REGISTERS


@pytest.mark.parametrize(("arch", "is_missing"), [("gfx942", False), ("gfx1100", True), ("gfx1201", True)])
def test_only_gfx9_counts_stores_with_loads(arch, is_missing):
    body = "load v2, v1, s[8:9] | store v1, v0, s[10:11] | wait(load,1) | v_mov_b32 v4, v2"
    assert kinds(arch, body) == ["missing_wait"] * is_missing


def test_a_wait_for_another_counter_holds_the_largest_count_of_this_one():
    body = "load v2, v1, s[8:9] | {}wait(ds,0) | v_mov_b32 v4, v2"
    assert kinds("gfx942", body.format("load v3, v1, s[8:9] | " * 63)) == []
    assert kinds("gfx942", body.format("load v3, v1, s[8:9] | " * 62)) == ["missing_wait"]


def test_a_wait_for_two_counters():
    body = f"{LOADS} | read v4, v1 | s_wait_loadcnt_dscnt 0x100 | v_add3_u32 v5, v2, v4, v{{}}"
    assert (kinds("gfx1201", body.format(2)), kinds("gfx1201", body.format(3))) == ([], ["missing_wait"])


def test_the_finding_names_both_instructions_and_the_element():
    code = assemble("gfx942", spelled("gfx942", "load v2, v1, s[8:9] offset:40 | v_mov_b32 v4, v2 | v_not_b32 v5, v2"))
    (fault,) = findings_of(code)
    assert (fault.tensor, fault.element) == ("argument 0.0", "argument 0.0[10]")
    assert [pair.texts[1] for pair in fault.pairs] == ["v_mov_b32_e32 v4, v2", "v_not_b32_e32 v5, v2"]
    assert "global_load_dword v2" in fault.instruction
    assert len(fault.to_dict()["pairs"]) == 2


OTHER_WAVE = "v_xor_b32 v6, {lanes}, v0 | v_lshlrev_b32 v6, 2, v6"
BETWEEN_WAVES = {
    "write v1, v0 | wait(ds,0) | barrier | read v2, v6": [],
    "write v1, v0 | wait(ds,0) | read v2, v6": ["race"],
    "write v1, v0 | barrier | read v2, v6": ["race"],  # A barrier retires only what was waited for.
    "write v1, v0 | barrier | wait(ds,0) | barrier | read v2, v6": [],
    "write v1, v0 | read v2, v1": [],
    "read v2, v6 | wait(ds,0) | write v1, v0": ["race"],
    "read v2, v6 | barrier | write v1, v0": [],
    "write v1, v0 | write v6, v0": ["race"],
    "v_mov_b32 v2, 0 | write v2, v2 | read v3, v2": [],  # All store the same value.
    "v_mov_b32 v2, 0 | write v2, v2 | wait(ds,0) | barrier | ds_add_u32 v2, v0": [],
    "v_mov_b32 v2, 0 | write v2, v2 | wait(ds,0) | barrier | ds_add_u32 v2, v0 | read v3, v2": ["race"],
    "write v1, v0 offset:2048": ["out_of_bounds_write"],
    "read v2, v1 offset:2000": ["out_of_bounds_read"],
}


@pytest.mark.parametrize("waves", ["lockstep", "to_barrier"])
@pytest.mark.parametrize("arch", ARCHS)
def test_lds_between_two_waves(arch, waves):
    other = OTHER_WAVE.format(lanes=GPUS[arch].wave_size)
    code = {body: assemble(arch, spelled(arch, f"{other} | {body}"), lds=2048) for body in BETWEEN_WAVES}
    faults = {body: findings_of(code[body], threads=2 * GPUS[arch].wave_size, waves=waves) for body in code}
    assert {body: [fault.kind for fault in found] for body, found in faults.items()} == BETWEEN_WAVES


def test_each_wave_may_have_a_byte_of_one_word():
    assert kinds("gfx942", "v_lshrrev_b32 v1, 6, v0 | ds_write_b8 v1, v0 | ds_read_u8 v2, v1", waves=4) == []


def test_waves_16_apart_race():
    code = assemble("gfx1100", spelled("gfx1100", "v_and_b32 v1, 0x7fc, v1 | write v1, v0"), lds=2048, registers=8)
    assert [fault.kind for fault in findings_of(code, threads=1024)] == ["race"]


def test_half_of_a_split_barrier_orders_nothing():
    body = OTHER_WAVE.format(lanes=32) + " | write v1, v0 | wait(ds,0) | s_barrier_signal -1 | read v2, v6"
    assert kinds("gfx1201", body, waves=2) == ["race"]


def test_without_a_barrier_the_order_of_waves_matters():
    body = OTHER_WAVE.format(lanes=64) + " | write v1, v0 | read v2, v6 | wait(ds,0) | store v1, v2, s[8:9]"
    right = {}
    for waves in ("lockstep", "to_barrier"):
        out = np.zeros(128, np.uint32)
        findings_of(assemble("gfx942", spelled("gfx942", body), lds=512), out, threads=128, waves=waves)
        right[waves] = out.tolist() == [thread ^ 64 for thread in range(128)]
    assert right == {"lockstep": True, "to_barrier": False}


TENSOR = (  # A tile of one row of 64 words, from the first array to the start of LDS. Only wave 0 moves it.
    "s_mov_b32 s16, 1 | s_mov_b32 s17, 0 | s_mov_b32 s18, s8 | s_or_b32 s19, s9, 0x80000000 | s_mov_b32 s20, 0x20000 | "
    "s_mov_b32 s21, 0x400000 | s_mov_b32 s22, 0x10000 | s_mov_b32 s23, 0x400000 | s_mov_b64 s[24:25], 0 | "
    "s_mov_b64 s[26:27], 0 | v_readfirstlane_b32 s4, v0 | s_cmp_eq_u32 s4, 0 | s_cselect_b32 s19, s19, 0 | "
)
COPIES = [  # a copy that fills the LDS at v1, and its wait
    ("gfx942", "v_readfirstlane_b32 s4, v1 | s_mov_b32 m0, s4 | global_load_lds_dword v1, s[8:9]", "wait(load,0)"),
    ("gfx1250", "global_load_async_to_lds_b32 v1, v1, s[8:9]", "s_wait_asynccnt 0"),
    ("gfx1250", f"{TENSOR}tensor_load_to_lds s[16:19], s[20:27]", "s_wait_tensorcnt 0"),
]


@pytest.mark.parametrize(("arch", "copy", "wait"), COPIES, ids=["to LDS", "async", "tensor"])
def test_a_copy_to_lds_needs_its_own_wait_before_the_barrier(arch, copy, wait):
    other = OTHER_WAVE.format(lanes=GPUS[arch].wave_size)
    assert kinds(arch, f"{copy} | {wait} | read v2, v1") == []
    assert kinds(arch, f"{copy} | wait(ds,0) | read v2, v1") == ["missing_wait"]
    assert kinds(arch, f"{other} | {copy} | {wait} | barrier | read v2, v6", waves=2) == []
    assert kinds(arch, f"{other} | {copy} | barrier | {wait} | read v2, v6", waves=2) == ["missing_wait"]
    assert kinds(arch, f"{other} | {copy} | {wait} | read v2, v6", waves=2) == ["race"]


@pytest.mark.parametrize(
    ("copy", "wait"),
    [
        ("global_store_async_from_lds_b32 v1, v1, s[10:11]", "s_wait_asynccnt 0"),
        (f"{TENSOR}tensor_store_from_lds s[16:19], s[20:27]", "s_wait_tensorcnt 0"),
    ],
    ids=["async", "tensor"],
)
def test_a_copy_from_lds_must_end_before_that_is_overwritten(copy, wait):
    assert kinds("gfx1250", f"{copy} | {wait} | write v1, v0") == []
    assert kinds("gfx1250", f"{copy} | write v1, v0") == ["missing_wait"]


def test_on_gfx12_the_old_instruction_waits_for_everything():
    assert kinds("gfx1201", "read v2, v1 | s_waitcnt vmcnt(0) | v_mov_b32 v4, v2") == []
