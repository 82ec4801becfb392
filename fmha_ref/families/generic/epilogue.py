"""How a described forward ends: the division by l, the forms of LSE, a late sink, and the merge of key splits."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fmha_ref.arith.arrays import fma_array
from fmha_ref.families.generic.steps import Steps
from fmha_ref.problem.errors import NotModelled
from fmha_ref.tiles.elementwise import LN2, LOG2E, ONE, Rescale
from fmha_ref.tiles.mask import Window
from fmha_ref.tiles.ops import Ops, Tile
from fmha_ref.tiles.softmax import Epilogue, OnlineSoftmax, Scalars
from fmha_ref.tiles.sums import flushed

Lse = Callable[[np.ndarray, np.ndarray, Scalars], np.ndarray]


@dataclass(frozen=True, kw_only=True)
class DescribedEpilogue(Epilogue):
    """A row without keys gets an O of 0."""

    divides: bool  # O / l, and not O * (1 / l)
    empty_lse: float
    sink_term: Callable[[np.ndarray, Scalars], np.ndarray]  # from m: what a late sink adds to l

    def normalise(self, ops: Ops, o: Tile, m: np.ndarray, total: np.ndarray, scalars: Scalars) -> np.ndarray:
        """See `Epilogue`."""
        is_empty = total == 0
        empty_lse = self.empty_lse
        if scalars.sink_logit is not None:
            total = total + self.sink_term(m, scalars)
            empty_lse = scalars.empty_lse
            # Where that overflows, the keys weigh nothing beside the sink. A kernel that stores inf there is wrong.
            is_outweighed = total == np.inf
            ops.scale_rows(o, ops.array(np.where(is_outweighed & ~is_empty, np.float32(0), ONE)))
            is_empty |= is_outweighed
        total = np.where(is_empty, ONE, total)
        if self.divides and scalars.reciprocal_scale is None:
            o[...] = ops.array(flushed(ops.numpy(o) / total[:, None], ops.ftz))
            lse = self.lse(m, total, scalars)
        else:
            lse = super().normalise(ops, o, m, total, scalars)
        return np.where(is_empty, np.float32(empty_lse), lse)


def epilogue_of(steps: Steps, softmax: OnlineSoftmax) -> DescribedEpilogue:
    """The steps after the last tile."""

    def scaled_max(m: np.ndarray, scalars: Scalars) -> np.ndarray:
        return m if softmax.rescale is Rescale.SCALED else m * steps.last_factor(scalars)

    power = steps.power(steps.in_base_e)

    def sink_term(m: np.ndarray, scalars: Scalars) -> np.ndarray:
        assert scalars.sink_logit is not None
        logit = scalars.sink_logit if steps.in_base_e else scalars.sink_logit * LOG2E
        return power(logit - scaled_max(m, scalars))

    return DescribedEpilogue(
        reciprocal=_reciprocal(steps),
        divides=steps.choices["divide"] == "exact",
        lse=_lse(steps, softmax, scaled_max),
        empty_lse=_empty_lse(steps) if steps.choices.number("splits") == 1 else -np.inf,
        sink_term=sink_term,
    )


def _reciprocal(steps: Steps) -> Callable[[np.ndarray], np.ndarray]:
    return steps.functions.rcp if steps.choices["divide"] == "approximate" else np.reciprocal


def _empty_lse(steps: Steps) -> float:
    """The option is read only if the mask can leave a row without keys."""
    problem = steps.problem
    for sequence in {each._replace(batch=0, start_q=0, start_k=0) for each in problem.sequences}:
        window = Window.of(problem, sequence, row_tail=True)
        if problem.bias or min(window.x, sequence.seqlen_k) < 1 or sequence.seqlen_q - window.y >= sequence.seqlen_k:
            return float(steps.choices["empty_lse"])
    return -np.inf


def _lse(steps: Steps, softmax: OnlineSoftmax, scaled_max: Callable[[np.ndarray, Scalars], np.ndarray]) -> Lse:
    """LSE = the maximum + log l, in the base that is stored. Each term is a product, which the add may fuse."""
    form = steps.choices["lse_form"]
    base_e = not steps.lse_in_base_2
    to_base = ONE if base_e == steps.in_base_e else LN2 if base_e else LOG2E
    scales_scores = steps.choices["scale_at"] == "scores"
    if form == "fma_score" and (softmax.rescale is Rescale.SCALED or steps.has_transform):
        raise NotModelled("lse_form=fma_score needs the maximum of unscaled scores, which rescale=scaled does not keep")
    if form == "divide" and to_base != LN2:
        raise NotModelled("lse_form=divide needs exponents in base 2, and lse_base=e")
    logarithm, factor = steps.logarithm(steps.in_base_e if form == "sum" else base_e)

    def lse(m: np.ndarray, total: np.ndarray, scalars: Scalars) -> np.ndarray:
        maximum = scaled_max(m, scalars)
        log = logarithm(total)
        if form == "sum":
            return (maximum + log * factor) * to_base
        if form == "fma_max":
            return fma_array(maximum, to_base, log * factor)
        if form == "fma_log":
            return fma_array(log, factor, maximum * to_base)
        if form == "fma_score":
            scale = scalars.scale if base_e and scales_scores else steps.last_factor(scalars) * to_base
            return fma_array(m, scale, log * factor)
        return (maximum / LOG2E if form == "divide" else maximum * to_base) + log * factor

    return lse


def merge_of(steps: Steps) -> Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]:
    """The combine launch. Each split has a normalised O and an LSE, so the merge is a softmax over the splits."""
    choices = steps.choices
    power = steps.power(base_e=not steps.lse_in_base_2)
    logarithm, factor = steps.logarithm(base_e=not steps.lse_in_base_2)
    relative_to = choices["merge"]
    fused = choices["merge_fma"]
    part_cast = steps.cast("out_cast", steps.o_format) if choices["split_o"] == "cast" else None
    divides = choices["divide"] == "exact"
    reciprocal = _reciprocal(steps)
    empty_lse = np.float32(_empty_lse(steps))

    def added(o: np.ndarray, alpha: np.ndarray, part: np.ndarray, weight: np.ndarray) -> np.ndarray:
        if fused == "part":
            return fma_array(weight, part, o * alpha)
        return fma_array(o, alpha, weight * part) if fused == "sum" else o * alpha + weight * part

    def merge(parts: np.ndarray, part_lse: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        parts = part_cast.round(parts) if part_cast else parts
        part_lse = part_lse[..., None]
        m = np.fmax.reduce(part_lse) if relative_to == "max" else np.full_like(part_lse[0], -np.inf)
        total = np.zeros_like(m)
        o = np.zeros_like(parts[0])
        for part, lse in zip(parts, part_lse, strict=True):
            new_m = np.fmax(m, lse)
            offset = np.where(new_m == -np.inf, np.float32(0), new_m)
            alpha = power(m - offset)
            weight = power(lse - offset)
            o = added(o, alpha, part, weight)
            total = total * alpha + weight if fused == "none" else fma_array(total, alpha, weight)
            m = new_m
        is_empty = total == 0
        total = np.where(is_empty, ONE, total)
        merged = np.where(is_empty, np.float32(0), m + logarithm(total) * factor)
        if relative_to == "lse":  # a second walk, whose weights need no division
            o = np.zeros_like(o)
            for part, lse in zip(parts, part_lse, strict=True):
                o = added(o, np.ones_like(m), part, power(lse - merged))
        else:
            o = o / total if divides else o * reciprocal(total)
        return o, np.where(is_empty, empty_lse, merged)[:, 0]

    return merge
