"""The drop-in for `aiter`."""

from fmha_ref.compat.aiter.batch_prefill import mha_batch_prefill_func
from fmha_ref.compat.aiter.functions import (
    flash_attn_fp8_pertensor_func,
    flash_attn_func,
    flash_attn_varlen_fp8_pertensor_func,
    flash_attn_varlen_func,
)
from fmha_ref.compat.target import modelling

__all__ = [
    "flash_attn_fp8_pertensor_func",
    "flash_attn_func",
    "flash_attn_varlen_fp8_pertensor_func",
    "flash_attn_varlen_func",
    "mha_batch_prefill_func",
    "modelling",
]
