"""The releases of AITER that are modelled: its tags, and two commits between them. A spec's `version` names one.

A release is a row of named behaviours, and the rest of the family asks only for those. To add a tag, copy the row
before it with `replace`, change what differs, and list it in `_TAGS_OF`. Then record its files; see checkout.py.
"""

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Literal

from fmha_ref.families.ck import releases as ck
from fmha_ref.families.ck.releases import CkRelease
from fmha_ref.families.releases import Release, behaviour
from fmha_ref.families.spec import Spec


class Widening(IntEnum):
    """The pull requests of ROCm/aiter that gave the offsets of a batch 64 bits. Each includes those before it."""

    NONE = 0
    PR2151 = 1  # every forward, and gfx942's backwards at head dim 128
    PR2189 = 2  # the native backwards, the stages around a main kernel, and gfx942's padded backwards without a mask
    PR2937 = 3  # gfx942's other backwards. The unpadded ones with 16-bit atomics were written again.
    PR3124 = 4  # gfx942's programs on gfx950


_WIDENINGS = {each.name.lower(): each for each in Widening}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class AiterRelease(Release):
    """What one release of AITER has and does. The defaults are those of `2025`."""

    in_wheel: bool  # The pinned amd-aiter wheel holds its objects, so that real kernels need no checkout.
    ck: CkRelease  # the CK Tile that it pins

    # Which kernels it has.
    gfx942_hdim192_forward: bool = False  # for head dims 192/128, which gfx950 always has
    gfx942_fp8_forward: bool = False
    gfx950_fp8_forward: bool = False
    hdim256_forward: bool = False  # in fp8, on gfx950
    bottom_right_hdim192_backward: bool = False  # at 192/128
    gfx1250: bool = False  # a backward, and causal forwards in bf16
    gfx1250_unmasked_forward: bool = False  # in bf16 and MXFP8. With it, the causal bf16 objects got other names.
    gfx1250_causal_mxfp8: bool = False
    hip_split_kv: bool = False  # mha_fwd_native_splitkv on gfx942, and the argument num_splits
    flydsl_forward: bool = False  # on gfx1250
    opus_forward: bool = False  # on gfx950

    # The Python layer.
    takes_sink_size: bool = False  # as the third number of window_size
    takes_sink_ptr: bool = False
    sink_ptr_sets_flag: bool = False  # Otherwise only sink tokens make it ask CK for an instance with the sink flag.
    forward_tests_arch: bool = False  # Otherwise it asks for the assembly on any GPU, and then raises an error.
    forward_features_for_ck: tuple[str, ...] = ("padded_varlen",)  # besides bias, ALiBi, dropout and windows
    checks_fp8_group: bool = False  # fp8 with a GQA ratio that is no power of 2 goes to CK
    checks_kv_extent: bool = False  # at 192/128, a head of K or V that spans 4 GiB goes to CK
    gfx950_takes_gfx942_rule: bool = False  # a backward that meets gfx942's needs takes the assembly on gfx950 too
    gfx950_window_backward: bool = True  # it takes the assembly for a backward under a sliding window
    masked_hdim192_backward: bool = False  # it takes the assembly for a backward at 192/128 under a mask

    # The C++ dispatcher and its launches.
    dispatches_by_table: bool = False  # otherwise by a chain of tests, which a new row does not change
    mi308_by_pci_id: bool = False  # otherwise by its compute units
    group_top_left_as_bottom_right: bool = behaviour(False, "swaps_group_mask", "forward")  # with equal total lengths
    doubles_causal_grid: bool = False  # on gfx950, a causal forward is launched for each tile, though it does two
    # Which bottom_right backwards of equal lengths run as top_left: most, none, or gfx942's with 16-bit atomics.
    square_as_top_left: Literal["most", "none", "a16"] = behaviour(
        "most", "square_as_top_left", "backward", most="most", none="none", a16="a16"
    )
    window_needs_positive_side: bool = True
    checks_unpadded_strides: bool = behaviour(True, "checks_strides", "backward")  # before it takes an unpadded object
    # The unpadded objects with 32-bit atomics need lengths that are a multiple of their tile, and not only of 64.
    unpadded_a32_whole_tiles: bool = behaviour(False, "whole_tiles", "backward")
    gfx950_ignores_backward_cast: bool = False  # of three objects, it takes the one that a hash table lists first
    # Around which main backwards it runs its own odo and dq_convert. Around the others it runs CK's kernels.
    own_stages: Literal["none", "native", "all"] = behaviour(
        "none", "own_stages", "backward", none="none", native="native", all="all"
    )
    forward_takes_descales: bool = False  # in its argument struct, whatever the type
    one_backward_struct: bool = False  # every main backward has the same arguments
    hdim_v_prefix: str = "hd"  # in the file name of a 192/128 backward

    # The machine code of the forwards.
    walks_before_key_0: bool = behaviour(True, "empty_rows", "forward")  # the defects empty-rows and no-keys
    nan_lse_becomes_minus_inf: bool = behaviour(False, "hides_nan_lse", "forward")
    reads_seqlen_early: bool = False  # gfx942's causal objects for 192/128 use seqlen_q before they have waited for it
    # gfx950's objects for 192/128 are free of the defect o-from-q, and the causal ones of long-head: ROCm/aiter#4239.
    wide_hdim192_rows: bool = behaviour(False, "wide_rows", "forward")
    gfx950_fp8_pairs_tiles: bool = behaviour(False, "fp8_pairs", "forward")  # and stops at the mask's diagonal
    gfx950_fp8_stores_lse: bool = False
    gfx1250_wide_key_offsets: bool = False  # within a head of K or V
    gfx1250_masks_key_tail: bool = behaviour(False, "masks_key_tail", "forward")  # in bf16 without a mask

    # The machine code of the backwards. `wide_offsets` is of both passes; see v3/addressing.py.
    wide_offsets: Widening = behaviour(Widening.NONE, "wide_offsets", "both", **_WIDENINGS)  # noqa: RUF009 - a field
    odo_reads_do_strides: bool = behaviour(False, "odo_strides", "backward")  # otherwise the defect odo-strides
    unpadded_a32_ignores_cast: bool = behaviour(False, "ignores_cast", "backward")  # its roundings are one program
    overruns_keys: bool = behaviour(False, "key_overrun", "backward")  # the defect key-overrun
    overruns_keys_in_groups: bool = behaviour(False, "group_key_overrun", "backward")  # the same in group mode
    equal_strides_cut_bound: bool = behaviour(False, "equal_strides", "backward")  # the defect q-bound, at head dim 128
    packs_a16_groups: bool = False  # gfx950's dq_shuffle looks for a sequence at its first row, and not at its batch
    # The defect no-queries, in gfx942's programs on gfx950.
    ported_backward_returns_early: bool = behaviour(False, "ported_no_queries", "backward")

    def __repr__(self) -> str:
        return f"AITER {self.name}"


# amd-aiter 0.1.7.post2.dev18, the pinned wheel.
AITER_2025 = AiterRelease(name="2025", in_wheel=True, ck=ck.CK_2025)

_0_1_7 = replace(AITER_2025, name="0.1.7", gfx950_takes_gfx942_rule=True)
_0_1_7_POST3 = replace(
    AITER_2025,
    name="0.1.7.post3",
    in_wheel=False,
    ck=ck.AITER_0_1_7_POST3,
    forward_features_for_ck=("padded_varlen", "softcap"),
    own_stages="native",
    walks_before_key_0=False,
    nan_lse_becomes_minus_inf=True,
)
_0_1_8 = replace(
    _0_1_7_POST3,
    name="0.1.8",
    ck=ck.AITER_0_1_8,
    gfx942_hdim192_forward=True,
    takes_sink_size=True,
    forward_features_for_ck=("softcap",),
    gfx950_window_backward=False,
    dispatches_by_table=True,
    square_as_top_left="none",
    window_needs_positive_side=False,
    checks_unpadded_strides=False,
    unpadded_a32_whole_tiles=True,
    gfx950_ignores_backward_cast=True,
    own_stages="all",
    one_backward_struct=True,
    hdim_v_prefix="",
    reads_seqlen_early=True,
    ported_backward_returns_early=True,
)
_0_1_9 = replace(_0_1_8, name="0.1.9", reads_seqlen_early=False)
_0_1_9_POST1 = replace(_0_1_9, name="0.1.9.post1", group_top_left_as_bottom_right=True)
_0_1_10 = replace(_0_1_9_POST1, name="0.1.10", ck=ck.AITER_0_1_10, takes_sink_ptr=True)
_0_1_10_POST1 = replace(_0_1_10, name="0.1.10.post1", ck=ck.AITER_0_1_10_POST1)
_0_1_10_POST2 = replace(_0_1_10_POST1, name="0.1.10.post2", bottom_right_hdim192_backward=True)
_0_1_11 = replace(
    _0_1_10_POST2,
    name="0.1.11",
    gfx942_fp8_forward=True,
    masked_hdim192_backward=True,
    square_as_top_left="a16",
    forward_takes_descales=True,
    wide_offsets=Widening.PR2151,
)
_0_1_12 = replace(
    _0_1_11,
    name="0.1.12",
    ck=ck.AITER_0_1_12,
    mi308_by_pci_id=True,
    wide_offsets=Widening.PR2189,
    odo_reads_do_strides=True,
    overruns_keys=True,
    equal_strides_cut_bound=True,
    overruns_keys_in_groups=True,
    packs_a16_groups=True,
)
_0_1_13 = replace(
    _0_1_12, name="0.1.13", ck=ck.AITER_0_1_13, wide_offsets=Widening.PR2937, unpadded_a32_ignores_cast=True
)
_0_1_14 = replace(
    _0_1_13,
    name="0.1.14",
    ck=ck.AITER_0_1_14,
    gfx950_fp8_forward=True,
    checks_fp8_group=True,
    doubles_causal_grid=True,
    gfx950_ignores_backward_cast=False,
    wide_offsets=Widening.PR3124,
    overruns_keys_in_groups=False,
    packs_a16_groups=False,
)
_0_1_15 = replace(_0_1_14, name="0.1.15", ck=ck.AITER_0_1_15, doubles_causal_grid=False)
_0_1_16 = replace(
    _0_1_15,
    name="0.1.16",
    gfx1250=True,
    hip_split_kv=True,
    flydsl_forward=True,
    forward_tests_arch=True,
    gfx950_fp8_pairs_tiles=True,
)
_0_1_17 = replace(_0_1_16, name="0.1.17", gfx1250_unmasked_forward=True)
_0_1_18 = replace(
    _0_1_17,
    name="0.1.18",
    gfx1250_causal_mxfp8=True,
    sink_ptr_sets_flag=True,
    wide_hdim192_rows=True,
    opus_forward=True,
)
_0_1_19 = replace(_0_1_18, name="0.1.19", ck=ck.AITER_0_1_19, hdim256_forward=True, gfx1250_wide_key_offsets=True)
_0_1_20 = replace(_0_1_19, name="0.1.20", checks_kv_extent=True, gfx950_fp8_stores_lse=True)

# ROCm/aiter e4048607a5, two days after v0.1.20.post1.
AITER_2026 = replace(_0_1_20, name="2026", ck=ck.CK_2026, gfx1250_masks_key_tail=True)

# Each row with the tags that it stands for, oldest first.
_TAGS_OF = {
    _0_1_7: "0.1.6.post2 0.1.6.post3 0.1.7",
    AITER_2025: "0.1.7.post1 0.1.7.post2",
    _0_1_7_POST3: "0.1.7.post3 0.1.7.post4 0.1.7.post5",
    _0_1_8: "0.1.8",
    _0_1_9: "0.1.9",
    _0_1_9_POST1: "0.1.9.post1",
    _0_1_10: "0.1.10",
    _0_1_10_POST1: "0.1.10.post1",
    _0_1_10_POST2: "0.1.10.post2 0.1.10.post3",
    _0_1_11: "0.1.11 0.1.11.post1",
    _0_1_12: "0.1.12 0.1.12.post1 0.1.12.post2",
    _0_1_13: "0.1.13 0.1.13.post1",
    _0_1_14: "0.1.14 0.1.14.post1",
    _0_1_15: "0.1.15 0.1.15.post1 0.1.15.post2 0.1.15.post3",
    _0_1_16: "0.1.16 0.1.16.post1 0.1.16.post2 0.1.16.post3 0.1.16.post4 0.1.16.post5 0.1.16.post6",
    _0_1_17: "0.1.17",
    _0_1_18: "0.1.18",
    _0_1_19: "0.1.19 0.1.19.post1 0.1.19.post2",
    _0_1_20: "0.1.20 0.1.20.post1",
}
TAGS = {tag: row for row, tags in _TAGS_OF.items() for tag in tags.split()}
NEWEST_TAG = list(TAGS)[-1]

# Each row once. The first is the default, and `verify` tries them in this order.
ROWS = tuple(dict.fromkeys((AITER_2026, AITER_2025, *reversed(_TAGS_OF))))
VERSIONS = tuple(row.name for row in ROWS)
RELEASES = {AITER_2026.name: AITER_2026, AITER_2025.name: AITER_2025, **TAGS}


def release_of(spec: Spec) -> AiterRelease:
    """The release that a spec of the family `aiter` or `aiter_v3` names, with the behaviours that it states."""
    return RELEASES[spec.choice("version", RELEASES)].as_stated(spec)
