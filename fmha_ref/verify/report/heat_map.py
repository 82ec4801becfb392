"""Heat maps of an output's distance from the model, in ulps, under the kernel's tile grid."""

import io

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import BoundaryNorm, ListedColormap
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator

from fmha_ref.problem.problem import Sequence
from fmha_ref.problem.tensors import KEY_SIDE, ceil_div
from fmha_ref.verify.bits import differs, ulp_distance
from fmha_ref.verify.blocks import SIDE_OF, head_matrix, heads_of, tile_height
from fmha_ref.verify.compare import Comparison

_CELLS_WIDE = 768  # at most. A cell shows the worst of the elements that it covers
_CELLS_HIGH = 96
_MOST_GRID_LINES = 96
_LEGAL = 0.5  # the distance that stands for a legal difference
_NAN = 2.0**40  # and for a NaN on one side
_EDGES = (0, _LEGAL, 1, 2, 4, 16, 256, 65536, _NAN, 2 * _NAN)
_LABELS = ("equal", "legal", "1", "2-3", "4-15", "16-255", "256+", "65536+", "NaN")
_COLOURS = ListedColormap(["#f4f6f8", "#a9cbe8", *colormaps["YlOrRd"](np.linspace(0.25, 1, 6)), "#7a2fc0"])


def heat_map(comparison: Comparison, name: str) -> tuple[bytes, str]:
    """A PNG and its caption. The upper map has a line for each head, and the lower one shows all of the worst head."""
    problem = comparison.case.problem
    by_keys = name in KEY_SIDE
    length = problem.max_seqlen_k if by_keys else problem.max_seqlen_q
    group = problem.group if by_keys else 1
    height = tile_height(comparison.resolved, SIDE_OF[name])
    heads = heads_of(comparison.case, name)
    lines = []
    weights = []
    for sequence, head in heads:
        ulps = _ulps(comparison, name, sequence, head, length)
        lines.append(_pooled(ulps.max(axis=1), 0, _CELLS_WIDE))
        weights.append(np.minimum(ulps[ulps != _LEGAL], 256).sum() + 1e-9 * ulps.sum())
    sequence, head = heads[np.argmax(weights)]
    worst = _ulps(comparison, name, sequence, head, length)
    has_columns = worst.shape[1] > 1

    figure = Figure(figsize=(10, 3.1 if has_columns else 1.5), dpi=110, layout="constrained")
    ratios = [1, 1.6] if has_columns else [1]
    axes = figure.subplots(len(ratios), sharex=True, squeeze=False, height_ratios=ratios)[:, 0]
    image = _draw(axes[0], np.array(lines), length, height)
    shown = range(0, len(heads), ceil_div(len(heads), 5))
    axes[0].set_yticks([n + 0.5 for n in shown], [f"b{heads[n][0].batch} h{heads[n][1] // group}" for n in shown])
    if has_columns:
        _draw(axes[1], _pooled(worst.T, 1, _CELLS_WIDE), length, height)
        axes[1].set_ylabel("column", fontsize=8)
        axes[1].yaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes[-1].set_xlabel("key" if by_keys else "query row", fontsize=8)
    bar = figure.colorbar(image, ax=list(axes), pad=0.01, aspect=14, ticks=np.convolve(_EDGES, [0.5, 0.5], "valid"))
    bar.ax.set_yticklabels(_LABELS, fontsize=7)
    bar.ax.tick_params(which="both", length=0)
    png = io.BytesIO()
    figure.savefig(png, format="png", metadata={"Software": None})
    below = f"; below it, all of batch {sequence.batch}, head {head // group}" if has_columns else ""
    noun = "key" if by_keys else "row"
    return png.getvalue(), f"The worst of each {noun} in every head{below}. A tile has {height} {noun}s."


def _ulps(comparison: Comparison, name: str, sequence: Sequence, head: int, length: int) -> np.ndarray:
    """The distances in one head, padded with zeros to `length` rows."""
    case = comparison.case
    got = head_matrix(case.problem, name, comparison.got[name], sequence, head)
    expected = head_matrix(case.problem, name, comparison.expected[name], sequence, head)
    ulps = np.where(differs(got, expected), np.float32(_LEGAL), np.float32(0))
    if case.selection.rows is not None:
        ulps[~np.isin(np.arange(len(ulps)), case.selection.rows)] = 0
    if (wrong := comparison.tensors[name].wrong) is not None:
        at = head_matrix(case.problem, name, wrong, sequence, head)
        ulps[at] = np.minimum(ulp_distance(got[at], expected[at]), _NAN)
    return np.pad(ulps, ((0, length - len(ulps)), (0, 0)))


def _pooled(x: np.ndarray, axis: int, most: int) -> np.ndarray:
    return np.maximum.reduceat(x, np.arange(0, x.shape[axis], ceil_div(x.shape[axis], most)), axis)


def _draw(axes: Axes, cells: np.ndarray, length: int, tile: int) -> AxesImage:
    """Draw cells that span `length` rows from left to right, with a line at the edge of each tile."""
    norm = BoundaryNorm(_EDGES, _COLOURS.N)
    extent = 0, length, len(cells), 0
    pooled = _pooled(cells, 0, _CELLS_HIGH)
    image = axes.imshow(pooled, _COLOURS, norm, aspect="auto", interpolation="nearest", extent=extent)
    edges = np.arange(0, length, tile * ceil_div(length, tile * _MOST_GRID_LINES))
    axes.vlines(edges, 0, len(cells), "#44505c", linewidth=0.4, alpha=0.6)
    axes.set_xticks(edges[:: ceil_div(len(edges), 12)])
    axes.tick_params(labelsize=8, length=2)
    return image
