"""The known defects of CK's kernels, each with the test of whether a problem reaches it. The models reproduce them.

These were seen in machine code: broadcast-do, short-q-bias, no-queries, empty-walk, no-splits, bias-hides-row,
sink-tokens-jump, sink-tokens-ahead, sink-tokens-bounds and mx-nan-window. The others were read in the source.
releases.py says which releases have mended which.
"""

from collections.abc import Iterator

import numpy as np

from fmha_ref.families.ck.forward_forms import form_of
from fmha_ref.families.ck.forward_scalars import WITHOUT_SINK
from fmha_ref.families.ck.forward_schedule import misses_jump, schedule_of
from fmha_ref.families.ck.instances import BackwardInstance, ForwardInstance
from fmha_ref.families.defects import (
    broadcast_do,
    descales_matter,
    distinct_sequences,
    has_broadcast_rows,
    hides_scores,
    huge_score,
    is_finite,
    is_nonzero,
    left_edge_hides_a_key,
    no_queries,
    scale_not_positive,
    score_bound,
    with_keys,
)
from fmha_ref.families.kernel import Defect
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.problem import Problem, Sequence
from fmha_ref.problem.selection import Selection
from fmha_ref.problem.tensors import Tensors, head_of
from fmha_ref.tiles.backward import Backward
from fmha_ref.tiles.forward import Forward
from fmha_ref.tiles.mask import Window

_GRADIENTS = ("dq", "dk", "dv")
_ALIBI_POSITIONS = 2**16  # CK's ALiBi holds a position in 16 bits.
_NAN_WINDOW = 117  # The MX cast of P overflows for a block that lies this many octaves below the running maximum.


def forward_defects(problem: Problem, instance: ForwardInstance, pipeline: Forward) -> Iterator[Defect]:
    """The defects that this problem reaches in a forward instance."""
    sequences = with_keys(problem)
    if not instance.transform:
        yield huge_score(problem)
        # The first rescale multiplies the initial maximum of -inf by the scale. A sink logit replaces that maximum.
        starts_finite = problem.sink_logits if problem.softmax_scale else form_of(instance).softmax == "difference"
        if any(not starts_finite or hides_scores(problem, each, instance.bn0) for each in sequences):
            yield from scale_not_positive(problem)
    yield from _window_defects(problem, instance, sequences)
    if problem.sink_logits and sequences:
        yield from _sink_scale_defects(problem, instance)
    if problem.sink_logits and instance.splits > 1 and _counts_sink_again(problem, pipeline, instance.splits):
        yield Defect(
            "sink-split",
            "Split-KV counts the sink logit more than once where a block of rows has a split without keys.",
            "Do not split the keys.",
            shows_in=_has_a_sink,
        )
    yield from _alibi_wraps(problem)
    if problem.bias and not (instance.mask or form_of(instance).guards_bias_rows):
        yield Defect(
            "bias-hides-row",
            f"{instance.pipeline} gives NaN, not 0, in a row whose bias is -inf at every key.",
            "Use a large finite bias, or leave the row one key.",
            shows_in=lambda tensors: _bias_hides_a_row(problem, tensors),
            rare=True,
        )
    if problem.dtype == "mxfp8" and instance.table == "gfx950":
        yield Defect(
            "mx-nan-window",
            "The cast of P overflows to NaN in a block of 32 keys whose best scaled score lies 81.2 to 81.9 below the "
            "running maximum.",
            "Keep the scaled scores of a row within 81 of each other, or use mxfp4.",
            shows_in=lambda tensors: _cast_made_nan(problem, tensors),
            rare=True,
        )


def backward_defects(
    problem: Problem, placement: Placement, instance: BackwardInstance, pipeline: Backward
) -> Iterator[Defect]:
    """The defects that this problem reaches in a backward instance."""
    sequences = with_keys(problem)
    if not (problem.bias or problem.alibi):
        row_tail = instance.mask and any(each.seqlen_q % instance.bm0 for each in sequences)
        if row_tail or any(hides_scores(problem, each, instance.bn0) for each in sequences):
            yield from scale_not_positive(problem)
    yield from _alibi_wraps(problem)
    misplaces_bias = problem.bias and instance.short_q and instance.release.misplaces_short_q_bias
    if misplaces_bias and any(_sees_key(problem, each, instance.bn0) for each in sequences):
        yield Defect(
            "short-q-bias",
            f"{instance.pipeline} applies the bias, and stores dbias, for the first {instance.bn0} keys only.",
            f"Pad the queries to more than {instance.bm0} rows, which takes another kernel.",
            findings=("bias", "dbias"),
        )
    if problem.sink_logits and problem.dropout_p and sequences:
        yield Defect(
            "dsink-dropout",
            "With dropout, CK's dsink is too small by the factor 1 - dropout_p.",
            "Divide dsink by that factor.",
            shows_in=lambda tensors: _has_a_sink(tensors) and is_nonzero(tensors, "do"),
        )
    # Without a mask, only the buffer bound keeps the last tile's padded rows out of dV.
    padded_rows_count = not instance.mask and not pipeline.guards["dq_dk_dv"]["do"].rows
    has_padded_rows = any(each.seqlen_q % instance.bm0 for each in sequences)
    if has_broadcast_rows(problem, placement, "do") and padded_rows_count and has_padded_rows:
        yield broadcast_do("CK's backward then adds the padded rows of its last query tile to dV")
    if problem.varlen and instance.release.skips_sequences_without_queries:
        yield from no_queries(problem)
    yield from _empty_sequence_defects(problem, instance)


def _empty_sequence_defects(problem: Problem, instance: BackwardInstance) -> Iterator[Defect]:
    """An empty head's buffer bound is negative if its rows have gaps between them, and then stops nothing."""
    returns_early = problem.varlen and instance.release.skips_sequences_without_queries
    lengths = set(zip(problem.seqlens_q, problem.seqlens_k, strict=True))
    lacks_queries = any(keys and not rows for rows, keys in lengths) and not returns_early
    lacks_keys = any(rows and not keys for rows, keys in lengths)
    walks_rows = lacks_queries and instance.walks_without_queries
    if walks_rows or (lacks_keys and instance.walks_without_keys):
        yield Defect(
            "empty-walk",
            f"{instance.pipeline} does one tile even of an empty sequence, whose buffer bound is negative.",
            "Do not launch the backward on a length of 0; zero the gradients instead.",
            shows_in=lambda tensors: _has_gradients_of_nothing(problem, tensors),
            findings=("q", "k", "v", "do", "dq", "dq_acc", "dk", "dv"),
            rare=True,
        )
    if lacks_keys and instance.deterministic and not (instance.persistent or instance.short_q):
        yield Defect(
            "no-splits",
            "In deterministic mode, convert_dq adds two splits of dq_acc to the dQ of a sequence without keys.",
            "Leave such sequences out, or zero their dQ after the call.",
            shows_in=lambda tensors: _has_gradients_of_nothing(problem, tensors),
            findings=("dq_acc",),
            rare=True,
        )


def _has_gradients_of_nothing(problem: Problem, tensors: Tensors) -> bool:
    """Whether a sequence without scores has a gradient that is not zero."""
    for sequence, head in Selection().slices(problem):
        if sequence.seqlen_q and sequence.seqlen_k:
            continue
        gradients = (head_of(problem, name, tensors[name], sequence, head) for name in tensors.keys() & _GRADIENTS)
        if any((gradient != 0).any() for gradient in gradients):
            return True
    return False


def _sees_key(problem: Problem, sequence: Sequence, key: int) -> bool:
    """Whether some row sees this key or a later one."""
    return key < min(sequence.seqlen_q - 1 + Window.of(problem, sequence, row_tail=True).x, sequence.seqlen_k)


def _window_defects(problem: Problem, instance: ForwardInstance, sequences: list[Sequence]) -> Iterator[Defect]:
    sliding = [each for each in sequences if left_edge_hides_a_key(problem, each)]
    if not sliding:
        return
    misses_pages = instance.cache and instance.release.misses_window_pages
    if misses_pages and any(schedule_of(problem, instance, each, 0).k_start.any() for each in sliding):
        yield Defect(
            "window-pages",
            "Where the window skips key tiles, batch prefill reads the keys from 0 on in place of the window's.",
            "Use a CK of 2026 (window_pages=right), or split-KV with pages of a multiple of 128 keys.",
        )
    if instance.causal_only:
        yield Defect(
            "window-ignored",
            f"{instance.pipeline} is built for causal masks only, and ignores the window's left edge.",
            "Use a build without that pipeline, which is pipeline=qr_async in the spec.",
        )
    if not problem.sink_tokens:
        return
    if not form_of(instance).sink_tokens:
        yield Defect(
            "sink-tokens-ignored",
            f"{instance.pipeline} ignores sink tokens, so the window hides them.",
            "Use a build without that pipeline, which is pipeline=qr_async in the spec.",
        )
        return
    if misses_jump(problem, instance):
        yield Defect(
            "sink-tokens-jump",
            f"{instance.pipeline} does not jump from the sink tokens' tiles to the window's at the right tile, and "
            "so misses keys.",
            "Use CK of ROCm 10.1 or later.",
        )
    if instance.release.sink_tokens_look_ahead and any(_looks_ahead(problem, each) for each in sliding):
        yield Defect(
            "sink-tokens-ahead",
            "CK shows a row the sink tokens beyond the window's right edge, so a causal row sees later keys.",
            "Use CK of May 2026 or later, or at most 2 sink tokens.",
        )
    if any(each.seqlen_q > each.seqlen_k or _sees_padding_as_sinks(problem, each, instance.bn0) for each in sliding):
        yield Defect(
            "sink-tokens-bounds",
            "CK hides sink tokens from rows at or past seqlen_k, and takes padding below sink_tokens for keys.",
            "Use sink tokens only where seqlen_k is at least seqlen_q and sink_tokens.",
        )


def _looks_ahead(problem: Problem, sequence: Sequence) -> bool:
    """Whether the first row with two keys before its right edge has a sink token beyond that edge."""
    x = Window.of(problem, sequence, row_tail=True).x
    row = max(2 - x, 0)
    return row < min(sequence.seqlen_q, sequence.seqlen_k) and row + x < problem.sink_tokens


def _sees_padding_as_sinks(problem: Problem, sequence: Sequence, tile_keys: int) -> bool:
    """Whether a padded key of the last tile lies below `sink_tokens`, where some row sees it."""
    keys = sequence.seqlen_k
    right_edge = sequence.seqlen_q - 1 + Window.of(problem, sequence, row_tail=True).x
    return keys % tile_keys != 0 and keys < min(problem.sink_tokens, right_edge)


def _sink_scale_defects(problem: Problem, instance: ForwardInstance) -> Iterator[Defect]:
    form = form_of(instance)
    transform = instance.transform
    if transform not in (None, *form.scales_sink_with):
        if problem.softmax_scale != 1 or problem.dtype == "fp8":
            yield Defect(
                "sink-unscaled",
                f"With {transform}, {instance.pipeline} leaves the sink logit divided by the softmax scale.",
                "Multiply the sink logits by the softmax scale before the forward.",
                shows_in=_has_a_nonzero_sink,
            )
    elif problem.dtype == "fp8" and not form.cancels_descales:
        yield Defect(
            "sink-descaled",
            "With fp8, CK multiplies the sink logit by q_descale and k_descale.",
            "Divide the sink logits by their product, unless that is 1.",
            shows_in=lambda tensors: _has_a_nonzero_sink(tensors) and descales_matter(tensors),
        )


def _counts_sink_again(problem: Problem, pipeline: Forward, splits: int) -> bool:
    """Whether some block of rows has the sink logit in more than one split."""
    variants = (pipeline.schedule(each, 0).variant.reshape(-1, splits) for each in distinct_sequences(problem))
    return any(((variant != WITHOUT_SINK).sum(1) > 1).any() for variant in variants)


def _has_a_sink(tensors: Tensors) -> bool:
    """Whether some head has a sink. A logit of -inf turns a head's sink off."""
    return "sink" not in tensors or bool((tensors["sink"] > -np.inf).any())


def _has_a_nonzero_sink(tensors: Tensors) -> bool:
    return "sink" not in tensors or bool((np.isfinite(tensors["sink"]) & (tensors["sink"] != 0)).any())


def _alibi_wraps(problem: Problem) -> Iterator[Defect]:
    def wraps(sequence: Sequence) -> bool:
        far_rows = sequence.seqlen_q > _ALIBI_POSITIONS and not problem.causal  # the causal term has no row in it
        return far_rows or _sees_key(problem, sequence, _ALIBI_POSITIONS)

    if problem.alibi and any(map(wraps, with_keys(problem))):
        yield Defect(
            "alibi-wrap",
            f"CK's ALiBi holds positions in 16 bits, so distances are wrong from position {_ALIBI_POSITIONS} on.",
            f"Keep sequences to {_ALIBI_POSITIONS} rows, or pass the term as a bias.",
            shows_in=lambda tensors: is_nonzero(tensors, "alibi_slopes"),
        )


def _bias_hides_a_row(problem: Problem, tensors: Tensors) -> bool:
    if "bias" not in tensors:
        return False
    for sequence, head in Selection().slices(problem):
        bias = head_of(problem, "bias", tensors["bias"], sequence, head)
        if not bias.size or sequence.seqlen_q <= problem.min_seqlen_q:
            continue
        if problem.sink_logits and tensors["sink"][head] > -np.inf:  # the sink keeps the row sum above 0
            continue
        first_key_hidden = bias[bias[:, 0] == -np.inf]
        if (first_key_hidden == -np.inf).all(1).any():
            return True
    return False


def _cast_made_nan(problem: Problem, tensors: Tensors) -> bool:
    """Whether a row of O is NaN while its LSE, which is summed before the cast of P, is finite."""
    if "o" not in tensors or "lse" not in tensors:
        return False
    spoilt = np.isnan(tensors["o"]).all(-1) & np.isfinite(np.moveaxis(tensors["lse"], -1, -2))
    if not spoilt.any() or not is_finite(tensors, "v", "v_scale"):
        return False
    return 2 * score_bound(problem, tensors) >= _NAN_WINDOW
