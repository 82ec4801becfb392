"""Kernel specs: `family:arch[,option=value...]`. A family says which options it takes and what they default to."""

import difflib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.lists import format_list, parse_list

_SHORT_LIST = 12


@dataclass(frozen=True)
class Spec:
    """A parsed spec. Option values stay text until a family reads them, with the methods below, which check them."""

    family: str
    arch: str
    options: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def parse(cls, text: str) -> "Spec":
        """Read `family:arch[,option=value...]`. This checks the syntax, and not the names."""
        head, *parts = (part.strip() for part in text.split(","))
        if re.fullmatch(r"gfx\w+|sm\d+", head):
            example = f"flash_attn_2:{text}" if head.startswith("sm") else f"ck_tile:{text} or aiter:{text}"
            raise BadInput(f"kernel spec {text!r} must start with a family, as in {example}")
        match = re.fullmatch(r"(\w+):(\w+)", head)
        if not match:
            raise BadInput(f"kernel spec {text!r} must start with family:arch, as in ck_tile:gfx942,version=2025")
        options: dict[str, str] = {}
        for part in parts:
            name, _, value = (word.strip() for word in part.partition("="))
            if not name or not value:
                raise BadInput(f"{part!r} in the kernel spec is not option=value (a list is written 23+31)")
            if options.setdefault(name, value) != value:
                raise BadInput(f"the kernel spec gives {name} twice: {options[name]} and {value}")
        return cls(match[1].lower(), match[2].lower(), options)

    def __str__(self) -> str:
        return ",".join([f"{self.family}:{self.arch}", *(f"{name}={value}" for name, value in self.options.items())])

    def __hash__(self) -> int:
        return hash((self.family, self.arch, frozenset(self.options.items())))

    def with_options(self, **options: object) -> "Spec":
        """Set options from Python values. None removes one."""
        merged = {**self.options, **options}
        return replace(self, options={name: _text(value) for name, value in merged.items() if value is not None})

    def allow(self, names: Collection[str]) -> None:
        """Refuse, by name, any option that is not one of these."""
        for name in self.options:
            if name not in names:
                near = difflib.get_close_matches(name, names, 1)
                hint = f"Did you mean {near[0]}?" if near else f"It takes {', '.join(sorted(names))}."
                raise BadInput(f"{self.family}:{self.arch} has no option {name!r}. {hint}")

    def choice(self, name: str, values: Collection[str], default: str | None = None) -> str:
        """An option that is one of `values`. Without `default`, the first of them is the default."""
        value = self.options.get(name, default or next(iter(values)))
        if value not in values:
            raise BadInput(f"{name}={value} is not valid for {self.family}:{self.arch}; {_what_to_use(value, values)}")
        return value

    def flag(self, name: str, default: bool) -> bool:
        """An option that is `true` or `false`."""
        return self.choice(name, ("true", "false"), _text(default)) == "true"

    def integer(self, name: str, default: int, least: int = 1, most: int = 2**20) -> int:
        """An option that is a whole number from `least` to `most`."""
        text = self.options.get(name, str(default))
        if not re.fullmatch("[0-9]{1,20}", text) or not least <= int(text) <= most:
            raise BadInput(f"{name}={text} is not valid; give a whole number from {least} to {most}")
        return int(text)

    def positions(self, name: str, default: tuple[int, ...] = ()) -> tuple[int, ...]:
        """An option that lists positions, as in `23+31`, `64-127` or `none`."""
        return parse_list(self.options[name], name) if name in self.options else default


def _text(value: object) -> str:
    if isinstance(value, tuple):
        return format_list(value)
    return str(value).lower() if isinstance(value, bool) else str(value)


def _what_to_use(wrong: str, values: Collection[str]) -> str:
    """A long list, such as that of the releases, is sorted, and follows any value with the same number."""
    if len(values) <= _SHORT_LIST:
        return f"use one of {', '.join(values)}"
    same_number = [value for value in values if _dotted_number(value) == _dotted_number(wrong)]
    near = difflib.get_close_matches(wrong, same_number, 1, cutoff=0)
    hint = f"did you mean {near[0]}? Otherwise " if near else ""
    in_order = sorted(values, key=lambda value: re.sub("[0-9]+", lambda digits: digits[0].zfill(4), value))
    return f"{hint}use one of {', '.join(in_order)}"


def _dotted_number(text: str) -> list[str]:
    """The 0.1.13 of v0.1.13 or of aiter-0.1.13.post1."""
    return re.findall(r"[0-9]+(?:\.[0-9]+)*", text)[:1]
