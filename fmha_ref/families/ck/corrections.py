"""The corrections of CK's models, and the problems that each one reaches."""

from collections.abc import Iterator

from fmha_ref.families.ck.build import CkBuild
from fmha_ref.families.ck.forward_forms import skips_rescales
from fmha_ref.families.ck.instances import ForwardInstance
from fmha_ref.families.corrections import Correction
from fmha_ref.problem.problem import Problem

_ROW_SUM = Correction(
    "0.3.0", "under the conditional rescale, alpha * l is rounded before the row sum is added", "row_sum_fma=true"
)


def forward_corrections(build: CkBuild, problem: Problem, instance: ForwardInstance) -> Iterator[Correction]:
    """Those that may have changed this forward's result."""
    if skips_rescales(instance) and not build.row_sum_fma and problem.max_seqlen_k > instance.bn0:
        yield _ROW_SUM
