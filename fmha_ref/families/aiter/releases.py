"""The releases of AITER that are modelled. A spec's `version` names one.

A release is a row of named behaviours, and the rest of the family asks only for those. To add a release, copy the
nearest row with `replace`, and change what differs.
"""

from dataclasses import dataclass, replace

from fmha_ref.families.ck.releases import CK_2025, CK_2026, CkRelease
from fmha_ref.families.releases import Release
from fmha_ref.families.spec import Spec


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class AiterRelease(Release):
    """What one release of AITER has and does. The defaults are those of the oldest."""

    in_wheel: bool  # The pinned amd-aiter wheel holds its objects, so that real kernels need no checkout.
    ck: CkRelease  # the CK Tile that it pins

    # Which kernels it has.
    gfx1250: bool = False
    fp8_forward: bool = False
    gfx942_hdim192_forward: bool = False  # for head dims 192/128, which gfx950 always has
    masked_hdim192_backward: bool = False  # at 192/128: a bottom_right object, and the Python layer passes masks
    own_dot_do_o_and_convert_dq: bool = False  # otherwise CK's kernels run before and after the main backward
    hip_split_kv: bool = False  # mha_fwd_native_splitkv, on gfx942
    flydsl_forward: bool = False  # on gfx1250
    opus_forward: bool = False  # on gfx950

    # The Python layer.
    forward_features_for_ck: tuple[str, ...] = ("padded_varlen",)  # besides bias, ALiBi, dropout and windows
    checks_kv_extent: bool = False  # at 192/128, a head of K or V that spans 4 GiB goes to CK
    gfx950_window_backward: bool = True  # it takes the assembly for a backward under a sliding window
    sink_and_descale_arguments: bool = False  # its functions take sinks, descales and num_splits

    # The C++ dispatcher and its launches.
    group_top_left_as_bottom_right: bool = False  # a group-mode forward with equal total lengths changes its mask
    square_causal_prefers_top_left: bool = True  # a bottom_right backward of equal lengths mostly runs as top_left
    window_needs_positive_side: bool = True
    checks_unpadded_strides: bool = True  # an unpadded backward is chosen only for strides that it can address
    forward_takes_descales: bool = False  # in its argument struct, whatever the type
    one_backward_struct: bool = False  # every main backward has the same arguments, and dq_shuffle has convert_dq's
    hdim_v_prefix: str = "hd"  # in the file name of a 192/128 backward

    # The machine code.
    walks_before_key_0: bool = True  # the defects empty-rows and no-keys, which ROCm/aiter#1442 fixed
    nan_lse_becomes_minus_inf: bool = False
    wide_offsets: bool = False  # most offsets of a batch and a head have 64 bits; see v3/addressing.py
    unpadded_a16_counts_heads: bool = False  # most of these objects are free of the defect batch-gap
    rows_may_lie_outside_batches: bool = False  # an unpadded backward tests Q's strides for that order
    unpadded_a32_whole_tiles: bool = False  # these need lengths that are a multiple of their tile, not of 64
    unpadded_a32_ignores_cast: bool = False  # the three roundings of P and dS are one program
    overruns_keys: bool = False  # the defect key-overrun
    ported_backward_returns_early: bool = False  # the defect no-queries, in gfx942's programs on gfx950

    def __repr__(self) -> str:
        return f"AITER {self.name}"


# amd-aiter 0.1.7.post2.dev18.
AITER_2025 = AiterRelease(name="2025", in_wheel=True, ck=CK_2025)

# ROCm/aiter e4048607a5.
AITER_2026 = replace(
    AITER_2025,
    name="2026",
    in_wheel=False,
    ck=CK_2026,
    gfx1250=True,
    fp8_forward=True,
    gfx942_hdim192_forward=True,
    masked_hdim192_backward=True,
    own_dot_do_o_and_convert_dq=True,
    hip_split_kv=True,
    flydsl_forward=True,
    opus_forward=True,
    forward_features_for_ck=("softcap",),
    checks_kv_extent=True,
    gfx950_window_backward=False,
    sink_and_descale_arguments=True,
    group_top_left_as_bottom_right=True,
    square_causal_prefers_top_left=False,
    window_needs_positive_side=False,
    checks_unpadded_strides=False,
    forward_takes_descales=True,
    one_backward_struct=True,
    hdim_v_prefix="",
    walks_before_key_0=False,
    nan_lse_becomes_minus_inf=True,
    wide_offsets=True,
    unpadded_a16_counts_heads=True,
    rows_may_lie_outside_batches=True,
    unpadded_a32_whole_tiles=True,
    unpadded_a32_ignores_cast=True,
    overruns_keys=True,
    ported_backward_returns_early=True,
)

# The first is the default, and `verify` tries them in this order.
RELEASES = {release.name: release for release in (AITER_2026, AITER_2025)}


def release_of(spec: Spec) -> AiterRelease:
    """The release that a spec of the family `aiter` or `aiter_v3` names, with the behaviours that it states."""
    return RELEASES[spec.choice("version", RELEASES)].as_stated(spec)
