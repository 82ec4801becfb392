"""What the reader records on its way from a dump to a case: its guesses, and all that it does not use."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import numpy as np

from fmha_ref.files.dump_names import our_name
from fmha_ref.files.entries import escaped
from fmha_ref.files.hints import Hints
from fmha_ref.problem.case import Unused


@dataclass
class Log:
    """The user's hints for one reading of a dump, and what that reading has to report."""

    hints: Hints
    notes: list[str] = field(default_factory=list)
    unused: list[Unused] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    matched: set[str] = field(default_factory=set)  # the patterns of --ignore that have named something
    alternatives: list[tuple[str, Hints]] = field(default_factory=list)  # a message, and the hints that it suggests
    read_in_part: list[np.ndarray] = field(default_factory=list)  # large pools

    def take_ignored(self, patterns: Iterable[str], names: Collection[str]) -> list[str]:
        """Return the names that these patterns of --ignore match, and record them."""
        taken: list[str] = []
        for pattern in patterns:
            matches = [name for name in names if is_named(name, pattern)]
            ours = our_name(pattern)
            if not matches and ours and pattern not in self.matched:  # `o` for a dump's `out`
                matches = [name for name in names if our_name(name) == ours]
            if matches:
                self.matched.add(pattern)
            taken += matches
        self.ignored += map(escaped, taken)
        return taken

    def offer(self, claim: str, flags: str, hints: Hints) -> None:
        """Record what the dump may be instead, where the reader had to guess. `hints` are the user's plus `flags`."""
        message = (
            f"the outputs are the kernel's only if {claim}, and the dump does not say so. "
            f"If that is what you meant, give {flags}"
        )
        if flags.startswith("--layout"):
            message += ". If not, a transpose is missing, and the kernel took one axis for another"
        self.alternatives.append((message, hints))

    def not_checked(self, name: str, cause: str) -> None:
        """Record an output that cannot be compared."""
        self.unused.append(Unused(escaped(name), "output", f"{escaped(name)} is not checked: {cause}"))


def is_named(name: str, pattern: str) -> bool:
    """Whether a pattern of --ignore matches an entry. A dict's name stands for all that it holds."""
    return name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
