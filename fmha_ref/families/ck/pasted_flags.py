"""The `-name=value` flags of CK's example runners, with their defaults."""

import difflib
import re
from collections.abc import Mapping, Sequence

from fmha_ref.problem.errors import BadInput, NotModelled


def defaults(text: str) -> dict[str, str]:
    """Flags and their default values, from text such as `b=2 h=8`."""
    return dict(word.split("=") for word in text.split())


_SHARED_FLAGS = defaults(
    "prec=fp16 mode=0 b=2 h=8 h_k=-1 s=3328 s_k=-1 d=128 d_v=-1 iperm=1 operm=1 bias=n mask=0 init=1 seed=11939 "
    "p_drop=0 drop_seed=1 drop_offset=0"
)
FORWARD_FLAGS = _SHARED_FLAGS | defaults(
    "scale_s=0 s_kpad=-1 logits_soft_cap=0 qscale=n squant=auto vlayout=r lse=0 num_splits=1 page_block_size=0"
)
BACKWARD_FLAGS = _SHARED_FLAGS | defaults("scale=0 dbias=0 deterministic=0")

# These choose how the program checks, times and prints, or where the dropout seed is kept.
_HARMLESS = (
    *("v", "kname", "warmup", "repeat", "timer", "json", "jsonfile", "drop_prefs", "rotary_interleaved"),
    *("is_v3_check", "v3_api_check", "cpu_lp_round"),
)
# The forward's flags for features that are not modelled: the feature, and the values that switch it off.
_OFF = ("0", "f", "false")
_UNMODELLED = {
    "s_knew": ("append-KV", _OFF),
    "cache_batch_idx": ("append-KV", _OFF),
    "rotary_dim": ("rotary embedding", (*_OFF, "-1")),
    "q_eff_lens": ("a padded batch", (*_OFF, "-1")),
    "kv_eff_lens": ("a padded batch", (*_OFF, "-1")),
}


class RunnerFlags:
    """A line's flags over its program's defaults. As upstream, the last of a repeated flag counts.

    The programs do not all have the same flags. One that this program lacks reads as `absent`, by default 0.
    """

    def __init__(self, program: str, forward: bool, known: Mapping[str, str], words: Sequence[str]) -> None:
        self.program = program
        self.forward = forward
        given = dict(self._split(word) for word in words)
        for name, value in given.items():
            if name in _UNMODELLED and forward:
                feature, off = _UNMODELLED[name]
                if value not in off:
                    raise NotModelled(f"-{name}={value}: {feature} is not modelled")
            elif name not in known and name not in _HARMLESS:
                near = " or -".join(difflib.get_close_matches(name, known, 2))
                raise BadInput(f"{program} has no flag -{name}" + (f". Did you mean -{near}?" if near else ""))
        self._values = {**known, **given}

    def _split(self, word: str) -> tuple[str, str]:
        match = re.fullmatch(r"-(\w+)=(.+)", word)
        if not match:
            raise BadInput(f"{word!r} is no flag of {self.program}, which takes -name=value with one dash")
        return match[1], match[2]

    def text(self, name: str, absent: str = "0") -> str:
        """The flag's value as it is written."""
        return self._values.get(name, absent)

    def integers(self, name: str, absent: str = "0") -> list[int]:
        """A list of whole numbers between commas."""
        text = self.text(name, absent)
        if not re.fullmatch(r"-?[0-9]{1,20}(,-?[0-9]{1,20})*,?", text):
            raise self.invalid(name, "whole numbers")
        return [int(part) for part in text.rstrip(",").split(",")]

    def integer(self, name: str, absent: str = "0") -> int:
        """A whole number. Like atoi, this stops at a comma: upstream's own scripts have `-d=16,`."""
        return self.integers(name, absent)[0]

    def number(self, name: str) -> float:
        """A real number, which may end in C's `f`."""
        try:
            return float(self.text(name).removesuffix("f"))
        except ValueError:
            raise self.invalid(name, "a number") from None

    def flag(self, name: str) -> bool:
        """A switch: t, true, f, false, or a number."""
        words = {"t": True, "true": True, "f": False, "false": False}
        return words[self.text(name)] if self.text(name) in words else self.integer(name) != 0

    def invalid(self, name: str, form: str) -> BadInput:
        """The error for a value that does not have this form."""
        return BadInput(f"-{name}={self.text(name)} is not valid for {self.program}; give {form}")
