"""Lets a library's Triton modules be imported with no GPU. Many ask Triton for the architecture as they load."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn
from unittest.mock import patch

from fmha_ref.arith.gpus import Gpu
from fmha_ref.problem.errors import NotModelled


class _TargetOnly:
    """A driver for Triton that names the GPU, and launches nothing."""

    def __init__(self, target: object) -> None:
        self.target = target

    def get_current_target(self) -> object:
        return self.target

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise NotModelled("the drop-ins do not run Triton kernels; give pytest --fmha-emulate as well")


@contextmanager
def triton_targets(gpu: Gpu) -> Iterator[None]:
    """Within the block Triton reports this AMD GPU, unless it has a driver already, such as the emulator's."""
    if importlib.util.find_spec("triton") is None:
        yield
        return
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    active = getattr(driver, "_active", None) or _TargetOnly(GPUTarget("hip", gpu.name, gpu.wave_size))
    with patch.object(driver, "_active", active, create=True):
        yield
