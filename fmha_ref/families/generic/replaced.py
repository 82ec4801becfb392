"""Parts that a user has replaced in Python. A spec names them, and never holds code, so a file cannot run any."""

import re
from collections.abc import Callable
from typing import NamedTuple

from fmha_ref.problem.errors import BadInput
from fmha_ref.tiles.backward import Backward
from fmha_ref.tiles.forward import Forward


class Replacement(NamedTuple):
    """For each pass, a function from the record that the options describe to the user's."""

    forward: Callable[[Forward], Forward] | None
    backward: Callable[[Backward], Backward] | None


_REGISTERED: dict[str, Replacement] = {}


def register(
    name: str,
    *,
    forward: Callable[[Forward], Forward] | None = None,
    backward: Callable[[Backward], Backward] | None = None,
) -> None:
    """From now on in this process, a `generic` spec with `parts=NAME` passes its records through these functions."""
    if not re.fullmatch(r"\w+", name, re.ASCII):
        raise BadInput(f"the name {name!r} cannot stand in a spec: use letters, digits and underscores")
    if not (forward or backward):
        raise BadInput("register needs a function for forward, for backward, or for both")
    _REGISTERED[name] = Replacement(forward, backward)


def with_parts(name: str, kernel: Forward | Backward) -> Forward | Backward:
    """The record with the parts that were registered under this name."""
    if name not in _REGISTERED:
        raise BadInput(f"parts={name} is not registered in this process: call fmha_ref.parts.register({name!r}, ...)")
    forward, backward = _REGISTERED[name]
    changed: object = kernel
    if isinstance(kernel, Forward) and forward:
        changed = forward(kernel)
    if isinstance(kernel, Backward) and backward:
        changed = backward(kernel)
    if not isinstance(changed, type(kernel)):
        raise BadInput(f"parts={name} must return a {type(kernel).__name__}, not {type(changed).__name__}")
    return changed
