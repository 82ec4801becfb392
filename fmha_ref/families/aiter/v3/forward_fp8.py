"""What AITER's FP8 forwards add to the bf16 one: a descale factor for each of Q, K and V, and an 8-bit P."""

from dataclasses import replace
from functools import partial

import numpy as np

from fmha_ref.arith.arrays import flush_array
from fmha_ref.arith.casts import Cast
from fmha_ref.arith.formats import BF16, FP32, Format
from fmha_ref.arith.special import SpecialFunctions
from fmha_ref.atomics.layout import Role
from fmha_ref.families.aiter.v3.arithmetic import lowest_maximum, lse_of, product
from fmha_ref.families.aiter.v3.objects import ForwardObject
from fmha_ref.families.common import plain_layouts
from fmha_ref.mx.p_cast import CastCounts, cast_unscaled
from fmha_ref.problem.errors import NotModelled
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import DESCALES
from fmha_ref.tiles.elementwise import LN2, LOG2E
from fmha_ref.tiles.forward import Forward
from fmha_ref.tiles.softmax import CastNarrowP, Scalars
from fmha_ref.tiles.tensors import AttentionMemory
from fmha_ref.tiles.work import WorkRow

SECOND_TILE = 1  # the `variant` of work that a workgroup does after another tile


def in_fp8(pipeline: Forward, kernel: ForwardObject, problem: Problem, elements: Format, shipped: bool) -> Forward:
    if kernel.arch == "gfx950" and problem.group not in (1, 2, 4, 8, 16):
        raise NotModelled(
            f"{kernel.name} finds a KV head by a shift of 0 to 4; a GQA ratio of {problem.group} is not modelled"
        )
    inputs = dict.fromkeys("qkv", elements.dtype) | dict.fromkeys(DESCALES, FP32.dtype)
    outputs = plain_layouts(problem, Role.OUTPUT, o=BF16.dtype, lse=FP32.dtype)

    def cast_p(p: np.ndarray, rows: int) -> tuple[np.ndarray, None, CastCounts]:
        values, lost = cast_unscaled(p, Cast(elements), rows)
        return values, None, lost

    functions = pipeline.functions
    layouts = plain_layouts(problem, Role.INPUT, **inputs) + outputs
    pipeline = replace(pipeline, layouts=layouts, cast_p=CastNarrowP(cast_p))
    if kernel.arch == "gfx942":
        return replace(
            pipeline,
            read_scalars=partial(_read_descales_gfx942, functions, shipped),
            epilogue=replace(pipeline.epilogue, lse=partial(lse_of, True, functions)),
        )

    def lse(m: np.ndarray, total: np.ndarray, scalars: Scalars) -> np.ndarray:
        return flush_array(flush_array(m * scalars.scale) + flush_array(functions.log2(total) * LN2))

    return replace(
        pipeline,
        read_scalars=_read_descales_gfx950,
        softmax=replace(pipeline.softmax, guarded_max=True),
        epilogue=replace(pipeline.epilogue, lse=lse),
    )


def _read_descales_gfx942(
    functions: SpecialFunctions, shipped: bool, scalars: Scalars, memory: AttentionMemory, work: WorkRow
) -> Scalars:
    q, k, v = (memory[name].array[0] for name in DESCALES)
    descale = product(q, k)
    scale = scalars.scale
    # The kernel overwrites the scale with its product by the descales, so a second tile has them twice.
    if shipped and work.variant == SECOND_TILE:
        scale = product(scale, descale)
    return scalars._replace(
        scale_log2=product(product(LOG2E, scale), descale),
        scale=product(scale, descale),
        initial_max=lowest_maximum(functions, descale),
        reciprocal_scale=v,
    )


def _read_descales_gfx950(scalars: Scalars, memory: AttentionMemory, work: WorkRow) -> Scalars:
    q, k, v = (memory[name].array[0] for name in DESCALES)
    scale = product(product(q, scalars.scale), k)
    return scalars._replace(scale_log2=product(LOG2E, scale), scale=scale, initial_max=-np.inf, reciprocal_scale=v)
