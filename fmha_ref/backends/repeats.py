"""Runs a pass on a GPU several times, and finds what varies."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.tensors import SECOND_RUN, Tensors

MOST_REPEATS = 100_000
_ADDED_ATOMICALLY = ("dq", "dq_acc", "dsink")


@dataclass
class Repeats:
    count: int
    deterministic: bool
    outputs: Tensors = field(default_factory=dict)  # of the first run; and dq_alt, from a run in which dq differs
    varying: dict[str, int] = field(default_factory=dict)  # the elements that differ from the first run in any other

    def __post_init__(self) -> None:
        if not 1 <= self.count <= MOST_REPEATS:
            raise BadInput(f"repeat is {self.count}; give 1 to {MOST_REPEATS} runs")

    def add(self, first: Tensors, once_more: Callable[[], Tensors | None]) -> None:
        """`once_more` gives None if the device has failed."""
        first = {name: x.copy() for name, x in first.items()}
        varies = {name: np.zeros(x.shape, bool) for name, x in first.items()}
        self.outputs |= first
        for _ in range(self.count - 1):
            if (again := once_more()) is None:
                break
            differs = {name: _words(again[name]) != _words(x) for name, x in first.items()}
            for name, where in differs.items():
                varies[name] |= where
            seconds = {second: name for second, name in SECOND_RUN.items() if name in first}
            if not seconds.keys() & self.outputs.keys() and any(differs[name].any() for name in seconds.values()):
                self.outputs |= {second: again[name].copy() for second, name in seconds.items()}
        self.varying |= {name: int(where.sum()) for name, where in varies.items()}

    @property
    def unstable(self) -> tuple[str, ...]:
        """The outputs that vary although no order of atomic adds can reach them: the mark of a race."""
        allowed = () if self.deterministic else _ADDED_ATOMICALLY
        return tuple(name for name, count in self.varying.items() if count and name not in allowed)

    @property
    def notes(self) -> tuple[str, ...]:
        if self.count == 1:
            return ()
        varying = [f"{name} in {n} of {self.outputs[name].size} elements" for name, n in self.varying.items() if n]
        steady = [name for name, n in self.varying.items() if not n]
        parts = [f"{title}: {', '.join(names)}" for title, names in (("varies", varying), ("steady", steady)) if names]
        race = f"{' and '.join(self.unstable)} should never vary: look for a race, or a read of unwritten memory."
        return (f"Over {self.count} runs, {'; '.join(parts)}.", *([race] if self.unstable else []))


def _words(x: np.ndarray) -> np.ndarray:
    return x.view(f"u{x.itemsize}")
