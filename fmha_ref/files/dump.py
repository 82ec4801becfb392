"""From whatever a dump holds to a case. Each thing inferred on the way becomes a note."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from fmha_ref.files import dump_layouts, names
from fmha_ref.files.dump_types import restore_types, type_of_word
from fmha_ref.files.hints import LAYOUTS, Hints
from fmha_ref.files.stored import Entries, describe
from fmha_ref.files.stored_options import StoredOptions, check_max_seqlens, describe_options, problem_options
from fmha_ref.problem.case import Case, infer_problem
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.tensors import BACKWARD_OUTPUTS, LENGTHS, Tensors

_LAYOUT_WORDS = {layout: layout for layout in LAYOUTS} | {"thd": "bshd", "kvpacked": "bshd", "qkvpacked": "bshd"}


def case_of_dump(entries: Entries, hints: Hints, notes: list[str]) -> Case:
    known, sources = names.rename(entries, hints.names, notes)
    _require_inputs(known, entries)
    stored = StoredOptions({name: value for name, value in known.items() if name not in names.TENSORS})
    element = type_of_word(hints.dtype or stored.word("dtype"))
    tensors, digits = _tensors(known, sources, element, hints, notes)
    tensors = _with_lengths(dump_layouts.shape_inputs(tensors, notes))
    inputs, layout = dump_layouts.arrange_inputs(tensors, hints.layout or _stored_layout(stored, notes), notes)
    tensors = dump_layouts.with_leading_axes(tensors | inputs)

    given = problem_options(stored, infer_problem(tensors).max_seqlen_k)
    options = hints.override(given)
    problem = infer_problem(tensors, **options)
    check_max_seqlens(stored, problem, notes)
    describe_options(stored, options, problem, notes)

    rest = {name: x for name, x in tensors.items() if name not in (*inputs, *LENGTHS)}
    tensors = inputs | dump_layouts.arrange_rest(rest, problem, layout, notes)
    return Case(
        problem,
        hints.pass_ or _pass(tensors, stored),
        tensors,
        kernel=_kernel(stored, notes),
        placement=Placement().with_strides_of(tensors),
        notes=tuple(notes),
        digits={name: count for name, count in digits.items() if name in tensors},
        labels={name: names.printable(theirs) for name, theirs in sources.items() if name in tensors},
    )


def with_outputs(case: Case, entries: Entries, hints: Hints, notes: list[str]) -> Case:
    """A case file's problem and inputs, with outputs from other files in place of its own."""
    known, sources = names.rename(entries, hints.names, notes)
    if not known:
        return replace(case, notes=(*case.notes, *notes))
    if strangers := [sources[name] for name in known if name not in ("o", "lse", "dqkv", "dkv", *BACKWARD_OUTPUTS)]:
        raise BadInput(f"beside a case file, other files may hold only outputs, and {', '.join(strangers)} is none")
    tensors, digits = _tensors(known | {"q": case.tensors["q"]}, sources, case.tensors["q"].dtype, hints, notes)
    del tensors["q"]
    outputs = dump_layouts.arrange_rest(tensors, case.problem, hints.layout or "bshd", notes)
    notes.append(f"the inputs are the case file's; {', '.join(outputs)} come from the other files")
    return replace(case, tensors=case.inputs | outputs, evidence=None, notes=(*case.notes, *notes), digits=digits)


def _require_inputs(known: Entries, entries: Entries) -> None:
    present = set(known) | set("qkv" if "qkv" in known else "kv" if "kv" in known else "")
    if missing := [name for name in "qkv" if name not in present]:
        raise BadInput(
            f"the dump has no {', '.join(missing)}. It has {names.listing(entries, entries)}. "
            f"Name each tensor as in --map {missing[0]}=NAME"
        )


def _tensors(
    known: Entries, sources: dict[str, str], element: np.dtype | None, hints: Hints, notes: list[str]
) -> tuple[Tensors, dict[str, int]]:
    """Typed, shaped as the user says, and unpacked. `--shape` takes our name or the dump's."""
    ours = {theirs: name for name, theirs in sources.items()}
    shapes = {ours.get(name) or names.our_name(name) or name: shape for name, shape in hints.shapes.items()}
    stored = {name: value for name, value in known.items() if name in names.TENSORS}
    tensors, digits = restore_types(stored, element, shapes, notes)
    return dump_layouts.unpack(dump_layouts.apply_shapes(tensors, shapes), notes), digits


def _with_lengths(tensors: Tensors) -> Tensors:
    """One `cu_seqlens` serves both sides. Beside AITER's `_padded` starts, `cu_seqlens` gives only the lengths."""
    tensors = dict(tensors)
    if (shared := tensors.pop("cu_seqlens", None)) is not None:
        tensors = {"cu_seqlens_q": shared, "cu_seqlens_k": shared} | tensors
    for side in "qk":
        name = f"cu_seqlens_{side}"
        if (starts := tensors.pop(f"{name}_padded", None)) is not None:
            if name in tensors:
                tensors[f"seqlens_{side}"] = np.diff(tensors[name].ravel())
            tensors[name] = starts
    if ("cu_seqlens_q" in tensors) != ("cu_seqlens_k" in tensors):
        raise BadInput("the dump has one of cu_seqlens_q and cu_seqlens_k; group mode needs both")
    return tensors


def _stored_layout(stored: StoredOptions, notes: list[str]) -> str | None:
    word = stored.word("layout")
    if word is not None and word not in _LAYOUT_WORDS:
        notes.append(f"not used: layout ({describe(word)})")
    return _LAYOUT_WORDS.get(word or "")


def _pass(tensors: Tensors, stored: StoredOptions) -> Any:
    if "do" not in tensors and (gradients := [name for name in ("dq", "dk", "dv") if name in tensors]):
        raise BadInput(
            f"the dump has {', '.join(gradients)} but not do, the gradient of o. "
            "Name it with --map do=NAME, or check the forward alone with --pass forward"
        )
    if "do" not in tensors:
        return "forward"
    return "backward" if stored.word("pass") == "backward" else "both"


def _kernel(stored: StoredOptions, notes: list[str]) -> str | None:
    value = stored.value("kernel")
    if isinstance(value, str) and re.fullmatch(r"\w+:\w+(,.*)?", value.strip()):
        return value.strip()
    if value is not None:
        notes.append(f"not used: kernel ({describe(value)}), which is no kernel spec")
    return None
