"""Spec options that alter any family's record, to reproduce a fault of a kernel that is not modelled itself."""

from dataclasses import replace
from typing import Any

from fmha_ref.kernels.kernel import Half
from fmha_ref.kernels.spec import Spec
from fmha_ref.problem.errors import BadInput
from fmha_ref.tiles.mask import FAR
from fmha_ref.tiles.records import Stage

ALTERATIONS = ("key_tail", "borrowed_strides")
_STAGES = {"forward": ("forward", "main"), "dot_do_o": ("backward", "dot_do_o"), "dq_dk_dv": ("backward", "main")}
_ALIKE = ({"q", "o", "do", "dq"}, {"k", "v", "dk", "dv"})


def is_altered(spec: Spec) -> bool:
    return spec.options.get("key_tail", "masked") != "masked" or spec.options.get("borrowed_strides", "none") != "none"


def altered(spec: Spec, direction: str, half: Half) -> Half:
    pipeline: Any = half.pipeline
    if spec.choice("key_tail", ("masked", "unmasked", "unmasked_backward")) in ("unmasked", f"unmasked_{direction}"):
        window = pipeline.window
        pipeline = replace(pipeline, window=lambda sequence: window(sequence)._replace(keys=FAR))
    for stage_name, name, lender in _borrowings(spec):
        if _STAGES[stage_name][0] == direction:
            stage: Stage = getattr(pipeline, field := _STAGES[stage_name][1])
            if not {name, lender} <= {layout.name for layout in pipeline.layouts} or name not in stage.guards:
                raise BadInput(f"borrowed_strides: {stage_name} cannot address {name} with the strides of {lender}")
            guards = {**stage.guards, name: replace(stage.guards[name], strides_of=lender)}
            pipeline = replace(pipeline, **{field: stage._replace(guards=guards)})
    if pipeline is half.pipeline:
        return half
    return half._replace(pipeline=pipeline, evidence=replace(half.evidence, order="source"))


def _borrowings(spec: Spec) -> list[tuple[str, str, str]]:
    """`dot_do_o.do:o` says that this stage addresses do with the strides of o."""
    found = []
    for item in spec.options.get("borrowed_strides", "none").split("+"):
        stage, _, pair = item.partition(".")
        name, _, lender = pair.partition(":")
        if stage in _STAGES and any({name, lender} <= alike for alike in _ALIKE):
            found.append((stage, name, lender))
        elif item != "none":
            raise BadInput(
                f"borrowed_strides={item} is not STAGE.TENSOR:OTHER, as in dot_do_o.do:o. The stages are "
                f"{', '.join(_STAGES)}, and the two tensors must have the same rows"
            )
    return found
