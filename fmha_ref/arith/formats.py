"""Number formats, each as one record."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np


@dataclass(frozen=True)
class Format:
    """A floating-point format. `dtype` holds one value an element, even where the format has fewer than 8 bits."""

    name: str
    dtype: np.dtype
    bits: int
    fraction_bits: int
    min_exponent: int  # of the smallest normal number; subnormals and zero have it too
    largest: float


def _format(name: str, scalar: type) -> Format:
    info = ml_dtypes.finfo(scalar)
    return Format(name, np.dtype(scalar), info.bits, info.nmant, info.minexp, float(info.max))


FP32 = _format("fp32", np.float32)
BF16 = _format("bf16", ml_dtypes.bfloat16)
FP16 = _format("fp16", np.float16)
E4M3 = _format("e4m3", ml_dtypes.float8_e4m3fn)  # OCP: no infinity; NaN is 0x7f and 0xff
E5M2 = _format("e5m2", ml_dtypes.float8_e5m2)
E4M3_FNUZ = _format("e4m3fnuz", ml_dtypes.float8_e4m3fnuz)  # no infinity and no -0; NaN is 0x80
E5M2_FNUZ = _format("e5m2fnuz", ml_dtypes.float8_e5m2fnuz)
E3M2 = _format("e3m2", ml_dtypes.float6_e3m2fn)
E2M3 = _format("e2m3", ml_dtypes.float6_e2m3fn)
E2M1 = _format("e2m1", ml_dtypes.float4_e2m1fn)
E8M0 = _format("e8m0", ml_dtypes.float8_e8m0fnu)  # byte e is 2^(e - 127); 255 is NaN; no zero

FORMATS = {f.name: f for f in (FP32, BF16, FP16, E4M3, E5M2, E4M3_FNUZ, E5M2_FNUZ, E3M2, E2M3, E2M1, E8M0)}
_BY_DTYPE = {f.dtype: f for f in FORMATS.values()}


def format_of(dtype: np.dtype) -> Format:
    """The format of a numpy or ml_dtypes type."""
    return _BY_DTYPE[dtype]
