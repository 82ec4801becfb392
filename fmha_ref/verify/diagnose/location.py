"""The first stage that goes wrong, where, and what its errors look like."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fmha_ref.arith.casts import widen
from fmha_ref.atomics.report import describe_value
from fmha_ref.problem.lists import format_list
from fmha_ref.problem.tensors import KEY_SIDE, head_of, round_up
from fmha_ref.verify.bits import is_nan
from fmha_ref.verify.blocks import SIDES, as_matrix, differing_blocks, heads_of
from fmha_ref.verify.compare import Comparison
from fmha_ref.verify.diagnose.terms import find_cause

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


# What follows from the outputs that are right: the stage, outputs that are also wrong, outputs that are right.
_DEDUCTIONS = (
    ("o", "", "lse", "lse matches, so the scores are correct. Check the cast of P, V, the rescale and the store of O"),
    ("lse", "", "o", "o matches. Check the formula of LSE, and its store"),
    ("d", "", "dv dk", "dv and dk match, given this d. Check the kernel that computes D, and its strides"),
    ("dv", "", "dk", "dk matches, so P is correct. Check the product with dO and the store of dV"),
    ("dv", "dk", "", "dk differs too. Check what both use: P, the mask, the loop over rows and the stores' bounds"),
    ("dk", "dq", "dv", "dv matches, while dk and dq differ. Both come from dS, so check D and dP"),
    ("dk", "dq_acc", "dv", "dv matches, while dk and dq_acc differ. Both come from dS, so check D and dP"),
    ("dk", "", "dq", "dq matches, so dS is correct. Check the product with Q, its scale and the store of dK"),
    ("dq_acc", "", "dk", "dk matches, so dS is correct. Check the product with K, the atomics and dq_acc's clearing"),
    ("dq", "", "dq_acc", "dq_acc matches. Check the kernel that converts it to dQ"),
    ("dq", "", "dk", "dk matches, so dS is correct. Check the product with K, the atomics and the conversion"),
)
_READERS = {"o": "d dk dq_acc dq", "lse": "dv dk dq_acc dq", "d": "dk dq_acc dq", "dq_acc": "dq"}


@dataclass(frozen=True)
class Location:
    stage: str  # the output's canonical name
    region: Region | None  # None for dbias and dsink
    where: str
    findings: tuple[str, ...]
    terms: range | None = None  # of the sum, where they could be told: keys for o and dq, query rows for dk and dv
    unrelated: bool = False  # the dump's first output has little in common with the model's

    def to_dict(self) -> dict[str, Any]:
        region = self.region and self.region.to_dict()
        terms = self.terms and [self.terms[0], self.terms[-1]]
        return vars(self) | {"region": region, "findings": list(self.findings), "terms": terms}


def locate(found: Comparison, wrong: dict[str, np.ndarray], explain: bool) -> Location:
    """`wrong` has the elements to account for, in the order of the stages. Last bits leave nothing to `explain`."""
    (name, mask), right = next(iter(wrong.items())), found.tensors.keys() - wrong.keys()
    deductions = [
        text
        for stage, also, sound, text in _DEDUCTIONS
        if stage == name and set(also.split()) <= wrong.keys() and set(sound.split()) <= right
    ][:1]
    if misled := [later for later in _READERS.get(name, "").split() if later in right]:
        deductions.append(f"the error carries into {', '.join(misled)}, checked here from the dump's own {name}")
    if name not in SIDES:
        return Location(name, None, f"{np.count_nonzero(mask)} elements", ())
    region, got, expected = region_of(found, name, mask), found.got[name], found.expected[name]
    # A fault's faintest traces pass for last bits. They belong to its region, unless there are such all over.
    if (differing := found.tensors[name].wrong) is not None and differing is not mask:
        region = wider if (wider := region_of(found, name, differing)).size <= 2 * region.size else region
    where = describe(found, name, region, 1 if name in ("lse", "d") else got.shape[-1])
    if not explain:
        return Location(name, region, where, ())
    pattern = value_pattern(got[mask], expected[mask])
    block = next(iter(differing_blocks(found, name, mask)))
    cause = find_cause(found, name, block, mask) if np.count_nonzero(mask) > 1 or name == "lse" else None
    findings = [pattern] if pattern else []
    if cause and (cause.terms or not pattern):
        noun = "keys" if block.side == "keys" else "rows"
        head = block.head // len(block.heads(found.case.problem))
        seen = f"batch {block.sequence.batch}, head {head}, {noun} {format_list(range(block.start, block.stop))}"
        findings.append(f"{cause.text} (fitted in {seen})")
    unrelated = name == next(iter(found.tensors)) and mask.mean() > 0.5 and not pattern and _unrelated(got, expected)
    return Location(name, region, where, (*findings, *deductions), cause and cause.terms, bool(unrelated))


def _unrelated(got: np.ndarray, expected: np.ndarray) -> bool:
    """Most of a sample is off by half its size or more."""
    got, expected = (widen(x.flat[:: 1 + x.size // 2**14]) for x in (got, expected))
    return bool((abs(got - expected) >= 0.5 * np.maximum(abs(got), abs(expected))).mean() > 0.5)
