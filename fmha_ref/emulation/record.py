"""What a block of `emulate` has run and found."""

from collections import Counter

from fmha_ref.atomics.report import Finding, MemoryReport
from fmha_ref.gpu.launch import Launched, notes_on
from fmha_ref.problem.printing import ShownAsText


class Emulation(ShownAsText):
    """What has run in a block so far."""

    def __init__(self, arch: str) -> None:
        self.arch = arch
        self.launches: list[Launched] = []
        self.holes: list[Finding] = []  # elements that a kernel left unwritten, and that torch then used
        self.refused: list[str] = []  # why launches did not run
        self.untried: dict[str, int] = {}  # by autotuned kernel: how many configurations it has besides

    @property
    def memory(self) -> MemoryReport:
        """The findings of all launches. The `stage` of each is its kernel."""
        findings = [finding for launched in self.launches for finding in launched.memory.findings]
        return MemoryReport.of([*findings, *dict.fromkeys(self.holes)], {}, {})

    @property
    def assumed(self) -> tuple[str, ...]:
        """The opcodes of its kernels whose last bit has not been measured on a GPU."""
        return tuple(sorted({opcode for launched in self.launches for opcode in launched.assumed}))

    def to_dict(self) -> dict[str, object]:
        """The report as JSON values."""
        launches = [{"kernel": each.kernel, "config": each.config, "grid": each.grid} for each in self.launches]
        faults = [fault.to_dict() for fault in self.memory.faults]
        return {
            "arch": self.arch,
            "launches": launches,
            "refused": self.refused,
            "untried": self.untried,
            "assumed": self.assumed,
            "faults": faults,
        }

    def __repr__(self) -> str:
        return f"Emulation({self.arch}, {len(self.launches)} launches, {self.memory!r})"

    def __str__(self) -> str:
        counts = Counter(launched.title for launched in self.launches)
        lines = [f"Emulated for {self.arch}:" if counts else "No kernel was launched."]
        lines += [f"  {title}" + f", {count} times" * (count > 1) for title, count in counts.items()]
        for kernel, count in self.untried.items():
            lines.append(f"{kernel} has {count} more configurations, which did not run. Set configs to all.")
        lines += [f"Not checked: {reason}" for reason in dict.fromkeys(self.refused)]
        lines += notes_on(self.assumed)
        lines += [str(fault) for fault in self.memory.faults] or ["No finding."] * bool(counts)
        return "\n".join(lines)
