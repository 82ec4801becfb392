"""The part of an output that is wrong, and its pattern in the kernel's terms."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fmha_ref.atomics.advice import describe_value
from fmha_ref.problem.lists import format_list
from fmha_ref.problem.tensors import KEY_SIDE, head_of, round_up
from fmha_ref.verify.bits import is_nan
from fmha_ref.verify.blocks import SIDES, as_matrix, heads_of
from fmha_ref.verify.comparison import Comparison

MOST_RUNS = 4  # of rows or columns; the smallest gaps between more are closed
_VECTOR = 8  # columns of one store
_SCATTERED = 16  # rows, from which a gap must stand out from the others
_ENOUGH = 64  # wrong elements, from which a column that has none counts as right


@dataclass(frozen=True)
class Region:
    """It holds every wrong element. Rows count from each sequence's start; for dk and dv they are keys, on KV heads."""

    batches: tuple[int, ...]
    heads: tuple[int, ...]
    rows: tuple[int, ...]
    columns: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(map(len, vars(self).values()))

    def to_dict(self) -> dict[str, Any]:
        return {name: format_list(items) for name, items in vars(self).items()}


def region_of(found: Comparison, name: str, wrong: np.ndarray) -> Region:
    problem, step = found.case.problem, found.case.problem.group if name in KEY_SIDE else 1
    batches, heads, rows, columns = set(), set(), set[int](), set[int]()
    for sequence, head in heads_of(found.case, name):
        mask = as_matrix(head_of(problem, name, wrong, sequence, head))
        if mask.any():
            batches.add(sequence.batch)
            heads.add(head // step)
            rows.update(np.flatnonzero(mask.any(axis=1)).tolist())
            columns.update(np.flatnonzero(mask.any(axis=0)).tolist())
    width = 1 if name in ("lse", "d") else wrong.shape[-1]
    if len(columns) > 1 and np.count_nonzero(wrong) < _ENOUGH:
        columns = set(range(min(columns) // _VECTOR * _VECTOR, min(round_up(max(columns) + 1, _VECTOR), width)))
    return Region(tuple(sorted(batches)), tuple(sorted(heads)), _in_runs(rows), _in_runs(columns))


def _in_runs(items: set[int]) -> tuple[int, ...]:
    """Gaps that chance could leave are closed too: a small error does not change every rounded value."""
    at = np.array(sorted(items))
    gaps = np.diff(at) - 1
    widest = np.argsort(-gaps, kind="stable")[: MOST_RUNS - 1]
    least = _VECTOR * (max(np.median(gaps), 1) if len(at) > _SCATTERED else 1)
    cuts = np.sort(widest[gaps[widest] >= least]) + 1
    return tuple(n for run in np.split(at, cuts) for n in range(run[0], run[-1] + 1))


def describe(found: Comparison, name: str, region: Region, width: int) -> str:
    problem, by_keys = found.case.problem, name in KEY_SIDE
    tile = found.resolved.passes["forward" if SIDES[name] == "forward" else "backward"].pipeline.tile
    lengths = [(problem.seqlens_k if by_keys else problem.seqlens_q)[batch] for batch in region.batches]
    parts = [
        _among(region.batches, problem.batch, "sequence" if problem.varlen else "batch"),
        _among(region.heads, problem.kv_heads if by_keys else problem.heads, "KV head" if by_keys else "head"),
        _rows(region.rows, max(lengths), tile.keys if by_keys else tile.rows, "key" if by_keys else "row"),
        _span(region.columns, "column") if len(region.columns) < width else "",
    ]
    return ", ".join(filter(None, parts))


def _span(items: tuple[int, ...], noun: str) -> str:
    plural = "" if len(items) == 1 else "es" if noun == "batch" else "s"
    return f"{noun}{plural} {format_list(items).replace('+', ', ')}"


def _among(items: tuple[int, ...], count: int, noun: str) -> str:
    if len(items) == count:
        return f"every {noun}" if count > 1 else ""
    if count > 2 and items == tuple(range(1, count)):
        return f"every {noun} but the first"
    return f"only {_span(items, noun)}"


def _rows(rows: tuple[int, ...], length: int, height: int, noun: str) -> str:
    text, kind = _span(rows, noun), "key tile" if noun == "key" else "query tile"
    tiles = tuple(sorted({row // height for row in rows}))
    if len(rows) == length:
        return f"every {noun}"
    if rows == (length - 1,):
        return f"{text} (the last)"
    if length <= height:
        return text
    if tiles == (length // height,):
        return f"{text} (the tail tile: {length % height} of its {height} {noun}s are real)"
    return f"{text} ({_span(tiles, kind)}, of {height} {noun}s)" if len(rows) < 0.9 * length else text


def value_pattern(got: np.ndarray, expected: np.ndarray) -> str | None:
    """What the wrong values alone say."""
    words = got.view(f"u{got.itemsize}")
    if len(got) > 1 and (words == words[0]).all() and len(np.unique(expected.view(words.dtype))) > 1:
        fill = len(set(got[:1].tobytes())) == 1 or not np.isfinite(got[0].astype(np.float32))
        cause = ": it looks never written, and still holds what the buffer was filled with" if fill else ""
        if is_nan(got[:1]).all():  # arithmetic gives equal NaNs too
            cause = ": it was never written, or the kernel made a NaN or read one from outside its inputs"
        return f"every wrong element is {describe_value(got[0])}{cause}"
    if (nans := is_nan(got) & ~is_nan(expected)).any():
        return f"NaN where the model has a number: {np.count_nonzero(nans)} of the {len(got)} wrong elements"
    if got.itemsize == 4 and len(got) > 8 and not (words & 0xFFFF).any():
        return "every wrong element has only 16 bits: it has been through bf16"
    return None
