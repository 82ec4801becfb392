"""Checking outputs against the model and addresses against their tensors, and looking inside one tile."""

import operator
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, get_args

from fmha_ref.api.attention import sources_for
from fmha_ref.api.keywords import OPTION_KEYWORDS, problem_fields, selection_of, takes_keywords
from fmha_ref.api.loaded import Loaded
from fmha_ref.api.result import Result
from fmha_ref.atomics.report import MemoryReport
from fmha_ref.backends.interface import Settings, with_checkout
from fmha_ref.backends.model import walk
from fmha_ref.backends.own_tensors import read_selection, without_file
from fmha_ref.backends.slot_probe import with_filled_slots
from fmha_ref.families import registry
from fmha_ref.families.choice import Choice, KernelInstance
from fmha_ref.families.kernel import Direction
from fmha_ref.families.spec import Spec
from fmha_ref.files.hints import GAPS, Hints
from fmha_ref.files.load import load_case
from fmha_ref.files.paged_outputs import with_row_axis
from fmha_ref.files.plain_files import FilePath
from fmha_ref.problem.arrays import Array, to_numpy
from fmha_ref.problem.case import Case, check_pass
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.generate import described_problem
from fmha_ref.problem.masks import Mask
from fmha_ref.problem.options import SHAPE_HELP, check_choice
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.problem import Pass, Problem
from fmha_ref.problem.tensors import output_names
from fmha_ref.tiles.threads import thread_count
from fmha_ref.verify.faults import with_known
from fmha_ref.verify.known import read_known
from fmha_ref.verify.report.page import check_report, write_report
from fmha_ref.verify.report.text import Verification
from fmha_ref.verify.steps import verify_case, verify_run
from fmha_ref.verify.trace import Trace, trace_tile
from fmha_ref.verify.verdict import Policy
from fmha_ref.verify.without_model import Float64Verification

Subject = Result | Loaded | FilePath
Words = str | Iterable[str] | None  # one, or several


def check(
    subject: Subject,
    *,
    kernel: str | None = None,
    threads: int | None = None,
    device: str = "cpu",
    accept: Words = None,
    identify: bool = False,
    strict: bool = False,
    known: FilePath | None = None,
    report: FilePath | None = None,
    overwrite: bool = False,
    ignore: Words = None,
    map: Mapping[str, str] | None = None,
    layout: str | None = None,
    mask: Mask | None = None,
    dtype: str | None = None,
    pass_: Pass | None = None,
    batches: Iterable[int] | None = None,
    heads: Iterable[int] | None = None,
    rows: Iterable[int] | None = None,
    **outputs: Array,
) -> Verification | Float64Verification:
    """Compare a result, a case file or a dump with the model of its kernel. The Verification is true if it passes.

    Outputs given by name (`o=...`, `dq=...`) are checked in place of the subject's own, on the subject's inputs.
    `batches`, `heads` and `rows` choose a part. The other keywords are the flags of `fmha-ref verify`.
    """
    policy = Policy.of(accept, identify, strict, read_known(known))
    if report is not None:
        check_report(report, overwrite, [*paths_of(subject), known])
    hints = Hints(
        ignore=words_of(ignore), names=map or {}, layout=layout, dtype=dtype, pass_=pass_, options={"mask": mask}
    )
    case = case_of(subject, outputs, hints)
    selection = selection_of(batches, heads, rows).within(case.selection)
    case = read_selection(replace(case, kernel=kernel or case.kernel, selection=selection), thread_count(threads))
    settings = Settings(threads=threads, device=device)
    found: Verification | Float64Verification
    if isinstance(subject, Result) and not outputs and subject._run.produced_by != "model":
        real = replace(subject._run, case=case, outputs=case.outputs)
        found = verify_run(real, settings, policy) if kernel is None else verify_case(case, settings, policy, real)
    else:
        found = verify_case(case, settings, policy)
    if report is not None:
        write_report(report, {subject.backend if isinstance(subject, Result) else str(subject): found})
    return found


def assert_matches(subject: Subject, **keywords: Any) -> Verification | Float64Verification:
    """As `check`, but raises AssertionError with the findings and the diagnosis unless it passes."""
    __tracebackhide__ = True
    verification = check(subject, **keywords)
    if not verification:
        raise AssertionError(verification.complaint)
    return verification


def case_of(subject: Subject, outputs: Mapping[str, Array], hints: Hints | None = None) -> Case:
    """The subject as a case, with these outputs if there are any. Its spec holds only what the user stated."""
    hints = hints or Hints()
    if isinstance(subject, Result | Loaded) and hints != Hints(ignore=hints.ignore):
        kind = type(subject).__name__
        raise BadInput(f"map, layout, mask, dtype and pass_ say how a dump is read, and the subject is a {kind}")
    if isinstance(subject, Loaded):
        case = subject._as_case()
        return with_outputs(case, outputs or case.outputs, hints.ignore) if outputs or hints.ignore else case
    if isinstance(subject, Result):
        if subject.kernel is None and not outputs:
            raise BadInput("a float64 result is no kernel's output: give the outputs to check, as in o=...")
        case = replace(subject._run.case, kernel=subject._run.case.kernel or subject.kernel)
        names = output_names(case.problem, case.pass_)
        outputs = outputs or {name: getattr(subject, name) for name in subject.tensors if name in names}
        return with_outputs(case, outputs, hints.ignore)
    if not isinstance(subject, str | os.PathLike | list | tuple):
        raise BadInput(f"the subject is a {type(subject).__name__}; give a Result or a path, and outputs by name")
    case = load_case(subject, hints)
    return with_outputs(case, outputs) if outputs else case


def paths_of(subject: object) -> list[FilePath]:
    """The files that a subject names."""
    items = subject if isinstance(subject, list | tuple) else [subject]
    return [item for item in items if isinstance(item, str | os.PathLike)]


def load(
    path: FilePath | list[FilePath],
    *,
    ignore: Words = None,
    map: Mapping[str, str] | None = None,
    layout: str | None = None,
    mask: Mask | None = None,
    dtype: str | None = None,
    pass_: Pass | None = None,
) -> Loaded:
    """Read a case file, or a dump's file, files or folder. Nothing in them is run. The keywords are as in `check`."""
    hints = Hints(
        ignore=words_of(ignore), names=map or {}, layout=layout, dtype=dtype, pass_=pass_, options={"mask": mask}
    )
    if not paths_of(path):
        raise BadInput(f"the path is a {type(path).__name__}; give a file, a folder or a list of files")
    return Loaded(without_file(load_case(path, hints), thread_count()))


def with_outputs(case: Case, outputs: Mapping[str, Array], ignore: tuple[str, ...] = ()) -> Case:
    """The case with these arrays in place of all its own outputs."""
    names = output_names(case.problem, case.pass_)
    unknown = outputs.keys() - set(names)
    if unknown:
        raise BadInput(f"{', '.join(sorted(unknown))}: the outputs of this pass are {', '.join(names)}")
    unknown = set(ignore) - outputs.keys() - {GAPS}
    if unknown:
        raise BadInput(f"ignore names {min(unknown)!r}, which is neither gaps nor one of {', '.join(outputs)}")
    arrays = {name: x for name, x in outputs.items() if name not in ignore}
    missing = [name for name, x in arrays.items() if x is None]
    if missing:
        raise BadInput(f"{', '.join(missing)} is None, so it cannot be checked. Give the array, or leave the name out")
    kept = {name: x for name, x in case.tensors.items() if name not in case.outputs}
    return replace(
        case,
        tensors=kept | {name: with_row_axis(case.problem, name, to_numpy(name, x)) for name, x in arrays.items()},
        unused=tuple(each for each in case.unused if each.kind != "output"),
        ignored=(*case.ignored, *ignore),
        other_readings=(),
        per_head={},
        digits={name: digits for name, digits in case.digits.items() if name in kept},
        labels={name: label for name, label in case.labels.items() if name in kept},
    )


def words_of(words: Words) -> tuple[str, ...]:
    """One word, several or none, as a tuple."""
    return (words,) if isinstance(words, str) else tuple(words or ())


@takes_keywords(SHAPE_HELP | OPTION_KEYWORDS)
def sanitize(
    kernel: str,
    *,
    pass_: Pass | None = None,
    memory: Mapping[str, Any] | str = "{}",
    known: FilePath | None = None,
    **options: Any,
) -> MemoryReport:
    """Report a kernel's stray accesses and unwritten outputs. This needs only shapes, and computes no values.

    `memory` places tensors, as in `forward`. `known` is a file of findings to accept, from `--write-known`.
    `memory={"fill": 255}` is `--poison`, under which one row of a paged problem is run to find a `stale_slot`.
    """
    problem = described_problem(**problem_fields(options))
    pass_ = _pass_for(problem, pass_)
    placement = Placement.parse(memory)
    resolved = registry.resolve(kernel, problem, pass_, placement)
    resolved.require_addresses()
    report = with_filled_slots(walk(resolved, problem, placement), resolved, problem, placement)
    return with_known(report, resolved, read_known(known), placement)


@takes_keywords(SHAPE_HELP | OPTION_KEYWORDS)
def dispatch(
    kernel: str,
    *,
    pass_: Pass | None = None,
    memory: Mapping[str, Any] | str = "{}",
    aiter_root: FilePath | None = None,
    ck_root: FilePath | None = None,
    **options: Any,
) -> dict[Direction, Choice[KernelInstance]]:
    """For each pass, the kernel that the library picks: its `name`, which is None if it has none. `print` says why.

    A checkout decides by its own tables or its generator.
    """
    problem = described_problem(**problem_fields(options))
    pass_ = _pass_for(problem, pass_)
    sources = sources_for("emulator", ck_root, aiter_root)
    spec, _ = with_checkout(Spec.parse(kernel), problem, sources)
    return registry.dispatch(spec, problem, pass_, Placement.parse(memory), sources)


def _pass_for(problem: Problem, pass_: Pass | None) -> Pass:
    """By default both passes, but paged KV has only a forward."""
    if pass_ is None:
        return "forward" if problem.paging else "both"
    check_choice("pass_", pass_, get_args(Pass))
    check_pass(problem, pass_)
    return pass_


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
