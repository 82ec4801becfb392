"""Puts drop-ins in place of the real libraries, so that a program written for a GPU runs unedited."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

from fmha_ref.arith.gpus import gpu_named
from fmha_ref.compat import flash_attn
from fmha_ref.compat.aiter.package import as_aiter
from fmha_ref.compat.modules import replaced_package
from fmha_ref.compat.target import VARIABLE, Target, current, targeting
from fmha_ref.compat.torch import scaled_dot_product_attention
from fmha_ref.emulation.torch_device import on_the_cpu
from fmha_ref.problem.errors import BadInput


@contextmanager
def installed(
    libraries: Sequence[str], start: Path, kernel: str | None = None, accepts_faulty: bool = False
) -> Iterator[None]:
    """Within the block, these libraries' attention runs the model of `kernel`, and `device="cuda"` is the CPU.

    `start` is the program's file or folder. If it lies in a checkout of AITER, that supplies AITER's helpers.
    """
    replacements: dict[str, Callable[[], AbstractContextManager[object]]] = {
        "aiter": lambda: as_aiter(start.resolve()),
        "flash_attn": _as_flash_attn,
        "torch": lambda: patch("torch.nn.functional.scaled_dot_product_attention", scaled_dot_product_attention),
    }
    for library in libraries:
        if library not in replacements:
            raise BadInput(f"there is no drop-in for {library!r}; use one of {', '.join(replacements)}")
    with ExitStack() as stack:
        if kernel:  # The variable, unlike a `modelling` block, reaches the program's other threads.
            stack.enter_context(patch.dict(os.environ, {VARIABLE: kernel}))
        stack.enter_context(targeting(Target(accepts_faulty=accepts_faulty)))
        gpu = gpu_named(current().spec().arch)
        # Only the emulator's kernels leave unwritten elements to report, and `emulate` does that itself.
        stack.enter_context(on_the_cpu(gpu, report=lambda finding: None))
        for library in dict.fromkeys(libraries):
            stack.enter_context(replacements[library]())
        yield


@contextmanager
def _as_flash_attn() -> Iterator[None]:
    with replaced_package("flash_attn"):
        sys.modules["flash_attn"] = flash_attn
        sys.modules["flash_attn.flash_attn_interface"] = flash_attn
        yield
