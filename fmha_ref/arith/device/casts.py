"""`casts.py` on a GPU. A format of at most 8 bits is held as bytes."""

import torch
from numpy import int32

from fmha_ref.arith import cast_lanes
from fmha_ref.arith.cast_lanes import TracedRule
from fmha_ref.arith.casts import Cast, code_values
from fmha_ref.arith.device.lanewise import lanewise
from fmha_ref.arith.device.launch import constant, empty
from fmha_ref.arith.device.source import Strided
from fmha_ref.arith.formats import BF16, FP16, FP32, Format
from fmha_ref.arith.vector import Vec

TORCH_TYPES = {FP32: torch.float32, BF16: torch.bfloat16, FP16: torch.float16}


def round_to(cast: Cast, x: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """`Cast.round`."""
    rounding = cast_lanes.round_bf16 if cast.format.min_exponent == -126 else cast_lanes.round_narrow
    return lanewise(rounding, out, x, cast.rule)


def encode(cast: Cast, x: torch.Tensor) -> torch.Tensor:
    """`Cast.encode`, to a format of at most 16 bits."""
    codes = empty(*x.shape, dtype=TORCH_TYPES.get(cast.format, torch.uint8))
    lanewise(code_of, as_codes(codes), x, cast.rule, cast.format == BF16)
    return codes


def code_of(x: Vec, rule: TracedRule, is_bf16: bool) -> Vec:
    """The code of each lane, in a format of at most 16 bits."""
    if is_bf16:
        return cast_lanes.round_bf16(x, rule).view(int32) >> 16
    return cast_lanes.code_narrow(cast_lanes.round_narrow(x, rule), rule)


def widen(form: Format, codes: torch.Tensor) -> torch.Tensor:
    """`casts.widen`, from a format of at most 16 bits."""
    if form.bits == 16:
        return lanewise(value_of, empty(*codes.shape), as_codes(codes), form)
    return lanewise(_looked_up, empty(*codes.shape), codes, constant(code_values(form)))


def value_of(x: Vec, form: Format) -> Vec:
    """The float32 value of each lane's 16-bit code. A float32 stays as it is."""
    if form.bits == 32:
        return x
    return (cast_lanes.widen_fp16 if form == FP16 else cast_lanes.widen_bf16)(x.to(int32))


def _looked_up(code: Vec, values: Strided) -> Vec:
    return values.base[code.to(int32)]


def as_codes(x: torch.Tensor) -> torch.Tensor:
    """A tensor as kernels take it: one of 16 bits as int16, and any other as it is."""
    return x.view(torch.int16) if x.itemsize == 2 else x
