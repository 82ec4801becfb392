"""Instructions and modifiers that a compiler cannot be made to emit, against the ISA manuals' words."""

import re

import ml_dtypes
import numpy as np
import pytest

from fmha_ref.arith.arrays import fma_array
from fmha_ref.arith.formats import format_of
from fmha_ref.arith.gpus import GPUS
from fmha_ref.arith.matrix.cores import CORES
from fmha_ref.arith.matrix.gemm import Gemm
from fmha_ref.arith.special import FUNCTIONS
from fmha_ref.gpu.emulator.settings import EmulatorSettings
from fmha_ref.gpu.emulator.state import POISON
from tests.gpu.emulator_support import assemble, on_registers, run
from tests.support import assert_same_bits

pytestmark = pytest.mark.kernels
LANE, HALF = np.arange(64), np.arange(32)


def word(x):
    return np.asarray(x, np.float32).view(np.uint32)


CASES = [  # target, instructions, v8 on, v64 on
    ("gfx942", "s_nop 0", [], [POISON]),
    ("gfx942", "s_mov_b64 s[12:13], s[8:9] | s_mov_b32 s14, 12 | s_mov_b32 s15, 0x20000 | "
     "s_buffer_load_dwordx2 s[4:5], s[12:15], 8 | v_mov_b32 v64, s4 | v_mov_b32 v65, s5", [LANE + 5], [7, 0]),
    ("gfx942", "s_set_gpr_idx_on 1, gpr_idx(SRC0,DST) | v_add_u32 v63, v8, v8 | s_set_gpr_idx_off", [2, 30], [32]),
    ("gfx1201", "s_mov_b32 m0, 1 | v_movrels_b32 v64, v8 | v_movreld_b32 v64, v8", [2, 30], [30, 2]),
    ("gfx942", "v_add_f32 v64, v8, v8 mul:4 | v_add_f32 v65, v8, v8 clamp div:2", [word(3)], [word(24), word(1)]),
    ("gfx942", "v_mov_b32 v1, 0 | ds_write_b32 v1, v8 | ds_read_u16_d16_hi v64, v1", [0x1234], [0x12340000]),
    ("gfx1201", "v_mov_b32 v1, 0 | ds_store_b32 v1, v8 | ds_load_u16_d16_hi v64, v1", [0x1234], [0x12347FFF]),
    ("gfx942", "v_cvt_f16_f32 v64, v8 | s_setreg_imm32_b32 hwreg(HW_REG_MODE, 23, 1), 1 | v_cvt_f16_f32 v65, v8",
     [word(1e6)], [0x7C00, 0x7BFF]),
    ("gfx1250", "v_fma_mix_f32_bf16 v64, v8, 2.0, v9 op_sel:[0,1,0] op_sel_hi:[1,1,0]", [0x4040, word(1)], [word(7)]),
    ("gfx950", "v_cvt_scalef32_pk_f32_fp8 v[64:65], v8, 4.0 op_sel:[1,0,0]", [0xC0380000], [word(4), word(-8)]),
    ("gfx942", "v_mov_b32_dpp v64, v8 quad_perm:[1,1,3,0] row_mask:0xf bank_mask:0xf", [LANE],
     [LANE // 4 * 4 + np.tile([1, 1, 3, 0], 16)]),
    ("gfx942", "v_add_u32_dpp v64, v8, v8 row_shr:1 row_mask:0x5 bank_mask:0xf", [LANE],
     [np.where((LANE % 16 > 0) & (LANE // 16 % 2 == 0), 2 * LANE - 1, POISON)]),
    ("gfx942", "v_mov_b32_dpp v64, v8 row_shl:4 row_mask:0xf bank_mask:0xf bound_ctrl:1", [LANE],
     [np.where(LANE % 16 < 12, LANE + 4, 0)]),
    ("gfx942", "v_add_u32_sdwa v64, sext(v8), v8 dst_sel:WORD_1 dst_unused:UNUSED_PRESERVE src0_sel:BYTE_1 "
     "src1_sel:WORD_1", [0x0005FE00], [0x00037FFF]),
    ("gfx942", "v_pk_fma_f32 v[64:65], v[8:9], v[8:9], 1.0 op_sel:[1,0,0] op_sel_hi:[0,0,0] neg_hi:[1,0,0]",
     [word(2), word(3)], [word(7), word(-3)]),
    ("gfx942", "s_mov_b64 exec, 6 | v_readfirstlane_b32 s4, v8 | v_mov_b32 v64, s4", [LANE + 9],
     [np.where(np.isin(LANE, (1, 2)), 10, POISON)]),
    ("gfx942", "v_mul_f32 v64, 0.5, v8 | s_setreg_imm32_b32 hwreg(HW_REG_MODE, 4, 2), 3 | v_mul_f32 v65, 0.5, v8",
     [0x80800000], [0x80000000, 0x80400000]),
    ("gfx942", "v_max_f32 v64, v8, v9 | v_max_f32 v65, v10, v8", [0x80000000, 0, 0x7FC00000], [0, 0x80000000]),
    ("gfx942", "ds_permute_b32 v64, v8, v9 | ds_bpermute_b32 v65, v8, v9", [4 * (LANE + 1), LANE],
     [(LANE - 1) % 64, (LANE + 1) % 64]),
    ("gfx942", "v_mbcnt_lo_u32_b32 v64, -1, 0 | v_mbcnt_hi_u32_b32 v64, -1, v64", [], [LANE]),
    ("gfx942", "v_cvt_pk_fp8_f32 v64, v8, v9", [word(1), word(448)], [0x7FFF8040]),
    ("gfx942", "s_getpc_b64 s[4:5] | s_add_u32 s4, s4, 12 | s_setpc_b64 s[4:5] | s_endpgm | v_mov_b32 v64, 5", [], [5]),
    ("gfx90a", "v_mad_f32 v64, v8, v8, -1.0 | v_mov_b32 v65, -1.0 | v_mac_f32 v65, v8, v8 | "
     "v_fma_f32 v66, v8, v8, -1.0",
     [word(1 + 2**-12)], [word(2**-11), word(2**-11), word(2**-11 + 2**-24)]),
    ("gfx90a", "s_setreg_imm32_b32 hwreg(HW_REG_MODE, 4, 2), 3 | v_madak_f32 v64, v8, v9, 0 | "
     "v_madmk_f32 v65, v9, 0x40400000, v9", [0x800000, word(0.5)], [0, word(2)]),
    ("gfx1100", "v_add_nc_u16 v64, v8, 2", [0x1FFFF], [0x7FFF0001]),
    ("gfx1151", "s_mov_b32 s4, 2.0 | s_mul_f32 s4, s4, 4.0 | v_mov_b32 v64, s4", [], [word(8)]),
    ("gfx950", "v_cvt_pk_fp8_f32 v64, v8, v9 op_sel:[0,0,1]", [word(1), word(448)], [0x7E387FFF]),
    ("gfx950", "s_mov_b64 s[4:5], src_shared_base | s_mov_b32 s4, 0x4300 | s_cmp_lg_u64 s[4:5], 0 | "
     "s_cselect_b32 s4, s4, -1 | v_mov_b32 v64, s4 | v_mov_b32 v65, s5", [], [0x4300, 0x10000]),
    ("gfx950", "v_bitop3_b32 v64, v8, v9, v10 bitop3:0x9d", [0xF0, 0xCC, 0xAA], [0xFFFFFF9D]),
    ("gfx950", "v_permlane32_swap_b32 v8, v9 | v_mov_b64 v[64:65], v[8:9]", [LANE, LANE + 100],
     [np.r_[HALF, HALF + 100], np.r_[HALF + 32, HALF + 132]]),
    ("gfx950", "ds_write_b64 v8, v[10:11] | ds_read_b64_tr_b16 v[64:65], v8",
     [8 * LANE, 0, *(4 * LANE + e | 4 * LANE + e + 1 << 16 for e in (0, 2))],
     [(LANE // 16 * 64 + LANE % 16 + 16 * e) * 0x10001 + (16 << 16) for e in (0, 2)]),
    ("gfx1201", "v_dual_mov_b32 v8, v9 :: v_dual_mov_b32 v9, v8 | v_mov_b32 v64, v8 | v_mov_b32 v65, v9",
     [1, 2], [2, 1]),
    ("gfx1201", "s_mov_b32 vcc_lo, 0 | s_mov_b32 vcc_hi, 1 | s_cbranch_vccz 1 | v_mov_b32 v64, 1", [], [POISON]),
    ("gfx1201", "v_add_nc_u16 v64, v8, 2", [0x1FFFF], [0x7FFF0001]),
    ("gfx1250", # v_pk_mul_f32 v[64:65], v[8:9], s[4:5], which LLVM refuses to assemble for this very reason
     "s_mov_b32 s4, 2.0 | s_mov_b32 s5, 4.0 | .long 0xcc284040, 0x18000908", [word(1), word(3)], [word(2), word(6)]),
    ("gfx1250", "s_set_vgpr_msb 0xc0 | v_mov_b32 v8, 7 | s_set_vgpr_msb 0x0c | v_add_nc_u32 v64, v8, v8 | "
     "s_set_vgpr_msb 0", [HALF], [HALF + 7]),
    ("gfx1250", "s_mov_b32 s4, 0x76543210 | s_mov_b32 s5, 0xfedcba98 | v_permlanex16_b32 v64, v8, s4, s5", [HALF],
     [HALF ^ 16]),
    ("gfx942", "v_min_i16 v64, v8, v9", [0x1234FFFE, 3], [0xFFFE]),
    ("gfx1250", "v_sub_nc_u64 v[64:65], v[8:9], v[10:11]", [1, 0, 2, 1], [0xFFFFFFFF, 0xFFFFFFFE]),
    ("gfx1201", "s_mov_b32 vcc_lo, -1 | v_subrev_co_ci_u32 v64, vcc_lo, v8, v9, vcc_lo", [2, 7], [4]),
    ("gfx1250", "v_cvt_pk_bf16_f32 v64, v8, v9", [0x3F808000, 0x3F818000], [0x3F823F80]),
    ("gfx1250", "ds_store_b128 v8, v[10:13] | ds_load_tr16_b128 v[64:67], v8",
     [16 * HALF, 0, *(8 * HALF + e | 8 * HALF + e + 1 << 16 for e in range(0, 8, 2))],
     [(HALF // 8 * 64 + HALF % 8 + 8 * e) * 0x10001 + (8 << 16) for e in range(0, 8, 2)]),
]  # fmt: skip


@pytest.mark.parametrize(("arch", "body", "inputs", "expected"), CASES, ids=[f"{c[0]} {c[1][:40]}" for c in CASES])
def test_instruction(arch, body, inputs, expected):
    got = on_registers(arch, body, inputs, len(expected), lds=1024)
    assert got.tolist() == [np.broadcast_to(row, got.shape[1]).tolist() for row in expected]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_special_functions_can_be_swapped(name):
    x, functions = np.linspace(0.01, 9, 64, dtype=np.float32), FUNCTIONS[name]
    body = "v_exp_f32 v64, -v8 | v_log_f32 v65, v8 | v_rcp_f32 v66, v8"
    got = on_registers("gfx942", body, [word(x)], 3, EmulatorSettings(functions=name)).view(np.float32)
    assert_same_bits(got, np.stack([functions.exp2(-x), functions.log2(x), functions.rcp(x)]))


BF16, E4M3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
MATRICES = [  # target, mnemonic, type, and the k of element e in lane group g
    ("gfx942", "v_mfma_f32_32x32x8_bf16", BF16, lambda g, e: 4 * g + e),
    ("gfx942", "v_mfma_f32_16x16x16_f16", np.float16, lambda g, e: 4 * g + e),
    ("gfx942", "v_mfma_f32_32x32x16_fp8_fp8", ml_dtypes.float8_e4m3fnuz, lambda g, e: 8 * g + e),
    ("gfx90a", "v_mfma_f32_32x32x8bf16_1k", BF16, lambda g, e: 4 * g + e),
    ("gfx1100", "v_wmma_f32_16x16x16_f16", np.float16, lambda g, e: 0 * g + e),
    ("gfx950", "v_mfma_f32_16x16x32_bf16", BF16, lambda g, e: 8 * g + e),
    ("gfx950", "v_mfma_f32_32x32x64_f8f6f4", E4M3, lambda g, e: 32 * (e // 16) + 16 * g + e % 16),
    ("gfx1201", "v_wmma_f32_16x16x16_bf16", BF16, lambda g, e: 8 * (e // 4) + 4 * g + e % 4),
    ("gfx1250", "v_wmma_f32_16x16x32_bf16", BF16, lambda g, e: 16 * (e // 8) + 8 * g + e % 8),
    ("gfx1250", "v_wmma_scale_f32_16x16x128_f8f6f4", E4M3, lambda g, e: 32 * (e // 16) + 16 * g + e % 16),
]


def multiply(arch, mnemonic, dtype, k_of, settings=None):
    """The instruction's result on random operands, and those operands."""
    n, depth = map(int, re.search(r"x(\d+)x(\d+)", mnemonic).groups())
    lanes, rng = GPUS[arch].wave_size, np.random.default_rng(0)
    repeated = arch == "gfx1100"  # both half waves hold all of A and B
    a, b = rng.normal(0, 30, (2, n, depth)).astype(dtype)
    c, lane = rng.normal(size=(n, n)).astype(np.float32), np.arange(lanes)
    ks = k_of(lane[:, None] // n, np.arange(depth if repeated else n * depth // lanes))
    left, right = (np.ascontiguousarray(x[lane[:, None] % n, ks]).view(np.uint32).T for x in (a, b))
    r = np.arange(n * n // lanes)[:, None]
    place = (8 * (lane // n) + r if lanes == 32 else 4 * (lane // n) + r % 4 + 8 * (r // 4)), lane % n
    if repeated:
        place = 2 * r + lane // n, lane % n
    scales = rng.integers(120, 134, (2, 16, 4), np.uint8) if "scale" in mnemonic else None
    inputs = [*left, *right, *c[place].view(np.uint32)]
    bounds = np.cumsum([8, len(left), len(right), len(r)])
    operands = [f"v[64:{63 + len(r)}]", *(f"v[{bounds[i]}:{bounds[i + 1] - 1}]" for i in range(3))]
    if scales is not None:
        inputs.append(scales.view(np.uint32).ravel())
        operands += [f"v{bounds[-1]}", f"v{bounds[-1]} matrix_b_scale:MATRIX_SCALE_ROW1"]
    d = np.empty_like(c)
    d[place] = on_registers(arch, f"{mnemonic} {', '.join(operands)}", inputs, len(r), settings).view(np.float32)
    return d, a, b, c, scales


def by_core(core, a, b, c, scales):
    gemm, c = Gemm(CORES[core], format_of(a.dtype)), c.copy()
    left, right = (None, None) if scales is None else (scales[0], scales[1].T)
    gemm.accumulate(c, gemm.left(a.astype(np.float32), left), gemm.right(b.astype(np.float32).T, right))
    return c


@pytest.mark.parametrize(("arch", "mnemonic", "dtype", "k_of"), MATRICES, ids=[f"{m[0]} {m[1]}" for m in MATRICES])
def test_matrix_layout_and_core(arch, mnemonic, dtype, k_of):
    got, *operands = multiply(arch, mnemonic, dtype, k_of)
    core = GPUS[arch].matrix_core if np.dtype(dtype).itemsize == 2 else GPUS[arch].narrow_matrix_core
    assert_same_bits(got, by_core(core, *operands))


def test_the_integer_matrix_instruction_is_exact():
    got, a, b, c, _ = multiply("gfx942", "v_mfma_i32_32x32x16_i8", np.int8, lambda g, e: 8 * g + e)
    assert_same_bits(got.view(np.int32), c.view(np.int32) + a.astype(np.int32) @ b.T)


@pytest.mark.parametrize(("arch", "mnemonic"), [("gfx90a", "32x32x2f32"), ("gfx942", "16x16x4_f32")])
def test_the_float32_matrix_instruction_is_a_chain_of_fmas(arch, mnemonic):
    got, a, b, total, _ = multiply(arch, f"v_mfma_f32_{mnemonic}", np.float32, lambda g, e: g + e)
    for left, right in zip(a.T, b.T, strict=True):
        total = fma_array(*np.broadcast_arrays(left[:, None], right, total))
    assert_same_bits(got, total)


def test_the_matrix_core_can_be_swapped():
    got, *operands = multiply(*MATRICES[0], EmulatorSettings(core="rdna4"))
    assert_same_bits(got, by_core("rdna4", *operands))
    assert np.any(got != by_core("cdna3", *operands))


def descriptor(arch, size):
    """For `size` bytes of the first array, in s[12:15]."""
    if arch == "gfx1250":
        return f"s_mov_b32 s12, s8 | s_or_b32 s13, s9, {size << 25 & 0xFFFFFFFF} | s_mov_b64 s[14:15], {size >> 7}"
    flags = 0x31004000 if arch in ("gfx1100", "gfx1201") else 0x20000
    return f"s_mov_b64 s[12:13], s[8:9] | s_mov_b32 s14, {size} | s_mov_b32 s15, {flags}"


@pytest.mark.parametrize(
    ("arch", "checked", "kept"),
    [("gfx942", True, 38), ("gfx942", False, 42), ("gfx1100", True, 38), ("gfx1201", True, 38), ("gfx1250", True, 37)],
)
def test_a_buffer_bound_stops_single_dwords(arch, checked, kept):
    load = "dwordx4" if arch == "gfx942" else "b128"
    body = f"{descriptor(arch, 168)} | v_lshlrev_b32 v2, 4, v0 | buffer_load_{load} v[64:67], v2, s[12:15], s4 offen"
    data = np.arange(1, 257).reshape(-1, GPUS[arch].wave_size)
    got = on_registers(arch, f"s_mov_b32 s4, 16 | {body}", data, 4, EmulatorSettings(soffset_checked=checked)).T.ravel()
    assert got.tolist() == [n + 5 if n < kept else 0 for n in range(len(got))]


def test_a_load_to_lds_writes_zeros_where_it_is_out_of_range():
    body = "s_mov_b32 m0, 256 | buffer_load_dword v8, s[12:15], 0 offen lds | ds_read_b32 v64, v8 offset:256"
    got = on_registers("gfx942", f"{descriptor('gfx942', 40)} | {body}", [4 * LANE], 1, lds=512)
    assert got[0].tolist() == np.where(LANE < 10, 4 * LANE, 0).tolist()


def test_packed_atomics_round_at_each_add():
    code = assemble("gfx942", "v_mov_b32 v1, 0 | v_mov_b32 v2, 0x40003f80 | global_atomic_pk_add_bf16 v1, v2, s[8:9]")
    total = np.zeros(2, BF16)
    run(code, total, grid=5)
    assert total.tolist() == [256, 512]  # not 320 and 640: from there on, each add is a tie that rounds back


def test_gfx1250_tensor_instructions_pad_and_bound_a_tile():
    def words(first, values):
        return " | ".join(f"s_mov_b32 s{first + n}, {value}" for n, value in enumerate(values))

    # 4-byte elements. A tile of 4 rows by 8, of a tensor of 3 rows by 6, whose rows are 10 apart.
    def group(control):
        return words(16, [2 << 16 | control, 6 << 16, 3 << 16, 8 << 16, 4, 10, 0, 0])

    load = f"{words(12, [1, 0, 's8'])} | s_or_b32 s15, s9, 0x80000000 | {group(1 << 20 | 2 << 22 | 1 << 25)}"
    store = f"s_mov_b32 s14, s10 | s_or_b32 s15, s11, 0x80000000 | {group(0)}"
    body = f"{load} | tensor_load_to_lds s[12:15], s[16:23] | {store} | tensor_store_from_lds s[12:15], s[16:23]"
    source, out = np.arange(1, 41, dtype=np.uint32).reshape(4, 10), np.zeros((4, 10), np.uint32)
    run(assemble("gfx1250", body, lds=256), source, out)
    lds = np.zeros((4, 10), np.uint32)
    lds[:3, :6], lds[:, 8:] = source[:3, :6], POISON  # two words of padding after every eight
    expected = np.zeros_like(out)
    expected[:3, :6] = lds.ravel()[:24].reshape(3, 8)[:, :6]  # a store knows no padding
    assert_same_bits(out, expected)


@pytest.mark.parametrize(("n", "depth"), [(32, 4), (16, 8)])
def test_xf32_equals_an_independent_model(n, depth):
    torch, mmasim = pytest.importorskip("torch"), pytest.importorskip("mmasim.amd.sim")
    name = f"f32_{n}x{n}x{depth}_xf32"
    got, a, b, c, _ = multiply("gfx942", f"v_mfma_{name}", np.float32, lambda g, e: 2 * g + e)
    assert_same_bits(got, mmasim.MFMA("CDNA3", name)(*map(torch.from_numpy, (a, b.T.copy(), c))).numpy())
