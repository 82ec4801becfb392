"""The choices in which right attention kernels differ. None of them can drop a key or a tile, or change a weight.

docs/reference/generic.md says what each value means. The first value of an option is its default.
"""

from collections.abc import Callable, Mapping
from functools import cache
from typing import NamedTuple

from fmha_ref.arith.gpus import Gpu
from fmha_ref.families.generic.orders import SumOrder, product_order
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.problem import Pass

MOST_SPLITS = 128


class Option(NamedTuple):
    """One choice."""

    pass_: Pass
    values: tuple[str, ...]  # those that a search tries
    check: Callable[[str, str], object] | None = None  # of the name and a value, if other values are valid too


def _block(name: str, text: str) -> None:
    if text not in map(str, range(16, 513, 16)):
        raise BadInput(f"{name}={text} is not valid; give a multiple of 16, up to 512")


def _whole_number(least: int, most: int) -> Callable[[str, str], object]:
    return lambda name, text: Spec("generic", "", {name: text}).integer(name, least, least, most)


def _threshold(name: str, text: str) -> None:
    if text not in ("none", *map(str, range(9))):
        raise BadInput(f"{name}={text} is not valid; give none, or a whole number from 0 to 8")


def _blocks(pass_: Pass, *sizes: int) -> Option:
    return Option(pass_, tuple(map(str, sizes)), _block)


@cache
def options_of(gpu: Gpu) -> Mapping[str, Option]:
    """Every option. The defaults are what Triton makes of a plain kernel for this GPU."""
    nvidia = gpu.vendor == "nvidia"
    orders = ("natural",) if nvidia else ("natural", "2x2x4", "4x2x4", "2x4x4", "2x2x8", "4x2x8", "2x4x8", "2x2x16")
    casts = ("nearest_even", "truncate", "nearest_away")
    log2e = ("scale", "scores", "exponent")
    precisions = ("float32", "float64", "constant")
    bias_fmas = ("score", "bias", "none")
    divisions = ("approximate", "reciprocal", "exact")
    return {
        "block_m": _blocks("forward", 128, 64, 32, 16, 256),
        "block_n": _blocks("forward", 64, 128, 32, 16, 256, 96, 80, 112, 144, 160, 176, 192),
        "walk": Option("forward", ("ascending", "descending", "masked_first")),
        "masked_tiles": Option("forward", ("diagonal", "counted")),
        "splits": Option("forward", tuple(map(str, (*range(1, 9), 16, 32))), _whole_number(1, MOST_SPLITS)),
        "merge": Option("forward", ("running", "max")),
        "qk_order": Option("forward", orders, product_order),
        "pv_order": Option("forward", orders, product_order),
        "scale_at": Option("forward", ("scores", "q", "k")),
        "log2e_at": Option("forward", log2e),
        "scale_log2": Option("forward", precisions),
        "descales": Option("forward", ("in_turn", "product")),
        "bias_fma": Option("forward", bias_fmas),
        "tanh": Option("forward", ("sigmoid", "library", "ratio")),
        "softcap_divide": Option("forward", ("divide", "reciprocal", "scale")),
        "sink": Option("forward", ("first", "last", "max_first")),
        "exponent_fma": Option("forward", ("all", "none", "unmasked")),
        "rescale": Option("forward", ("scaled", "difference", "fused")),
        "rescale_threshold": Option("forward", ("none", "8"), _threshold),
        "row_sum": Option("forward", _row_sums(gpu), SumOrder.parse),
        "row_sum_carry": Option("forward", ("tile", "lane", "first_key", "first_wave")),
        "row_sum_fma": Option("forward", ("true", "false")),
        "p_scale": Option("forward", ("1", "256", "128", str(int(gpu.fp8.largest))), _whole_number(1, 448)),
        "v_descale": Option("forward", ("last", "first", "reciprocal")),
        "divide": Option("forward", divisions if nvidia else divisions[::-1]),
        "lse_form": Option("forward", ("sum", "fma_max", "fma_log", "fma_score", "terms", "divide")),
        "log": Option("forward", ("library", "instruction")),
        "empty_lse": Option("forward", ("-inf", "inf", "0")),
        "lse_base": Option("both", ("e", "2")),
        "p_cast": Option("both", casts),
        "out_cast": Option("both", casts),
        "subnormals": Option("both", ("flush_p", "keep", "flush")),
        "bwd_block_m": _blocks("backward", 64, 32, 128, 16),
        "bwd_block_n": _blocks("backward", 128, 64, 32, 16, 256),
        "d_sum": Option("backward", _d_sums(), SumOrder.parse),
        "bwd_qk_order": Option("backward", orders, product_order),
        "dkv_order": Option("backward", orders, product_order),
        "dq_order": Option("backward", orders, product_order),
        "bwd_scale_at": Option("backward", ("scores", "k_everywhere", "k_and_q", "k", "q")),
        "bwd_log2e_at": Option("backward", log2e),
        "bwd_scale_log2": Option("backward", precisions),
        "bwd_bias_fma": Option("backward", bias_fmas),
        "bwd_exponent_fma": Option("backward", ("score", "none", "lse")),
        "ds_from": Option("backward", ("p", "cast_p")),
        "ds_scale": Option("backward", ("sums", "ds")),
        "dkv_walk": Option("backward", ("ascending", "descending", "first_visible")),
        "group_sum": Option("backward", ("chain", "rounded", "torch", "float32")),
        "dq": Option("backward", ("chain", "atomic")),
        "dq_scale": Option("backward", ("shares", "sum")),
        "dq_walk": Option("backward", ("ascending", "masked_first", "last_rows_first", "descending")),
        "dq_block_m": _blocks("backward", 128, 64, 32, 16, 256),
    }


def _row_sums(gpu: Gpu) -> tuple[str, ...]:
    """A row's keys lie in the lanes as the matrix instruction leaves them. Several waves may share a row."""
    layouts = [(2, 4), (4, 4), (2, 8)] if gpu.wave_size == 64 else [(2, 8), (2, 1)]
    if gpu.vendor == "nvidia":
        layouts = [(4, 2)]
    orders = []
    for waves in (1, 2, 4, 8):
        for lanes, run in layouts:
            width = lanes * run if gpu.vendor == "nvidia" else {2: gpu.wave_size // 2, 4: 16}[lanes]
            wave_parts = [f"/{waves}x{width}.{join}" for join in ("far", "near")] if waves > 1 else [""]
            for wave_part in wave_parts:
                for in_lane in ("chain", "near", "packed"):
                    orders += [f"{lanes}x{run}.{in_lane}.{join}{wave_part}" for join in ("far", "near")]
    if gpu.vendor == "nvidia":
        orders += [f"4x2.chain.near/{waves}x32.chain" for waves in (2, 4)]
    return tuple(orders)


def _d_sums() -> tuple[str, ...]:
    """O and dO are loaded in runs of neighbouring columns, one run or a few for each lane."""
    orders = [
        f"{lanes}x{run}.{in_lane}.{join}"
        for lanes in (64, 32, 16, 8, 4)
        for run in (8, 4, 2, 1)
        for in_lane in ("chain", "pairs", "near", "packed")
        for join in ("far", "near")
    ]
    return (*orders, "1x1.chain.chain")


class Choices:
    """A spec's value of each option. It remembers what was read, since only that can have changed any bit."""

    def __init__(self, spec: Spec, gpu: Gpu, preset: Mapping[str, str]) -> None:
        self._options = options_of(gpu)
        for name in spec.options.keys() & self._options.keys():
            values, check = self._options[name][1:]
            if check:
                check(name, spec.options[name])
            else:
                spec.choice(name, values)
        self._given = {**preset, **spec.options}
        self._read: set[str] = set()

    def __getitem__(self, name: str) -> str:
        self._read.add(name)
        return self._value(name)

    def _value(self, name: str) -> str:
        return self._given.get(name, self._options[name].values[0])

    def number(self, name: str) -> int:
        """An option that is a whole number."""
        return int(self[name])

    @property
    def read(self) -> dict[str, str]:
        """The options that were read, in the order of the table."""
        return {name: self._value(name) for name in self._options if name in self._read}
