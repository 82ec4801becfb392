"""The awkward cases: strides, lengths and offsets on which a kernel's address arithmetic is most likely to go wrong.

They suit any family. A `Subject` names one real kernel, and `cases` gives those that its dispatcher sends to it.
`hold_to_machine_code` runs them on the emulator and on the model, and records a digest of the bits and the findings
that the emulator gave. `differing_digests` replays those on the model alone.
"""

import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import permutations

from filelock import FileLock

from fmha_ref.atomics.layout import dense_strides
from fmha_ref.atomics.report import MemoryReport
from fmha_ref.backends.interface import Settings, kernel_of, run
from fmha_ref.families.plans.sources import Sources
from fmha_ref.families.spec import Spec
from fmha_ref.problem.cache import cache_root
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import FmhaError
from fmha_ref.problem.generate import make_problem
from fmha_ref.problem.placement import Place, Placement
from fmha_ref.problem.problem import Pass
from fmha_ref.problem.tensors import KEY_SIDE, Tensors, axis_names, input_names, logical_shapes
from fmha_ref.workflows.recipe import Recipe
from tests.recordings.digests import FOLDER, hash_of

GIB = 2**30
FILL = 0x3C  # a small number in every float type. A NaN from one stray read would hide all the others
MATRICES = ("q", "k", "v", "o", "do", "dq", "dk", "dv")
_ROWS_BEYOND = {2 * GIB: 44, 4 * GIB: 300}  # the wide rows past each limit. Past 4 GiB, some tile starts among them
ONE_THREAD = Settings(threads=1)


@dataclass(frozen=True)
class Subject:
    """One real kernel, and the plain problem that its dispatcher sends to it."""

    label: str  # one word, under which its digests are stored
    kernel: str  # a spec
    pass_: Pass
    options: Mapping[str, object]  # of `make_problem`: dtype, hdim, mask and so on
    group: bool = False
    rows: int = 9
    keys: int = 12
    wide_row: int = 2**23 - 1024  # a row stride in bytes. The wider it is, the fewer rows reach 4 GiB
    square: int = 0  # if not 0, the kernel needs seqlen_q = seqlen_k, a multiple of this


@dataclass(frozen=True)
class Operand:
    """A tensor whose strides are to be chosen."""

    name: str
    extents: Mapping[str, int]  # by axis
    itemsize: int
    is_input: bool

    def dense(self, *order: str) -> dict[str, int]:
        """Strides without gaps, with the axes from slowest to fastest."""
        axes = tuple(self.extents)
        strides = dense_strides(axes, [max(n, 1) for n in self.extents.values()], (*order, "column"))
        return dict(zip(axes, strides, strict=True))

    def apart(self, **strides: int) -> dict[str, int]:
        """These strides, which are in bytes, and the other axes without gaps."""
        others = [axis for axis in ("batch", "row", "head") if axis not in strides]
        extents = {axis: n for axis, n in self.extents.items() if axis not in strides}
        return replace(self, extents=extents).dense(*others) | {axis: n // self.itemsize for axis, n in strides.items()}


Strides = Callable[[Operand], Mapping[str, int] | None]  # by axis, in elements. None leaves the tensor contiguous


@dataclass(frozen=True)
class Awkward:
    """One awkward case. A length that is None is the subject's own."""

    strides: Strides = lambda operand: None
    batch: int = 2
    heads: int = 2
    rows: int | tuple[int, ...] | None = None  # a tuple is for group mode only
    keys: int | tuple[int, ...] | None = None
    options: Mapping[str, object] = field(default_factory=dict)  # more for `make_problem`
    modes: tuple[str, ...] = ("batch", "group")
    far_side: str = ""  # "rows" or "keys": that side has the subject's wide rows, and enough of them to pass `reach`
    reach: int = 0  # in bytes


def _in_order(*order: str) -> Strides:
    return lambda operand: operand.dense(*order)


def _own_order(operand: Operand) -> Mapping[str, int]:
    """No two tensors that a kernel might confuse have the same order. dk and dv share theirs."""
    orders = list(permutations(("batch", "row", "head")))
    return operand.dense(*orders[{"q": 1, "k": 2, "v": 4, "o": 3, "do": 0, "dq": 2, "dk": 0, "dv": 0}[operand.name]])


def _broadcast(axis: str, names: Collection[str] = MATRICES) -> Strides:
    return lambda operand: operand.apart(**{axis: 0}) if operand.is_input and operand.name in names else None


def _unit_axes_at_zero(operand: Operand) -> Mapping[str, int]:
    return operand.apart(**{axis: 0 for axis, extent in operand.extents.items() if extent == 1})


def _all_equal(operand: Operand) -> Mapping[str, int] | None:
    """Each step in any axis is one row further, so the inputs overlap themselves."""
    return dict.fromkeys(("batch", "row", "head"), operand.extents["column"]) if operand.is_input else None


def _far(**strides: int) -> Strides:
    return lambda operand: operand.apart(**strides)


def _across(axis: str) -> Strides:
    """The second step along this axis has 40 rows below 4 GiB."""
    return lambda operand: operand.apart(**{axis: 4 * GIB - 40 * operand.extents["column"] * operand.itemsize})


def _far_rows(side: str, stride: int) -> Strides:
    return lambda operand: operand.apart(row=stride) if (operand.name in KEY_SIDE) == (side == "keys") else None


BATCH = ("batch",)
GROUP = ("group",)
_ALONE = {"batch": 1, "heads": 1}
_FAR_STARTS = {"starts_q": (0, 513, 1025, 1040), "starts_k": (0, 513, 1025, 1040)}

CASES = {
    # Lengths of 0 and 1. An axis of one element also makes two strides equal.
    "q1": Awkward(rows=1),
    "q1long": Awkward(rows=1, keys=270),
    "k1": Awkward(keys=1),
    "q1k1": Awkward(heads=1, rows=1, keys=1),
    "q0": Awkward(rows=0),
    "k0": Awkward(keys=0),
    "mixed": Awkward(batch=5, heads=1, rows=(1, 0, 5, 1, 3), keys=(4, 3, 0, 1, 1), modes=GROUP),
    # Equal strides.
    "row=batch": Awkward(_in_order("row", "batch", "head"), batch=1, modes=BATCH),
    "row=head": Awkward(heads=1),
    "head=batch": Awkward(_in_order("batch", "head", "row"), heads=1),
    "head=row": Awkward(_in_order("batch", "head", "row"), rows=1, keys=1, modes=BATCH),
    "equal": Awkward(_all_equal),
    # Zero strides: of the inputs, and of any tensor's axes of one element.
    "batch0": Awkward(_broadcast("batch"), modes=BATCH),
    "head0": Awkward(_broadcast("head")),
    "row0q": Awkward(_broadcast("row", ("q",))),
    "row0k": Awkward(_broadcast("row", ("k",))),
    "row0v": Awkward(_broadcast("row", ("v", "o"))),
    "row0do": Awkward(_broadcast("row", ("do",))),
    "unit0": Awkward(_unit_axes_at_zero, **_ALONE),
    "unit0rows": Awkward(_unit_axes_at_zero, rows=1, keys=1, modes=BATCH),
    # Permuted strides.
    "bhs": Awkward(_in_order("batch", "head", "row")),
    "sbh": Awkward(_in_order("row", "batch", "head"), modes=BATCH),
    "shb": Awkward(_in_order("row", "head", "batch"), modes=BATCH),
    "hbs": Awkward(_in_order("head", "batch", "row"), modes=BATCH),
    "hsb": Awkward(_in_order("head", "row", "batch"), modes=BATCH),
    "own": Awkward(_own_order),
    "gqa": Awkward(_in_order("batch", "head", "row"), batch=1, heads=4, options={"kv_heads": 2}),
    # Offsets just past 2 GiB and 4 GiB, in every tensor.
    "batches": Awkward(_far(batch=2 * GIB + 2**17), batch=3, heads=1, modes=BATCH),
    "heads": Awkward(_far(head=2 * GIB + 2**17), batch=1, heads=3),
    "carry": Awkward(_far(batch=4 * GIB - 2**20, head=2**21), modes=BATCH),
    "stride4g": Awkward(_far(batch=4 * GIB + 2**17), heads=1, modes=BATCH),
    "starts": Awkward(_far(row=2**22), batch=3, heads=1, options=_FAR_STARTS, modes=GROUP),
    "carrystarts": Awkward(_far(row=2**22, head=2 * GIB + 2**17), batch=3, options=_FAR_STARTS, modes=GROUP),
    # 4 GiB falls among the rows of a head, which has several tiles of them.
    "acrossbatch": Awkward(_across("batch"), heads=1, rows=140, keys=270, modes=BATCH),
    "acrosshead": Awkward(_across("head"), batch=1, rows=140, keys=270),
    "rows2g": Awkward(far_side="rows", reach=2 * GIB, **_ALONE),
    "rows4g": Awkward(far_side="rows", reach=4 * GIB, **_ALONE),
    "keys2g": Awkward(far_side="keys", reach=2 * GIB, **_ALONE),
    "keys4g": Awkward(far_side="keys", reach=4 * GIB, **_ALONE),
}


def recipe_of(subject: Subject, awkward: Awkward) -> Recipe:
    """The awkward case with the subject's type, head dims and mask."""
    if awkward.far_side:
        length = {awkward.far_side: awkward.reach // subject.wide_row + _ROWS_BEYOND[awkward.reach]}
        awkward = replace(awkward, strides=_far_rows(awkward.far_side, subject.wide_row), **length)
    rows = subject.rows if awkward.rows is None else awkward.rows
    keys = subject.keys if awkward.keys is None else awkward.keys
    if subject.square:
        rows = keys = -(-max(rows, keys) // subject.square) * subject.square
    lengths = {"seqlen_q": rows, "seqlen_k": keys}
    if subject.group:
        lengths = {name: (n,) * awkward.batch if isinstance(n, int) else n for name, n in lengths.items()}
    problem = make_problem(batch=awkward.batch, heads=awkward.heads, **lengths, **subject.options, **awkward.options)
    shapes = logical_shapes(problem)
    inputs = input_names(problem, subject.pass_)
    places = {}
    for name in MATRICES[:4] if subject.pass_ == "forward" else MATRICES:
        axes = axis_names(name, problem.varlen)
        itemsize = 1 if "fp8" in problem.dtype and name != "o" else 2
        extents = dict(zip(axes, shapes[name], strict=True))
        if name in ("dk", "dv"):  # the kernel writes them for each query head
            extents["head"] = problem.heads
        if strides := awkward.strides(Operand(name, extents, itemsize, name in inputs)):
            places[name] = Place(tuple(strides.get(axis, 1) for axis in axes))
    return Recipe(problem, subject.pass_, subject.kernel, placement=Placement(places, FILL))


def cases(subject: Subject, names: Collection[str] = CASES) -> Iterator[tuple[str, Recipe]]:
    """Those of these cases that run the subject's kernel. Others go to another kernel, or are refused by name."""
    instances = kernel_of(recipe_of(subject, Awkward())).instances
    for name in names:
        awkward = CASES[name]
        is_forward_without_do = name == "row0do" and subject.pass_ == "forward"
        has_short_length = any(isinstance(length, int) and length < 2 for length in (awkward.rows, awkward.keys))
        if ("group" if subject.group else "batch") not in awkward.modes or is_forward_without_do:
            continue
        if subject.square and has_short_length:
            continue
        recipe = recipe_of(subject, awkward)
        try:
            if kernel_of(recipe).instances == instances:
                yield name, recipe
        except FmhaError:
            continue


# Machine code shows where an access went, and not where it was meant to go. These kinds need no intention.
_STRAYS = tuple(f"{where}_{access}" for where in ("out_of_bounds", "neighbour", "gap") for access in ("read", "write"))


def findings_of(report: MemoryReport, stages: Collection[str] | None = None) -> dict[tuple[str, ...], object]:
    """What the model and the emulator must agree on: the first and the last byte of each kind of stray access."""
    faults = [each for each in report.faults if stages is None or each.stage in stages]
    return {each.key: each.bytes for each in faults if each.kind in _STRAYS}


@dataclass(frozen=True)
class Outcome:
    """The bits and the findings of one run."""

    hashes: dict[str, str]  # by output
    findings: dict[tuple[str, ...], object]

    @classmethod
    def of(cls, case: Case, outputs: Tensors, report: MemoryReport, stages: Collection[str] | None = None) -> "Outcome":
        return cls({name: hash_of(case, name, outputs[name]) for name in sorted(outputs)}, findings_of(report, stages))

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr((self.hashes, sorted(self.findings.items()))).encode()).hexdigest()[:6]

    def differences(self, emulated: "Outcome") -> list[str]:
        """How the model's outcome, which this is, departs from the emulator's."""
        lines = [f"the bits of {name}" for name in emulated.hashes if self.hashes.get(name) != emulated.hashes[name]]
        for key in sorted(self.findings.keys() | emulated.findings.keys()):
            if self.findings.get(key) != emulated.findings.get(key):
                lines.append(f"{' '.join(key)}: model {self.findings.get(key)}, emulator {emulated.findings.get(key)}")
        return lines


def on_the_model(case: Case) -> Outcome:
    result = run(case, "model", ONE_THREAD)
    return Outcome.of(case, result.outputs, result.memory)


def on_the_emulator(case: Case, sources: Sources | None = None) -> Outcome:
    result = run(case, "emulator", replace(ONE_THREAD, sources=sources or Sources()))
    return Outcome.of(case, result.outputs, result.memory)


Runner = Callable[[Case], Outcome]


def hold_to_machine_code(
    subject: Subject, names: Collection[str] = CASES, emulate: Runner = on_the_emulator, model: Runner = on_the_model
) -> dict[str, list[str]]:
    """By case, how the model departs from the real kernel. What the real kernel gave is recorded either way."""
    differing = {}
    digests = {}
    for name, recipe in cases(subject, names):
        case = recipe.case()
        emulated = emulate(case)
        digests[name] = emulated.digest
        if differences := model(case).differences(emulated):
            differing[name] = differences
    _record(subject, digests)
    return differing


def differing_digests(subject: Subject, names: Collection[str] = CASES, model: Runner = on_the_model) -> list[str]:
    """Those of these cases on which the model does not give what was recorded, or no longer runs this kernel."""
    recorded = {name: digest for name, digest in read_digests(subject)[subject.label].items() if name in names}
    found = {name: model(recipe.case()).digest for name, recipe in cases(subject, recorded)}
    return [name for name, digest in recorded.items() if found.get(name) != digest]


def _path(subject: Subject):
    return FOLDER / f"{Spec.parse(subject.kernel).family}.awkward.txt"


def read_digests(subject: Subject) -> dict[str, dict[str, str]]:
    """The digests of the subject's family, by label and case. A line is a label, and then CASE:DIGEST for each."""
    path = _path(subject)
    lines = [line.split() for line in path.read_text().splitlines()] if path.exists() else []
    return {label: dict(word.split(":") for word in words) for label, *words in lines}


def _record(subject: Subject, digests: dict[str, str]) -> None:
    cache_root().mkdir(parents=True, exist_ok=True)
    with FileLock(cache_root() / "digests.lock"):  # the long runs use several processes
        stored = read_digests(subject)
        known = stored.setdefault(subject.label, {})
        changed = [name for name, digest in digests.items() if known.setdefault(name, digest) != digest]
        assert not changed, "the real kernel no longer gives what was recorded"
        words = {label: [f"{name}:{each[name]}" for name in CASES if name in each] for label, each in stored.items()}
        _path(subject).write_text("".join(f"{label} {' '.join(words[label])}\n" for label in sorted(words)))
