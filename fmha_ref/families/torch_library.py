"""An installed GPU library that the `torch` backend can call. Each lives in its family's torch_call.py."""

import importlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Protocol

from fmha_ref.families.kernel import Direction
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import BadInput, Unavailable
from fmha_ref.problem.problem import Problem

if TYPE_CHECKING:
    import torch

DeviceTensors = dict[str, "torch.Tensor"]  # by this package's names, such as q, lse and do


@dataclass(frozen=True)
class LibraryCall:
    """One pass for a library to run."""

    spec: Spec
    options: Mapping[str, object]  # the spec options that this pass reads, as the dispatcher resolved them
    direction: Direction
    problem: Problem
    inputs: DeviceTensors
    outputs: frozenset[str]  # the names of all that the model's kernel stores


class NotInstalled(Unavailable):
    """The library is absent, as against broken or unusable."""


class Library(Protocol):
    """Making one imports the library. It raises Unavailable or NotModelled if that cannot be used."""

    title: str  # its name and version, for messages

    def default_spec(self, arch: str, family: str | None) -> Spec:
        """What the installed build fixes of a spec. Raises BadInput for a family that it does not hold."""

    def notes(self, spec: Spec, problem: Problem) -> list[str]:
        """Where the library is known to differ from the model of this spec."""

    def run(self, call: LibraryCall) -> DeviceTensors:
        """Run one pass, and return its outputs. Raises NotModelled for any feature that it does not pass on."""


def import_library(name: str, advice: str = "") -> ModuleType:
    """Import a module of a GPU library. Raises Unavailable if that fails, or gives our own drop-in.

    `advice` says where to get a library that is not installed.
    """
    try:
        module = importlib.import_module(name)
    except Exception as error:  # these packages build and load GPU code as they are imported
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise NotInstalled(f"cannot import {name}: {error}. {advice}".strip()) from error
        raise Unavailable(f"cannot import {name}: {error}") from error
    if module.__name__.startswith("fmha_ref"):
        raise Unavailable(f"{name} is fmha-ref's own drop-in in this process, not the GPU library")
    return module


def version_numbers(version: str) -> tuple[int, int, int, int]:
    """The three numbers of a version, and that of its post-release. Text that is no version gives zeros."""
    found = re.match(r"v?(\d+)\.(\d+)\.(\d+)(?:\.post(\d+))?", version)
    major, minor, patch, post = map(int, found.groups("0")) if found else (0, 0, 0, 0)
    return major, minor, patch, post


def guessed_release_notes(spec: Spec, guess: str, reason: str) -> list[str]:
    """A note that the spec's release is only the nearest, unless the user has stated another."""
    if spec.options.get("version") != guess:
        return []
    return [f"{reason}, so this takes version={guess}. If the bits differ, --identify tries the other releases."]


def held_family(title: str, asked: str | None, *held: str) -> str:
    """The family that was asked for, or else the first that the library holds."""
    if asked not in (None, *held):
        raise BadInput(f"{title} on this GPU has the kernels of {' and '.join(held)}, not of {asked}")
    return asked or held[0]
