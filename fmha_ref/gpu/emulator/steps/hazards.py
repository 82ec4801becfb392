"""The log of hazards: pairs of instructions whose order nothing guarantees."""

from fmha_ref.arith.jit import jit
from fmha_ref.gpu.emulator import state
from fmha_ref.gpu.emulator.native import records_of, words_at
from fmha_ref.gpu.emulator.state import GroupState

_hazard = records_of(state.HAZARD)
Party = tuple[int, int]  # an instruction, and the wave that ran it


@jit
def report(group: GroupState, kind: int, address: int, later: Party, earlier: Party, earlier_owner: int) -> None:
    """Log a hazard at a flat address, or count one more of its kind between the same two instructions.

    `earlier_owner` is the SEGMENT of the earlier access's workgroup, or 0 for this workgroup.
    """
    newest = words_at(group.newest_hazards)
    link = int(newest[later[0]])
    while link:
        hazard = _hazard(group.hazards, link - 1)
        if hazard.kind == kind and hazard.other == earlier[0]:
            hazard.count += 1
            return
        link = hazard.next
    if group.hazard_count < state.MAX_HAZARDS:
        hazard = _hazard(group.hazards, group.hazard_count)
        hazard.kind = kind
        hazard.address = address
        hazard.count = 1
        hazard.instruction, hazard.wave = later
        hazard.other, hazard.other_wave = earlier
        hazard.other_owner = earlier_owner
        hazard.next = newest[later[0]]
        group.hazard_count += 1
        newest[later[0]] = group.hazard_count
