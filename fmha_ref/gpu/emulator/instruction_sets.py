"""How the emulated instruction sets differ, beyond what a GPU's record in `arith/gpus.py` says.

Instructions are known by their gfx9 names, as gfx942 spells them. Other instruction sets have a table that renames
theirs.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Literal

from fmha_ref.arith.gpus import GPUS, Gpu
from fmha_ref.gpu.code_object import KernelDescriptor
from fmha_ref.gpu.emulator.state import (
    ASYNC_LOADS,
    ASYNC_STORES,
    LDS_ACCESSES,
    SCALAR_LOADS,
    TENSORS,
    VECTOR_LOADS,
    VECTOR_STORES,
)
from fmha_ref.problem.errors import NotModelled


@dataclass(frozen=True, kw_only=True, eq=False)
class InstructionSet:
    """The details of encodings and of a wave's start that only the emulator needs."""

    descriptor: Literal["gfx9", "gfx11", "gfx1250"]  # the format of a buffer descriptor
    counters: Mapping[str, tuple[int, ...]]  # the queues that each wait counter covers
    bypasses_caches: str  # a regular expression of the modifiers with which an access is seen by other workgroups
    largest_lgkmcnt: int = 15
    simd_registers: int = 512  # how many vector registers the waves of one SIMD share
    register_granule: int = 8  # of the count in a kernel's descriptor
    store_queue: int = VECTOR_LOADS  # that of stores, and of atomics that return nothing
    loads_write_in_order: bool = True  # a vector load may overwrite the destination of one that is outstanding
    scratch_by_buffer: bool = False  # scratch memory is reached through a buffer descriptor
    d16_keeps_other_half: bool = False  # with ECC on registers, as on CDNA, a load of one half clears the other
    fp8_casts: Literal["fnuz", "ocp", "rdna"] | None = None  # rdna is ocp with a negative NaN
    lds_granule: int = 512  # LDS is allocated in multiples of this many bytes
    lds_pointer_bits: int = 16  # of M0, in a load to LDS
    ids_in_ttmp: bool = False  # workgroup ids are in ttmp7 and ttmp9, not after the user SGPRs
    keeps_high_half: bool = False  # a 16-bit result leaves the rest of its register
    packed_scalar_is_one_word: bool = False  # packed float32 reads the first SGPR of a pair for both halves
    signed_lane_offset: bool = False  # of a global access with a scalar base
    max_sets_scc_if_equal: bool = False
    wmma_repeats_operands: bool = False  # each half wave holds all of A and B, and they take turns at the rows of C
    preload_prologue: bool = True  # a kernel with preloaded arguments starts 256 bytes after its entry
    needs_objdump: bool = False  # the LLVM that pip installs cannot decode it
    renames: Mapping[str, str] = field(default_factory=dict)  # regular expressions, applied in order


_WIDTHS = {
    "u8": "ubyte", "i8": "sbyte", "b8": "byte", "u16": "ushort", "i16": "sshort", "b16": "short", "b32": "dword",
    "b64": "dwordx2", "b96": "dwordx3", "b128": "dwordx4", "b256": "dwordx8", "b512": "dwordx16",
    "d16_b16": "short_d16", "d16_hi_b16": "short_d16_hi", "d16_u8": "ubyte_d16", "d16_hi_u8": "ubyte_d16_hi",
    "d16_i8": "sbyte_d16", "d16_hi_i8": "sbyte_d16_hi", "d16_hi_b8": "byte_d16_hi",
}  # fmt: skip
_GFX90A = {
    r"^(v_mfma_\w+_(?:32x32x4|16x16x4|4x4x4))(f16|i8|bf16(?=_1k))(?:_1k)?$": r"\1_Nb_\2",
    r"^(v_mfma_f\d\d_(?:\d+x\d+x1|4x4x4))(f32|f64)$": r"\1_Nb_\2",
    r"^(v_mfma_\w+_\d+x\d+x\d+)(f16|f32|f64|i8|bf16(?=_1k))(?:_1k)?$": r"\1_\2",
}
_RDNA = {
    r"_add_co_ci_u32": "_addc_co_u32",
    r"_sub(rev)?_co_ci_u32": r"_subb\1_co_u32",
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
    r"^s_swap_pc_i64": "s_swappc_b64",
    r"^s_cls_i32$": "s_flbit_i32",
    r"^s_cls_i32_i64": "s_flbit_i32_i64",
    r"^v_cls_i32": "v_ffbh_i32",
    r"_dx9_zero_": "_legacy_",
    r"^ds_storexchg": "ds_wrxchg",
    r"^ds_load": "ds_read",
    r"^ds_store": "ds_write",
    r"_2addr_stride64": "2st64",
    r"_2addr": "2",
    r"_atomic_(min|max)_u": r"_atomic_u\1_u",
    r"_atomic_(min|max)_i": r"_atomic_s\1_u",
    r"(_atomic_\w+)_[ub]32": r"\1",
    r"(_atomic_\w+)_[ub]64": r"\1_x2",
    **{
        rf"^((?:s|s_buffer|buffer|global|flat|scratch)_(?:load|store))_{new}$": rf"\1_{old}"
        for new, old in _WIDTHS.items()
    },
}

_GFX9_COUNTERS = {"vmcnt": (VECTOR_LOADS,), "lgkmcnt": (LDS_ACCESSES, SCALAR_LOADS)}
_GFX12_COUNTERS = {
    "loadcnt": (VECTOR_LOADS,),
    "storecnt": (VECTOR_STORES,),
    "dscnt": (LDS_ACCESSES,),
    "kmcnt": (SCALAR_LOADS,),
    "asynccnt": (ASYNC_LOADS, ASYNC_STORES),
    "tensorcnt": (TENSORS,),
}

_CDNA3 = InstructionSet(descriptor="gfx9", counters=_GFX9_COUNTERS, bypasses_caches="sc1|glc", fp8_casts="fnuz")
_RDNA3 = InstructionSet(
    descriptor="gfx11",
    counters=_GFX9_COUNTERS | {"vscnt": (VECTOR_STORES,)},
    bypasses_caches="glc",
    largest_lgkmcnt=63,
    simd_registers=1536,
    store_queue=VECTOR_STORES,
    d16_keeps_other_half=True,
    keeps_high_half=True,
    max_sets_scc_if_equal=True,
    wmma_repeats_operands=True,
    renames=_RDNA,
)
_RDNA4 = replace(
    _RDNA3,
    counters=_GFX12_COUNTERS,
    bypasses_caches="SCOPE_(DEV|SYS)",
    loads_write_in_order=False,
    fp8_casts="rdna",
    ids_in_ttmp=True,
    wmma_repeats_operands=False,
)
INSTRUCTION_SETS = {
    "CDNA2": replace(_CDNA3, fp8_casts=None, scratch_by_buffer=True, renames=_GFX90A),
    "CDNA3": _CDNA3,
    "CDNA4": replace(_CDNA3, fp8_casts="ocp", lds_granule=1280, lds_pointer_bits=18),
    "RDNA3": _RDNA3,
    "RDNA4": _RDNA4,
    "GFX1250": replace(
        _RDNA4,
        descriptor="gfx1250",
        simd_registers=1024,
        register_granule=16,
        loads_write_in_order=True,
        fp8_casts="ocp",
        lds_granule=1024,
        packed_scalar_is_one_word=True,
        signed_lane_offset=True,
        preload_prologue=False,
        needs_objdump=True,
    ),
}
EMULATED = tuple(name for name, gpu in GPUS.items() if gpu.instruction_set in INSTRUCTION_SETS)


def emulated_gpu(arch: str) -> Gpu:
    """The record of a GPU whose code the emulator runs. Raises NotModelled for another."""
    if arch not in EMULATED:
        raise NotModelled(f"the emulator runs code for {', '.join(EMULATED)}, not for {arch}")
    return GPUS[arch]


def vector_registers(gpu: Gpu, descriptor: KernelDescriptor) -> int:
    """How many a kernel asks for, in each wave."""
    return ((descriptor.rsrc1 & 63) + 1) * isa_of(gpu).register_granule


def isa_of(gpu: Gpu) -> InstructionSet:
    """The instruction set of an emulated GPU."""
    return INSTRUCTION_SETS[gpu.instruction_set]


@cache
def gfx9_name(gpu: Gpu, mnemonic: str) -> str:
    """What gfx9 calls this instruction, without the suffix that names the encoding."""
    name = re.sub(r"(_e32|_e64|_dpp|_sdwa)+$", "", mnemonic)
    for pattern, replacement in isa_of(gpu).renames.items():
        name = re.sub(pattern, replacement, name)
    return name
