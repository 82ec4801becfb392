"""What the models of both passes share: the GPU, the release and the compiler's switches."""

from dataclasses import replace

import numpy as np

from fmha_ref.arith.casts import Cast, Rounding
from fmha_ref.arith.formats import BF16, E2M3, FP16
from fmha_ref.atomics.guards import RANGE_RULES
from fmha_ref.families.ck import targets
from fmha_ref.families.ck.releases import release_of
from fmha_ref.families.common import USUAL_FEATURES, Arithmetic, runs
from fmha_ref.families.spec import Spec
from fmha_ref.problem.problem import Problem
from fmha_ref.tiles.elementwise import LOG2E_64
from fmha_ref.tiles.operand import Guard, int32_strides, last_element, signed_extent
from fmha_ref.tiles.score import Alibi, Bias, SoftCap, Transform

FEATURES = (*USUAL_FEATURES, "paged_kv")  # those of a problem that the family takes

# The order in which one warp step adds its products, for each way in which CK lays the k indices out over the lanes.
# An empty order is the ascending one. M is an MFMA step of this many indices, and W is WMMA on gfx11, gfx12 or gfx125.
# With D, a lane holds two separate runs of indices. x2 and x16 are steps that take that many instructions.
K_ORDERS = {
    "natural": (),
    "M16": (),
    "M16D": runs(4, 0, 8, 4, 12),
    "M16x2": runs(4, 0, 8, 16, 24, 4, 12, 20, 28),
    "M32": (),
    "M32D": runs(4, 0, 16, 4, 20, 8, 24, 12, 28),
    "M32x2": runs(8, 0, 16, 8, 24),
    "M32x16": tuple(n + half for n in range(16) for half in (0, 16)),
    "W11": (),
    "W12": runs(4, 0, 8, 4, 12),
    "W125": (),
}


class CkBuild(Arithmetic):
    """The GPU's arithmetic, and the spec's options for the release and the compiler. options.py explains them.

    An option that the spec leaves out takes the default of the release on this GPU.
    """

    def __init__(self, spec: Spec, problem: Problem) -> None:
        super().__init__(spec, problem.dtype)
        self.release = release_of(spec)
        self.compute_units = targets.compute_units(spec)
        rounds = spec.arch.startswith(self.release.rounds_bf16_on)
        rounding = Rounding(spec.choice("bf16_cast", list(Rounding), "nearest_even" if rounds else "truncate"))
        # The cast to the kernel's 16-bit type, which with fp8 inputs is bf16.
        self.cast = Cast(FP16) if self.elements is FP16 else Cast(BF16, rounding)
        backward_rounding = Rounding(self.release.backward_bf16_cast or rounding)
        self.backward_cast = Cast(FP16) if self.elements is FP16 else Cast(BF16, backward_rounding)
        self.casts_to_bf16 = problem.dtype in ("bf16", "fp8")
        # The type of P in its product with V.
        self.p_format = E2M3 if problem.dtype == "mxfp4" and self.release.mxfp4_p_is_fp6 else self.elements
        self.scale_log2 = np.float32(problem.softmax_scale * LOG2E_64)
        self.unfused_keys = spec.positions("unfused_keys")
        self.rescale_fma = spec.flag("rescale_fma", True)
        self.row_sum_fma = spec.flag("row_sum_fma", False)
        self.unfused_keys_backward = spec.positions("unfused_keys_backward", self.unfused_keys)
        self.atomics = spec.choice("atomics", ("buffer", "raw"))
        self.dq_acc_layout = spec.choice("dq_acc_layout", ("A", "B", "C"), self.release.dq_acc_layout)

    @property
    def options(self) -> dict[str, object]:
        """The resolved values of the options that both passes read, besides the release's."""
        cast = {"bf16_cast": self.cast.rounding.value} if self.casts_to_bf16 else {}
        return {**cast, "compute_units": self.compute_units, **super().options}

    def guard(self, rows: bool = False, columns: bool = False, filler: int = 0) -> Guard:
        """A buffer that ends at the head's last element, with the coordinate tests that the pad flags switch on."""
        rule = RANGE_RULES[self.gpu.range_rule]
        # What gfx1250's wider descriptors make of a negative bound is not known.
        bound = signed_extent if rule.wraps else last_element
        return Guard(rows, columns, rule=rule, filler=filler, bound=bound, offset=int32_strides)

    def loading(self, guard: Guard) -> Guard:
        """The guard of a plain load into registers, whose failed tests may leave nothing to the bound."""
        return replace(guard, lanes_off=True) if self.release.skips_failed_loads else guard


def score_transform(problem: Problem, bias: Bias, alibi_fuses_score: bool) -> Transform | None:
    """What the problem adds to the scores. Which product the compiler fuses differs between the passes."""
    if problem.bias:
        return bias
    if problem.alibi:
        return Alibi(problem, alibi_fuses_score)
    return SoftCap(np.float32(problem.softcap)) if problem.softcap else None
