"""From the entries of any container to a case. Each entry is used, or ends up in `Case.unused` or `Case.ignored`."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import TypeVar, cast

import numpy as np

from fmha_ref.files import accounting, dump_layouts, names
from fmha_ref.files.contents import Dump, Header
from fmha_ref.files.dump_types import restore_types, type_of_word, with_block_scales
from fmha_ref.files.hints import LAYOUTS, Hints
from fmha_ref.files.ignoring import GAPS, take_ignored
from fmha_ref.files.log import Alternative, Log
from fmha_ref.files.scopes import Scope, scopes_of
from fmha_ref.files.stored import Entries, describe
from fmha_ref.files.stored_options import StoredOptions, host_arguments, plain_value, problem_options
from fmha_ref.files.unused import MapFlags
from fmha_ref.problem.case import Case, Reading, Unused, ignore_flag, infer_problem, unsettled_message
from fmha_ref.problem.errors import BadInput, FmhaError
from fmha_ref.problem.head_sums import KV_GRADIENTS, per_head_shape, sum_of_groups
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.problem import Pass, Problem
from fmha_ref.problem.tensors import LENGTHS, Tensors, logical_shapes

T = TypeVar("T")
_LAYOUT_WORDS = {layout: layout for layout in LAYOUTS} | {"thd": "bshd", "kvpacked": "bshd", "qkvpacked": "bshd"}


def case_of_dump(dump: Dump, hints: Hints, log: Log) -> Case:
    log.notes += dump.notes
    left_out = take_ignored(hints.ignore, dump.entries, log)
    entries = {name: value for name, value in dump.entries.items() if name not in left_out}
    scopes = scopes_of(entries, hints.names)
    sources = _find_sources(entries, scopes, hints)
    if dump.header:
        sources = {ours: name for ours, name in sources.items() if ours not in ("layout", "dtype")}  # provenance
    if hints.pass_ == "forward":
        sources = {ours: name for ours, name in sources.items() if ours not in names.OF_THE_BACKWARD}
    sources = {ours: name for ours, name in sources.items() if entries[name] is not None}
    renamed = [ours for ours, name in sources.items() if name != ours and not _is_own_key(name, ours, dump)]
    if renamed:
        log.notes.append("read " + ", ".join(f"{names.printable(sources[ours])} as {ours}" for ours in renamed))

    accounting.for_missing(dump, sources, hints, log)
    _require_inputs(sources, entries)
    try:
        case = _case(dump, sources, hints, log)
    except FmhaError as error:
        raise type(error)(f"{error}{_entries_behind(str(error), sources, hints)}") from error
    maps = MapFlags(partial(_can_read, dump, sources, hints))
    if case.pass_ == "both" and "lse" in case.digits:
        log.notes.append(
            "the gradients are checked from the model's lse: that holds only if this kernel's forward made the dump's"
        )
    accounting.for_entries(case, dump, scopes, sources, hints, maps, log)
    accounting.for_tensors(case, log)
    accounting.for_gradients(case, dump, log)
    accounting.for_files(dump, sources, maps, log)
    if dump.header:
        case = _with_header(case, dump.header, entries, sources, log)
    _check_inputs_are_exact(case)
    unused = tuple({each.name: each for each in log.unused}.values())
    readings = [_reading(dump, other) for other in log.alternatives]
    readings += [_without(dump, left_out, unused, hints) for left_out in _doubtful_sets(entries, scopes, sources)]
    return replace(
        case,
        notes=tuple(log.notes),
        unused=unused,
        ignored=tuple(dict.fromkeys(log.ignored + [GAPS] * (GAPS in hints.ignore))),
        other_readings=tuple(readings),
    )


def _find_sources(entries: Entries, scopes: Mapping[str, Scope], hints: Hints) -> dict[str, str]:
    """A dict that is not the call's gives no option. It may still hold the only `out`."""
    unclear = {name for name, scope in scopes.items() if scope is Scope.UNCLEAR}
    relevant = {
        name: value
        for name, value in entries.items()
        if scopes[name] is not Scope.OTHER or names.our_name(name) in names.OPERANDS
    }
    return with_block_scales(names.find_sources(relevant, hints.names, unclear), relevant, hints.dtype)


def _is_own_key(name: str, ours: str, dump: Dump) -> bool:
    """Whether an entry is metadata that the format of case files defines."""
    return dump.header is not None and ours not in names.TENSORS and name not in dump.header.provenance


def _entries_behind(message: str, sources: Mapping[str, str], hints: Hints) -> str:
    """An error speaks of an option by our name. These sentences add the user's, and the way out."""
    if not hints.dtype:  # then a stored dtype stood for the flag
        message = message.replace("--dtype", "dtype")
    options = sources.keys() - names.OPERANDS - {"kernel", "pass"}
    named = {
        ours: names.printable(sources[ours])
        for ours in sorted(options)
        if re.search(rf"(?<![-\w]){ours}(_[qk])?\b", message)
    }
    if not named:
        return ""
    origins = "".join(f". {ours} is read from {name}" for ours, name in named.items() if name != ours)
    flags = " or ".join(ignore_flag([name]) for name in named.values())
    return f"{origins}. Leave out what the kernel did not get, with {flags}"


def _can_read(dump: Dump, sources: Mapping[str, str], hints: Hints, ours: str, name: str) -> bool:
    """Whether `--map ours=name` gives a case in which the entry plays a part."""
    try:
        case = _case(dump, {**sources, ours: name}, hints, Log())
    except FmhaError:
        return False
    if ours in names.OF_THE_BACKWARD and case.pass_ == "forward":
        return False
    return ours not in case.tensors or ours in case.inputs or ours in case.outputs


def _doubtful_sets(entries: Entries, scopes: Mapping[str, Scope], sources: Mapping[str, str]) -> Iterator[list[str]]:
    """Sets of entries that were read as options, and may not be the call's. Of up to four options, every set."""
    groups = []
    for ours, name in sources.items():
        value = plain_value(entries[name])
        is_off = ours in ("causal", "softcap", "dropout_p") and isinstance(value, int | float) and value == 0
        if scopes[name] is Scope.UNCLEAR and ours not in {*names.OPERANDS, *names.OUTPUTS} and not is_off:
            twins = [other for other in entries if scopes[other] is Scope.UNCLEAR and names.our_name(other) == ours]
            groups.append(twins or [name])
    for size in range(1, len(groups) + 1):
        if size <= 2 or size >= len(groups) - 1:
            for chosen in combinations(groups, size):
                yield [name for group in chosen for name in group]


def _without(dump: Dump, left_out: list[str], unused: Iterable[Unused], hints: Hints) -> Reading:
    """Its message names the other unsettled entries too, so that one --ignore settles all."""
    doubts = [
        Unused(
            names.printable(name),
            "option",
            f"the outputs are right only without {names.listing({name: dump.entries[name]})}: "
            "either the kernel ignored it, or it is no option of this call",
        )
        for name in left_out
    ]
    other = replace(hints, ignore=(*hints.ignore, *left_out))
    rest = [each for each in unused if each.name not in left_out]
    return Reading(unsettled_message([*doubts, *rest]), partial(_read_again, dump, other))


def _reading(dump: Dump, other: Alternative) -> Reading:
    message = (
        f"the outputs are the kernel's only if {other.claim}, and the dump does not say so. "
        f"If that is what you meant, give {other.flags}"
    )
    if other.flags.startswith("--layout"):
        message += ". If not, a transpose is missing, and the kernel took one axis for another"
    return Reading(message, partial(_read_again, dump, other.hints))


def _read_again(dump: Dump, hints: Hints) -> Case:
    return replace(case_of_dump(dump, hints, Log()), other_readings=())


def _require_inputs(sources: Mapping[str, str], entries: Entries) -> None:
    present = set(sources) | set("qkv" if "qkv" in sources else "kv" if "kv" in sources else "")
    if missing := [name for name in "qkv" if name not in present]:
        raise BadInput(
            f"the dump has no {', '.join(missing)}. It has {names.listing(entries)}. "
            f"Name each tensor as in --map {missing[0]}=NAME"
        )


def _case(dump: Dump, sources: Mapping[str, str], hints: Hints, log: Log) -> Case:
    """The problem and the logical tensors."""
    header = dump.header
    stored = StoredOptions({ours: dump.entries[name] for ours, name in sources.items()}, sources, header is not None)
    element = type_of_word(hints.dtype or stored.word("dtype"))
    shapes = _by_our_names(hints.shapes, sources)
    given = {ours: value for ours, value in stored.entries.items() if ours in names.TENSORS}
    tensors, digits = restore_types(given, element, shapes, log.notes)
    tensors = _with_lengths(dump_layouts.apply_shapes(tensors, shapes))

    orders = {ours: "bshd" for ours, name in sources.items() if header and name in header.tensors}
    orders = {ours: order for ours, order in orders.items() if ours in dump_layouts.WITH_LAYOUT}
    axes = dump_layouts.Axes(hints, orders | _by_our_names(hints.layouts, sources), log)
    tensors = axes.unpack(tensors)
    unmatched = [pattern for pattern in hints.ignore if pattern not in log.matched]  # they may name a part of dqkv
    left_out = take_ignored(unmatched, [name for name in tensors if name in names.OUTPUTS], log)
    tensors = {name: x for name, x in tensors.items() if name not in left_out}
    inputs = axes.arrange_inputs(tensors, "bshd" if header else _stored_layout(stored, log))
    tensors = dump_layouts.with_leading_axes(tensors | inputs)

    options = problem_options(stored, infer_problem(tensors), hints, log)
    problem = infer_problem(tensors, **options)
    if hints.dtype not in (None, problem.dtype, inputs["q"].dtype.name.removeprefix("float8_")):
        raise BadInput(f"--dtype is {hints.dtype}, but the file holds {problem.dtype}")

    rest = {name: x for name, x in tensors.items() if name not in (*inputs, *LENGTHS)}
    tensors = inputs | axes.arrange_rest(rest, problem)
    if "dq_acc" in tensors and tensors["dq_acc"].shape != logical_shapes(problem)["dq_acc"]:
        shape = list(tensors.pop("dq_acc").shape)
        log.unused.append(
            accounting.unchecked(sources["dq_acc"], f"its shape {shape} is the kernel's own, and not q's")
        )
    per_head = _given_per_head(tensors, problem)
    if per_head:
        log.notes.append(f"{' and '.join(per_head)}: a slice for each query head; each group is summed in float32")
    tensors |= {name: sum_of_groups(problem, name, x) for name, x in per_head.items()}
    stated = {*options, *(["pass"] if hints.pass_ or stored.word("pass") else [])}
    return Case(
        problem,
        hints.pass_ or _pass(tensors, stored),
        tensors,
        kernel=_kernel(stored, log),
        placement=Placement().with_strides_of(tensors),
        digits={name: kept for name, kept in digits.items() if name in tensors},
        labels={ours: names.printable(name) for ours, name in sources.items() if ours in tensors and name != ours},
        call=host_arguments(stored),
        unstated=frozenset() if header else frozenset({"deterministic", "pass"} - stated),
        per_head=per_head,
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
    return {ours.get(name) or names.our_name(name) or name: value for name, value in given.items()}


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


def _stored_layout(stored: StoredOptions, log: Log) -> str | None:
    word = stored.word("layout")
    if word is not None and word not in _LAYOUT_WORDS:
        log.notes.append(f"not used: layout ({describe(word)})")
    return _LAYOUT_WORDS.get(word or "")


def _pass(tensors: Tensors, stored: StoredOptions) -> Pass:
    word = stored.word("pass")
    if stored.of_case_file and word:
        return cast(Pass, word)  # Case checks it
    if "do" in tensors:
        return "backward" if word == "backward" else "both"
    if gradients := [name for name in ("dq", "dk", "dv") if name in tensors]:
        raise BadInput(
            f"the dump has {', '.join(gradients)} but not do, the gradient of o. "
            "Name it with --map do=NAME, or check the forward alone with --pass forward"
        )
    return "forward"


def _kernel(stored: StoredOptions, log: Log) -> str | None:
    value = stored.value("kernel")
    if isinstance(value, str) and (stored.of_case_file or re.fullmatch(r"\w+:\w+(,.*)?", value.strip())):
        return value.strip()
    if value is not None:
        log.notes.append(f"not used: kernel ({describe(value)}), which is no kernel spec")
    return None


def _with_header(case: Case, header: Header, entries: Entries, sources: Mapping[str, str], log: Log) -> Case:
    """Tensors and metadata that attention has no use for are kept."""
    others = sorted(header.tensors & entries.keys() - {*sources.values(), *names.TENSORS})
    doubtful = {each.name for each in log.unused} | {*sources.values(), *log.ignored}
    places = {name: place for name, place in header.placement.tensors.items() if name not in case.per_head}
    own = {ours for ours, name in sources.items() if name in header.tensors}
    # With a backward to follow, the model's forward computes every row.
    by_the_model = entries.get("pass") == "both" and header.provenance.get("backend") == "model"
    has_every_row = by_the_model or entries.get("pass") == "backward"
    if case.pass_ == "backward" and header.selection.rows and own & {"o", "lse"} and not has_every_row:
        raise BadInput(
            "the file holds only some rows of o and lse, and a backward reads them all. "
            "Give --pass both to compute them again"
        )
    return replace(
        case,
        tensors=case.tensors | {name: entries[name] for name in others},
        placement=replace(header.placement, tensors=places),
        selection=header.selection,
        evidence=header.evidence if own >= case.outputs.keys() else None,
        provenance={key: text for key, text in header.provenance.items() if key not in doubtful},
        digits={name: kept for name, kept in header.digits.items() if name in own} | dict(case.digits),
    )


def _check_inputs_are_exact(case: Case) -> None:
    """An input that lost digits changes the outputs, and the kernel would be blamed for it."""
    if lossy := [name for name in case.inputs if name in case.digits]:
        raise BadInput(
            f"{lossy[0]} is an input of the {case.pass_} pass, and as text it kept {case.digits[lossy[0]]}, "
            "which do not give its float32 bits back. Save it as raw bytes, or with 9 digits"
        )
