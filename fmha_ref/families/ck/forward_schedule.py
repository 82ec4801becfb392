"""The mask of a CK forward, and the key tiles that each of its workgroups visits."""

import numpy as np

from fmha_ref.families.ck.forward_forms import form_of
from fmha_ref.families.ck.instances import ForwardInstance
from fmha_ref.families.defects import distinct_sequences
from fmha_ref.problem.errors import NotModelled
from fmha_ref.problem.problem import Problem, Sequence
from fmha_ref.problem.tensors import round_up
from fmha_ref.tiles.mask import FAR, Window
from fmha_ref.tiles.work import TileShape, Work, query_blocks


def tile_of(instance: ForwardInstance) -> TileShape:
    """The instance's tile, with the head dims as it pads them."""
    return TileShape(instance.bm0, instance.bn0, instance.bk0max, instance.bn1)


def window_of(problem: Problem, instance: ForwardInstance, sequence: Sequence) -> Window:
    """The mask as the instance applies it."""
    form = form_of(instance)
    key_tail = instance.skpad or instance.mask or form.masks_key_tail
    asked = Window.of(problem, sequence, row_tail=instance.mask, key_tail=key_tail)
    # `y` is the window's left edge. Sink tokens matter only if that hides a key.
    keeps_sinks = form.sink_tokens and asked.y < sequence.seqlen_q
    return asked._replace(
        y=FAR if instance.causal_only else asked.y,
        sinks=min(problem.sink_tokens, FAR) if keeps_sinks else 0,
        sink_rows=asked.keys,
        sinks_look_ahead=instance.release.sink_tokens_look_ahead,
    )


def schedule_of(problem: Problem, instance: ForwardInstance, sequence: Sequence, head: int) -> Work:
    """One head's workgroups. One that misses its jump visits the right number of tiles, but not the right ones."""
    work = _meant(problem, instance, sequence, head)
    jumps_after = form_of(instance).jumps_after
    if jumps_after == "sink_tiles" or not work.sink_end.any():
        return work
    walked = work.sink_end + work.k_end - work.k_start
    if jumps_after == "never":
        sink_end = np.zeros_like(walked)
        k_start = np.zeros_like(walked)
    else:
        sink_end = np.minimum(work.sink_end, instance.bn0)
        gap = work.k_start - round_up(problem.sink_tokens, instance.bn0)
        k_start = np.where(sink_end > 0, sink_end + gap, work.k_start)
    return work.with_columns(sink_end=sink_end, k_start=k_start, k_end=k_start + walked - sink_end)


def misses_jump(problem: Problem, instance: ForwardInstance) -> bool:
    """Whether some workgroup visits other tiles than those of its sink tokens and its window."""
    jumps_after = form_of(instance).jumps_after
    if jumps_after == "sink_tiles" or not problem.sink_tokens:
        return False
    works = (_meant(problem, instance, sequence, 0) for sequence in distinct_sequences(problem))
    if jumps_after == "first_tile":
        return any((work.sink_end > instance.bn0).any() for work in works)
    return any(((work.sink_end > 0) & (work.k_end > work.k_start)).any() for work in works)


def refuse_unmodelled_jumps(problem: Problem, instance: ForwardInstance) -> None:
    """Refuse the two cases in which a missed jump does more than change the tiles of a walk."""
    if problem.dropout_p and misses_jump(problem, instance):
        raise NotModelled(
            f"{instance.release} visits the wrong key tiles for these sink tokens, which is not modelled with dropout"
        )
    if problem.sink_logits and not problem.sink_tokens and form_of(instance).jumps_after == "first_tile":
        works = (_meant(problem, instance, sequence, 0) for sequence in distinct_sequences(problem))
        if any(((work.k_start > 0) & (work.k_end > work.k_start + instance.bn0)).any() for work in works):
            raise NotModelled(
                f"with a sink logit and this window, qr of {instance.release} skips keys if its caller sets has_sink, "
                "which is not modelled; sink_jump=right models a caller that does not"
            )


def _meant(problem: Problem, instance: ForwardInstance, sequence: Sequence, head: int) -> Work:
    window = window_of(problem, instance, sequence)
    skipped = instance.skip and sequence.seqlen_q <= problem.min_seqlen_q
    return query_blocks(window, sequence._replace(seqlen_q=0) if skipped else sequence, head, tile_of(instance))
