"""A 16-bit case in 8 or 4 bits, and its error: what quantising the inputs costs, and what the kernel adds."""

from dataclasses import dataclass, replace
from typing import Literal, get_args

import numpy as np

from fmha_ref.arith.formats import E4M3
from fmha_ref.arith.from_float64 import round_once
from fmha_ref.arith.gpus import GPUS
from fmha_ref.backends.float64 import attention
from fmha_ref.backends.interface import Run
from fmha_ref.families.spec import Spec
from fmha_ref.mx.cases import quantise_case
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import BadInput, NotModelled
from fmha_ref.problem.options import check_choice
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.pools import pool_names
from fmha_ref.problem.selection import Selection
from fmha_ref.problem.tensors import head_of, input_names, is_pool, length_tensors
from fmha_ref.problem.untouched import untouched_zeros

Quantised = Literal["fp8", "mxfp8", "mxfp4"]


def quantised(case: Case, dtype: Quantised, placement: Placement) -> Case:
    """The forward of a 16-bit case under the same spec, with q, k and v in this type and at these places."""
    check_choice("quantise", dtype, get_args(Quantised))
    if case.problem.dtype not in ("bf16", "fp16"):
        raise BadInput(f"the inputs are {case.problem.dtype} already; only bf16 and fp16 are quantised")
    if case.problem.paging and dtype != "fp8":
        raise NotModelled(f"paged KV is not modelled with {dtype}")
    if dtype == "fp8" and case.lacks_inputs:
        raise BadInput("fp8's scales need whole tensors, but only the chosen heads were kept. Give the whole inputs")
    coarse = _to_fp8(case) if dtype == "fp8" else quantise_case(case, dtype)
    return replace(coarse, kernel=case.kernel, placement=placement)


def _to_fp8(case: Case) -> Case:
    """One scale for each tensor takes its largest magnitude to the largest of the GPU's e4m3."""
    gpu = GPUS.get(Spec.parse(case.kernel).arch) if case.kernel else None
    form = (gpu and gpu.fp8) or E4M3
    problem = replace(case.problem, dtype="fp8")
    tensors = {name: case.tensors[name] for name in input_names(case.problem, "forward")} | length_tensors(problem)
    if problem.bias:
        tensors["bias"] = tensors["bias"].astype(np.float32)
    pages = case.pages_to_copy
    for name in ("q", *(pool_names(problem) or "kv")):
        values = tensors[name]
        heads = (head_of(problem, name, values, *head) for head in Selection().slices(problem))  # not the gaps
        sizes = (abs(x.astype(np.float32)) for x in heads)
        largest = max(x[np.isfinite(x)].max(initial=0) for x in sizes)
        descale = largest / np.float32(form.largest) or np.float32(1)
        held = pages if is_pool(problem, name) and pages is not None else ...
        scaled = np.clip(values[held].astype(np.float32) / descale, -form.largest, form.largest)
        tensors[name] = untouched_zeros(values.shape, form.dtype)
        tensors[name][held] = round_once(scaled.astype(np.float64), form.dtype)
        tensors[f"{name}_descale"] = np.array([descale], np.float32)
    tensors.setdefault("v_descale", tensors["k_descale"])  # MLA's V is a part of K
    note = f"q, k and v are quantised from {case.problem.dtype} to {form.name}, with one scale each"
    return Case(problem, "forward", tensors, selection=case.selection, notes=(*case.notes, note), held_pages=pages)


@dataclass(frozen=True)
class ErrorSplit:
    """Three L2 norms of a difference in O, each over that of float64 attention on the original inputs."""

    inputs: float  # float64 on the quantised inputs, against float64 on the originals
    kernel: float  # the kernel, against float64 on the quantised inputs
    total: float  # the kernel, against float64 on the originals

    def __str__(self) -> str:
        return (
            f"relative L2 error of o against float64: {self.total:.2e} "
            f"(input quantisation {self.inputs:.2e}, kernel {self.kernel:.2e})"
        )


def split_error(original: Case, run: Run) -> ErrorSplit:
    """`original` has the inputs before they were quantised, and `run` is that on what they became."""
    exact = attention(replace(original, pass_="forward"))["o"]
    coarse = attention(replace(run.case, pass_="forward"))["o"]
    covered = original.covered("o", exact)
    got = np.where(covered, run.outputs["o"].astype(np.float64), coarse)
    norm = np.linalg.norm(exact) or 1.0
    return ErrorSplit(*(float(np.linalg.norm(x) / norm) for x in (coarse - exact, got - coarse, got - exact)))
