"""What `verify` does with a case, in order: resolve, compare, judge, explain."""

from dataclasses import replace

import numpy as np

from fmha_ref.arith.blas_threads import one_blas_thread
from fmha_ref.arith.float_mode import ieee_mode
from fmha_ref.backends.interface import Run, Settings
from fmha_ref.files.hints import GAPS
from fmha_ref.problem.case import Case, unsettled_message
from fmha_ref.problem.errors import BadInput
from fmha_ref.tiles.threads import thread_count
from fmha_ref.verify.report.text import Verification
from fmha_ref.verify.resolve.candidates import Open, gate_spec, is_architecture
from fmha_ref.verify.resolve.confirm import resolve
from fmha_ref.verify.verdict import Policy, judge
from fmha_ref.verify.without_model import Float64Verification, verify_against_float64


def verify_case(
    case: Case, settings: Settings | None = None, policy: Policy | None = None, real: Run | None = None
) -> Verification:
    """Check a case's outputs against the model of its kernel, whose spec may be an architecture alone.

    `real` is the run of the real kernel that gave those outputs, if this process made it.
    """
    settings = settings or Settings()
    policy = policy or Policy()
    refuse_unread(case)
    with ieee_mode(), one_blas_thread(), np.errstate(all="ignore"):
        resolution = resolve(case, settings, policy.open_)
        judgement = judge(resolution.comparison, policy, settings, real)
        comparison = judgement.comparison

        searched = policy.open_ is Open.EVERYTHING or is_architecture(str(case.kernel))
        pin = None
        if comparison.matches and (searched or resolution.undecided or not resolution.is_default):
            pin = resolution.pin(case)
        diagnosis = None
        if not comparison.matches or comparison.not_finite or policy.open_ is Open.EVERYTHING:
            from fmha_ref.verify.diagnose.diagnosis import Diagnosis, explain  # a pass does not pay for its imports

            try:
                diagnosis = explain(case, resolution, judgement, settings)
            except Exception as error:  # a diagnosis that breaks must not hide the verdict
                diagnosis = Diagnosis(error=repr(error))
    real_passes = real.kernel.passes.values() if real and real.kernel else ()
    other_objects = any(each.fingerprint is None for each in real_passes)
    return Verification(
        **vars(judgement),
        pin=pin,
        undecided=resolution.undecided,
        diagnosis=diagnosis,
        other_objects=other_objects,
        threads=thread_count(settings.threads),
    )


def refuse_unread(case: Case, label: str | None = None) -> None:
    """Refuse a dump that may hold an output under an unknown name, before any work is done."""
    if any(each.kind == "output" for each in case.unused):
        message = unsettled_message(case.unused)
        raise BadInput(f"{label}: {message}" if label else message)


def verify_run(
    real: Run, settings: Settings | None = None, policy: Policy | None = None
) -> Verification | Float64Verification:
    """Check a backend's run against its model, or against float64 attention if it has none.

    By default, as in a gate, only fusing that was not stated is open.
    """
    policy = policy or Policy(Open.FUSING)
    if real.kernel and real.kernel.unmodelled:
        return verify_against_float64(real, policy)
    return verify_case(case_of_run(real), settings, policy, real)


def case_of_run(real: Run) -> Case:
    """A backend's run as a dump, under the spec that it is held to."""
    case = real.to_case()
    ignored = case.ignored
    has_gaps = case.problem.features & {"padded_varlen", "min_seqlen_q"}
    if has_gaps and (real.produced_by == "hardware" or real.kernel is None):
        ignored += (GAPS,)  # nothing says what the outputs held before the run
    return replace(
        case,
        kernel=gate_spec(real.kernel, real.case.kernel) if real.kernel else case.kernel,
        placement=replace(case.placement, states_fill=True),
        notes=(*case.notes, *real.notes),
        ignored=ignored,
        # If the inputs came from a dump, that dump's own outputs play no part.
        unused=tuple(each for each in case.unused if each.kind != "output"),
        other_readings=(),
        per_head={},
    )
