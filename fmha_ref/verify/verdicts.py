"""What `verify` found, for each tensor and in all."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np

from fmha_ref.atomics.advice import describe_value
from fmha_ref.atomics.report import Finding, MemoryReport
from fmha_ref.backends.interface import DEVICE_FAILURES, Run
from fmha_ref.kernels.evidence import Evidence
from fmha_ref.kernels.kernel import Kernel
from fmha_ref.problem.case import Case
from fmha_ref.problem.tensors import Tensors, axis_names
from fmha_ref.verify.bits import all_finite, differs, is_nan, ulp_distance
from fmha_ref.verify.legal import BY_BOUND, MOST_ENUMERATED, UNEXPLAINED

if TYPE_CHECKING:
    from fmha_ref.verify.accuracy import Accuracy
    from fmha_ref.verify.diagnosis import Diagnosis

Verdict = Literal["identical", "legal", "near", "different"]  # best first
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
    verdict: Verdict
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
    return TensorCheck(
        name=case.labels.get(name, name),
        verdict="different" if unexplained else "legal" if count else "identical",
        elements=int(covered.sum()) * (got.size // max(covered.size, 1)),
        differing=count,
        unexplained=unexplained,
        worst_ulps=worst,
        first=first,
        method=None if count == unexplained else "bound" if by_bound else "set",
        wrong=wrong if unexplained else None,
    )


@dataclass(frozen=True)
class Verification:
    case: Case = field(repr=False)
    model: Run = field(repr=False)
    kernel: str  # the resolved spec
    tensors: dict[str, TensorCheck]  # by canonical name, in the order in which they are computed
    notes: tuple[str, ...] = ()
    observed: tuple[Finding, ...] = ()  # the faults that the backend under test saw for itself
    unstable: tuple[str, ...] = ()  # its outputs that vary from run to run without cause
    got: Tensors = field(default_factory=dict, repr=False)  # the dump's outputs
    expected: Tensors = field(default_factory=dict, repr=False)  # what each was compared with
    diagnosis: "Diagnosis | None" = None  # where bits differ, or the model has a NaN or an infinity
    accuracy: "Accuracy | None" = None  # the second verdict
    accepts_near: bool = False
    searched: bool = False  # the question was which build this is, and not whether it is a given one

    def seen_by(self, run: Run) -> "Verification":
        """With what the backend that produced the case knows beyond its tensors."""
        observed = run.memory.faults if run.produced_by != "model" and run.memory else ()
        return replace(self, observed=observed, unstable=run.unstable)

    @property
    def verdict(self) -> Verdict:
        if self.unstable or any(fault.kind in DEVICE_FAILURES for fault in self.observed):
            return "different"
        return max((check.verdict for check in self.tensors.values()), key=get_args(Verdict).index)

    @property
    def passed(self) -> bool:
        return self.verdict in ("identical", "legal") or (self.verdict == "near" and self.accepts_near)

    @cached_property
    def not_finite(self) -> list[str]:
        """The outputs in which the model has a NaN or an infinity. An LSE is infinite by right without keys."""
        return [name for name, x in self.expected.items() if (is_nan(x).any() if name == "lse" else not all_finite(x))]

    @property
    def resolved(self) -> Kernel:
        return self.model.kernel  # type: ignore[return-value]

    @property
    def identified(self) -> str | None:
        """The spec of a build that gives the whole dump, if one was looked for and found."""
        if self.searched and self.verdict in ("identical", "legal"):
            return self.kernel
        return self.diagnosis and self.diagnosis.identified  # type: ignore[return-value]

    @property
    def evidence(self) -> Evidence:
        return self.model.evidence  # type: ignore[return-value]

    @property
    def memory(self) -> MemoryReport:
        return self.model.memory  # type: ignore[return-value]

    def to_dict(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "kernel": self.kernel,
            "evidence": self.evidence.to_dict(),
            "tensors": {name: check.to_dict() for name, check in self.tensors.items()},
            "identified": self.identified,
            "diagnosis": self.diagnosis and self.diagnosis.to_dict(),
            "accuracy": self.accuracy and self.accuracy.to_dict(),
            "faults": [fault.to_dict() for fault in self.memory.faults],
            "observed_faults": [fault.to_dict() for fault in self.observed],
            "unstable": list(self.unstable),
            "notes": list(self.notes),
        }

    def __str__(self) -> str:
        width = max(len(check.name) for check in self.tensors.values())
        lines = [
            f"kernel    {self.kernel}",
            f"evidence  {self.evidence}",
            *(f"note      {note}" for note in self.notes),
            "",
        ]
        lines += [f"{check.name:<{width}}  {check.verdict:<9}  {check.summary}" for check in self.tensors.values()]
        if faults := self.memory.faults:
            lines += ["", "The kernel's model makes stray accesses on this problem:", *map(str, faults)]
        if self.observed:
            lines += ["", "The real kernel did this:", *map(str, self.observed)]
        lines += [f"\n{part}" for part in (self.accuracy, self.diagnosis) if part]
        return "\n".join([*lines, "", f"verdict: {self.verdict}"])
