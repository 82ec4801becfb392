"""Problems from a few numbers, and their inputs from a seed.

Golden sets store a seed in place of the inputs, so the values must be the same on every platform and numpy version.
Each element is a hash (SplitMix64) of the seed, its tensor's name and its index. Only integer operations and
correctly rounded float32 ones follow: no generator of numpy's, and nothing from libm.
"""

import hashlib
import itertools
import math
import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, replace
from typing import Any, Literal, cast, get_args

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike

from fmha_ref.problem.blocks import ForEach, in_turn, spans
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.masks import resolve_mask
from fmha_ref.problem.options import MLA_SHAPE, check_choice
from fmha_ref.problem.paging import Paging, are_rows, checked_count, filled_table, shuffled_paging, table_of_rows
from fmha_ref.problem.placement import Place
from fmha_ref.problem.pools import existing_pages, pool_names
from fmha_ref.problem.problem import MAX_SLICES, DType, Pass, Problem
from fmha_ref.problem.sparse import sparse_zeros
from fmha_ref.problem.tensors import (
    ELEMENT_TYPES,
    MX_BLOCK,
    SCALE_TYPE,
    Tensors,
    ceil_div,
    input_names,
    is_pool,
    length_tensors,
    logical_shapes,
    row_index,
    row_range,
)
from fmha_ref.problem.untouched import untouched_zeros

Values = Literal["normal", "uniform", "integers", "peaked", "extreme"]
"""What q, k, v, do and bias hold, after any scales:

normal    mean 0 and variance 1
uniform   from -1 to 1
integers  from -3 to 3, so that scores are exact in any order
peaked    as normal, with q times 4 and k times 2: a few keys take nearly all of a row's weight
extreme   finite values over 20 octaves, with zeros of both signs, subnormals and the ends of binades among them
"""
Fp8 = Literal["ocp", "fnuz"]
Lengths = int | Iterable[int]

_CHUNK = 1 << 16  # elements made at a time: the temporaries stay in the cache
_PEAK_OCTAVES = {"q": 2, "k": 1}
_SCALE_EXPONENTS = {"mxfp8": range(-6, 3), "mxfp4": range(-1, 1)}  # 3 / 2^e is exact in the element type for each
_FLOAT32 = np.dtype(np.float32)


def make_problem(
    batch: int | None = None,
    heads: int = 1,
    kv_heads: int | None = None,
    seqlen_q: Lengths = 128,
    seqlen_k: Lengths | None = None,
    hdim: int = 64,
    hdim_v: int | None = None,
    dtype: DType = "bf16",
    *,
    page_size: int | None = None,
    pages: int | None = None,
    block_table: ArrayLike | None = None,
    v_in_k: bool = False,
    **options: Any,
) -> Problem:
    """A problem from a few numbers. A list of lengths gives group mode.

    `kv_heads`, `seqlen_k` and `hdim_v` default to `heads`, `seqlen_q` and `hdim`. `options` are `causal` and the other
    fields of Problem. `bias=True` and `alibi=True` ask for one for each batch entry and head.

    `page_size` puts the keys in a pool of `pages`, scattered unless a `block_table` is given. Then only a list of
    query lengths gives group mode.
    """
    options |= resolve_mask(options.get("mask"), options.get("window"), options.pop("causal", None))._asdict()
    known = {field.name for field in fields(Problem)} - {"seqlens_q", "seqlens_k", "hdim_q", "paging"}
    unknown = sorted(options.keys() - known)
    if unknown:
        raise BadInput(f"{', '.join(unknown)}: no such option of a problem. There are {', '.join(sorted(known))}")
    for name, count in {"batch": batch, "heads": heads, "kv_heads": kv_heads, "hdim": hdim, "hdim_v": hdim_v}.items():
        if not isinstance(count, numbers.Integral | None):
            raise BadInput(f"{name} is {count!r}; it must be a whole number")

    lengths = {"q": _lengths(seqlen_q)}
    lengths["k"] = lengths["q"] if seqlen_k is None else _lengths(seqlen_k)
    lists = [given for given in lengths.values() if isinstance(given, tuple)]
    if batch is None:
        batch = len(lists[0]) if lists else 1
    if not 1 <= batch <= MAX_SLICES:
        raise BadInput(f"batch is {batch}; it must lie between 1 and {MAX_SLICES}")
    packed = "qk" if page_size is None else "q"
    varlen = any(isinstance(lengths[side], tuple) or options.get(f"starts_{side}") for side in packed)
    for side, given in lengths.items():
        seqlens = given if isinstance(given, tuple) else (given,) * batch
        if len(seqlens) != batch:
            raise BadInput(f"seqlen_{side} lists {len(seqlens)} sequences, but the batch has {batch}")
        options[f"seqlens_{side}"] = seqlens
        if varlen and side in packed:
            options[f"starts_{side}"] = tuple(options.get(f"starts_{side}") or (0, *itertools.accumulate(seqlens)))
    if page_size is not None:
        if options.get("starts_k"):
            raise BadInput("paged keys have no starts_k: block_table says where they are")
        options["paging"] = _paging(options["seqlens_k"], page_size, pages, block_table, v_in_k)
    elif pages is not None or block_table is not None or v_in_k:
        raise BadInput("a pool of pages, a block table and MLA need --page-size (in Python, page_size)")

    full_extents = {"bias": (1 if varlen else batch, heads), "alibi": (batch,)}
    for name, extents in full_extents.items():
        options[name] = extents if options.get(name) is True else options.get(name) or None
    if options.get("softmax_scale") is None:
        options["softmax_scale"] = 1 / math.sqrt(max(hdim, 1))
    return Problem(
        dtype=dtype,
        heads=heads,
        kv_heads=heads if kv_heads is None else kv_heads,
        hdim_q=hdim,
        hdim_v=hdim if hdim_v is None else hdim_v,
        **options,
    )


def described_problem(mla: bool = False, **keywords: Any) -> Problem:
    """`make_problem` for a user's keywords, which are those of `SHAPE_HELP` and the options."""
    return make_problem(**(MLA_SHAPE | {"v_in_k": True} | keywords if mla else keywords))


def _paging(
    seqlens_k: tuple[int, ...], page_size: int, pages: int | None, table: ArrayLike | None, v_in_k: bool
) -> Paging:
    """Unless its size is given, the pool ends with the table's highest page."""
    if table is None:
        return shuffled_paging(seqlens_k, page_size, pages, v_in_k)
    if are_rows(table):
        table = filled_table(table_of_rows(table), seqlens_k, checked_count("page_size", page_size))
    paging = Paging(page_size=page_size, pages=1, table=cast(np.ndarray, table), v_in_k=v_in_k)
    return replace(paging, pages=int(paging.table.max(initial=0)) + 1 if pages is None else pages)


def _lengths(given: Lengths) -> int | tuple[int, ...]:
    each = tuple(given) if isinstance(given, Iterable) else (given,)
    if not all(isinstance(length, numbers.Integral) for length in each):
        raise BadInput(f"a sequence length is a whole number or a list of them, not {given!r}")
    return tuple(map(int, each)) if isinstance(given, Iterable) else int(given)


def generate(
    problem: Problem,
    pass_: Pass,
    seed: int,
    values: Values = "normal",
    fp8: Fp8 = "ocp",
    drawn_rows: Tensors | None = None,
    for_each: ForEach = in_turn,
    held_pages: np.ndarray | None = None,
) -> Tensors:
    """Seeded inputs for the pass, except `o` and `lse`, with group mode's lengths. A tensor is the same in every pass.

    `fp8` is the element type of an fp8 problem: gfx90a and gfx942 have FNUZ, and later GPUs OCP.
    A tensor in `drawn_rows` gets its usual values in those rows, and takes no memory elsewhere; see `Case`.
    A large pool gets values in `held_pages`, by default in those of the sequences.
    """
    check_choice("values", values, get_args(Values))
    check_choice("fp8", fp8, get_args(Fp8))
    check_choice("pass", pass_, get_args(Pass))
    if not isinstance(seed, numbers.Integral):
        raise BadInput(f"seed is {seed!r}; it must be a whole number")
    element = ELEMENT_TYPES[problem.dtype][0 if fp8 == "fnuz" else -1]
    shapes = logical_shapes(problem)
    names = [name for name in input_names(problem, pass_) if name not in ("o", "lse")]
    drawn_rows = drawn_rows or {}
    held_pages = existing_pages(problem, held_pages)
    check_fit(input_elements(problem, names, drawn_rows, held_pages) * element.itemsize)

    tensors: Tensors = {}
    for name in sorted(names, key=lambda name: not name.endswith("scale")):  # elements are divided by their scales
        dtype, draw = _distribution(problem, name, values, element, tensors)
        stream = f"{int(seed)} {name}"
        if name in pool_names(problem):
            tensors[name] = (np.empty if held_pages is None else untouched_zeros)(shapes[name], dtype)
            _fill_pool(problem, tensors[name], stream, draw, held_pages, for_each)
        elif is_pool(problem, name):
            tensors[name] = tensors["k"][..., : problem.hdim_v]
        elif name == "v_descale" and pool_names(problem) == ("k",):  # MLA's cache has one scale
            tensors[name] = tensors["k_descale"].copy()
        else:
            rows = drawn_rows.get(name)
            tensors[name] = np.empty(shapes[name], dtype) if rows is None else sparse_zeros(name, shapes[name], dtype)
            _fill(tensors[name], stream, draw, rows, for_each)
    return {name: tensors[name] for name in names} | length_tensors(problem)


def input_elements(problem: Problem, names: Iterable[str], drawn_rows: Tensors, held_pages: np.ndarray | None) -> int:
    """How many elements of these tensors exist."""
    shapes = logical_shapes(problem)

    def count(name: str) -> int:
        shape = shapes[name]
        if name in pool_names(problem):
            return (shape[0] if held_pages is None else len(held_pages)) * math.prod(shape[1:])
        if is_pool(problem, name):
            return 0
        return elements_to_draw(shape, drawn_rows.get(name))

    return sum(map(count, names))


def elements_to_draw(shape: tuple[int, ...], rows: np.ndarray | None) -> int:
    """How many elements these rows of a tensor have. None is all its rows."""
    return math.prod(shape) if rows is None else len(rows) * shape[-1]


def check_fit(size: float) -> None:
    """Refuse inputs of this many bytes, if this machine cannot hold them."""
    memory = physical_memory()
    if size > memory:
        raise BadInput(f"the inputs would take {size / 2**30:,.0f} GiB; this machine has {memory / 2**30:,.0f} GiB")


def physical_memory() -> float:
    """This machine's bytes; infinite where the system does not say."""
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError):
        return math.inf


# From random words [rows, columns], and the numbers of those rows, to values. Columns are a tensor's last axis.
_Draw = Callable[[np.ndarray, np.ndarray], np.ndarray]


def _fill(out: np.ndarray, stream: str, draw: _Draw, rows: np.ndarray | None, for_each: ForEach) -> None:
    columns = out.shape[-1]
    table = out if out.ndim > 1 else out[None]

    def fill_rows(some: slice) -> None:
        chunk = np.arange(some.start, some.stop) if rows is None else rows[some]
        table[row_index(table, chunk)] = draw(_words(stream, chunk, columns), chunk)

    if columns:
        for_each(
            fill_rows, spans(0, math.prod(out.shape[:-1]) if rows is None else len(rows), max(_CHUNK // columns, 1))
        )


def _fill_pool(
    problem: Problem, pool: np.ndarray, stream: str, draw: _Draw, pages: np.ndarray | None, for_each: ForEach
) -> None:
    """A key has the values that it would have without pages, so the table and the page size change no result."""
    pages = np.arange(len(pool)) if pages is None else pages
    _, page_size, heads, columns = pool.shape
    numbers = _key_numbers(problem, pages).ravel()

    def fill_slots(some: slice) -> None:
        which, slots = np.divmod(np.arange(some.start, some.stop), page_size)
        rows = (numbers[some, None] * heads + np.arange(heads)).ravel()
        pool[pages[which], slots] = draw(_words(stream, rows, columns), rows).reshape(-1, heads, columns)

    for_each(fill_slots, spans(0, len(numbers), max(_CHUNK // (heads * columns), 1)))


def _key_numbers(problem: Problem, pages: np.ndarray) -> np.ndarray:
    """For each slot of these pages, the first key that it holds, counted over all sequences. Unused slots follow."""
    paging = problem.paging
    assert paging
    end = sum(problem.seqlens_k)
    numbers = end + pages[:, None] * paging.page_size + np.arange(paging.page_size)
    for sequence in reversed(problem.sequences):
        end -= sequence.seqlen_k
        own, slots = paging.slots(sequence.batch, np.arange(sequence.seqlen_k))
        keys = np.flatnonzero(paging.holds(own))[::-1]
        numbers[np.searchsorted(pages, own[keys]), slots[keys]] = end + keys
    return numbers


def _words(stream: str, rows: np.ndarray, columns: int) -> np.ndarray:
    key = np.uint64(int.from_bytes(hashlib.sha256(stream.encode()).digest()[:8], "little"))
    return _split_mix(key, rows[:, None] * columns + np.arange(columns))


def _split_mix(key: np.uint64, indices: np.ndarray) -> np.ndarray:
    words = indices.view(np.uint64)
    words += np.uint64(1)
    words *= np.uint64(0x9E3779B97F4A7C15)
    words += key
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        words ^= words >> np.uint64(shift)
        words *= np.uint64(multiplier)
    words ^= words >> np.uint64(31)
    return words


def _distribution(
    problem: Problem, name: str, values: Values, element: np.dtype, made: Tensors
) -> tuple[np.dtype, _Draw]:
    """A tensor's type, and how its values are drawn."""
    octaves = _PEAK_OCTAVES.get(name.partition("_")[0], 0) if values == "peaked" else 0
    if name == "alibi_slopes":  # from 0 to 0.3, as in flash-attention's tests
        return _FLOAT32, lambda words, _: np.abs(_uniform(words)) * np.float32(0.3)
    if name == "sink":
        return _FLOAT32, lambda words, _: _normal(words)
    if name.endswith("_descale"):  # no power of two, which would hide the order of the multiplications
        spread = np.float32(0 if values == "integers" else 0.25)
        return _FLOAT32, lambda words, _: (1 + _uniform(words) * spread) * np.float32(2.0 ** (octaves - 5))
    if name.endswith("_scale"):
        exponents = _SCALE_EXPONENTS[problem.dtype]
        lowest = 127 + octaves + exponents[0]
        return SCALE_TYPE, lambda words, _: (words % len(exponents) + lowest).astype(np.uint8).view(SCALE_TYPE)

    dtype = _FLOAT32 if name == "bias" and element.itemsize == 1 else element
    divisors = _divisors(problem, name, made)
    largest = np.float32(ml_dtypes.finfo(dtype).max)

    def draw(words: np.ndarray, rows: np.ndarray) -> np.ndarray:
        x = _DISTRIBUTIONS[values](words)
        if octaves or divisors:
            x *= np.float32(2**octaves) / (divisors(rows) if divisors else np.float32(1))
        x = np.clip(x, -largest, largest, out=x).astype(dtype)
        return _with_special_values(x, words) if values == "extreme" else x

    return dtype, draw


def _divisors(problem: Problem, name: str, made: Tensors) -> Callable[[np.ndarray], np.ndarray] | None:
    """For rows of a tensor, the scale of each element; None if it has no scales."""
    if f"{name}_descale" in made:
        return lambda _: made[f"{name}_descale"]
    scales = made.get(f"{name}_scale")
    if scales is None or not scales.size:
        return None
    table = scales.reshape(-1, scales.shape[-1])
    if name != "v":
        return lambda rows: table[rows].astype(np.float32).repeat(MX_BLOCK, axis=1)[:, : problem.hdim_q]
    blocks = _key_blocks(problem)
    heads = problem.kv_heads
    return lambda rows: table[blocks[rows // heads] * heads + rows % heads].astype(np.float32)


def _key_blocks(problem: Problem) -> np.ndarray:
    """For each key of v, all batch entries in a row, its block in v_scale. A key in a gap takes the first."""
    blocks = np.zeros(math.prod(logical_shapes(problem)["v"][:-2]), np.int64)
    first = 0
    for sequence in problem.sequences:
        keys = blocks if problem.varlen else blocks.reshape(problem.batch, -1)[sequence.batch]
        keys[row_range(problem, "v", sequence)] = first + np.arange(sequence.seqlen_k) // MX_BLOCK
        first += ceil_div(sequence.seqlen_k, MX_BLOCK)
    return blocks


def _normal(words: np.ndarray) -> np.ndarray:
    """The count of ones among 32 random bits, plus two uniform draws: close to normal, and within 6 deviations."""
    low = words.astype(np.uint32)
    high = (words >> np.uint64(32)).astype(np.uint32)
    total = (np.bitwise_count(high).astype(np.uint32) << 16) + (low >> 16) + (low & 0xFFFF)
    mean = 17 * 2**16 - 1
    deviation = 2**16 * math.sqrt(32 / 4 + 2 / 12)
    return (total.view(np.int32) - mean).astype(np.float32) * np.float32(1 / deviation)


def _uniform(words: np.ndarray) -> np.ndarray:
    return ((words >> np.uint64(40)).astype(np.int32) - 2**23).astype(np.float32) * np.float32(2.0**-23)


def _integers(words: np.ndarray) -> np.ndarray:
    return (words.astype(np.uint32) % 7).astype(np.float32) - 3


def _wide(words: np.ndarray) -> np.ndarray:
    octave = (words >> np.uint64(8)).astype(np.uint16) % 20
    return _uniform(words) * ((octave.astype(np.uint32) + (127 - 14)) << 23).view(np.float32)


def _with_special_values(x: np.ndarray, words: np.ndarray) -> np.ndarray:
    """One element in eight becomes a boundary value. These are made as codes, which no flush mode touches."""
    info = ml_dtypes.finfo(x.dtype)
    code = np.dtype(f"u{x.itemsize}")
    least_normal = 1 << info.nmant
    one = int(np.ones(1, x.dtype).view(code)[0])
    sizes = np.array([0, 0, 1, least_normal - 1, least_normal, one - 1, one, one + 1], code)
    signed_zero = "fnuz" not in x.dtype.name  # FNUZ's -0 is its NaN
    specials = np.concatenate([sizes, np.where((sizes > 0) | signed_zero, sizes | 1 << info.bits - 1, 0)])
    choice = words.astype(np.uint8) >> 1
    return np.where(choice < len(specials), specials[choice % len(specials)], x.view(code)).view(x.dtype)


_DISTRIBUTIONS = {"normal": _normal, "uniform": _uniform, "integers": _integers, "peaked": _normal, "extreme": _wide}


def dense_places(problem: Problem, orders: Mapping[str, str]) -> dict[str, Place]:
    """Strides for tensors stored without gaps. An order lists the letters of bshd from slowest to fastest."""
    shapes = logical_shapes(problem)
    places = {}
    for name, order in orders.items():
        if order != "bshd":
            extents = dict(zip("bshd"[-len(shapes[name]) :], shapes[name], strict=True))
            strides = (math.prod(extents.get(faster, 1) for faster in order.partition(axis)[2]) for axis in extents)
            places[name] = Place(strides=tuple(strides))
    return places
