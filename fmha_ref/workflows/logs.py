"""Checks the elements that a runner's log prints: its reference against ours, and its outputs against the model.

The reference comes first. It needs no GPU, so if it is equal the inputs are the run's own, and if it is not there is no
verdict. A log has a few elements of an output at most, so it never passes.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from fmha_ref.backends import interface
from fmha_ref.backends.interface import Run, Settings
from fmha_ref.families.kernel import Kernel
from fmha_ref.families.pasted.command import Pasted, RunnerInputs
from fmha_ref.families.pasted.log import LoggedRun, PrintedElement
from fmha_ref.families.pasted.reader import parse_command
from fmha_ref.families.plans.planner import compiled_passes
from fmha_ref.families.registry import family_of, resolve
from fmha_ref.families.spec import Spec
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import BadInput, FmhaError, NotModelled
from fmha_ref.problem.problem import Problem, Sequence
from fmha_ref.problem.selection import Selection
from fmha_ref.problem.tensors import KEY_SIDE, Tensors, head_of, logical_shapes, output_names
from fmha_ref.verify.compare import compare
from fmha_ref.verify.faults import Faults, assess
from fmha_ref.verify.resolve.candidates import Open
from fmha_ref.verify.verdict import UNSETTLED, Policy, Verdict
from fmha_ref.workflows.recipe import Recipe

_FEWEST_REFERENCES = 3  # The usual inputs give outputs near 0.5, where one or two 16-bit values often agree by chance.


class Element(NamedTuple):
    """A printed element, and where it is in its sequence."""

    printed: PrintedElement
    head: int
    at: tuple[int, ...]  # the row, and the column unless it is of `lse`


class Build(NamedTuple):
    """A kernel that the run may have had, and the inputs of its program."""

    kernel: Kernel
    inputs: RunnerInputs
    may_fuse_otherwise: bool = False  # the user has stated none of the compiler's fusing


@dataclass(frozen=True)
class LogCheck:
    """One run of a log, beside our values for its elements."""

    run: LoggedRun
    build: Build
    batch: int
    elements: list[Element]
    references: list[np.generic]
    outputs: list[np.generic] | None = None  # the model's, if the reference is equal
    legal: bool = False  # Those that differ are of dq, and another order of the atomics gives them.
    faults: Faults = Faults()  # noqa: RUF009 - It is frozen.
    notes: tuple[str, ...] = ()

    @property
    def equal_references(self) -> list[bool]:
        """For each element, whether our reference prints as the log's."""
        pairs = zip(self.references, self.elements, strict=True)
        return [prints_as(ours, element.printed.reference) for ours, element in pairs]

    @property
    def equal_outputs(self) -> list[bool]:
        """For each element, whether the model's output prints as the log's."""
        pairs = zip(self.outputs or (), self.elements, strict=False)
        return [prints_as(ours, element.printed.output) for ours, element in pairs]

    @property
    def verdict(self) -> Verdict | None:
        """The verdict on the printed elements. There is none unless the inputs are the run's."""
        if self.outputs is None:
            return None
        if not (all(self.equal_outputs) or self.legal):
            return "different"
        return "faulty" if self.faults else "legal" if self.legal else "identical"

    def exit_status(self, policy: Policy) -> int:
        """1 for a failure. Otherwise 2, since most elements are not checked."""
        return policy.exit_status(self.verdict, all_checked=False) if self.verdict else UNSETTLED


def printed(value: float | np.generic) -> str:
    """A value as a runner prints it. These 7 digits tell any two 16-bit values apart, but not every two of float32."""
    return f"{float(value):.7g}"


def prints_as(ours: np.generic, logged: float) -> bool:
    """Whether the two are equal as far as the log tells."""
    return printed(ours) == printed(logged)


def runs_to_check(runs: list[LoggedRun], command: str | None) -> list[LoggedRun]:
    """The runs that print elements. `command` is the user's, for the runs that have its shape and no command."""
    failed = [run for run in runs if run.elements]
    if not failed:
        raise BadInput(
            "the log prints no `out[i] != ref[i]` of attention's outputs, so there is nothing to check. "
            "A runner prints them only with -v=1, when it fails, and on its standard error"
        )
    if command is None:
        return failed
    problem = parse_command(command).problem
    meant = [run for run in failed if run.command is None and run.fits(problem)]
    if not meant:
        raise BadInput("the command is not used: each run that prints elements has its own command, or another shape")
    return [replace(run, command=command) if run in meant else run for run in failed]


def check_run(run: LoggedRun, kernel: str, policy: Policy, settings: Settings) -> LogCheck:
    """Check one run. What `kernel` leaves out is open, unless the policy is strict."""
    pasted = _pasted(run)
    problem = pasted.problem
    sequences = [each for each in problem.sequences if run.batch in (None, each.batch)]
    builds = _builds(pasted, run, kernel, policy)
    located = [(sequence, elements) for sequence in sequences if (elements := _located(run, pasted, sequence))]
    if not located:
        raise BadInput("the log prints an element or a batch entry that the command's problem does not have")
    builds_with: dict[RunnerInputs, list[Build]] = {}
    for build in builds:
        builds_with.setdefault(build.inputs, []).append(build)
    unequal = []
    for inputs, alike in builds_with.items():
        tensors = inputs.draw("forward" if pasted.pass_ == "forward" else "both", Selection())  # without o and lse
        for sequence, elements in located:
            heads = sorted({each.head for each in elements})
            rows = sorted({each.at[0] for each in elements})
            references = {head: inputs.reference(tensors, sequence, head, rows) for head in heads}
            values = [references[each.head][each.printed.tensor][each.at] for each in elements]
            check = LogCheck(run, alike[0], sequence.batch, elements, values)
            if all(check.equal_references):
                selection = Selection((sequence.batch,), tuple(heads), tuple(rows))
                recipe = Recipe(problem, pasted.pass_, placement=pasted.placement, selection=selection, runner=inputs)
                return _with_model(check, recipe.case(), alike, policy, settings)
            unequal.append(check)
    return max(unequal, key=lambda check: sum(check.equal_references))


def _pasted(run: LoggedRun) -> Pasted:
    if run.command is None:
        raise BadInput(
            'the log has no command for this run. Give it after the file, in quotes: "tile_example_fmha_fwd -b=1 ...". '
            "For a run of CK's gtest programs, add -seed=123456"
        )
    pasted = parse_command(run.command)
    if not run.fits(pasted.problem):
        raise BadInput("the command before this run has another type or shape than the run's own first line")
    if pasted.unknown_reference:
        raise NotModelled(pasted.unknown_reference)
    return pasted


def _builds(pasted: Pasted, run: LoggedRun, kernel: str, policy: Policy) -> list[Build]:
    """The builds that differ on this problem. Those whose instance the log names come first."""
    builds: dict[Hashable, Build] = {}
    errors = []
    for spec in _specs(pasted, kernel, policy):
        try:
            resolved = resolve(spec, pasted.problem, pasted.pass_, pasted.placement)
            states_fusing = spec.options.keys() & family_of(spec).builds(spec.arch).fusing_options
            build = Build(resolved, pasted.inputs(spec, pasted.problem), may_fuse_otherwise=not states_fusing)
        except FmhaError as error:
            errors.append(error)
            continue
        builds.setdefault((build.inputs, _identity(build.kernel)), build)
    if not builds:
        raise type(errors[0])(f"the run cannot be repeated: {errors[0]}")
    return sorted(builds.values(), key=lambda build: not _is_named(build.kernel, run))


def _specs(pasted: Pasted, kernel: str, policy: Policy) -> Iterator[Spec]:
    """The spec itself, and then its other releases and casts."""
    spec = Spec.parse(pasted.kernel(kernel, with_lse=pasted.problem.dtype not in ("bf16", "fp16")))
    yield spec
    if policy.open_ == Open.FUSING:
        return
    stated = Spec.parse(kernel if ":" in kernel else f"{spec.family}:{kernel}").options
    for change in family_of(spec).builds(spec.arch).shared:
        options = {name: value for name, value in change.items() if value is not None}
        yield spec.with_options(**(options if policy.open_ == Open.EVERYTHING else {**options, **stated}))


def _identity(kernel: Kernel) -> Hashable:
    (pass_kernel,) = kernel.passes.values()
    if pass_kernel.key is None:
        return str(kernel)
    options = {name: str(value) for name, value in pass_kernel.options.items() if name not in pass_kernel.key.covers}
    return pass_kernel.key.value, frozenset(options.items())


def _is_named(kernel: Kernel, run: LoggedRun) -> bool:
    return all(name.rpartition("/")[2].removesuffix(".co") in run.heading for name in kernel.instances.values())


def _located(run: LoggedRun, pasted: Pasted, sequence: Sequence) -> list[Element]:
    """The run's elements, or none if one of them does not exist in this sequence."""
    elements = []
    for each in run.elements:
        shape = (pasted.problem.heads, *_head_shape(pasted.problem, each.tensor, sequence))
        if each.tensor not in output_names(pasted.problem, pasted.pass_) or each.place >= np.prod(shape):
            return []
        head, *at = map(int, np.unravel_index(each.place, shape))
        elements.append(Element(each, head, tuple(at)))
    return elements


def _head_shape(problem: Problem, name: str, sequence: Sequence) -> tuple[int, ...]:
    rows = sequence.seqlen_k if name in KEY_SIDE else sequence.seqlen_q
    if name == "lse":
        return (rows,)
    return rows, sequence.seqlen_k if name == "dbias" else logical_shapes(problem)[name][-1]


def _with_model(check: LogCheck, case: Case, builds: list[Build], policy: Policy, settings: Settings) -> LogCheck:
    """Add the outputs of the first build that gives the printed ones, or else those of the likeliest."""
    named = [build for build in builds if _is_named(build.kernel, check.run)]
    tried = []
    likely = named or builds
    for build in chain(likely, _fused_otherwise(likely[0], case)):
        runs = _run_heads(replace(case, kernel=str(build.kernel)), settings)
        outputs = [_output(runs[each.head], check.batch, each) for each in check.elements]
        check = replace(check, build=build, outputs=outputs)
        if all(check.equal_outputs):
            break
        tried.append((check, runs))
    else:
        check, runs = tried[0]
    notes = list(check.build.inputs.notes)
    if len({printed(value) for value in check.references}) < _FEWEST_REFERENCES:
        notes.append("the log prints so few values of its reference that other inputs may give them too")
    if not named and "fmha_" in check.run.heading:
        notes.append(
            f"the log names another kernel than the model's {', '.join(check.build.kernel.instances.values())}"
        )
    if check.run.unread:
        notes.append(f"{check.run.unread} more lines are cut short, or are of another tensor, and are not checked")
    faults = next(
        filter(None, (assess(run, policy.known, threads=settings.threads) for run in runs.values())), Faults()
    )
    return replace(check, legal=_is_legal(check, runs, settings), faults=faults, notes=tuple(notes))


def _fused_otherwise(build: Build, case: Case) -> Iterator[Build]:
    """The build with each other fusing that a compiler was seen to choose."""
    for fusing in compiled_passes(build.kernel).values() if build.may_fuse_otherwise else ():
        for change in fusing.seen[1:]:
            spec = build.kernel.spec.with_options(**change)
            yield build._replace(kernel=resolve(spec, case.problem, case.pass_, case.placement))


def _run_heads(case: Case, settings: Settings) -> dict[int, Run]:
    """Each head runs alone, since a runner compares dk, dv and dbias before any sum over heads."""
    per_head: Tensors = {}
    if case.pass_ == "backward" and case.problem.group > 1:
        shapes = logical_shapes(replace(case.problem, kv_heads=case.problem.heads))
        per_head = {name: np.zeros(shapes[name], case.tensors["q"].dtype) for name in ("dk", "dv")}
    alone = {head: replace(case.selection, heads=(head,)) for head in case.selection.heads or ()}
    return {
        head: interface.run(replace(case, selection=selection, per_head=per_head), settings=settings)
        for head, selection in alone.items()
    }


def _output(run: Run, batch: int, element: Element) -> np.generic:
    name = element.printed.tensor
    problem = run.case.problem
    tensor = (run.outputs | run.per_head).get(name)
    if tensor is None:
        raise BadInput(f"the log prints {name}, which the command's kernel does not store")
    return head_of(problem, name, tensor, problem.sequences[batch], element.head)[element.at]


def _is_legal(check: LogCheck, runs: dict[int, Run], settings: Settings) -> bool:
    """Whether only elements of dq differ, and another order of its atomic adds can give them."""
    differing = [each for each, equal in zip(check.elements, check.equal_outputs, strict=True) if not equal]
    if {each.printed.tensor for each in differing} != {"dq"}:
        return False
    for head in {each.head for each in differing}:
        case = runs[head].case
        dq = runs[head].outputs["dq"].copy()
        rows = head_of(case.problem, "dq", dq, case.problem.sequences[check.batch], head)
        for each in differing:
            if each.head == head:
                rows[each.at] = each.printed.output
        if not compare(replace(case, tensors=case.tensors | {"dq": dq}, per_head={}), settings).matches:
            return False
    return True
