"""How far a result can be trusted: in its order of operations, and in the bits of each instruction."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, get_args

OrderLevel = Literal["source", "machine_code", "hardware"]  # weakest first


@dataclass(frozen=True)
class Evidence:
    order: OrderLevel
    assumed: tuple[str, ...] = ()  # the instructions whose bits no test holds to captures from this GPU

    @property
    def arithmetic(self) -> Literal["measured", "assumed"]:
        return "assumed" if self.assumed else "measured"

    @classmethod
    def weakest(cls, parts: Iterable["Evidence"]) -> "Evidence":
        parts = list(parts)
        order = min((part.order for part in parts), key=get_args(OrderLevel).index)
        return cls(order, tuple(dict.fromkeys(name for part in parts for name in part.assumed)))

    def to_dict(self) -> dict[str, Any]:
        return {"order": self.order, "arithmetic": self.arithmetic, "assumed": list(self.assumed)}

    def __str__(self) -> str:
        assumed = f" ({'; '.join(self.assumed)})" if self.assumed else ""
        return f"operation order: {self.order}; instruction arithmetic: {self.arithmetic}{assumed}"
