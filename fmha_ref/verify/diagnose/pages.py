"""Which page explains a wrong O of paged attention: one that is missing, one in another's place, or a stale slot.

Each suspect is computed in float64, so no model of the kernel's bits is needed. A fit is a lead, and no proof.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fmha_ref.backends.exact_heads import ExactHeads
from fmha_ref.problem.blocks import spans
from fmha_ref.problem.case import Case
from fmha_ref.problem.head_batch import HeadBatch
from fmha_ref.problem.pools import WRAP_LIMITS, describe_page, describe_slot, pool_names, unused_slots, wrapped_pages
from fmha_ref.problem.problem import Sequence
from fmha_ref.verify.diagnose.terms import Cause

_EXPLAINS = 0.8  # the share of the error's energy that a suspect must account for
_CLEARLY_BETTER = 2  # a later suspect must leave this many times less of it than an earlier one
_MOST_HEADS = 4
_MOST_KEYS = 2**17  # of a sequence that is examined
_OTHER_KEYS = 2**15  # in the pages that are tried in an entry's place
_ENTRIES_TRIED = 6
_TILES = (16, 32, 64, 128, 256)


def page_cause(case: Case, o: np.ndarray, sequence: Sequence, head: int, row: int) -> Cause | None:
    """Explain a wrong row of O, from that row in a few heads of its group. Returns None if nothing fits."""
    if not case.problem.paging or not 0 < sequence.seqlen_k <= _MOST_KEYS:
        return None
    with np.errstate(all="ignore"):
        fit = _RowFit(case, o, sequence, head, row)
        if not (np.isfinite(fit.exact).all() and fit.paging.holds(fit.pages).all()):
            return None
        if not np.isfinite(fit.got).all():
            return fit.stale_slot()
        best = None
        bar = (1 - _EXPLAINS) * _energy(fit.got - fit.exact)
        for left_over, cause in (*fit.other_tables(), *fit.single_entries()):
            if left_over < bar:
                best = cause
                bar = left_over / _CLEARLY_BETTER
        return best


def _energy(error: np.ndarray) -> np.ndarray:
    """The sum of squares over [..., heads, columns]. It is infinite for a NaN."""
    return np.nan_to_num(np.square(error).sum(axis=(-2, -1)), nan=np.inf)


_Suspect = tuple[float, Cause]  # with the energy of the error that it leaves


class _RowFit:
    """One query row of some heads that share a KV head. Arrays have those heads first."""

    def __init__(self, case: Case, o: np.ndarray, sequence: Sequence, head: int, row: int) -> None:
        problem = case.problem
        assert problem.paging
        self.case = case
        self.paging = problem.paging
        self.sequence = sequence
        self.row = slice(row, row + 1)
        self.kv_head = head // problem.group
        later = [each for each in case.selection.chosen_heads(problem) if each >= head]
        self.heads = [each for each in later if each // problem.group == self.kv_head][:_MOST_HEADS]
        self.pages = self.paging.own_pages(sequence.batch, sequence.seqlen_k).astype(np.int64)
        self.got = self._exact_heads(case).heads.take("o", o, self.row)[:, 0].astype(np.float64)
        self.exact = self._o(self.pages, sequence.seqlen_k)

    def _exact_heads(self, case: Case) -> ExactHeads:
        sequence = case.problem.sequences[self.sequence.batch]
        return ExactHeads(case, HeadBatch(case.problem, [(sequence, head) for head in self.heads]))

    def _o(self, pages: np.ndarray, seqlen_k: int) -> np.ndarray:
        """O, if the sequence had these pages and so many keys."""
        problem = self.case.problem
        batch = self.sequence.batch
        table = self.paging.table.copy()
        table[batch, : len(pages)] = pages.clip(-1, self.paging.pages - 1)
        lengths = (*problem.seqlens_k[:batch], seqlen_k, *problem.seqlens_k[batch + 1 :])
        problem = replace(problem, paging=replace(self.paging, table=table), seqlens_k=lengths, launch_seqlen_k=0)
        return self._exact_heads(replace(self.case, problem=problem)).of_rows(self.row, slice(0, seqlen_k))["o"][:, 0]

    def _keys(self, entry: int) -> range:
        size = self.paging.page_size
        return range(entry * size, min((entry + 1) * size, self.sequence.seqlen_k))

    def _entry(self, entry: int) -> str:
        keys = self._keys(entry)
        span = f"key {keys[0]}" if len(keys) == 1 else f"keys {keys[0]}-{keys[-1]}"
        return f"page {self.pages[entry]} (block_table[{self.sequence.batch}, {entry}], {span})"

    def stale_slot(self) -> Cause | None:
        """A NaN or an Inf in a slot that holds no key: in the last page, or else in one to which padding may point."""
        case = self.case
        last = self.pages[-1:]
        used = len(self._keys(len(self.pages) - 1))
        spare = np.unique([0, *self.paging.table[self.sequence.batch, len(self.pages) :][: max(_TILES)]])
        rest_of_last = np.arange(used, self.paging.page_size)
        for pages, slots in (
            (last.repeat(len(rest_of_last)), rest_of_last),
            unused_slots(case.problem, spare[self.paging.holds(spare)]),
        ):
            for name in reversed(pool_names(case.problem)):
                values = case.tensors[name][pages, slots, self.kv_head].astype(np.float32)
                for n, column in np.argwhere(~np.isfinite(values))[:1].tolist():
                    place = describe_slot(case.problem, name, int(pages[n]), int(slots[n]), self.kv_head, column)
                    text = f"{place}, is {values[n, column]}. A kernel that multiplies it by P = 0 gets NaN"
                    return Cause(text, range(self.sequence.seqlen_k, self.sequence.seqlen_k + 1))
        return None

    def other_tables(self) -> Iterator[_Suspect]:
        """The mistakes that change many entries, or the length."""
        length = self.sequence.seqlen_k
        whole = len(self.pages) * self.paging.page_size
        if whole > length:
            text = f"the {whole - length} unused slots of the last page, {self.pages[-1]}, are counted as keys"
            yield float(_energy(self.got - self._o(self.pages, whole))), Cause(text, range(length, whole))
        for text, pages in self._wrong_tables():
            changed = np.flatnonzero(pages != self.pages)
            if len(changed):
                first = int(changed[0])
                cause = f"{text}: page {pages[first]} is read in place of {self._entry(first)}"
                cause += f", and {len(changed) - 1} more are wrong" * (len(changed) > 1)
                keys = range(self._keys(first).start, self._keys(int(changed[-1])).stop)
                yield float(_energy(self.got - self._o(pages, length))), Cause(cause, keys)

    def _wrong_tables(self) -> Iterator[tuple[str, np.ndarray]]:
        problem = self.case.problem
        table = self.paging.table
        batch = self.sequence.batch
        entries = np.arange(len(self.pages))
        for limit in WRAP_LIMITS:
            yield f"a page's offset wraps at {limit >> 30} GiB", wrapped_pages(problem, self.pages, limit)
        for other in sorted({0, batch - 1, batch + 1} & set(range(problem.batch))):
            yield f"the table's row of sequence {other} is used", table[other, entries]
        for first in dict.fromkeys((0, batch * table.shape[1], self.pages[0])):
            yield "the pages are taken to follow each other in the pool", first + entries
        for step in (1, -1):
            shifted = table.take(batch * table.shape[1] + entries + step, mode="clip")
            yield "the index into the table is off by one", shifted
        for tile in _TILES:
            within = entries % max(tile // self.paging.page_size, 1)
            yield f"only the first page of each {tile} keys is looked up", self.pages[entries - within] + within

    def single_entries(self) -> Iterator[_Suspect]:
        """One page is left out, or K or V or both come from another. Gives the best of each kind."""
        exact = self._exact_heads(self.case)
        every_key = slice(0, self.sequence.seqlen_k)
        lse = exact.of_rows(self.row, every_key)["lse"]
        p = np.exp(exact.scores(self.row, every_key)[0][:, 0] - lse)
        q = exact.input("q", self.row)[:, 0]
        others = self._other_pages()
        other_logits = self._logits(q, others)
        other_v = self._values("v", others)
        suspects: dict[str, list[_Suspect]] = {}
        for entry in self._likely_entries(p):
            keys = self._keys(entry)
            own = self.pages[entry : entry + 1]
            weights = p[None, :, keys]
            v = self._values("v", own)[:, : len(keys)]
            other_weights = weights * np.exp((other_logits - self._logits(q, own))[..., : len(keys)])
            without = self.exact - weights @ v, 1 - weights.sum(axis=2, keepdims=True)
            place = self._entry(entry)
            for what, times in (("is missing", 0), ("is counted twice", 2)):
                left_over = self._left_over(without, times * weights, v)[0]
                suspects.setdefault(what, []).append((float(left_over), Cause(f"{place} {what}", keys)))
            for what, new_weights, new_v in (
                ("", other_weights, other_v[:, : len(keys)]),
                ("V of ", weights, other_v[:, : len(keys)]),
                ("K of ", other_weights, v),
            ):
                left_over = self._left_over(without, new_weights, new_v)
                page = describe_page(self.case.problem, int(others[left_over.argmin()]))
                text = f"{what}{page} is read in place of {place}"
                suspects.setdefault(what, []).append((float(left_over.min()), Cause(text, keys)))
        for of_one_kind in suspects.values():
            yield min(of_one_kind, key=lambda suspect: suspect[0])

    def _left_over(self, without: tuple[np.ndarray, np.ndarray], weights: np.ndarray, v: np.ndarray) -> np.ndarray:
        """For each of some pages, the error's energy once its terms join the sums of O and of P `without` them."""
        numerator, denominator = without
        return _energy(self.got - (numerator + weights @ v) / (denominator + weights.sum(axis=2, keepdims=True)))

    def _likely_entries(self, p: np.ndarray) -> list[int]:
        """The first and the last, and those whose terms point most nearly against the error."""
        error = self.got - self.exact
        size = self.paging.page_size
        p = np.pad(p, [(0, 0), (0, -p.shape[1] % size)]).reshape(len(p), -1, size).swapaxes(0, 1)
        cosines = []
        for some in spans(0, len(self.pages), max(_OTHER_KEYS // size // _MOST_HEADS, 1)):
            v = np.nan_to_num(self._values("v", self.pages[some]), posinf=0, neginf=0)
            terms = p[some] @ v - p[some].sum(axis=2, keepdims=True) * self.got
            cosines.append(np.nan_to_num(abs((terms * error).sum(axis=(1, 2))) / np.sqrt(_energy(terms))))
        likely = np.argsort(-np.concatenate(cosines), kind="stable")[:_ENTRIES_TRIED]
        return list(dict.fromkeys([*likely.tolist(), 0, len(self.pages) - 1]))

    def _other_pages(self) -> np.ndarray:
        """The pages that a kernel may have read in error, the likeliest first."""
        held = self.case.pages_to_copy
        rest = np.arange(self.paging.pages) if held is None else held
        near = [[0], self.paging.table[self.sequence.batch], self.pages + 1, self.pages - 1]
        pages = np.concatenate([*near, rest])
        _, first = np.unique(pages, return_index=True)
        pages = pages[np.sort(first)]
        return pages[self.paging.holds(pages)][: max(_OTHER_KEYS // self.paging.page_size, 1)]

    def _values(self, name: str, pages: np.ndarray) -> np.ndarray:
        """[pages, slots, columns] of K or V."""
        tensors = self.case.tensors
        return tensors[name][pages, :, self.kv_head].astype(np.float64) * tensors.get(f"{name}_descale", 1)

    def _logits(self, q: np.ndarray, pages: np.ndarray) -> np.ndarray:
        """[pages, heads, slots], without the mask and any bias, which a wrong page leaves as they are."""
        problem = self.case.problem
        s = q @ self._values("k", pages).mT * problem.softmax_scale
        return problem.softcap * np.tanh(s / problem.softcap) if problem.softcap else s
