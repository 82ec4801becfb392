"""How a described forward ends: the division by l, the forms of LSE, and a late sink."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fmha_ref.arith.arrays import fma_array
from fmha_ref.families.generic.steps import Function, Steps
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


@dataclass(frozen=True, kw_only=True)
class UndividedEpilogue(Epilogue):
    """Of a split that leaves the division by l to the merge."""

    def normalise(self, ops: Ops, o: Tile, m: np.ndarray, total: np.ndarray, scalars: Scalars) -> np.ndarray:
        """See `Epilogue`."""
        ops.scale(o, scalars.reciprocal_scale)
        return self.lse(m, total, scalars)


def epilogue_of(steps: Steps, softmax: OnlineSoftmax) -> Epilogue:
    """The steps after the last tile."""

    def scaled_max(m: np.ndarray, scalars: Scalars) -> np.ndarray:
        return m if softmax.rescale is Rescale.SCALED else m * steps.last_factor(scalars)

    power = steps.power(steps.in_base_e)

    def sink_term(m: np.ndarray, scalars: Scalars) -> np.ndarray:
        assert scalars.sink_logit is not None
        logit = scalars.sink_logit if steps.in_base_e else scalars.sink_logit * LOG2E
        return power(logit - scaled_max(m, scalars))

    def maximum(m: np.ndarray, total: np.ndarray, scalars: Scalars) -> np.ndarray:
        return scaled_max(m, scalars)

    if steps.stores_sums and steps.choices["merge"] == "undivided":
        return UndividedEpilogue(reciprocal=np.reciprocal, lse=maximum)
    return DescribedEpilogue(
        reciprocal=reciprocal_of(steps),
        divides=steps.choices["divide"] == "exact",
        lse=maximum if steps.stores_sums else _lse(steps, softmax, scaled_max),
        empty_lse=empty_lse_of(steps) if steps.splits == 1 else -np.inf,
        sink_term=sink_term,
    )


def reciprocal_of(steps: Steps) -> Function:
    """1 / l."""
    return steps.functions.rcp if steps.choices["divide"] == "approximate" else np.reciprocal


def empty_lse_of(steps: Steps) -> float:
    """The LSE of a row without keys. The option is read only if the mask can leave a row without keys."""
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
