"""A dispatcher's answer: the instance that runs, and why the others do not."""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from fmha_ref.problem.errors import NoKernel

T = TypeVar("T")


class Refusal(NamedTuple):
    candidate: str  # upstream's name for it
    reason: str


@dataclass(frozen=True)
class Choice(Generic[T]):
    instance: T | None
    refused: tuple[Refusal, ...] = ()  # the candidates tried before the instance, or all of them
    path: tuple[str, ...] = ()  # the steps taken, for people
    cause: str = ""  # without an instance: the one message that says why

    def require(self) -> T:
        if self.instance is None:
            raise NoKernel(self.cause or "; ".join(f"{name}: {reason}" for name, reason in self.refused))
        return self.instance
