"""Block scaling (MX): quantisers, the cast of P inside a kernel, and the layouts in which kernels read scales."""

from fmha_ref.mx.blocks import block_scales, dequantise, pack_e2m1, quantise, scale_values, unpack_e2m1
from fmha_ref.mx.layouts import from_device, scale_offset, to_device
from fmha_ref.mx.p_cast import CastCounts, cast_blocks

__all__ = [
    "CastCounts",
    "block_scales",
    "cast_blocks",
    "dequantise",
    "from_device",
    "pack_e2m1",
    "quantise",
    "scale_offset",
    "scale_values",
    "to_device",
    "unpack_e2m1",
]
