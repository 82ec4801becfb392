"""rocm_ck's three lists of variants and their `findVariant`, as of rocm-libraries #7804."""

from dataclasses import dataclass
from typing import NamedTuple

from fmha_ref.families.ck.instances import BiasKind

HOST_BLOCK_N0 = {32: 128, 64: 128, 96: 128, 128: 128, 256: 64}  # the host's copy of the kernel's key tile, by head dim
PAD = 8  # the dpad and dvpad of every variant


@dataclass(frozen=True, kw_only=True)
class DqDkDvSpec:
    """The features of a dq_dk_dv kernel. A variant has one such record, and a call asks with one."""

    dtype: str
    hdim_q: int
    hdim_v: int
    group: bool = False
    mask: bool = False  # its type and window are run-time scalars
    dropout: bool = False
    deterministic: bool = False
    bias: BiasKind = "none"
    dbias: bool = False

    def differences(self, other: "DqDkDvSpec") -> list[str]:
        """The fields that are unequal. `findVariant` compares them all."""
        return [name for name, value in vars(self).items() if value != getattr(other, name)]


class DqDkDvVariant(NamedTuple):
    """A precompiled variant of the main backward kernel."""

    name: str
    spec: DqDkDvSpec


class RowVariant(NamedTuple):
    """A variant of dot_do_o or of convert_dq, the kernels that work row by row."""

    name: str
    dtype: str
    hdim: int
    group: bool
    padded: bool  # in seqlen_q and in the head dim


DQDKDV_PREFIX = "fmha_bwd_dqdkdv_"

_DQDKDV = """
    fp16_d32_batch bf16_d32_batch fp16_d96_batch bf16_d96_batch
    fp16_d128_batch bf16_d128_batch fp16_d256_batch bf16_d256_batch
    fp16_d128_batch_cmask fp16_d128_batch_cmask_br fp16_d128_batch_swa fp16_d128_batch_det
    fp16_d128_group bf16_d128_group fp16_d128_group_cmask fp16_d128_group_det fp16_d128_group_dropout
    fp16_d128_group_ebias fp16_d128_group_alibi fp16_d128_group_ebias_dbias
    fp16_d128_batch_ebias bf16_d128_batch_ebias fp16_d128_batch_alibi bf16_d128_batch_alibi
    fp16_d128_batch_ebias_dbias bf16_d128_batch_ebias_dbias fp16_d128_batch_dropout fp16_d128_batch_cmask_det
    fp16_d64_batch bf16_d64_batch
"""
_DOT_DO_O = """
    fp16_d32_batch fp16_d128_batch bf16_d128_batch fp16_d64_batch fp16_d96_batch fp16_d256_batch
    fp16_d128_group bf16_d128_group fp16_d128_batch_npad
"""


def _dqdkdv(name: str) -> DqDkDvVariant:
    dtype, hdim, *words = name.split("_")
    bias: BiasKind = "alibi" if "alibi" in words else "none"
    spec = DqDkDvSpec(
        dtype=dtype,
        hdim_q=int(hdim[1:]),
        hdim_v=int(hdim[1:]),
        group="group" in words,
        mask="cmask" in words or "swa" in words,
        dropout="dropout" in words,
        deterministic="det" in words,
        bias="bias" if "ebias" in words else bias,
        dbias="dbias" in words,
    )
    return DqDkDvVariant(DQDKDV_PREFIX + name, spec)


def _row_variant(prefix: str, name: str) -> RowVariant:
    dtype, hdim, mode, *words = name.split("_")
    return RowVariant(prefix + name, dtype, int(hdim[1:]), mode == "group", "npad" not in words)


DQDKDV_VARIANTS = tuple(map(_dqdkdv, _DQDKDV.split()))
DOT_DO_O_VARIANTS = tuple(_row_variant("fmha_bwd_ograd_dot_o_", name) for name in _DOT_DO_O.split())
CONVERT_DQ_VARIANTS = tuple(
    _row_variant("fmha_bwd_convert_dq_", f"{dtype}_d{hdim}_{mode}_det")
    for dtype in ("fp16", "bf16")
    for hdim in (64, 128, 256)
    for mode in ("batch", "group")
)


def find_dqdkdv(query: DqDkDvSpec, variants: tuple[DqDkDvVariant, ...] = DQDKDV_VARIANTS) -> DqDkDvVariant | None:
    """The first variant with equal features. Unlike CK's dispatcher, it never rounds a head dim up."""
    return next((variant for variant in variants if not variant.spec.differences(query)), None)


def find_dot_do_o(dtype: str, hdim_v: int, group: bool, padded: bool = True) -> RowVariant | None:
    """The last variant that is padded as asked, or else the last of the other kind."""
    last = {variant.padded: variant for variant in _matching(DOT_DO_O_VARIANTS, dtype, hdim_v, group)}
    return last.get(padded) or last.get(not padded)


def find_convert_dq(dtype: str, hdim_q: int, group: bool) -> RowVariant | None:
    """The first variant with this type, head dim and mode."""
    return next(iter(_matching(CONVERT_DQ_VARIANTS, dtype, hdim_q, group)), None)


def _matching(variants: tuple[RowVariant, ...], dtype: str, hdim: int, group: bool) -> list[RowVariant]:
    return [variant for variant in variants if (variant.dtype, variant.hdim, variant.group) == (dtype, hdim, group)]
