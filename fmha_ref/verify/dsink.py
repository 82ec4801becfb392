"""Whether some order of its atomic adds gives `dsink` its bits. Each wave of rows adds once, in every sequence."""

import numpy as np

from fmha_ref.arith.casts import widen
from fmha_ref.arith.float_mode import ieee_mode
from fmha_ref.atomics.adds import FLUSHING
from fmha_ref.files.digits import printed_alike
from fmha_ref.problem.case import Case
from fmha_ref.problem.tensors import Tensors, head_of, round_up
from fmha_ref.tiles.records import Backward
from fmha_ref.verify.legal import UNEXPLAINED, Addends


def explain_dsink(kernel: Backward, case: Case, lse: np.ndarray, model: Tensors) -> np.ndarray:
    """For each head: UNEXPLAINED, BY_SET or BY_BOUND. `lse` is what the backward read, and `model` has its outputs."""
    read = case.outputs["dsink"]
    heads = len(read)
    at = np.arange(heads), np.zeros(heads, np.int64)
    with ieee_mode(), np.errstate(all="ignore"):
        addends = Addends((heads, 1), FLUSHING)  # a wave's sum is flushed, so all float32 adds agree on it
        for sequence, head in case.selection.slices(case.problem):
            padding = 0, round_up(sequence.seqlen_q, kernel.dot_do_o.rows) - sequence.seqlen_q
            lse_rows = np.pad(head_of(case.problem, "lse", lse, sequence, head), padding, constant_values=np.inf)
            d_rows = np.pad(head_of(case.problem, "d", model["d"], sequence, head), padding)
            if kernel.sink_addends and sequence.seqlen_q:
                for addend in kernel.sink_addends(case.tensors["sink"][head], lse_rows, d_rows):
                    addends.record(head, np.full((1, 1), addend, np.float32))
        if "dsink" not in case.digits:
            methods = addends.explain(at, read, widen)
        else:
            nearest = addends.nearest(at, read)
            methods = addends.explain(at, nearest, widen)
            methods[~printed_alike(read, nearest, case.digits["dsink"])] = UNEXPLAINED
    methods[addends.total[:, 0] != model["dsink"]] = UNEXPLAINED  # the kernel's addends were other ones
    return methods
