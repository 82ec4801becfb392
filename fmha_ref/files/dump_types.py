"""Gives a dump's tensors the types that the kernel had: they arrive widened, as integers, as bytes or as text."""

import math
from collections.abc import Mapping

import numpy as np

from fmha_ref.files import paged_names
from fmha_ref.files.digits import STREAM_DIGITS, gives_float32_back
from fmha_ref.files.dump_names import holds_integers
from fmha_ref.files.entries import Entries, RawBytes, TextValues, describe
from fmha_ref.files.tensor_bytes import FLOAT4, TYPE_OF_TAG, unpack_float4
from fmha_ref.problem.case import Digits
from fmha_ref.problem.errors import BadInput, NotModelled
from fmha_ref.problem.tensors import DESCALES, SCALE_TYPE, SCALES, Tensors

_Stored = np.ndarray | RawBytes | TextValues

BF16 = TYPE_OF_TAG["BF16"]
FP16 = TYPE_OF_TAG["F16"]
FLOAT32 = TYPE_OF_TAG["F32"]
INT32 = TYPE_OF_TAG["I32"]
_BY_WORD = {"bf16": BF16, "fp16": FP16, "half": FP16, "mxfp8": TYPE_OF_TAG["F8_E4M3"], "mxfp4": FLOAT4}
_BY_WORD |= {"e4m3fn": TYPE_OF_TAG["F8_E4M3"], "e4m3fnuz": TYPE_OF_TAG["F8_E4M3FNUZ"]}
_BY_WORD |= {dtype.name: dtype for dtype in _BY_WORD.values()}
_INPUTS = ("q", *sorted(paged_names.QUERIES), "k", "v", "qkv", "kv", *sorted(paged_names.CACHES))
_SAME_TYPE = (*_INPUTS, "o", "do", "dq", "dk", "dv", "dqkv", "dkv", "dq_alt", "bias", "dbias")
_MOST_OCTAVES = 6  # normal values span 2
_TEXT_ERROR = 0.5001 * 10.0 ** (1 - STREAM_DIGITS)  # relative; far below the spacing of any 16-bit type


def type_of_word(word: str | None) -> np.dtype | None:
    """The element type that --dtype or a stored `dtype` names, if it names exactly one."""
    return _BY_WORD.get((word or "").removeprefix("torch."))


def restore_types(
    entries: Entries, element: np.dtype | None, shapes: Mapping[str, tuple[int, ...]], notes: list[str]
) -> tuple[Tensors, dict[str, Digits]]:
    """Typed tensors, and the digits kept by those that lost some. `element` is q's type, where it is known."""
    stored = _view_widened_bytes({name: _as_stored(name, value) for name, value in entries.items()}, shapes)
    table = stored.get("block_table")
    if isinstance(table, RawBytes) and len(table.data) == INT32.itemsize * math.prod(shapes.get("block_table", (0,))):
        stored["block_table"] = table.data.view(INT32)  # its spare zeros would pass for the upper halves of int64
    if element is None:
        element = _element_type(stored)
    tensors = {}
    digits = {}
    changes: dict[str, list[str]] = {}
    for name, value in stored.items():
        tensor = _convert(name, value, _type_of(name, value, element, stored.get("q")))
        tensors[name] = tensor
        if isinstance(value, TextValues) and tensor.dtype == FLOAT32:
            is_exact = np.array_equal(tensor, value.values, equal_nan=True)  # such as 0.25 and 3
            if not is_exact and not gives_float32_back(value.values, value.digits):
                digits[name] = value.digits
        if _form(value) != tensor.dtype.name and not holds_integers(name):
            changes.setdefault(f"{_form(value)} read as {tensor.dtype}", []).append(name)
    notes += [f"{', '.join(names)}: {change}" for change, names in changes.items()]
    notes += [f"{name} kept {kept} as text, and is compared at that precision" for name, kept in digits.items()]
    return tensors, digits


def _form(value: object) -> str:
    if isinstance(value, np.ndarray):
        return f"<V{value.itemsize}" if value.dtype.type is np.void else value.dtype.name
    return "text" if isinstance(value, TextValues) else "raw bytes"


def _as_stored(name: str, value: object) -> _Stored:
    """Lengths, slopes and descales may be Python's numbers."""
    if isinstance(value, RawBytes | TextValues) or (isinstance(value, np.ndarray) and value.dtype.kind not in "USbc"):
        return value
    items = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, int | float) and abs(item) < 2**63 for item in items):
        raise BadInput(f"{name} is {describe(value)}; it must be a tensor of real numbers")
    are_lengths = holds_integers(name) and all(isinstance(item, int) for item in items)
    return np.array(value if name == "cache_seqlens" else items, np.int64 if are_lengths else FLOAT32)


def _view_widened_bytes(stored: dict[str, _Stored], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, _Stored]:
    """Raw files with four bytes for each element of the given shape hold float32."""
    raw = {name: value for name, value in stored.items() if isinstance(value, RawBytes)}
    shaped = [name for name in _INPUTS if name in shapes and name in raw]
    if not shaped or any(len(raw[name].data) != 4 * math.prod(shapes[name]) for name in shaped):
        return stored
    return stored | {name: _convert(name, raw[name], FLOAT32) for name in _SAME_TYPE if name in raw}


def _is_bits(array: np.ndarray) -> bool:
    return array.dtype.kind in "iu" or array.dtype.type is np.void


def is_wide(value: _Stored) -> bool:
    """Whether it holds values that must be narrowed to a kernel's type."""
    return isinstance(value, TextValues) or (isinstance(value, np.ndarray) and value.dtype in (FLOAT32, np.float64))


def _element_type(stored: dict[str, _Stored]) -> np.dtype:
    inputs = [stored[name] for name in _INPUTS if name in stored]
    for value in inputs:
        if isinstance(value, np.ndarray) and not _is_bits(value) and not is_wide(value):
            return value.dtype
    q = inputs[0]
    bits = q if isinstance(q, np.ndarray) and _is_bits(q) else None
    if stored.keys() & SCALES:
        raise BadInput("q has block scales, and values of no stated type: give --dtype mxfp8 or --dtype mxfp4")
    if (stored.keys() & DESCALES and (bits is None or bits.itemsize != 2)) or (bits is not None and bits.itemsize == 1):
        raise BadInput("q holds 8-bit values of no stated type: give --dtype e4m3fnuz (gfx942) or --dtype e4m3fn")
    if isinstance(q, RawBytes):
        raise BadInput("raw bytes do not tell bf16 from fp16: give --dtype bf16 or --dtype fp16")
    if bits is not None:
        if bits.dtype.kind in "iu" and bits.itemsize == 2 and _octaves(bits) > _MOST_OCTAVES:
            raise BadInput(
                "q holds 16-bit integers, and their exponents look more like fp16's than bf16's: "
                "give --dtype fp16 or --dtype bf16"
            )
        return BF16  # numpy has float16, so only bfloat16 needs to be saved as integers
    # Small integers fit both types, so the outputs are tried first too.
    for names in (_SAME_TYPE, _INPUTS):
        wide = [stored[name] for name in names if name in stored and is_wide(stored[name])]
        for dtype in (BF16, FP16):
            if all(_fits(value, dtype).all() for value in wide):
                return dtype
    if isinstance(q, TextValues):
        raise BadInput(
            "the text of q, k and v holds neither bf16 nor fp16 values. Print them with six significant digits or more"
        )
    raise NotModelled(
        f"q, k and v are {q.dtype}, and are not widened bf16 or fp16 values: fp32 inputs are not modelled"
    )


def _octaves(words: np.ndarray) -> float:
    """How many octaves the middle half of the values spans, read as bf16. The bits of fp16 span 8 times their own."""
    exponents = words.flat[:: 1 + words.size // 2**16] >> 7 & 0xFF
    return float(np.ptp(np.percentile(exponents[exponents > 0], [25, 75]))) if exponents.any() else 0


def _type_of(name: str, value: _Stored, element: np.dtype, q: _Stored | None) -> np.dtype:
    if name in SCALES:
        return SCALE_TYPE
    if name == "block_table" and isinstance(value, np.ndarray):  # a table of floats is refused later
        return value.dtype
    if holds_integers(name):
        return INT32
    if name not in _SAME_TYPE:
        return FLOAT32
    if element.itemsize > 1 or name in _INPUTS:
        return element
    # An 8-bit kernel's output is bf16 or float32.
    if isinstance(value, RawBytes):
        count = getattr(q, "size", 0)
        if isinstance(q, RawBytes):
            count = 2 * len(q.data) if element == FLOAT4 else len(q.data)
        return FLOAT32 if len(value.data) == 4 * count else BF16
    if isinstance(value, TextValues) or is_wide(value):
        q_was_converted = _form(q) != element.name
        return BF16 if q_was_converted and _fits(value, BF16).all() else FLOAT32
    if _is_bits(value):
        return {1: element, 2: BF16}.get(value.itemsize, FLOAT32)
    return value.dtype


def _values(value: _Stored) -> np.ndarray:
    assert not isinstance(value, RawBytes)
    return value.values if isinstance(value, TextValues) else value


def _fits(value: _Stored, dtype: np.dtype) -> np.ndarray:
    """Which values were of this type before they were widened or printed."""
    wide = _values(value)
    with np.errstate(all="ignore"):
        back = wide.astype(dtype).astype(wide.dtype)
        same = (back == wide) | (np.isnan(wide) & (dtype != INT32))
        if isinstance(value, TextValues) and dtype != INT32:
            return same | (np.isfinite(wide) & (np.abs(back - wide) <= _TEXT_ERROR * np.abs(wide)))
        return same


def _convert(name: str, value: _Stored, dtype: np.dtype) -> np.ndarray:
    if isinstance(value, RawBytes):
        if len(value.data) % dtype.itemsize:
            raise BadInput(f"{name} has {len(value.data)} bytes, which is no whole number of {dtype} values")
        if dtype == INT32 and _looks_int64(value.data):
            return value.data.view(np.int64)
        return unpack_float4(value.data) if dtype == FLOAT4 else value.data.view(dtype)
    array = _values(value)
    if array.dtype == dtype or (dtype == INT32 and array.dtype.kind in "iu"):
        return array
    if _is_bits(array) and array.itemsize == dtype.itemsize:
        if dtype == FLOAT4 and array.dtype.kind in "iu":
            return unpack_float4(array)
        if dtype == FLOAT4 and (array.view(np.uint8) > 0xF).any():
            raise BadInput(f"{name} has bytes that are no {dtype} values: see --dtype")
        return array.view(dtype)
    if not is_wide(value):
        advice = " (see --dtype)" if name in _INPUTS else ""
        raise BadInput(f"{name} is {_form(value)}, but it must be {dtype}{advice}")
    if dtype != FLOAT32 and not _fits(value, dtype).all():
        misfits = array[~_fits(value, dtype)]
        raise BadInput(
            f"{name} is {_form(value)}, and {len(misfits)} of its values (first: {misfits[0]:.9g}) "
            f"are no {dtype} values. Dump what the kernel read and wrote, unchanged, or give its type with --dtype"
        )
    with np.errstate(all="ignore"):
        return array.astype(dtype)  # to nearest: truncation would corrupt half of the values that were printed


def _looks_int64(data: np.ndarray) -> bool:
    """Read as int32, every second number would be 0, which only empty sequences would give."""
    return len(data) % 8 == 0 and len(data) >= 16 and not data.view(np.int32)[1::2].any()
