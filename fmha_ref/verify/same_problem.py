"""Whether two cases are one problem on one set of inputs, so that a difference in their outputs is the kernels'."""

from collections.abc import Iterator
from dataclasses import fields

import numpy as np

from fmha_ref.backends.exact_heads import input_rows
from fmha_ref.problem.blocks import ArrayBlock
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.head_batch import HeadBatch, head_blocks
from fmha_ref.problem.printing import shortened
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.selection import Selection
from fmha_ref.problem.tensors import DESCALES, input_names
from fmha_ref.verify.bits import differs
from fmha_ref.verify.error_map import relative, row_squares

# These change how the result is computed, and not what it should be.
_OF_THE_KERNEL = ("dtype", "deterministic", "launch_seqlen_q", "launch_seqlen_k")
# The relative L2 distance of a tensor from its cast to another type. MXFP4 gives about 0.15, and other values 1.4.
_MOST_CAST_ERROR = 0.5


def check_same_problem(a: Problem, b: Problem, label_a: str, label_b: str) -> None:
    """Refuse two problems whose results should differ. Their types may differ."""
    for name in _fields_that_matter(a, b):
        of_a = getattr(a, name)
        of_b = getattr(b, name)
        if of_a != of_b:
            values = f"{shortened(of_a)} in {label_a} and {shortened(of_b)} in {label_b}"
            raise BadInput(f"the two are different problems, so their outputs cannot be compared: {name} is {values}")


def _fields_that_matter(a: Problem, b: Problem) -> list[str]:
    ignored = list(_OF_THE_KERNEL)
    if np.float32(a.softmax_scale) == np.float32(b.softmax_scale):  # as a kernel takes it
        ignored.append("softmax_scale")
    if not a.dropout_p:
        ignored += ["dropout_seed", "dropout_offset"]
    if a.seqlens_q == a.seqlens_k and a.window == b.window:  # both alignments of the diagonal are then the same
        ignored.append("mask")
    if a.paging or b.paging:  # Only the keys count, and not where they lie.
        ignored += ["paging", "starts_k"]
    return [each.name for each in fields(a) if each.name not in ignored]


def check_same_inputs(a: Case, b: Case, label_a: str, label_b: str) -> None:
    """Refuse two cases of one problem and selection whose inputs differ, by more than a cast if their types do."""
    if a.problem.dtype == b.problem.dtype and a.tensors["q"].dtype == b.tensors["q"].dtype:
        unlike = [name for name in a.inputs if not same_input(name, a, b, a.selection)]
    else:
        unlike = list(_more_than_cast(a, b))
    if unlike:
        raise BadInput(
            f"{label_a} and {label_b} have different inputs ({', '.join(unlike)}), so their outputs cannot be "
            "compared. Give both kernels the same inputs, or check each one alone with verify"
        )


def same_input(name: str, a: Case, b: Case, selection: Selection) -> bool:
    """Only the chosen heads count. Elsewhere, and between sequences, an input may hold anything."""
    of_a = a.tensors[name]
    of_b = b.tensors[name]
    if of_a is of_b and a.problem.paging == b.problem.paging:
        return True
    if of_a.dtype != of_b.dtype:
        return False
    if name in (*DESCALES, "sink", "alibi_slopes"):
        return not differs(of_a, of_b).any()
    return not any(
        differs(heads.take(name, of_a[columns], rows), _in_case(b, heads).take(name, of_b[columns], rows)).any()
        for heads, rows, columns in _blocks(a, name, selection)
    )


def _in_case(case: Case, heads: HeadBatch) -> HeadBatch:
    """The same heads in a case whose keys may lie elsewhere."""
    sequences = case.problem.sequences
    return HeadBatch(case.problem, [(sequences[sequence.batch], head) for sequence, head in heads.slices])


def _blocks(case: Case, name: str, selection: Selection) -> Iterator[tuple[HeadBatch, slice, ArrayBlock]]:
    """An input's chosen heads in blocks of rows, each with the index of its own columns."""
    problem = case.problem
    width = 1 if name == "lse" else case.tensors[name].shape[-1]
    for heads, rows in head_blocks(problem, selection.slices(problem), name, width):
        yield heads, rows, np.s_[..., : heads.sequence.seqlen_k if name == "bias" else None]


def _more_than_cast(a: Case, b: Case) -> Iterator[str]:
    for name in input_names(a.problem, a.pass_):
        if name.endswith("scale"):  # `input_rows` applies these
            continue
        squares = np.zeros(2)
        for heads, rows, columns in _blocks(a, name, a.selection):
            of_a = input_rows(a, name, heads, rows)[columns]
            of_b = input_rows(b, name, _in_case(b, heads), rows)[columns]
            both_finite = np.isfinite(of_a) & np.isfinite(of_b)
            squares += row_squares(of_a[both_finite][None, None], of_b[both_finite][None, None]).ravel()
        if relative(squares) > _MOST_CAST_ERROR:
            yield name
