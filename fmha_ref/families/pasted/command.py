"""What a pasted command line asks for."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from fmha_ref.families.spec import Spec
from fmha_ref.problem.placement import Place, Placement
from fmha_ref.problem.problem import Pass, Problem
from fmha_ref.problem.tensors import logical_shapes

DEFAULT_ARCH = "gfx942"
Values = Literal["normal", "uniform", "integers"]


@dataclass(frozen=True, kw_only=True)
class Pasted:
    problem: Problem
    pass_: Pass
    placement: Placement
    family: str
    options: Mapping[str, str] = field(default_factory=dict)  # of the kernel spec
    bf16_casts: Mapping[str, str] = field(default_factory=dict)  # by the start of an architecture's name
    values: Values  # the nearest of our generators to the program's own
    seed: int
    lse: bool = True  # whether the program's kernel stores LSE
    notes: tuple[str, ...] = ()

    def kernel(self, given: str | None = None) -> str:
        """The spec to run. `given` is the user's, or only an architecture: its options win, and so does its family."""
        spec = Spec.parse(given if given and ":" in given else f"{self.family}:{given or DEFAULT_ARCH}")
        if spec.family != self.family:
            return str(spec)
        casts = [cast for start, cast in self.bf16_casts.items() if spec.arch.startswith(start)]
        cast = (
            {"v3_bf16_cast" if spec.family == "aiter" else "bf16_cast": casts[0]}
            if casts and self.problem.dtype == "bf16"
            else {}
        )
        return str(replace(spec, options={**cast, **self.options, **spec.options}))


def dense_places(problem: Problem, orders: Mapping[str, str]) -> dict[str, Place]:
    """Strides for tensors stored without gaps. An order lists the letters of bshd from slowest to fastest."""
    shapes, places = logical_shapes(problem), {}
    for name, order in orders.items():
        extents = dict(zip("bshd"[-len(shapes[name]) :], shapes[name], strict=True))
        strides, step = {}, 1
        for axis in reversed(order):
            strides[axis], step = step, step * extents.get(axis, 1)
        if order != "bshd":
            places[name] = Place(strides=tuple(strides[axis] for axis in extents))
    return places
