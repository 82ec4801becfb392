"""How the emulated GPUs differ. Instructions are known by their gfx9 names; later targets have a table of renames."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache

from fmha_ref.problem.errors import NotModelled


@dataclass(frozen=True, eq=False)
class Target:
    arch: str
    wave_size: int
    lds_bytes: int
    lds_granule: int
    descriptor: str  # the format of a buffer descriptor: gfx9, gfx12 or gfx1250
    float8: str  # fnuz; ocp; or rdna, which is ocp with a negative NaN
    core: str  # the matrix core for 16-bit operands
    narrow_core: str  # and for narrower ones
    lds_pointer_bits: int = 16  # of M0, in a load to LDS
    ids_in_ttmp: bool = False  # workgroup ids are in ttmp7 and ttmp9, not after the user SGPRs
    keeps_high_half: bool = False  # a 16-bit result leaves the rest of its register
    packed_scalar_is_one_word: bool = False  # packed float32 reads the first SGPR of a pair for both halves
    signed_lane_offset: bool = False  # of a global access with a scalar base
    max_sets_scc_if_equal: bool = False
    preload_prologue: bool = True  # a kernel with preloaded arguments starts 256 bytes after its entry
    needs_objdump: bool = False
    renames: Mapping[str, str] = field(default_factory=dict)


_WIDTHS = {
    "u8": "ubyte", "i8": "sbyte", "b8": "byte", "u16": "ushort", "i16": "sshort", "b16": "short", "b32": "dword",
    "b64": "dwordx2", "b96": "dwordx3", "b128": "dwordx4", "b256": "dwordx8", "b512": "dwordx16",
    "d16_b16": "short_d16", "d16_hi_b16": "short_d16_hi", "d16_u8": "ubyte_d16", "d16_hi_u8": "ubyte_d16_hi",
    "d16_hi_b8": "byte_d16_hi",
}  # fmt: skip
_GFX12 = {
    r"^s_(add|sub)_co_ci_u32": r"s_\1_with_carry",
    r"^v_(add|sub|subrev)_co_ci_u32": r"v_\1_with_carry",
    r"^(.)_add_with_carry": r"\1_addc_co_u32",
    r"^(.)_sub(rev)?_with_carry": r"\1_subb\2_co_u32",
    r"^(s_\w+|v_mad)_co_": r"\1_",
    r"_nc_|_num_": "_",
    r"_not1_": "n2_",
    r"_not0_": "n1_",
    r"^s_(get|set)_pc_i64": r"s_\1pc_b64",
    r"^s_ctz_i32": "s_ff1_i32",
    r"^s_clz_i32_u": "s_flbit_i32_b",
    r"^v_ctz_i32_b32": "v_ffbl_b32",
    r"^v_clz_i32_u32": "v_ffbh_u32",
    r"^v_cvt_pk_rtz": "v_cvt_pkrtz",
    r"^s_cvt_pk_rtz": "s_cvt_pkrtz",
    r"^ds_load": "ds_read",
    r"^ds_store": "ds_write",
    r"_2addr_stride64": "2st64",
    r"_2addr": "2",
    r"_atomic_(add|sub|and|or|xor|swap|cmpswap)_[ub]32": r"_atomic_\1",
    r"_atomic_(min|max)_u32": r"_atomic_u\1",
    r"_atomic_(min|max)_i32": r"_atomic_s\1",
    **{rf"^((?:s|buffer|global|flat|scratch)_(?:load|store))_{new}$": rf"\1_{old}" for new, old in _WIDTHS.items()},
}

_GFX942 = Target("gfx942", 64, 64 << 10, 512, "gfx9", "fnuz", "cdna3", "cdna3_fp8")
_GFX1201 = Target(
    "gfx1201", 32, 64 << 10, 512, "gfx12", "rdna", "rdna4", "rdna4_fp8",
    ids_in_ttmp=True, keeps_high_half=True, max_sets_scc_if_equal=True, renames=_GFX12,
)  # fmt: skip
TARGETS = {
    target.arch: target
    for target in (
        _GFX942,
        replace(
            _GFX942, arch="gfx950", lds_bytes=160 << 10, lds_granule=1280, float8="ocp", narrow_core="cdna4_narrow",
            lds_pointer_bits=18,
        ),
        _GFX1201,
        replace(
            _GFX1201, arch="gfx1250", lds_bytes=320 << 10, lds_granule=1024, descriptor="gfx1250", float8="ocp",
            core="cdna3", narrow_core="cdna4_narrow", packed_scalar_is_one_word=True, signed_lane_offset=True,
            preload_prologue=False, needs_objdump=True,
        ),
    )
}  # fmt: skip


def target_of(arch: str) -> Target:
    if arch not in TARGETS:
        raise NotModelled(f"the emulator runs code for {', '.join(TARGETS)}, not for {arch}")
    return TARGETS[arch]


@cache
def gfx9_name(target: Target, mnemonic: str) -> str:
    """Without the suffix that names the encoding."""
    name = re.sub(r"(_e32|_e64|_dpp|_sdwa)+$", "", mnemonic)
    for pattern, replacement in target.renames.items():
        name = re.sub(pattern, replacement, name)
    return name
