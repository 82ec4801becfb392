"""`emulate`: the block in which every Triton launch runs on the emulator."""

import importlib.util
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Literal, cast

from fmha_ref.atomics.report import Finding, MemoryReport
from fmha_ref.gpu.emulator.instruction_sets import emulated_gpu
from fmha_ref.gpu.emulator.settings import EmulatorSettings, Waves
from fmha_ref.gpu.launch import Launched, notes_on
from fmha_ref.problem.errors import BadInput, missing_extra
from fmha_ref.problem.printing import ShownAsText

Configs = Literal["first", "all"] | int


class Emulation(ShownAsText):
    """What has run in a block so far."""

    def __init__(self, arch: str) -> None:
        self.arch = arch
        self.launches: list[Launched] = []
        self.holes: list[Finding] = []  # elements that a kernel left unwritten, and that torch then used
        self.untried: dict[str, int] = {}  # by autotuned kernel: how many configurations it has besides

    @property
    def memory(self) -> MemoryReport:
        """The findings of all launches. The `stage` of each is its kernel."""
        findings = [finding for launched in self.launches for finding in launched.memory.findings]
        return MemoryReport.of([*findings, *self.holes], {}, {})

    @property
    def assumed(self) -> tuple[str, ...]:
        """The opcodes of its kernels whose last bit has not been measured on a GPU."""
        return tuple(sorted({opcode for launched in self.launches for opcode in launched.assumed}))

    def to_dict(self) -> dict[str, object]:
        """The report as JSON values."""
        launches = [{"kernel": each.kernel, "config": each.config, "grid": each.grid} for each in self.launches]
        faults = [fault.to_dict() for fault in self.memory.faults]
        return {
            "arch": self.arch,
            "launches": launches,
            "untried": self.untried,
            "assumed": self.assumed,
            "faults": faults,
        }

    def __repr__(self) -> str:
        return f"Emulation({self.arch}, {len(self.launches)} launches, {self.memory!r})"

    def __str__(self) -> str:
        counts = Counter(launched.title for launched in self.launches)
        lines = [f"Emulated for {self.arch}:" if counts else "No kernel was launched."]
        lines += [f"  {title}" + f", {count} times" * (count > 1) for title, count in counts.items()]
        for kernel, count in self.untried.items():
            lines.append(f"{kernel} has {count} more configurations, which did not run. Ask for all to check them.")
        lines += notes_on(self.assumed)
        lines += [str(fault) for fault in self.memory.faults] or ["No finding."] * bool(counts)
        return "\n".join(lines)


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
        active = stack.enter_context(driver.activated(gpu, settings, run.launches.append))
        stack.enter_context(autotuning.without_timing(active, configs, run.untried))
        yield run
