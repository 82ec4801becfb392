"""The scalars that a CK forward reads from memory before its first tile: fp8's descales, and a head's sink logit.

They also enter the epilogue, so LSE and the late sink are here too.
"""

from dataclasses import dataclass

import numpy as np

from fmha_ref.arith.arrays import flush_array, fma_array
from fmha_ref.arith.ocml import logf
from fmha_ref.arith.special import SpecialFunctions
from fmha_ref.families.ck.build import CkBuild
from fmha_ref.families.ck.forward_forms import FIXED_P_SCALE, form_of
from fmha_ref.families.ck.instances import ForwardInstance
from fmha_ref.problem.tensors import DESCALES
from fmha_ref.tiles.elementwise import LOG2E, LOG2E_64, ONE
from fmha_ref.tiles.memory import AttentionMemory
from fmha_ref.tiles.ops import Ops, Tile
from fmha_ref.tiles.softmax import Epilogue, Scalars
from fmha_ref.tiles.work import WorkRow

WITHOUT_SINK = 1  # the `variant` of a split that leaves the sink logit to an earlier split


def lse_of(
    functions: SpecialFunctions, instance: ForwardInstance, m: np.ndarray, total: np.ndarray, scalars: Scalars
) -> np.ndarray:
    """m in base e, plus log l. The source has a double constant here, so the last steps are float64."""
    log_sum = logf(functions, total).astype(np.float64)
    scaled_max = (m if instance.transform else flush_array(scalars.scale_log2 * m)).astype(np.float64)
    if form_of(instance).float32_log2e:
        lse = fma_array(scaled_max, 1 / np.float64(LOG2E), log_sum)
    else:
        lse = scaled_max / LOG2E_64 + log_sum
    return flush_array(lse.astype(np.float32))


def read_scalars(
    build: CkBuild, instance: ForwardInstance, scalars: Scalars, memory: AttentionMemory, work: WorkRow
) -> Scalars:
    """A workgroup's scalars, with the descales and its head's sink logit taken in."""
    if instance.dtype == "fp8":
        scalars = _with_descales(build, instance, scalars, memory)
    if not memory.problem.sink_logits or work.variant == WITHOUT_SINK:
        return scalars
    sink = memory["sink"].array[work.head]
    if sink == -np.inf:
        return scalars
    form = form_of(instance)
    score = _flushed(sink / (scalars.scale_log2 if form.cancels_descales else build.scale_log2))
    logit = _flushed(score * scalars.scale_log2)
    if form.late_sink:
        return scalars._replace(sink_logit=logit, empty_lse=float(logit))
    if score == -np.inf:
        return scalars
    initial_max = _sink_max(instance, score, logit, scalars.scale_log2)
    return scalars._replace(initial_max=float(initial_max), initial_sum=1.0, empty_lse=float(logit))


def _with_descales(build: CkBuild, instance: ForwardInstance, scalars: Scalars, memory: AttentionMemory) -> Scalars:
    q, k, v = (memory[name].array[0] for name in DESCALES)
    if build.release.reads_descales:
        scale_log2 = _flushed(_flushed(scalars.scale_log2 * q) * k)
    else:  # The caller passes scale_s = scale * q * k, scale_p = the largest fp8, and scale_o = v / scale_p.
        scale_log2 = np.float32(float(scalars.scale * q * k) * LOG2E_64)
    scalars = scalars._replace(scale_log2=scale_log2)
    if form_of(instance).p_scale == "fixed":
        return scalars._replace(early_o_scale=_flushed(v / np.float32(FIXED_P_SCALE)))
    if form_of(instance).p_scale == "blocks":
        return scalars._replace(reciprocal_scale=v)
    # P was multiplied by the largest element before its cast.
    return scalars._replace(late_o_scale=_flushed(v / np.float32(build.elements.largest)))


def _sink_max(instance: ForwardInstance, score: np.float32, logit: np.float32, scale_log2: np.float32) -> np.float32:
    """The sink is a first key without a value, so m starts at its score. `score` is its Q K^T, times ln 2."""
    form = form_of(instance)
    scaled = instance.transform in form.scales_sink_with
    if instance.splits and scaled:  # both products are float64
        return np.float32(float(score) * LOG2E_64 * float(scale_log2))
    start = logit if scaled else score
    return start * LOG2E if form.float32_log2e else np.float32(float(start) * LOG2E_64)


@dataclass(frozen=True, kw_only=True)
class LateSink(Epilogue):
    """The sink is a last key without a value, so that it cannot push P down out of fp8's range."""

    max_is_scaled: bool  # A bias or another transform has already scaled the scores, and so m.

    def normalise(self, ops: Ops, o: Tile, m: np.ndarray, total: np.ndarray, scalars: Scalars) -> np.ndarray:
        """One more update of the softmax, and then the division. A row that has only the sink gets an O of +0."""
        logit = scalars.sink_logit
        if logit is None:
            return super().normalise(ops, o, m, total, scalars)
        sink = np.float32(float(logit) * LOG2E_64)
        scale_log2 = ONE if self.max_is_scaled else scalars.scale_log2
        new_max = np.fmax(flush_array(scale_log2 * m), sink)
        alpha, sink_p = ops.exp2(np.stack([fma_array(scale_log2, m, -new_max), sink - new_max]))
        new_total = flush_array(fma_array(total, alpha, sink_p))
        lse = flush_array((new_max.astype(np.float64) / LOG2E_64 + logf(ops.functions, new_total)).astype(np.float32))

        only_sink = ((total == 0) | (logit == np.inf)) & ~np.isnan(logit)
        factors = np.where(only_sink, np.float32(0), flush_array(alpha / new_total))
        o.mT[ops.array(factors == 0)] = 0
        ops.scale_rows(o, ops.array(factors))
        return np.where(only_sink, logit, lse)


def _flushed(x: np.float32) -> np.float32:
    return flush_array(np.array([x], np.float32))[0]
