"""Reads the compiler's choices off a CK code object: which exponents it fused, and how it casts to bf16.

One workgroup runs with v_exp_f32 watched. The model computes its exponents twice, all fused and all unfused, and at
each key position the form whose values the machine code had is the object's.
"""

import re
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fmha_ref.arith.float_mode import ieee_mode
from fmha_ref.backends.emulator_order import emulation_for, workgroups_of
from fmha_ref.backends.interface import Settings, kernel_of
from fmha_ref.families.kernel import Direction, Kernel
from fmha_ref.families.plans.planner import make_plan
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
from fmha_ref.tiles import host
from fmha_ref.tiles.launch import Launcher
from fmha_ref.tiles.records import Backward, Forward
from fmha_ref.tiles.softmax import Rescale

_UNFUSED_KEYS = {"forward": "unfused_keys", "backward": "unfused_keys_backward"}
# What each rounding compiles to, once for every element or pair. Truncation needs no arithmetic.
_CASTS = {"nearest_even": r"v_cvt_pk_bf16_f32|v_bfe_u32 .*, 16, 1$", "nearest_away": r"v_add3_u32 .*, 1$"}
_FEWEST_CASTS = 8


class Switches(NamedTuple):
    spec: Spec
    undecided: tuple[str, ...]  # what this input gives the same bits for either way; it is left as it was given


def read_switches(case: Case, settings: Settings | None = None) -> Switches:
    """The case's kernel spec, with the switches of the objects that `settings.sources` names, or that it builds."""
    kernel, settings = kernel_of(case), settings or Settings()
    if not _has_switches(kernel):
        raise NotModelled(f"{kernel.spec.family} has no compiler switches to read; CK's kernels have")
    options: dict[str, Any] = {}
    undecided: list[str] = []
    sequence = max(case.problem.sequences, key=lambda each: each.seqlen_q * each.seqlen_k)
    head, tensors = Selection((sequence.batch,), (0,)), dict(case.tensors)
    for direction, pass_kernel in kernel.passes.items():
        if direction == "backward" and "forward" in kernel.passes:
            tensors |= _model(kernel.forward, case, tensors, head)
        # A query tile that sees every key, or a key tile that every row sees.
        middle = max(sequence.seqlen_q - pass_kernel.pipeline.tile.rows, 0) if direction == "forward" else 0
        selection = replace(head, rows=(middle,))
        seen, code = _exponents_of_machine_code(kernel, direction, case, tensors, selection, settings)
        votes = _votes(pass_kernel.pipeline, case, tensors, selection, seen)
        keys = np.where(votes[:-1] == 0, pass_kernel.pipeline.unfused, votes[:-1] > 0)
        options[_UNFUSED_KEYS[direction]] = tuple(np.flatnonzero(keys).tolist())
        if len(open_ := np.flatnonzero(votes[:-1] == 0)):
            undecided.append(f"{_UNFUSED_KEYS[direction]} at {format_list(tuple(open_.tolist()))}")
        if direction == "forward" and votes[-1]:
            options["rescale_fma"] = bool(votes[-1] < 0)
        elif direction == "forward":
            undecided.append("rescale_fma")
        if "bf16_cast" in pass_kernel.options:
            options["bf16_cast"] = _bf16_cast(code)
    return Switches(kernel.spec.with_options(**options), tuple(undecided))


def switch_notes(case: Case, kernel: Kernel, settings: Settings) -> list[str]:
    """Says so if the machine code's switches are not the spec's. No flag asks the compiler for a pattern."""
    if not _has_switches(kernel) or not all(each.seqlen_q * each.seqlen_k for each in case.problem.sequences):
        return []
    unfused = any(
        pass_kernel.pipeline.unfused_keys or not pass_kernel.options.get("rescale_fma", True)
        for pass_kernel in kernel.passes.values()
    )
    if not (unfused or settings.sources.code_objects):
        return []
    found = read_switches(case, settings).spec
    differing = [f"{name}={value}" for name, value in found.options.items() if kernel.spec.options.get(name) != value]
    return [f"The machine code has {','.join(differing)}, unlike the spec. Its model is {found}"] if differing else []


def _has_switches(kernel: Kernel) -> bool:
    return kernel.spec.family in ("ck_tile", "rocm_ck") or any(
        "rescale_fma" in h.options for h in kernel.passes.values()
    )


def _exponents_of_machine_code(
    kernel: Kernel, direction: Direction, case: Case, tensors: Tensors, selection: Selection, settings: Settings
) -> tuple[np.ndarray, CodeObject]:
    pipeline, plan = kernel.passes[direction].pipeline, make_plan(kernel, direction, case, settings.sources, tensors)
    (main,) = (launch for launch in plan.launches if launch.stage in ("forward", "dq_dk_dv"))
    first_key_tile = (0, 0, (selection.batches or (0,))[0]) if direction == "backward" and not main.remapped else None
    order = partial(workgroups_of, pipeline, case.problem, selection, "ascending", first_key_tile)
    emulation = replace(emulation_for(pipeline, settings), watch=r" v_exp_f32", races=False)
    plan = replace(plan.for_heads(selection), launches=(main,))
    run = run_plan(plan, emulation, order, whole=False).runs[main.stage]
    return np.unique(values_of(run.samples)), main.code


def _model(pipeline: Forward | Backward, case: Case, tensors: Tensors, selection: Selection) -> Tensors:
    memory = host.lay_out(pipeline, case.problem, case.placement, tensors)
    with ieee_mode(), np.errstate(all="ignore"):
        host.upload(memory, tensors)
        launcher = Launcher(memory, selection)
        launcher.forward(pipeline) if isinstance(pipeline, Forward) else launcher.backward(pipeline)
        return host.download(pipeline, memory)


def _exponents_of_model(
    pipeline: Forward | Backward, case: Case, tensors: Tensors, selection: Selection, unfused: bool
) -> list[np.ndarray]:
    """Tiles of [keys, rows]. The forward's have a further line, for the rescale factor."""
    tiles, keys = [], pipeline.tile.keys

    def exp2(x: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        if x.ndim == 2 and len(x) in (keys, keys + 1):
            tiles.append(x.copy())
        return pipeline.functions.exp2(x, out)

    changes: dict[str, Any] = {"functions": replace(pipeline.functions, exp2=exp2)}
    changes["unfused_keys"] = tuple(range(keys * unfused))
    if isinstance(pipeline, Forward) and pipeline.rescale in (Rescale.FUSED, Rescale.UNFUSED):
        changes["rescale"] = Rescale.UNFUSED if unfused else Rescale.FUSED
    _model(replace(pipeline, **changes), case, tensors, selection)
    return tiles


def _votes(
    pipeline: Forward | Backward, case: Case, tensors: Tensors, selection: Selection, seen: np.ndarray
) -> np.ndarray:
    """For each key position, and last for the rescale factor: positive if unfused, negative if fused."""
    votes = np.zeros(pipeline.tile.keys + 1, np.int64)
    forms = (_exponents_of_model(pipeline, case, tensors, selection, unfused) for unfused in (False, True))
    for tiles in zip(*forms, strict=True):
        fused, unfused = (np.isin(tile, seen) for tile in tiles)
        if (fused | unfused).all():  # otherwise the tile is another workgroup's
            votes[: len(fused)] += unfused.sum(1) - fused.sum(1)
    return votes


def _bf16_cast(code: CodeObject) -> str:
    listing = "\n".join(disassemble(code).values())
    counts = {name: len(re.findall(pattern, listing, re.M)) for name, pattern in _CASTS.items()}
    return max(counts, key=counts.__getitem__) if max(counts.values()) >= _FEWEST_CASTS else "truncate"
