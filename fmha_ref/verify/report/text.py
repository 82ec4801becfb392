"""The result of `verify`, and its report as text and as JSON."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from fmha_ref.atomics.report import MemoryReport
from fmha_ref.families.evidence import Evidence
from fmha_ref.problem.printing import ShownAsText, first_of
from fmha_ref.problem.tensors import FORWARD_OUTPUTS
from fmha_ref.verify.accuracy import Accuracy, Float64Reference
from fmha_ref.verify.compare import TensorCheck
from fmha_ref.verify.resolve.undecided import Undecided
from fmha_ref.verify.verdict import PASSED, UNSETTLED, Judgement

if TYPE_CHECKING:
    from fmha_ref.verify.diagnose.diagnosis import Diagnosis

_MOST_NAMES = 8


@dataclass(frozen=True)
class Verification(Judgement, ShownAsText):
    """The verdict on a dump, and its explanation. It is true if the dump passes; `print` it to read it."""

    pin: str | None = None  # the flags that state the build which was found, where that was not stated
    undecided: Undecided | None = None  # the options of a described kernel that the dump leaves open
    diagnosis: "Diagnosis | None" = None  # where bits differ, or the model has a NaN or an infinity
    other_objects: bool = False  # The real run had objects that the model was not held to.
    whole_float64: bool = False  # `accuracy` takes no sample, however large the problem is.
    threads: int = 1  # for `accuracy`

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return f"Verification({self.headline}; kernel={self.kernel})"

    @property
    def passed(self) -> bool:
        """Whether `verify` would exit with 0."""
        return self.exit_status == PASSED

    @property
    def kernel(self) -> str:
        """The resolved spec."""
        return self.comparison.kernel

    @property
    def tensors(self) -> dict[str, TensorCheck]:
        """How each output compares, by its canonical name."""
        return self.comparison.tensors

    @property
    def notes(self) -> tuple[str, ...]:
        """Remarks on the kernel, and on how the dump was read and checked."""
        said = {text for defect in self.faults.defects for text in (defect.what, str(defect))}
        return tuple(note for note in dict.fromkeys(self.comparison.notes) if note not in said)

    @property
    def evidence(self) -> Evidence:
        """How well the model of this kernel is established."""
        evidence = self.comparison.model.evidence
        assert evidence
        return replace(evidence, order="source") if self.other_objects else evidence

    @property
    def memory(self) -> MemoryReport:
        """The model's memory report."""
        assert self.comparison.model.memory
        return self.comparison.model.memory

    @cached_property
    def accuracy(self) -> Accuracy | None:
        """How close the dump is to float64 attention. That never changes the verdict."""
        case = self.comparison.case
        first_wrong = self.diagnosis.first_wrong(case.problem) if self.diagnosis else None
        return Float64Reference(case, first_wrong, self.whole_float64, self.threads).measure(self.comparison.got)

    @property
    def identified(self) -> str | None:
        """The spec of a build that gives the whole dump, if one had to be looked for."""
        if self.pin:
            return self.kernel
        return self.diagnosis.identification.spec if self.diagnosis and self.diagnosis.identification else None

    @property
    def not_checked(self) -> list[str]:
        """What the dump has that was not checked, including what the user asked to ignore."""
        empty = [check.name for check in self.tensors.values() if check.verdict == "not checked"]
        return [*self.unsettled, *empty, *self.comparison.case.ignored]

    @property
    def not_used(self) -> list[str]:
        """The dump's entries that have nothing to do with attention."""
        return [each.name for each in self.comparison.case.unused if each.kind == "extra"]

    @property
    def headline(self) -> str:
        """The verdict, and what it does not cover."""
        lists = {"not checked": self.not_checked, "not used": self.not_used}
        return "; ".join(
            [self.verdict, *(f"{title}: {first_of(names, _MOST_NAMES)}" for title, names in lists.items() if names)]
        )

    @property
    def reasons(self) -> list[str]:
        """The report's lines on faults, warnings and overwritten gaps."""
        label = self.comparison.case.label
        lines = [
            f"{label(name)}: {count} elements in rows that no sequence writes have lost the stated fill"
            for name, count in self.overwritten_gaps.items()
        ]
        read_again = [label(name) for name in ("o", "lse", "d", "dq_acc") if name in self.tensors]
        if not self.comparison.matches and read_again and self.tensors.keys() - set(FORWARD_OUTPUTS):
            lines.append(
                f"Each stage starts from the dump's own {', '.join(read_again)}, so these errors do not add up. "
                "For the distance from start to end, use compare DUMP --against SPEC."
            )
        lines += self.faults.lines()
        if self.verdict == "faulty" and not self.passed:
            lines.append("The dump matches the kernel, but the kernel is wrong here. --accept faulty lets it pass.")
        return lines

    @property
    def cause(self) -> str:
        """One line on why it does not pass: the diagnosis, or else the first output or fault."""
        entries = dict(reversed(list(self.diagnosis.entries()))) if self.diagnosis else {}
        outputs = [f"{each.name}: {each.summary}" for each in self.tensors.values() if each.unexplained]
        faults = [*(each.title for each in self.faults.findings), *map(str, self.faults.defects), *self.reasons]
        return next(iter([*filter(None, [entries.get("cause")]), *outputs, *faults]), "")

    @property
    def complaint(self) -> str:
        """The message of the AssertionError for a run that does not pass."""
        if self.exit_status == UNSETTLED:
            cause = f"not everything was checked. {self.unsettled_message}"
        elif self.verdict == "faulty":
            cause = "the kernel is at fault on this problem"
        else:
            cause = "the outputs are not those of the kernel's model"
        return f"{cause}\n{self}"

    def to_dict(self) -> dict[str, object]:
        """What `verify --json` prints."""
        faults = self.faults
        findings = {
            "faults": faults.predicted,
            "observed_faults": faults.observed,
            "warnings": faults.warnings,
            "known": faults.known,
        }
        return {
            "verdict": self.verdict,
            "passed": self.passed,
            "kernel": self.kernel,
            "evidence": self.evidence.to_dict(),
            "tensors": {name: check.to_dict() for name, check in self.tensors.items()},
            "not_checked": self.not_checked,
            "not_used": self.not_used,
            "overwritten_gaps": self.overwritten_gaps,
            "identified": self.identified,
            "pin": self.pin,
            "undecided": self.undecided and self.undecided._asdict(),
            "diagnosis": self.diagnosis and self.diagnosis.to_dict(),
            "accuracy": self.accuracy and self.accuracy.to_dict(),
            **{title: [finding.to_dict() for finding in each] for title, each in findings.items()},
            "defects": [{"name": each.name, "what": each.what, "avoid": each.avoid} for each in faults.defects],
            "addresses_checked": self.memory.checked,
            "unstable": list(self.unstable),
            "notes": list(self.notes),
        }

    def __str__(self) -> str:
        head = [f"kernel    {self.kernel}", f"evidence  {self.evidence}", *(f"note      {note}" for note in self.notes)]
        if self.pin:
            head.append(f"pin       the build was found from the dump. To hold later runs to it: {self.pin}")
        if self.undecided:
            head.append(f"undecided {self.undecided}")
        parts = ["\n".join(head), self.comparison, "\n".join(self.reasons), self.accuracy, self.diagnosis]
        return "\n\n".join([*(str(part) for part in parts if part), f"verdict: {self.headline}"])
