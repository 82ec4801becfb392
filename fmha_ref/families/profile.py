"""A profile: what `fmha-ref calibrate` measured on one GPU.

Each probe runs one instruction on many inputs and compares the results with several candidate models. While a profile
is in use, it picks the candidates that fit that GPU, and it is the evidence for the arithmetic.
"""

import functools
import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from fmha_ref.problem.errors import BadInput

FORMAT = "fmha-ref-profile/1"
PROFILE_VARIABLE = "FMHA_REF_PROFILE"
MAX_BYTES = 2**24
# The groups of probes, and what each tests.
GROUPS = {
    "matrix": "the matrix core, on bf16 and fp16",
    "matrix_narrow": "the matrix core, on 8 and 4 bits",
    "functions": "exp2, log2 and rcp",
    "casts": "the casts from float32",
    "atomic_add": "the float32 atomic add",
    "buffer_range": "the range check of buffers",
}


@dataclass(frozen=True)
class ProbeOutcome:
    """How one probe's results on the GPU compare with each candidate model."""

    probe: str
    group: str
    samples: int
    differing: Mapping[str, int]  # for each candidate model, the number of results that differ from the GPU's
    expected: str | None  # the candidate that the models are fixed to; None where a kernel spec can choose
    counter_examples: tuple[Mapping[str, object], ...] = ()

    def __post_init__(self) -> None:
        counts = [self.samples, *self.differing.values()]
        if self.group not in GROUPS or self.expected not in (None, *self.differing):
            raise ValueError(f"the probe {self.probe} has an unknown group or candidate")
        if any(type(count) is not int or count < 0 for count in counts) or not self.samples:
            raise ValueError(f"the probe {self.probe} has impossible counts")


@dataclass(frozen=True)
class Profile:
    """The outcomes of all probes on one GPU."""

    device: str
    arch: str
    compute_units: int
    seed: int
    outcomes: tuple[ProbeOutcome, ...]

    @property
    def groups(self) -> list[str]:
        """The groups of probes that were run."""
        return list(dict.fromkeys(outcome.group for outcome in self.outcomes))

    def fitting(self, group: str) -> list[str]:
        """The candidates that give every result of every probe in the group."""
        counts = [outcome.differing for outcome in self.outcomes if outcome.group == group]
        if not counts:
            return []
        return [name for name in counts[0] if all(each.get(name) == 0 for each in counts)]

    def confirms(self, group: str) -> bool:
        """Whether the models can reproduce this part of the GPU's arithmetic."""
        fixed = [each.differing[each.expected] for each in self.outcomes if each.group == group and each.expected]
        return not any(fixed) if fixed else bool(self.fitting(group))

    def choose(self, group: str, usual: str) -> str:
        """The candidate to use for a group: the usual one, unless it does not fit and another does."""
        fitting = self.fitting(group)
        return fitting[0] if fitting and usual not in fitting else usual

    def unconfirmed(self, chosen: Mapping[str, str]) -> tuple[str, ...]:
        """The parts of the arithmetic that stay assumed when `chosen` gives the candidate for each group."""
        fixed = dict.fromkeys(outcome.group for outcome in self.outcomes if outcome.expected)
        refuted = [f"{GROUPS[group]} ({name})" for group, name in chosen.items() if name not in self.fitting(group)]
        refuted += [GROUPS[group] for group in fixed if not self.confirms(group)]
        return tuple(f"{part}, which the profile of {self.device} does not confirm" for part in refuted)

    def to_json(self) -> str:
        """The text of the profile's file."""
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=1) + "\n"

    @classmethod
    def load(cls, path: Path) -> "Profile":
        """Read a profile's file. Raises BadInput for anything else."""
        try:
            if not path.is_file() or path.stat().st_size > MAX_BYTES:
                raise ValueError(f"expected a file of at most {MAX_BYTES >> 20} MiB")
            fields = json.loads(path.read_bytes())
            found = fields.pop("format", None)
            if found != FORMAT:
                raise ValueError(f"its format is {found!r}, and this version reads {FORMAT}")
            outcomes = [{**each, "counter_examples": tuple(each["counter_examples"])} for each in fields["outcomes"]]
            return cls(**{**fields, "outcomes": tuple(ProbeOutcome(**each) for each in outcomes)})
        except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise BadInput(f"{path} is not a profile from `fmha-ref calibrate`: {error}") from error


def use_profile(path: Path) -> None:
    """Use this profile for the rest of the process, and in any process that it starts."""
    Profile.load(path)
    os.environ[PROFILE_VARIABLE] = str(path.absolute())


def profile_in_use() -> Profile | None:
    """The profile that $FMHA_REF_PROFILE names, if any. It is read again when the file changes."""
    name = os.environ.get(PROFILE_VARIABLE)
    if not name:
        return None
    path = Path(name)
    return _load(path, path.stat().st_mtime_ns if path.is_file() else 0)


@functools.lru_cache(4)
def _load(path: Path, modified: int) -> Profile:
    return Profile.load(path)
