"""Faults that can be planted in any family's pipeline. A spec asks for one, and a diagnosis tries them on a dump.

`key_tail=unmasked` leaves the padded keys of the last tile unmasked, and `unmasked_backward` does so in the backward
alone. `borrowed_strides=dot_do_o.do:o` makes the stage dot_do_o address dO with the strides of O.
"""

from collections.abc import Iterable
from dataclasses import replace

from fmha_ref.families.defects import distinct_sequences, is_finite, misaddressed
from fmha_ref.families.kernel import Defect, PassKernel
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import Tensors
from fmha_ref.tiles.backward import Backward
from fmha_ref.tiles.forward import Forward
from fmha_ref.tiles.mask import FAR
from fmha_ref.tiles.pipeline import Pipeline

ALTERATIONS = ("key_tail", "borrowed_strides")
_STAGES = ("forward", "dot_do_o", "dq_dk_dv")
_ALIKE = ({"q", "o", "do", "dq"}, {"k", "v", "dk", "dv"})  # tensors with the same rows


def unmask_key_tail(pipeline: Forward | Backward) -> Forward | Backward:
    """The pipeline with the padded keys of its last tile visible."""
    return pipeline.with_window(lambda window: window._replace(keys=FAR))


def borrow_strides(pipeline: Forward | Backward, launches: Iterable[str], name: str, lender: str) -> Forward | Backward:
    """The pipeline with the tensor `name` addressed by the strides of `lender`, in those launches that it has."""
    for launch in launches:
        if guard := pipeline.guards.get(launch, {}).get(name):
            pipeline = pipeline.with_guard(launch, name, replace(guard, strides_of=lender))
    return pipeline


def is_altered(spec: Spec) -> bool:
    """Whether the spec asks for an alteration, which only the model can run."""
    return spec.options.get("key_tail", "masked") != "masked" or spec.options.get("borrowed_strides", "none") != "none"


def altered(spec: Spec, direction: str, pass_kernel: PassKernel, problem: Problem, placement: Placement) -> PassKernel:
    """The kernel with the spec's alterations, and with the defects that they cause."""
    defects = list(pass_kernel.defects)
    pipeline = pass_kernel.pipeline
    if spec.choice("key_tail", ("masked", "unmasked", "unmasked_backward")) in ("unmasked", f"unmasked_{direction}"):
        pipeline = unmask_key_tail(pipeline)
    for launch, name, lender in _borrowings(spec):
        if launch not in pipeline.guards:
            continue
        if not {name, lender} <= {layout.name for layout in pipeline.layouts} or name not in pipeline.guards[launch]:
            raise BadInput(f"borrowed_strides: {launch} cannot address {name} with the strides of {lender}")
        pipeline = borrow_strides(pipeline, [launch], name, lender)
        only_combined = name == "o" and "combine" in pipeline.guards  # another launch stores O
        if not only_combined and name in misaddressed(pipeline, launch, problem, placement):
            defects.append(_borrowed_strides(launch, name, lender))
    if _sees_padded_keys(pipeline, problem):  # A spec's own pad flags can cause this too.
        defects.append(_padded_keys(direction))
    fingerprint = pass_kernel.fingerprint if pipeline is pass_kernel.pipeline else None
    return pass_kernel._replace(pipeline=pipeline, fingerprint=fingerprint, defects=tuple(defects))


def _borrowed_strides(stage: str, name: str, lender: str) -> Defect:
    return Defect(
        "borrowed-strides",
        f"The stage {stage} addresses {name} with the strides of {lender}, which differ.",
        f"Give {name} and {lender} one layout.",
        findings=(name,),
    )


def _sees_padded_keys(pipeline: Pipeline, problem: Problem) -> bool:
    """Whether some workgroup computes scores beyond seqlen_k that its mask does not hide."""
    for sequence in distinct_sequences(pipeline.host_change.seen if pipeline.host_change else problem):
        window = pipeline.score.window(sequence)
        keys = sequence.seqlen_k
        if keys % pipeline.tile.block_n == 0 or keys >= min(window.keys, sequence.seqlen_q - 1 + window.x):
            continue
        work = pipeline.schedule(sequence, 0)
        if ((work.k_end > keys) & (work.split_end > keys)).any():
            return True
    return False


def _padded_keys(direction: str) -> Defect:
    avoid = "Mask the keys from seqlen_k on, or use a seqlen_k that is a multiple of the key tile."
    if direction == "forward":
        return Defect("padded-keys", "The padded keys of the last tile are not masked, and enter the softmax.", avoid)

    def overflowed(tensors: Tensors) -> bool:
        """A padded key's K is 0, so its dS reaches dQ only if that is not finite."""
        return not is_finite(tensors, "dq") and is_finite(tensors, "q", "k", "v", "o", "do")

    what = "The backward does not mask the padded keys, so where their P overflows dQ is NaN."
    return Defect("padded-keys-nan", what, avoid, shows_in=overflowed)


def _borrowings(spec: Spec) -> list[tuple[str, str, str]]:
    """The items of `borrowed_strides`, each as a stage, a tensor, and the tensor that lends its strides."""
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
