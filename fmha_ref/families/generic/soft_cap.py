"""The soft cap of a described kernel: cap * tanh(scale * s / cap). `cap` then stands where the scale would."""

from collections.abc import Callable

import numpy as np

from fmha_ref.arith import libdevice, ocml
from fmha_ref.arith.arrays import fma_array
from fmha_ref.families.generic.steps import Steps
from fmha_ref.tiles.access import Tiles
from fmha_ref.tiles.elementwise import LOG2E, ONE
from fmha_ref.tiles.ops import Tile
from fmha_ref.tiles.score import Score, scale_scores
from fmha_ref.tiles.work import Batch

_TWO = np.float32(2)
_SATURATED = np.float32(20)  # from here on, tanh is 1 in float32


def soft_cap_of(steps: Steps) -> Score:
    """The capped scores, and the mask."""
    scale = np.float32(steps.scale)
    cap = np.float32(steps.problem.softcap)
    way = steps.choices["softcap_divide"]
    tanh = _tanh(steps)

    def capped(s: np.ndarray) -> None:
        if way == "scale":
            s[:] = tanh(s * (scale / cap))
        else:
            s[:] = tanh(s * scale / cap if way == "divide" else s * scale * (ONE / cap))

    def transform(tiles: Tiles, s: Tile, at: Batch, factor: np.ndarray) -> Tile:
        s = tiles.ops.each(capped, s, [()] * len(at))
        return scale_scores(tiles, s, at, factor) if steps.log2e_at == "scores" else s

    return Score(steps.window, transform, LOG2E if steps.log2e_at == "scores" else steps.with_log2e(float(cap)))


def _tanh(steps: Steps) -> Callable[[np.ndarray], np.ndarray]:
    approximate = steps.choices["divide"] == "approximate"

    def divide(a: np.ndarray | np.float32, b: np.ndarray) -> np.ndarray:
        return a * steps.functions.rcp(b) if approximate else a / b

    def by_sigmoid(x: np.ndarray) -> np.ndarray:
        return fma_array(_TWO, divide(ONE, ONE + steps.exp(-_TWO * x)), -ONE)

    def by_ratio(x: np.ndarray) -> np.ndarray:
        x = x.clip(-_SATURATED, _SATURATED)
        rising = steps.exp(x)
        falling = steps.exp(-x)
        return divide(rising - falling, rising + falling)

    def by_library(x: np.ndarray) -> np.ndarray:
        return libdevice.tanhf(x) if steps.is_nvidia else ocml.tanhf(steps.functions, x)

    return {"sigmoid": by_sigmoid, "ratio": by_ratio, "library": by_library}[steps.choices["tanh"]]
