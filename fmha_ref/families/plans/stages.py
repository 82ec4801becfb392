"""A stage of a pass: a real kernel that has been found or built, and is not yet bound to memory."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from fmha_ref.families.plans.owners import AttentionLaunch
from fmha_ref.families.plans.sources import Sources
from fmha_ref.gpu.code_object import CodeObject
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.tensors import Tensors
from fmha_ref.tiles.tensors import AttentionMemory

# A 2026 CK compiles these beside its backward. A plan's host does their work instead.
_HOUSEKEEPING = re.compile("Prezero|PrepareWorkspace")


class Binary(NamedTuple):
    path: Path
    code: CodeObject
    kernel: str  # the symbol


class Stage(NamedTuple):
    name: str
    binary: Binary
    launch: Callable[[AttentionMemory], AttentionLaunch]


@dataclass(frozen=True)
class Stages:
    """What a family gives for one direction."""

    stages: tuple[Stage, ...]
    tables: Tensors = field(default_factory=dict)  # arrays that the host prepares, such as cu_seqlens_q
    workspace_bytes: int = 0  # if not 0, dq_acc has this size, and lies right behind the table `workspace`


def find_binary(stage: str, arch: str, sources: Sources, usual: Callable[[], Path]) -> Binary:
    """The user's code object for the stage, or else the usual one."""
    path, symbol = sources.own_object(stage) or (usual(), None)
    code = CodeObject.load(path)
    if code.arch != arch:
        raise BadInput(f"{path} is built for {code.arch}, but the kernel spec names {arch}")
    proper = [name for name in code.kernels if not _HOUSEKEEPING.search(name)]
    return Binary(path, code, code.kernel(symbol or (proper[0] if len(proper) == 1 else None)).name)
