"""The one interface of all backends, and the table of them."""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Protocol

import numpy as np

from fmha_ref.arith.from_float64 import round_once
from fmha_ref.atomics.report import MemoryReport
from fmha_ref.families.alterations import ALTERATIONS, is_altered
from fmha_ref.families.evidence import Evidence
from fmha_ref.families.kernel import Defect, Kernel
from fmha_ref.families.plans.sources import Sources
from fmha_ref.families.plans.stages import FromCheckout
from fmha_ref.families.registry import DEFAULT_FAMILY, DESCRIBED_FAMILY, family_of, resolve, with_call
from fmha_ref.families.spec import Spec
from fmha_ref.gpu.emulator.settings import EmulatorSettings
from fmha_ref.mx.p_cast import CastCounts
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import BadInput, FmhaError, NoKernel
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.problem import Pass, Problem
from fmha_ref.problem.selection import Selection
from fmha_ref.problem.sparse import sparse_copy
from fmha_ref.problem.tensors import Tensors

DEVICES = ("cpu", "cuda")  # torch calls an AMD GPU cuda too
DEVICE_FAILURES = ("gpu_fault", "gpu_hang")  # faults after which no output was read back
RUN_OBJECTS = ("emulator", "hip")  # the backends that take sources, and load code objects themselves
# Each is a module with `run(case, settings) -> Run`, imported on first use.
BACKENDS = {
    "model": "fmha_ref.backends.model",
    "float64": "fmha_ref.backends.float64",
    "emulator": "fmha_ref.backends.emulator",
    "hip": "fmha_ref.backends.hip",
    "torch": "fmha_ref.backends.torch_gpu",
}


@dataclass(frozen=True)
class Settings:
    """How to run. None of this changes a bit of a model's result."""

    threads: int | None = None
    device: str = "cpu"  # which of `DEVICES` computes the model
    progress: Callable[[float], None] | None = None  # given the share that is done; may be called from any thread
    sources: Sources = field(default_factory=Sources)  # where real code objects come from
    emulator: EmulatorSettings = field(default_factory=EmulatorSettings)
    workgroup: tuple[int, int, int] | None = None  # (tile, head, batch): the emulator runs this one of the main kernel
    repeat: int = 1  # runs on a GPU, to show what varies
    library: str | None = None  # which of `TORCH_LIBRARIES` the torch backend calls

    def __post_init__(self) -> None:
        object.__setattr__(self, "device", str(self.device))  # a torch.device gives its name
        if self.device not in DEVICES:
            raise BadInput(f"there is no device {self.device!r}; use {' or '.join(DEVICES)}")


@dataclass(frozen=True, kw_only=True)
class Run:
    """What a backend gives for a case."""

    case: Case
    backend: str
    outputs: Tensors = field(repr=False)  # logical; also any bystander, as the run left it
    per_head: Tensors = field(default_factory=dict, repr=False)  # dk and dv before the host's sum, if the case has them
    kernel: Kernel | None  # None for float64
    produced_by: str = "model"  # or emulated, or hardware: a case file's `evidence`
    audit: Callable[[], MemoryReport] | None = field(default=None, repr=False)  # None if addresses cannot be seen
    objects: tuple[str, ...] = ()  # the SHA-256 of each code object that ran
    p_cast: CastCounts | None = None  # what the cast of an 8-bit or 4-bit P flushed, saturated or made NaN
    unstable: tuple[str, ...] = ()  # outputs that vary from run to run, though no atomic adds to them
    notes: tuple[str, ...] = ()

    @property
    def evidence(self) -> Evidence | None:
        """How far the kernel's model can be trusted, if it has one."""
        return self.kernel.evidence if self.kernel and not self.kernel.unmodelled else None

    @cached_property
    def defects(self) -> tuple[Defect, ...]:
        """The kernel's known defects that change this run's result."""
        listed = self.kernel.defects if self.kernel else ()
        tensors = {**self.case.existing_inputs, **self.outputs} if listed else {}
        return tuple(defect for defect in listed if defect.shows_in is None or defect.shows_in(tensors))

    @cached_property
    def memory(self) -> MemoryReport | None:
        """The memory report, which is made on first use. None if the backend cannot see addresses."""
        return self.audit() if self.audit else None

    def recording(self, title: str = "the kernel") -> Case:
        """`to_case`, for storing. After a fault or a hang on a GPU there is nothing to store."""
        report = self.memory if self.produced_by == "hardware" else None
        for fault in report.faults if report else ():
            if fault.kind in DEVICE_FAILURES:
                raise FmhaError(f"{title} gave no outputs, so nothing was written.\n{fault}")
        return self.to_case()

    def to_case(self) -> Case:
        """The inputs and every output, with the resolved spec: what a golden holds."""
        case = self.case
        spec = str(self.kernel) if self.kernel else case.kernel
        bystanders = {name: x for name, x in case.tensors.items() if name in self.outputs and name not in case.outputs}
        tensors = {**case.inputs, **rounded(case, self.outputs), **bystanders}
        provenance = {key: text for key, text in case.provenance.items() if key != "model_evidence"}
        provenance["backend"] = self.backend
        if case.drawn_rows:
            provenance["inputs_held"] = "only the rows that the selection reads; the others are zero"
        if self.evidence:
            provenance["model_evidence"] = str(self.evidence)
        return replace(case, tensors=tensors, kernel=spec, evidence=self.produced_by, provenance=provenance, digits={})


def rounded(case: Case, outputs: Tensors) -> Tensors:
    """float64 outputs in the types that a kernel would store."""
    element = case.tensors["q"].dtype
    wide = [name for name in outputs if name in ("lse", "d", "dsink") or element.itemsize == 1]
    found = dict(outputs)
    for name, x in outputs.items():
        if x.dtype == np.float64:
            convert = partial(round_once, dtype=np.float32 if name in wide else element)
            rows = case.rows_held(name, x)
            found[name] = convert(x) if rows is None else sparse_copy(name, x, rows, convert)
    return found


@dataclass(frozen=True, match_args=False)  # so that frozen records fit this protocol
class CaseLike(Protocol):
    """What is to run: a `Case`, or a recipe whose inputs have not been made yet."""

    kernel: str | None
    problem: Problem
    pass_: Pass
    placement: Placement
    selection: Selection
    call: Mapping[str, int]
    drawn_rows: Tensors


def spec_of(case: CaseLike) -> str:
    """The case's spec, with the options that its stored arguments stand for."""
    if case.kernel is None:
        raise BadInput(f"no kernel is named; give --kernel (in Python, kernel=) a spec such as {DEFAULT_FAMILY}:gfx942")
    return str(with_call(Spec.parse(case.kernel), case.call)) if case.call else case.kernel


def lse_unit(case: CaseLike) -> float:
    """What the case's LSE is multiplied by to give it in base e. Only a described kernel can store another base."""
    if not (case.kernel or "").lower().startswith(f"{DESCRIBED_FAMILY}:"):
        return 1.0
    return next(iter(kernel_of(case).passes.values())).pipeline.lse_unit


def with_checkout(spec: Spec, problem: Problem, sources: Sources | None) -> tuple[Spec, FromCheckout]:
    """The spec with the options that a checkout among the sources settles, and those options with their notes."""
    plans = family_of(spec).plans
    found = plans.from_checkout(spec, problem, sources) if plans and sources else FromCheckout({})
    if sources and sources.has_checkout and not found.options and "version" not in spec.options:
        raise BadInput(f"{spec} does not take its release from this kind of checkout; state version=")
    return spec.with_options(**found.options), found


def kernel_of(case: CaseLike, sources: Sources | None = None) -> Kernel:
    """Resolve the model that a case names, or with `sources` the real kernel, which may lack a model.

    A checkout among the sources settles what the spec leaves out.
    """
    spec, found = with_checkout(Spec.parse(spec_of(case)), case.problem, sources)
    plans = family_of(spec).plans
    try:
        kernel = resolve(spec, case.problem, case.pass_, case.placement, sources=sources)
    except NoKernel as error:
        # The error may name a release that the user never gave.
        raise NoKernel("\n".join([str(error), *found.notes])) from error
    passes = dict(kernel.passes)
    for direction, pass_kernel in kernel.passes.items():
        if plans and sources and (others := tuple(plans.other_objects(pass_kernel.instance, sources))):
            # No recording is evidence for another object.
            passes[direction] = pass_kernel._replace(fingerprint=None, notes=(*others, *pass_kernel.notes))
    added = tuple(f"{name}=" for name in found.options)  # The user did not ask for these, so they need no note.
    option_notes = (note for note in kernel.option_notes if not note.startswith(added))
    return replace(kernel, passes=passes, option_notes=(*found.notes, *option_notes))


def check_backend(backend: str, settings: Settings) -> None:
    """Refuse a backend that does not exist, or that would ignore one of the settings."""
    if backend not in BACKENDS:
        raise BadInput(f"there is no backend {backend!r}; use one of {', '.join(BACKENDS)}")
    if settings.repeat != 1 and backend not in ("hip", "torch"):
        raise BadInput(f"the {backend} backend always gives the same result; --repeat is for hip and torch")
    if settings.device != "cpu" and backend != "model":
        raise BadInput(f"--device {settings.device} computes the model; it is not for the {backend} backend")
    if settings.library and backend != "torch":
        raise BadInput(f"--library is for the torch backend, not for {backend}")


def check_sees_addresses(backend: str) -> None:
    """Refuse a backend that gives no memory report."""
    if backend in ("float64", "torch"):
        raise BadInput(f"the {backend} backend cannot see addresses; use model, emulator or hip")


def run(case: Case, backend: str = "model", settings: Settings | None = None) -> Run:
    """Run the case's pass on its inputs. Outputs that it already holds play no part."""
    settings = settings or Settings()
    check_backend(backend, settings)
    if backend not in ("model", "float64") and case.kernel and is_altered(Spec.parse(case.kernel)):
        raise BadInput(f"{' and '.join(ALTERATIONS)} alter the model only; the {backend} backend runs real kernels")
    return importlib.import_module(BACKENDS[backend]).run(case, settings)
