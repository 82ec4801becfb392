"""What AITER's FP8 forwards add to the bf16 one: a descale factor for each of Q, K and V, and an 8-bit P."""

from dataclasses import replace
from functools import partial

import numpy as np

from fmha_ref.arith.arrays import flush_array
from fmha_ref.arith.casts import Cast
from fmha_ref.arith.formats import BF16, FP32, Format
from fmha_ref.atomics.layout import Role
from fmha_ref.families.aiter.v3.arithmetic import lowest_maximum, lse_of, product
from fmha_ref.families.aiter.v3.objects import ForwardObject
from fmha_ref.families.common import plain_layouts
from fmha_ref.mx.p_cast import cast_unscaled
from fmha_ref.problem.errors import NotModelled
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import DESCALES
from fmha_ref.tiles.records import Forward
from fmha_ref.tiles.scores import LN2, LOG2E
from fmha_ref.tiles.tensors import AttentionMemory


def in_fp8(pipeline: Forward, kernel: ForwardObject, problem: Problem, elements: Format, shipped: bool) -> Forward:
    if kernel.arch == "gfx950" and problem.group not in (1, 2, 4, 8, 16):
        raise NotModelled(
            f"{kernel.name} finds a KV head by a shift of 0 to 4; a GQA ratio of {problem.group} is not modelled"
        )
    inputs = dict.fromkeys("qkv", elements.dtype) | dict.fromkeys(DESCALES, FP32.dtype)
    outputs = plain_layouts(problem, Role.OUTPUT, o=BF16.dtype, lse=FP32.dtype)

    def cast_p(p: np.ndarray, rows: int) -> tuple[np.ndarray, None, object]:
        values, lost = cast_unscaled(p, Cast(elements), rows)
        return values, None, lost

    return replace(
        pipeline,
        layouts=plain_layouts(problem, Role.INPUT, **inputs) + outputs,
        p_cast=cast_p,
        with_scalars=partial(_with_descales, kernel, shipped),
    )


def _with_descales(
    kernel: ForwardObject, shipped: bool, pipeline: Forward, memory: AttentionMemory, head: int
) -> Forward:
    q, k, v = (memory[name].array[0] for name in DESCALES)
    functions, scale, reciprocal = pipeline.functions, np.float32(memory.problem.softmax_scale), pipeline.reciprocal
    pipeline = replace(pipeline, reciprocal=lambda total: flush_array(reciprocal(total) * v), with_scalars=None)
    if kernel.arch == "gfx942":
        # It overwrites the scale with its product by the descales, and does so again for a workgroup's second tile.
        both = product(q, k)
        first, second = (_scaled(pipeline, x, both) for x in (scale, product(scale, both)))
        return replace(first, second=second) if shipped else first
    scale = product(product(q, scale), k)
    return replace(
        pipeline,
        c=product(LOG2E, scale),
        initial_max=-np.inf,
        guarded_max=True,
        lse=lambda maximum, total: flush_array(flush_array(maximum * scale) + flush_array(functions.log2(total) * LN2)),
    )


def _scaled(pipeline: Forward, scale: np.float32, descales: np.float32) -> Forward:
    return replace(
        pipeline,
        c=product(product(LOG2E, scale), descales),
        initial_max=lowest_maximum(pipeline.functions, descales),
        lse=partial(lse_of, True, pipeline.functions, product(scale, descales)),
    )
