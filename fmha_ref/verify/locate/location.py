"""The first stage that goes wrong, where, and what its errors look like."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fmha_ref.arith.casts import widen
from fmha_ref.problem.lists import format_list
from fmha_ref.verify.blocks import SIDES, differing_blocks
from fmha_ref.verify.comparison import Comparison
from fmha_ref.verify.locate.region import Region, describe, region_of, value_pattern
from fmha_ref.verify.locate.terms import find_cause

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
