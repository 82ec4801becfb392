"""What the two backends for a real GPU share: completing a spec from the device, and finding what varies in repeats."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import BadInput, Unavailable
from fmha_ref.problem.tensors import SECOND_RUN, Tensors

MOST_REPEATS = 100_000
_ADDED_ATOMICALLY = ("dq", "dq_acc", "dsink")


def spec_for_device(spec: Spec, name: str, arch: str, compute_units: int) -> Spec:
    """The spec with the device's compute units, unless it states its own. It must be for this architecture."""
    if spec.arch != arch:
        raise Unavailable(f"the kernel spec names {spec.arch}, but this GPU is a {arch} ({name})")
    return spec if "compute_units" in spec.options else spec.with_options(compute_units=compute_units)


@dataclass
class Repeats:
    """Runs each pass `count` times, keeps the first outputs, and counts the elements that vary."""

    count: int
    deterministic: bool
    outputs: Tensors = field(default_factory=dict)  # of the first run; and dq_alt, from a run in which dq differs
    varying: dict[str, int] = field(default_factory=dict)  # the elements that differ from the first run in any other

    def __post_init__(self) -> None:
        if not 1 <= self.count <= MOST_REPEATS:
            raise BadInput(f"repeat is {self.count}; give 1 to {MOST_REPEATS} runs")

    def add(self, first: Tensors, once_more: Callable[[], Tensors | None]) -> None:
        """Take the first outputs of a pass, and run it again. `once_more` returns None if the device has failed."""
        first = {name: x.copy() for name, x in first.items()}
        self.outputs |= first
        varies = {name: np.zeros(x.shape, bool) for name, x in first.items()}
        second_names = {second: name for second, name in SECOND_RUN.items() if name in first}
        for _ in range(self.count - 1):
            again = once_more()
            if again is None:
                break
            for name, x in first.items():
                varies[name] |= _bits(again[name]) != _bits(x)
            if self.outputs.keys().isdisjoint(second_names) and any(varies[n].any() for n in second_names.values()):
                self.outputs |= {second: again[name].copy() for second, name in second_names.items()}
        self.varying |= {name: int(where.sum()) for name, where in varies.items()}

    @property
    def unstable(self) -> tuple[str, ...]:
        """The outputs that vary although no atomic adds to them. That points to a race."""
        allowed = () if self.deterministic else _ADDED_ATOMICALLY
        return tuple(name for name, count in self.varying.items() if count and name not in allowed)

    @property
    def notes(self) -> list[str]:
        """What varied and what did not, in words."""
        if self.count == 1:
            return []
        varying = [f"{name} in {n} of {self.outputs[name].size} elements" for name, n in self.varying.items() if n]
        steady = [name for name, n in self.varying.items() if not n]
        parts = [f"{title}: {', '.join(names)}" for title, names in (("varies", varying), ("steady", steady)) if names]
        notes = [f"Over {self.count} runs, {'; '.join(parts)}."]
        if self.unstable:
            names = " and ".join(self.unstable)
            notes.append(f"{names} should never vary: look for a race, or a read of unwritten memory.")
        return notes


def _bits(x: np.ndarray) -> np.ndarray:
    return x.view(f"u{x.itemsize}")
