"""How a scalar option of a problem is declared. The declarations themselves are the fields of `Problem`.

One declaration gives the option its flag, its Python keyword, its key in a grid, its names in a dump, its field in a
case file, and the help for all of them. It also makes the option a feature, which a kernel family or a backend refuses
by name unless it lists it. A case file leaves out an option that has its default, so a new option changes no old file.
"""

import array
import dataclasses
import operator
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from fmha_ref.problem.errors import BadInput

OptionValue = bool | int | float

# The help of what describes a problem that has no tensors yet: the command line's flags, and `sanitize`'s keywords.
SHAPE_HELP = {
    "batch": "The batch size. By default 1.",
    "heads": "Query heads. By default 1.",
    "kv_heads": "KV heads. By default one for each query head.",
    "seqlen_q": "Query rows. By default 128. A list such as 100,0,33 gives group mode (varlen).",
    "seqlen_k": "Keys. By default as many as query rows.",
    "starts_q": "Group mode with gaps: each sequence's first row, and the end.",
    "starts_k": "The same for the keys. By default there are no gaps.",
    "hdim": "The head dim. By default 64.",
    "hdim_v": "V's head dim. By default Q's.",
    "dtype": "The type of q, k and v: bf16, fp16, fp8, mxfp8 or mxfp4.",
    "bias": "Add a bias tensor.",
    "alibi": "Add ALiBi slopes.",
    "sink_logits": "Add a sink logit for each head.",
    "page_size": "Paged KV: the keys in a page. Then a list of key lengths does not ask for group mode.",
    "pages": "The pool's pages. Only those that are read cost anything. By default it is just large enough.",
    "block_table": "Each sequence's pages, as in [[3,1],[2]]. By default they are scattered over the pool.",
    "mla": "V is a view of K. By default there is one KV head, with head dims of 576 and 512, in pages of 1.",
}
MLA_SHAPE = {"kv_heads": 1, "hdim": 576, "hdim_v": 512, "page_size": 1}  # that of DeepSeek's models


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raise BadInput unless the value is one of the choices."""
    if value not in choices:
        raise BadInput(f"{name} is {value!r}; use one of {', '.join(choices)}")


@dataclass(frozen=True)
class Limits:
    """The type of a value and its range."""

    type: type[OptionValue]
    description: str  # completes "it must be ..."
    least: float
    below: float

    def __contains__(self, value: OptionValue) -> bool:
        return self.least <= value < self.below


SWITCH = Limits(bool, "true or false", 0, 2)
UINT64 = Limits(int, "a whole number from 0 to 2^64 - 1", 0, 2**64)
LENGTH = Limits(int, "a whole number from 0 to 2^31 - 1", 0, 2**31)  # kernels hold lengths in int32
COUNT = Limits(int, "a whole number from 1 to 2^31", 1, 2**31 + 1)  # of pages, whose numbers are int32
FINITE = Limits(float, "a finite number that fits float32", -(2**128), 2**128)
NON_NEGATIVE = Limits(float, "a number from 0 up that fits float32", 0, 2**128)
PROBABILITY = Limits(float, "a number from 0 to below 1", 0, 1)


@dataclass(frozen=True)
class ProblemOption:
    """The declaration of one scalar option. A name that is left empty is taken from its field."""

    limits: Limits
    help: str
    name: str = ""  # the Python keyword, and the key in a case file
    short_name: str = ""  # the flag, with dashes for underscores, and the key in a grid
    aliases: tuple[str, ...] = ()  # other names that it has in dumps
    feature: str = ""  # its name in `Problem.features`, while it differs from its default
    in_every_kernel: bool = False  # then it is no feature, and nothing refuses it
    forward_only: bool = False  # no backward kernel has it, so seeded problems run the forward alone

    # `declared_options` fills these in.
    field: str = ""
    default: OptionValue | None = None

    def checked(self, value: Any) -> OptionValue:
        """A caller's value, such as a numpy or torch scalar, as Python's own type. It must lie within the limits."""
        with suppress(TypeError, ValueError, OverflowError):
            plain = operator.index(value) if self.limits.type is int else self.limits.type(value)
            if self.limits.type is float:
                plain = array.array("f", [plain])[0]  # a kernel is passed a float32
            if plain in self.limits:
                return plain
        raise BadInput(f"{self.name} is {value!r}; it must be {self.limits.description}")


def scalar_option(limits: Limits, help: str, default: object = 0, **details: Any) -> Any:
    """Declare a field of `Problem` as an option. `details` are the other fields of ProblemOption."""
    return dataclasses.field(default=default, metadata={"option": ProblemOption(limits, help, **details)})


def declared_options(problem_class: type) -> Iterator[ProblemOption]:
    """The options among a dataclass's fields, each with all its names."""
    for field in dataclasses.fields(problem_class):
        option = field.metadata.get("option")
        if option:
            name = option.name or field.name
            names = {"name": name, "short_name": option.short_name or name, "feature": option.feature or name}
            default = None if field.default is dataclasses.MISSING else field.default
            yield replace(option, **names, field=field.name, default=default)
