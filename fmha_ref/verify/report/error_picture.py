"""A picture of an output's relative L2 error, by head and by row."""

import io
from collections.abc import Mapping

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from fmha_ref.problem.tensors import KEY_SIDE, ceil_div
from fmha_ref.verify.error_map import ErrorMap, relative

_CELLS_WIDE = 512  # at most. A cell has the error of the rows that it covers, together
_MOST_HEADS = 128
_DECADES = 4  # of errors that the colours tell apart, below the largest
_COLOURS = colormaps["YlOrRd"].with_extremes(under="#f4f6f8", over="#7a2fc0", bad="#ffffff")


def error_picture(name: str, maps: Mapping[str, ErrorMap]) -> bytes:
    """A PNG with a panel for each of the maps, under its title. All have one scale."""
    panels = {title: _cells(each) for title, each in maps.items()}
    errors = np.concatenate([cells.ravel() for _, _, cells in panels.values()])
    largest = errors[np.isfinite(errors)].max(initial=0) or 1.0
    norm = LogNorm(largest / 10**_DECADES, largest)

    figure = Figure(figsize=(10, 0.5 + 1.2 * len(panels)), dpi=110, layout="constrained")
    all_axes = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for axes, (title, (labels, length, cells)) in zip(all_axes, panels.items(), strict=True):
        shown = np.clip(cells, largest / 10 ** (_DECADES + 1), 2 * largest)
        image = axes.imshow(shown, _COLOURS, norm, aspect="auto", extent=(0, length, len(cells), 0))
        image.set_interpolation("nearest")
        ticks = range(0, len(labels), ceil_div(len(labels), 5))
        axes.set_yticks([n + 0.5 for n in ticks], [labels[n] for n in ticks])
        axes.set_title(title, fontsize=9, loc="left")
        axes.tick_params(labelsize=8, length=2)
    all_axes[-1].set_xlabel("key" if name in KEY_SIDE else "query row", fontsize=8)
    figure.colorbar(image, ax=list(all_axes), pad=0.01).ax.tick_params(labelsize=7)
    png = io.BytesIO()
    figure.savefig(png, format="png", metadata={"Software": None})
    return png.getvalue()


def _cells(errors: ErrorMap) -> tuple[list[str], int, np.ndarray]:
    """The heads' labels, the longest head's rows, and a line of cells for each head. Of many, the worst are kept."""
    by_head = errors.by_head
    heads = sorted(sorted(by_head, key=lambda head: -by_head[head])[:_MOST_HEADS])
    length = max(errors.squares[head].shape[1] for head in heads)
    starts = np.arange(0, length, ceil_div(length, _CELLS_WIDE))
    lines = []
    for head in heads:
        squares = errors.squares[head]
        padded = np.pad(squares, ((0, 0), (0, length - squares.shape[1])), constant_values=np.nan)
        measured = np.logical_or.reduceat(~np.isnan(padded[0]), starts)
        sums = np.add.reduceat(np.where(np.isnan(padded), 0, padded), starts, axis=1)
        lines.append(np.where(measured, relative(sums), np.nan))
    return [f"b{batch} h{head}" for batch, head in heads], length, np.array(lines)
