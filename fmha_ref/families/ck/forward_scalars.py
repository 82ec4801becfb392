"""The scalars that a CK forward reads from memory before its first tile: fp8's descales, and a head's sink logit."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fmha_ref.arith.arrays import flush_array, fma_array
from fmha_ref.arith.special import SpecialFunctions
from fmha_ref.families.ck.build import Build
from fmha_ref.families.ck.device_math import logf
from fmha_ref.families.ck.forward_forms import FIXED_P_SCALE, form_of, transform_of
from fmha_ref.families.ck.instances import ForwardInstance
from fmha_ref.problem.tensors import DESCALES
from fmha_ref.tiles.records import ONE, Forward
from fmha_ref.tiles.scores import LOG2E, LOG2E_64
from fmha_ref.tiles.tensors import AttentionMemory


def lse_formula(
    functions: SpecialFunctions, instance: ForwardInstance, c: np.float32
) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """The source has a double constant here, so the last steps are float64."""

    def lse(maximum: np.ndarray, total: np.ndarray) -> np.ndarray:
        ln = logf(functions, total).astype(np.float64)
        x = (maximum if transform_of(instance) else flush_array(c * maximum)).astype(np.float64)
        exact = fma_array(x, 1 / np.float64(LOG2E), ln) if form_of(instance).float32_log2e else x / LOG2E_64 + ln
        return flush_array(exact.astype(np.float32))

    return lse


def with_scalars(
    build: Build, instance: ForwardInstance, kernel: Forward, memory: AttentionMemory, head: int
) -> Forward:
    if instance.dtype == "fp8":
        kernel = _with_descales(build, instance, kernel, memory)
    if not memory.problem.sink_logits or (sink := memory["sink"].array[head]) == -np.inf:
        return kernel
    form = form_of(instance)
    score = _flushed(sink / (kernel.c if form.cancels_descales else build.c))
    if form.late_sink:
        return _with_late_sink(instance, kernel, _flushed(score * kernel.c))
    return _with_sink(instance, kernel, score)


def _with_descales(build: Build, instance: ForwardInstance, kernel: Forward, memory: AttentionMemory) -> Forward:
    q, k, v = (memory[name].array[0] for name in DESCALES)
    if not build.release.reads_descales:  # the caller folds them into the arguments
        c = np.float32(float(np.float32(memory.problem.softmax_scale) * q * k) * LOG2E_64)
    else:
        c = _flushed(_flushed(kernel.c * q) * k)
    scaled = replace(kernel, c=c, lse=lse_formula(kernel.functions, instance, c))
    if form_of(instance).p_scale == "fixed":
        return replace(scaled, early_o_scale=_flushed(v / np.float32(FIXED_P_SCALE)))
    if form_of(instance).p_scale == "blocks":
        return replace(scaled, reciprocal=lambda total: flush_array(kernel.reciprocal(total) * v))
    return replace(scaled, o_scale=_flushed(v / np.float32(build.elements.largest)))  # P was cast times the largest


def _with_sink(instance: ForwardInstance, kernel: Forward, score: np.float32) -> Forward:
    """The logit is a first key without a value. `score` is what Q.K would be for it, times ln 2."""
    if score == -np.inf:
        return kernel
    form, logit = form_of(instance), _flushed(score * kernel.c)
    scaled = transform_of(instance) in form.scales_sink_with
    start = logit if scaled else score
    maximum = start * LOG2E if form.float32_log2e else np.float32(float(start) * LOG2E_64)
    if instance.splits and scaled:  # both products are float64
        maximum = np.float32(float(score) * LOG2E_64 * float(kernel.c))
    unseeded = replace(kernel, with_scalars=None) if instance.splits else None
    return replace(kernel, initial_max=float(maximum), initial_sum=1.0, empty_lse=float(logit), second=unseeded)


def _with_late_sink(instance: ForwardInstance, kernel: Forward, logit: np.float32) -> Forward:
    """The logit is a last key without a value, so that it cannot push P down out of fp8's range."""
    functions, sink = kernel.functions, np.float32(float(logit) * LOG2E_64)
    c = ONE if transform_of(instance) else kernel.c

    def finish(maximum: np.ndarray, total: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        merged = np.fmax(flush_array(c * maximum), sink)
        weights = np.stack([fma_array(c, maximum, -merged), sink - merged])
        keys, own = functions.exp2(weights, weights)
        whole = flush_array(fma_array(total, keys, own))
        lse = flush_array((merged.astype(np.float64) / LOG2E_64 + logf(functions, whole)).astype(np.float32))
        alone = ((total == 0) | (logit == np.inf)) & ~np.isnan(logit)
        return np.where(alone, np.float32(0), flush_array(keys / whole)), np.where(alone, logit, lse)

    return replace(kernel, late_sink=finish, empty_lse=float(logit))


def _flushed(x: np.float32) -> np.float32:
    return flush_array(np.array([x], np.float32))[0]
