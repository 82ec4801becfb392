"""Whether some order of the atomic adds gives a dQ element its bits. Each element may have taken another order.

A row with few addends is tested against every order. Beyond that, a rigorous bound stands in: whatever the order,
each partial sum lies between minus the sum of the negative addends and the sum of the positive ones, so no add errs
by more than half an ulp of the larger, and the first add, onto zero, is exact.

The model shows its addends one head at a time, and only sums and the first few are kept: memory does not grow with
the number of key tiles.
"""

from itertools import permutations

import numpy as np

from fmha_ref.arith.casts import Cast, widen
from fmha_ref.arith.float_mode import ieee_mode
from fmha_ref.arith.jit import jit
from fmha_ref.arith.scalar import SMALLEST_NORMAL
from fmha_ref.atomics.adds import AtomicAdd
from fmha_ref.problem.case import Case
from fmha_ref.problem.problem import Sequence
from fmha_ref.problem.tensors import SECOND_RUN, Tensors, head_of, logical_shapes
from fmha_ref.tiles.records import Backward
from fmha_ref.verify.bits import differs, ordinal

MOST_ENUMERATED = 6  # addends: 360 orders, since the first two commute
ORDER_DEPENDENT = ("dq", "dq_acc", *SECOND_RUN)
UNEXPLAINED, BY_SET, BY_BOUND = 0, 1, 2
_BLOCK_ROWS = 512  # judged at once, since each element takes about 100 bytes meanwhile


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


class Orders:
    """Give it to the model as `on_addend`; `explained` then says which differences an order of the adds allows."""

    def __init__(self, kernel: Backward, add: AtomicAdd, case: Case) -> None:
        self.kernel, self.add, self.problem = kernel, add, case.problem
        self.dump = {name: x for name, x in case.outputs.items() if name in ORDER_DEPENDENT}
        shape = logical_shapes(case.problem)["dq"]
        self._methods = {name: np.zeros(shape, np.uint8) for name in self.dump}
        self._replayed = np.zeros(shape, add.format.dtype)
        self._head: tuple[Sequence, int] | None = None
        self._addends = Addends((0, 0), add)
        self.widest_bound = 0.0  # the largest radius that was used, in dq_acc's units

    def __call__(self, sequence: Sequence, head: int, top: int, values: np.ndarray) -> None:
        if self._head != (sequence, head):
            self._judge_head()
            self._head, self._addends = (sequence, head), Addends((sequence.seqlen_q, self.problem.hdim_q), self.add)
        self._addends.record(top, values)

    @property
    def notes(self) -> list[str]:
        """What the user should know of how `explained` decided."""
        if not self.widest_bound:
            return []
        return [f"the bound on the order of atomics is at most {self.widest_bound:.2g} in dq_acc"]

    def explained(self, model: Tensors) -> dict[str, np.ndarray]:
        """For each element of each order-dependent tensor: UNEXPLAINED, BY_SET or BY_BOUND."""
        with ieee_mode(), np.errstate(all="ignore"):
            self._judge_head()
            # Where an add strayed, an element's addends are not those of its own row, and no other order is granted.
            name = "dq_acc" if "dq_acc" in model else "dq"
            strayed = differs(self._finish(name, self._replayed), model[name])
            for name, methods in self._methods.items():
                methods[strayed] = UNEXPLAINED
                accumulator = name.replace("dq", "dq_acc")
                if accumulator in self.dump:  # then dQ is no matter of order: it follows from that
                    total = Cast(self.add.format).encode(self.dump[accumulator])
                    methods[differs(self._finish(name, total), self.dump[name])] = UNEXPLAINED
        return self._methods

    def _finish(self, name: str, total: np.ndarray) -> np.ndarray:
        return widen(total) if name.startswith("dq_acc") else self.kernel.finish_dq(widen(total))

    def _judge_head(self) -> None:
        if self._head is None:
            return
        addends, head = self._addends, self._head
        self._head, self._addends = None, Addends((0, 0), self.add)  # one head's are freed before the next one's come
        head_of(self.problem, "dq", self._replayed, *head)[...] = addends.total
        for name, whole in self.dump.items():
            got, methods = (head_of(self.problem, "dq", x, *head) for x in (whole, self._methods[name]))
            for top in range(0, len(got), _BLOCK_ROWS):
                block = slice(top, top + _BLOCK_ROWS)
                rows, columns = np.nonzero(differs(got[block], self._finish(name, addends.total[block])))
                if len(rows):
                    at = top + rows, columns
                    methods[at] = self._judge(name, addends, at, got[at])

    def _judge(self, name: str, addends: Addends, at: tuple[np.ndarray, ...], got: np.ndarray) -> np.ndarray:
        low, high, bounded = addends.interval(at)
        ends = ordinal(self._finish(name, low)), ordinal(self._finish(name, high))
        within = (np.minimum(*ends) <= ordinal(got)) & (ordinal(got) <= np.maximum(*ends))
        within &= addends.positive[at] != addends.negative[at]  # only zeros were added, which give +0 in any order
        if name.startswith("dq_acc"):  # a narrow accumulator holds only the values of its own type
            within &= ~differs(widen(got.astype(addends.total.dtype)), got)
        counts = addends.counts[at[0]]
        methods = np.where((counts > MOST_ENUMERATED) & bounded & within, BY_BOUND, UNEXPLAINED)
        self.widest_bound = float(addends.radius(at)[methods == BY_BOUND].max(initial=self.widest_bound))
        for count in range(3, MOST_ENUMERATED + 1):
            open_ = np.flatnonzero((counts == count) & (within | ~bounded))
            terms = addends.first[:count, at[0][open_], at[1][open_]]
            for order in (order for order in permutations(range(count)) if order[0] < order[1]):
                if not len(open_):
                    break
                total = np.zeros(len(open_), terms.dtype)
                for n in order:
                    total = self.add.add(total, terms[n])
                missed = differs(self._finish(name, total), got[open_])
                methods[open_[~missed]] = BY_SET
                open_, terms = open_[missed], terms[:, missed]
        return methods
