"""The marks by which a tree's sources show each named behaviour of a release.

A mark is a few words of code. Comments and line breaks play no part, so ordinary edits leave it alone. A behaviour
without a mark is taken to be that of the nearest release.
"""

import re
from typing import NamedTuple

from fmha_ref.families.ck.plans.tree import CK_EXAMPLE, CkTree

FORWARD_GENERATOR = f"{CK_EXAMPLE}/codegen/ops/fmha_fwd.py"
BACKWARD_GENERATOR = f"{CK_EXAMPLE}/codegen/ops/fmha_bwd.py"
FORWARD_HOST = f"{CK_EXAMPLE}/fmha_fwd.hpp"
BACKWARD_HOST = f"{CK_EXAMPLE}/fmha_bwd.hpp"
BACKWARD_KERNEL = "include/ck_tile/ops/fmha/kernel/fmha_bwd_kernel.hpp"
QR = "include/ck_tile/ops/fmha/pipeline/block_fmha_pipeline_qr_ks_vs.hpp"
QR_ASYNC = "include/ck_tile/ops/fmha/pipeline/block_fmha_pipeline_qr_ks_vs_async.hpp"
BATCH_PREFILL = "include/ck_tile/ops/fmha/pipeline/block_fmha_batch_prefill_pipeline_qr_ks_vs_async.hpp"
BACKWARD_IGLP = "include/ck_tile/ops/fmha/pipeline/block_fmha_bwd_dq_dk_dv_pipeline_kr_ktr_vr_iglp.hpp"
SHORT_Q = "include/ck_tile/ops/fmha/pipeline/block_fmha_bwd_dq_dk_dv_pipeline_trload_qr_qtr_dor.hpp"
MASKS = "include/ck_tile/ops/fmha/block/block_masking.hpp"
TILE_CASTS = "include/ck_tile/core/tensor/tile_elementwise.hpp"


class Mark(NamedTuple):
    """A pattern that occurs in one of some files if, and only if, the tree has a behaviour."""

    pattern: str
    files: tuple[str, ...]
    title: str = ""  # How a note names a behaviour that no option sets. Without a title, it is not worth a note.
    only_with: str = ""  # Code without this text lacks the kernel that the behaviour concerns, and so shows nothing.


# By the field of `CkRelease`.
MARKS = {
    "short_backward_names": Mark(r"_ntl\b", (BACKWARD_GENERATOR,)),
    "backward_pads_lengths": Mark("skpad", (BACKWARD_GENERATOR,)),
    "has_sinks": Mark(r"\bsink_size\b", (FORWARD_HOST,), "sink tokens"),
    "has_sink_logits": Mark(r"\bsink_ptr\b", (FORWARD_HOST,), "sink logits"),
    "has_sink_gradient": Mark(r"\bd_sink_ptr\b", (BACKWARD_HOST,), "the sink's gradient"),
    "reads_descales": Mark(r"\bq_descale_ptr\b", (FORWARD_HOST,)),
    "conditional_rescale": Mark(r"(?i)rescale_?threshold|needs?_?rescale", (QR, QR_ASYNC)),
    "mxfp4_p_is_fp6": Mark(r"PDataType ?= ?(ck_tile::)?pk_fp6", (FORWARD_HOST,), only_with="MxFp4"),
    "truncates_fp16_p_on_gfx950": Mark(r"__gfx90a__\) ?\|\| ?defined\(__gfx94__", (TILE_CASTS,)),
    "guards_bias_rows": Mark(r"if ?\(l_\[i_idx\] ?== ?0", (QR,)),
    "misses_sink_jump": Mark(r"i_total_loops ?== ?0\)[ {]*move_tile_window\(k_dram", (QR,), only_with="kHasSink"),
    "sink_tokens_look_ahead": Mark(r"\(i_y ?\+ ?x\) ?> ?1", (MASKS,), only_with="IsOutOfSinkBound"),
    "misses_window_pages": Mark(r"page_idx ?\+= ?kN0", (BATCH_PREFILL,)),
    "bounds_table_reads": Mark(r"\bmax_page_table_idx\b", (BATCH_PREFILL,)),
    "misplaces_short_q_bias": Mark(r"move_tile_window\(bias_dram_window, ?\{kM0, ?0\}", (SHORT_Q,)),
    "persistent_deterministic": Mark(r"(?i)persistent", (BACKWARD_KERNEL,)),
    "persistent_in_group_mode": Mark(
        r"kUsePersistent ?=(?![^;]*!kIsGroupMode)", (BACKWARD_KERNEL,), only_with="kUsePersistent"
    ),
    "skips_sequences_without_queries": Mark(r"seqlen_q ?== ?0 ?\|\|", (BACKWARD_KERNEL,)),
    "enters_empty_walk": Mark(r"IsMasking ?\) ?\{ ?if ?\( ?num_total_loop ?<= ?0", (BACKWARD_IGLP,)),
    "wide_dq_acc_offsets": Mark(r"long_index_t batch_stride_dq_acc|\bworkspace_ptr\b", (BACKWARD_HOST,)),
}


def behaviours_of(tree: CkTree) -> dict[str, bool]:
    """Whether the tree has each behaviour. One whose files are all missing is left out."""
    shown = {}
    for name, mark in MARKS.items():
        code = "".join(tree.code(file) for file in mark.files)
        if code and mark.only_with in code:
            shown[name] = bool(re.search(mark.pattern, code))
    return shown
