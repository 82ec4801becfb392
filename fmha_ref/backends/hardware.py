"""What the two backends for a real GPU share: completing a spec from the device, and finding what varies in repeats."""

from collections.abc import Callable

import numpy as np

from fmha_ref.backends.interface import Run
from fmha_ref.families.kernel import Kernel
from fmha_ref.families.registry import family_named
from fmha_ref.families.spec import Spec
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import BadInput, Unavailable
from fmha_ref.problem.tensors import SECOND_RUN, Tensors

MOST_REPEATS = 100_000
_ADDED_ATOMICALLY = ("dq", "dq_acc", "dsink")


def spec_for_device(spec: Spec, name: str, arch: str, compute_units: int) -> Spec:
    """The spec with the device's compute units, unless it states its own. It must be for this architecture."""
    if spec.arch != arch:
        raise Unavailable(f"the kernel spec names {spec.arch}, but this GPU is a {arch} ({name})")
    return spec if "compute_units" in spec.options else spec.with_options(compute_units=compute_units)


def with_pci_id(spec: Spec, pci_id: int | None) -> Spec:
    """The spec with the device's PCI id, where that picks kernels and the spec does not state one."""
    picks_kernels = spec.arch == "gfx942" and "pci_id" in family_named(spec.family).options
    if pci_id is None or not picks_kernels or "pci_id" in spec.options:
        return spec
    return spec.with_options(pci_id=hex(pci_id))


class Repeats:
    """Runs each pass `count` times, keeps the first outputs, and counts the elements that vary."""

    def __init__(self, count: int) -> None:
        if not 1 <= count <= MOST_REPEATS:
            raise BadInput(f"repeat is {count}; give 1 to {MOST_REPEATS} runs")
        self.count = count
        self.outputs: Tensors = {}  # of the first run; and dq_alt, from a run in which dq differs
        self.varying: dict[str, int] = {}  # the elements that differ from the first run in any other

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

    def result(self, case: Case, backend: str, kernel: Kernel, notes: list[str]) -> Run:
        """The first outputs, with notes on what varied. An output that no atomic adds to varies only by a race."""
        allowed = () if case.problem.deterministic else _ADDED_ATOMICALLY
        unstable = tuple(name for name, count in self.varying.items() if count and name not in allowed)
        if self.count > 1:
            notes = [*notes, self._summary()]
        if unstable:
            notes.append(f"{' and '.join(unstable)} should never vary: look for a race, or a read of unwritten memory.")
        return Run(
            case=case,
            backend=backend,
            outputs=self.outputs,
            kernel=kernel,
            produced_by="hardware",
            unstable=unstable,
            notes=tuple(notes),
        )

    def _summary(self) -> str:
        varying = [f"{name} in {n} of {self.outputs[name].size} elements" for name, n in self.varying.items() if n]
        steady = [name for name, n in self.varying.items() if not n]
        parts = [f"{title}: {', '.join(names)}" for title, names in (("varies", varying), ("steady", steady)) if names]
        return f"Over {self.count} runs, {'; '.join(parts)}."


def _bits(x: np.ndarray) -> np.ndarray:
    return x.view(f"u{x.itemsize}")
