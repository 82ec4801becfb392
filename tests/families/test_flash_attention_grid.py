"""The parameter grids of the output and varlen-output tests in flash-attention's test_flash_attn_ck.py.

Its `kvpacked` axis changes strides only, and is left out. That leaves 21,120 dense and 23,232 varlen combinations.
"""

import itertools
import math
import random
from typing import NamedTuple

import pytest

from fmha_ref.backends.interface import run
from fmha_ref.families.ck.backward_dispatch import choose_backward
from fmha_ref.families.ck.forward_dispatch import choose_forward
from fmha_ref.families.registry import resolve
from fmha_ref.families.spec import Spec
from fmha_ref.problem.case import Case
from fmha_ref.problem.generate import generate, make_problem
from fmha_ref.problem.selection import Selection
from fmha_ref.problem.tensors import head_of, round_up
from tests.families.suites import errors
from tests.support import assert_same_bits

pytestmark = pytest.mark.wide

ARCHS = ("gfx942", "gfx950", "gfx1100", "gfx1250")
BATCH, HEADS = 4, 9
SHORT = ((113, 203), (128, 217), (113, 211), (108, 256), (256, 512), (512, 256))
LENGTHS = (*SHORT, (1024, 1024), (1023, 1024), (1024, 1023), (2048, 2048))
HDIMS = (32, 59, 64, 96, 111, 128, 160, 192, 224, 256)
BOTH = (False, True)


class Call(NamedTuple):
    varlen: bool
    hdim: int
    lengths: tuple[int, int]
    dtype: str
    kv_heads: int
    deterministic: bool
    alibi: bool
    local: bool
    causal: bool
    dropout_p: float

    def problem(self):
        """As flash-attention poses it: the head dim padded to a multiple of 8, and a mask from the bottom right."""
        draw, keys = random.Random(str(self)), self.lengths[1]
        q, k = ([draw.randint(max(1, n - 20), n) for _ in range(BATCH)] if self.varlen else n for n in self.lengths)
        left, right = (draw.randrange(keys) if self.local else -1 for _ in "lr")
        mask = {"mask": "bottom_right", "window": (left, 0 if self.causal else right)}
        return make_problem(
            BATCH, HEADS, self.kv_heads, q, k, round_up(self.hdim, 8), dtype=self.dtype,
            softmax_scale=1 / math.sqrt(self.hdim), deterministic=self.deterministic, alibi=self.alibi,
            dropout_p=self.dropout_p, **(mask if self.local or self.causal else {}),
        )  # fmt: skip

    def case(self, spec, seed):
        """One batch entry, and the query heads that share one head of K and V; of long sequences, one query head."""
        problem = self.problem()
        tensors = generate(problem, "both", seed)
        for name in ("q", "k", "v", "do"):
            tensors[name][..., self.hdim :] = 0
        size = problem.group if max(self.lengths) <= 512 else 1
        first = seed % HEADS // size * size
        chosen = Selection((seed % BATCH,), tuple(range(first, first + size)))
        return Case(problem, "both", tensors, f"ck_tile:{spec}", selection=chosen)


FEATURES = (("fp16", "bf16"), (9, 1, 3), BOTH, BOTH, BOTH, BOTH, (0, 0.17))
CALLS = [
    *itertools.starmap(Call, itertools.product([False], (*HDIMS, 40), LENGTHS, *FEATURES)),
    *itertools.starmap(Call, itertools.product([True], (*HDIMS, 80), (*LENGTHS, (1, 147)), *FEATURES)),
]


def stratum(arch, count, lengths, **features):
    """Masked calls at head dim 59 or 64 for which CK 2025 runs one set of kernels."""
    wanted = {"varlen": False, "dtype": "bf16", "deterministic": False, "alibi": False, "dropout_p": 0} | features
    shaped = (call for call in CALLS if call.hdim in (59, 64) and call.lengths in lengths)
    calls = [call for call in shaped if (call.local or call.causal) and call._replace(**wanted) == call]
    return [(arch, call) for call in random.Random(count).sample(calls, count)]


# A kernel takes up to a minute to build, so the 50 that are also emulated come from four strata.
SAMPLE = [
    *stratum("gfx942", 15, (*SHORT, (1, 147)), varlen=True),
    *stratum("gfx950", 14, (*SHORT[:4], (512, 256), (1, 147)), varlen=True),
    *stratum("gfx942", 11, ((113, 203), (113, 211)), alibi=True),
    *stratum("gfx942", 10, ((113, 203), (113, 211)), dtype="fp16", dropout_p=0.17),
]
SAMPLE += [(ARCHS[n // BATCH % len(ARCHS)], random.Random(n).choice(CALLS)) for n in range(len(SAMPLE), 500)]


@pytest.mark.parametrize("arch", ARCHS)
def test_every_combination_has_a_model(arch):
    assert len(CALLS) == 21_120 + 23_232
    spec, by_instances = Spec.parse(f"ck_tile:{arch}"), {}
    for problem in map(Call.problem, CALLS):
        names = [choose(spec, problem).require().name for choose in (choose_forward, choose_backward)]
        by_instances[tuple(names), problem.features] = problem
    for problem in by_instances.values():
        assert len(resolve(str(spec), problem, "both").passes) == 2


@pytest.mark.parametrize("seed", range(500))
def test_a_sample_passes_the_suites_tolerance(seed):
    arch, call = SAMPLE[seed]
    case = call.case(f"{arch},bf16_cast=nearest_even", seed)  # as flash-attention builds it
    got, allowed = errors(case, run(case).outputs), errors(case)
    for name, factor in {"o": 4 if call.varlen else 2, "dq": 10, "dk": 10, "dv": 10}.items():
        assert got[name] <= factor * allowed[name], (name, call)


@pytest.mark.kernels
@pytest.mark.parametrize("seed", range(50))
def test_part_of_the_sample_equals_the_machine_code(seed):
    arch, call = SAMPLE[seed]
    case = call.case(f"{arch},version=2025", seed)
    results = run(case, "emulator").outputs, run(case).outputs
    for chosen, name in itertools.product(case.selection.slices(case.problem), ("o", "lse", "dq", "dk", "dv")):
        assert_same_bits(*(head_of(case.problem, name, outputs[name], *chosen) for outputs in results))
