"""Why a result is unfit to become a golden. Bits that differ from the model's are no reason."""

from dataclasses import replace

from fmha_ref.backends.interface import Run, Settings
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import NoKernel, NotModelled
from fmha_ref.verify.accuracy import Float64Reference, is_affordable
from fmha_ref.verify.bits import all_finite, is_nan, rows_of
from fmha_ref.verify.compare import read_by_backward
from fmha_ref.verify.faults import Faults, assess, with_known
from fmha_ref.verify.known import Known
from fmha_ref.verify.resolve.candidates import Open
from fmha_ref.verify.resolve.confirm import resolve

_MAY_BE_INFINITE = ("bias", "sink", "lse")  # inputs in which -inf hides a key or marks a row without one


def faults_of_run(run: Run, known: Known, settings: Settings) -> list[str]:
    """A line for each way in which a backend's run is faulty."""
    if run.kernel is None:  # float64 is what the others are measured against
        return []
    case = run.to_case()
    is_model = run.produced_by == "model"
    faults = assess(run, known, threads=settings.threads) if is_model else _real_faults(run, case, known, settings)
    unstable = [f"{name} varies from run to run" for name in run.unstable]
    # The model's own faults are found from its addresses and defects, so there a sample will do.
    whole = not is_model or is_affordable(case)
    return [*_lines(faults), *unstable, *wrong_outputs(case, whole)]


def faults_of_outputs(case: Case, known: Known) -> list[str]:
    """The same for outputs that came from elsewhere. If they are the model's, so are their stray accesses."""
    return [*_lines(_modelled_faults(case, known, Settings()) or Faults()), *wrong_outputs(case)]


def wrong_outputs(case: Case, whole: bool = True) -> list[str]:
    """A line for each output that has a NaN which no input explains, or that is far from float64 attention."""
    lines = {}
    inputs = case.existing_inputs
    if all(not is_nan(x).any() if name in _MAY_BE_INFINITE else all_finite(x) for name, x in inputs.items()):
        for name, x in case.outputs.items():
            count = int(is_nan(x[rows_of(case.covered(name, x), x.shape)]).sum())
            if count:
                lines[name] = f"{name} is NaN in {count} elements, though no input is"
    accuracy = Float64Reference(case, whole=whole).measure(case.outputs)
    for name, closeness in accuracy.tensors.items() if accuracy else ():
        if closeness.far and name not in lines:
            errors = f"an error of {closeness.largest_error:.3g}, where rounding explains {closeness.limit:.3g}"
            lines[name] = f"{name} is far from float64 attention: {errors}"
    return list(lines.values())


def _real_faults(run: Run, case: Case, known: Known, settings: Settings) -> Faults:
    """A real kernel may have been fixed, so where its own accesses were seen, those of its model do not count."""
    assert run.kernel
    faults = None if run.kernel.unmodelled else _modelled_faults(case, known, settings, run)
    if faults is not None:
        return replace(faults, predicted=()) if run.memory else faults
    if run.memory is None:
        return Faults()
    return Faults(observed=with_known(run.memory, run.kernel, known, case.placement, case.existing_inputs, run).faults)


def _modelled_faults(case: Case, known: Known, settings: Settings, real: Run | None = None) -> Faults | None:
    """None unless a model gives these outputs, since otherwise its defects may not be this kernel's."""
    try:
        comparison = resolve(case, settings, Open.FUSING).comparison
    except (NoKernel, NotModelled):
        return None
    if not comparison.matches:
        return None
    return assess(comparison.model, known, real, read_by_backward(comparison.got), settings.threads)


def _lines(faults: Faults) -> list[str]:
    findings = [finding.title for finding in (*faults.predicted, *faults.observed)]
    return [*findings, *(f"known defect: {defect}" for defect in faults.defects)]
