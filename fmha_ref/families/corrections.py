"""Corrections of a model: changes of the bits or findings that a spec gives, because the earlier ones were wrong.

A family lists in `PassKernel.corrections` those that reach a problem. `golden check` then explains an older pin.
"""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Correction:
    """One way in which a model was wrong."""

    version: str  # the first version of fmha-ref that is right
    what: str  # what the kernel really does, as a clause
    earlier: str = ""  # spec options that still give the earlier bits, if a real build may have them

    def is_after(self, version: str) -> bool:
        """Whether this version of fmha-ref lacked the correction."""
        return _numbers(version) < _numbers(self.version)

    def __str__(self) -> str:
        earlier = f" ({self.earlier} gives the earlier bits)" if self.earlier else ""
        return f"the model was corrected in fmha-ref {self.version}: {self.what}{earlier}"


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall("[0-9]{1,9}", version)]
