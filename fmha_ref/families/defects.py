"""What the families share in deciding whether a known defect changes a problem's result.

A family lists a `Defect` if the problem's shapes and strides can reach it. The defect's `shows_in` then tests the
values of a run. This module has the tests on shapes and on values, and the defects that several families have.
"""

from collections.abc import Iterator

import numpy as np

from fmha_ref.families.kernel import Defect
from fmha_ref.problem.blocks import largest_magnitude
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.problem import Problem, Sequence
from fmha_ref.problem.tensors import Tensors
from fmha_ref.tiles.host import placed_strides
from fmha_ref.tiles.mask import Window
from fmha_ref.tiles.pipeline import Pipeline

# In base 2. From here on a score's rounding error is several octaves, which is enough to overflow a narrow P.
_HUGE_SCORE = 2.0**26


def distinct_sequences(problem: Problem) -> Iterator[Sequence]:
    """One sequence for each pair of lengths, among those that the kernel has rows to compute for."""
    seen = set()
    # In batch mode all sequences are alike, and a batch may be very large.
    sequences = problem.sequences if problem.varlen else [Sequence(0, problem.seqlens_q[0], problem.seqlens_k[0], 0, 0)]
    for sequence in sequences:
        lengths = sequence.seqlen_q, sequence.seqlen_k
        if sequence.seqlen_q > problem.min_seqlen_q and lengths not in seen:
            seen.add(lengths)
            yield sequence


def with_keys(problem: Problem) -> list[Sequence]:
    """The distinct sequences that have at least one key, and so have scores."""
    return [sequence for sequence in distinct_sequences(problem) if sequence.seqlen_k]


def left_edge_hides_a_key(problem: Problem, sequence: Sequence) -> bool:
    """Whether the window's left edge hides a key from some row."""
    return Window.of(problem, sequence, row_tail=True).y < sequence.seqlen_q


def right_edge_hides_a_key(problem: Problem, sequence: Sequence) -> bool:
    """Whether the window's right edge, which is a causal mask's diagonal, hides a key from some row."""
    return Window.of(problem, sequence, row_tail=True).x < sequence.seqlen_k


def hides_scores(problem: Problem, sequence: Sequence, tile_keys: int) -> bool:
    """Whether the kernel sets some score to -inf: by the mask, or as padding of the last key tile."""
    masked = left_edge_hides_a_key(problem, sequence) or right_edge_hides_a_key(problem, sequence)
    return masked or sequence.seqlen_k % tile_keys != 0


def misaddressed(pipeline: Pipeline, launch: str, problem: Problem, placement: Placement) -> list[str]:
    """The tensors that a launch addresses with strides that are not their own."""
    layouts = {layout.name: layout for layout in pipeline.layouts}
    found = []
    for name, guard in pipeline.guards[launch].items():
        if name not in layouts or not (guard.strides_of or guard.assumed):
            continue
        own = placed_strides(pipeline, problem, placement, name)
        used = placed_strides(pipeline, problem, placement, guard.strides_of or name) | dict(guard.assumed)
        if any(used.get(axis) != stride and layouts[name].extent(axis) > 1 for axis, stride in own.items()):
            found.append(name)
    return found


def has_broadcast_rows(problem: Problem, placement: Placement, name: str) -> bool:
    """Whether a tensor has a row stride of 0."""
    strides = placement[name].strides
    return strides is not None and len(strides) == (3 if problem.varlen else 4) and strides[-3] == 0


def broadcast_do(what: str) -> Defect:
    """The defect of a kernel that mishandles a broadcast dO. `what` ends the sentence that describes it."""
    return Defect(
        "broadcast-do",
        f"dO has a row stride of 0, as autograd gives it after a sum or a mean over the sequence, and {what}.",
        "Make the gradient contiguous: do.contiguous(), or out.register_hook(lambda grad: grad.contiguous()).",
        shows_in=lambda tensors: is_nonzero(tensors, "do"),
        findings=("do",),
    )


def scale_not_positive(problem: Problem) -> Iterator[Defect]:
    """The defect, if the scale is 0 or negative, of a kernel that multiplies a score of -inf by the scale."""
    if problem.softmax_scale <= 0:
        yield Defect(
            "scale-not-positive",
            "The kernel masks the scores and takes their maximum before it scales them, so it needs a positive "
            "softmax scale.",
            "Move the sign, or the zero, into Q.",
        )


def no_queries(problem: Problem) -> Iterator[Defect]:
    """The defect, if a sequence has keys and no queries, of a backward whose workgroups then return at once."""
    if any(keys and not rows for rows, keys in zip(problem.seqlens_q, problem.seqlens_k, strict=True)):
        yield Defect(
            "no-queries",
            "The backward never stores dK and dV of a sequence without queries.",
            "Zero dK and dV before the call, or leave such sequences out.",
            findings=("dk", "dv"),
        )


def huge_score(problem: Problem) -> Defect:
    """The defect of a forward whose exponent is fma(scale, score, -(scale * maximum)).

    At the maximum, that exponent is not 0 but the rounding error of the product, which grows with the score.
    """

    def shows_in(tensors: Tensors) -> bool:
        # Scores beyond float32 overflow in any kernel, so that is no defect.
        if "o" not in tensors or not _HUGE_SCORE <= score_bound(problem, tensors) < 2.0**128:
            return False
        o = tensors["o"].astype(np.float32)
        if "lse" not in tensors:
            return not np.isfinite(o).all()
        lse = np.moveaxis(tensors["lse"], -1, -2)
        lost = ~np.isfinite(o).all(-1) | ~o.any(-1)
        lost &= ~(abs(lse) < _HUGE_SCORE / 2)  # written so that a NaN counts as huge
        if _has_rows_without_keys(problem):
            lost &= lse != -np.inf
        return bool(lost.any())

    return Defect(
        "huge-score",
        "A row's largest score is so large that rounding scale x max takes P out of range: O is 0 or not finite.",
        "Keep the scaled scores below 2^24.",
        shows_in=shows_in,
        rare=True,
    )


def _has_rows_without_keys(problem: Problem) -> bool:
    for sequence in distinct_sequences(problem):
        window = Window.of(problem, sequence, row_tail=True)
        if not sequence.seqlen_k or window.x <= 0 or sequence.seqlen_q - window.y >= sequence.seqlen_k:
            return True
    return False


def score_bound(problem: Problem, tensors: Tensors) -> float:
    """A bound on the magnitude of every scaled score, in base 2. It is NaN or infinite if Q or K is."""
    bound = problem.hdim_q * abs(problem.softmax_scale) / np.log(2)
    for name in ("q", "k", "q_descale", "k_descale", "q_scale", "k_scale"):
        if name in tensors:
            bound *= largest_magnitude(tensors[name])
    return float(bound)


def is_nonzero(tensors: Tensors, name: str) -> bool:
    """Whether a tensor may hold something other than 0. One that is not given may hold anything."""
    return name not in tensors or largest_magnitude(tensors[name]) != 0


def is_finite(tensors: Tensors, *names: str) -> bool:
    """Whether those of these tensors that are given hold only finite values."""
    return all(np.isfinite(largest_magnitude(tensors[name])) for name in names if name in tensors)


def descales_matter(tensors: Tensors) -> bool:
    """Whether it changes a score to multiply it by the descales of Q and K once more."""
    return "q_descale" not in tensors or bool(tensors["q_descale"][0] * tensors["k_descale"][0] != 1)
