"""What can be chosen about an emulated run."""

from dataclasses import dataclass
from typing import Literal

__all__ = ["Settings"]


@dataclass(frozen=True, kw_only=True)
class Settings:
    waves: Literal["lockstep", "to_barrier"] = "lockstep"
    """Waves take turns at every instruction, or each runs on to its next barrier. Only a race can tell."""
    threads: int | None = None
    """Workgroups that run at once; by default one for each usable core. It changes no result."""
    races: bool = True
    """Check LDS accesses for races."""
    core: str | None = None
    """A name in `arith.matrix.cores.CORES`, in place of the target's for the formats that it takes."""
    functions: str = "amd"
    """A name in `arith.special.FUNCTIONS`."""
    soffset_checked: bool = True
    """Whether a buffer's range check counts the scalar offset. It does on gfx950; the CDNA manuals say it does not."""
    watch: str | None = None
    """A regular expression. The operands of instructions whose "0xADDRESS text" it is found in are sampled."""
    max_instructions: int = 200_000_000
    """For one workgroup. Beyond that, the kernel is taken to be in an endless loop."""
