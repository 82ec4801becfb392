"""What a pasted command line asks for, and the helpers that the families' readers share."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from fmha_ref.families.spec import Spec
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.problem import Pass, Problem

DEFAULT_ARCH = "gfx942"
Values = Literal["normal", "uniform", "integers"]


@dataclass(frozen=True)
class PastedSpec:
    """The kernel that a program runs, as far as its command line tells. The line names no architecture."""

    family: str
    options: Mapping[str, str] = field(default_factory=dict)
    bf16_casts: Mapping[str, str] = field(default_factory=dict)  # by a prefix of the architecture's name
    cast_option: str = "bf16_cast"  # the family's name for that cast


@dataclass(frozen=True, kw_only=True)
class Pasted:
    """The problem and the kernel of one command line."""

    problem: Problem
    pass_: Pass
    placement: Placement
    spec: PastedSpec
    values: Values  # the nearest of our generators to the program's own
    seed: int
    notes: tuple[str, ...] = ()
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


def mt19937(seed: int) -> Iterator[int]:
    """The words of `std::mt19937(seed)`, which is torch's CPU generator too. numpy keeps this stream frozen."""
    state = np.random.RandomState(seed)
    while True:
        yield from state.randint(0, 2**32, 624, dtype=np.uint32).tolist()
