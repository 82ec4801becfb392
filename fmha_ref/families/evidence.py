"""How far a result can be trusted: in its order of operations, and in the bits of each instruction.

No family states a level for the order of operations. The level is looked up in `recorded.json`, which lists every
kernel whose real outputs the repository holds, and which the tests replay on the model.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from fmha_ref.problem.problem import Problem

OrderLevel = Literal["source", "machine_code", "hardware"]
LEVELS: tuple[OrderLevel, ...] = get_args(OrderLevel)  # weakest first

INDEX = Path(__file__).with_name("recorded.json")


@dataclass(frozen=True)
class Evidence:
    """The evidence for a kernel's model, on two axes: the order of operations, and the instructions' arithmetic."""

    order: OrderLevel
    assumed: tuple[str, ...] = ()  # the instructions whose bits no test holds to captures from this GPU
    patched_tree: bool = False  # The level rests on machine code from a tree that was edited, and not on upstream's.

    @property
    def arithmetic(self) -> Literal["measured", "assumed"]:
        """`measured` if every instruction equals captures from this GPU, and otherwise `assumed`."""
        return "assumed" if self.assumed else "measured"

    @classmethod
    def weakest(cls, parts: Iterable["Evidence"]) -> "Evidence":
        """Return what holds for all the parts: the lowest level, and every assumption."""
        parts = list(parts)
        order = min((part.order for part in parts), key=LEVELS.index)
        assumed = [name for part in parts for name in part.assumed]
        patched_tree = any(part.patched_tree for part in parts if part.order == order)
        return cls(order, tuple(dict.fromkeys(assumed)), patched_tree)

    def to_dict(self) -> dict[str, object]:
        """Return the `evidence` field of the JSON reports."""
        patched = {"patched_tree": True} if self.patched_tree else {}
        return {"order": self.order, **patched, "arithmetic": self.arithmetic, "assumed": list(self.assumed)}

    def __str__(self) -> str:
        assumed = f" ({'; '.join(self.assumed)})" if self.assumed else ""
        patched = " (of a patched tree)" if self.patched_tree else ""
        return f"operation order: {self.order}{patched}; instruction arithmetic: {self.arithmetic}{assumed}"


class Fingerprint(NamedTuple):
    """What a recording must share with a forward or backward kernel to be evidence for it. Shapes may differ."""

    family: str  # the one whose model computes it
    arch: str
    build: str  # every spec option that the kernel reads, with its value, in alphabetical order
    instance: str  # upstream's name
    features: str  # the problem's element type and features, with spaces between them


def features_in_use(problem: Problem, backward: bool) -> set[str]:
    """Return the element type, and every feature of the problem that changes what one direction computes."""
    features = {problem.dtype, *problem.features}
    if problem.causal:
        features.add("causal")
    if problem.deterministic and backward:
        features.add("deterministic")
    return features


class Recorded(NamedTuple):
    """What the index says about one fingerprint."""

    direction: str
    level: OrderLevel
    patched_tree: bool


@cache
def shipped_index() -> dict[Fingerprint, Recorded]:
    """Read the index. It has a group for each build and direction, which maps instances to features."""
    index = {}
    for group in json.loads(INDEX.read_text(encoding="utf-8")):
        recorded = Recorded(group["direction"], group["level"], group.get("patched_tree", False))
        for instance, feature_sets in group["instances"].items():
            for features in feature_sets:
                index[Fingerprint(group["family"], group["arch"], group["build"], instance, features)] = recorded
    return index


def look_up(fingerprint: Fingerprint | None, assumed: tuple[str, ...]) -> Evidence:
    """A kernel's evidence. One that has no recording, or no fingerprint, rests on upstream's source alone."""
    recorded = shipped_index().get(fingerprint) if fingerprint else None
    return Evidence(recorded.level, assumed, recorded.patched_tree) if recorded else Evidence("source", assumed)
