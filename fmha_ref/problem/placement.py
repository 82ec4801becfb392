"""Where the user wants tensors to lie in the GPU's address space."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from fmha_ref.problem.errors import BadInput

ADDRESS_LIMIT = 2**57


@dataclass(frozen=True)
class Place:
    """Where one tensor lies. A field that is None takes the kernel's usual value."""

    strides: tuple[int, ...] | None = None  # in elements, one for each logical axis
    base: int | None = None  # the allocation's address
    size: int | None = None  # the allocation's bytes
    after: str | None = None  # the tensor whose allocation this one follows, with no gap

    def __post_init__(self) -> None:
        if self.strides is not None:
            object.__setattr__(self, "strides", tuple(self.strides))
        for number in (*(self.strides or ()), self.base or 0, self.size or 0):
            if not isinstance(number, int | np.integer) or not 0 <= number < ADDRESS_LIMIT:
                raise BadInput(f"strides, base and size must be whole numbers from 0 to 2^57, not {number!r}")
        if self.after is not None and (self.base is not None or not isinstance(self.after, str)):
            raise BadInput("`after` names one tensor, and takes the place of `base`")


@dataclass(frozen=True)
class Placement:
    """Where all tensors lie. By default each is contiguous and far from the others, with zeros between them."""

    tensors: Mapping[str, Place] = field(default_factory=dict)
    fill: int = 0  # the byte in every address that holds no input, outputs included; 0xFF reads as NaN
    tight: bool = False  # allocations without a place of their own follow each other with no gap
    states_fill: bool = field(default=False, compare=False)  # the user gave `fill`, even if as 0

    def __post_init__(self) -> None:
        if not isinstance(self.fill, int) or not 0 <= self.fill <= 255:
            raise BadInput(f"fill is {self.fill!r}; it is one byte, 0 to 255")
        if not isinstance(self.tight, bool):
            raise BadInput(f"tight is {self.tight!r}; it is true or false, without quotes")

    def __getitem__(self, name: str) -> Place:
        return self.tensors.get(name, Place())

    def with_strides_of(self, tensors: Mapping[str, np.ndarray]) -> "Placement":
        """This placement, with each array's own strides where it gives none.

        An array with a strided last axis or a negative stride stays contiguous, since upstream's callers copy it.
        """
        places = dict(self.tensors)
        for name, x in tensors.items():
            whole_elements = all(stride >= 0 and stride % x.itemsize == 0 for stride in x.strides)
            in_place = x.ndim > 1 and x.strides[-1] == x.itemsize and whole_elements
            if in_place and not x.flags.c_contiguous and self[name].strides is None:
                places[name] = replace(self[name], strides=tuple(s // x.itemsize for s in x.strides))
        return replace(self, tensors=places)

    def to_json(self) -> str:
        """The text that `parse` reads."""
        places = {
            name: {k: v for k, v in asdict(place).items() if v is not None} for name, place in self.tensors.items()
        }
        fill = {"fill": self.fill} if self.fill or self.states_fill else {}
        return json.dumps({**places, **fill, "tight": self.tight}, default=int)

    @classmethod
    def parse(cls, source: "str | Mapping[str, object]", over: "Placement | None" = None) -> "Placement":
        """From JSON text or the same as a dict: `{"dq_acc": {"strides": [...], "size": 4096}, "fill": 255}`.

        What it leaves out is as in `over`.
        """
        over = over or cls()
        try:
            fields: dict[str, Any] = dict(json.loads(source) if isinstance(source, str) else source)
            states_fill = over.states_fill or "fill" in fields
            fill = fields.pop("fill", over.fill)
            tight = fields.pop("tight", over.tight)
            places = {name: Place(**place) for name, place in fields.items()}
            return cls({**over.tensors, **places}, fill, tight, states_fill)
        except (TypeError, ValueError, RecursionError) as error:
            raise BadInput(
                f"memory is not a placement ({error}). Give JSON such as "
                '{"q": {"strides": [...], "base": 4096, "size": 8192}, "k": {"after": "q"}, "fill": 255}'
            ) from error
