"""Comparing the outputs of a dump with those of one kernel's model, bit by bit and tensor by tensor."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Literal, NamedTuple, get_args

import numpy as np

from fmha_ref.arith.float_mode import ieee_mode
from fmha_ref.atomics.report import describe_value
from fmha_ref.backends import model, model_device
from fmha_ref.backends.interface import Run, Settings, kernel_of
from fmha_ref.families.kernel import Kernel
from fmha_ref.files.digits import restore_digits
from fmha_ref.files.hints import GAPS
from fmha_ref.problem.blocks import ArrayBlock, index_in_array
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.sparse import sparse_zeros
from fmha_ref.problem.tensors import FORWARD_OUTPUTS, ROW_STATISTICS, SECOND_RUN, Tensors, axis_names, output_names
from fmha_ref.tiles.access import Write
from fmha_ref.tiles.host import host_sum
from fmha_ref.tiles.threads import in_blocks, thread_count
from fmha_ref.verify.bits import Where, all_finite, covered_blocks, differs, is_nan, ulp_distance
from fmha_ref.verify.legal.addends import BY_BOUND, MOST_ENUMERATED, UNEXPLAINED
from fmha_ref.verify.legal.orders import ORDER_DEPENDENT, Orders, explain_dsink

BitsVerdict = Literal["identical", "legal", "near", "different"]  # best first
_METHODS = {
    "set": "each is the result of some order of its atomic adds (exact set membership)",
    "bound": f"each is within a rigorous bound on the order of its atomic adds (exact for {MOST_ENUMERATED} or fewer)",
}
_WITH_GAPS = ("o", "lse", "d", "dq", "dk", "dv")  # the outputs that can have rows between sequences


@dataclass(frozen=True)
class Mismatch:
    """One element that differs, with both values as bits and as numbers."""

    index: dict[str, int]  # by axis
    got: str
    expected: str

    def __str__(self) -> str:
        place = ", ".join(f"{axis} {at}" for axis, at in self.index.items())
        return f"[{place}]: got {self.got}, expected {self.expected}"


@dataclass(frozen=True, kw_only=True)
class TensorCheck:
    """How one output of a dump compares with the model's."""

    name: str  # the user's
    verdict: BitsVerdict | Literal["not checked"]
    elements: int  # that were compared
    differing: int  # from the model
    unexplained: int  # of those, how many no order of the atomic adds gives
    worst_ulps: float  # among the unexplained, or else the differing; infinite if only one side is NaN
    first: Mismatch | None  # likewise
    method: Literal["set", "bound"] | None  # how `legal` was decided
    wrong: np.ndarray | None = field(default=None, repr=False, compare=False)  # the mask of the unexplained

    def to_dict(self) -> dict[str, object]:
        """The fields of `--json`."""
        fields = {name: value for name, value in vars(self).items() if name != "wrong"}
        worst = int(self.worst_ulps) if math.isfinite(self.worst_ulps) else None
        return fields | {"worst_ulps": worst, "first": self.first and vars(self.first)}

    @property
    def summary(self) -> str:
        """One line for the report."""
        if self.verdict == "not checked":
            return "none of its elements has all its terms in the chosen batches, heads and rows"
        if not self.differing:
            return f"{self.elements} elements"
        distance = f"by at most {self.worst_ulps:.0f} ulp" if math.isfinite(self.worst_ulps) else "some by being NaN"
        if not self.unexplained:
            return f"{self.differing} of {self.elements} elements differ, {distance}; {_METHODS[self.method or 'set']}"
        legal = f" (and {self.differing - self.unexplained} legally)" if self.differing > self.unexplained else ""
        return f"{self.unexplained} of {self.elements} elements differ{legal}, {distance}; first at {self.first}"


class _BlockCheck(NamedTuple):
    """The fields of `TensorCheck`, for one block that differs."""

    differing: int
    unexplained: int
    by_bound: bool
    worst_ulps: float
    first: tuple[int, ...]


def check_tensor(
    case: Case, name: str, got: np.ndarray, expected: np.ndarray, methods: np.ndarray | None, threads: int = 1
) -> TensorCheck:
    """Compare one output. If its adds are atomic, `methods` says which elements another order of them explains."""
    covered = case.covered(name, got)
    elements = np.count_nonzero(covered) * (got.size // max(covered.size, 1))
    wrong = sparse_zeros(name, got.shape, bool) if case.drawn_rows else np.zeros(got.shape, bool)

    def check_block(part: tuple[ArrayBlock, Where]) -> _BlockCheck | None:
        block, rows = part
        of_got = got[block][rows]
        of_expected = expected[block][rows]
        differing = differs(of_got, of_expected)
        if not differing.any():
            return None
        unexplained = differing
        by_bound = False
        if methods is not None:
            unexplained = differing & (methods[block][rows] == UNEXPLAINED)
            by_bound = bool((differing & (methods[block][rows] == BY_BOUND)).any())
        shown = np.zeros(got[block].shape, bool)  # the unexplained, or else those that differ legally
        shown[rows] = differing
        if unexplained.any():
            shown[rows] = wrong[block][rows] = unexplained
        worst = float(ulp_distance(of_got, of_expected).max(where=shown[rows], initial=0))
        first = index_in_array(block, np.unravel_index(shown.argmax(), shown.shape))
        counts = int(np.count_nonzero(differing)), int(np.count_nonzero(unexplained))
        return _BlockCheck(*counts, by_bound, worst, first)

    blocks = [each for each in in_blocks(check_block, covered_blocks(covered, got.shape), threads) if each]
    count = sum(each.differing for each in blocks)
    unexplained = sum(each.unexplained for each in blocks)
    shown = [each for each in blocks if each.unexplained] or blocks
    first = None
    if shown:
        place = shown[0].first
        index = dict(zip(axis_names(name, case.problem.varlen), place, strict=True))
        first = Mismatch(index, describe_value(got[place]), describe_value(expected[place]))

    verdict: BitsVerdict = "identical"
    if count:
        verdict = "different" if unexplained else "legal"
    method: Literal["set", "bound"] | None = None
    if count > unexplained:
        method = "bound" if any(each.by_bound for each in blocks) else "set"
    return TensorCheck(
        name=case.label(name),
        verdict="not checked" if got.size and not elements and not case.selection.whole else verdict,
        elements=int(elements),
        differing=count,
        unexplained=unexplained,
        worst_ulps=max((each.worst_ulps for each in shown), default=0.0),
        first=first,
        method=method,
        wrong=wrong if unexplained else None,
    )


@dataclass(frozen=True)
class Comparison:
    """How all the outputs of a dump compare with one kernel's. `verdict.py` decides whether the run passes."""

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
        """The verdict of the worst tensor."""
        present = {check.verdict for check in self.tensors.values()}
        return next((verdict for verdict in get_args(BitsVerdict)[::-1] if verdict in present), "identical")

    @property
    def matches(self) -> bool:
        """Whether every bit is the model's, or that of another order of the atomic adds."""
        return self.verdict in ("identical", "legal")

    @property
    def unexplained(self) -> int:
        """How many elements differ in a way that no order of the atomic adds explains."""
        return sum(check.unexplained for check in self.tensors.values())

    @cached_property
    def not_finite(self) -> list[str]:
        """The outputs in which the model has a NaN or an infinity. LSE is rightly infinite in a row without keys."""
        names = []
        for name, x in self.expected.items():
            parts = (x[block][rows] for block, rows in covered_blocks(self.case.covered(name, x), x.shape))
            if any(is_nan(part).any() if name == "lse" else not all_finite(part) for part in parts):
                names.append(name)
        return names

    def __str__(self) -> str:
        width = max(len(check.name) for check in self.tensors.values())
        return "\n".join(f"{each.name:<{width}}  {each.verdict:<9}  {each.summary}" for each in self.tensors.values())


def compare(
    case: Case,
    settings: Settings | None = None,
    resolved: Kernel | None = None,
    watcher: Callable[[Write], None] | None = None,
    kept: model.KeptForward | None = None,
) -> Comparison:
    """Run the model of a case's kernel, and compare its outputs with the case's.

    Each stage starts from the case's own `o`, `lse`, `d` and `dq_acc`, so no fault is reported twice.
    `resolved` takes the place of the kernel that the case names. `watcher` sees each write of the model as it lands.
    `kept` holds the forward between calls, so that it runs once for builds that differ only in the backward.
    """
    require_outputs(case)
    attempt = partial(_compare, case, resolved or kernel_of(case), watcher, kept or model.KeptForward())
    return model_device.or_on_cpu(attempt, settings or Settings())


def _compare(
    case: Case,
    resolved: Kernel,
    watcher: Callable[[Write], None] | None,
    kept: model.KeptForward,
    settings: Settings,
) -> Comparison:
    threads = thread_count(settings.threads)
    case = _with_host_sums(case, resolved, threads)
    if not resolved.skips_short_sequences:  # then every sequence has outputs to compare
        case = replace(case, problem=replace(case.problem, min_seqlen_q=0))
    dump = case.outputs
    kernel = resolved
    orders = None
    if dump.keys() <= set(FORWARD_OUTPUTS):
        kernel = replace(kernel, passes={"forward": kernel.passes["forward"]})
    elif (add := kernel.backward.unordered_add) and dump.keys() & set(ORDER_DEPENDENT):
        orders = Orders(kernel.backward, add, case, threads)

    def from_dump(computed: Tensors) -> Tensors:
        """These tensors, replaced by the dump's where it has them. Digits that a text file lost are restored."""
        found = {name: x for name, x in dump.items() if SECOND_RUN.get(name, name) in computed}
        for name in found.keys() & case.digits.keys():
            found[name] = restore_digits(found[name], computed[SECOND_RUN.get(name, name)], case.digits[name])
        return computed | found

    def substitute(computed: Tensors) -> Tensors:
        """What the next launch reads. Outside a selection the dump's D means nothing."""
        found = from_dump(computed)
        if "d" in computed and found["d"] is not computed["d"]:
            covered = case.covered("d", computed["d"])
            found["d"] = np.where(covered, found["d"], computed["d"])
        return found

    watchers = [each for each in (orders, watcher) if each]
    run = model.execute(kernel, case, settings, substitute, watchers, kept)
    got = {name: x for name, x in from_dump(run.outputs).items() if name in dump}
    methods = orders.explained(run.outputs) if orders else {}
    if "dsink" in dump and "dsink" in run.outputs:
        lse = (case.tensors | from_dump(run.outputs))["lse"]
        methods["dsink"] = explain_dsink(kernel.backward, case, lse, run.outputs)
    checks: dict[str, TensorCheck] = {}
    wanted: Tensors = {}
    for name in dump:
        label = case.label(name)
        expected = run.outputs.get(SECOND_RUN.get(name, name))
        if expected is None:
            instance = resolved.instances["forward" if name in FORWARD_OUTPUTS else "backward"]
            raise BadInput(f"the dump has {label}, but {instance} has no such output. Give --ignore {label}")
        if got[name].dtype != expected.dtype:
            raise BadInput(f"{label} is {got[name].dtype}, but {resolved} stores it as {expected.dtype}")
        accumulator = name.replace("dq", "dq_acc")
        if accumulator in checks and (wrong := checks[accumulator].wrong) is not None:
            expected = case.copy_of(name, expected)
            with ieee_mode():  # where dq_acc is wrong, dQ should be the cast of that wrong value
                for block, _ in covered_blocks(case.covered(name, wrong), wrong.shape):
                    expected[block][wrong[block]] = kernel.backward.finish_dq(got[accumulator][block][wrong[block]])
        if name in case.per_head:
            got[name], expected = _with_differing_heads(case, run, name, got[name], expected)
        wanted[name] = expected
        checks[name] = check_tensor(case, name, got[name], expected, methods.get(name), threads)
    if all(check.verdict == "not checked" for check in checks.values()):
        raise BadInput("there is nothing to check: no output has an element in the chosen batches, heads and rows")
    notes = [*case.notes, *run.notes, *(orders.notes if orders else ())]
    if not case.selection.whole:
        notes.append(f"only a selection is checked: {case.selection.to_json()}")
    return Comparison(case, run, resolved, checks, got, wanted, _changed_gaps(case, got, wanted), tuple(notes))


def require_outputs(case: Case) -> None:
    """Refuse a dump that has no output to check."""
    if not case.outputs:
        wanted = ", ".join(output_names(case.problem, case.pass_))
        raise BadInput(f"there is nothing to check: the dump has none of the {case.pass_} pass's outputs ({wanted})")


def read_by_backward(tensors: Tensors) -> Tensors:
    """Those of `o`, `lse` and `d` that are among these tensors. They are the outputs that later launches read."""
    return {name: x for name, x in tensors.items() if name in ("o", "lse", "d")}


def _with_host_sums(case: Case, kernel: Kernel, threads: int) -> Case:
    """If the dump has dK and dV for each query head, add them up as this kernel's host does."""
    if "backward" not in kernel.passes or not case.per_head:
        return case
    backward = kernel.backward
    with ieee_mode(), np.errstate(all="ignore"):
        sums = {
            name: host_sum(heads, case.tensors[name].shape, backward.group_lanes, backward.dkv_cast, threads)
            for name, heads in case.per_head.items()
        }
    return replace(case, tensors=case.tensors | sums)


def _with_differing_heads(
    case: Case, run: Run, name: str, got: np.ndarray, expected: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A sum's rounding can hide an error in one query head. There, that head's values take the place of the sums."""
    if (differs(got, expected) & case.covered(name, got)).any():
        return got, expected  # the sums show it
    got = got.copy()
    expected = expected.copy()
    group = case.problem.group
    for member in range(group):
        got_head = case.per_head[name][..., member::group, :]
        expected_head = run.per_head[name][..., member::group, :]
        hidden = differs(got_head, expected_head) & ~differs(got, expected)
        got[hidden] = got_head[hidden]
        expected[hidden] = expected_head[hidden]
    return got, expected


def _changed_gaps(case: Case, got: Tensors, expected: Tensors) -> dict[str, int]:
    """Count the changed elements in rows that no sequence writes. No selection covers those rows."""
    if not case.selection.whole or GAPS in case.ignored or case.drawn_rows:  # a sparse run's findings show them
        return {}
    counts = {}
    for name in [name for name in _WITH_GAPS if name in got]:
        covered = case.covered(name, got[name])
        if covered.all():
            continue
        changed = differs(got[name], expected[name]) & ~covered
        if name in ROW_STATISTICS:  # the reader repacks a padded one, with zeros in the gaps
            changed &= got[name] != 0
        if changed.any():
            counts[name] = int(changed.sum())
    return counts
