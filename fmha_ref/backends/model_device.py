"""Where the model is computed: on the CPU, or with `device="cuda"` on a GPU. The result says what ran where."""

import importlib.util
from collections.abc import Callable
from dataclasses import Field, replace
from typing import ClassVar, Protocol, TypeVar

from fmha_ref.arith.device.errors import NeedsCpu
from fmha_ref.backends.interface import Settings
from fmha_ref.problem.errors import Unavailable, missing_extra
from fmha_ref.tiles.ops import Ops
from fmha_ref.tiles.pipeline import Pipeline


class _WithNotes(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Field]]

    @property
    def notes(self) -> tuple[str, ...]: ...


Outcome = TypeVar("Outcome", bound=_WithNotes)


def require(device: str) -> None:
    """Raises Unavailable if this machine cannot compute the model there."""
    if device == "cpu":
        return
    if not all(map(importlib.util.find_spec, ("torch", "triton"))):
        raise missing_extra("device", f"--device {device}")
    import torch

    if not torch.cuda.is_available():
        raise Unavailable(f"--device {device} needs a GPU, and torch {torch.__version__} finds none")


def ops_on(device: str, pipeline: Pipeline, threads: int) -> Ops:
    """A kernel's instructions on that device, for one pass."""
    if device == "cpu":
        return pipeline.ops
    require(device)
    from fmha_ref.tiles.device_ops import DeviceOps

    return DeviceOps(pipeline.functions, pipeline.ftz, threads)


def or_on_cpu(attempt: Callable[[Settings], Outcome], settings: Settings) -> Outcome:
    """`attempt(settings)`. If the GPU gives up, the attempt starts again on the CPU, and a note says why."""
    try:
        return attempt(settings)
    except NeedsCpu as error:
        reason = str(error)  # the error's frames hold the GPU's memory, so they go first
    outcome = attempt(replace(settings, device="cpu"))
    return replace(outcome, notes=(*outcome.notes, f"The GPU left the rest of the model to the CPU: {reason}."))
