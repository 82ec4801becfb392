"""The code objects behind a golden."""

import hashlib
from collections.abc import Mapping

from fmha_ref.backends.interface import RUN_OBJECTS, Run
from fmha_ref.families.plans.planner import find_stages
from fmha_ref.families.plans.sources import Sources
from fmha_ref.families.plans.stages import Binary

_DIGITS_SHOWN = 12


def object_digests(run: Run, sources: Sources) -> dict[str, str]:
    """The SHA-256 of each stage's code object."""
    return {stage: _digest(binary) for stage, binary in _binaries(run, sources).items()}


def changed_objects(run: Run, sources: Sources, pinned: Mapping[str, str]) -> tuple[str, ...]:
    """A line for each object of the run that is not the pinned one. Without pins there is nothing to say."""
    lines = []
    for stage, binary in _binaries(run, sources).items() if pinned else ():
        was = pinned.get(stage, "none")
        now = _digest(binary)
        if was != now:
            digests = f"was {was[:_DIGITS_SHOWN]}, and is now {now[:_DIGITS_SHOWN]}"
            lines.append(f"the {stage} object {digests}: {binary.path}")
    return tuple(lines)


def _binaries(run: Run, sources: Sources) -> dict[str, Binary]:
    kernel = run.kernel
    if kernel is None or run.backend not in RUN_OBJECTS:
        return {}
    passes = [find_stages(kernel, direction, run.case.problem, sources) for direction in kernel.passes]
    return {stage.name: stage.binary for real in passes for stage in real.stages}


def _digest(binary: Binary) -> str:
    return hashlib.sha256(binary.code.image).hexdigest()
