"""gfx950's `v_cvt_scalef32_*` from float32, after their division by the scale (`casts.divide_by_scale`)."""

from fmha_ref.arith.casts import Cast, NanRule
from fmha_ref.arith.formats import E2M1, E2M3, E4M3, E5M2

SCALED_CASTS = {
    E4M3: Cast(E4M3, nan=NanRule.NEGATIVE),  # The 8-bit forms do not saturate.
    E5M2: Cast(E5M2, nan=NanRule.NEGATIVE),
    E2M3: Cast(E2M3),
    E2M1: Cast(E2M1),
}
