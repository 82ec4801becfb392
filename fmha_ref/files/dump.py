"""From the entries of a dump to a case. Each entry is used, or ends up in `Case.unused` or `Case.ignored`."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import TypeVar, cast

import numpy as np

from fmha_ref.files import dump_layouts, paged_names
from fmha_ref.files import dump_names as names
from fmha_ref.files.dump_log import Log
from fmha_ref.files.dump_names import Scope
from fmha_ref.files.dump_options import StoredOptions
from fmha_ref.files.dump_paged import pools_to_narrow, read_paged
from fmha_ref.files.dump_types import restore_types, type_of_word
from fmha_ref.files.dump_unused import Leftovers, log_missing_files
from fmha_ref.files.entries import Dump, Entries, Header, escaped, listing, plain_value
from fmha_ref.files.hints import GAPS, Hints
from fmha_ref.files.paged import POOL_NAMES
from fmha_ref.files.paged_outputs import with_row_axis
from fmha_ref.problem.case import Case, Reading, Unused, check_pass, ignore_flag, infer_problem, unsettled_message
from fmha_ref.problem.errors import BadInput, FmhaError
from fmha_ref.problem.head_sums import KV_GRADIENTS, per_head_shape, sum_of_groups
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.problem import Pass, Problem
from fmha_ref.problem.tensors import INDEX_TENSORS, Tensors, logical_shapes

T = TypeVar("T")


def case_of_dump(dump: Dump, log: Log) -> Case:
    """The case that a dump holds, with a note for each guess and the other readings that the guesses leave open."""
    hints = log.hints
    log.notes += dump.notes
    left_out = log.take_ignored(hints.ignore, dump.entries)
    entries = {name: value for name, value in dump.entries.items() if name not in left_out}
    scopes = names.scopes_of(entries, hints)
    sources = _sources(entries, scopes, dump.header, log)
    log_missing_files(dump, sources, log)
    missing = [name for name in "qkv" if name not in names.unpacked(sources)]
    if names.has_paged_sources(sources):  # its pools have other names, and MLA has no v
        missing = [] if sources.keys() & {"q", "q_nope"} else ["q"]
    if missing:
        raise BadInput(
            f"the dump has no {', '.join(missing)}. It has {listing(entries)}. "
            f"Name each tensor as in --map {missing[0]}=NAME"
        )

    try:
        case = _case(dump, sources, log)
    except FmhaError as error:
        advice = _as_dense_call(dump, entries, hints) or _entries_behind(str(error), sources, hints)
        raise type(error)(f"{error}{advice}") from error
    if case.pass_ == "both" and "lse" in case.digits:
        log.notes.append(
            "the gradients are checked from the model's lse: that holds only if this kernel's forward made the dump's"
        )
    Leftovers(dump, case, sources, log, partial(_can_map, dump, sources, hints)).log_all(scopes)
    if dump.header:
        case = _with_header(case, dump.header, entries, sources, log)
    for name in case.inputs:
        if name in case.digits:  # it would change the outputs, and the kernel would be blamed
            raise BadInput(
                f"{name} is an input of the {case.pass_} pass, and as text it kept {case.digits[name]}, "
                "which do not give its float32 bits back. Save it as raw bytes, or with 9 digits"
            )

    unused = tuple({each.name: each for each in log.unused}.values())
    for unclear in _unclear_option_sets(entries, scopes, sources):
        message = _right_only_without({name: entries[name] for name in unclear}, unused)
        log.alternatives.append((message, replace(hints, ignore=(*hints.ignore, *unclear))))
    if GAPS in hints.ignore:
        log.ignored.append(GAPS)
    return replace(
        case,
        notes=tuple(log.notes),
        unused=unused,
        ignored=tuple(dict.fromkeys(log.ignored)),
        other_readings=tuple(Reading(text, partial(_read_again, dump, other)) for text, other in log.alternatives),
    )


def _read_again(dump: Dump, hints: Hints) -> Case:
    return replace(case_of_dump(dump, Log(hints)), other_readings=())


def _sources(entries: Entries, scopes: Mapping[str, Scope], header: Header | None, log: Log) -> dict[str, str]:
    """For each of our names, the entry to read."""
    sources = {}
    renamed = []
    for ours, name in names.find_sources(entries, scopes, log.hints).items():
        is_provenance = header is not None and ours in ("layout", "dtype")
        is_unwanted = log.hints.pass_ == "forward" and ours in names.BACKWARD_TENSORS
        if is_provenance or is_unwanted or entries[name] is None:
            continue
        sources[ours] = name
        is_case_file_key = header is not None and ours not in names.TENSORS and name not in header.provenance
        if name != ours and not is_case_file_key:
            renamed.append(f"{escaped(name)} as {ours}")
    if renamed:
        log.notes.append(f"read the dump's {', '.join(renamed)}")
    return sources


def _entries_behind(message: str, sources: Mapping[str, str], hints: Hints) -> str:
    """An error speaks of an option by our name. These sentences add the user's name, and how to leave it out."""
    if not hints.dtype:  # then a stored dtype stood for the flag
        message = message.replace("--dtype", "dtype")
    origins = ""
    flags = []
    for ours in sorted(sources.keys() - names.OPERANDS - {"kernel", "pass"}):
        if re.search(rf"(?<![-\w]){ours}(_[qk])?\b", message):
            name = escaped(sources[ours])
            flags.append(ignore_flag([name]))
            if name != ours:
                origins += f". {ours} is read from {name}"
    return f"{origins}. Leave out what the kernel did not get, with {' or '.join(flags)}" if flags else ""


def _as_dense_call(dump: Dump, entries: Entries, hints: Hints) -> str:
    """Sentences for a dump that fails as a paged call, and is a dense one without the entries that made it paged."""
    signs = names.signs_of_paging(entries)
    if not signs or set(signs) <= set(hints.ignore):
        return ""
    try:
        case_of_dump(dump, Log(replace(hints, ignore=(*hints.ignore, *signs))))
    except FmhaError:
        return ""
    shown = [escaped(name) for name in signs]
    return (
        f". The dump is read as paged only because it has {' and '.join(shown)}. "
        f"Its q, k and v fit a dense call: if that is what the kernel got, give {ignore_flag(shown)}"
    )


def _can_map(dump: Dump, sources: Mapping[str, str], hints: Hints, ours: str, name: str) -> bool:
    """Whether `--map ours=name` gives a case in which the entry plays a part."""
    try:
        case = _case(dump, {**sources, ours: name}, Log(hints))
    except FmhaError:
        return False
    if ours in names.BACKWARD_TENSORS and case.pass_ == "forward":
        return False
    return ours not in case.tensors or ours in case.inputs or ours in case.outputs


def _unclear_option_sets(
    entries: Entries, scopes: Mapping[str, Scope], sources: Mapping[str, str]
) -> Iterator[list[str]]:
    """Sets of entries that were read as options, and may not be the call's. Of up to four options, every set."""
    unclear = [name for name in entries if scopes[name] is Scope.UNCLEAR]
    groups = []
    for ours, name in sources.items():
        value = plain_value(entries[name])
        is_off = ours in ("causal", "softcap", "dropout_p") and isinstance(value, int | float) and value == 0
        if name in unclear and ours not in names.OPERANDS | names.OUTPUTS and not is_off:
            groups.append([other for other in unclear if names.our_name(other) == ours] or [name])
    for size in range(1, len(groups) + 1):
        if size <= 2 or size >= len(groups) - 1:
            for chosen in combinations(groups, size):
                yield [name for group in chosen for name in group]


def _right_only_without(options: Entries, unused: tuple[Unused, ...]) -> str:
    """The message names the other unused entries too, so that one --ignore covers all."""
    causes = []
    for name, value in options.items():
        cause = (
            f"the outputs are right only without {listing({name: value})}: "
            "either the kernel ignored it, or it is no option of this call"
        )
        causes.append(Unused(escaped(name), "option", cause))
    return unsettled_message(causes + [each for each in unused if each.name not in options])


def _case(dump: Dump, sources: Mapping[str, str], log: Log) -> Case:
    """The problem and the logical tensors."""
    hints = log.hints
    header = dump.header
    stored = StoredOptions(dump, sources, log)

    element = type_of_word(hints.dtype or stored.word("dtype"))
    shapes = _by_our_names(hints.shapes, sources)
    given = {ours: value for ours, value in stored.entries.items() if ours in names.TENSORS}
    is_paged = names.has_paged_sources(sources)
    wide = pools_to_narrow(given) if is_paged else {}
    tensors, digits = restore_types({x: given[x] for x in given if x not in wide}, element, shapes, log.notes)
    tensors = _with_lengths(dump_layouts.apply_shapes(tensors | wide, shapes), is_paged)

    in_case_file = [ours for ours, name in sources.items() if header and name in header.tensors]
    orders = {ours: "bshd" for ours in in_case_file if ours in dump_layouts.WITH_LAYOUT}
    orders |= _by_our_names(hints.layouts, sources)
    axes = dump_layouts.Axes({x: order for x, order in orders.items() if not (is_paged and x in POOL_NAMES)}, log)
    paged = read_paged(tensors, orders, stored, log) if is_paged else None
    tensors = axes.unpack(paged.tensors if paged else tensors)
    unmatched = [pattern for pattern in hints.ignore if pattern not in log.matched]  # they may name a part of dqkv
    left_out = log.take_ignored(unmatched, [name for name in tensors if name in names.OUTPUTS])
    tensors = {name: x for name, x in tensors.items() if name not in left_out}
    if paged:
        axes.layout = hints.layout or stored.layout() or axes.layout
        inputs = {name: tensors[name] for name in "qkv"}
    else:
        inputs = axes.arrange_inputs(tensors, "bshd" if header else stored.layout())
    tensors = dump_layouts.with_leading_axes(tensors | inputs)

    options = stored.problem_options(infer_problem(tensors))
    problem = infer_problem(tensors, **options, **({"v_in_k": paged.v_in_k} if paged else {}))
    pass_ = hints.pass_ or _pass(tensors, stored)
    check_pass(problem, pass_)
    if hints.dtype not in (None, problem.dtype, inputs["q"].dtype.name.removeprefix("float8_")):
        raise BadInput(f"--dtype is {hints.dtype}, but the file holds {problem.dtype}")

    rest = {
        name: with_row_axis(problem, name, x) for name, x in tensors.items() if name not in (*inputs, *INDEX_TENSORS)
    }
    tensors = inputs | axes.arrange_rest(rest, problem)
    if "dq_acc" in tensors and tensors["dq_acc"].shape != logical_shapes(problem)["dq_acc"]:
        shape = list(tensors.pop("dq_acc").shape)
        log.not_checked(sources["dq_acc"], f"its shape {shape} is the kernel's own, and not q's")
    per_head = _given_per_head(tensors, problem)
    if per_head:
        log.notes.append(f"{' and '.join(per_head)}: a slice for each query head; each group is summed in float32")
    tensors |= {name: sum_of_groups(problem, name, x) for name, x in per_head.items()}

    is_stated = {"deterministic": "deterministic" in options, "pass": hints.pass_ or stored.word("pass")}
    return Case(
        problem,
        pass_,
        tensors,
        kernel=stored.kernel(),
        placement=paged.placed(Placement(), tensors) if paged else Placement().with_strides_of(tensors),
        digits={name: kept for name, kept in digits.items() if name in tensors},
        labels={ours: escaped(name) for ours, name in sources.items() if ours in tensors and name != ours},
        call=stored.build_arguments(),
        unstated=frozenset(name for name, stated in is_stated.items() if not stated and not header),
        per_head=per_head,
        held_pages=paged.held_pages if paged else None,
        fetch_pages=paged.fetch_pages if paged else None,
    )


def _given_per_head(tensors: Tensors, problem: Problem) -> Tensors:
    """Those of dk and dv that have a slice for each query head, as kernels write them and C++ harnesses dump them."""
    if problem.group == 1 or problem.dtype not in ("bf16", "fp16"):
        return {}
    given = {name: tensors[name] for name in KV_GRADIENTS if name in tensors}
    return {name: x for name, x in given.items() if x.shape == per_head_shape(problem, name)}


def _by_our_names(given: Mapping[str, T], sources: Mapping[str, str]) -> dict[str, T]:
    """`--shape` and `--layout` take our name or the dump's."""
    ours = {theirs: name for name, theirs in sources.items()}
    return {
        ours.get(name) or names.our_name(name) or paged_names.paged_name(name) or name: value
        for name, value in given.items()
    }


def _with_lengths(tensors: Tensors, is_paged: bool) -> Tensors:
    """One `cu_seqlens` serves both sides. Beside AITER's `_padded` starts, `cu_seqlens` gives only the lengths."""
    tensors = dict(tensors)
    if "cu_seqlens" in tensors:
        shared = tensors.pop("cu_seqlens")
        tensors = {"cu_seqlens_q": shared, "cu_seqlens_k": shared} | tensors
    for side in "qk":
        name = f"cu_seqlens_{side}"
        if f"{name}_padded" in tensors:
            if name in tensors:
                tensors[f"seqlens_{side}"] = np.diff(tensors[name].ravel())
            tensors[name] = tensors.pop(f"{name}_padded")
    if ("cu_seqlens_q" in tensors) != ("cu_seqlens_k" in tensors) and not is_paged:
        raise BadInput("the dump has one of cu_seqlens_q and cu_seqlens_k; group mode needs both")
    return tensors


def _pass(tensors: Tensors, stored: StoredOptions) -> Pass:
    word = stored.word("pass")
    if stored.of_case_file and word:
        return cast(Pass, word)  # Case checks it
    if "do" in tensors:
        return "backward" if word == "backward" else "both"
    gradients = [name for name in ("dq", "dk", "dv") if name in tensors]
    if gradients:
        raise BadInput(
            f"the dump has {', '.join(gradients)} but not do, the gradient of o. "
            "Name it with --map do=NAME, or check the forward alone with --pass forward"
        )
    return "forward"


def _with_header(case: Case, header: Header, entries: Entries, sources: Mapping[str, str], log: Log) -> Case:
    """Add what a case file states. Its tensors and metadata that attention has no use for are kept."""
    from_case_file = {ours for ours, name in sources.items() if name in header.tensors}
    # With a backward to follow, the model's forward computes every row.
    by_the_model = entries.get("pass") == "both" and header.provenance.get("backend") == "model"
    has_every_row = by_the_model or entries.get("pass") == "backward"
    if case.pass_ == "backward" and header.selection.rows and from_case_file & {"o", "lse"} and not has_every_row:
        raise BadInput(
            "the file holds only some rows of o and lse, and a backward reads them all. "
            "Give --pass both to compute them again"
        )
    others = sorted(header.tensors & entries.keys() - {*sources.values(), *names.TENSORS})
    not_provenance = {each.name for each in log.unused} | {*sources.values(), *log.ignored}
    places = {name: place for name, place in header.placement.tensors.items() if name not in case.per_head}
    return replace(
        case,
        tensors=case.tensors | {name: np.asarray(entries[name]) for name in others},
        placement=replace(header.placement, tensors=places),
        selection=header.selection,
        evidence=header.evidence if from_case_file >= case.outputs.keys() else None,
        provenance={key: text for key, text in header.provenance.items() if key not in not_provenance},
        digits={name: kept for name, kept in header.digits.items() if name in from_case_file} | dict(case.digits),
    )
