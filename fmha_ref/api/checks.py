"""Checking outputs against the model, and addresses against their tensors."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, get_args

from fmha_ref.api.arrays import to_numpy
from fmha_ref.api.options import mask_of, selection_of
from fmha_ref.api.result import Result
from fmha_ref.atomics.report import MemoryReport
from fmha_ref.backends.interface import Settings
from fmha_ref.backends.model import walk
from fmha_ref.files.load import load_case
from fmha_ref.kernels.families import resolve
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.generate import make_problem
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.problem import Pass
from fmha_ref.problem.tensors import output_names
from fmha_ref.verify.examine import Leniency, examine
from fmha_ref.verify.verdicts import Verification

Subject = Result | str | os.PathLike[str]


def check(
    subject: Subject,
    *,
    kernel: str | None = None,
    threads: int | None = None,
    accept: Literal["legal", "near"] = "legal",
    identify: bool = False,
    report: str | os.PathLike[str] | None = None,
    **keywords: Any,
) -> Verification:
    """Compare a result, a case file or a dump with the model of its kernel.

    Outputs given by name (`o=...`, `dq=...`) take the place of the subject's own, which then only poses the problem.
    `batches`, `heads` and `rows` choose a part. `accept`, `identify` and `report` are as for `fmha-ref verify`.
    """
    outputs = {name: x for name, x in keywords.items() if name not in ("batches", "heads", "rows")}
    case, selection = case_of(subject, outputs), selection_of(keywords)
    case = replace(case, kernel=kernel or case.kernel, selection=case.selection if selection.whole else selection)
    found = examine(case, Settings(threads=threads), Leniency.of(accept, identify))
    if isinstance(subject, Result) and not outputs:
        found = found.seen_by(subject._run)
    if report is not None:
        from fmha_ref.verify.report.page import write_report

        write_report(os.fspath(report), {subject.backend if isinstance(subject, Result) else str(subject): found})
    return found


def assert_matches(subject: Subject, **keywords: Any) -> Verification:
    """As `check`, but raises AssertionError with the findings and the diagnosis unless it passes."""
    __tracebackhide__ = True
    verification = check(subject, **keywords)
    if not verification.passed:
        raise AssertionError(f"the outputs are not those of the kernel's model\n{verification}")
    return verification


def case_of(subject: Subject, outputs: Mapping[str, Any]) -> Case:
    if isinstance(subject, Result):
        if subject.kernel is None and not outputs:
            raise BadInput("a float64 result is no kernel's output: give the outputs to check, as in o=...")
        case = replace(subject._run.case, kernel=subject.kernel or subject._run.case.kernel)
        names = output_names(case.problem, case.pass_)
        outputs = outputs or {name: getattr(subject, name) for name in subject.tensors if name in names}
    elif isinstance(subject, str | os.PathLike | list | tuple):
        case = load_case(subject)
    else:
        raise BadInput(f"the subject is a {type(subject).__name__}; give a Result or a path, and outputs by name")
    if strangers := outputs.keys() - set(names := output_names(case.problem, case.pass_)):
        raise BadInput(f"{', '.join(sorted(strangers))}: the outputs of this pass are {', '.join(names)}")
    if not outputs:
        return case
    kept = {name: x for name, x in case.tensors.items() if name not in case.outputs}
    return replace(case, tensors=kept | {name: to_numpy(name, x) for name, x in outputs.items()})


def sanitize(
    kernel: str, *, pass_: Pass = "both", memory: Mapping[str, Any] | str = "{}", **problem: Any
) -> MemoryReport:
    """The memory report of a problem from its shape alone: `batch`, `heads`, `seqlen_q`, `hdim`, `mask`..."""
    if pass_ not in get_args(Pass):
        raise BadInput(f"pass_ is {pass_!r}; use one of {', '.join(get_args(Pass))}")
    given = {name: value for name, value in problem.items() if value is not None}
    shape = {name: value for name, value in given.items() if name != "causal"} | mask_of(given)
    posed, placement = make_problem(**shape), Placement.parse(memory)
    return walk(resolve(kernel, posed, pass_, placement), posed, placement)
