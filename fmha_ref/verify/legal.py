"""Whether some order of the atomic adds gives a dQ element its bits. Each element may have taken another order.

A row with few addends is tested against every order. Beyond that, a rigorous bound stands in: whatever the order,
each partial sum lies between minus the sum of the negative addends and the sum of the positive ones, so no add errs
by more than half an ulp of the larger, and the first add, onto zero, is exact. Where the bound decides, the errors
must also look like rounding when they are taken together: see `order_errors`.

The model shows its addends one head at a time. Only sums, the first few addends and a sample of bounded size are
kept: memory does not grow with the number of key tiles.
"""

from collections.abc import Callable
from functools import partial
from itertools import permutations

import numpy as np

from fmha_ref.arith.casts import Cast, widen
from fmha_ref.arith.float_mode import ieee_mode
from fmha_ref.arith.jit import jit
from fmha_ref.arith.scalar import SMALLEST_NORMAL
from fmha_ref.atomics.adds import AtomicAdd
from fmha_ref.files.digits import printed_alike
from fmha_ref.problem.case import Case
from fmha_ref.problem.problem import Sequence
from fmha_ref.problem.tensors import SECOND_RUN, Tensors, head_of, logical_shapes
from fmha_ref.tiles.records import Backward
from fmha_ref.verify.bits import differs, ordinal
from fmha_ref.verify.order_errors import ErrorCheck, tally_rows
from fmha_ref.verify.sampled_orders import AddendSample, Outcomes

MOST_ENUMERATED = 6  # addends: 360 orders, since the first two commute
ORDER_DEPENDENT = ("dq", "dq_acc", *SECOND_RUN)
UNEXPLAINED, BY_SET, BY_BOUND = 0, 1, 2
_BLOCK_ROWS = 512  # judged at once, since each element takes about 100 bytes meanwhile
_HALVINGS = 32  # enough to come from an ulp of dQ down to less than one of float32


@jit
def _add_by_sign(positive: np.ndarray, negative: np.ndarray, values: np.ndarray) -> None:
    for i in range(len(values)):
        positive[i] += np.float64(values[i] if not values[i] < 0 else 0)  # a NaN goes here
        negative[i] += np.float64(values[i] if values[i] < 0 else 0)


class Addends:
    """What one head's dQ received."""

    def __init__(self, shape: tuple[int, int], add: AtomicAdd) -> None:
        self.add, self.counts = add, np.zeros(shape[0], np.int64)
        self.total = np.zeros(shape, add.format.dtype)  # in the model's order
        self.first = np.zeros((MOST_ENUMERATED, *shape), add.format.dtype)
        self.positive, self.negative = np.zeros(shape), np.zeros(shape)

    def record(self, top: int, values: np.ndarray) -> None:
        rows, width = self.total.shape
        values = np.ascontiguousarray(values[: max(rows - top, 0), :width])
        span = slice(top, top + len(values))
        self.add.add_rows(self.total.reshape(-1), np.array([top * width]), values.reshape(1, -1))
        wide = values if values.itemsize == 4 else widen(values)
        _add_by_sign(self.positive[span].reshape(-1), self.negative[span].reshape(-1), wide.reshape(-1))
        early = np.flatnonzero(self.counts[span] < MOST_ENUMERATED)
        self.first[self.counts[span][early], top + early] = values[early]
        self.counts[span] += 1
        if (self.counts > MOST_ENUMERATED).all():  # no element's orders will be tried, so this memory can go
            self.first = np.zeros((MOST_ENUMERATED, 0, width), self.first.dtype)

    def radius(self, at: tuple[np.ndarray, ...]) -> np.ndarray:
        """How far from the exact sum any order can end."""
        form, count = self.add.format, self.counts[at[0]]
        growth = (1 + 2.0 ** -(form.fraction_bits + 1)) ** count  # the errors so far also move a partial sum
        largest = np.maximum(self.positive[at], -self.negative[at]) * growth
        exponent = np.maximum(np.frexp(largest)[1] - 1, form.min_exponent)
        rounding = (count - 1) * np.ldexp(0.5, exponent - form.fraction_bits)
        flushing = 3 * count * float(SMALLEST_NORMAL) * self.add.flush_inputs
        return np.where(largest <= form.largest, rounding + flushing + count * largest * 2.0**-51, np.nan)

    def interval(self, at: tuple[np.ndarray, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The least and the greatest sum that the bound allows, and where it holds (nothing overflows)."""
        exact, radius, dtype = self.positive[at] + self.negative[at], self.radius(at), self.total.dtype
        ends = []
        for end, inward in ((exact - radius, 1), (exact + radius, -1)):
            nearest = end.astype(dtype)
            outside = (nearest.astype(np.float64) - end) * inward < 0
            ends.append(np.where(outside, np.nextafter(nearest, np.array(inward * np.inf, dtype)), nearest))
        return ends[0], ends[1], np.isfinite(radius)

    def explain(
        self, at: tuple[np.ndarray, ...], got: np.ndarray, finish: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """UNEXPLAINED, BY_SET or BY_BOUND for these elements. `finish` turns a sum into what the dump holds."""
        low, high, bounded = self.interval(at)
        ends = ordinal(finish(low)), ordinal(finish(high))
        within = (np.minimum(*ends) <= ordinal(got)) & (ordinal(got) <= np.maximum(*ends))
        within &= self.positive[at] != self.negative[at]  # only zeros were added, which give +0 in any order
        if got.itemsize > self.total.itemsize:  # a narrow accumulator holds only the values of its own type
            within &= ~differs(widen(got.astype(self.total.dtype)), got)
        counts = self.counts[at[0]]
        methods = np.where((counts > MOST_ENUMERATED) & bounded & within, BY_BOUND, UNEXPLAINED)
        for count in range(3, MOST_ENUMERATED + 1):
            open_ = np.flatnonzero((counts == count) & (within | ~bounded))
            terms = self.first[:count, at[0][open_], at[1][open_]]
            for order in _orders_of(count):
                if not len(open_):
                    break
                missed = differs(finish(self._sum(terms, order)), got[open_])
                methods[open_[~missed]] = BY_SET
                open_, terms = open_[missed], terms[:, missed]
        return methods

    def nearest(self, at: tuple[np.ndarray, ...], read: np.ndarray) -> np.ndarray:
        """The legal sums that are nearest to these float32 values, which were read from text."""
        low, high, bounded = self.interval(at)
        counts = self.counts[at[0]]
        clipped = np.clip(widen(read.astype(self.total.dtype)), widen(low), widen(high))
        nearest = np.where(bounded & (counts > MOST_ENUMERATED), clipped, widen(self.total[at]))
        for count in range(3, MOST_ENUMERATED + 1):
            few = np.flatnonzero(counts == count)
            terms = self.first[:count, at[0][few], at[1][few]]
            for order in _orders_of(count) if len(few) else ():
                total = widen(self._sum(terms, order))
                closer = abs(total - read[few]) < abs(nearest[few] - read[few])
                nearest[few[closer]] = total[closer]
        return nearest

    def _sum(self, terms: np.ndarray, order: tuple[int, ...]) -> np.ndarray:
        total = np.zeros(terms.shape[1], terms.dtype)
        for n in order:
            total = self.add.add(total, terms[n])
        return total


def _orders_of(count: int) -> list[tuple[int, ...]]:
    return [order for order in permutations(range(count)) if order[0] < order[1]]


class Orders:
    """Give it to the model as `on_addend`; `explained` then says which differences an order of the adds allows."""

    def __init__(self, kernel: Backward, add: AtomicAdd, case: Case) -> None:
        self.kernel = kernel
        self.add = add
        self.case = case
        self.problem = case.problem
        self.dump = {name: x for name, x in case.outputs.items() if name in ORDER_DEPENDENT}
        shape = logical_shapes(case.problem)["dq"]
        self._methods = {name: np.zeros(shape, np.uint8) for name in self.dump}
        self._replayed = np.zeros(shape, add.format.dtype)
        self._widest_bound = 0.0  # the largest radius that was used, in dq_acc's units

        # A dq_acc that was read from text is judged by the nearest legal sums, which must then print as it does.
        printed = [name for name in self.dump if name.startswith("dq_acc") and name in case.digits]
        self._nearest = {name: self.dump[name].copy() for name in printed}
        self._blurred = {name: self._blurred_by_text(name) for name in printed}

        # A dQ that is cast from a wider sum has the errors of that cast, which hide those of the order.
        dq_is_the_sum = kernel.query_cast.format is add.format and kernel.final_scale is None
        self._checks = {name: ErrorCheck() for name in self.dump if dq_is_the_sum or name.startswith("dq_acc")}

        self._head: tuple[Sequence, int] | None = None
        self._addends = Addends((0, 0), add)
        self._sample: AddendSample | None = None

    def __call__(self, sequence: Sequence, head: int, top: int, values: np.ndarray) -> None:
        if self._head != (sequence, head):
            self._judge_head()
            self._start_head(sequence, head)
        if self._sample:
            self._sample.record(top, values, self._addends.counts)
        self._addends.record(top, values)

    @property
    def notes(self) -> list[str]:
        """What the user should know of how `explained` decided."""
        notes = []
        if self._widest_bound:
            notes.append(f"the bound on the order of atomics is at most {self._widest_bound:.2g} in dq_acc")
        for name, check in self._checks.items():
            if failure := check.failure():
                notes.append(
                    f"{self.case.labels.get(name, name)} has errors that fit the bound one by one, but that together "
                    f"do not look like the rounding of any order of the atomics: in those rows {failure}"
                )
        return notes

    def explained(self, model: Tensors) -> dict[str, np.ndarray]:
        """For each element of each order-dependent tensor: UNEXPLAINED, BY_SET or BY_BOUND."""
        with ieee_mode(), np.errstate(all="ignore"):
            self._judge_head()
            # Where an add strayed, an element's addends are not those of its own row, and no other order is granted.
            name = "dq_acc" if "dq_acc" in model else "dq"
            strayed = differs(self._finish(name, self._replayed), model[name])
            for name, methods in self._methods.items():
                methods[strayed] = UNEXPLAINED
                if name in self._checks and self._checks[name].whole_fails():
                    methods[methods == BY_BOUND] = UNEXPLAINED
                if name in self._nearest:
                    methods[~self._prints_as_dump(name, self._nearest[name])] = UNEXPLAINED
                accumulator = name.replace("dq", "dq_acc")
                if accumulator in self.dump:  # then dQ is no matter of order: it follows from that
                    methods[~self._follows(name, accumulator)] = UNEXPLAINED
        return self._methods

    def _finish(self, name: str, total: np.ndarray) -> np.ndarray:
        return widen(total) if name.startswith("dq_acc") else self.kernel.finish_dq(widen(total))

    def _prints_as_dump(self, name: str, values: np.ndarray) -> np.ndarray:
        return printed_alike(self.dump[name], values, self.case.digits[name])

    def _blurred_by_text(self, name: str) -> np.ndarray:
        """Where the text has too few digits to tell one sum from the next."""
        with np.errstate(all="ignore"):
            return self._prints_as_dump(name, self.dump[name] * np.float32(1 + 2.0**-self.add.format.fraction_bits))

    def _follows(self, name: str, accumulator: str) -> np.ndarray:
        """Where the dump's dQ is the cast of its dq_acc, or of a sum that prints as its dq_acc does."""
        dq = self.dump[name]
        total = widen(Cast(self.add.format).encode(self.dump[accumulator]))
        follows = ~differs(self._finish(name, total), dq)
        if accumulator not in self._nearest:
            return follows
        # Find the nearest sum that gives this dQ, by halving the way from the sum that was read to one that does.
        wanted = dq[~follows]
        misses = total[~follows].astype(np.float64)
        gives = widen(wanted).astype(np.float64) / float(self.kernel.final_scale or 1)
        for _ in range(_HALVINGS):
            middle = (misses + gives) / 2
            hit = ~differs(self._finish(name, middle.astype(self.add.format.dtype)), wanted)
            gives = np.where(hit, middle, gives)
            misses = np.where(hit, misses, middle)
        total = total.copy()
        total[~follows] = gives
        return follows | self._prints_as_dump(accumulator, total)

    def _start_head(self, sequence: Sequence, head: int) -> None:
        self._head = sequence, head
        self._addends = Addends((sequence.seqlen_q, self.problem.hdim_q), self.add)
        if not self._checks:
            return
        key_tiles = len(list(self.kernel.schedule(sequence, head).each()))
        if key_tiles > MOST_ENUMERATED:
            rows = np.arange(sequence.seqlen_q)
            if self.case.selection.rows is not None:
                rows = np.intersect1d(rows, self.case.selection.rows)
            self._sample = AddendSample(rows, self.problem.hdim_q, key_tiles, self.add.format)

    def _judge_head(self) -> None:
        if self._head is None:
            return
        self._of_head(self._replayed)[...] = self._addends.total
        for name in self.dump:
            self._judge_elements(name)
        by_bound = [name for name in self._checks if (self._of_head(self._methods[name]) == BY_BOUND).any()]
        if self._sample and by_bound:
            outcomes = self._sample.outcomes()
            outcomes = outcomes.only(self._addends.counts[outcomes.rows] > MOST_ENUMERATED).distinct()
            for name in by_bound:
                self._judge_errors(name, outcomes)
        # One head's addends are freed before the next one's come.
        self._head = None
        self._addends = Addends((0, 0), self.add)
        self._sample = None

    def _of_head(self, tensor: np.ndarray) -> np.ndarray:
        assert self._head is not None
        return head_of(self.problem, "dq", tensor, *self._head)

    def _judge_elements(self, name: str) -> None:
        addends = self._addends
        got = self._of_head(self._nearest.get(name, self.dump[name]))
        methods = self._of_head(self._methods[name])
        finish = partial(self._finish, name)
        for top in range(0, len(got), _BLOCK_ROWS):
            block = slice(top, top + _BLOCK_ROWS)
            rows, columns = np.nonzero(differs(got[block], finish(addends.total[block])))
            if not len(rows):
                continue
            at = top + rows, columns
            if name in self._nearest:
                got[at] = addends.nearest(at, got[at])
            methods[at] = addends.explain(at, got[at], finish)
            radii = addends.radius(at)[methods[at] == BY_BOUND]
            self._widest_bound = float(radii.max(initial=self._widest_bound))

    def _judge_errors(self, name: str, outcomes: Outcomes) -> None:
        """Take back BY_BOUND from the rows whose errors do not look like rounding."""
        at = outcomes.rows, outcomes.columns
        got = widen(self._of_head(self.dump[name])[at])
        radius = self._addends.radius(at)
        usable = abs(got - outcomes.exact) <= radius  # any other element has failed already, or overflows
        if name in self._blurred:
            usable &= ~self._of_head(self._blurred[name])[at]
        half_ulp = radius / (self._addends.counts[outcomes.rows] - 1)
        methods = self._of_head(self._methods[name])
        rows = tally_rows(outcomes.only(usable), got[usable], half_ulp[usable], len(methods))
        failing = self._checks[name].failing_rows(rows)
        methods[failing[:, None] & (methods == BY_BOUND)] = UNEXPLAINED
