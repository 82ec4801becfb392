"""A choice of batches, heads and rows, for problems too large to run whole."""

import itertools
import json
from dataclasses import asdict, dataclass

import numpy as np

from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.lists import format_list, parse_list
from fmha_ref.problem.problem import Problem, Sequence
from fmha_ref.problem.tensors import FORWARD_OUTPUTS, KEY_SIDE, ROW_STATISTICS, head_of, row_range
from fmha_ref.problem.untouched import untouched_zeros


@dataclass(frozen=True)
class Selection:
    """The batches, query heads and rows to compute. None means all.

    Rows count from each sequence's start. They are the query rows of o and dq, and the keys of dk and dv.
    """

    batches: tuple[int, ...] | None = None
    heads: tuple[int, ...] | None = None
    rows: tuple[int, ...] | None = None

    @classmethod
    def parse(cls, batches: str | None = None, heads: str | None = None, rows: str | None = None) -> "Selection":
        """From lists such as `0,6-7`."""
        texts = {"batches": batches, "heads": heads, "rows": rows}
        return cls(*(None if text is None else parse_list(text, name) for name, text in texts.items()))

    @classmethod
    def from_json(cls, text: str) -> "Selection":
        """From the text that `to_json` writes."""
        try:
            return cls.parse(**json.loads(text))
        except (TypeError, ValueError, RecursionError) as error:
            raise BadInput(f"selection is not a JSON object of batches, heads and rows: {error}") from error

    def to_json(self) -> str:
        """As a case file stores it."""
        return json.dumps({name: format_list(items) for name, items in asdict(self).items() if items is not None})

    @property
    def whole(self) -> bool:
        """Whether everything is chosen."""
        return self == Selection()

    def within(self, stored: "Selection") -> "Selection":
        """What this chooses of a file that holds only the `stored` part."""
        common = {}
        for name, held in vars(stored).items():
            chosen = getattr(self, name)
            if chosen is None or held is None:
                common[name] = held if chosen is None else chosen
                continue
            common[name] = tuple(sorted(set(chosen) & set(held)))
            if not common[name]:
                raise BadInput(
                    f"--only-{name} chooses {format_list(chosen)}, but the file holds only {name} {format_list(held)}"
                )
        return Selection(**common)

    def check(self, problem: Problem) -> None:
        """Raise BadInput unless the problem has all that is chosen."""
        limits = (problem.batch, problem.heads, max(problem.max_seqlen_q, problem.max_seqlen_k))
        for (name, items), limit in zip(vars(self).items(), limits, strict=True):
            if items is not None and not (items and 0 <= min(items) <= max(items) < limit):
                raise BadInput(f"the chosen {name} are {format_list(items)}; this problem has 0 to {limit - 1}")

    def chosen_sequences(self, problem: Problem) -> list[Sequence]:
        """In the problem's order."""
        batches = set(range(problem.batch) if self.batches is None else self.batches)
        return [sequence for sequence in problem.sequences if sequence.batch in batches]

    def chosen_heads(self, problem: Problem) -> list[int]:
        """The query heads, sorted."""
        return sorted(self.heads or range(problem.heads))

    def slices(self, problem: Problem) -> list[tuple[Sequence, int]]:
        """Each chosen (sequence, query head)."""
        return list(itertools.product(self.chosen_sequences(problem), self.chosen_heads(problem)))

    def covered(self, problem: Problem, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """Which elements of an output are defined and chosen. A sum over heads counts only if all its terms are.

        The result broadcasts to `shape`. Gaps between sequences, and skipped sequences, belong to no output.
        """
        if name in ("dbias", "dsink"):
            return np.array(True) if self.whole else self._covered_sums(problem, name, shape)
        if self.whole and not problem.features & {"padded_varlen", "min_seqlen_q"}:
            return np.array(True)
        mask = untouched_zeros(shape if name in ROW_STATISTICS else (*shape[:-1], 1), bool)
        by_head = mask if name in ROW_STATISTICS else mask[..., 0].swapaxes(-1, -2)  # [batch, head, row]
        chosen = np.zeros(problem.heads, bool)
        chosen[self.chosen_heads(problem)] = True
        if name in KEY_SIDE:
            chosen = chosen.reshape(-1, problem.group).all(axis=1).repeat(problem.group)
        heads = np.flatnonzero(chosen) * by_head.shape[-2] // problem.heads
        rows = np.array(self.rows or (), int)
        for sequence in self.chosen_sequences(problem):
            if name in FORWARD_OUTPUTS and problem.min_seqlen_q and sequence.seqlen_q <= problem.min_seqlen_q:
                continue
            part = (by_head if problem.varlen else by_head[sequence.batch])[:, row_range(problem, name, sequence)]
            if self.rows is None:
                part[heads] = True
            else:
                part[np.ix_(heads, rows[rows < part.shape[1]])] = True
        return mask

    def _covered_sums(self, problem: Problem, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """dsink sums over every batch entry and row, and dbias over the axes along which the bias is broadcast."""
        chosen = {(sequence.batch, head) for sequence, head in self.slices(problem)}
        if name == "dsink":
            heads = [all((batch, head) in chosen for batch in range(problem.batch)) for head in range(problem.heads)]
            return np.array(heads) & (self.rows is None)
        mask = np.ones((*shape[:-1], 1), bool)
        for sequence, head in Selection().slices(problem):
            part = head_of(problem, name, mask, sequence, head)
            if (sequence.batch, head) not in chosen:
                part[:] = False
            elif self.rows is not None:
                part[~np.isin(np.arange(len(part)), self.rows)] = False
        return mask
