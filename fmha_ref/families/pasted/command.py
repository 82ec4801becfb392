"""What a pasted command line asks for."""

from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol

from fmha_ref.families.spec import Spec
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.problem import Pass, Problem, Sequence
from fmha_ref.problem.selection import Selection
from fmha_ref.problem.tensors import Tensors

DEFAULT_ARCH = "gfx942"
Values = Literal["normal", "uniform", "integers"]


@dataclass(frozen=True)
class PastedSpec:
    """The kernel that a program runs, as far as its command line tells. The line names no architecture."""

    family: str
    options: Mapping[str, str] = field(default_factory=dict)
    bf16_casts: Mapping[str, str] = field(default_factory=dict)  # by a prefix of the architecture's name
    cast_option: str = "bf16_cast"  # the family's name for that cast


class RunnerInputs(Hashable, Protocol):
    """The very inputs that one build of a program gives its kernel. Builds that do not differ in them are equal."""

    @property
    def description(self) -> str:
        """Whose inputs they are, for a note and for a file's provenance."""

    @property
    def notes(self) -> tuple[str, ...]:
        """What they assume about the build."""

    def draw(self, pass_: Pass, selection: Selection, drawn_rows: Tensors | None = None) -> Tensors:
        """The inputs of a pass. A backward's `o` and `lse` are those of the selected heads. See `Case.drawn_rows`."""

    def reference(self, inputs: Tensors, sequence: Sequence, head: int, rows: Collection[int] | None = None) -> Tensors:
        """What the program compares one query head's outputs with, at least in these rows."""


@dataclass(frozen=True, kw_only=True)
class Pasted:
    """The problem, the inputs and the kernel of one command line."""

    problem: Problem
    pass_: Pass
    placement: Placement
    spec: PastedSpec
    # The inputs of the build that has this kernel. Raises NotModelled, with the reason, if they cannot be had.
    inputs: Callable[[Spec, Problem], RunnerInputs] = field(compare=False)
    values: Values  # the nearest of our generators, for that case
    seed: int
    notes: tuple[str, ...] = ()
    # Why the program's reference is not that of `inputs`, if it is not.
    unknown_reference: str = field(default="", compare=False)
    program: str = field(default="", compare=False)  # its name in the line
    # If the program's forward stores no LSE: turns a spec into that of the instance without LSE.
    without_lse: Callable[[Spec], Spec] | None = None

    def kernel(self, given: str | None = None, with_lse: bool = True) -> str:
        """The spec to run. `given` is the user's spec or architecture, whose family and options override the line's.

        With `with_lse` the forward stores LSE even if the program's does not.
        """
        spec = Spec.parse(given if given and ":" in given else f"{self.spec.family}:{given or DEFAULT_ARCH}")
        if spec.family == self.spec.family:
            casts = [cast for prefix, cast in self.spec.bf16_casts.items() if spec.arch.startswith(prefix)]
            cast = {self.spec.cast_option: casts[0]} if casts and self.problem.dtype == "bf16" else {}
            spec = replace(spec, options={**cast, **self.spec.options, **spec.options})
        if self.without_lse and not with_lse:
            spec = self.without_lse(spec)
        return str(spec)
