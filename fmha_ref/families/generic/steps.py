"""What the forward and the backward of a described kernel share: its functions, casts, products and scores."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property, partial

import numpy as np

from fmha_ref.arith import libdevice, ocml, special_sm90
from fmha_ref.arith.casts import Cast, NanRule, Rounding
from fmha_ref.arith.formats import BF16, FP32, Format
from fmha_ref.arith.matrix.gemm import Gemm, ScaledGemm
from fmha_ref.arith.special import Flushed, SpecialFunctions
from fmha_ref.families.common import Arithmetic
from fmha_ref.families.generic.options import MOST_SPLITS, Choices
from fmha_ref.families.generic.orders import product_order, rotated
from fmha_ref.problem.errors import NotModelled
from fmha_ref.problem.problem import Problem, Sequence
from fmha_ref.problem.tensors import ceil_div
from fmha_ref.tiles.elementwise import LN2, LOG2E, LOG2E_64, ONE
from fmha_ref.tiles.launches import WORKSPACES
from fmha_ref.tiles.mask import Window
from fmha_ref.tiles.operand import PREDICATED
from fmha_ref.tiles.pipeline import FLUSH_SUBNORMALS, KEEP_SUBNORMALS
from fmha_ref.tiles.score import Bias, Score, scale_scores
from fmha_ref.tiles.softmax import Scalars
from fmha_ref.tiles.work import TileShape

Function = Callable[[np.ndarray], np.ndarray]
_TENSORS = ("q", "k", "v", "bias", "o", "lse", "do", "d", "dq", "dk", "dv", "dbias", *WORKSPACES)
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
        self.lse_in_base_2 = choices["lse_base"] == "2"
        self.ftz = FLUSH_SUBNORMALS if choices["subnormals"] == "flush" else KEEP_SUBNORMALS
        self.functions = _with_subnormals(arithmetic.functions, keep=choices["subnormals"] == "keep")
        self.o_format = arithmetic.elements if arithmetic.elements.bits == 16 else BF16
        self.float_cast = Cast(FP32, nan=NanRule.CANONICAL if self.is_nvidia else None)

    def tile(self) -> TileShape:
        """The tile. Padding the head dims with zeros would change no bit."""
        block_m, block_n = (self.choices.number(f"{self._prefix}block_{side}") for side in "mn")
        return TileShape(block_m, block_n, self.problem.hdim_q, self.problem.hdim_v)

    @cached_property
    def splits(self) -> int:
        """Into how many runs the forward cuts the longest sequence's keys."""
        keys = self.choices["split_keys"]
        if not keys.isdigit():
            return self.choices.number("splits")
        splits = max(ceil_div(self.problem.max_seqlen_k, int(keys)), 1)
        if splits > MOST_SPLITS:
            raise NotModelled(f"split_keys={keys} gives {splits} splits here; at most {MOST_SPLITS} are modelled")
        return splits

    @property
    def stores_sums(self) -> bool:
        """Whether each split stores its m and l, and no LSE."""
        return self.splits > 1 and self.choices["merge"] in ("undivided", "shares")

    def window(self, sequence: Sequence) -> Window:
        """The problem's mask."""
        sinks = min(self.problem.sink_tokens, sequence.seqlen_k)
        return Window.of(self.problem, sequence, row_tail=True)._replace(sinks=sinks)

    def unfused_keys(self) -> tuple[int, ...]:
        """The positions in a tile of keys whose exponent is no fma."""
        option = f"{self._prefix}unfused_keys"
        keys = self.choices.keys(option)
        if keys and max(keys) >= self.tile().block_n:
            raise NotModelled(f"{option} lists position {max(keys)}, but a tile has {self.tile().block_n} keys")
        return keys

    def cast(self, option: str, target: Format) -> Cast:
        """The cast that an option chooses."""
        rounding = Rounding(self.choices[option])
        if rounding is Rounding.NEAREST_AWAY and target is not BF16:
            raise NotModelled(f"{option}=nearest_away is modelled for bf16 only, not for {target.name}")
        return Cast(target, rounding, NanRule.CANONICAL if self.is_nvidia else None)

    def gemm(self, option: str, first: int = 0) -> Gemm:
        """The product whose order an option chooses. Q K^T may begin at a later column, and take the others last."""
        order = product_order(option, self.choices[option])
        return _shared(self.arithmetic.gemm(rotated(order, first, self.problem.hdim_q) if first else order))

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

    @cached_property
    def _bias_fma(self) -> str | None:
        return self.choices[f"{self._prefix}bias_fma"] if self.problem.bias else None

    def score(self, block_m: int, first_factor: np.float32) -> Score:
        """The scale, any bias, and the mask. The last multiply is left to the exponent, which may fuse it."""
        weight = LOG2E if self.log2e_at == "scale" else ONE  # of the bias
        score = Score(self.window)
        if self.log2e_at == "scores":
            score = Score(self.window, scale_scores, scale_after=LOG2E)
        if self._bias_fma == "accumulator":
            return replace(score, bias_start=weight if first_factor == ONE else ONE / np.float32(self.scale))
        if self._bias_fma:
            fuses_score = self._bias_fma == "score"
            bias = Bias(block_m, "all" if fuses_score else "none", weight, rounds_bias=self._bias_fma == "none")
            return replace(score, transform=bias)
        return score

    @property
    def has_transform(self) -> bool:
        """Whether the softmax gets scores that are no longer Q K^T."""
        return bool(self.problem.bias or self.problem.softcap or self.log2e_at == "scores")

    def last_factor(self, scalars: Scalars) -> np.float32:
        """What the exponent multiplies the forward's scores by."""
        if self.log2e_at == "scores":
            return LOG2E
        return scalars.scale_log2 if self._bias_fma in (None, "accumulator") else ONE

    def power(self, base_e: bool) -> Function:
        """e^x or 2^x."""
        if not base_e:
            return self.functions.exp2
        if self.choices[f"{self._prefix}exp"] == "instruction":
            return self._exp_by_instruction
        return special_sm90.expf if self.is_nvidia else partial(ocml.expf, self.functions)

    def _exp_by_instruction(self, x: np.ndarray) -> np.ndarray:
        exponents = x * LOG2E
        return self.functions.exp2(exponents, exponents)

    def logarithm(self, base_e: bool) -> tuple[Function, np.float32]:
        """ln x or log2 x, as a function and a factor on its result. An add that follows can fuse that product."""
        form = self.choices["log"]
        if form == "instruction" or not (base_e or self.is_nvidia):
            return self.functions.log2, LN2 if base_e else ONE
        if self.is_nvidia:
            return special_sm90.logf if base_e else libdevice.log2f, ONE
        return partial(ocml.logf, self.functions, fused=form == "library_fused"), ONE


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

    def keeping(x: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        return ocml.exp2f(functions, x, out)

    return replace(functions, exp2=keeping if keep else Flushed(functions.exp2))
