"""A launch's hazards as findings: one for each kind and tensor, which lists its pairs of instructions."""

from collections.abc import Callable, Iterator

from fmha_ref.atomics.memory import Tensor
from fmha_ref.atomics.report import HAZARDS, Finding, Pair, merge_ranges
from fmha_ref.gpu.emulator import state
from fmha_ref.gpu.emulator.observations import Hazard, Observations
from fmha_ref.gpu.plan import Plan

_KINDS = {  # the finding's kind, and its fix
    state.REGISTER_NOT_READY: ("missing_wait", "Wait for the load before its register is used or overwritten."),
    state.LDS_NOT_READY: ("missing_wait", "Wait for the copy before its LDS is used, and before any barrier between."),
    state.LDS_NOT_RETIRED: ("race", "Wait for the earlier access before the barrier between the two."),
    state.LDS_RACE: ("race", "Put a barrier between the two instructions."),
    state.GLOBAL_RACE: ("global_race", "Use atomics for both, or order them by a barrier, a flag or another launch."),
    state.LANES_COLLIDE: ("global_race", "Two lanes store different values to one address. Use an atomic, or a mask."),
    state.LDS_UNWRITTEN: ("unwritten_read", "LDS starts with whatever was there. Write it first."),
    state.VARIABLE_STRAY_WRITE: ("out_of_bounds_write", "Check the index into the __device__ variable."),
    state.LDS_STRAY_READ: ("out_of_bounds_read", "Check the index, and the launch's size of LDS."),
    state.LDS_STRAY_WRITE: ("out_of_bounds_write", "Check the index, and the launch's size of LDS."),
}
_OWN_MEMORY = {  # by the upper word of an address
    0: "registers",
    state.CODE_BASE >> 32: "arguments",
    state.SHARED_BASE >> 32: "LDS",
    state.PRIVATE_BASE >> 32: "scratch",
}


def hazard_findings(plan: Plan, stage: str, run: Observations, tensor_at: Callable[[int], Tensor]) -> Iterator[Finding]:
    """`tensor_at` gives the tensor through which an address is taken to go."""
    groups: dict[tuple[str, str], list[Hazard]] = {}
    for hazard in run.hazards.values():
        kind, _ = _KINDS[hazard.kind]
        name = _OWN_MEMORY.get(hazard.address >> 32) or tensor_at(hazard.address).name
        if state.CODE_BASE <= hazard.address < state.ARGUMENTS_BASE:
            name = "variables"
        groups.setdefault((kind, name), []).append(hazard)
    if ("race", "LDS") in groups:  # A read that overtakes its write finds nothing written. Only the cause is reported.
        groups.pop(("unwritten_read", "LDS"), None)
    for (kind, name), hazards in groups.items():
        first = hazards[0]
        tensor = None if first.address >> 32 in _OWN_MEMORY else tensor_at(first.address)
        base = tensor.allocation.base if tensor else first.address & ~state.M32
        offsets = [hazard.address - base for hazard in hazards] if tensor or name == "LDS" else []
        pairs = tuple(_pair(plan, stage, run, hazard) for hazard in hazards)
        is_stray = kind not in HAZARDS
        yield Finding(
            kind=kind,
            tensor=name,
            stage=stage,
            count=sum(hazard.count for hazard in hazards),
            ranges=merge_ranges((offset, offset + 4) for offset in offsets),
            workgroup=plan.owners.name(stage, first.workgroup),
            element=tensor.element_at(first.address) if tensor else f"LDS byte {offsets[0]}" if offsets else None,
            instruction=pairs[0].later if is_stray else str(pairs[0]),
            source=run.program.source_of(first.instruction) if is_stray else pairs[0].sources,
            pairs=() if is_stray else pairs,
            fix=pairs[0].fix,
            wording=plan.owners.wording,
        )


def _pair(plan: Plan, stage: str, run: Observations, hazard: Hazard) -> Pair:
    program = run.program
    other = f"wave {hazard.other_wave}"
    if hazard.other_workgroup != hazard.workgroup:
        other += " of " + plan.owners.wording.workgroup.format(*plan.owners.name(stage, hazard.other_workgroup))
    return Pair(
        later=program.describe(hazard.instruction),
        earlier=program.describe(hazard.other_instruction),
        later_wave=f"wave {hazard.wave}",
        earlier_wave=other,
        count=hazard.count,
        fix=_KINDS[hazard.kind][1],
        later_source=program.source_of(hazard.instruction),
        earlier_source=program.source_of(hazard.other_instruction),
    )
