"""The `-name=value` flags of CK's example runners and of AITER's benchmarks, which began as copies of them."""

import difflib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fmha_ref.problem.errors import BadInput, NotModelled


def _defaults(text: str) -> dict[str, str]:
    return {name: value for name, _, value in (word.partition("=") for word in text.split())}


_SHARED = _defaults(
    "prec=fp16 mode=0 b=2 h=8 h_k=-1 s=3328 s_k=-1 d=128 d_v=-1 iperm=1 operm=1 bias=n mask=0 init=1 seed=11939 "
    "p_drop=0 drop_seed=1 drop_offset=0"
)
_FORWARD = _SHARED | _defaults(
    "scale_s=0 s_kpad=-1 logits_soft_cap=0 qscale=n squant=auto vlayout=r lse=0 num_splits=1"
)
_BACKWARD = _SHARED | _defaults("scale=0 dbias=0 deterministic=0")

# They choose how the program checks, times and prints, or where the dropout seed is kept.
_HARMLESS = (
    *("v", "kname", "warmup", "repeat", "timer", "json", "jsonfile", "drop_prefs", "rotary_interleaved"),
    *("is_v3_check", "v3_api_check", "cpu_lp_round"),
)
_OUT_OF_SCOPE = {
    "s_knew": "append-KV",
    "cache_batch_idx": "append-KV",
    "rotary_dim": "rotary embedding",
    "page_block_size": "paged KV",
    "q_eff_lens": "a padded batch",
    "kv_eff_lens": "a padded batch",
}


@dataclass(frozen=True)
class Program:
    name: str
    aiter: bool
    forward: bool
    defaults: Mapping[str, str]


CK_FORWARD = Program("tile_example_fmha_fwd", False, True, _FORWARD | _defaults("s_qpad=-1 init_sink=0 pack_gqa=1"))
CK_BACKWARD = Program("tile_example_fmha_bwd", False, False, _BACKWARD | _defaults("s_qpad=-1 s_kpad=-1"))
AITER_FORWARD = Program("benchmark_mha_fwd", True, True, _FORWARD | _defaults("fwd_v3=0 v3_bf16_cvt=1"))
AITER_BACKWARD = Program(
    "benchmark_mha_bwd", True, False, _BACKWARD | _defaults("bwd_v3=0 v3_atomic_fp32=1 v3_bf16_cvt=1")
)


class Flags:
    """A line's flags over its program's defaults. As upstream, the last of a repeated flag counts."""

    def __init__(self, program: Program, words: Sequence[str]) -> None:
        self.program = program
        given = dict(self._split(word) for word in words)
        for name, value in given.items():
            if name in _OUT_OF_SCOPE and program.forward:
                if not re.fullmatch("0|f|false" + "|-1" * name.endswith(("lens", "dim")), value):
                    raise NotModelled(f"-{name}={value}: {_OUT_OF_SCOPE[name]} is not modelled")
            elif name not in program.defaults and name not in _HARMLESS:
                near = " or -".join(difflib.get_close_matches(name, program.defaults, 2))
                raise BadInput(f"{program.name} has no flag -{name}" + (f". Did you mean -{near}?" if near else ""))
        self.values = {**program.defaults, **given}

    def _split(self, word: str) -> tuple[str, str]:
        if not (match := re.fullmatch(r"-(\w+)=(.+)", word)):
            raise BadInput(f"{word!r} is no flag of {self.program.name}, which takes -name=value with one dash")
        return match[1], match[2]

    def text(self, name: str, absent: str = "0") -> str:
        """`absent` stands for a flag that only some of the programs have."""
        return self.values.get(name, absent)

    def integers(self, name: str, absent: str = "0") -> list[int]:
        if not re.fullmatch(r"-?[0-9]{1,20}(,-?[0-9]{1,20})*,?", text := self.text(name, absent)):
            raise self.wrong(name, "whole numbers")
        return [int(part) for part in text.rstrip(",").split(",")]

    def integer(self, name: str, absent: str = "0") -> int:
        """Like atoi, this stops at a comma: upstream's own scripts have `-d=16,`."""
        return self.integers(name, absent)[0]

    def number(self, name: str) -> float:
        try:
            return float(self.text(name).removesuffix("f"))
        except ValueError:
            raise self.wrong(name, "a number") from None

    def flag(self, name: str) -> bool:
        words = {"t": True, "true": True, "f": False, "false": False}
        return words[self.text(name)] if self.text(name) in words else self.integer(name) != 0

    def wrong(self, name: str, form: str) -> BadInput:
        return BadInput(f"-{name}={self.text(name)} is not valid for {self.program.name}; give {form}")
