"""What can be chosen about an emulated run."""

import re
from dataclasses import dataclass
from typing import Literal

from fmha_ref.arith.matrix.cores import CORES
from fmha_ref.arith.special import FUNCTIONS
from fmha_ref.problem.errors import BadInput

Waves = Literal["lockstep", "to_barrier"]


@dataclass(frozen=True, kw_only=True)
class EmulatorSettings:
    """The choices for an emulated run. The defaults model the GPU, and check for races."""

    waves: Waves = "lockstep"
    """Waves take turns at every instruction, or each runs on to its next barrier. Without a race, both agree."""
    threads: int | None = None
    """Workgroups that run at once; by default one for each usable core. It changes no result."""
    races: bool = True
    """Check accesses to LDS and to global memory for races."""
    unwritten_lds: bool = False
    """With `races`, report loads of LDS that nothing wrote. Tiled kernels load padding, and discard it."""
    core: str | None = None
    """A name in `arith.matrix.cores.CORES`, in place of the GPU's for the formats that it takes."""
    functions: str = "amd"
    """A name in `arith.special.FUNCTIONS`."""
    soffset_checked: bool = True
    """Whether a buffer's range check counts the scalar offset. It does on gfx950; the CDNA manuals say it does not."""
    watch: str | None = None
    """A regular expression. The operands of instructions whose "0xADDRESS text" it is found in are sampled."""
    max_instructions: int = 200_000_000
    """For one workgroup. Beyond that, the kernel is taken to be in an endless loop."""

    def __post_init__(self) -> None:
        choices = {"waves": ("lockstep", "to_barrier"), "core": (None, *CORES), "functions": tuple(FUNCTIONS)}
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                raise BadInput(f"{name} is one of {', '.join(filter(None, allowed))}, not {getattr(self, name)}")
        if self.max_instructions < 1 or (self.threads is not None and self.threads < 1):
            raise BadInput("the number of threads and the limit on instructions must be positive")
        try:
            re.compile(self.watch or "")
        except re.error as error:
            raise BadInput(f"{self.watch} is no regular expression: {error}") from error

    def for_decoding(self) -> "EmulatorSettings":
        """Only what changes the steps of a program, so that it is decoded once."""
        return EmulatorSettings(
            core=self.core, functions=self.functions, soffset_checked=self.soffset_checked, watch=self.watch
        )
