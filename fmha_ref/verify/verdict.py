"""From a comparison and the kernel's faults to the verdict, and from the verdict to the exit status."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

from fmha_ref.atomics.report import Finding
from fmha_ref.backends.interface import DEVICE_FAILURES, Run, Settings
from fmha_ref.families.kernel import Defect
from fmha_ref.problem.case import unsettled_message
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.tensors import Tensors
from fmha_ref.verify.compare import Comparison, read_by_backward
from fmha_ref.verify.faults import Faults, assess
from fmha_ref.verify.known import Known
from fmha_ref.verify.near import check as near
from fmha_ref.verify.resolve.candidates import Open

Verdict = Literal["identical", "legal", "faulty", "near", "different"]
PASSED, FAILED, UNSETTLED = 0, 1, 2  # exit statuses. UNSETTLED: what was checked passes, but not everything was


@dataclass(frozen=True)
class Policy:
    """What the user lets pass."""

    open_: Open = Open.UNSTATED
    accepted: frozenset[Verdict] = frozenset({"identical", "legal"})
    known: Known = ()

    @classmethod
    def of(
        cls, accept: str | Iterable[str] | None = None, identify: bool = False, strict: bool = False, known: Known = ()
    ) -> "Policy":
        """The policy that these flags ask for. `accept` names one verdict, or several."""
        if identify and strict:
            raise BadInput("--strict takes the default build, and --identify looks for another: give one of the two")
        texts = [accept] if isinstance(accept, str) else list(accept or ())
        words = {word.strip() for text in texts for word in str(text).split(",")}
        if unknown := words - {"legal", "near", "faulty"}:
            raise BadInput(f"accept is {min(unknown)!r}; use near, faulty or both. legal always passes")
        extra: set[Verdict] = {verdict for verdict in ("near", "faulty") if verdict in words}
        open_ = Open.EVERYTHING if identify else Open.UNSTATED
        return cls(Open.FUSING if strict else open_, cls.accepted | extra, known)

    def exit_status(self, verdict: Verdict, all_checked: bool = True) -> int:
        """The one place that decides whether a run passes."""
        if verdict not in self.accepted:
            return FAILED
        return PASSED if all_checked else UNSETTLED


@dataclass(frozen=True)
class Judgement:
    """Everything that the exit status of `verify` depends on."""

    comparison: Comparison  # with `near` where it applies
    faults: Faults
    policy: Policy
    unstable: tuple[str, ...]  # the real kernel's outputs that vary from run to run, where its model allows no change
    # The elements of each output that a diagnosis has to account for: those beyond near, or else all that differ.
    wrong: Tensors = field(repr=False)

    @property
    def verdict(self) -> Verdict:
        """The bits decide first. If the policy accepts them, a fault of the kernel makes the verdict `faulty`."""
        bits = self.comparison.verdict
        if self.unstable or self.overwritten_gaps or memory_verdict(self.faults.observed) == "different":
            return "different"
        if bits not in self.policy.accepted:
            return bits
        if self.faults and (bits != "near" or "faulty" not in self.policy.accepted):
            return "faulty"
        return bits

    @property
    def exit_status(self) -> int:
        """What `verify` exits with: 0 for a pass, 1 for a failure, 2 if not everything was checked."""
        return self.policy.exit_status(self.verdict, all_checked=not self.unsettled)

    @property
    def overwritten_gaps(self) -> dict[str, int]:
        """For each output, how many elements between the sequences have lost the fill that the user stated."""
        placement = self.comparison.case.placement
        return self.comparison.changed_gaps if placement.fill or placement.states_fill else {}

    @property
    def _unjudged_gaps(self) -> list[str]:
        """The outputs, by the user's names, whose gaps are not zero and have no stated fill."""
        return [] if self.overwritten_gaps else list(map(self.comparison.case.label, self.comparison.changed_gaps))

    @property
    def unsettled(self) -> list[str]:
        """What the dump has that could not be checked, and that the user did not ask to ignore."""
        names = [each.name for each in self.comparison.case.unused if each.kind != "extra"]
        return names + [f"the gaps of {name}" for name in self._unjudged_gaps]

    @property
    def unsettled_message(self) -> str:
        """Why the `unsettled` entries were not checked, and which flags to give."""
        messages = [unsettled_message(self.comparison.case.unused)]
        if self._unjudged_gaps:
            messages.append(
                f"{', '.join(self._unjudged_gaps)}: rows that the kernel does not write, between sequences or of "
                "skipped ones, are not zero. State the byte that they held before the run, with --poison or "
                "--memory '{\"fill\": 0}', or give --ignore gaps"
            )
        return ".\n  ".join(filter(None, messages))


def memory_verdict(faults: tuple[Finding, ...], defects: tuple[Defect, ...] = ()) -> Verdict:
    """The verdict where no bits are compared, as in `sanitize`. It is `different` if the GPU faulted or hung."""
    if any(fault.kind in DEVICE_FAILURES for fault in faults):
        return "different"
    return "faulty" if faults or defects else "identical"


def judge(comparison: Comparison, policy: Policy, settings: Settings, real: Run | None = None) -> Judgement:
    """Judge a comparison. `real` is the run of the real kernel that gave the dump, if this process made it."""
    graded, wrong = grade(comparison, thorough="near" in policy.accepted)
    faults = assess(comparison.model, policy.known, real, read_by_backward(comparison.got), settings.threads)
    return Judgement(graded, faults, policy, real.unstable if real else (), wrong)


def grade(comparison: Comparison, thorough: bool) -> tuple[Comparison, Tensors]:
    """Mark the outputs that are `near`. Also returns masks of the elements that a diagnosis has to explain."""
    if comparison.matches:
        return comparison, {}
    nearness = near.judge(comparison, thorough)
    close = [name for name, beyond in nearness.beyond.items() if beyond is None]
    notes = [
        f"{name} is called near from the {done} worst of its {count} blocks that differ; --accept near tests them all"
        for name, (done, count) in nearness.skipped.items()
        if name in close
    ]
    tensors = {
        name: replace(check, verdict="near") if name in close else check for name, check in comparison.tensors.items()
    }
    wrong = {name: beyond for name, beyond in nearness.beyond.items() if beyond is not None}
    wrong = wrong or {name: check.wrong for name, check in tensors.items() if check.wrong is not None}
    return replace(comparison, tensors=tensors, notes=(*comparison.notes, *notes)), wrong
