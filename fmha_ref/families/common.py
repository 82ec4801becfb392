"""What the families' models share: the choice of a GPU's arithmetic, the usual tensors, and small helpers."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np

from fmha_ref.arith.formats import BF16, E2M1, E4M3, FP16, Format
from fmha_ref.arith.gpus import gpu_named
from fmha_ref.arith.matrix.cores import CORES, MatrixCore
from fmha_ref.arith.matrix.gemm import Gemm
from fmha_ref.arith.special import FUNCTIONS, SpecialFunctions
from fmha_ref.atomics.layout import Layout, Role
from fmha_ref.families.profile import Profile, profile_in_use
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import NotModelled
from fmha_ref.problem.problem import Problem
from fmha_ref.tiles.host import layout_of

ELEMENTS: dict[str, Format] = {"bf16": BF16, "fp16": FP16, "mxfp8": E4M3, "mxfp4": E2M1}
OWN_CAPTURES = ("sm90",)  # the repository holds recorded results of these GPUs; captures of the others are third-party


@dataclass(frozen=True)
class Arithmetic:
    """The models of a GPU's matrix instruction, and of its exp2, log2 and rcp."""

    arch: str
    core: MatrixCore
    functions: SpecialFunctions
    profile: Profile | None = None  # the user's own measurements
    probed_as: str = "matrix"  # the group of probes that tests this kernel's matrix instruction

    @classmethod
    def of(cls, spec: Spec, narrow: bool = False) -> "Arithmetic":
        """The spec's `matrix` and `functions`; or else those that fit the profile in use; or else the GPU's own.

        `narrow` is for operands of 8 bits or fewer.
        """
        gpu = gpu_named(spec.arch)
        functions = gpu.functions
        core = gpu.narrow_matrix_core if narrow else gpu.matrix_core
        assert core  # a family refuses a type that the GPU has no instruction for
        group = "matrix" if BF16.name in CORES[core].formats else "matrix_narrow"
        profile = profile_in_use()
        if profile and profile.arch == spec.arch:
            core = profile.choose(group, core)
            functions = profile.choose("functions", functions)
        return cls(
            spec.arch,
            CORES[spec.choice("matrix", CORES, core)],
            FUNCTIONS[spec.choice("functions", FUNCTIONS, functions)],
            profile,
            group,
        )

    @property
    def options(self) -> dict[str, object]:
        """The spec options that name this arithmetic."""
        return {"matrix": self.core.name, "functions": self.functions.name}

    @property
    def assumed(self) -> tuple[str, ...]:
        """The parts of the arithmetic that neither a profile nor the repository's captures confirm for this GPU."""
        if self.profile and self.profile.arch == self.arch:
            return self.profile.unconfirmed({self.probed_as: self.core.name, "functions": self.functions.name})
        parts = {
            f"the {self.core.name} matrix core": self.core.measured_on,
            "exp2, log2 and rcp": self.functions.measured_on,
        }
        names = [
            f"{part}, from {'/'.join(archs) or 'a model without captures'}"
            for part, archs in parts.items()
            if self.arch not in archs
        ]
        if not names and self.arch not in OWN_CAPTURES:
            names = ["the matrix core, exp2, log2 and rcp, from third-party captures that the repository does not hold"]
        if names and self.profile:
            names.append(f"the profile is of {self.profile.arch}, so it does not apply")
        return tuple(names)

    def gemm(self, elements: Format, order: Iterable[int] = ()) -> Gemm:
        """A product of matrices on this core. `order` permutes the reduction index within each step."""
        return Gemm(self.core, elements, tuple(order))


def refuse_others(spec: Spec, problem: Problem, modelled: Collection[str]) -> None:
    """Raise NotModelled if the problem has a feature that is not among `modelled`."""
    missing = sorted(problem.features - set(modelled))
    if missing:
        raise NotModelled(f"{spec.family}:{spec.arch} is not modelled with {' or '.join(missing)}")


def plain_layouts(problem: Problem, role: Role, **dtypes: np.dtype) -> tuple[Layout, ...]:
    """Tensors of these names and types, without gaps and with their axes in the logical order."""
    return tuple(layout_of(problem, name, dtype, role) for name, dtype in dtypes.items())


def forward_layouts(problem: Problem, element: np.dtype) -> tuple[Layout, ...]:
    """The tensors of a forward whose inputs and O have one type."""
    inputs = plain_layouts(problem, Role.INPUT, q=element, k=element, v=element, **_extras(problem, element))
    return inputs + plain_layouts(problem, Role.OUTPUT, o=element, lse=np.dtype(np.float32))


def backward_layouts(problem: Problem, element: np.dtype) -> tuple[Layout, ...]:
    """The tensors of a backward, except dq_acc, whose layout each family chooses."""
    float32 = np.dtype(np.float32)
    inputs = dict.fromkeys(("q", "k", "v", "o", "do"), element) | {"lse": float32} | _extras(problem, element)
    outputs = plain_layouts(problem, Role.OUTPUT, d=float32, dk=element, dv=element, dq=element)
    dbias = plain_layouts(problem, Role.ZEROED, dbias=element) if problem.bias else ()
    dsink = plain_layouts(problem, Role.ZEROED, dsink=float32) if problem.sink_logits else ()
    return plain_layouts(problem, Role.INPUT, **inputs) + outputs + dbias + dsink


def _extras(problem: Problem, element: np.dtype) -> dict[str, np.dtype]:
    float32 = np.dtype(np.float32)
    present = {"bias": problem.bias, "alibi_slopes": problem.alibi, "sink": problem.sink_logits}
    return {name: element if name == "bias" else float32 for name in present if present[name]}


def runs(length: int, *starts: int) -> tuple[int, ...]:
    """Runs of consecutive indices: runs(4, 0, 8) is 0-3, 8-11."""
    return tuple(start + n for start in starts for n in range(length))


def word(bits: int) -> np.float32:
    """The float32 with these bits."""
    return np.uint32(bits).view(np.float32)
