"""A 16-bit attention problem as a block-scaled one."""

from dataclasses import replace

import numpy as np

from fmha_ref.arith.formats import format_of
from fmha_ref.mx.blocks import ScaleRule, quantise
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.problem import DType
from fmha_ref.problem.tensors import (
    ELEMENT_TYPES,
    SCALE_TYPE,
    input_names,
    length_tensors,
    logical_shapes,
    row_range,
)


def quantise_case(case: Case, dtype: DType = "mxfp8", rule: ScaleRule = "round_up") -> Case:
    """The forward pass of a bf16 or fp16 case, with q, k and v in blocks along the axis that each is summed over.

    That is the head dim of q and k, and the keys of v, whose blocks restart at each sequence. Gaps between sequences
    become zeros. Outputs, the kernel spec and the placement belong to the 16-bit problem, and are left out.
    """
    if dtype not in ("mxfp8", "mxfp4"):
        raise BadInput(f"dtype is {dtype!r}; a case is quantised to mxfp8 or mxfp4")
    if case.problem.dtype not in ("bf16", "fp16"):
        raise BadInput(f"the inputs are {case.problem.dtype} already; only bf16 and fp16 are quantised")
    problem = replace(case.problem, dtype=dtype)
    form = format_of(ELEMENT_TYPES[dtype][0])
    shapes = logical_shapes(problem)
    tensors = {name: case.tensors[name] for name in input_names(case.problem, "forward")} | length_tensors(problem)
    if problem.bias:
        tensors["bias"] = tensors["bias"].astype(np.float32)
    for name in "qkv":
        source = tensors[name]
        scale_name = f"{name}_scale"
        elements = np.zeros(source.shape, form.dtype)
        scales = np.ones(shapes[scale_name], SCALE_TYPE)
        for sequence in problem.sequences:
            batch = () if problem.varlen else (sequence.batch,)
            rows, blocks = ((*batch, row_range(problem, each, sequence)) for each in (name, scale_name))
            elements[rows], scales[blocks] = quantise(source[rows], form, 0 if name == "v" else -1, rule)
        tensors[name], tensors[scale_name] = elements, scales
    note = f"q, k and v are quantised from {case.problem.dtype} to {dtype} by the {rule} rule"
    return Case(problem, "forward", tensors, None, Placement(), case.selection, notes=(*case.notes, note))
