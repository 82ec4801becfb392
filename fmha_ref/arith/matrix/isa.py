"""What the host's vector unit offers, and the few operations that gain from its own instructions.

Each has a portable form with the same result, which a GPU takes too.
"""

import numpy as np
from llvmlite import ir
from numba import config
from numba.core.codegen import get_host_cpu_features

from fmha_ref.arith.vector import Array, Vec, minimum, where

# numba keys its disk cache by these same two settings.
_FEATURES = set((get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(","))
AVX512 = {"+avx512f", "+avx512bw", "+avx512dq"} <= _FEATURES
AVX2 = "+avx2" in _FEATURES or (config.CPU_NAME == "haswell" and "-avx2" not in _FEATURES)
NAME = "AVX-512" if AVX512 else "AVX2" if AVX2 else "portable"
LANES = 16 if AVX512 else 8

_DOWN, _TOWARD_ZERO = 9, 11  # AVX-512's embedded rounding modes


def _scalar(like: Vec, number: int, dtype: type) -> Vec:
    return like.constant(number, dtype, 1)


def _opaque(x: Vec) -> Vec:
    """Hide a constant from LLVM, which would rewrite one masked operation on it as three."""
    kind = x.value.type
    nothing = ir.InlineAsm(ir.FunctionType(kind, [kind]), "", "=v,0")
    return x.holding(x.builder.call(nothing, [x.value], attrs=("readnone", "nounwind")))


def align_stack(builder: ir.IRBuilder) -> None:
    """LLVM spills vectors unaligned unless the frame is aligned, and a spill across two pages halves a loop's speed."""
    slot = Array.on_stack(builder, 1, np.int32).pointer
    builder.asm(ir.FunctionType(ir.VoidType(), [slot.type]), "", "r", [slot], side_effect=True)


def floor_to_int(x: Vec) -> Vec:
    """float32 to int32, rounded toward minus infinity."""
    if not (AVX512 and x.on_host):
        return x.generic("floor").to(np.int32)
    rest = x.constant(0, np.int32), _scalar(x, -1, np.int16), _scalar(x, _DOWN, np.int32)
    return x.call("llvm.x86.avx512.mask.cvtps2dq.512", *rest, dtype=np.int32)


def to_float_toward_zero(n: Vec) -> Vec:
    """int32 to float32, rounded toward zero."""
    if AVX512 and n.on_host:
        mode = _scalar(n, _TOWARD_ZERO, np.int32)
        return n.call("llvm.x86.avx512.sitofp.round.v16f32.v16i32", mode, dtype=np.float32)
    # With the 25th significant bit cleared, rounding to nearest is rounding toward zero.
    size = abs(n)
    return ((size & ~(size >> 24)).to(np.float32).view(np.int32) | (n & -(2**31))).view(np.float32)


def _shift(kind: str, n: Vec, count: Vec) -> Vec:
    return n.call(f"llvm.x86.avx512.{kind}.d.512" if AVX512 else f"llvm.x86.avx2.{kind}.d.256", count)


def shift_down(n: Vec, count: Vec) -> Vec:
    """floor(n / 2^count) of an int32, for any count from 0 up."""
    return _shift("psrav", n, count) if AVX2 and n.on_host else n >> minimum(count, 31)


def shifted_out(n: Vec, count: Vec) -> Vec:
    """The bits that `shift_down` drops, as a 32-bit fraction. Unspecified for a count above 31."""
    if "+avx512vbmi2" in _FEATURES or not (AVX2 and n.on_host):
        return n.generic("fshr", 0, count).view(np.uint32)
    return _shift("psllv", n, 32 - count).view(np.uint32)


def jam(n: Vec, fraction: Vec) -> Vec:
    """Set bit 0 of n if the fraction below it reaches into the 32 leading bits of |n|, which is below 2^31."""
    size = abs(n).view(np.uint32)
    if AVX512 or not n.on_host:
        one = _opaque(n.constant(1)) if n.on_host else 1
        return where(size < (fraction & ~size), n | one, n)
    half = fraction >> 1
    return n | (((size & ~half) - half) >> 31).view(np.int32)
