"""Which differences in a whole dQ or dsink another order of the atomic adds explains.

Each element is judged on the model's own addends (`addends.py`). Where only the bound decides, the errors must also
look like rounding when they are taken together (`statistics.py`). If the dump has dq_acc, its dQ must be exactly the
cast of that. A dq_acc that was saved as text must be what some legal sum prints as.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fmha_ref.arith.casts import Cast, widen
from fmha_ref.arith.float_mode import ieee_mode
from fmha_ref.atomics.adds import FLUSHING, AtomicAdd
from fmha_ref.files.digits import printed_alike
from fmha_ref.problem.blocks import ArrayBlock
from fmha_ref.problem.case import Case
from fmha_ref.problem.head_batch import Head
from fmha_ref.problem.sparse import sparse_zeros
from fmha_ref.problem.tensors import SECOND_RUN, Tensors, head_of, logical_shapes, round_up
from fmha_ref.problem.untouched import untouched_zeros
from fmha_ref.tiles.access import Write
from fmha_ref.tiles.backward import Backward
from fmha_ref.tiles.batch import Heads
from fmha_ref.tiles.threads import in_blocks, in_order
from fmha_ref.verify.bits import Where, covered_blocks, differs
from fmha_ref.verify.legal.addends import BY_BOUND, MOST_ENUMERATED, UNEXPLAINED, Addends
from fmha_ref.verify.legal.statistics import AddendSample, ErrorCheck, Outcomes, sums_by_row

if TYPE_CHECKING:
    from fmha_ref.verify.legal.on_device import DeviceAddends

ORDER_DEPENDENT = ("dq", "dq_acc", *SECOND_RUN)
_BLOCK_ROWS = 512  # judged at once, since each element takes about 100 bytes meanwhile
_HALVINGS = 32  # enough to come from an ulp of dQ down to less than one of float32
_Part = Callable[[np.ndarray], np.ndarray]  # takes the same elements of any tensor that is shaped like dQ


class _HeadRecord(NamedTuple):
    """What the model has added to one head's dQ."""

    head: Head
    addends: Addends
    sample: AddendSample | None


class Orders:
    """Judges a dump's dQ. Give it to the model as a watcher, and call `explained` after the run.

    The model shows its addends for a few heads at a time, which are judged and freed when the next begin.
    """

    def __init__(self, kernel: Backward, add: AtomicAdd, case: Case, threads: int = 1) -> None:
        self.kernel = kernel
        self.add = add
        self.case = case
        self.problem = case.problem
        self._threads = threads
        self.dump = {name: x for name, x in case.outputs.items() if name in ORDER_DEPENDENT}
        shape = logical_shapes(case.problem)["dq"]
        zeros = partial(sparse_zeros, "dq") if case.drawn_rows else untouched_zeros
        self._methods = {name: zeros(shape, np.uint8) for name in self.dump}
        self._model_sums = zeros(shape, add.format.dtype)
        self._widest_bound = 0.0  # the largest radius that was used, in dq_acc's units

        # A dq_acc that was read from text is judged by the nearest legal sums, which must then print as it does.
        printed = [name for name in self.dump if name.startswith("dq_acc") and name in case.digits]
        self._nearest = {name: self.dump[name].copy() for name in printed}
        self._blurred = {name: self._blurred_by_text(name) for name in printed}

        # A dQ that is cast from a wider sum has the errors of that cast, which hide those of the order.
        dq_is_the_sum = kernel.dq.cast.format is add.format and kernel.dq.final_scale is None
        self._checks = {name: ErrorCheck() for name in self.dump if dq_is_the_sum or name.startswith("dq_acc")}

        self._heads: Heads | None = None
        self._key_tiles = 0  # of each of those
        self._records: list[_HeadRecord] = []
        self._on_device: DeviceAddends | None = None  # stands in for the records while a GPU computes the addends

    def __call__(self, write: Write) -> None:
        """Take one of the model's writes. Only atomic adds count."""
        if write.add is None:
            return
        if write.heads is not self._heads:
            self._judge_heads()
            self._start_heads(write)
        if self._on_device:
            self._on_device.record(write.box.top, write.values)
            return
        for record, values in zip(self._records, write.values, strict=False):
            if record.sample:
                record.sample.record(write.box.top, values, record.addends.counts)
            record.addends.record(write.box.top, values)

    @property
    def notes(self) -> list[str]:
        """Notes for the user on how `explained` decided."""
        notes = []
        if self._widest_bound:
            notes.append(f"the bound on the order of atomics is at most {self._widest_bound:.2g} in dq_acc")
        for name, check in self._checks.items():
            if failure := check.failure():
                notes.append(
                    f"{self.case.label(name)} has errors that fit the bound one by one, but that together "
                    f"do not look like the rounding of any order of the atomics: in those rows {failure}"
                )
        return notes

    def explained(self, model: Tensors) -> dict[str, np.ndarray]:
        """For each element of each order-dependent tensor: UNEXPLAINED, BY_SET or BY_BOUND."""
        with ieee_mode(), np.errstate(all="ignore"):
            self._judge_heads()
        name = "dq_acc" if "dq_acc" in model else "dq"
        failing = [each for each, check in self._checks.items() if check.whole_fails()]

        def withdraw(where: tuple[ArrayBlock, Where]) -> None:
            block, rows = where

            def part(x: np.ndarray) -> np.ndarray:
                return x[block][rows]

            # Where an add strayed, an element's addends are not those of its own row, and no other order is granted.
            strayed = differs(self._finish(name, part(self._model_sums)), part(model[name]))
            for each, of_all_rows in self._methods.items():
                methods = part(of_all_rows)
                methods[strayed] = UNEXPLAINED
                if each in failing:
                    methods[methods == BY_BOUND] = UNEXPLAINED
                if each in self._nearest:
                    methods[~self._prints_as_dump(each, part(self._nearest[each]), part)] = UNEXPLAINED
                accumulator = each.replace("dq", "dq_acc")
                if accumulator in self.dump:  # then dQ must be the cast of the dump's own dq_acc
                    methods[~self._is_cast_of(each, accumulator, part)] = UNEXPLAINED
                of_all_rows[block][rows] = methods

        in_blocks(withdraw, covered_blocks(self.case.covered(name, model[name]), model[name].shape), self._threads)
        return self._methods

    def _finish(self, name: str, total: np.ndarray) -> np.ndarray:
        """From a sum of atomic adds to what the output `name` holds."""
        return widen(total) if name.startswith("dq_acc") else self.kernel.finish_dq(widen(total))

    def _prints_as_dump(self, name: str, values: np.ndarray, part: _Part = np.asarray) -> np.ndarray:
        return printed_alike(part(self.dump[name]), values, self.case.digits[name])

    def _blurred_by_text(self, name: str) -> np.ndarray:
        """Where the text has too few digits to tell one sum from the next."""
        with np.errstate(all="ignore"):
            return self._prints_as_dump(name, self.dump[name] * np.float32(1 + 2.0**-self.add.format.fraction_bits))

    def _is_cast_of(self, name: str, accumulator: str, part: _Part) -> np.ndarray:
        """Where the dump's dQ is the cast of its dq_acc, or of a sum that prints as its dq_acc does."""
        dq = part(self.dump[name])
        total = widen(Cast(self.add.format).encode(part(self.dump[accumulator])))
        off = differs(self._finish(name, total), dq)
        if accumulator not in self._nearest:
            return ~off
        # Find the nearest sum that gives this dQ, by bisection between the sum that was read and one that gives it.
        wanted = dq[off]
        misses = total[off].astype(np.float64)
        gives = widen(wanted).astype(np.float64) / float(self.kernel.dq.final_scale or 1)
        for _ in range(_HALVINGS):
            middle = (misses + gives) / 2
            hit = ~differs(self._finish(name, middle.astype(self.add.format.dtype)), wanted)
            gives = np.where(hit, middle, gives)
            misses = np.where(hit, misses, middle)
        total = total.copy()
        total[off] = gives
        return ~off | self._prints_as_dump(accumulator, total, part)

    def _start_heads(self, first: Write) -> None:
        heads = self._heads = first.heads
        self._key_tiles = len(heads.work(self.kernel.schedule))
        if self._key_tiles <= 2:  # two addends commute, so no other order gives other bits
            return
        if isinstance(first.values, np.ndarray):
            self._records = [self._new_record(head) for head in heads.members]
        else:
            from fmha_ref.verify.legal.on_device import DeviceAddends

            _, addends, sample = self._new_record(heads.members[0])
            self._on_device = DeviceAddends(len(heads), first.values.dtype, addends, sample)

    def _new_record(self, head: Head) -> _HeadRecord:
        shape = head[0].seqlen_q, self.problem.hdim_q
        sample = None
        if self._checks and self._key_tiles > MOST_ENUMERATED:
            rows = np.arange(shape[0])
            if self.case.selection.rows is not None:
                rows = np.intersect1d(rows, self.case.selection.rows)
            sample = AddendSample(rows, shape[1], self._key_tiles, self.add.format)
        return _HeadRecord(head, Addends(shape, self.add), sample)

    def _judge_heads(self) -> None:
        for record, widest_bound, outcomes in in_order(self._judgements(), self._threads if self._on_device else 1):
            self._widest_bound = max(self._widest_bound, widest_bound)
            for name, own in outcomes.items():
                self._judge_errors(record, name, own)
        self._heads = None
        self._records = []
        self._on_device = None

    def _judgements(self) -> Iterator[Callable[[], tuple[_HeadRecord, float, dict[str, Outcomes]]]]:
        """A job for each head. From a GPU, only a few heads' records are on the host at once."""
        yield from (partial(self._judge_head, record) for record in self._records)
        if self._on_device and self._heads:
            for n, head in enumerate(self._heads.members):
                record = self._new_record(head)
                self._on_device.copy_head(n, record.addends, record.sample)
                yield partial(self._judge_head, record)

    def _judge_head(self, record: _HeadRecord) -> tuple[_HeadRecord, float, dict[str, Outcomes]]:
        """Judge each element. Returns the largest radius that was used, and the sample for the outputs that need it."""
        self._of(record, self._model_sums)[...] = record.addends.total
        widest_bound = max(self._judge_elements(record, name) for name in self.dump)
        by_bound = [name for name in self._checks if (self._of(record, self._methods[name]) == BY_BOUND).any()]
        if not (record.sample and by_bound):
            return record, widest_bound, {}
        outcomes = record.sample.outcomes()
        outcomes = outcomes.only(record.addends.counts[outcomes.rows] > MOST_ENUMERATED).distinct()
        return record, widest_bound, dict.fromkeys(by_bound, outcomes)

    def _of(self, record: _HeadRecord, tensor: np.ndarray) -> np.ndarray:
        return head_of(self.problem, "dq", tensor, *record.head)

    def _judge_elements(self, record: _HeadRecord, name: str) -> float:
        widest_bound = 0.0
        addends = record.addends
        got = self._of(record, self._nearest.get(name, self.dump[name]))
        methods = self._of(record, self._methods[name])
        finish = partial(self._finish, name)
        for start in range(0, len(got), _BLOCK_ROWS):
            block = slice(start, start + _BLOCK_ROWS)
            rows, columns = np.nonzero(differs(got[block], finish(addends.total[block])))
            if not len(rows):
                continue
            at = start + rows, columns
            if name in self._nearest:
                got[at] = addends.nearest(at, got[at])
            methods[at] = addends.explain(at, got[at], finish)
            radii = addends.radius(at)[methods[at] == BY_BOUND]
            widest_bound = float(radii.max(initial=widest_bound))
        return widest_bound

    def _judge_errors(self, record: _HeadRecord, name: str, outcomes: Outcomes) -> None:
        """Turn BY_BOUND into UNEXPLAINED in the rows whose errors do not look like rounding."""
        at = outcomes.rows, outcomes.columns
        got = widen(self._of(record, self.dump[name])[at])
        radius = record.addends.radius(at)
        usable = abs(got - outcomes.exact) <= radius  # any other element has failed already, or overflows
        if name in self._blurred:
            usable &= ~self._of(record, self._blurred[name])[at]
        half_ulp = radius / (record.addends.counts[outcomes.rows] - 1)
        methods = self._of(record, self._methods[name])
        rows = sums_by_row(outcomes.only(usable), got[usable], half_ulp[usable], len(methods))
        failing = self._checks[name].failing_rows(rows)
        methods[failing[:, None] & (methods == BY_BOUND)] = UNEXPLAINED


def explain_dsink(kernel: Backward, case: Case, lse: np.ndarray, model: Tensors) -> np.ndarray:
    """For each head's dsink: UNEXPLAINED, BY_SET or BY_BOUND. Each wave of rows adds to it once, in every sequence.

    `lse` is what the backward read, and `model` has the model's outputs.
    """
    read = case.outputs["dsink"]
    heads = len(read)
    at = np.arange(heads), np.zeros(heads, np.int64)
    with ieee_mode(), np.errstate(all="ignore"):
        addends = Addends((heads, 1), FLUSHING)  # a wave's sum is flushed, so all float32 adds agree on it
        for sequence, head in case.selection.slices(case.problem):
            padding = 0, round_up(sequence.seqlen_q, kernel.dot_do_o.rows) - sequence.seqlen_q
            lse_rows = np.pad(head_of(case.problem, "lse", lse, sequence, head), padding, constant_values=np.inf)
            d_rows = np.pad(head_of(case.problem, "d", model["d"], sequence, head), padding)
            if kernel.dot_do_o.sink_addends and sequence.seqlen_q:
                for addend in kernel.dot_do_o.sink_addends(case.tensors["sink"][head], lse_rows, d_rows):
                    addends.record(head, np.full((1, 1), addend, np.float32))
        if "dsink" not in case.digits:
            methods = addends.explain(at, read, widen)
        else:
            nearest = addends.nearest(at, read)
            methods = addends.explain(at, nearest, widen)
            methods[~printed_alike(read, nearest, case.digits["dsink"])] = UNEXPLAINED
    methods[addends.total[:, 0] != model["dsink"]] = UNEXPLAINED  # the model did not add these addends
    return methods
