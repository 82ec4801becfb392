"""What the forward and the backward of a described kernel share: its functions, casts, products and scores."""

from dataclasses import replace
from functools import cache

import numpy as np

from fmha_ref.arith import libdevice, ocml, special_sm90
from fmha_ref.arith.arrays import flush_array
from fmha_ref.arith.casts import Cast, NanRule, Rounding
from fmha_ref.arith.formats import BF16, FP32, Format
from fmha_ref.arith.matrix.gemm import Gemm, ScaledGemm
from fmha_ref.arith.special import SpecialFunctions
from fmha_ref.families.common import Arithmetic
from fmha_ref.families.generic.options import Choices
from fmha_ref.families.generic.orders import product_order
from fmha_ref.problem.errors import NotModelled
from fmha_ref.problem.problem import Problem, Sequence
from fmha_ref.tiles.elementwise import LN2, LOG2E, LOG2E_64, ONE
from fmha_ref.tiles.mask import FAR, Window
from fmha_ref.tiles.operand import PREDICATED
from fmha_ref.tiles.pipeline import FLUSH_SUBNORMALS, KEEP_SUBNORMALS
from fmha_ref.tiles.score import Bias, Score, Transform, scale_scores
from fmha_ref.tiles.softmax import Scalars
from fmha_ref.tiles.work import TileShape

_TENSORS = ("q", "k", "v", "bias", "o", "lse", "o_acc", "lse_acc", "do", "d", "dq_acc", "dq", "dk", "dv", "dbias")
GUARDS = dict.fromkeys(_TENSORS, PREDICATED)


class Steps:
    """The steps of one pass, as the spec chooses them. The backward's own options begin with `prefix`."""

    def __init__(self, problem: Problem, arithmetic: Arithmetic, choices: Choices, prefix: str = "") -> None:
        self.problem = problem
        self.arithmetic = arithmetic
        self.choices = choices
        self._prefix = prefix
        self.is_nvidia = arithmetic.gpu.vendor == "nvidia"
        self.log2e_at = choices[f"{prefix}log2e_at"]
        self.in_base_e = self.log2e_at == "exponent"  # of the maximum and the exponents
        self.exponent_scale = LOG2E if self.in_base_e else None
        self.lse_in_base_2 = choices["lse_base"] == "2"
        self.ftz = FLUSH_SUBNORMALS if choices["subnormals"] == "flush" else KEEP_SUBNORMALS
        self.functions = _with_subnormals(arithmetic.functions, keep=choices["subnormals"] == "keep")
        self.float_cast = Cast(FP32, nan=NanRule.CANONICAL if self.is_nvidia else None)

    def tile(self) -> TileShape:
        """The tile. Padding the head dims with zeros would change no bit."""
        block_m, block_n = (self.choices.number(f"{self._prefix}block_{side}") for side in "mn")
        return TileShape(block_m, block_n, self.problem.hdim_q, self.problem.hdim_v)

    def window(self, sequence: Sequence) -> Window:
        """The problem's mask."""
        return Window.of(self.problem, sequence, row_tail=True)._replace(sinks=min(self.problem.sink_tokens, FAR))

    def cast(self, option: str, target: Format) -> Cast:
        """The cast that an option chooses."""
        rounding = Rounding(self.choices[option])
        if rounding is Rounding.NEAREST_AWAY and target is not BF16:
            raise NotModelled(f"{option}=nearest_away is modelled for bf16 only, not for {target.name}")
        return Cast(target, rounding, NanRule.CANONICAL if self.is_nvidia else None)

    def gemm(self, option: str) -> Gemm:
        """The product whose order an option chooses."""
        return _shared(self.arithmetic.gemm(product_order(option, self.choices[option])))

    def scaling(self, gemm: Gemm, side: str) -> Gemm:
        """The same product, whose `left` or `right` operand is first scaled and rounded."""
        return _shared(ScaledGemm(gemm.core, gemm.format, gemm.order, side=side, factor=self.with_log2e(self.scale)))

    @property
    def scale(self) -> float:
        """The softmax scale."""
        return self.problem.softmax_scale

    def with_log2e(self, factor: float) -> np.float32:
        """The first factor on the scores. It has log2(e) in it, if the kernel folds the two."""
        if self.log2e_at != "scale":
            return np.float32(factor)
        precision = self.choices[f"{self._prefix}scale_log2"]
        if precision == "float32":
            return np.float32(factor) * LOG2E
        return np.float32((self._as_typed(factor) if precision == "constant" else factor) * LOG2E_64)

    def _as_typed(self, factor: float) -> float:
        """The float64 that a float32 most likely came from: the usual scale, or else its shortest decimal."""
        usual = self.problem.hdim_q**-0.5
        return usual if np.float32(usual) == np.float32(factor) else float(str(np.float32(factor)))

    def score(self, block_m: int) -> Score:
        """The scale, any bias, and the mask. The last multiply is left to the exponent, which may fuse it."""
        transform: Transform | None = None
        if self.problem.bias:
            fused = self.choices[f"{self._prefix}bias_fma"]
            weight = LOG2E if self.log2e_at == "scale" else ONE
            transform = Bias(block_m, "all" if fused == "score" else "none", weight, rounds_bias=fused == "none")
        elif self.log2e_at == "scores":
            transform = scale_scores
        return Score(self.window, transform, LOG2E if self.log2e_at == "scores" else ONE)

    @property
    def has_transform(self) -> bool:
        """Whether the softmax gets scores that are no longer Q K^T."""
        return bool(self.problem.bias or self.problem.softcap or self.log2e_at == "scores")

    def last_factor(self, scalars: Scalars) -> np.float32:
        """What the exponent multiplies the forward's scores by."""
        if self.log2e_at == "scores":
            return LOG2E
        return ONE if self.problem.bias else scalars.scale_log2

    def exp(self, x: np.ndarray) -> np.ndarray:
        """e^x, by the instruction."""
        return self.functions.exp2(x * LOG2E)

    def power(self, x: np.ndarray, base_e: bool) -> np.ndarray:
        """e^x or 2^x."""
        return self.exp(x) if base_e else self.functions.exp2(x)

    def log_factors(self, x: np.ndarray, base_e: bool, library: bool) -> tuple[np.ndarray, np.float32]:
        """ln x or log2 x, as two factors. An add that follows can fuse their product."""
        if not library:
            return self.functions.log2(x), LN2 if base_e else ONE
        if base_e:
            return special_sm90.logf(x) if self.is_nvidia else ocml.logf(self.functions, x), ONE
        return libdevice.log2f(x) if self.is_nvidia else self.functions.log2(x), ONE


@cache
def _shared(gemm: Gemm) -> Gemm:
    """One object for equal products, since an operand is packed once for each."""
    return gemm


@cache
def _with_subnormals(functions: SpecialFunctions, keep: bool) -> SpecialFunctions:
    """The functions with an exp2 that keeps subnormal results, or flushes them. The GPU's own may do either."""
    keeps = bool(functions.exp2(np.full(1, -130, np.float32))[0])
    if keeps == keep:
        return functions

    def flushing(x: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        powers = functions.exp2(x, out)
        return flush_array(powers, powers)

    def keeping(x: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        return ocml.exp2f(functions, x, out)

    return replace(functions, exp2=keeping if keep else flushing)
