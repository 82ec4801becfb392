"""What `fmha-ref calibrate` measured on one GPU. In use, it picks that device's arithmetic and is its evidence."""

import functools
import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fmha_ref.problem.errors import BadInput

FORMAT = "fmha-ref-profile/1"
PROFILE_VARIABLE = "FMHA_REF_PROFILE"
MAX_BYTES = 2**24
GROUPS = {
    "matrix": "the matrix core, on bf16 and fp16",
    "matrix_narrow": "the matrix core, on 8 and 4 bits",
    "functions": "exp2, log2 and rcp",
    "casts": "the casts from float32",
    "atomic_add": "the float32 atomic add",
    "buffer_range": "the range check of buffers",
}


@dataclass(frozen=True)
class Outcome:
    """One probe's."""

    probe: str
    group: str
    samples: int
    differing: Mapping[str, int]  # for each candidate model, the results that are not the device's
    expected: str | None  # the candidate that the models are fixed to; None where a kernel spec can choose
    counter_examples: tuple[Mapping[str, Any], ...] = ()

    def __post_init__(self) -> None:
        counts = [self.samples, *self.differing.values()]
        if self.group not in GROUPS or self.expected not in (None, *self.differing):
            raise ValueError(f"the probe {self.probe} has an unknown group or candidate")
        if any(type(count) is not int or count < 0 for count in counts) or not self.samples:
            raise ValueError(f"the probe {self.probe} has impossible counts")


@dataclass(frozen=True)
class Profile:
    device: str
    arch: str
    compute_units: int
    seed: int
    outcomes: tuple[Outcome, ...]

    @property
    def groups(self) -> list[str]:
        return list(dict.fromkeys(outcome.group for outcome in self.outcomes))

    def fitting(self, group: str) -> list[str]:
        """The candidates that give every result of every probe in the group."""
        counts = [outcome.differing for outcome in self.outcomes if outcome.group == group]
        return [name for name in (counts[0] if counts else ()) if all(each.get(name) == 0 for each in counts)]

    def confirms(self, group: str) -> bool:
        """Whether the models can have this part of the device's arithmetic."""
        fixed = [o.differing[o.expected] for o in self.outcomes if o.group == group and o.expected]
        return not any(fixed) if fixed else bool(self.fitting(group))

    def choose(self, group: str, usual: str) -> str:
        fitting = self.fitting(group)
        return fitting[0] if fitting and usual not in fitting else usual

    def unconfirmed(self, chosen: Mapping[str, str]) -> tuple[str, ...]:
        """What stays assumed in a model with these candidates, by group."""
        fixed = dict.fromkeys(outcome.group for outcome in self.outcomes if outcome.expected)
        refuted = [f"{GROUPS[group]} ({name})" for group, name in chosen.items() if name not in self.fitting(group)]
        refuted += [GROUPS[group] for group in fixed if not self.confirms(group)]
        return tuple(f"{part}, which the profile of {self.device} does not confirm" for part in refuted)

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=1) + "\n"

    @classmethod
    def load(cls, path: Path) -> "Profile":
        try:
            if not path.is_file() or path.stat().st_size > MAX_BYTES:
                raise ValueError(f"expected a file of at most {MAX_BYTES >> 20} MiB")
            fields = json.loads(path.read_bytes())
            if (found := fields.pop("format", None)) != FORMAT:
                raise ValueError(f"its format is {found!r}, and this version reads {FORMAT}")
            outcomes = [{**each, "counter_examples": tuple(each["counter_examples"])} for each in fields["outcomes"]]
            return cls(**{**fields, "outcomes": tuple(Outcome(**each) for each in outcomes)})
        except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise BadInput(f"{path} is not a profile from `fmha-ref calibrate`: {error}") from error


def use_profile(path: Path) -> None:
    """For the rest of this process, and for any that it starts."""
    Profile.load(path)
    os.environ[PROFILE_VARIABLE] = str(path.absolute())


def profile_in_use() -> Profile | None:
    """The one that $FMHA_REF_PROFILE names."""
    if not (name := os.environ.get(PROFILE_VARIABLE)):
        return None
    path = Path(name)
    return _load(path, path.stat().st_mtime_ns if path.is_file() else 0)


@functools.lru_cache(4)
def _load(path: Path, modified: int) -> Profile:
    return Profile.load(path)
