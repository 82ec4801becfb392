"""Ending a whole run at the first block that is not the dump's, since the rest of it would be wasted."""

import numpy as np

from fmha_ref.families.kernel import Kernel
from fmha_ref.problem.case import Case
from fmha_ref.problem.problem import Sequence
from fmha_ref.problem.tensors import KEY_SIDE, head_of
from fmha_ref.verify.bits import differs
from fmha_ref.verify.blocks import SIDES, Block, as_matrix, block_at
from fmha_ref.verify.replay import group_sum

_STORED = ("o", "lse", "dk", "dv")  # dQ is added, in any order


class Differs(Exception):
    def __init__(self, block: Block) -> None:
        self.block = block


class EarlyStop:
    """Give it to the model as `on_store`. It raises Differs at the first store of other values than the dump's."""

    def __init__(self, case: Case, kernel: Kernel) -> None:
        self._case = case
        self._kernel = kernel
        whole_rows = case.selection.rows is None
        self._names = [name for name in _STORED if name in case.outputs and name not in case.digits and whole_rows]
        self._terms: dict[tuple[str, int, int, int], dict[int, np.ndarray]] = {}  # of dk and dv, by query head

    def __call__(self, name: str, sequence: Sequence, head: int, top: int, values: np.ndarray) -> None:
        case = self._case
        if name not in self._names or values.dtype != case.tensors[name].dtype:
            return
        if name in KEY_SIDE:
            first = head - head % case.problem.group
            key = name, sequence.batch, first, top
            self._terms.setdefault(key, {})[head] = values
            if len(self._terms[key]) < case.problem.group:
                return
            terms = self._terms.pop(key)
            values = group_sum(self._kernel.backward, [terms[member] for member in sorted(terms)])
            head = first
        got = as_matrix(head_of(case.problem, name, case.tensors[name], sequence, head))[top : top + len(values)]
        if differs(got, values[: len(got), : got.shape[1]]).any():
            raise Differs(block_at(self._kernel, SIDES[name], sequence, head, top))
