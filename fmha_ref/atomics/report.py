"""The memory report: what a run's accesses did that its values do not show."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

MAX_RANGES = 256

FAULTS = {
    "out_of_bounds_write": "writes outside the allocation",
    "out_of_bounds_read": "reads outside the allocation",
    "neighbour_write": "writes into another head, batch or sequence",
    "neighbour_read": "reads from another head, batch or sequence",
    "misplaced_write": "writes to another element of the same head",
    "misplaced_read": "reads from another element of the same head",
    "gap_write": "writes between the tensor's elements",
    "gap_read": "reads from between the tensor's elements",
    "lost_write": "writes to real elements that the buffer bound dropped",
    "lost_read": "reads of real elements that the buffer bound zeroed",
    "offset_wrap": "accesses whose offset does not fit in 32 bits",
    "overlap": "elements of an output whose axes overlap in memory",
    "unwritten": "elements never written",
    "unwritten_read": "reads of memory that nothing wrote",
    "race": "LDS accesses with no barrier between them",
    "gpu_fault": "fault that the GPU reported",
    "gpu_hang": "kernel that did not end",
}
HARMLESS = {
    "dropped": "stores and atomics stopped by a buffer bound",
    "zero_filled": "loads stopped by a buffer bound",
    "padding": "accesses to the padding of a workspace",
}


@dataclass(frozen=True)
class Finding:
    """Accesses of one kind that one stage makes through one tensor. The place given is that of the first."""

    kind: str
    tensor: str
    stage: str
    count: int  # element accesses, repeats included; for `unwritten`, elements
    ranges: tuple[tuple[int, int], ...] = ()  # bytes [low, high) from the tensor's base; one hull if there are many
    workgroup: tuple[int, int, int] | None = None  # x, head, batch
    tile: int | None = None  # the first row of the tile
    row: int | None = None
    column: int | None = None
    lands_in: str | None = None  # the allocation or element that is hit instead
    value: str | None = field(default=None, compare=False)  # one that moved, nonzero if any was; None without values
    instruction: str | None = None  # the emulator's program counter and text
    fix: str = ""
    real: bool = field(default=False, compare=False)  # some access was meant for a real element, not a tile's padding

    @property
    def bytes(self) -> tuple[int, int] | None:
        return (self.ranges[0][0], self.ranges[-1][1]) if self.ranges else None

    @property
    def key(self) -> tuple[str, str, str]:
        """What stays the same on another shape, and after a rebuild."""
        return self.kind, self.tensor, self.stage

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "bytes": self.bytes}

    def __str__(self) -> str:
        lines = [f"{self.kind}: {self.tensor}, in {self.stage}: {self.count} {(FAULTS | HARMLESS).get(self.kind, '')}"]
        group = "workgroup {} of head {}, batch {}".format(*self.workgroup) if self.workgroup else None
        place = [f"{name} {at}" for name in ("tile", "row", "column") if (at := getattr(self, name)) is not None]
        parts = {
            "first": ", ".join(filter(None, [group, *place])).replace("tile ", "tile at row "),
            "bytes": self.bytes and "[{}, {}) from the base of ".format(*self.bytes) + self.tensor,
            "lands in": self.lands_in,
            "value": self.value,
            "instruction": self.instruction,
            "fix": self.fix,
        }
        return "\n  ".join(lines + [f"{label}: {text}" for label, text in parts.items() if text])


@dataclass(frozen=True)
class MemoryReport:
    faults: tuple[Finding, ...]
    dropped: tuple[Finding, ...]
    zero_filled: tuple[Finding, ...]
    padding: tuple[Finding, ...]
    highest_byte: dict[str, int]  # for each tensor, the last byte touched through it, from its base
    sizes: dict[str, int]  # of each allocation
    known: tuple[Finding, ...] = ()  # faults that a list of known findings accepts
    skipped: tuple[str, ...] = ()  # rows that the call itself leaves unwritten, in words

    @classmethod
    def of(cls, findings: Iterable[Finding], highest_byte: dict[str, int], sizes: dict[str, int]) -> "MemoryReport":
        """Findings of one kind, stage and tensor become one, which keeps the place of the first."""
        groups: dict[tuple[str, str, str], list[Finding]] = {}
        for finding in findings:
            groups.setdefault(finding.key, []).append(finding)
        merged = [_merge(group) for _, group in sorted(groups.items())]
        faults = tuple(finding for finding in merged if finding.kind not in HARMLESS)
        dropped, zero_filled, padding = (tuple(f for f in merged if f.kind == kind) for kind in HARMLESS)
        return cls(faults, dropped, zero_filled, padding, highest_byte, sizes)

    @classmethod
    def joined(cls, reports: list["MemoryReport"]) -> "MemoryReport":
        """Of passes that ran one after another."""
        highest: dict[str, int] = {}
        for name, byte in (item for report in reports for item in report.highest_byte.items()):
            highest[name] = max(byte, highest.get(name, byte))
        sizes = {name: size for report in reports for name, size in report.sizes.items()}
        return cls.of((finding for report in reports for finding in report.findings), highest, sizes)

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self.faults + self.known + self.dropped + self.zero_filled + self.padding

    def find(self, kind: str, tensor: str | None = None) -> list[Finding]:
        return [finding for finding in self.findings if finding.kind == kind and tensor in (None, finding.tensor)]

    def count(self, kind: str, tensor: str | None = None) -> int:
        return sum(finding.count for finding in self.find(kind, tensor))

    def to_dict(self) -> dict[str, Any]:
        lists = {
            name: [finding.to_dict() for finding in getattr(self, name)] for name in ("faults", "known", *HARMLESS)
        }
        return {**lists, "skipped": list(self.skipped), "highest_byte": self.highest_byte, "sizes": self.sizes}

    def __str__(self) -> str:
        strays = "No stray access but the known ones" if self.known else "No stray access"
        written = "the rows of every sequence that runs are written" if self.skipped else "every output is written"
        lines = [str(fault) for fault in self.faults] or [f"{strays}, and {written}."]
        lines += self.skipped
        if self.known:
            lines.append(f"known (no fault): {in_one_line(self.known)}")
        for kind, meaning in HARMLESS.items():
            if tensors := dict.fromkeys(finding.tensor for finding in self.find(kind)):
                lines.append(f"{meaning} (no fault): " + ", ".join(f"{t} {self.count(kind, t)}" for t in tensors))
        lines.append("highest byte touched, of each allocation's size:")
        lines += [f"  {name:<13}{byte:>14} of {self.sizes[name]}" for name, byte in self.highest_byte.items()]
        return "\n".join(lines)


def in_words(key: tuple[str, str, str]) -> str:
    kind, tensor, stage = key
    return f"{kind} of {tensor} in {stage}"


def in_one_line(findings: Iterable[Finding]) -> str:
    return "; ".join(dict.fromkeys(in_words(each.key) for each in findings))


def merge_ranges(ranges: Iterable[tuple[int, int]], most: float = MAX_RANGES) -> tuple[tuple[int, int], ...]:
    """Sorted, with those that touch joined. More than `most` become their hull."""
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(high, merged[-1][1])
        else:
            merged.append((low, high))
    return tuple(merged) if len(merged) <= most else ((merged[0][0], merged[-1][1]),)


def _merge(group: list[Finding]) -> Finding:
    values = [finding.value for finding in group if finding.value]
    return replace(
        group[0],
        count=sum(finding.count for finding in group),
        real=any(finding.real for finding in group),
        ranges=merge_ranges(span for finding in group for span in finding.ranges),
        value=max(values, key=lambda text: ("nan" in text, not text.endswith("(0.0)")), default=None),
    )
