"""The scalars that a CK forward reads from memory before its first tile: fp8's descales, and a head's sink logit."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fmha_ref.arith.arrays import flush_array, fma_array
from fmha_ref.arith.special import SpecialFunctions
from fmha_ref.atomics.memory import Memory
from fmha_ref.kernels.ck.build import Build
from fmha_ref.kernels.ck.device_math import logf
from fmha_ref.kernels.ck.forward_forms import form_of, transform_of
from fmha_ref.kernels.ck.instances import ForwardInstance
from fmha_ref.problem.tensors import DESCALES
from fmha_ref.tiles.records import Forward
from fmha_ref.tiles.scores import LOG2E, LOG2E_64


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


def with_scalars(build: Build, instance: ForwardInstance, kernel: Forward, memory: Memory, head: int) -> Forward:
    if instance.dtype == "fp8":
        kernel = _with_descales(build, instance, kernel, memory)
    if memory.problem.sink_logits:
        kernel = _with_sink(instance, kernel, memory["sink"].array[head] / build.c)  # the scale without descales
    return kernel


def _with_descales(build: Build, instance: ForwardInstance, kernel: Forward, memory: Memory) -> Forward:
    q, k, v = (memory[name].array[0] for name in DESCALES)
    if build.version == 2025:  # the kernel has no descales: the caller folds them into its arguments
        c = np.float32(float(np.float32(memory.problem.softmax_scale) * q * k) * LOG2E_64)
    else:
        c = _flushed(_flushed(kernel.c * q) * k)
    scaled = replace(kernel, c=c, lse=lse_formula(kernel.functions, instance, c))
    if form_of(instance).block_scaled_p:
        return replace(scaled, reciprocal=lambda total: flush_array(kernel.reciprocal(total) * v))
    return replace(scaled, o_scale=_flushed(v / np.float32(build.elements.largest)))  # P was cast times the largest


def _with_sink(instance: ForwardInstance, kernel: Forward, score: np.float32) -> Forward:
    """The logit is a first key without a value. `score` is what Q.K would be for it, times ln 2."""
    if score == -np.inf:
        return kernel
    form, logit = form_of(instance), _flushed(score * kernel.c)
    start = logit if transform_of(instance) in form.scales_sink_with else _flushed(score)
    maximum = start * LOG2E if form.float32_log2e else np.float32(float(start) * LOG2E_64)
    return replace(kernel, initial_max=float(maximum), initial_sum=1.0, empty_lse=float(logit))


def _flushed(x: np.float32) -> np.float32:
    return flush_array(np.array([x], np.float32))[0]
