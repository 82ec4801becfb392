"""All that `verify` does with a case, in one direction: resolve, compare, judge, explain."""

from dataclasses import replace

import numpy as np

from fmha_ref.arith.float_mode import ieee_mode
from fmha_ref.backends.interface import Run, Settings
from fmha_ref.files.ignoring import GAPS
from fmha_ref.problem.case import Case, unsettled_message
from fmha_ref.problem.errors import BadInput
from fmha_ref.verify.report.text import Verification
from fmha_ref.verify.resolve.candidates import Open, gate_spec, is_architecture
from fmha_ref.verify.resolve.confirm import resolve
from fmha_ref.verify.verdict import Policy, judge


def verify_case(
    case: Case, settings: Settings | None = None, policy: Policy | None = None, real: Run | None = None
) -> Verification:
    """The case's kernel may be an architecture alone. `real` is the run that gave the case's outputs, if we made it."""
    settings = settings or Settings()
    policy = policy or Policy()
    refuse_unread(case)
    with ieee_mode(), np.errstate(all="ignore"):
        resolution = resolve(case, settings, policy.open_)
        judgement = judge(resolution.comparison, policy, settings, real)
        comparison = judgement.comparison

        searched = policy.open_ is Open.EVERYTHING or is_architecture(str(case.kernel))
        pin = None
        if comparison.matches and (searched or not resolution.is_default):
            pin = resolution.build.flags(comparison.resolved, case)
        diagnosis = None
        if not comparison.matches or comparison.not_finite or policy.open_ is Open.EVERYTHING:
            from fmha_ref.verify.diagnose.diagnosis import Diagnosis, explain  # a pass does not pay for its imports

            try:
                diagnosis = explain(case, resolution, judgement, settings)
            except Exception as error:  # the verdict stands, whatever becomes of its explanation
                diagnosis = Diagnosis(error=repr(error))
    return Verification(judgement, pin, diagnosis)


def refuse_unread(case: Case, label: str | None = None) -> None:
    """A dump that may hold an output under a name that we do not know is refused before any work."""
    if any(each.kind == "output" for each in case.unused):
        message = unsettled_message(case.unused)
        raise BadInput(f"{label}: {message}" if label else message)


def verify_run(real: Run, settings: Settings | None = None, policy: Policy | None = None) -> Verification:
    """Hold a backend's run to its model. By default as a gate does: only the fusing that was not stated is open."""
    case = real.to_case()
    ignored = case.ignored
    if real.produced_by == "hardware" or real.kernel is None:  # nothing says what its outputs held before the run
        ignored += (GAPS,) if case.problem.features & {"padded_varlen", "min_seqlen_q"} else ()
    case = replace(
        case,
        kernel=gate_spec(real.kernel, real.case.kernel) if real.kernel else case.kernel,
        placement=replace(case.placement, states_fill=True),
        notes=(*case.notes, *real.notes),
        ignored=ignored,
        # The outputs of a dump that posed the problem play no part.
        unused=tuple(each for each in case.unused if each.kind != "output"),
        other_readings=(),
        per_head={},
    )
    return verify_case(case, settings, policy or Policy(Open.FUSING), real)
