"""The very inputs of CK's example runners, and of the programs that began as copies of them. SOURCES.md says how known.

A runner seeds `mt19937` with `-seed`, and draws any missing lengths. Each next word seeds the fill of one tensor.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from fmha_ref.arith.casts import Cast, Overflow, Rounding
from fmha_ref.arith.float_mode import ieee_mode
from fmha_ref.arith.formats import BF16, E2M1, E4M3, FP16, FP32, Format
from fmha_ref.arith.host_math import powf
from fmha_ref.families.ck.host_reference import HostReference
from fmha_ref.families.ck.releases import CkRelease, RunnerBehaviour
from fmha_ref.families.pasted.fills import Distribution, Normal, Uniform, WholeCosine, fill
from fmha_ref.problem.errors import NotModelled
from fmha_ref.problem.generate import check_fit, elements_to_draw
from fmha_ref.problem.problem import Pass, Problem, Sequence
from fmha_ref.problem.selection import Selection
from fmha_ref.problem.tensors import DESCALES, SCALE_TYPE, SCALES, Tensors, head_of, logical_shapes
from fmha_ref.problem.untouched import untouched_zeros

FULL_RANGE = Uniform(-math.inf, math.inf)  # stands for the range of the inputs' type
FORWARD_INITS: Mapping[str, Distribution] = {
    **dict.fromkeys(("0", "ui"), Uniform(-3, 3, integers=True)),
    **dict.fromkeys(("1", "uf"), Uniform(0, 1)),
    **dict.fromkeys(("2", "tf"), WholeCosine()),
    "3": FULL_RANGE,
    "ni": Normal(-3, 3, integers=True),  # Upstream passes the bounds of `ui` as the mean and the variance.
    "nf": Normal(0, 3),
}
BACKWARD_INITS: Mapping[str, Distribution] = {
    **dict.fromkeys(("0", "ui"), Uniform(-2, 2, integers=True)),
    **dict.fromkeys(("1", "uf"), Uniform(0, 1)),
    **dict.fromkeys(("2", "tf"), WholeCosine()),
}
MOST_SEEDS = 11  # that one run draws

# The tensors in the order of their fills. Each takes a seed, even one that the problem does not have.
_FORWARD_ORDER = ("q", "k", "knew", "v", "vnew", "bias")
_BACKWARD_ORDER = ("q", "k", "v", "bias", "do")


class Fill(NamedTuple):
    """How one tensor is filled."""

    name: str
    distribution: Distribution
    seed: int
    cast: Cast


@dataclass(frozen=True)
class Host:
    """One build of a runner, with the flags of one command line."""

    forward: bool
    release: CkRelease
    behaviour: RunnerBehaviour
    distribution: Distribution
    seeds: tuple[int, ...]
    orders: Mapping[str, str]  # the axes of q, k, v and do in memory
    bf16_rounding: Rounding
    fp8: Format

    def inputs(self, problem: Problem, description: str, notes: tuple[str, ...]) -> "CkInputs":
        """Raises NotModelled, with the reason, if this build's inputs are not known for the problem."""
        self._check(problem)
        cast = self._cast(problem)
        float_p = problem.dtype.startswith("mx")
        float_p |= problem.dtype == "fp8" and self.behaviour.keeps_fp8_p_in_float and not problem.dropout_p
        output_casts = {"fp8": Cast(BF16, self.bf16_rounding), "mxfp8": Cast(FP32), "mxfp4": Cast(FP32)}
        reference = HostReference(
            p_cast=Cast(FP32) if float_p else cast,
            output_cast=output_casts.get(problem.dtype, cast),
            backward=not self.forward,
            scales_dropout_last=self.behaviour.scales_dropout_last and bool(problem.dropout_p),
            sinks_look_ahead=self.release.sink_tokens_look_ahead and bool(problem.sink_tokens),
        )
        fills = tuple(self._fills(problem, cast))
        return CkInputs(problem, fills, reference, self.orders, description, notes)

    def _check(self, problem: Problem) -> None:
        release = self.release
        if problem.dtype == "fp8" and not release.reads_descales:
            raise NotModelled(f"the runner of {release} quantises fp8 in another way")
        if self.distribution == FULL_RANGE and (problem.bias or not release.reads_descales):
            raise NotModelled("-init=3 is known only without a bias, in the releases that have -qscale")
        if problem.sink_logits and not self.behaviour.has_small_sinks:
            raise NotModelled(f"the sink logits of the runner of {release} are not known")
        if problem.dtype.startswith("mx") and "padded_varlen" in problem.features:
            raise NotModelled("the runner's MX tensors are known only without -s_qpad and -s_kpad")

    def _cast(self, problem: Problem) -> Cast:
        if problem.dtype == "bf16":
            return Cast(BF16, self.bf16_rounding)
        if problem.dtype == "fp16":
            return Cast(FP16)
        return Cast({"fp8": self.fp8, "mxfp8": E4M3, "mxfp4": E2M1}[problem.dtype], overflow=Overflow.SATURATE)

    def _fills(self, problem: Problem, cast: Cast) -> Iterator[Fill]:
        seeds = iter(self.seeds)
        if self.forward:
            next(seeds)  # of the rotary tables
        minstd = self.behaviour.fills_with_minstd
        largest = cast.format.largest
        distribution = Uniform(-largest, largest) if self.distribution == FULL_RANGE else self.distribution
        if isinstance(distribution, Uniform) and not distribution.integers:
            distribution = replace(distribution, minstd=minstd)
        for name in _FORWARD_ORDER if self.forward else _BACKWARD_ORDER:
            seed = 0 if isinstance(distribution, WholeCosine) else next(seeds)
            if name in ("q", "k", "v", "do"):
                yield Fill(name, distribution, seed, cast)
            elif name == "bias" and problem.bias:
                yield Fill(name, distribution, seed, cast if cast.format.bits == 16 else Cast(FP32))
        if problem.dtype.startswith("mx"):  # These give the exponents of the scales.
            middle = -np.float32(math.log2(largest))
            for name in SCALES:
                reach = 1 if name == "v_scale" and problem.dtype == "mxfp4" else 3
                exponents = Uniform(float(middle - reach), float(middle + reach), integers=True)
                yield Fill(name, exponents, next(seeds), Cast(FP32))
        if problem.sink_logits:
            yield Fill("sink", Uniform(-1, 1, minstd=minstd), next(seeds), Cast(FP32))


@dataclass(frozen=True)
class CkInputs:
    """A `RunnerInputs`. Two are equal if they give the same inputs and the same reference."""

    problem: Problem
    fills: tuple[Fill, ...]
    host_reference: HostReference
    orders: Mapping[str, str] = field(compare=False)
    description: str = field(compare=False)
    notes: tuple[str, ...] = field(compare=False)

    def draw(self, pass_: Pass, selection: Selection, drawn_rows: Tensors | None = None) -> Tensors:
        """The inputs of a pass. A backward's `o` and `lse` are the host reference's, in the selected heads."""
        problem = self.problem
        fills = [each for each in self.fills if each.name != "do" or pass_ != "forward"]
        shapes = logical_shapes(problem)
        rows = drawn_rows or {}
        counts = {each: elements_to_draw(shapes[each.name], rows.get(each.name)) for each in fills}
        check_fit(sum(count * each.cast.format.dtype.itemsize for each, count in counts.items()))
        with ieee_mode(), np.errstate(all="ignore"):
            tensors = {each.name: self._filled(each, rows.get(each.name)) for each in fills}
        if problem.alibi:
            tensors["alibi_slopes"] = np.tile(alibi_slopes(problem.heads), (*problem.alibi, 1))
        if problem.dtype == "fp8":
            descale = np.float32(3) / np.float32(fills[0].cast.format.largest)
            tensors |= {name: np.full(1, descale) for name in DESCALES}
        return tensors | self._o_and_lse(tensors, selection) if pass_ == "backward" else tensors

    def reference(self, inputs: Tensors, sequence: Sequence, head: int, rows: Collection[int] | None = None) -> Tensors:
        """The program's own reference for one query head."""
        return self.host_reference.head(self.problem, inputs, sequence, head, rows)

    def _o_and_lse(self, inputs: Tensors, selection: Selection) -> Tensors:
        shapes = logical_shapes(self.problem)
        whole = {"o": untouched_zeros(shapes["o"], inputs["q"].dtype), "lse": np.zeros(shapes["lse"], np.float32)}
        forward_inputs = {name: x for name, x in inputs.items() if name != "do"}
        for sequence, head in selection.slices(self.problem):
            for name, x in self.reference(forward_inputs, sequence, head).items():
                head_of(self.problem, name, whole[name], sequence, head)[:] = x
        return whole

    def _filled(self, how: Fill, rows: np.ndarray | None) -> np.ndarray:
        problem = self.problem
        shape = logical_shapes(problem)[how.name]
        stream = how.distribution.stream(how.seed)
        if how.name in ("bias", "sink"):
            matrix = {"s": math.prod(shape[:-1]), "d": shape[-1]}
            return fill(stream, how.cast, matrix, "sd", rows).reshape(shape)
        extents = dict(zip("bshd", (1,) * problem.varlen + shape, strict=True))
        order = self.orders[how.name.removesuffix("_scale")]
        if how.name not in SCALES:
            return fill(stream, how.cast, extents, order, rows).reshape(shape)
        # In batch mode too, each entry of V's scales has room for the blocks of all entries.
        room = extents["s"] * (extents["b"] if how.name == "v_scale" else 1)
        exponents = fill(stream, how.cast, extents | {"s": room}, order)[:, : extents["s"]].reshape(shape)
        return (exponents + 127).astype(np.uint8).view(SCALE_TYPE)


def alibi_slopes(heads: int) -> np.ndarray:
    """The slopes of ALiBi's paper, in float32 as CK computes them."""

    def of_power_of_two(octaves: int) -> list[np.float32]:
        first = powf(2, -(2.0 ** (3 - octaves)))
        return [first * powf(first, head) for head in range(2**octaves)]

    octaves = heads.bit_length() - 1
    return np.array((of_power_of_two(octaves) + of_power_of_two(octaves + 1)[::2])[:heads], np.float32)
