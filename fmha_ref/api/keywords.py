"""The keyword arguments of `forward` and `backward`: their help, and the case that they describe."""

import difflib
import inspect
import operator
import textwrap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NoReturn, TypeVar

from fmha_ref.problem.arrays import Array, to_numpy
from fmha_ref.problem.case import Case, infer_problem
from fmha_ref.problem.errors import BadInput, NotModelled
from fmha_ref.problem.masks import MASK_HELP
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.problem import OPTIONS, Pass, Problem
from fmha_ref.problem.selection import Selection
from fmha_ref.problem.tensors import BACKWARD_OUTPUTS, DESCALES, FORWARD_OUTPUTS, LENGTHS, SCALES, Tensors

Function = TypeVar("Function", bound=Callable[..., object])

# Each table gives the help of its keywords.
OPTION_KEYWORDS = MASK_HELP | {option.name: option.help for option in OPTIONS}
_TENSOR_KEYWORDS = {
    "cu_seqlens_q": "Group mode: the first row of each sequence in q [total, heads, dim], and the total.",
    "cu_seqlens_k": "Group mode: the same for k and v.",
    "seqlens_q": "Group mode: each sequence's query rows, if there are gaps between sequences.",
    "seqlens_k": "Each sequence's keys: with block_table, or in group mode with gaps.",
    "block_table": "Paged KV: each sequence's pages, [batch, entries]. k and v are [pages, page_size, kv_heads, dim].",
    "bias": "Added to the scores: [batch or 1, heads or 1, seqlen_q, seqlen_k].",
    "alibi_slopes": "The ALiBi slopes: [heads] or [batch, heads].",
    "sink": "One extra logit for each head.",
    **{name: f"The block scales of an MX {name[0]}, in logical order." for name in SCALES},
    **{name: f"The one scale of an fp8 {name[0]}." for name in DESCALES},
}
KEYWORDS = {
    **OPTION_KEYWORDS,
    **_TENSOR_KEYWORDS,
    "memory": 'Where tensors lie, as in {"dq_acc": {"size": 40000}, "k": {"after": "q"}}.',
    "bystanders": "Other arrays, by name, for `memory` to place where a stray access would reach them.",
    "batches": "Compute only these batch entries.",
    "heads": "Compute only these query heads.",
    "rows": "Compute only these rows of each output.",
}
_OUT_OF_SCOPE = {
    "paged KV": ("page_table", "page_block_size"),
    "append-KV": ("k_new", "v_new", "cache_seqlens", "cache_batch_idx"),
    "rotary embedding": ("rotary_cos", "rotary_sin", "rotary_dim"),
    "MLA": ("qv", "kv_lora_rank"),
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
    for name in given.keys() - KEYWORDS.keys():
        _refuse(name)
    tensors = _tensors(arrays, given)
    problem = infer_problem(tensors, **problem_fields({name: given.get(name) for name in OPTION_KEYWORDS}))
    for name in DESCALES:
        if name in tensors and problem.dtype != "fp8":
            raise BadInput(f"{name} is the scale of a whole fp8 tensor, and these inputs are {problem.dtype}")
    tensors = {name: x for name, x in tensors.items() if name not in LENGTHS}
    return Case(
        problem,
        pass_,
        tensors,
        kernel=kernel and str(kernel),
        placement=_placement(problem, tensors, Placement.parse(given.get("memory", {}))),
        selection=selection_of(given.get("batches"), given.get("heads"), given.get("rows")),
        unstated=frozenset({"deterministic"} - given.keys()),
    )


def _tensors(arrays: Mapping[str, Array], given: Mapping[str, Any]) -> Tensors:
    try:
        bystanders = dict(given.get("bystanders", {}))
    except (TypeError, ValueError) as error:
        raise BadInput(f"bystanders is {given['bystanders']!r}; give a dict of arrays") from error
    taken = bystanders.keys() & {*arrays, *_TENSOR_KEYWORDS, *FORWARD_OUTPUTS, *BACKWARD_OUTPUTS}
    if taken:
        raise BadInput(f"a bystander cannot be called {min(taken)}, which is one of attention's own tensors")
    optional = {name: given[name] for name in _TENSOR_KEYWORDS if name in given}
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
    known = [*KEYWORDS, "kernel", "backend", "threads", "device", "quantise", "ck_root", "aiter_root"]
    meant = [option.name for option in OPTIONS if name in option.aliases] or difflib.get_close_matches(name, known, 1)
    raise BadInput(f"there is no option {name!r}." + (f" Did you mean {meant[0]}?" if meant else ""))
