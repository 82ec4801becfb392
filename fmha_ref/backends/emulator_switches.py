"""Reads a compiler's choices off a code object: which exponents it fused, and what else its family can tell.

One workgroup runs with v_exp_f32 watched. The model then computes its exponents twice, all fused and all unfused. At
each key position, the form whose values the machine code had is the object's.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fmha_ref.arith.float_mode import ieee_mode
from fmha_ref.backends.emulator_order import WorkgroupOrder, emulation_for
from fmha_ref.backends.interface import Settings, kernel_of
from fmha_ref.families.kernel import Direction, Kernel
from fmha_ref.families.plans.planner import compiled_passes, fusing_is_unsure, make_plan
from fmha_ref.families.plans.sources import MAIN_STAGES
from fmha_ref.families.registry import family_named
from fmha_ref.families.spec import Spec
from fmha_ref.gpu.code_object import CodeObject
from fmha_ref.gpu.emulator.device import run_plan
from fmha_ref.gpu.emulator.disassembler import disassemble
from fmha_ref.gpu.emulator.observations import values_of
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import NotModelled
from fmha_ref.problem.lists import format_list
from fmha_ref.problem.selection import Selection
from fmha_ref.problem.tensors import Tensors
from fmha_ref.tiles import host, runner
from fmha_ref.tiles.backward import Backward
from fmha_ref.tiles.elementwise import Rescale
from fmha_ref.tiles.forward import Forward
from fmha_ref.tiles.launch import Select
from fmha_ref.tiles.launches import launches_of
from fmha_ref.tiles.runner import Sink
from fmha_ref.tiles.work import Rect


class Switches(NamedTuple):
    """A spec with the options that were read off the machine code."""

    spec: Spec
    undecided: tuple[str, ...]  # what this input gives the same bits for either way; it is left as it was given


def read_switches(case: Case, settings: Settings | None = None) -> Switches:
    """The case's kernel spec, with the switches of the objects that `settings.sources` names, or that it builds."""
    settings = settings or Settings()
    kernel = kernel_of(case, settings.sources)
    plans = family_named(kernel.spec.family).plans
    fusings = compiled_passes(kernel)
    if plans is None or not fusings:
        raise NotModelled(f"this kernel of {kernel.spec.family} has no compiler switches to read")
    options: dict[str, object] = {}
    undecided = []
    sequence = max(case.problem.sequences, key=lambda each: each.seqlen_q * each.seqlen_k)
    one_head = Selection((sequence.batch,), (0,))
    tensors = dict(case.tensors)
    for direction, fusing in fusings.items():
        pass_kernel = kernel.passes[direction]
        pipeline = pass_kernel.pipeline
        if direction == "backward" and "forward" in kernel.passes:
            tensors |= _model(kernel.forward, case, tensors, one_head, Sink())
        # A query tile that sees every key, or a key tile that every row sees.
        row = max(sequence.seqlen_q - pipeline.tile.block_m, 0) if direction == "forward" else 0
        selection = replace(one_head, rows=(row,))
        seen, code = _exponents_of_machine_code(kernel, direction, case, tensors, selection, settings)
        votes = _votes(pipeline, case, tensors, selection, seen)

        key_votes = votes[:-1]
        as_given = np.isin(np.arange(len(key_votes)), pipeline.softmax.unfused_keys)
        unfused = np.where(key_votes == 0, as_given, key_votes > 0)
        options[fusing.positions] = tuple(np.flatnonzero(unfused).tolist())
        if tied := np.flatnonzero(key_votes == 0).tolist():
            undecided.append(f"{fusing.positions} at {format_list(tied)}")
        if fusing.rescale and votes[-1]:
            options[fusing.rescale] = bool(votes[-1] < 0)
        elif fusing.rescale:
            undecided.append(fusing.rescale)
        options |= plans.read_listing("\n".join(disassemble(code).values()), pass_kernel.options)
    return Switches(kernel.spec.with_options(**options), tuple(undecided))


def switch_notes(case: Case, kernel: Kernel, settings: Settings) -> list[str]:
    """A note if the machine code's switches are not the spec's."""
    has_scores = all(each.seqlen_q * each.seqlen_k for each in case.problem.sequences)
    if kernel.unmodelled or not (has_scores and compiled_passes(kernel) and fusing_is_unsure(kernel, settings.sources)):
        return []
    found = read_switches(case, settings).spec
    differing = [f"{name}={value}" for name, value in found.options.items() if kernel.spec.options.get(name) != value]
    return [f"The machine code has {','.join(differing)}, unlike the spec. Its model is {found}"] if differing else []


def _exponents_of_machine_code(
    kernel: Kernel, direction: Direction, case: Case, tensors: Tensors, selection: Selection, settings: Settings
) -> tuple[np.ndarray, CodeObject]:
    """Every operand of v_exp_f32 in the selected workgroups of the main kernel, and that kernel's object."""
    pipeline = kernel.passes[direction].pipeline
    plan = make_plan(kernel, direction, case, settings.sources, tensors)
    main = next(launch for launch in plan.launches if launch.stage in MAIN_STAGES)
    first_key_tile = (0, 0, (selection.batches or (0,))[0]) if direction == "backward" and not main.remapped else None
    order = WorkgroupOrder(pipeline, case.problem, selection, "ascending", first_key_tile)
    emulation = replace(emulation_for(pipeline, settings), watch=r" v_exp_f32", races=False)
    plan = replace(plan.for_heads(selection), launches=(main,))
    run = run_plan(plan, emulation, order, stored_rows=()).runs[main.stage]
    return np.unique(values_of(run.samples)), main.code


def _model(pipeline: Forward | Backward, case: Case, tensors: Tensors, selection: Selection, sink: Sink) -> Tensors:
    memory = host.lay_out(pipeline, case.problem, case.placement, tensors)
    select = Select(selection.slices(case.problem), selection.rows, selection.rows)
    with ieee_mode(), np.errstate(all="ignore"):
        host.upload(memory, tensors, pages=case.pages_to_copy)
        runner.run(launches_of(pipeline), memory, pipeline.ops, select, sink)
        return host.download(pipeline, memory)


def _exponents_of_model(
    pipeline: Forward | Backward, case: Case, tensors: Tensors, selection: Selection, unfused: bool
) -> list[np.ndarray]:
    """The model's operands of exp2, as tiles of [keys, rows]. A forward's have a last line for the rescale factor."""
    tiles: dict[Rect, np.ndarray] = {}

    def keep(name: str, rect: Rect, values: np.ndarray) -> None:
        if name == "exponent":
            tiles[rect] = values.T.copy()
        elif name == "alpha_exponent":
            tiles[rect] = np.vstack([tiles[rect], values])

    keys = tuple(range(pipeline.tile.block_n)) if unfused else ()
    if isinstance(pipeline, Backward):
        pipeline = replace(pipeline, softmax=replace(pipeline.softmax, unfused_keys=keys))
    else:
        rescale = pipeline.softmax.rescale
        if rescale in (Rescale.FUSED, Rescale.UNFUSED):
            rescale = Rescale.UNFUSED if unfused else Rescale.FUSED
        pipeline = replace(pipeline, softmax=replace(pipeline.softmax, unfused_keys=keys, rescale=rescale))
    _model(pipeline, case, tensors, selection, Sink(keep))
    return list(tiles.values())


def _votes(
    pipeline: Forward | Backward, case: Case, tensors: Tensors, selection: Selection, seen: np.ndarray
) -> np.ndarray:
    """For each key position, and last for the rescale factor: positive if unfused, negative if fused."""
    votes = np.zeros(pipeline.tile.block_n + 1, np.int64)
    forms = (_exponents_of_model(pipeline, case, tensors, selection, unfused) for unfused in (False, True))
    for tiles in zip(*forms, strict=True):
        fused, unfused = (np.isin(tile, seen) for tile in tiles)
        if (fused | unfused).all():  # otherwise the tile is another workgroup's
            votes[: len(fused)] += unfused.sum(1) - fused.sum(1)
    return votes
