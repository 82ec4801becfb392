"""How a dump's outputs compare with those of one kernel's model, tensor by tensor."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, get_args

import numpy as np

from fmha_ref.atomics.advice import describe_value
from fmha_ref.backends.interface import Run
from fmha_ref.families.kernel import Kernel
from fmha_ref.problem.case import Case
from fmha_ref.problem.tensors import Tensors, axis_names
from fmha_ref.verify.bits import all_finite, differs, is_nan, ulp_distance
from fmha_ref.verify.legal import BY_BOUND, MOST_ENUMERATED, UNEXPLAINED

BitsVerdict = Literal["identical", "legal", "near", "different"]  # best first
_METHODS = {
    "set": "each is the result of some order of its atomic adds (exact set membership)",
    "bound": f"each is within a rigorous bound on the order of its atomic adds (exact for {MOST_ENUMERATED} or fewer)",
}
_CHUNK = 2**20


@dataclass(frozen=True)
class Element:
    index: dict[str, int]  # by axis
    got: str
    expected: str

    def __str__(self) -> str:
        place = ", ".join(f"{axis} {at}" for axis, at in self.index.items())
        return f"[{place}]: got {self.got}, expected {self.expected}"


@dataclass(frozen=True, kw_only=True)
class TensorCheck:
    name: str  # the user's
    verdict: BitsVerdict | Literal["not checked"]
    elements: int  # that were compared
    differing: int  # from the model
    unexplained: int  # of those, how many no order of the atomic adds gives
    worst_ulps: float  # among the unexplained, or else the differing; infinite if only one side is NaN
    first: Element | None  # likewise
    method: Literal["set", "bound"] | None  # how `legal` was decided
    wrong: np.ndarray | None = field(default=None, repr=False, compare=False)  # the mask of the unexplained

    def to_dict(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name != "wrong"}
        worst = int(self.worst_ulps) if math.isfinite(self.worst_ulps) else None
        return fields | {"worst_ulps": worst, "first": self.first and vars(self.first)}

    @property
    def summary(self) -> str:
        if self.verdict == "not checked":
            return "none of its elements has all its terms in the chosen batches, heads and rows"
        if not self.differing:
            return f"{self.elements} elements"
        distance = f"by at most {self.worst_ulps:.0f} ulp" if math.isfinite(self.worst_ulps) else "some by being NaN"
        if not self.unexplained:
            return f"{self.differing} of {self.elements} elements differ, {distance}; {_METHODS[self.method or 'set']}"
        legal = f" (and {self.differing - self.unexplained} legally)" if self.differing > self.unexplained else ""
        return f"{self.unexplained} of {self.elements} elements differ{legal}, {distance}; first at {self.first}"


def check_tensor(
    case: Case, name: str, got: np.ndarray, expected: np.ndarray, methods: np.ndarray | None
) -> TensorCheck:
    """`methods` says, for an order-dependent tensor, how each differing element is explained."""
    covered = case.selection.covered(case.problem, name, got.shape)
    differing = differs(got, expected) & covered
    wrong = differing if methods is None else differing & (methods == UNEXPLAINED)
    shown = np.flatnonzero(wrong if wrong.any() else differing)
    worst, first = 0.0, None
    for start in range(0, len(shown), _CHUNK):
        at = np.unravel_index(shown[start : start + _CHUNK], got.shape)
        worst = max(worst, float(ulp_distance(got[at], expected[at]).max()))
    if len(shown):
        place = tuple(int(n) for n in np.unravel_index(shown[0], got.shape))
        index = dict(zip(axis_names(name, case.problem.varlen), place, strict=True))
        first = Element(index, describe_value(got[place]), describe_value(expected[place]))
    count, unexplained = int(differing.sum()), int(wrong.sum())
    by_bound = methods is not None and bool((methods[differing] == BY_BOUND).any())
    elements = int(covered.sum()) * (got.size // max(covered.size, 1))
    verdict: BitsVerdict = "different" if unexplained else "legal" if count else "identical"
    return TensorCheck(
        name=case.labels.get(name, name),
        verdict="not checked" if got.size and not elements and not case.selection.whole else verdict,
        elements=elements,
        differing=count,
        unexplained=unexplained,
        worst_ulps=worst,
        first=first,
        method=None if count == unexplained else "bound" if by_bound else "set",
        wrong=wrong if unexplained else None,
    )


@dataclass(frozen=True)
class Comparison:
    """Bits only. Whether the run passes is decided from this in `verdicts.py`."""

    case: Case = field(repr=False)
    model: Run = field(repr=False)
    resolved: Kernel  # with every pass of the case, even one that did not have to run
    tensors: dict[str, TensorCheck]  # by canonical name, in the order in which they are computed
    got: Tensors = field(repr=False)  # the dump's outputs
    expected: Tensors = field(repr=False)  # what each was compared with
    # For each output, how many elements lie in rows that no sequence writes, and do not hold the fill.
    changed_gaps: dict[str, int] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    @property
    def kernel(self) -> str:
        """The resolved spec."""
        return str(self.resolved)

    @property
    def verdict(self) -> BitsVerdict:
        """That of the worst tensor."""
        present = {check.verdict for check in self.tensors.values()}
        return next((verdict for verdict in get_args(BitsVerdict)[::-1] if verdict in present), "identical")

    @property
    def matches(self) -> bool:
        """Every bit is the model's, or that of another order of the atomic adds."""
        return self.verdict in ("identical", "legal")

    @property
    def unexplained(self) -> int:
        return sum(check.unexplained for check in self.tensors.values())

    @cached_property
    def not_finite(self) -> list[str]:
        """The outputs in which the model has a NaN or an infinity. An LSE is infinite by right without keys."""
        return [name for name, x in self.expected.items() if (is_nan(x).any() if name == "lse" else not all_finite(x))]

    def __str__(self) -> str:
        width = max(len(check.name) for check in self.tensors.values())
        return "\n".join(f"{each.name:<{width}}  {each.verdict:<9}  {each.summary}" for each in self.tensors.values())
