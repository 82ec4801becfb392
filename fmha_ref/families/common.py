"""What the families' models share: the choice of a GPU's arithmetic, the usual tensors, and small helpers."""

from collections.abc import Callable, Collection

import numpy as np

from fmha_ref.arith.formats import BF16, E2M1, E4M3, FP16, FP32, Format
from fmha_ref.arith.gpus import gpu_named
from fmha_ref.arith.matrix.cores import CORES
from fmha_ref.arith.matrix.gemm import Gemm
from fmha_ref.arith.special import FUNCTIONS
from fmha_ref.atomics.layout import Layout, Role
from fmha_ref.families.profile import profile_in_use
from fmha_ref.families.spec import Spec
from fmha_ref.mx.p_cast import CastCounts
from fmha_ref.problem.errors import NoKernel, NotModelled
from fmha_ref.problem.pools import pool_names
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import SCALES, input_names
from fmha_ref.tiles.host import layout_of
from fmha_ref.tiles.pool import TABLE, table_layout
from fmha_ref.tiles.softmax import CastNarrowP

ELEMENTS: dict[str, Format] = {"bf16": BF16, "fp16": FP16, "mxfp8": E4M3, "mxfp4": E2M1}
OWN_CAPTURES = ("sm90",)  # the repository holds recorded results of these GPUs; captures of the others are third-party

# What float64 attention and CK Tile can both do. A new feature does not go here, or every family would take it unasked:
# one that gains it writes `(*USUAL_FEATURES, "name")`.
USUAL_FEATURES = (
    *("varlen", "padded_varlen", "unequal_hdims", "min_seqlen_q", "window", "sink_tokens", "sink_logits"),
    *("bias", "alibi", "softcap", "dropout"),
)
PAGED_FEATURES = ("paged_kv", "mla")


class Arithmetic:
    """The models of a GPU's matrix instruction for one type of inputs, and of its exp2, log2 and rcp.

    They are the spec's `matrix` and `functions`; or else those that fit the profile in use; or else the GPU's own.
    """

    def __init__(self, spec: Spec, dtype: str) -> None:
        self.gpu = gpu_named(spec.arch)
        self.elements = ELEMENTS.get(dtype, self.gpu.fp8)  # of Q, K and V
        functions = self.gpu.functions
        core = self.gpu.matrix_core if self.elements.bits == 16 else self.gpu.narrow_matrix_core
        if core is None:
            raise NoKernel(f"{spec.arch} has no matrix instruction for {dtype}")
        self._probed_as = "matrix" if BF16.name in CORES[core].formats else "matrix_narrow"
        self._profile = profile_in_use()
        if self._profile and self._profile.arch == spec.arch:
            core = self._profile.choose(self._probed_as, core)
            functions = self._profile.choose("functions", functions)
        self.core = CORES[spec.choice("matrix", CORES, core)]
        self.functions = FUNCTIONS[spec.choice("functions", FUNCTIONS, functions)]

    @property
    def options(self) -> dict[str, object]:
        """The spec options that name this arithmetic."""
        return {"matrix": self.core.name, "functions": self.functions.name}

    @property
    def assumed(self) -> tuple[str, ...]:
        """The parts of the arithmetic that neither a profile nor the repository's captures confirm for this GPU."""
        if self._profile and self._profile.arch == self.gpu.name:
            return self._profile.unconfirmed({self._probed_as: self.core.name, "functions": self.functions.name})
        parts = {
            f"the {self.core.name} matrix core": self.core.measured_on,
            "exp2, log2 and rcp": self.functions.measured_on,
        }
        names = [
            f"{part}, from {'/'.join(archs) or 'a model without captures'}"
            for part, archs in parts.items()
            if self.gpu.name not in archs
        ]
        if not names and self.gpu.name not in OWN_CAPTURES:
            names = ["the matrix core, exp2, log2 and rcp, from third-party captures that the repository does not hold"]
        if names and self._profile:
            names.append(f"the profile is of {self._profile.arch}, so it does not apply")
        return tuple(names)

    def gemm(self, order: tuple[int, ...] = ()) -> Gemm:
        """A product of matrices on this core. `order` permutes the reduction index within each step."""
        return Gemm(self.core, self.elements, order)


def refuse_others(spec: Spec, problem: Problem, modelled: Collection[str]) -> None:
    """Raise NotModelled if the problem has a feature that is not among `modelled`."""
    missing = sorted(problem.features - set(modelled))
    if missing:
        raise NotModelled(f"{spec.family}:{spec.arch} is not modelled with {' or '.join(missing)}")


def plain_layouts(problem: Problem, role: Role, **formats: Format) -> tuple[Layout, ...]:
    """Tensors of these names and formats, without gaps and with their axes in the logical order."""
    return tuple(layout_of(problem, name, each.dtype, role) for name, each in formats.items())


def forward_layouts(problem: Problem, elements: Format, table: str = TABLE) -> tuple[Layout, ...]:
    """The tensors of a forward. With fp8 inputs, O is bf16. `table` is the form of any table of pages."""
    names = ("q", *(pool_names(problem) or ("k", "v")))
    inputs = plain_layouts(problem, Role.INPUT, **dict.fromkeys(names, elements)) + optional_inputs(problem, elements)
    if problem.paging:
        inputs += (table_layout(problem, table),)
    return inputs + plain_layouts(problem, Role.OUTPUT, o=elements if elements.bits == 16 else BF16, lse=FP32)


def backward_layouts(problem: Problem, elements: Format) -> tuple[Layout, ...]:
    """The tensors of a backward, except dq_acc, whose layout each family chooses."""
    inputs = plain_layouts(problem, Role.INPUT, **dict.fromkeys(("q", "k", "v", "o", "do"), elements), lse=FP32)
    outputs = plain_layouts(problem, Role.OUTPUT, d=FP32, dk=elements, dv=elements, dq=elements)
    dbias = plain_layouts(problem, Role.ZEROED, dbias=elements) if problem.bias else ()
    dsink = plain_layouts(problem, Role.ZEROED, dsink=FP32) if problem.sink_logits else ()
    return inputs + optional_inputs(problem, elements) + outputs + dbias + dsink


def optional_inputs(problem: Problem, elements: Format) -> tuple[Layout, ...]:
    """The problem's descales, bias, slopes and sink logits. All are float32, except a bias beside 16-bit inputs."""
    formats = {name: FP32 for name in input_names(problem, "forward") if name not in ("q", "k", "v", *SCALES)}
    if problem.bias and elements.bits == 16:
        formats["bias"] = elements
    return plain_layouts(problem, Role.INPUT, **formats)


def without_block_scales(cast: Callable[[np.ndarray, int], tuple[np.ndarray, CastCounts]]) -> CastNarrowP:
    """The cast of P to fp8, from a function of a tile and its real rows that gives the values and what was lost."""

    def cast_tile(p: np.ndarray, rows: int) -> tuple[np.ndarray, None, CastCounts]:
        values, lost = cast(p, rows)
        return values, None, lost

    return CastNarrowP(cast_tile)


def runs(length: int, *starts: int) -> tuple[int, ...]:
    """Runs of consecutive indices: runs(4, 0, 8) is 0-3, 8-11."""
    return tuple(start + n for start in starts for n in range(length))
