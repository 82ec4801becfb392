"""The `float64` backend: attention as defined. It needs no kernel, and its outputs are float64."""

from fmha_ref.backends.float64 import attention
from fmha_ref.backends.interface import Run, Settings
from fmha_ref.families.registry import family_of
from fmha_ref.families.spec import Spec
from fmha_ref.problem.case import Case
from fmha_ref.problem.tensors import output_names


def run(case: Case, settings: Settings) -> Run:
    if case.kernel:  # not used, but a file that is written keeps it
        family_of(Spec.parse(case.kernel))
    report = settings.progress
    tensors = attention(case, (lambda done, total: report(done / total)) if report else None)
    outputs = {name: tensors[name] for name in output_names(case.problem, case.pass_) if name in tensors}
    return Run(case=case, backend="float64", outputs=outputs, kernel=None)
