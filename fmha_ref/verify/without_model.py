"""The verdict on a real kernel that has no model: its distance from float64 attention, and its memory findings."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from fmha_ref.backends.interface import Run
from fmha_ref.problem.printing import ShownAsText, aligned
from fmha_ref.verify.accuracy import Accuracy, Float64Reference, is_affordable
from fmha_ref.verify.diagnose.pages import page_cause
from fmha_ref.verify.faults import Faults, with_known
from fmha_ref.verify.verdict import FAILED, PASSED, Policy, memory_verdict


@dataclass(frozen=True, repr=False)
class Float64Verification(ShownAsText):
    """What takes the place of a `Verification` for such a kernel. It is true if the run passes."""

    run: Run = field(repr=False)
    accuracy: Accuracy | None  # None if the outputs have no element
    faults: Faults
    policy: Policy
    pattern: str | None = None  # the page that explains an O which is far off

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return f"Float64Verification({self.verdict}; kernel={self.kernel})"

    @property
    def kernel(self) -> str:
        """The resolved spec."""
        return str(self.run.kernel)

    @property
    def verdict(self) -> Literal["close", "faulty", "different"]:
        """`close` says that rounding explains every error. It says nothing of the last bits."""
        is_far = self.accuracy is not None and self.accuracy.verdict == "far"
        if is_far or self.run.unstable or memory_verdict(self.faults.observed) == "different":
            return "different"
        return "faulty" if self.faults else "close"

    @property
    def passed(self) -> bool:
        """Whether `diff` would exit with 0."""
        return self.verdict == "close" or self.verdict in self.policy.accepted

    @property
    def exit_status(self) -> int:
        """What `diff` exits with."""
        return PASSED if self.passed else FAILED

    @property
    def cause(self) -> str:
        """One line on why it does not pass."""
        far = [name for name, each in self.accuracy.tensors.items() if each.far] if self.accuracy else []
        titles = [each.title for each in self.faults.observed]
        return next(iter(titles), f"{', '.join(far)}: far from float64" if far else "outputs vary from run to run")

    @property
    def complaint(self) -> str:
        """The message of the AssertionError for a run that does not pass."""
        return f"the kernel, which has no model, is wrong on this problem\n{self}"

    def to_dict(self) -> dict[str, object]:
        """What `diff --json` prints."""
        return {
            "verdict": self.verdict,
            "passed": self.passed,
            "kernel": self.kernel,
            "evidence": None,
            "accuracy": self.accuracy and self.accuracy.to_dict(),
            "observed_faults": [finding.to_dict() for finding in self.faults.observed],
            "known": [finding.to_dict() for finding in self.faults.known],
            "pattern": self.pattern,
            "unstable": list(self.run.unstable),
            "notes": list(self.run.notes),
        }

    def __str__(self) -> str:
        facts = [("kernel", self.kernel), *(("note", note) for note in (*self.run.case.notes, *self.run.notes))]
        unstable = [f"{name} varies from run to run" for name in self.run.unstable]
        pattern = [f"pattern: {self.pattern}"] if self.pattern else []
        parts = ["\n".join(aligned(facts)), self.accuracy, "\n".join([*unstable, *pattern, *self.faults.lines()])]
        verdict = f"verdict: {self.verdict}; without a model, no bits were compared"
        return "\n\n".join([*(str(part) for part in parts if part), verdict])


def verify_against_float64(real: Run, policy: Policy) -> Float64Verification:
    """Judge the run of a real kernel that has no model."""
    assert real.kernel and real.memory  # only the backends that see addresses run such a kernel
    case = real.case
    accuracy = Float64Reference(case, whole=is_affordable(case)).measure(real.outputs)
    report = with_known(real.memory, real.kernel, policy.known, case.placement, case.existing_inputs, real)
    faults = Faults(observed=report.faults, known=report.known)
    return Float64Verification(real, accuracy, faults, policy, _page_pattern(real, accuracy))


def _page_pattern(real: Run, accuracy: Accuracy | None) -> str | None:
    """What explains the worst row of a paged O."""
    of_o = accuracy and accuracy.tensors.get("o")
    if not (real.case.problem.paging and of_o and of_o.far):
        return None
    errors = {head: np.nan_to_num(squares[0]) for head, squares in of_o.errors.squares.items()}
    batch, head = max(errors, key=lambda head: errors[head].max())
    sequence = real.case.problem.sequences[batch]
    cause = page_cause(real.case, real.outputs["o"], sequence, head, int(errors[batch, head].argmax()))
    return cause and f"{cause.text} (fitted in batch {batch}, head {head})"
