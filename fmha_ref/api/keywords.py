"""The keyword arguments of `forward` and `backward`: their help, and the case that they describe."""

import difflib
import inspect
import operator
import textwrap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn, TypeVar

from fmha_ref.api.device_pools import download, stand_ins
from fmha_ref.files import paged_names
from fmha_ref.files.paged import PagedCall, paged_call
from fmha_ref.files.pool_layouts import COUNTS, Stated
from fmha_ref.problem.arrays import Array, to_numpy
from fmha_ref.problem.case import Case, infer_problem
from fmha_ref.problem.errors import BadInput, NotModelled
from fmha_ref.problem.masks import MASK_HELP
from fmha_ref.problem.paging import are_rows, checked_count, table_of_rows
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.problem import OPTIONS, Pass, Problem
from fmha_ref.problem.selection import Selection
from fmha_ref.problem.tensors import BACKWARD_OUTPUTS, DESCALES, FORWARD_OUTPUTS, INDEX_TENSORS, SCALES, Tensors

Function = TypeVar("Function", bound=Callable[..., object])

# Each table gives the help of its keywords.
OPTION_KEYWORDS = MASK_HELP | {option.name: option.help for option in OPTIONS}
_TENSOR_KEYWORDS = {
    "cu_seqlens_q": "Group mode: the first row of each sequence in q [total, heads, dim], and the total.",
    "cu_seqlens_k": "Group mode: the same for k and v.",
    "seqlens_q": "Group mode: each sequence's query rows, if there are gaps between sequences.",
    "seqlens_k": "Each sequence's keys: with block_table, or in group mode with gaps.",
    "block_table": "Paged KV: each sequence's pages, [batch, entries]. k and v are [pages, page_size, kv_heads, dim].",
    "kv_indptr": "Paged KV with a packed table: where each sequence's entries start, and their total.",
    "kv_page_indices": "The packed table: each sequence's pages, back to back.",
    "kv_last_page_lens": "With a packed table: the keys in each sequence's last page.",
    "cache_seqlens": "Each sequence's keys. Without a table, k and v are a dense cache with a row for each sequence.",
    "cache_batch_idx": "Each sequence's row in a dense cache.",
    "q_pe": "MLA: the last columns of the queries, if q is only q_nope.",
    "k_pe": "MLA: the last columns of the keys, if they have a pool of their own.",
    "qv": "MLA as flash-attention takes it: the scores are q k + qv v.",
    "bias": "Added to the scores: [batch or 1, heads or 1, seqlen_q, seqlen_k].",
    "alibi_slopes": "The ALiBi slopes: [heads] or [batch, heads].",
    "sink": "One extra logit for each head.",
    **{name: f"The block scales of an MX {name[0]}, in logical order." for name in SCALES},
    **{name: f"The one scale of an fp8 {name[0]}." for name in DESCALES},
}
_POOL_KEYWORDS = {
    "hdim_v": "MLA: if v is left out, it is so many of the first columns of k.",
    "kv_layout": "The axes of a pool, if not [pages, page_size, kv_heads, dim]: HND, or letters such as p2hsd.",
    "page_size": "The keys in a page, if the shape of the cache does not show it.",
}
KEYWORDS = {
    **OPTION_KEYWORDS,
    **_TENSOR_KEYWORDS,
    **_POOL_KEYWORDS,
    "memory": 'Where tensors lie, as in {"dq_acc": {"size": 40000}, "k": {"after": "q"}}.',
    "bystanders": "Other arrays, by name, for `memory` to place where a stray access would reach them.",
    "batches": "Compute only these batch entries.",
    "heads": "Compute only these query heads.",
    "rows": "Compute only these rows of each output.",
}
_OF_DENSE_CALLS = {"cu_seqlens_q", "seqlens_k", "max_seqlen_q", "max_seqlen_k", *DESCALES}
_OUT_OF_SCOPE = {
    "append-KV": ("k_new", "v_new"),
    "a cache that is padded on the left": ("cache_leftpad",),
    "rotary embedding": ("rotary_cos", "rotary_sin", "rotary_dim"),
}


def takes_keywords(keywords: Mapping[str, str]) -> Callable[[Function], Function]:
    """Show these keywords in place of a function's `**options`, in its signature and in its `help()`."""

    def document(function: Function) -> Function:
        signature = inspect.signature(function)
        parameters = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
        parameters += [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in keywords]
        vars(function)["__signature__"] = signature.replace(parameters=parameters)
        table = "\n".join(f"{name:<16} {text}" for name, text in keywords.items())
        heading = "For each of these keywords, None is the same as leaving it out:"
        function.__doc__ = f"{inspect.getdoc(function)}\n\n{heading}\n{textwrap.indent(table, '  ')}"
        return function

    return document


def problem_fields(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords that are not None, with each option under the name of its field in Problem."""
    fields = {option.name: option.field for option in OPTIONS}
    return {fields.get(name, name): value for name, value in keywords.items() if value is not None}


def make_case(pass_: Pass, arrays: Mapping[str, Array], kernel: str | None, keywords: Mapping[str, Any]) -> Case:
    """The case of one call. It holds the caller's own arrays; see `with_own_inputs`."""
    given = {name: value for name, value in keywords.items() if value is not None}
    is_paged = bool(paged_names.signs(given))
    given = _by_our_names(given) if is_paged else given
    for name in given.keys() - KEYWORDS.keys() - (paged_names.NAMES - paged_names.CACHES if is_paged else set()):
        _refuse(name)
    for_pages = given.keys() & paged_names.NAMES - _OF_DENSE_CALLS
    if for_pages and not is_paged:
        raise BadInput(f"{min(for_pages)} is for paged KV, which needs block_table, or kv_indptr with kv_page_indices")
    if arrays["v"] is None and not is_paged:
        raise BadInput("v is missing. Only a paged call can leave it out, for MLA or with K and V in one tensor")
    arrays = {name: x for name, x in arrays.items() if name != "v" or x is not None}
    fields = problem_fields({name: given.get(name) for name in OPTION_KEYWORDS})
    paged = _paged_call(arrays, given) if is_paged else None
    tensors = paged.tensors if paged else _tensors(arrays, given)
    if paged:
        fields["v_in_k"] = paged.v_in_k
    problem = infer_problem(tensors, **fields)
    idle_scales = [name for name in DESCALES if name in tensors and problem.dtype != "fp8"]
    for name in idle_scales:
        if not paged or tensors[name] != 1:  # servers pass scales of 1 with a 16-bit cache
            raise BadInput(f"{name} is the scale of a whole fp8 tensor, and these inputs are {problem.dtype}")
    tensors = {name: x for name, x in tensors.items() if name not in (*INDEX_TENSORS, *idle_scales)}
    stated = Placement.parse(given.get("memory", {}))
    return Case(
        problem,
        pass_,
        tensors,
        kernel=kernel and str(kernel),
        placement=paged.placed(stated, tensors) if paged else _placement(problem, tensors, stated),
        selection=selection_of(given.get("batches"), given.get("heads"), given.get("rows")),
        unstated=frozenset({"deterministic"} - given.keys()),
        notes=paged.notes if paged else (),
        held_pages=paged.held_pages if paged else None,
        fetch_pages=paged.fetch_pages if paged else None,
    )


def _by_our_names(given: Mapping[str, Any]) -> dict[str, Any]:
    """A paged call may use the keywords of flash-attention, AITER, vLLM or SGLang."""
    theirs: dict[str, str] = {}
    for name in given:
        ours = paged_names.paged_name(name) or name
        if theirs.setdefault(ours, name) != name:
            raise BadInput(f"{theirs[ours]} and {name} mean the same; give only one")
    return {ours: given[name] for ours, name in theirs.items()}


def _paged_call(arrays: Mapping[str, Array], given: Mapping[str, Any]) -> PagedCall:
    zeros = stand_ins({**given, **arrays})
    tensors = _tensors({name: zeros.get(name, x) for name, x in arrays.items()}, {**given, **zeros})
    stated = _stated(tensors, given)
    call = paged_call(tensors, stated, download=partial(download, zeros, {**given, **arrays}) if zeros else None)
    if {"2p", "p2"} <= {pools.layout[:2] for pools in call.pools}:
        shape = list(tensors["k"].shape)
        raise BadInput(f"k has shape {shape}, so its pages may come first or second: give kv_layout=2pshd or p2shd")
    if "kv_layout" not in given and _may_have_heads_first(call, tensors):
        note = 'k is taken as [pages, page_size, kv_heads, dim]. If its heads come first, give kv_layout="HND"'
        call = replace(call, notes=(*call.notes, note))
    return call


def _may_have_heads_first(call: PagedCall, given: Tensors) -> bool:
    """Whether the queries and the table would fit the pool with its slots and heads exchanged."""
    _, slots, heads, _ = call.tensors["k"].shape
    has_room = call.tensors["seqlens_k"].max() <= call.tensors["block_table"].shape[1] * heads
    return given["k"].ndim == 4 and min(slots, heads) > 1 and call.tensors["q"].shape[-2] % slots == 0 and has_room


def _stated(tensors: Tensors, given: Mapping[str, Any]) -> Stated:
    """Unlike a dump, a pool has its slots before its heads unless the call says otherwise."""
    counts = {name: checked_count(name, given[name]) for name in COUNTS if name in given}
    has_vectors = tensors["k"].ndim == 5 and "v" in tensors
    layout = given.get("kv_layout", "NHD" if tensors["k"].ndim >= 4 and not has_vectors else None)
    return Stated(None if layout is None else str(layout), None, **counts)


def _tensors(arrays: Mapping[str, Array], given: Mapping[str, Any]) -> Tensors:
    try:
        bystanders = dict(given.get("bystanders", {}))
    except (TypeError, ValueError) as error:
        raise BadInput(f"bystanders is {given['bystanders']!r}; give a dict of arrays") from error
    taken = bystanders.keys() & {*arrays, *_TENSOR_KEYWORDS, *FORWARD_OUTPUTS, *BACKWARD_OUTPUTS}
    if taken:
        raise BadInput(f"a bystander cannot be called {min(taken)}, which is one of attention's own tensors")
    optional = {name: x for name, x in given.items() if name in _TENSOR_KEYWORDS or name in paged_names.TENSORS}
    if are_rows(optional.get("block_table")):
        optional["block_table"] = table_of_rows(optional["block_table"])
    tensors = {name: to_numpy(name, x) for name, x in {**bystanders, **arrays, **optional}.items()}
    if "alibi_slopes" in tensors and tensors["alibi_slopes"].ndim == 1:
        tensors["alibi_slopes"] = tensors["alibi_slopes"][None]
    return tensors | {name: tensors[name].reshape(-1) for name in DESCALES if name in tensors}


def _placement(problem: Problem, tensors: Tensors, stated: Placement) -> Placement:
    """An array's own strides become those of its simulated tensor, unless `memory` states others."""
    v = tensors["v"]
    if problem.dtype.startswith("mx") and stated["v"].strides is None and min(v.strides) >= 0:
        # Some MX kernels take only a column-major V, so even the strides of a contiguous V are passed on.
        strides = tuple(stride // v.itemsize for stride in v.strides)
        stated = replace(stated, tensors={**stated.tensors, "v": replace(stated["v"], strides=strides)})
    return stated.with_strides_of({name: x for name, x in tensors.items() if name not in SCALES})


def selection_of(batches: Iterable[int] | None, heads: Iterable[int] | None, rows: Iterable[int] | None) -> Selection:
    """The part of a problem that these three keywords choose."""
    chosen = {}
    for name, items in {"batches": batches, "heads": heads, "rows": rows}.items():
        try:
            chosen[name] = None if items is None else tuple(sorted(set(map(operator.index, items))))
        except (TypeError, ValueError) as error:
            raise BadInput(f"{name} is {items!r}; give a list of whole numbers") from error
    return Selection(**chosen)


def _refuse(name: str) -> NoReturn:
    for feature, names in _OUT_OF_SCOPE.items():
        if name in names:
            raise NotModelled(f"{name} asks for {feature}, which is not modelled")
    if name == "v_in_k":
        raise BadInput("there is no option 'v_in_k'. For MLA leave out v, and give its number of columns as hdim_v")
    known = [*KEYWORDS, "kernel", "backend", "threads", "device", "quantise", "ck_root", "aiter_root"]
    meant = [option.name for option in OPTIONS if name in option.aliases] or difflib.get_close_matches(name, known, 1)
    raise BadInput(f"there is no option {name!r}." + (f" Did you mean {meant[0]}?" if meant else ""))
