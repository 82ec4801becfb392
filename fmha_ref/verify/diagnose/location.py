"""Where a dump first goes wrong: the stage, the region in the kernel's tiles, and what its errors look like."""

import math
from dataclasses import dataclass

import numpy as np

from fmha_ref.arith.casts import widen
from fmha_ref.atomics.report import describe_value
from fmha_ref.problem.lists import format_list
from fmha_ref.problem.tensors import KEY_SIDE, Tensors, round_up
from fmha_ref.verify.bits import is_nan, rows_of
from fmha_ref.verify.blocks import SIDE_OF, differing_blocks, head_matrix, heads_of, tile_height
from fmha_ref.verify.compare import Comparison
from fmha_ref.verify.diagnose.pages import page_cause
from fmha_ref.verify.diagnose.terms import find_cause

_MOST_RUNS = 4  # of rows or columns in a region; if there are more, the smallest gaps are closed
_VECTOR = 8  # columns of one store
_SCATTERED = 16  # with more wrong rows than this, a gap must stand out from the others to stay open
_ENOUGH = 64  # with this many wrong elements, a column that has none counts as right

# What to look at, given the first wrong output, outputs that are also wrong, and outputs that are right.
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
# The later outputs that are computed from each stage's.
_READERS = {"o": "d dk dq_acc dq", "lse": "dv dk dq_acc dq", "d": "dk dq_acc dq", "dq_acc": "dq"}


@dataclass(frozen=True)
class Region:
    """A box that holds every wrong element of an output.

    Rows count from each sequence's start. For dK and dV they are keys, and the heads are KV heads.
    """

    batches: tuple[int, ...]
    heads: tuple[int, ...]
    rows: tuple[int, ...]
    columns: tuple[int, ...]

    @property
    def size(self) -> int:
        """How many elements it has."""
        return math.prod(map(len, vars(self).values()))


@dataclass(frozen=True)
class Location:
    """The first output that is wrong, and what can be said of its errors."""

    stage: str  # the output's canonical name
    region: Region | None  # None for dbias and dsink
    where: str  # the region, in words
    findings: tuple[str, ...]
    terms: range | None = None  # of the sum, where they could be told: keys for o and dq, query rows for dk and dv
    unrelated: bool = False  # the dump's first output has little in common with the model's

    def to_dict(self) -> dict[str, object]:
        """The fields of `--json`."""
        region = self.region and {axis: format_list(items) for axis, items in vars(self.region).items()}
        terms = self.terms and [self.terms[0], self.terms[-1]]
        return vars(self) | {"region": region, "findings": list(self.findings), "terms": terms}


def locate(comparison: Comparison, wrong: Tensors, explain: bool) -> Location:
    """Describe the first output in `wrong`, which has a mask for each wrong output in the order of the stages.

    With `explain`, also look for a pattern in its errors.
    """
    name, mask = next(iter(wrong.items()))
    if name not in SIDE_OF:
        return Location(name, None, f"{np.count_nonzero(mask)} elements", ())
    region = _region_of(comparison, name, mask)
    # A fault's faintest traces pass for last bits. They belong to its region, unless there are such traces all over.
    differing = comparison.tensors[name].wrong
    if differing is not None and differing is not mask:
        wider = _region_of(comparison, name, differing)
        if wider.size <= 2 * region.size:
            region = wider
    where = _describe(comparison, name, region)
    if not explain:
        return Location(name, region, where, ())

    chosen = rows_of(comparison.case.covered(name, mask), mask.shape)
    got = comparison.got[name][chosen]
    expected = comparison.expected[name][chosen]
    count = np.count_nonzero(mask[chosen])
    pattern = value_pattern(got[mask[chosen]], expected[mask[chosen]])
    block = differing_blocks(comparison, name, mask)[0]
    cause = None
    if comparison.case.problem.paging and name == "o":
        row = block.start + int(block.of(comparison.case.problem, name, mask).sum(axis=1).argmax())
        cause = page_cause(comparison.case, comparison.got[name], block.sequence, block.head, row)
    if not cause and (count > 1 or name == "lse"):
        cause = find_cause(comparison, name, block, mask)
    findings = [pattern] if pattern else []
    if cause and (cause.terms or not pattern):
        noun = "keys" if block.side == "keys" else "rows"
        head = block.head // len(block.heads(comparison.case.problem))
        seen = f"batch {block.sequence.batch}, head {head}, {noun} {format_list(range(block.start, block.stop))}"
        findings.append(f"{cause.text} (fitted in {seen})")
    findings += _deductions(name, set(wrong), comparison.tensors.keys() - wrong.keys())
    is_first = name == next(iter(comparison.tensors))
    unrelated = (
        is_first and 2 * count > mask.size and not (pattern or (cause and cause.terms)) and _unrelated(got, expected)
    )
    return Location(name, region, where, tuple(findings), cause and cause.terms, bool(unrelated))


def _deductions(name: str, wrong: set[str], right: set[str]) -> list[str]:
    texts = []
    for stage, also_wrong, also_right, text in _DEDUCTIONS:
        if stage == name and wrong.issuperset(also_wrong.split()) and right.issuperset(also_right.split()):
            texts.append(text)
            break
    if readers := [later for later in _READERS.get(name, "").split() if later in right]:
        texts.append(f"the error carries into {', '.join(readers)}, checked here from the dump's own {name}")
    return texts


def _unrelated(got: np.ndarray, expected: np.ndarray) -> bool:
    """Whether most of a sample of the elements is off by half its size or more."""
    step = 1 + got.size // 2**14
    got = widen(got.flat[::step])
    expected = widen(expected.flat[::step])
    return bool((abs(got - expected) >= 0.5 * np.maximum(abs(got), abs(expected))).mean() > 0.5)


def _width(comparison: Comparison, name: str) -> int:
    return 1 if name in ("lse", "d") else comparison.got[name].shape[-1]


def _region_of(comparison: Comparison, name: str, wrong: np.ndarray) -> Region:
    problem = comparison.case.problem
    count = 0
    batches = set()
    heads = set()
    rows: set[int] = set()
    columns: set[int] = set()
    for sequence, head in heads_of(comparison.case, name):
        mask = head_matrix(problem, name, wrong, sequence, head)
        if mask.any():
            count += int(np.count_nonzero(mask))
            batches.add(sequence.batch)
            heads.add(head // problem.group if name in KEY_SIDE else head)
            rows.update(np.flatnonzero(mask.any(axis=1)).tolist())
            columns.update(np.flatnonzero(mask.any(axis=0)).tolist())
    if len(columns) > 1 and count < _ENOUGH:
        stop = min(round_up(max(columns) + 1, _VECTOR), _width(comparison, name))
        columns = set(range(min(columns) // _VECTOR * _VECTOR, stop))
    return Region(tuple(sorted(batches)), tuple(sorted(heads)), _in_runs(rows), _in_runs(columns))


def _in_runs(items: set[int]) -> tuple[int, ...]:
    """Close the gaps that chance could leave, since a small error does not change every rounded value."""
    at = np.array(sorted(items))
    gaps = np.diff(at) - 1
    widest = np.argsort(-gaps, kind="stable")[: _MOST_RUNS - 1]
    least = _VECTOR * (max(np.median(gaps), 1) if len(at) > _SCATTERED else 1)
    cuts = np.sort(widest[gaps[widest] >= least]) + 1
    return tuple(n for run in np.split(at, cuts) for n in range(run[0], run[-1] + 1))


def _describe(comparison: Comparison, name: str, region: Region) -> str:
    problem = comparison.case.problem
    height = tile_height(comparison.resolved, SIDE_OF[name])
    parts = [_among(region.batches, problem.batch, "sequence" if problem.varlen or problem.paging else "batch")]
    if name in KEY_SIDE:
        parts.append(_among(region.heads, problem.kv_heads, "KV head"))
        parts.append(_rows(region.rows, max(problem.seqlens_k[batch] for batch in region.batches), height, "key"))
    else:
        parts.append(_among(region.heads, problem.heads, "head"))
        parts.append(_rows(region.rows, max(problem.seqlens_q[batch] for batch in region.batches), height, "row"))
    if len(region.columns) < _width(comparison, name):
        parts.append(_listed(region.columns, "column"))
    return ", ".join(filter(None, parts))


def _listed(items: tuple[int, ...], noun: str) -> str:
    if len(items) != 1:
        noun += "es" if noun == "batch" else "s"
    return f"{noun} {format_list(items).replace('+', ', ')}"


def _among(items: tuple[int, ...], count: int, noun: str) -> str:
    if len(items) == count:
        return f"every {noun}" if count > 1 else ""
    if count > 2 and items == tuple(range(1, count)):
        return f"every {noun} but the first"
    return f"only {_listed(items, noun)}"


def _rows(rows: tuple[int, ...], length: int, height: int, noun: str) -> str:
    text = _listed(rows, noun)
    tiles = tuple(sorted({row // height for row in rows}))
    if len(rows) == length:
        return f"every {noun}"
    if rows == (length - 1,):
        return f"{text} (the last)"
    if length <= height:
        return text
    if tiles == (length // height,):
        return f"{text} (the tail tile: {length % height} of its {height} {noun}s are real)"
    kind = "key tile" if noun == "key" else "query tile"
    return f"{text} ({_listed(tiles, kind)}, of {height} {noun}s)" if len(rows) < 0.9 * length else text


def value_pattern(got: np.ndarray, expected: np.ndarray) -> str | None:
    """What the wrong values show without the model's terms: a fill, NaNs, or a detour through bf16."""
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
