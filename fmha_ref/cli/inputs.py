"""From INPUT and the flags to a case, or to the recipe for one."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from fmha_ref.backends.own_tensors import read_selection, with_pages_read
from fmha_ref.cli.flags import InputFlags, ProblemFlags, ShapeFlags, flag_name, given_flags
from fmha_ref.families.pasted.reader import looks_like_command, parse_command, refuse_other_command
from fmha_ref.families.profile import use_profile
from fmha_ref.families.registry import resolve
from fmha_ref.families.spec import Spec
from fmha_ref.files.dump_names import TENSORS
from fmha_ref.files.entries import shortlist
from fmha_ref.files.hints import GAPS, Hints, split_items, split_pairs
from fmha_ref.files.load import load_case, load_dumps
from fmha_ref.problem.case import Case, Reading
from fmha_ref.problem.errors import BadInput, FmhaError, NotModelled
from fmha_ref.problem.generate import described_problem
from fmha_ref.problem.masks import NO_MASK, Masking
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.problem import Pass
from fmha_ref.problem.selection import Selection
from fmha_ref.problem.tensors import input_names, logical_shapes
from fmha_ref.tiles.threads import thread_count
from fmha_ref.workflows.recipe import POISON, Recipe, usual_pass

CaseOrRecipe = TypeVar("CaseOrRecipe", Case, Recipe)


def read_input(flags: ProblemFlags, as_run: bool = False) -> Case | Recipe:
    """A case if INPUT names files. Otherwise a recipe, whose tensors are not made yet.

    A pasted forward that stores no LSE is normally run as its twin that does. With `as_run` it keeps its own instance.
    """
    words = flags.words
    given = given_flags(flags, ShapeFlags)
    pasted = _is_pasted(words)
    seeding: dict[str, Any] = {
        name: given.pop(name) for name in ("seed", "values") if name in given and (pasted or not words)
    }
    if words and given:
        raise BadInput(f"{flag_name(min(given))} describes generated inputs, and cannot be used with INPUT")
    if words and not pasted:
        return _load(words, flags)
    hints = hints_of(flags)
    if flags.layout or hints.shapes or hints.names or set(hints.ignore) - {GAPS}:
        raise BadInput("--layout, --shape, --map and --ignore describe a dump, and there is none")
    if words:
        recipe = _from_command(" ".join(words), flags.kernel, hints, as_run, seeding)
        flags = replace(flags, kernel=None)  # it is part of the recipe's spec now
    else:
        recipe = replace(_from_shape(given, hints), **seeding)
    return _with_flags(recipe, flags)


def read_whole_problem(flags: ProblemFlags) -> tuple[Case | Recipe, bool]:
    """The whole problem, for `sanitize`, and whether it has all its values. Zeros stand in for any that it lacks."""
    if not flags.words or _is_pasted(flags.words):
        return read_input(flags), True
    reading = replace(flags, only_batches=None, only_heads=None, only_rows=None)
    if flags.pass_ in ("both", "backward"):  # the file need not hold the backward's inputs
        reading = replace(reading, pass_=None)
    case = read_input(reading)
    assert isinstance(case, Case)
    pass_ = cast(Pass, flags.pass_ or _pass_of(case))
    shapes = logical_shapes(case.problem)
    zeros = {
        name: np.zeros(shapes[name], np.float32 if name == "lse" else case.tensors["q"].dtype)
        for name in input_names(case.problem, pass_)
        if name not in case.tensors
    }
    selection = Selection.parse(flags.only_batches, flags.only_heads, flags.only_rows)
    has_values = not (zeros or case.lacks_inputs) and (case.selection.whole or pass_ != "backward")
    return replace(case, pass_=pass_, tensors=case.tensors | zeros, selection=selection), has_values


def _pass_of(case: Case) -> Pass:
    """A dump without `do` may come from a program that has a backward too. Check that as well, if it has a kernel."""
    if "pass" not in case.unstated or usual_pass(case.problem) != "both" or not case.kernel:
        return case.pass_
    try:
        resolve(case.kernel, case.problem, "both", case.placement)
    except FmhaError:
        return case.pass_
    return "both"


def _is_pasted(words: list[str] | None) -> bool:
    """Whether INPUT is a test program's command line, and not a file."""
    return bool(words and not Path(words[0][:255]).exists() and looks_like_command(" ".join(words)))


def read_dumps(paths: list[str], flags: InputFlags, threads: int | None = None) -> dict[str, Case]:
    """The dumps to verify, each under a label for the report."""
    if _is_pasted(paths):
        parse_command(" ".join(paths))  # an error in the command line comes first
        raise BadInput(
            "a command line has no outputs to verify. Give its log or a dump of its tensors, "
            "or give the line to dispatch, sanitize or run"
        )
    _refuse_commands(paths)
    cases = {label: _dump_with_flags(case, flags) for label, case in load_dumps(paths, hints_of(flags)).items()}
    return {label: read_selection(case, thread_count(threads)) for label, case in cases.items()}


def case_of(given: Case | Recipe, threads: int | None = None) -> Case:
    """The case itself, or the one that the recipe makes."""
    return given if isinstance(given, Case) else given.case(thread_count(threads))


def placement_of(flags: InputFlags, stored: Placement) -> Placement:
    """The stored placement under --memory, --poison and --tight."""
    placement = Placement.parse(flags.memory or {}, over=stored)
    return replace(placement, fill=POISON if flags.poison else placement.fill, tight=flags.tight or placement.tight)


def _load(paths: list[str], flags: InputFlags) -> Case:
    """For commands that compute. They check no stored output, so an unused entry is a note and not an error."""
    _refuse_commands(paths)
    case = with_pages_read(_dump_with_flags(load_case(paths, hints_of(flags)), flags))
    inputs = [case.label(name) for name in case.inputs]
    unused = [f"{each.name} (it may be an option)" if each.kind == "option" else each.name for each in case.unused]
    unused = [name for name in unused if name not in inputs]
    return replace(case, notes=(*case.notes, f"not used: {shortlist(unused)}")) if unused else case


def _refuse_commands(paths: list[str]) -> None:
    refuse_other_command(" ".join(path for path in paths if not os.path.lexists(path)))


def _dump_with_flags(case: Case, flags: InputFlags) -> Case:
    """The flags hold for the dump's other readings too. A tensor that --memory places is a bystander, and in use."""

    def with_flags(other: Reading) -> Reading:
        return Reading(other.message, lambda: _with_flags(other.read(), flags))

    case = _with_flags(case, flags)
    bystanders = case.placement.tensors.keys() & case.tensors.keys() - TENSORS
    unused = tuple(each for each in case.unused if each.name not in bystanders)
    return replace(case, unused=unused, other_readings=tuple(map(with_flags, case.other_readings)))


def hints_of(flags: InputFlags) -> Hints:
    """What the flags say about how to read a dump, and about the problem's options."""
    return Hints(
        pass_=cast(Pass | None, flags.pass_),
        layout=",".join(flags.layout or ()),
        dtype=flags.dtype and flags.dtype.lower(),
        causal=flags.causal,
        shapes={name: _shape(name, text) for name, text in split_pairs(flags.shape, "--shape NAME=1x2x3x4")},
        names=dict(split_pairs(flags.map_, "--map q=NAME")),
        ignore=tuple(split_items(flags.ignore)),
        options={**flags.problem_options, "mask": flags.mask, "window": _window(flags.window)},
    )


def _shape(name: str, text: str) -> tuple[int, ...]:
    extents = re.split(r"\s*[x,]\s*", text.lower().strip("[]() "))
    if not all(re.fullmatch("[0-9]{1,10}", extent) for extent in extents):
        raise BadInput(f"the shape of {name} is {text!r}; write --shape {name}=1x2x3x4")
    return tuple(map(int, extents))


def _window(text: str | None) -> tuple[int, int] | None:
    sides = re.fullmatch(r"\s*(-?[0-9]{1,10})\s*,\s*(-?[0-9]{1,10})\s*", text or "")
    if text is not None and not sides:
        raise BadInput(f"--window is {text!r}; give left,right, where -1 is unbounded")
    return (int(sides[1]), int(sides[2])) if sides else None


def _from_shape(shape: dict[str, Any], hints: Hints) -> Recipe:
    shape |= {name: _lengths(name, text) for name, text in shape.items() if name.startswith(("seqlen", "starts"))}
    if "block_table" in shape:
        shape["block_table"] = _block_table(shape["block_table"])
    problem = described_problem(**shape, **_problem_fields(hints, NO_MASK))
    return Recipe(problem, hints.pass_ or usual_pass(problem))


def _from_command(line: str, kernel: str | None, hints: Hints, as_run: bool, seeding: dict[str, Any]) -> Recipe:
    """The recipe has the program's own inputs, unless they cannot be had or `seeding` asks for others."""
    pasted = parse_command(line)
    problem = replace(pasted.problem, **_problem_fields(hints, pasted.problem.masking))
    pass_ = hints.pass_ or pasted.pass_
    has_twin = pass_ == "forward" and problem.dtype in ("bf16", "fp16")
    kernel = pasted.kernel(kernel, with_lse=not (as_run and has_twin))
    recipe = replace(Recipe(problem, pass_, kernel, pasted.seed, pasted.values, pasted.placement), **seeding)
    if seeding:
        reason = f"{flag_name(min(seeding))} is given"
    elif pasted.pass_ == "forward" and pass_ != "forward":
        reason = "it has no backward"
    else:
        try:
            runner = pasted.inputs(Spec.parse(kernel), problem)
        except NotModelled as error:
            reason = str(error)
        else:
            notes = (f"the inputs are {runner.description}", *runner.notes, *pasted.notes)
            return replace(recipe, runner=runner, notes=notes)
    note = f"the inputs are {recipe.values} values from seed {recipe.seed}, and not those of {pasted.program}: {reason}"
    return replace(recipe, notes=(note, *pasted.notes))


def _problem_fields(hints: Hints, stored: Masking) -> dict[str, Any]:
    """The fields of Problem that the flags set."""
    fields = {**hints.options, **hints.masking(stored)._asdict()}
    if hints.dtype:
        fields["dtype"] = hints.dtype
    return fields


def _lengths(name: str, text: str) -> int | list[int]:
    listed = "," in text or name.startswith("starts")
    try:
        return [int(word) for word in text.rstrip(",").split(",")] if listed else int(text)
    except ValueError:
        raise BadInput(f"{flag_name(name)} is {text!r}; give a length, or a list such as 100,0,33") from None


def _block_table(text: str) -> list[list[int]]:
    """One sequence's pages may stand alone, as in `3,1`."""
    try:
        rows = json.loads(text if "[" in text else f"[{text}]")
    except (ValueError, RecursionError):
        rows = None
    if isinstance(rows, list) and not any(isinstance(row, list) for row in rows):
        rows = [rows]
    if not isinstance(rows, list) or not all(isinstance(row, list) and {*map(type, row)} <= {int} for row in rows):
        raise BadInput(f"--block-table is {text[:60]!r}; give a list of pages for each sequence, as in '[[3,1],[2]]'")
    return rows


def _with_flags(given: CaseOrRecipe, flags: InputFlags) -> CaseOrRecipe:
    if flags.profile:
        use_profile(flags.profile)
    placement = placement_of(flags, given.placement)
    selection = Selection.parse(flags.only_batches, flags.only_heads, flags.only_rows)
    selection.check(given.problem)
    selection = selection.within(given.selection)
    return replace(given, kernel=flags.kernel or given.kernel, placement=placement, selection=selection)
