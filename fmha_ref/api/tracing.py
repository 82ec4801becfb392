"""Looking inside one tile."""

import operator
from dataclasses import replace

from fmha_ref.api.checks import Subject, case_of
from fmha_ref.api.result import Result
from fmha_ref.families.kernel import Direction
from fmha_ref.problem.errors import BadInput
from fmha_ref.verify.trace import Trace, trace_tile


def trace(
    subject: Subject,
    *,
    batch: int = 0,
    head: int = 0,
    row: int = 0,
    key: int = 0,
    direction: Direction | None = None,
    kernel: str | None = None,
) -> Trace:
    """The model's intermediates in the tile that holds this query row and this key, each counted in its sequence.

    The subject is a result, a case file or a dump. If it has both passes, `direction` defaults to the forward.
    """
    case = case_of(subject, {})
    if isinstance(subject, Result):
        case = replace(case, kernel=subject.kernel)  # the build that ran, not only what was stated
    try:
        place = [operator.index(n) for n in (batch, head, row, key)]
    except TypeError as error:
        raise BadInput(f"batch, head, row and key are whole numbers: {error}") from error
    direction = direction or ("backward" if case.pass_ == "backward" else "forward")
    return trace_tile(replace(case, kernel=kernel or case.kernel), direction, *place)
