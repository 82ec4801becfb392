"""The ways in which an emulated kernel can fail to finish."""

from fmha_ref.problem.errors import FmhaError, NotModelled


class UnknownInstruction(NotModelled):
    """A wave reached an instruction, or a use of one, that the emulator does not model."""


class KernelFault(FmhaError):
    """The kernel did something for which a GPU would stop it."""


class Deadlock(FmhaError):
    """Every wave that is left waits at a barrier that cannot complete."""


class EndlessLoop(FmhaError):
    """A workgroup ran past the limit on instructions."""
