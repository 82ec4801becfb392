"""One reproduction, and what running it shows. Only the cause is written by hand: every finding comes from the runs."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from fmha_ref.atomics.report import describe_value
from fmha_ref.backends.interface import Run, Settings, run
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import NoKernel
from fmha_ref.problem.generate import make_problem
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.problem import Pass
from fmha_ref.verify.bits import differs, is_nan
from fmha_ref.verify.faults import with_known
from fmha_ref.workflows.recipe import Recipe

MOST_FAULTS = 3  # shown in full


@dataclass(frozen=True)
class Repro:
    """One bug of the gallery."""

    name: str
    title: str
    source: str  # the upstream report or fix, or how the fault is known
    cause: str
    cases: Callable[[], tuple[Case, Case]]  # faulty, fixed
    backend: str = "model"
    waves: Literal["lockstep", "to_barrier"] = "lockstep"  # on the emulator

    def run(self) -> "ReproResult":
        """Run the faulty case, which may have no kernel at all, and the fixed one."""
        settings = Settings()
        settings = replace(settings, emulator=replace(settings.emulator, waves=self.waves))
        faulty, fixed = self.cases()
        try:
            faulty_run: Run | NoKernel = run(faulty, self.backend, settings)
        except NoKernel as refusal:
            faulty_run = refusal
        return ReproResult(self, (faulty, fixed), faulty_run, run(fixed, self.backend, settings))


@dataclass(frozen=True)
class ReproResult:
    """Both runs of a reproduction. Its `str` is the report."""

    repro: Repro
    cases: tuple[Case, Case]
    faulty: Run | NoKernel
    fixed: Run

    @property
    def differences(self) -> dict[str, np.ndarray]:
        """For each tensor that the two runs leave different, the mask of those elements."""
        if isinstance(self.faulty, NoKernel):
            return {}
        masks = {}
        for name, x in self.faulty.outputs.items():
            y = self.fixed.outputs.get(name)
            if y is not None and y.shape == x.shape:
                masks[name] = differs(x, y.astype(x.dtype, copy=False))
        return {name: mask for name, mask in masks.items() if mask.any()}

    def to_case(self, fixed: bool = False) -> Case:
        """A case that replays one side: with its outputs, if it has a kernel."""
        result = self.fixed if fixed else self.faulty
        return self.cases[0] if isinstance(result, NoKernel) else result.to_case()

    def __str__(self) -> str:
        lines = [f"{self.repro.name}: {self.repro.title}", f"  {self.repro.source}", f"  {self.repro.cause}"]
        if self.repro.backend == "emulator":
            lines.append(f"  Both sides are real machine code: --backend emulator --waves {self.repro.waves}")
        for label, case, result in zip(("faulty", "fixed"), self.cases, (self.faulty, self.fixed), strict=True):
            lines += ["", f"{label}: {case.kernel}", *(f"  {line}" for line in _findings(result))]
        if not isinstance(self.faulty, NoKernel):
            lines += ["", "outputs:", *(f"  {line}" for line in self._changes(self.faulty))]
        return "\n".join(lines)

    def _changes(self, faulty: Run) -> Iterator[str]:
        if not self.differences:
            yield "every bit is the same, so no comparison of values can see this"
        for name, mask in self.differences.items():
            x = faulty.outputs[name]
            y = self.fixed.outputs[name]
            nans = int((is_nan(x) & mask).sum())
            of_them = f", {nans} of them NaN" if nans else ""
            with np.errstate(invalid="ignore"):
                gaps = np.nan_to_num(abs(x.astype(np.float64) - y.astype(np.float64)), nan=np.inf, posinf=np.inf)
            at = np.unravel_index(np.where(mask, gaps, -1).argmax(), x.shape)
            yield (
                f"{name}: {int(mask.sum())} of {x.size} elements differ{of_them}; at "
                f"{[int(n) for n in at]}, {describe_value(x[at])} in place of {describe_value(y[at])}"
            )


def _findings(result: Run | NoKernel) -> Iterator[str]:
    if isinstance(result, NoKernel):
        yield f"no kernel: {result}"
        return
    if result.backend == "emulator" and result.kernel:
        yield from result.kernel.instances.values()
    else:
        yield str(result.evidence)
    yield from (f"known defect: {defect}" for defect in result.defects)
    if result.p_cast is not None:
        yield f"the cast of P: {result.p_cast}"
    report = result.memory
    if report and result.kernel and result.backend == "emulator":
        report = with_known(report, result.kernel, (), result.case.placement, result.case.existing_inputs, result)
    if report:
        writes_first = sorted(report.faults, key=lambda fault: fault.kind.endswith("read"))
        for fault in writes_first[:MOST_FAULTS]:
            yield from str(fault).splitlines()
        yield from (str(fault).splitlines()[0] for fault in writes_first[MOST_FAULTS:])
        if not report.faults:
            dropped = report.count("dropped")
            yield "no stray access" + (f"; a buffer bound dropped {dropped} stores and atomics" if dropped else "")


def seeded(kernel: str, pass_: Pass, memory: Mapping[str, object] | None = None, **problem: Any) -> Case:
    """A case with random inputs. `memory` is a placement, and `problem` is as for `make_problem`."""
    return Recipe(make_problem(**problem), pass_, kernel, placement=Placement.parse(memory or {})).case()


def filled(case: Case, **values: float | np.ndarray) -> Case:
    """The case with each named tensor set to a constant, or to anything that broadcasts."""
    tensors = dict(case.tensors)
    for name, value in values.items():
        old = tensors[name]
        tensors[name] = np.broadcast_to(np.asarray(value, np.float32), old.shape).astype(old.dtype)
    return replace(case, tensors=tensors)


def under(case: Case, fixed_kernel: str) -> tuple[Case, Case]:
    """The case, and the same under another kernel."""
    return case, replace(case, kernel=fixed_kernel)


def and_contiguous(case: Case) -> tuple[Case, Case]:
    """The case, and the same with every tensor contiguous and of its full size."""
    return case, replace(case, placement=Placement())
