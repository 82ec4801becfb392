"""A problem with its values: what a case file holds, and what a backend runs."""

import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from fmha_ref.problem.errors import BadInput, NotModelled
from fmha_ref.problem.masks import resolve_mask
from fmha_ref.problem.options import check_choice
from fmha_ref.problem.paging import NEEDS_LENGTHS, POOLS, Paging
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.pools import Fetch, existing_pages, largest_in_pages, pool_names
from fmha_ref.problem.problem import Pass, Problem
from fmha_ref.problem.selection import Selection
from fmha_ref.problem.sparse import MATRICES, own_rows, sparse_copy
from fmha_ref.problem.tensors import (
    SCALES,
    SECOND_RUN,
    Tensors,
    check_tensors,
    dtype_name,
    input_names,
    output_names,
    row_index,
)
from fmha_ref.problem.untouched import untouched_zeros

_MOST_CAUSES = 8


class Digits(NamedTuple):
    """The precision of the text that a float32 tensor was read from."""

    significant: int  # the most that any value kept
    decimals: int | None = None  # with a format like %f, in which smaller values keep fewer digits

    def __str__(self) -> str:
        return f"{self.significant} digits" if self.decimals is None else f"{self.decimals} decimals"


class Unused(NamedTuple):
    """Something that the user gave, and that plays no part in the case."""

    name: str  # the user's own, safe to print
    kind: Literal["output", "option", "extra"]  # what it may be. An extra, such as a step counter, is harmless
    cause: str = ""  # for an output or an option: why it matters, and any flag but --ignore that settles it
    can_ignore: bool = True


def unsettled_message(unused: Iterable[Unused]) -> str:
    """One message about every unused entry that may be an output or an option. It is empty if there is none."""
    unsettled = [each for each in unused if each.kind != "extra"]
    sentences = [each.cause for each in unsettled[:_MOST_CAUSES]]
    if len(unsettled) > _MOST_CAUSES:
        sentences.append(f"{len(unsettled) - _MOST_CAUSES} more entries are not used")
    names = [each.name for each in unsettled if each.can_ignore]
    if names:
        sentences.append(f"To leave {'it' if len(unsettled) == 1 else 'them'} out, add {ignore_flag(names)}")
    return ".\n  ".join(sentences) if len(unsettled) > 1 else ". ".join(sentences)


def ignore_flag(names: Iterable[str]) -> str:
    """The --ignore flag for these names, quoted for a shell. A comma would split a name, so `?` stands for it."""
    return "--ignore " + shlex.quote(",".join(name.replace(",", "?") for name in names))


class Reading(NamedTuple):
    """Another way to read a dump whose files leave room for a guess."""

    message: str  # what this reading takes the dump to be, and the flags that choose it
    read: Callable[[], "Case"]


@dataclass(frozen=True)
class Case:
    """A problem and its tensors: every input of the pass, and any of its outputs, named and shaped as in tensors.py."""

    problem: Problem
    pass_: Pass
    tensors: Tensors = field(repr=False)
    kernel: str | None = None  # a kernel spec
    placement: Placement = field(default_factory=Placement)
    selection: Selection = field(default_factory=Selection)
    evidence: str | None = None  # what produced the outputs: hardware, emulated or model
    provenance: Mapping[str, str] = field(default_factory=dict)  # kept as it is
    notes: tuple[str, ...] = ()  # what was assumed or inferred on the way in, for the user to read
    digits: Mapping[str, Digits] = field(default_factory=dict)  # of float32 tensors that lost some as text
    labels: Mapping[str, str] = field(default_factory=dict)  # the user's own name for a tensor, where it has one
    unused: tuple[Unused, ...] = field(default=(), compare=False)
    ignored: tuple[str, ...] = ()  # what the user said to leave out, with --ignore or --pass
    other_readings: tuple[Reading, ...] = field(default=(), repr=False, compare=False)
    call: Mapping[str, int] = field(default_factory=dict)  # a host's arguments that choose a build: how_v3_bf16_cvt...
    unstated: frozenset[str] = frozenset()  # options of the problem that have their default since nobody gave them
    per_head: Tensors = field(default_factory=dict, repr=False)  # dk and dv for each query head, if given that way
    # For inputs that exist only where they are read: those rows, numbered over all axes but the last.
    drawn_rows: Tensors = field(default_factory=dict, repr=False, compare=False)
    in_file: Tensors = field(default_factory=dict, repr=False, compare=False)  # those whole, if a file has them
    # Of a large pool, the pages that exist, sorted. The others are never touched, and read as zeros. None is all.
    held_pages: np.ndarray | None = field(default=None, repr=False, compare=False)
    # While the source of such a pool is at hand, this gives it more pages, and `held_pages` is not final.
    fetch_pages: Fetch | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        check_choice("pass", self.pass_, get_args(Pass))
        check_pass(self.problem, self.pass_)
        self._view_v_in_k()
        missing = [name for name in input_names(self.problem, self.pass_) if name not in self.tensors]
        if missing:
            raise BadInput(f"the {self.pass_.replace('both', 'backward')} pass needs {', '.join(missing)}")
        self.selection.check(self.problem)
        check_tensors(self.problem, self.tensors)

    def _view_v_in_k(self) -> None:
        if self.problem.paging and self.problem.paging.v_in_k and "k" in self.tensors:
            object.__setattr__(self, "tensors", self.tensors | {"v": self.tensors["k"][..., : self.problem.hdim_v]})

    def __getstate__(self) -> dict[str, object]:
        """Of a large pool only the pages that exist travel, and MLA's V does not."""
        if not self.problem.paging:
            return vars(self)
        pages = self.pages_to_copy
        tensors = {name: x for name, x in self.tensors.items() if name != "v" or not self.problem.paging.v_in_k}
        if pages is not None:
            tensors |= {name: tensors[name][pages] for name in pool_names(self.problem)}
        return vars(self) | {"tensors": tensors, "held_pages": pages, "fetch_pages": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        if self.problem.paging and self.held_pages is not None:
            for name in pool_names(self.problem):
                held = self.tensors[name]
                self.tensors[name] = untouched_zeros((self.problem.paging.pages, *held.shape[1:]), held.dtype)
                self.tensors[name][self.held_pages] = held
        self._view_v_in_k()

    @property
    def inputs(self) -> Tensors:
        """The tensors that the pass reads."""
        return {name: self.tensors[name] for name in input_names(self.problem, self.pass_)}

    @cached_property
    def pages_to_copy(self) -> np.ndarray | None:
        """The pages that a copy of a pool needs, even if the caller has given a large one whole. None is all."""
        return existing_pages(self.problem, self.held_pages, pools=self.pools)

    @property
    def pools(self) -> list[np.ndarray]:
        """Of a paged case K, and V if it has memory of its own."""
        return [self.tensors[name] for name in pool_names(self.problem)]

    @property
    def existing_inputs(self) -> Tensors:
        """The inputs, for a test of all their values. Of a sparse one there are only its drawn rows.

        A large pool is reduced to the largest magnitudes in its pages, which show any NaN or Inf too.
        """
        if (pages := self.pages_to_copy) is not None:
            return self.inputs | {name: largest_in_pages(self.tensors[name], pages) for name in POOLS}
        drawn = {name: rows for name, rows in self.drawn_rows.items() if name in ("q", "k", "v", "do")}
        inputs = self.inputs
        return inputs | {name: inputs[name][row_index(inputs[name], rows)] for name, rows in drawn.items()}

    @property
    def heads_to_copy(self) -> Selection:
        """The heads whose outputs are read back. With sparse inputs, the others would cost more than the run."""
        if not self.drawn_rows:
            return Selection()
        return Selection(self.selection.batches or tuple(range(self.problem.batch)), self.selection.heads)

    @property
    def lacks_inputs(self) -> bool:
        """Whether the inputs are zero in the rows that the selection does not read, here or when it was stored."""
        has_all_heads = self.selection.batches is self.selection.heads is None
        return not has_all_heads and (bool(self.drawn_rows) or "inputs_held" in self.provenance)

    def rows_held(self, name: str, tensor: np.ndarray) -> np.ndarray | None:
        """The rows that exist of an input or an output, as in `drawn_rows`. None is all of them."""
        if name in self.drawn_rows:
            return self.drawn_rows[name]
        if not self.drawn_rows or name not in MATRICES or name in input_names(self.problem, self.pass_):
            return None
        return own_rows(self.problem, name, tensor.shape, self.selection.slices(self.problem))

    def copy_of(self, name: str, tensor: np.ndarray) -> np.ndarray:
        """A copy of a tensor or of a mask of it, which is sparse if the case is."""
        rows = self.rows_held(name, tensor)
        return tensor.copy() if rows is None else sparse_copy(name, tensor, rows)

    @property
    def outputs(self) -> Tensors:
        """Those of the pass's outputs that the case holds."""
        names = output_names(self.problem, self.pass_)
        names += tuple(second for second, first in SECOND_RUN.items() if first in names)
        return {name: self.tensors[name] for name in names if name in self.tensors}

    def label(self, name: str) -> str:
        """The user's own name for a tensor."""
        return self.labels.get(name, name)

    def covered(self, name: str, output: np.ndarray) -> np.ndarray:
        """Which elements of an output are defined and selected, as a mask that broadcasts to its shape."""
        return self.selection.covered(self.problem, name, output.shape)


def check_pass(problem: Problem, pass_: Pass) -> None:
    """Refuse a pass that the problem cannot have."""
    if problem.paging and pass_ != "forward":
        raise NotModelled("paged KV has no backward. Run the forward alone, with --pass forward")


def infer_problem(tensors: Mapping[str, np.ndarray], **options: Any) -> Problem:
    """The problem that has these tensors. `options` are `causal` and the fields of Problem that shapes do not give.

    With a `block_table`, a narrower V that is a view of K makes it MLA, and so does the option `v_in_k`.
    `cache_batch_idx` beside the table says that the cache is dense.
    """
    q, k, v = tensors["q"], tensors["k"], tensors["v"]
    is_paged = "block_table" in tensors
    varlen = "cu_seqlens_q" in tensors or ("cu_seqlens_k" in tensors and not is_paged)
    for name in "q" if is_paged else "qkv":
        if tensors[name].ndim != (3 if varlen else 4):
            wanted = "[total, heads, dim] with cu_seqlens" if varlen else "[batch, seqlen, heads, dim]"
            raise BadInput(f"{name} has shape {list(tensors[name].shape)}; it must be {wanted}")
    for side in "q" if is_paged else "qk":
        x = tensors[side]
        if varlen:
            options[f"starts_{side}"], options[f"seqlens_{side}"] = _group_lengths(tensors, side, len(x))
        elif f"seqlens_{side}" in tensors:
            raise NotModelled(f"seqlens_{side} without cu_seqlens_{side} (a padded batch) is not modelled")
        else:
            options[f"seqlens_{side}"] = (x.shape[1],) * len(x)
    if is_paged:
        options["paging"] = _paging(tensors, options.pop("v_in_k", None))
        options["seqlens_k"] = _paged_lengths(tensors, len(options["seqlens_q"]))
    batch = len(options["seqlens_q"])
    if "bias" in tensors:
        shape = (1,) * varlen + tensors["bias"].shape + (1, 1)  # a bias with too few axes is refused by Case
        options["bias"] = (1 if shape[0] == 1 else batch, 1 if shape[1] == 1 else q.shape[-2])
    if "alibi_slopes" in tensors:
        options["alibi"] = (1 if tensors["alibi_slopes"].shape[:1] == (1,) else batch,)
    if options.get("softmax_scale") is None:
        options["softmax_scale"] = max(q.shape[-1], 1) ** -0.5
    options |= resolve_mask(options.get("mask"), options.get("window"), options.pop("causal", None))._asdict()
    return Problem(
        dtype=dtype_name(q.dtype, scaled=any(name in tensors for name in SCALES)),
        heads=q.shape[-2],
        kv_heads=k.shape[-2],
        hdim_q=q.shape[-1],
        hdim_v=v.shape[-1],
        sink_logits="sink" in tensors,
        **options,
    )


def _paging(tensors: Mapping[str, np.ndarray], v_in_k: bool | None) -> Paging:
    k, v = tensors["k"], tensors["v"]
    for name in POOLS:
        if tensors[name].ndim != 4:
            shape = list(tensors[name].shape)
            raise BadInput(f"{name} has shape {shape}; with block_table it must be [pages, page_size, kv_heads, dim]")
    if v_in_k is None:
        steps = zip(k.shape, k.strides, v.strides, strict=True)
        same_steps = all(of_k == of_v for extent, of_k, of_v in steps if extent > 1)
        v_in_k = v.shape[-1] < k.shape[-1] and v.ctypes.data == k.ctypes.data and same_steps
        v_in_k &= (v.dtype, v.shape[:-1]) == (k.dtype, k.shape[:-1])
    is_dense = "cache_batch_idx" in tensors
    return Paging(page_size=k.shape[1], pages=len(k), table=tensors["block_table"], v_in_k=v_in_k, is_dense=is_dense)


def _paged_lengths(tensors: Mapping[str, np.ndarray], batch: int) -> tuple[int, ...]:
    if "seqlens_k" not in tensors:
        raise BadInput(NEEDS_LENGTHS)
    lengths = tensors["seqlens_k"]
    if lengths.shape != (batch,) or lengths.dtype.kind not in "iu":
        raise BadInput(
            f"seqlens_k is {lengths.dtype} {list(lengths.shape)}; it must be {batch} integers, one for each sequence"
        )
    return tuple(lengths.tolist())


def _group_lengths(tensors: Mapping[str, np.ndarray], side: str, total: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    name = f"cu_seqlens_{side}"
    if name not in tensors:
        raise BadInput(f"{name} is missing: group mode needs both cu_seqlens_q and cu_seqlens_k")
    starts = tensors[name]
    if starts.ndim != 1 or len(starts) < 2 or starts.dtype.kind not in "iu":
        raise BadInput(f"{name} is {starts.dtype} {list(starts.shape)}; it must be batch + 1 integers")
    steps = np.diff(starts.astype(np.int64))
    if (steps < 0).any():
        at = int(np.argmax(steps < 0))
        raise BadInput(f"{name} decreases from {starts[at]} to {starts[at + 1]} at entry {at + 1}")
    if starts[-1] != total:
        raise BadInput(f"{name} runs from {starts[0]} to {starts[-1]}; it must end at {side}'s {total} rows")
    lengths = tensors.get(f"seqlens_{side}", steps)
    if lengths.shape != steps.shape or lengths.dtype.kind not in "iu":
        raise BadInput(f"seqlens_{side} must be {len(steps)} integers, one for each sequence")
    return tuple(starts.tolist()), tuple(lengths.tolist())
