"""What a CK kernel's bits owe to its device and its build, in both directions."""

from dataclasses import dataclass

import numpy as np

from fmha_ref.arith.casts import Cast, Rounding
from fmha_ref.arith.formats import BF16, FP16, Format
from fmha_ref.arith.gpus import Gpu
from fmha_ref.atomics.guards import RANGE_RULES
from fmha_ref.families.ck import targets
from fmha_ref.families.ck.releases import CkRelease, release_of
from fmha_ref.families.common import ELEMENTS, Arithmetic, runs
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import NoKernel
from fmha_ref.problem.problem import Problem
from fmha_ref.tiles.elementwise import LOG2E_64
from fmha_ref.tiles.operand import Guard, int32_strides
from fmha_ref.tiles.score import Alibi, Bias, SoftCap, Transform

# For each fragment layout, the sequence in which one matrix instruction meets its k indices.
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


@dataclass(frozen=True)
class Build:
    """The spec's options for the GPU, the release and the compiler, read and checked. options.py explains them."""

    spec: Spec
    gpu: Gpu
    release: CkRelease
    dtype: str
    elements: Format
    arithmetic: Arithmetic
    rounding: Rounding  # of float32 to bf16
    scale_log2: np.float32
    unfused_keys: tuple[int, ...]
    unfused_keys_backward: tuple[int, ...]
    rescale_fma: bool
    atomics: str
    dq_acc_layout: str

    @classmethod
    def of(cls, spec: Spec, problem: Problem) -> "Build":
        gpu = targets.gpu_of(spec.arch)
        release = release_of(spec)
        elements = ELEMENTS.get(problem.dtype, gpu.fp8)
        core = gpu.matrix_core if elements.bits == 16 else gpu.narrow_matrix_core
        if core is None:
            raise NoKernel(f"{gpu.name} has no matrix instruction for {problem.dtype}")
        native = spec.arch.startswith(release.native_bf16_cast_on)
        rounding = spec.choice("bf16_cast", [rule.value for rule in Rounding], "nearest_even" if native else "truncate")
        arithmetic = Arithmetic.of(spec, core, gpu.functions)
        unfused_keys = spec.positions("unfused_keys")
        return cls(
            spec=spec,
            gpu=gpu,
            release=release,
            dtype=problem.dtype,
            elements=elements,
            arithmetic=arithmetic,
            rounding=Rounding(rounding),
            scale_log2=np.float32(problem.softmax_scale * LOG2E_64),
            unfused_keys=unfused_keys,
            rescale_fma=spec.flag("rescale_fma", True),
            unfused_keys_backward=spec.positions("unfused_keys_backward", unfused_keys),
            atomics=spec.choice("atomics", ("buffer", "raw")),
            dq_acc_layout=spec.choice("dq_acc_layout", ("A", "B", "C"), release.dq_acc_layout),
        )

    @property
    def cast(self) -> Cast:
        """To the kernel's 16-bit type, which with fp8 inputs is bf16."""
        return Cast(FP16) if self.elements is FP16 else Cast(BF16, self.rounding)

    @property
    def options(self) -> dict[str, object]:
        cast = {"bf16_cast": self.rounding.value} if self.dtype in ("bf16", "fp8") else {}
        return {
            "version": self.release.name,
            **cast,
            "compute_units": targets.compute_units(self.spec),
            **self.arithmetic.options,
        }

    def guard(self, rows: object = False, columns: object = False, filler: int = 0) -> Guard:
        """A buffer that ends at the head's last element, with the coordinate tests that the pad flags switch on."""
        rule = RANGE_RULES[self.gpu.range_rule]
        return Guard(bool(rows), bool(columns), rule=rule, filler=filler, offset=int32_strides)


def score_transform(problem: Problem, bias: Bias, alibi_fuses_score: bool) -> Transform | None:
    """What the problem adds to the scores. Which product the compiler fuses differs between the passes."""
    if problem.bias:
        return bias
    if problem.alibi:
        return Alibi(problem, alibi_fuses_score)
    return SoftCap(np.float32(problem.softcap)) if problem.softcap else None
