"""`emulate`: the block in which every Triton launch runs on the emulator."""

import importlib.util
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Literal, cast

from fmha_ref.emulation.record import Emulation
from fmha_ref.gpu.emulator.instruction_sets import emulated_gpu
from fmha_ref.gpu.emulator.settings import EmulatorSettings, Waves
from fmha_ref.problem.errors import BadInput, missing_extra

Configs = Literal["first", "all"] | int


def read_configs(text: str) -> Configs:
    """`configs` as a flag gives it. `emulate` checks the result."""
    return int(text) if text.isdecimal() else cast(Configs, text)


@contextmanager
def emulate(
    arch: str = "gfx942",
    *,
    configs: Configs = "first",
    waves: Waves = "lockstep",
    threads: int | None = None,
    max_instructions: int = EmulatorSettings.max_instructions,
) -> Iterator[Emulation]:
    """Within the block, Triton compiles for `arch`, its kernels run on the emulator, and `device="cuda"` is the CPU.

    configs: which configuration of an autotuned kernel runs. `first` is the first that fits the GPU, and a number
        starts from that one. With `all`, the others are checked too, on copies of the arguments.
    waves, threads, max_instructions: as in `--backend emulator`.
    """
    gpu = emulated_gpu(arch)
    settings = EmulatorSettings(waves=waves, threads=threads, max_instructions=max_instructions)
    if configs not in ("first", "all") and (type(configs) is not int or configs < 0):
        raise BadInput(f"configs is first, all, or the number of one configuration; not {configs!r}")
    if not all(map(importlib.util.find_spec, ("torch", "triton"))):
        raise missing_extra("triton", "Emulating Triton code")
    from fmha_ref.emulation import autotuning, driver, torch_device

    run = Emulation(arch)
    with ExitStack() as stack:
        stack.enter_context(torch_device.on_the_cpu(gpu, run.holes.append))
        active = stack.enter_context(driver.activated(gpu, settings, run))
        stack.enter_context(autotuning.without_timing(active, configs, run.untried))
        yield run
