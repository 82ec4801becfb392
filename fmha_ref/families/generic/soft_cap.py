"""The soft cap of a described kernel: cap * tanh(scale * s / cap). `cap` then stands where the scale would."""

from functools import partial

import numpy as np

from fmha_ref.arith import libdevice, ocml
from fmha_ref.arith.arrays import fma_array
from fmha_ref.families.generic.steps import Function, Steps
from fmha_ref.problem.errors import NotModelled
from fmha_ref.tiles.access import Tiles
from fmha_ref.tiles.batch import Batch
from fmha_ref.tiles.elementwise import LOG2E, ONE
from fmha_ref.tiles.ops import Tile
from fmha_ref.tiles.score import Score, scale_scores

_TWO = np.float32(2)
_SATURATED = np.float32(20)  # from here on, tanh is 1 in float32
_LARGEST_EXPONENT = np.float32(64)  # of 2, so that neither part of a ratio overflows


def soft_cap_of(steps: Steps) -> Score:
    """The capped scores, and the mask."""
    scale = np.float32(steps.scale)
    cap = np.float32(steps.problem.softcap)
    if steps.choices["tanh"] == "ratio_base_2":
        return _in_base_2(steps, scale * LOG2E, cap)
    form = steps.choices["softcap_divide"]
    tanh = _tanh(steps)

    def capped(s: np.ndarray) -> None:
        if form == "scale":
            s[:] = tanh(s * (scale / cap))
        else:
            s[:] = tanh(s * scale / cap if form == "divide" else s * scale * (ONE / cap))

    def transform(tiles: Tiles, s: Tile, at: Batch, factor: np.ndarray) -> Tile:
        s = tiles.ops.each(capped, s, [()] * len(at), "the soft cap")
        return scale_scores(tiles, s, at, factor) if steps.log2e_at == "scores" else s

    return Score(steps.window, transform, LOG2E if steps.log2e_at == "scores" else steps.with_log2e(float(cap)))


def _in_base_2(steps: Steps, scale_log2: np.float32, cap: np.float32) -> Score:
    """The scale has log2(e) in it, and the cap multiplies the ratio's numerator."""
    if steps.log2e_at != "scores":
        raise NotModelled("tanh=ratio_base_2 needs log2e_at=scores")
    exp2 = steps.power(base_e=False)

    def capped(s: np.ndarray) -> None:
        x = (s * scale_log2 / cap).clip(-_LARGEST_EXPONENT, _LARGEST_EXPONENT)
        rising = exp2(x)
        falling = exp2(-x)
        s[:] = cap * (rising - falling) / (rising + falling)

    def transform(tiles: Tiles, s: Tile, at: Batch, factor: np.ndarray) -> Tile:
        return tiles.ops.each(capped, s, [()] * len(at), "the soft cap")

    return Score(steps.window, transform, LOG2E)


def _tanh(steps: Steps) -> Function:
    form = steps.choices["tanh"]
    if form == "library":
        return libdevice.tanhf if steps.is_nvidia else partial(ocml.tanhf, steps.functions)
    approximate = steps.choices["divide"] == "approximate"
    exp = steps.power(base_e=True)

    def divide(a: np.ndarray | np.float32, b: np.ndarray) -> np.ndarray:
        return a * steps.functions.rcp(b) if approximate else a / b

    def by_sigmoid(x: np.ndarray) -> np.ndarray:
        return fma_array(_TWO, divide(ONE, ONE + exp(-_TWO * x)), -ONE)

    def by_ratio(x: np.ndarray) -> np.ndarray:
        x = x.clip(-_SATURATED, _SATURATED)
        rising = exp(x)
        falling = exp(-x)
        return divide(rising - falling, rising + falling)

    return by_sigmoid if form == "sigmoid" else by_ratio
