"""The ways in which an emulated kernel can fail to finish."""

from fmha_ref.atomics.report import Finding
from fmha_ref.problem.errors import FmhaError, NotModelled


class UnknownInstruction(NotModelled):
    """A wave reached an instruction, or a use of one, that the emulator does not model."""


class KernelStopped(FmhaError):
    """The kernel is at fault. `findings` has what it had done wrong until then."""

    kind = "gpu_hang"  # as a finding
    findings: tuple[Finding, ...] = ()


class KernelFault(KernelStopped):
    """The kernel did something for which a GPU would stop it."""

    kind = "gpu_fault"


class Deadlock(KernelStopped):
    """Every wave that is left waits at a barrier that cannot complete."""


class EndlessLoop(KernelStopped):
    """A workgroup ran past the limit on instructions."""
