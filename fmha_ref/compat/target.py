"""Which GPU and build the drop-ins model."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal

from fmha_ref.api.result import Result
from fmha_ref.families.registry import whole_spec
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import BadInput

VARIABLE = "FMHA_REF_KERNEL"
DEFAULT_ARCH = "gfx942"


@dataclass(frozen=True)
class Target:
    """The arguments of the innermost `modelling` block."""

    kernel: str | None = None
    rng_state: tuple[int, int] | None = None
    calls: list[Result] | None = None
    accepts_faulty: bool = False

    @property
    def text(self) -> str:
        """The architecture or the spec, as the user gave it."""
        return (self.kernel or os.environ.get(VARIABLE) or DEFAULT_ARCH).strip()

    def spec(self, family: str | None = None) -> Spec:
        """The kernel to model. If the user named only an architecture, it is of this family or else of the usual."""
        return whole_spec(self.text, family) if family else whole_spec(self.text)


_TARGET = ContextVar("fmha_ref.compat.target", default=Target())  # noqa: B039


def current() -> Target:
    """The target of a call that is made now."""
    return _TARGET.get()


@contextmanager
def targeting(target: Target) -> Iterator[None]:
    """The calls inside the block have this target."""
    token = _TARGET.set(target)
    try:
        yield
    finally:
        _TARGET.reset(token)


@contextmanager
def modelling(
    kernel: str | None = None, *, rng_state: tuple[int, int] | None = None, accept: Literal["faulty"] | None = None
) -> Iterator[list[Result]]:
    """Model this architecture (`"gfx950"`, `"gfx942,version=2025"`) or whole spec in the calls inside the block.

    `rng_state` is dropout's seed and offset. The list gains the `Result` of each pass, with its kernel, evidence and
    memory report. A backward keeps the target of its forward, wherever it runs.

    A call on which the kernel is wrong raises FaultyKernel. With `accept="faulty"` it gives the kernel's wrong bits.
    """
    if accept not in (None, "faulty"):
        raise BadInput(f"accept is {accept!r}; the drop-ins take only 'faulty'")
    calls: list[Result] = []
    outer = current()
    rng_state = outer.rng_state if rng_state is None else rng_state
    with targeting(Target(kernel or outer.kernel, rng_state, calls, outer.accepts_faulty or accept == "faulty")):
        yield calls
