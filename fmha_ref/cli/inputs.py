"""From INPUT and the flags to a case, or to the recipe for one."""

import os
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any, TypeVar

from fmha_ref.cli.flags import Common, Shape
from fmha_ref.families.pasted.reader import looks_like_command, parse_command, refuse_other_command
from fmha_ref.families.profile import use_profile
from fmha_ref.files.ignoring import GAPS
from fmha_ref.files.load import Hints, load_case, load_dumps
from fmha_ref.files.names import TENSORS, shortlist
from fmha_ref.problem.case import Case, Reading
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.generate import make_problem
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.selection import Selection
from fmha_ref.workflows.recipe import POISON, Recipe, usual_pass

Posed = TypeVar("Posed", Case, Recipe)
# Flags that set the field of a Problem with their own name.
_PROBLEM_FLAGS = [field.name for field in fields(Problem) if field.name != "dtype" and hasattr(Common, field.name)]


def pose(words: list[str] | None, common: Common, shape: Shape, as_run: bool = False) -> Case | Recipe:
    """With `as_run`, a pasted forward that stores no LSE keeps its own instance, in place of the twin that does."""
    given = {name: value for name, value in asdict(shape).items() if value is not None}
    pasted = is_pasted(words)
    if words and (extra := given.keys() - ({"seed", "values"} if pasted else set())):
        raise BadInput(f"--{min(extra).replace('_', '-')} describes generated inputs, and cannot be used with INPUT")
    if words and not pasted:
        return load(words, common)
    hints = _hints(common)
    if common.layout or hints.shapes or hints.names or set(hints.ignore) - {GAPS}:
        raise BadInput("--layout, --shape, --map and --ignore describe a dump, and there is none")
    recipe = _pasted(" ".join(words), common, hints, as_run) if words else _from_flags(given, hints)
    recipe = replace(recipe, **{name: given[name] for name in ("seed", "values") if name in given})
    return _with_flags(recipe, common if not words else replace(common, kernel=None))


def is_pasted(words: list[str] | None) -> bool:
    return bool(words and not Path(words[0][:255]).exists() and looks_like_command(" ".join(words)))


def load(paths: list[str], common: Common) -> Case:
    """For commands that compute. Outputs play no part in them, so what is unused is only named."""
    _refuse_commands(paths)
    case = _read_with_flags(load_case(paths, _hints(common)), common)
    inputs = [case.labels.get(name, name) for name in case.inputs]
    unused = [each.name + " (it may be an option)" * (each.kind == "option") for each in case.unused]
    unused = [name for name in unused if name not in inputs]
    return replace(case, notes=(*case.notes, f"not used: {shortlist(unused)}")) if unused else case


def load_each(paths: list[str], common: Common) -> dict[str, Case]:
    """The dumps to verify, by a label for each."""
    if is_pasted(paths):
        parse_command(" ".join(paths))  # one that is not understood is told so first
        raise BadInput(
            "a command line has no outputs to verify. Give it to dispatch, sanitize or run, or dump its tensors"
        )
    _refuse_commands(paths)
    return {label: _read_with_flags(case, common) for label, case in load_dumps(paths, _hints(common)).items()}


def _refuse_commands(paths: list[str]) -> None:
    refuse_other_command(" ".join(path for path in paths if not os.path.lexists(path)))


def _read_with_flags(case: Case, common: Common) -> Case:
    """The flags hold for the dump's other readings too. A tensor that --memory places is a bystander, and in use."""

    def with_flags(other: Reading) -> Reading:
        return Reading(other.message, lambda: _with_flags(other.read(), common))

    case = _with_flags(case, common)
    bystanders = case.placement.tensors.keys() & case.tensors.keys() - TENSORS
    unused = tuple(each for each in case.unused if each.name not in bystanders)
    return replace(case, unused=unused, other_readings=tuple(map(with_flags, case.other_readings)))


def case_of(posed: Case | Recipe) -> Case:
    return posed if isinstance(posed, Case) else posed.case()


def placement_of(common: Common, stored: Placement) -> Placement:
    placement = Placement.parse(common.memory or {}, over=stored)
    return replace(placement, fill=POISON if common.poison else placement.fill, tight=common.tight or placement.tight)


def _hints(common: Common) -> Hints:
    return Hints.parse(
        pass_=common.pass_,
        layout=common.layout,
        dtype=common.dtype,
        causal=common.causal,
        shapes=common.shape,
        names=common.map_,
        ignore=common.ignore,
        softmax_scale=common.scale,
        launch_seqlen_q=common.max_seqlen_q,
        launch_seqlen_k=common.max_seqlen_k,
        **{name: getattr(common, name) for name in _PROBLEM_FLAGS},
    )


def _from_flags(given: dict[str, Any], hints: Hints) -> Recipe:
    keywords = {name: value for name, value in given.items() if name not in ("seed", "values")}
    keywords |= {name: _lengths(name, text) for name, text in given.items() if name.startswith(("seqlen", "starts"))}
    problem = make_problem(**keywords, **_options(hints, {}))
    return Recipe(problem, hints.pass_ or usual_pass(problem))


def _pasted(line: str, common: Common, hints: Hints, as_run: bool) -> Recipe:
    pasted = parse_command(line)
    problem = replace(pasted.problem, **_options(hints, {"mask": pasted.problem.mask, "window": pasted.problem.window}))
    pass_ = hints.pass_ or pasted.pass_
    kernel = pasted.kernel(common.kernel, with_lse=not (as_run and pass_ == "forward"))
    return Recipe(problem, pass_, kernel, pasted.seed, pasted.values, pasted.placement, notes=pasted.notes)


def _options(hints: Hints, stored: dict[str, Any]) -> dict[str, Any]:
    return hints.override(stored) | ({"dtype": hints.dtype} if hints.dtype else {})


def _lengths(name: str, text: str) -> int | list[int]:
    listed = "," in text or name.startswith("starts")
    try:
        return [int(word) for word in text.rstrip(",").split(",")] if listed else int(text)
    except ValueError:
        raise BadInput(f"--{name.replace('_', '-')} is {text!r}; give a length, or a list such as 100,0,33") from None


def _with_flags(posed: Posed, common: Common) -> Posed:
    if common.profile:
        use_profile(common.profile)
    placement = placement_of(common, posed.placement)
    selection = Selection.parse(common.only_batches, common.only_heads, common.only_rows)
    selection.check(posed.problem)
    selection = selection.within(posed.selection)
    return replace(posed, kernel=common.kernel or posed.kernel, placement=placement, selection=selection)
