"""The choices in which right attention kernels differ. None of them can drop a key or a tile, or change a weight.

docs/reference/generic.md says what each value means. The first value of an option is its default.
"""

import re
from collections.abc import Callable, Mapping
from functools import cache
from itertools import product
from typing import NamedTuple

from fmha_ref.arith.gpus import Gpu
from fmha_ref.families.generic.orders import SumOrder, product_order
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.lists import parse_list
from fmha_ref.problem.problem import Pass

MOST_SPLITS = 128
# Options of the backward whose default is the forward's value.
_FOLLOWS = {"bwd_qk_order": "qk_order", "dkv_order": "pv_order", "dq_order": "pv_order", "bwd_log2e_at": "log2e_at"}
# A resolved spec names these only if they differ from the default. So one that was stored without them is still whole.
_UNNAMED_DEFAULTS = ("split_keys", "qk_first", "row_sum_type")
_IN_LANE = ("chain", "packed", "near")
_PRODUCT_ORDERS = {
    **dict.fromkeys(("CDNA2", "CDNA3"), "natural 2x2x4 4x2x4 | 2x4x4 2x2x8 4x2x8"),
    "CDNA4": "natural 2x2x4 2x4x4 | 4x2x4 2x2x8 4x2x8 2x2x16 4x2x16 2x4x16",
    **dict.fromkeys(("PTX", "RDNA3"), "natural"),
    "RDNA4": "2x2x4 natural | 2x2x8",
}
# By instruction set: the lanes that share a row of scores, the keys in a run of each, and those of one instruction.
_SCORE_LAYOUTS = {
    **{name: [(2, 4, 32), (4, 4, 16), (2, 8, 32)] for name in ("CDNA2", "CDNA3", "CDNA4")},
    "RDNA3": [(2, 1, 16)],
    "PTX": [(4, 2, 8)],
}


class Option(NamedTuple):
    """One choice. A search tries its `usual` values before the `rare` ones."""

    pass_: Pass
    usual: tuple[str, ...]
    rare: tuple[str, ...] = ()
    check: Callable[[str, str], object] | None = None  # of the name and a value, if other values are valid too

    @property
    def values(self) -> tuple[str, ...]:
        """All that a search tries."""
        return self.usual + self.rare


def _block(name: str, text: str) -> None:
    if text not in map(str, range(16, 513, 16)):
        raise BadInput(f"{name}={text} is not valid; give a multiple of 16, up to 512")


def _whole_number(least: int, most: int) -> Callable[[str, str], object]:
    return lambda name, text: Spec("generic", "", {name: text}).integer(name, least, least, most)


def _split_keys(name: str, text: str) -> None:
    if text not in ("tiles", "even") and not re.fullmatch("[1-9][0-9]{0,8}", text):
        raise BadInput(f"{name}={text} is not valid; give tiles, even, or a number of keys")


def _threshold(name: str, text: str) -> None:
    if text not in ("none", *map(str, range(9))):
        raise BadInput(f"{name}={text} is not valid; give none, or a whole number from 0 to 8")


@cache
def options_of(gpu: Gpu) -> Mapping[str, Option]:
    """Every option. In the table, `|` parts the usual values from the rare ones."""
    nvidia = gpu.vendor == "nvidia"
    orders = _PRODUCT_ORDERS.get(gpu.instruction_set, "natural | 2x2x4 4x2x4 2x2x8 4x2x8")
    checks: dict[str, Callable[[str, str], object]] = {
        **dict.fromkeys(("block_m", "block_n", "bwd_block_m", "bwd_block_n", "dq_block_m"), _block),
        **dict.fromkeys(("qk_order", "pv_order", "bwd_qk_order", "dkv_order", "dq_order"), product_order),
        **dict.fromkeys(("row_sum", "d_sum", "merge_o_sum", "merge_l_sum"), SumOrder.parse),
        "masked_order": lambda name, text: text == "same" or product_order(name, text),
        **dict.fromkeys(("unfused_keys", "bwd_unfused_keys"), lambda name, text: parse_list(text, name)),
        "splits": _whole_number(1, MOST_SPLITS),
        "split_keys": _split_keys,
        "p_scale": _whole_number(1, int(gpu.fp8.largest)),
        "rescale_threshold": _threshold,
    }
    forward = {
        "block_m": "128 64 32 16 | 256",
        "block_n": "64 128 32 16 | 256 96 80 112 144 160 176 192",
        "walk": "ascending descending masked_first | prefix_first",
        "masked_tiles": "diagonal counted",
        "splits": "1 | 2 3 4 5 6 7 8 9 10 12 16 32",
        "split_keys": "tiles | even 256 512 1024",
        "split_o": "float32 cast",
        "merge": "running lse max | undivided shares",
        "merge_fma": "part sum none | even_columns",
        "merge_l_fma": "part sum none 16 32 64",
        "merge_o_sum": _merge_o_sums(),
        "merge_l_sum": "1x1.near.far 1x1.packed.far 1x1.chain.far 128x1.chain.far 16x1.chain.far/8x16.near",
        "qk_first": "nope rope",
        "qk_order": orders,
        "pv_order": orders,
        "scale_at": "scores q | k",
        "log2e_at": "scale scores exponent",
        "scale_log2": "float32 constant | float64",
        "descales": "in_turn product",
        "bias_fma": "score bias none accumulator",
        "tanh": "sigmoid library ratio | ratio_base_2",
        "softcap_divide": "divide reciprocal scale",
        "sink": "first last max_first",
        "exponent_fma": "all none unmasked",
        "unfused_keys": "none",
        "exp": "instruction | library",
        "rescale": "scaled difference | fused",
        "rescale_threshold": "none | 8",
        "row_sum": _row_sums(gpu),
        "row_sum_type": "float32 | narrow",
        "row_sum_carry": "tile | lane first_key first_wave",
        "row_sum_fma": "true false",
        "p_scale": f"1 256 128 {gpu.fp8.largest:.0f}" if gpu.fp8.largest > 256 else "1 128 240",
        "v_descale": "last first reciprocal",
        "divide": "approximate | reciprocal exact" if nvidia else "exact reciprocal | approximate",
        "lse_form": "sum fma_score | fma_max fma_log terms divide",
        "log": "library | instruction" if nvidia else "library library_fused | instruction",
        "empty_lse": "-inf inf 0",
    }
    both = {
        "lse_base": "e 2",
        "p_cast": "nearest_even truncate nearest_away",
        "out_cast": "nearest_even truncate nearest_away",
        "subnormals": "flush_p keep flush",
    }
    backward = {
        "bwd_block_m": "64 32 128 16",
        "bwd_block_n": "128 64 32 16 | 256",
        "d_sum": _d_sums(),
        "bwd_qk_order": orders,
        "dkv_order": orders,
        "dq_order": orders,
        "masked_order": "same | natural" if "2x4x4" in orders else "same",
        "bwd_scale_at": "scores k_everywhere | k_and_q k q",
        "bwd_log2e_at": "scale scores exponent",
        "bwd_scale_log2": "float32 constant | float64",
        "bwd_bias_fma": "score bias none accumulator",
        "bwd_exponent_fma": "score none lse",
        "bwd_unfused_keys": "none 64-127 | 0-63",
        "bwd_exp": "instruction | library",
        "ds_from": "p | cast_p",
        "ds_scale": "sums ds",
        "dkv_walk": "ascending first_visible masked_first masked_last | descending",
        "group_sum": "chain rounded torch float32",
        "dq": "chain | atomic",
        "dq_scale": "shares sum",
        "dq_walk": "ascending masked_first last_rows_first | descending",
        "dq_exponent_fma": "same none masked",
        "dq_block_m": "128 64 | 32 16 256",
    }
    tables: dict[Pass, dict[str, str]] = {"forward": forward, "both": both, "backward": backward}
    options = {}
    for pass_, table in tables.items():
        for name, text in table.items():
            usual, _, rare = text.partition("|")
            options[name] = Option(pass_, tuple(usual.split()), tuple(rare.split()), checks.get(name))
    return options


def _row_sums(gpu: Gpu) -> str:
    """A row's keys lie in the lanes as the matrix instruction leaves them. Several waves may share a row."""
    usual: list[str] = []
    rare: list[str] = []
    for waves in (1, 2, 4, 8):
        for lanes, run, wave_run in _SCORE_LAYOUTS.get(gpu.instruction_set, [(2, 8, 16)]):
            for in_lane, across_lanes, across_waves in product(_IN_LANE, ("far", "near"), ("far", "near")):
                text = f"{lanes}x{run}.{in_lane}.{across_lanes}" + f"/{waves}x{wave_run}.{across_waves}" * (waves > 1)
                is_usual = across_lanes == across_waves == "far" and (waves == 1 or gpu.vendor == "nvidia")
                if (across_lanes == "far" or lanes > 2) and (across_waves == "far" or waves > 2):
                    (usual if is_usual else rare).append(text)
    if gpu.vendor == "nvidia":
        rare += [f"4x2.chain.near/{waves}x32.chain" for waves in (2, 4)]
    return f"{' '.join(usual)} | {' '.join(rare + loaded_sums(gpu))}"


def loaded_sums(gpu: Gpu) -> list[str]:
    """The orders of a row that lies in the lanes as it was loaded, as Triton leaves the scores beside a bias."""
    lanes = gpu.wave_size
    one_wave = [f"{lanes}x{run}.{in_lane}.far" for run in (8, 4, 2) for in_lane in _IN_LANE]
    return [*one_wave, f"{lanes}x1.chain.far", *(f"{lanes}x1.chain.far/{n}x{lanes}.far" for n in (2, 4))]


def _merge_o_sums() -> str:
    """The lanes that a row of O leaves over, and then the waves, take the splits in turn."""
    shares = product((1, 2, 4), (1, 2, 4), _IN_LANE[::-1])
    return " ".join(
        f"{lanes}x1.{in_lane}.far" + f"/{waves}x{lanes}.far" * (waves > 1) for waves, lanes, in_lane in shares
    )


def _d_sums() -> str:
    """O and dO are loaded in runs of neighbouring columns, a few for each lane. Several waves may share a row."""
    usual = [f"64x{run}.{in_lane}.far" for run in (8, 4, 2, 1) for in_lane in (*_IN_LANE, "pairs")]
    every = product((64, 32, 16, 8, 4, 2), (8, 4, 2, 1), (*_IN_LANE, "pairs"), ("far", "near"))
    others = [f"{lanes}x{run}.{in_lane}.{across}" for lanes, run, in_lane, across in every]
    usual += [f"{lanes}x1.chain.far/{waves}x{lanes}.far" for lanes, waves in ((32, 2), (32, 4), (64, 2))]
    return f"{' '.join(usual)} | {' '.join(each for each in others if each not in usual)} 1x1.chain.chain"


class Choices:
    """A spec's value of each option. It remembers what was read, since only that can have changed any bit."""

    def __init__(self, spec: Spec, gpu: Gpu) -> None:
        self._options = options_of(gpu)
        for name in spec.options.keys() & self._options.keys():
            option = self._options[name]
            if option.check:
                option.check(name, spec.options[name])
            else:
                spec.choice(name, option.values)
        self._given = spec.options
        self._read: set[str] = set()

    def __getitem__(self, name: str) -> str:
        self._read.add(name)
        return self._value(name)

    def _value(self, name: str) -> str:
        if name in self._given:
            return self._given[name]
        if name == "d_sum" and "row_sum" in self._given:  # one compiler has made both sums
            return f"64x8.{SumOrder.parse('row_sum', self._given['row_sum']).in_lane}.far"
        return self._value(_FOLLOWS[name]) if name in _FOLLOWS else self._options[name].usual[0]

    def number(self, name: str) -> int:
        """An option that is a whole number."""
        return int(self[name])

    def keys(self, name: str) -> tuple[int, ...]:
        """An option that lists positions in a tile of keys."""
        return parse_list(self[name], name)

    @property
    def read(self) -> dict[str, str]:
        """The options that were read, in the order of the table."""
        unnamed = {name for name in _UNNAMED_DEFAULTS if self._value(name) == self._options[name].usual[0]}
        return {name: self._value(name) for name in self._options if name in self._read and name not in unnamed}
