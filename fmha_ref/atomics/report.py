"""The memory report: what a run's accesses did that its values do not show."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields, replace
from typing import NamedTuple

import numpy as np

from fmha_ref.problem.printing import ShownAsText

Ranges = tuple[tuple[int, int], ...]  # each is the bytes [low, high)
MAX_RANGES = 256
_PAIRS_SHOWN = 4

FAULTS = {
    "out_of_bounds_write": "writes outside the allocation",
    "out_of_bounds_read": "reads outside the allocation",
    "neighbour_write": "writes into {neighbour}",
    "neighbour_read": "reads from {neighbour}",
    "misplaced_write": "writes to another element of {own}",
    "misplaced_read": "reads from another element of {own}",
    "gap_write": "writes between the tensor's elements",
    "gap_read": "reads from between the tensor's elements",
    "lost_write": "writes to real elements that the buffer bound dropped",
    "lost_read": "reads of real elements that the buffer bound zeroed",
    "offset_wrap": "accesses whose offset does not fit in 32 bits",
    "stale_slot": "elements of unused slots whose NaN or Inf reaches the output",
    "overlap": "elements of an output whose axes overlap in memory",
    "unwritten": "elements never written",
    "unwritten_read": "reads of memory that nothing wrote",
    "race": "LDS accesses that no barrier orders",
    "global_race": "accesses to global memory with nothing to order them",
    "missing_wait": "uses of data that no wait has covered",
    "gpu_fault": "fault that the GPU reported",
    "gpu_hang": "kernel that did not end",
}
HAZARDS = ("race", "global_race", "missing_wait")  # faults of timing, which only machine code shows
HARMLESS = {
    "dropped": "stores and atomics stopped by a buffer bound",
    "zero_filled": "loads stopped by a buffer bound",
    "padding": "accesses to the padding of a workspace or a page",
}


class Wording(NamedTuple):
    """The phrases of a finding that depend on what the kernel computes."""

    workgroup: str = "workgroup ({}, {}, {})"
    own: str = "the same workgroup"
    neighbour: str = "another workgroup's elements"


@dataclass(frozen=True)
class Pair:
    """The two instructions of a hazard, each as its address and text, with who ran it and its source line."""

    later: str
    earlier: str
    later_wave: str = field(compare=False)
    earlier_wave: str = field(compare=False)
    count: int = field(compare=False)
    fix: str = field(compare=False)
    later_source: str | None = None
    earlier_source: str | None = None

    @property
    def opcodes(self) -> str:
        """What kind of pair it is. Unlike addresses and registers, that outlasts a rebuild."""
        return f"{self.earlier.split()[1]} > {self.later.split()[1]}"

    @property
    def texts(self) -> tuple[str, str]:
        """The two instructions without their addresses."""
        return self.earlier.partition(" ")[2], self.later.partition(" ")[2]

    @property
    def sources(self) -> str | None:
        """Their source lines, if the object has any."""
        if self.later_source == self.earlier_source:
            return self.later_source
        return f"{self.later_source or 'no line'}, after {self.earlier_source or 'no line'}"

    def __str__(self) -> str:
        earlier = "its own" if self.earlier_wave == self.later_wave else f"{self.earlier_wave} at"
        return f"{self.later_wave} at {self.later}, after {earlier} {self.earlier}"


@dataclass(frozen=True)
class Finding:
    """Accesses of one kind that one stage makes through one tensor. The place given is that of the first.

    `value` prefers a NaN, and then a value that is not zero. A `dropped` finding may quote only the first head.
    """

    kind: str
    tensor: str
    stage: str
    count: int  # element accesses, repeats included; for `unwritten`, elements
    ranges: Ranges = ()  # from the tensor's base; one hull if there are many
    workgroup: tuple[int, int, int] | None = None
    tile: int | None = None  # the first row of the tile
    row: int | None = None
    column: int | None = None
    lands_in: str | None = None  # the allocation or element that is hit instead
    value: str | None = field(default=None, compare=False)  # one that moved, nonzero if any was; None without values
    instruction: str | None = None  # the emulator's program counter and text
    fix: str = ""
    real: bool = field(default=False, compare=False)  # some access was meant for a real element, not a tile's padding
    element: str | None = None  # in an array of the user's, as in `out[3, 100]`
    source: str | None = None  # the instruction's file and line, if the object has line tables
    pairs: tuple[Pair, ...] = field(default=(), repr=False)  # of a hazard: each pair of instructions, once
    wording: Wording = field(default=Wording(), compare=False, repr=False)

    @property
    def bytes(self) -> tuple[int, int] | None:
        """The hull of `ranges`."""
        return (self.ranges[0][0], self.ranges[-1][1]) if self.ranges else None

    @property
    def key(self) -> tuple[str, str, str]:
        """The kind, tensor and stage, which stay the same on another shape and after a rebuild."""
        return self.kind, self.tensor, self.stage

    @property
    def title(self) -> str:
        """The first line of its text: what, where and how often."""
        meaning = (FAULTS | HARMLESS).get(self.kind, "").format_map(self.wording._asdict())
        return f"{self.kind}: {self.tensor}, in {self.stage}: {self.count} {meaning}"

    @property
    def pair_counts(self) -> Counter[str]:
        """How many pairs of each kind a hazard has."""
        return Counter(pair.opcodes for pair in self.pairs)

    def beyond(self, other: "Finding") -> "Finding | None":
        """The part of a hazard that another build's lacks: the kinds of pair of which it has more."""
        more = self.pair_counts - other.pair_counts
        unmatched = Counter(pair.texts for pair in self.pairs) - Counter(pair.texts for pair in other.pairs)
        pairs = tuple(pair for pair in self.pairs if pair.opcodes in more and pair.texts in unmatched)
        if not pairs:
            return None
        count = sum(pair.count for pair in pairs)
        return Finding(
            *self.key, count, instruction=str(pairs[0]), source=pairs[0].sources, pairs=pairs, fix=pairs[0].fix
        )

    def to_dict(self) -> dict[str, object]:
        """The finding as JSON values."""
        names = [each.name for each in fields(self) if each.name != "wording"]
        values = {name: getattr(self, name) for name in (*names, "bytes")}
        return values | {"pairs": [asdict(pair) for pair in self.pairs]}

    def __str__(self) -> str:
        coordinates = {"tile at row": self.tile, "row": self.row, "column": self.column}
        first = [f"{name} {at}" for name, at in coordinates.items() if at is not None]
        if self.workgroup:
            first.insert(0, self.wording.workgroup.format(*self.workgroup))
        details = {
            "first": ", ".join(first),
            "element": self.element,
            "bytes": self.bytes and f"[{self.bytes[0]}, {self.bytes[1]}) from the base of {self.tensor}",
            "lands in": self.lands_in,
            "value": self.value,
            "instruction": self.instruction,
            "source": self.source,
        }
        lines = [f"{label}: {text}" for label, text in details.items() if text]
        lines += [f"also: {pair}" + f" ({pair.sources})" * bool(pair.sources) for pair in self.pairs[1:_PAIRS_SHOWN]]
        if len(self.pairs) > _PAIRS_SHOWN:
            lines.append(f"and {len(self.pairs) - _PAIRS_SHOWN} more pairs of instructions, which the JSON lists")
        if self.fix:
            lines.append(f"fix: {self.fix}")
        return "\n  ".join([self.title, *lines])


@dataclass(frozen=True, repr=False)
class MemoryReport(ShownAsText):
    """A run's findings: its faults, and three kinds of access that miss their element and do no harm."""

    faults: tuple[Finding, ...]
    dropped: tuple[Finding, ...]
    zero_filled: tuple[Finding, ...]
    padding: tuple[Finding, ...]
    highest_byte: dict[str, int]  # for each tensor, the last byte touched through it, from its base
    sizes: dict[str, int]  # of each allocation
    known: tuple[Finding, ...] = ()  # faults that a list of known findings accepts
    skipped: tuple[str, ...] = ()  # rows that the call itself leaves unwritten, in words
    checked: bool = True  # False if the kernel's addresses are not known, so that no finding means nothing

    @classmethod
    def of(cls, findings: Iterable[Finding], highest_byte: dict[str, int], sizes: dict[str, int]) -> "MemoryReport":
        """Sort findings into a report. Those of one kind, tensor and stage become one, at the place of the first."""
        groups: dict[tuple[str, str, str], list[Finding]] = {}
        for finding in findings:
            groups.setdefault(finding.key, []).append(finding)
        merged = [_merge(group) for _, group in sorted(groups.items())]
        faults = tuple(finding for finding in merged if finding.kind not in HARMLESS)
        dropped, zero_filled, padding = (tuple(each for each in merged if each.kind == kind) for kind in HARMLESS)
        return cls(faults, dropped, zero_filled, padding, highest_byte, sizes)

    @classmethod
    def joined(cls, reports: list["MemoryReport"]) -> "MemoryReport":
        """One report for passes that ran one after another."""
        findings: list[Finding] = []
        highest: dict[str, int] = {}
        sizes: dict[str, int] = {}
        for report in reports:
            findings += report.findings
            sizes |= report.sizes
            for name, byte in report.highest_byte.items():
                highest[name] = max(byte, highest.get(name, byte))
        return cls.of(findings, highest, sizes)

    @property
    def findings(self) -> tuple[Finding, ...]:
        """Every finding, whether it is a fault or not."""
        return self.faults + self.known + self.dropped + self.zero_filled + self.padding

    def find(self, kind: str, tensor: str | None = None) -> list[Finding]:
        """The findings of one kind, in one tensor or in all."""
        return [finding for finding in self.findings if finding.kind == kind and tensor in (None, finding.tensor)]

    def count(self, kind: str, tensor: str | None = None) -> int:
        """The sum of the counts of what `find` gives."""
        return sum(finding.count for finding in self.find(kind, tensor))

    def to_dict(self) -> dict[str, object]:
        """The report as JSON values."""
        lists = {name: [each.to_dict() for each in getattr(self, name)] for name in ("faults", "known", *HARMLESS)}
        return {
            **lists,
            "checked": self.checked,
            "skipped": list(self.skipped),
            "highest_byte": self.highest_byte,
            "sizes": self.sizes,
        }

    def __repr__(self) -> str:
        return f"MemoryReport({in_one_line(self.faults) or ('no faults' if self.checked else 'not checked')})"

    def __str__(self) -> str:
        if not self.checked:
            unchecked = (
                f"No {'other ' * bool(self.faults)}access is checked, since this kernel's addresses are not known."
            )
            return "\n".join([*map(str, self.faults), unchecked])
        strays = "No stray access but the known ones" if self.known else "No stray access"
        written = "all but the following rows are written" if self.skipped else "every output is written"
        lines = [str(fault) for fault in self.faults] or [f"{strays}, and {written}."]
        lines += self.skipped
        if self.known:
            lines.append(f"known (no fault): {in_one_line(self.known)}")
        for kind, meaning in HARMLESS.items():
            counts = {finding.tensor: self.count(kind, finding.tensor) for finding in self.find(kind)}
            if counts:
                lines.append(f"{meaning} (no fault): " + ", ".join(f"{name} {n}" for name, n in counts.items()))
        if self.highest_byte:
            lines.append("the highest byte offset that is touched, and the allocation's size:")
        lines += [f"  {name:<13}{byte:>14} of {self.sizes[name]}" for name, byte in self.highest_byte.items()]
        return "\n".join(lines)


def faults_beyond(faults: Iterable[Finding], others: Iterable[Finding]) -> list[Finding]:
    """The faults of a kind, tensor and stage that the others lack, and the new pairs of a hazard that both have."""
    theirs = {other.key: other for other in others}
    parts = (fault.beyond(theirs[fault.key]) if fault.key in theirs else fault for fault in faults)
    return [part for part in parts if part]


def in_words(key: tuple[str, str, str]) -> str:
    """A finding's `key` as a phrase."""
    kind, tensor, stage = key
    return f"{kind} of {tensor} in {stage}"


def in_one_line(findings: Iterable[Finding]) -> str:
    """The distinct keys of some findings, as one line."""
    return "; ".join(dict.fromkeys(in_words(each.key) for each in findings))


def describe_value(value: np.generic) -> str:
    """A value as bits and as a number."""
    word = int(np.array(value).view(f"u{value.itemsize}"))
    number = value.item() if value.dtype.kind in "iu" else float(f"{value.astype(np.float64):.6g}")
    return f"{word:#0{2 + 2 * value.itemsize}x} ({number})"


def merge_ranges(ranges: Iterable[tuple[int, int]], most: float = MAX_RANGES) -> Ranges:
    """Sort ranges, and join those that touch. More than `most` become their hull."""
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(high, merged[-1][1])
        else:
            merged.append((low, high))
    return tuple(merged) if len(merged) <= most else ((merged[0][0], merged[-1][1]),)


def merge_runs(lows: np.ndarray, sizes: np.ndarray | int, bridge: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """`merge_ranges` for arrays, without a limit: the new lows and highs. Gaps of up to `bridge` bytes are closed."""
    order = lows.argsort()
    highs = np.maximum.accumulate((lows + sizes)[order])
    lows = lows[order]
    apart = lows[1:] > highs[:-1] + bridge
    return lows[np.append(True, apart)], highs[np.append(apart, True)]


def byte_ranges(lows: np.ndarray, sizes: np.ndarray | int, bridge: int = 0) -> Ranges:
    """A finding's `ranges`, for at least one run of `sizes` bytes at the offsets `lows`."""
    lows, highs = merge_runs(lows, sizes, bridge)
    if len(lows) > MAX_RANGES:
        return ((int(lows[0]), int(highs[-1])),)
    return tuple(zip(lows.tolist(), highs.tolist(), strict=True))


def _merge(group: list[Finding]) -> Finding:
    values = [finding.value for finding in group if finding.value]
    return replace(
        group[0],
        count=sum(finding.count for finding in group),
        real=any(finding.real for finding in group),
        ranges=merge_ranges(span for finding in group for span in finding.ranges),
        pairs=tuple(dict.fromkeys(pair for finding in group for pair in finding.pairs)),
        value=max(values, key=lambda text: ("nan" in text, not text.endswith("(0.0)")), default=None),
    )
