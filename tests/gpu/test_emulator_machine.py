"""Workgroup order, threads, races, watching, and every way in which a run can fail."""

import contextlib
import dataclasses

import numpy as np
import pytest

from fmha_ref.atomics.space import Allocation
from fmha_ref.gpu.code_object import CodeObject
from fmha_ref.gpu.compiler import compile_kernel
from fmha_ref.gpu.emulator.errors import Deadlock, EndlessLoop, KernelFault, UnknownInstruction
from fmha_ref.gpu.emulator.observations import values_of
from fmha_ref.gpu.emulator.settings import EmulatorSettings
from fmha_ref.problem.errors import BadInput, FmhaError, NotModelled, Unavailable
from tests.gpu.emulator_support import assemble, run

pytestmark = pytest.mark.kernels

# Workgroup x takes word x of the second array to v2, in one lane.
OWN_WORD = "s_mov_b64 exec, 1 | v_lshlrev_b32 v1, 2, s2 | global_load_dword v2, v1, s[10:11] | v_mov_b32 v1, 0"
WMMA = "v_wmma_f32_16x16x16_f16 v[24:31], v[8:15], v[16:23], v[24:31]"


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("order", [range(50), range(49, -1, -1), [7]])
def test_atomics_land_in_the_chosen_order(threads, order):
    code = assemble("gfx942", f"{OWN_WORD} | global_atomic_add_f32 v1, v2, s[8:9]")
    terms, total = np.random.default_rng(0).normal(size=50).astype(np.float32), np.zeros(1, np.float32)
    run(code, total, terms, grid=50, workgroups=[(x, 0, 0) for x in order], settings=EmulatorSettings(threads=threads))
    assert total[0] == terms[list(order)].cumsum()[-1]
    assert terms.cumsum()[-1] != terms[::-1].cumsum()[-1]


def test_second_passes_land_after_the_first_in_the_opposite_order():
    add = f"{OWN_WORD} | global_atomic_add_f32 v1, v2, s[8:9]"
    code = assemble("gfx942", f"{add} | s_sub_u32 s2, 49, s2 | {add}")
    terms, total = np.random.default_rng(0).normal(size=50).astype(np.float32), np.zeros(1, np.float32)
    run(
        code,
        total,
        terms,
        grid=25,
        passes_on=Allocation("", 2 << 36, terms.nbytes, 0),
        settings=EmulatorSettings(threads=2),
    )
    assert total[0] == terms.cumsum()[-1] != np.stack([terms[:25], terms[:24:-1]], 1).cumsum()[-1]


@pytest.mark.parametrize("threads", [1, 4])
def test_a_workgroup_sees_its_own_writes_and_those_of_earlier_ones(threads):
    step = "global_load_dword v3, v1, s[8:9] | v_mad_u32_u24 v3, v3, 3, v2 | global_store_dword v1, v3, s[8:9]"
    value, terms, expected = np.zeros(1, np.uint32), np.arange(7, dtype=np.uint32), 0
    run(
        assemble("gfx942", f"{OWN_WORD} | {step} | {step}"),
        value,
        terms,
        grid=7,
        settings=EmulatorSettings(threads=threads),
    )
    for term in terms.repeat(2).tolist():
        expected = 3 * expected + term
    assert value[0] == expected


def test_a_workgroup_may_write_more_than_its_log_holds():
    loop = "v_lshlrev_b32 v1, 2, v0 | s_movk_i32 s4, 5000 | again: | global_atomic_add_f32 v1, v2, s[8:9]"
    code = assemble(
        "gfx942", f"v_mov_b32 v2, 1.0 | {loop} | s_addk_i32 s4, -1 | s_cmp_lg_u32 s4, 0 | s_cbranch_scc1 again"
    )
    totals = np.zeros(64, np.float32)
    run(code, totals, grid=3, settings=EmulatorSettings(threads=2))
    assert totals.tolist() == [15000] * 64


@pytest.mark.parametrize(("arch", "returns"), [("gfx942", "sc0"), ("gfx90a", "glc")])
def test_a_returning_atomic_hands_out_tickets_in_order(arch, returns):
    take = f"v_mov_b32 v1, 0 | v_mov_b32 v2, 1 | global_atomic_add v3, v1, v2, s[8:9] {returns}"
    keep = "v_lshl_or_b32 v1, s2, 6, v0 | v_lshlrev_b32 v1, 2, v1 | global_store_dword v1, v3, s[10:11]"
    code = assemble(arch, f"{take} | {keep}")
    counter, tickets = np.zeros(1, np.uint32), np.zeros(320, np.uint32)
    run(code, counter, tickets, grid=5, settings=EmulatorSettings(threads=2))
    assert (counter[0], tickets.tolist()) == (320, list(range(320)))


def test_one_workgroup_of_a_huge_grid_runs_alone():
    code = assemble("gfx1201", "v_mov_b32 v1, 0 | v_mov_b32 v2, ttmp9 | global_store_b32 v1, v2, s[8:9]")
    out = np.zeros(1, np.uint32)
    assert run(code, out, grid=2**31, workgroups=[(2**31 - 1, 0, 0)]).instructions == 6
    assert out[0] == 2**31 - 1
    with pytest.raises(BadInput, match="no workgroup"):
        run(code, out, grid=4, workgroups=[(4, 0, 0)])


def test_stray_accesses_touch_simulated_memory_only():
    straddle = "global_load_dword v2, v1, s[8:9] offset:2 | global_store_dword v1, v2, s[8:9] offset:-4000"
    back = "global_load_dword v3, v1, s[8:9] offset:-4000 | global_store_dword v1, v3, s[10:11]"
    source, out = np.array([0x11223344], np.uint32), np.zeros(1, np.uint32)
    run(assemble("gfx942", f"v_mov_b32 v1, 0 | {straddle} | {back}"), source, out, fill=0xAB)
    assert out[0] == 0xABAB1122


def test_watching_collects_inputs_and_results():
    code = assemble("gfx942", "v_cvt_f32_u32 v1, v0 | s_mov_b64 exec, 12 | s_waitcnt vmcnt(0) | v_exp_f32 v1, -v1")
    samples = run(code, settings=EmulatorSettings(watch="v_exp_f32|s_waitcnt")).samples
    assert (values_of(samples).tolist(), values_of(samples, 0).tolist()) == ([-2, -3], [0.25, 0.125])


@pytest.mark.parametrize(
    ("arch", "body", "error", "words"),
    [
        ("gfx942", "v_cubeid_f32 v1, v0, v0, v0", UnknownInstruction, r"0x\w+: v_cubeid_f32 v1, v0.*the opcode"),
        ("gfx1100", "ds_load_b32 v1, v0 gds", UnknownInstruction, "the modifier gds"),
        ("gfx942", ".long 0xffffffff", UnknownInstruction, "0xffffffff"),
        ("gfx942", "s_setreg_imm32_b32 hwreg(HW_REG_MODE, 0, 2), 3", UnknownInstruction, "rounding"),
        ("gfx942", "s_branch 1000", UnknownInstruction, "not the start of an instruction"),
        ("gfx942", "s_setpc_b64 s[8:9]", KernelFault, "no instruction"),
        ("gfx942", "scratch_store_dword off, v0, off offset:64", KernelFault, "scratch"),
        ("gfx942", "global_atomic_add_f32 v0, v0, s[8:9]", KernelFault, "not aligned"),
        ("gfx942", "global_load_dword v0, v[2:3], off", KernelFault, "0x7fff7fff7fff7fff"),
        ("gfx942", "s_trap 2", KernelFault, "as a failed assertion"),
        ("gfx942", "s_branch -1", EndlessLoop, "100000 instructions.*s_branch"),
        ("gfx90a", "v_mfma_f32_32x32x2bf16 v[0:31], v0, v2, 0", UnknownInstruction, "the opcode"),
        ("gfx1100", f"v_mov_b32 v15, v0 | {WMMA}", UnknownInstruction, "v_wmma.*other operands in lanes 16 to 31"),
        ("gfx1100", f"v_writelane_b32 v16, 0, 31 | {WMMA}", UnknownInstruction, "other operands in lanes 16 to 31"),
        ("gfx1201", "s_barrier_wait -1", Deadlock, "never completes.*s_barrier_wait"),
    ],
)
def test_a_failure_is_named(arch, body, error, words):
    with pytest.raises(error, match=words):
        run(assemble(arch, body), np.zeros(64), grid=3, settings=EmulatorSettings(max_instructions=100_000, threads=2))


def test_every_missing_instruction_is_listed_before_the_launch_starts():
    store = "v_mov_b32 v1, 0 | v_mov_b32 v2, 7 | global_store_dword v1, v2, s[8:9]"
    unknown = "s_cbranch_execnz 2 | ds_append v1 | v_cubeid_f32 v1, v0, v0, v0 | v_cubeid_f32 v2, v0, v0, v0"
    out = np.zeros(1, np.uint32)
    with pytest.raises(UnknownInstruction, match=r"(?s)not started.*ds_append.*v_cubeid_f32.*\(2 places\)"):
        run(assemble("gfx942", f"{store} | {unknown}"), out)
    assert out[0] == 0


def test_a_wrong_target_or_launch_is_refused(monkeypatch):
    code = assemble("gfx942", "s_nop 0")
    with pytest.raises(NotModelled, match="not for gfx908"):
        run(dataclasses.replace(code, arch="gfx908"), threads=64)
    with pytest.raises(BadInput, match="threads"):
        run(code, threads=2048)
    with pytest.raises(BadInput, match="LDS"):
        run(code, dynamic_lds=2**17)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(Unavailable, match="llvm-objdump 22"):
        run(CodeObject.load(compile_kernel('extern "C" __global__ void empty() {}', "gfx1250")))


def test_a_damaged_file_is_refused_or_runs():
    image, rng = assemble("gfx942", "s_nop 0").image, np.random.default_rng(0)
    for damaged in (
        b"",
        b"not an ELF file",
        image[:40],
        image[:700],
        image[:-100],
        image[:18] + b"\x3e\0" + image[20:],
    ):
        with pytest.raises(BadInput, match="code object"):
            CodeObject.load(damaged)
    for _ in range(200):
        changed = np.frombuffer(image, np.uint8).copy()
        changed[rng.integers(0, len(image), 4)] = rng.integers(0, 256, 4)
        with contextlib.suppress(BadInput):
            assert CodeObject.load(changed.tobytes()).text.size <= len(image)
    with pytest.raises(FmhaError, match="no kernel other"):
        CodeObject.load(image).kernel("other")
