"""What has changed in CK's generator since November 2025. A release lists the changes that it has.

The column `changes` of the tile tables names them in lower case. The numbers are those of upstream's pull requests.
"""

from enum import Flag, auto


class TableChange(Flag):
    """One change of the instances that are generated, or of the order in which they are tried."""

    NONE = 0
    FP8_ASYNC = auto()  # fp8 runs on `qr_async`, gains head dims 192/128 and loses the bias (composable_kernel #3339).
    D192_ALL_FEATURES = auto()  # By a slip, head dims 192/128 are generated with bias and dropout too.
    D80 = auto()  # The forward has a tile for head dims 80/96.
    D128_64_ROWS = auto()  # A small grid takes 64 query rows at head dim 128 (composable_kernel #3623).
    GFX11 = auto()  # gfx11 has tiles, and gfx12 follows their tuning (rocm-libraries #4584, #5798 and #6156).
    MX = auto()  # gfx950 has mxfp8 and mxfp4 (#4368).
    D64_256_KEYS = auto()  # gfx950's backward takes 256 keys at head dim 64.
    LATER_RECEIPTS = auto()  # Receipt 2 keeps less of the forward, and receipts 3 and 4 keep more.
    FP8_V3 = auto()  # gfx950 runs fp8 on `qr_async_trload_v3` (#6051).
    TRLOAD_GROUP_MODE = auto()  # gfx950's `trload` pipelines take group mode, by its longest sequence (#6764).
    D256_TRLOAD = auto()  # gfx950's forward takes 64 keys at head dim 256 (#6846).
    MX_ASYNC = auto()  # mxfp8 runs on `qr_async` too, and fp8 at head dim 64 has other pad variants (#6526).
    RDNA_ONE_D128 = auto()  # gfx11 and gfx12 take 128 query rows at head dim 128, whatever the length (#10026).
    GFX125 = auto()  # gfx1250 has its own tiles.
    SORTED_HEAD_DIMS = auto()  # gfx950's backward tries its head dims in ascending order.
    V3_CAUSAL_ONLY = auto()  # `qr_async_trload_v3` no longer takes a sliding window, which it cannot compute.
    RDNA_RETUNED = auto()  # The forward tiles of gfx11 and gfx12 depend on the features and on the size of the grid.
    PREFILL_FP8 = auto()  # Batch prefill takes fp8.
    PREFILL_D256 = auto()  # It takes head dim 256 (#5918 for fp8).
    PREFILL_SINKS = auto()  # Its instances have a flag for sinks.
    PREFILL_SMALL_GPU = auto()  # At head dim 256, a gfx942 with few compute units takes fewer keys (#8350 and #8492).
    TDM_PINGPONG = auto()  # gfx1250 has forward pipelines that are not modelled; forward_dispatch.py refuses them.
