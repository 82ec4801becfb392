"""Each core's definition beside its fast step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from fmha_ref.arith.matrix import definitions, fast
from fmha_ref.arith.matrix.packing import Subnormals
from fmha_ref.arith.vector import Vec


@dataclass(frozen=True)
class Adder:
    """One core's arithmetic, and which of the fast path's shortcuts are exact for it."""

    definition: Callable[[definitions.StepInputs], Vec]
    fast_step: Callable[[fast.Products, Vec], fast.Sum] | None = None
    groups: Callable[[int], Sequence[range]] = lambda step: [range(step)]  # of k, that are aligned together
    subnormals: Callable[[int], Subnormals] = Subnormals  # from the format's smallest exponent
    zero_steps_vanish: bool = True  # products that are all zero change no accumulator but -0, to +0
    tiny_products_vanish: bool = True  # a product far below the grid adds what a zero of its sign would


def _flushed_to_plus_zero(exponent: int) -> Subnormals:
    return Subnormals(exponent, ((127 + exponent) << 23) - 1)


def _float32_subnormals_flushed(exponent: int) -> Subnormals:
    return Subnormals(exponent, (1 << 23) - 1, 1 << 31)


def _runs(length: int, step: int) -> list[range]:
    return [range(k, k + length) for k in range(0, step, length)]


def _nvidia(aligned_bits: int, result_bits: int = 23, zero_exponent: int = -133) -> Adder:
    return Adder(
        lambda step: definitions.nvidia(step, aligned_bits, result_bits, zero_exponent),
        lambda row, c: fast.nvidia(row, c, aligned_bits, result_bits),
        zero_steps_vanish=result_bits == 23,
    )


def _rdna4(invalid: int) -> Adder:
    return Adder(
        partial(definitions.rdna4, invalid=invalid),
        fast.rdna4,
        lambda step: _runs(step // 2, step),
        tiny_products_vanish=False,
    )


ADDERS = {
    "cdna2": Adder(
        definitions.cdna2,
        fast.cdna2,
        subnormals=_flushed_to_plus_zero,
        zero_steps_vanish=False,
        tiny_products_vanish=False,
    ),
    "cdna2_fp32": Adder(definitions.cdna2_fp32, fast.cdna2_fp32, zero_steps_vanish=False, tiny_products_vanish=False),
    "cdna3": Adder(definitions.cdna3, fast.cdna3),
    "cdna3_fp8": Adder(
        definitions.cdna3_fp8,
        fast.cdna3_fp8,
        lambda step: [range(0, step, 2), range(1, step, 2)],
        tiny_products_vanish=False,
    ),
    # A NaN scale reaches the result even through zeros.
    "cdna4_narrow": Adder(
        definitions.cdna4_narrow,
        fast.cdna4_narrow,
        partial(_runs, 8),
        zero_steps_vanish=False,
        tiny_products_vanish=False,
    ),
    "rdna3": Adder(definitions.rdna3, fast.rdna3, subnormals=_float32_subnormals_flushed),
    "rdna4": _rdna4(invalid=definitions.AMD_NAN),
    "rdna4_fp8": _rdna4(invalid=definitions.AMD_OPERAND_NAN),
    "sm80": _nvidia(aligned_bits=24, zero_exponent=-132),
    "sm90": _nvidia(aligned_bits=25),
    "sm90_k8": _nvidia(aligned_bits=25),
    "sm90_fp8": _nvidia(aligned_bits=13, result_bits=13),
    "exact": Adder(definitions.exact),
}
