"""Heat maps of an output's distance from the model, in ulps, under the kernel's tile grid."""

import io
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import BoundaryNorm, ListedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fmha_ref.problem.tensors import KEY_SIDE, ceil_div, head_of
from fmha_ref.verify.bits import differs, ulp_distance
from fmha_ref.verify.blocks import SIDES, as_matrix, heads_of
from fmha_ref.verify.compare import Comparison

MOST_CELLS = 768, 96  # along the rows, and across; a cell shows the worst of what it covers
_LEGAL, _NAN = 0.5, 2.0**40
_EDGES = (0, _LEGAL, 1, 2, 4, 16, 256, 65536, _NAN, 2 * _NAN)
_LABELS = ("equal", "legal", "1", "2-3", "4-15", "16-255", "256+", "65536+", "NaN")
_COLOURS = ListedColormap(["#f4f6f8", "#a9cbe8", *colormaps["YlOrRd"](np.linspace(0.25, 1, 6)), "#7a2fc0"])
_MOST_LINES = 96


class Heat(NamedTuple):
    png: bytes
    caption: str


def heat_map(found: Comparison, name: str) -> Heat:
    """Every head above, with one line each; and below, the head with the most wrong elements."""
    problem, by_keys = found.case.problem, name in KEY_SIDE
    length, step = (problem.max_seqlen_k, problem.group) if by_keys else (problem.max_seqlen_q, 1)
    pieces = list(heads_of(found.case, name))
    lines, worst = [], (-1.0, pieces[0], np.zeros((0, 0), np.float32))
    for piece in pieces:
        ulps = _ulps(found, name, piece)
        lines.append(_pooled(np.pad(ulps.max(axis=1), (0, length - len(ulps))), 0, MOST_CELLS[0]))
        if (weight := float(np.minimum(ulps[ulps != _LEGAL], 256).sum() + 1e-9 * ulps.sum())) > worst[0]:
            worst = weight, piece, ulps
    _, (sequence, head), ulps = worst
    tile = found.resolved.passes["forward" if SIDES[name] == "forward" else "backward"].pipeline.tile
    height, detailed = tile.keys if by_keys else tile.rows, ulps.shape[1] > 1

    figure = Figure(figsize=(10, 3.1 if detailed else 1.5), dpi=110, layout="constrained")
    axes = figure.subplots(1 + detailed, sharex=True, squeeze=False, height_ratios=[1, 1.6][: 1 + detailed])[:, 0]
    image = _draw(axes[0], np.array(lines), (length, len(lines)), height)
    shown = range(0, len(pieces), ceil_div(len(pieces), 5))
    axes[0].set_yticks([n + 0.5 for n in shown], [f"b{pieces[n][0].batch} h{pieces[n][1] // step}" for n in shown])
    if detailed:
        _draw(
            axes[1],
            _pooled(np.pad(ulps.T, ((0, 0), (0, length - len(ulps)))), 1, MOST_CELLS[0]),
            (length, ulps.shape[1]),
            height,
        )
        axes[1].set_ylabel("column", fontsize=8)
        axes[1].yaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes[-1].set_xlabel("key" if by_keys else "query row", fontsize=8)
    bar = figure.colorbar(image, ax=list(axes), pad=0.01, aspect=14, ticks=np.convolve(_EDGES, [0.5, 0.5], "valid"))
    bar.ax.set_yticklabels(_LABELS, fontsize=7)
    bar.ax.tick_params(which="both", length=0)
    figure.savefig(stream := io.BytesIO(), format="png", metadata={"Software": None})
    below = f"; below it, all of batch {sequence.batch}, head {head // step}" * detailed
    noun = "key" if by_keys else "row"
    return Heat(stream.getvalue(), f"The worst of each {noun} in every head{below}. A tile has {height} {noun}s.")


def _ulps(found: Comparison, name: str, piece: Any) -> np.ndarray:
    def part(x: np.ndarray) -> np.ndarray:
        return as_matrix(head_of(found.case.problem, name, x, *piece))

    got, expected, wrong = part(found.got[name]), part(found.expected[name]), found.tensors[name].wrong
    ulps = np.where(differs(got, expected), np.float32(_LEGAL), np.float32(0))
    if (rows := found.case.selection.rows) is not None:
        ulps[~np.isin(np.arange(len(ulps)), rows)] = 0
    if wrong is not None:
        at = part(wrong)
        ulps[at] = np.minimum(ulp_distance(got[at], expected[at]), _NAN)
    return ulps


def _pooled(x: np.ndarray, axis: int, most: int) -> np.ndarray:
    return np.maximum.reduceat(x, np.arange(0, x.shape[axis], ceil_div(x.shape[axis], most)), axis)


def _draw(axes: Any, cells: np.ndarray, size: tuple[int, int], height: int) -> Any:
    norm, extent = BoundaryNorm(_EDGES, _COLOURS.N), (0, size[0], size[1], 0)
    image = axes.imshow(
        _pooled(cells, 0, MOST_CELLS[1]), _COLOURS, norm, aspect="auto", interpolation="nearest", extent=extent
    )
    edges = np.arange(0, size[0], height * ceil_div(size[0], height * _MOST_LINES))
    axes.vlines(edges, 0, size[1], "#44505c", linewidth=0.4, alpha=0.6)
    axes.set_xticks(edges[:: ceil_div(len(edges), 12)])
    axes.tick_params(labelsize=8, length=2)
    return image
