"""The parameter grids of the output tests in AITER's op_tests/test_mha.py and test_mha_varlen.py (e4048607a5).

Their GQA ratio of 8 divides neither head count, so it fails upstream's own assertion and is left out. The sample
computes one head of one batch entry of each call, chosen by a Selection; the call is dispatched whole.
"""

import itertools
import random
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest

from fmha_ref.atomics.layout import dense_strides
from fmha_ref.backends.interface import run
from fmha_ref.families.registry import dispatch, resolve
from fmha_ref.problem.case import Case
from fmha_ref.problem.generate import generate, make_problem
from fmha_ref.problem.placement import Place, Placement
from fmha_ref.problem.selection import Selection
from fmha_ref.problem.tensors import axis_names, logical_shapes
from tests.families.suites import errors

pytestmark = pytest.mark.wide

ARCHS = ("gfx942", "gfx950")
SHORT = ((113, 203), (128, 217), (113, 211), (108, 256), (256, 512))
LENGTHS = (*SHORT, (512, 256), (1024, 1024), (1023, 1024), (1024, 1023), (2048, 2048))
HDIMS = tuple((d, d) for d in (32, 40, 59, 64, 96, 111, 128, 160, 192, 224, 256))
BOTH = (False, True)
ORDERS = {"BHSD": ("batch", "head", "row", "column"), "SBHD": ("row", "batch", "head", "column")}


class Call(NamedTuple):
    mode: str  # dense, varlen, or padded: varlen with gaps between its sequences
    layout: str
    hdims: tuple[int, int]
    lengths: tuple[int, int]
    bias: str
    dtype: str
    deterministic: bool
    local: bool
    causal: bool
    dropout_p: float

    def spec(self, arch):
        return f"aiter:{arch}" + ",v3_bf16_cast=truncate" * (self.mode == "dense")

    def problem(self):
        draw, dense = random.Random(str(self)), self.mode == "dense"
        batch, heads = (5, 6) if dense else (4, 9)
        q, k = (n if dense else [draw.randint(max(1, n - 20), n) for _ in range(batch)] for n in self.lengths)
        left, right = (draw.randrange(self.lengths[1]) if self.local else -1 for _ in "lr")
        options = (
            {"mask": "bottom_right", "window": (left, 0 if self.causal else right)} if self.local or self.causal else {}
        )
        if self.mode == "padded":
            options |= {f"starts_{side}": tuple(range(0, 5 * n, n)) for side, n in zip("qk", self.lengths, strict=True)}
        return make_problem(
            batch, heads, heads, q, k, *self.hdims, self.dtype, deterministic=self.deterministic,
            bias=(1, 1) if self.bias == "bias" else None, alibi=self.bias == "alibi", dropout_p=self.dropout_p,
            **options,
        )  # fmt: skip

    def placement(self, problem):
        shapes, axes = logical_shapes(problem), axis_names("q", problem.varlen)
        if self.layout == "KVPACKED" and problem.hdim_q == problem.hdim_v:
            *outer, head, column = dense_strides(axes, shapes["k"])
            return Placement(dict.fromkeys("kv", Place((*(2 * n for n in outer), head, column))))
        order = ORDERS.get(self.layout)
        return Placement({name: Place(dense_strides(axes, shapes[name], order)) for name in "qkv" if order})


def _calls(*axes, causal=BOTH, dropout=(0, 0.17)):
    return map(Call._make, itertools.product(*axes, ("fp16", "bf16"), BOTH, BOTH, causal, dropout))


CALLS = [
    *_calls(["dense"], ("BSHD", "BHSD", "SBHD", "KVPACKED"), (*HDIMS, (192, 128)), LENGTHS, ("no", "bias", "alibi")),
    *_calls(["varlen"], ("BSHD", "KVPACKED"), HDIMS, ((1, 147), *LENGTHS), ("no", "alibi")),
    *_calls(["padded"], ["BSHD"], HDIMS, LENGTHS, ["no"], causal=[True], dropout=[0]),
]


@pytest.mark.parametrize("arch", ARCHS)
def test_every_combination_that_upstream_runs_has_a_model(arch):
    assert len(CALLS) == 46_080 + 15_488 + 880
    by_kernels = {}
    for call in CALLS:
        problem = call.problem()
        arguments = call.spec(arch), problem, "both", call.placement(problem)
        choices = dispatch(*arguments).values()
        if all(choice.instance for choice in choices):
            by_kernels[tuple(choice.instance.name for choice in choices), problem.features] = arguments
        else:  # a window that drew 0 on both sides goes to v3, which raises an error
            assert problem.window == (0, 0), call
    for arguments in by_kernels.values():
        assert len(resolve(*arguments).passes) == 2


@pytest.mark.parametrize("seed", range(500))
def test_a_sample_passes_the_suites_tolerance(seed):
    """Half of the sample has no bias, dropout or window, since only those calls reach v3 in both passes."""
    call = random.Random(seed).choice(CALLS)
    call = call._replace(bias="no", dropout_p=0, local=False) if seed % 4 < 2 else call
    problem = call.problem()
    heads = [Selection((b,), (h,)) for b in range(problem.batch) for h in range(problem.heads)]
    random.Random(seed).shuffle(heads)
    case = Case(
        problem, "both", generate(problem, "both", seed), call.spec(ARCHS[seed % 2]), call.placement(problem), heads[0]
    )
    got, factors = errors(case, run(case).outputs), {"o": 4 if problem.varlen else 2, "dq": 10, "dk": 10, "dv": 10}
    # The suite's allowance is the largest over all heads. Most calls need no more than the chosen head's.
    failing = {name for name in factors if not got[name] <= 0.01}
    for selection in heads:
        if failing:
            allowed = errors(replace(case, selection=selection))
            failing = {name for name in failing if not got[name] <= factors[name] * allowed[name]}
    assert not failing, call
    assert np.isfinite(list(got.values())).all()
