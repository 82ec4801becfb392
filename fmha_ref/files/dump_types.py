"""Gives a dump's tensors the types that the kernel had: they arrive widened, as integers, as bytes or as text."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fmha_ref.files.digits import STREAM_DIGITS, gives_float32_back
from fmha_ref.files.stored import FLOAT4, Entries, RawBytes, TextValues, describe, unpack_float4
from fmha_ref.problem.case import Digits
from fmha_ref.problem.errors import BadInput, NotModelled
from fmha_ref.problem.tensors import DESCALES, ELEMENT_TYPES, SCALE_TYPE, SCALES, Tensors

(BF16,), (FP16,), (E4M3_FNUZ, E4M3) = (ELEMENT_TYPES[name] for name in ("bf16", "fp16", "fp8"))
FLOAT32, INT32 = np.dtype(np.float32), np.dtype(np.int32)

_BY_WORD = {"bf16": BF16, "fp16": FP16, "half": FP16, "mxfp8": E4M3, "mxfp4": FLOAT4}
_BY_WORD |= {"e4m3fn": E4M3, "e4m3fnuz": E4M3_FNUZ} | {dtype.name: dtype for dtype in _BY_WORD.values()}
_INPUTS = ("q", "k", "v", "qkv", "kv")
_SAME_TYPE = (*_INPUTS, "o", "do", "dq", "dk", "dv", "dqkv", "dkv", "dq_alt", "bias", "dbias")
_MOST_OCTAVES = 6  # normal values span 2
_TEXT_ERROR = 0.5001 * 10.0 ** (1 - STREAM_DIGITS)  # relative; far below the spacing of any 16-bit type


def type_of_word(word: str | None) -> np.dtype | None:
    return _BY_WORD.get((word or "").removeprefix("torch."))


def with_block_scales(sources: dict[str, str], entries: Entries, dtype: str | None) -> dict[str, str]:
    """AITER and CK name E8M0 block scales `q_descale`, as they name fp8's one factor. The type tells them apart."""
    sources = dict(sources)
    for descale, scale in zip(DESCALES, SCALES, strict=True):
        value = entries[sources[descale]] if descale in sources else None
        one_byte = isinstance(value, np.ndarray) and value.itemsize == 1
        if scale not in sources and (one_byte or (value is not None and dtype in ("mxfp8", "mxfp4"))):
            sources[scale] = sources.pop(descale)
    return sources


def restore_types(
    entries: Entries, element: np.dtype | None, shapes: Mapping[str, tuple[int, ...]], notes: list[str]
) -> tuple[Tensors, dict[str, Digits]]:
    """Typed tensors, and the digits kept by those that lost some. `element` is q's type, where it is known."""
    entries = _view_widened_bytes({name: _as_stored(name, value) for name, value in entries.items()}, shapes)
    if element is None:
        element = _element_type(entries)
    tensors, digits = {}, {}
    changes: dict[str, list[str]] = {}
    for name, value in entries.items():
        tensors[name] = _convert(name, value, _type_of(name, value, element, entries))
        if _lost_digits(value, tensors[name]):
            digits[name] = value.digits
        if _form(value) != tensors[name].dtype.name and "seqlens" not in name:
            changes.setdefault(f"{_form(value)} read as {tensors[name].dtype}", []).append(name)
    notes += [f"{', '.join(names)}: {change}" for change, names in changes.items()]
    notes += [f"{name} kept {kept} as text, and is compared at that precision" for name, kept in digits.items()]
    return tensors, digits


def _lost_digits(value: Any, tensor: np.ndarray) -> bool:
    """Values such as 0.25 and 3, which float32 holds exactly as they were printed, lost none."""
    if not isinstance(value, TextValues) or tensor.dtype != FLOAT32 or gives_float32_back(value.values, value.digits):
        return False
    return not np.array_equal(tensor, value.values, equal_nan=True)


def _form(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"<V{value.itemsize}" if value.dtype.type is np.void else value.dtype.name
    return "text" if isinstance(value, TextValues) else "raw bytes"


def _as_stored(name: str, value: Any) -> np.ndarray | RawBytes | TextValues:
    """Lengths, slopes and descales may be Python's numbers."""
    if isinstance(value, RawBytes | TextValues) or (isinstance(value, np.ndarray) and value.dtype.kind not in "USbc"):
        return value
    items = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, int | float) and abs(item) < 2**63 for item in items):
        raise BadInput(f"{name} is {describe(value)}; it must be a tensor of real numbers")
    return np.array(items, np.int64 if all(isinstance(item, int) for item in items) and "seqlens" in name else FLOAT32)


def _view_widened_bytes(entries: Entries, shapes: Mapping[str, tuple[int, ...]]) -> Entries:
    """Raw files with four bytes for each element of the given shape hold float32."""
    given = [name for name in _INPUTS if name in shapes and isinstance(entries.get(name), RawBytes)]
    if not given or any(len(entries[name].data) != 4 * math.prod(shapes[name]) for name in given):
        return entries
    raw = [name for name in _SAME_TYPE if isinstance(entries.get(name), RawBytes)]
    return entries | {name: _convert(name, entries[name], FLOAT32) for name in raw}


def _is_bits(value: Any) -> bool:
    return isinstance(value, np.ndarray) and (value.dtype.kind in "iu" or value.dtype.type is np.void)


def _is_wide(value: Any) -> bool:
    return isinstance(value, TextValues) or (isinstance(value, np.ndarray) and value.dtype in (FLOAT32, np.float64))


def _element_type(entries: Entries) -> np.dtype:
    inputs = [entries[name] for name in _INPUTS if name in entries]
    for value in inputs:
        if isinstance(value, np.ndarray) and not _is_bits(value) and not _is_wide(value):
            return value.dtype
    scaled, descaled = (any(name in entries for name in names) for names in (SCALES, DESCALES))
    if scaled:
        raise BadInput("q has block scales, and values of no stated type: give --dtype mxfp8 or --dtype mxfp4")
    if descaled or (_is_bits(inputs[0]) and inputs[0].itemsize == 1):
        raise BadInput("q holds 8-bit values of no stated type: give --dtype e4m3fnuz (gfx942) or --dtype e4m3fn")
    if isinstance(inputs[0], RawBytes):
        raise BadInput("raw bytes do not tell bf16 from fp16: give --dtype bf16 or --dtype fp16")
    if _is_bits(inputs[0]):
        if inputs[0].dtype.kind in "iu" and inputs[0].itemsize == 2 and _octaves(inputs[0]) > _MOST_OCTAVES:
            raise BadInput(
                "q holds 16-bit integers, which as bf16 would range as widely as the bits of fp16 do: "
                "give --dtype fp16 or --dtype bf16"
            )
        return BF16  # numpy has float16, so only bfloat16 needs a disguise
    # Small integers fit both types, so the outputs have a say.
    for names in (_SAME_TYPE, _INPUTS):
        for dtype in (BF16, FP16):
            if all(_fits(entries[name], dtype).all() for name in names if _is_wide(entries.get(name))):
                return dtype
    if isinstance(inputs[0], TextValues):
        raise BadInput(
            "the text of q, k and v holds neither bf16 nor fp16 values. Print them with six significant digits or more"
        )
    raise NotModelled(
        f"q, k and v are {inputs[0].dtype}, and are not widened bf16 or fp16 values: fp32 inputs are not modelled"
    )


def _octaves(words: np.ndarray) -> float:
    """Read as bf16, how many the middle half of the values spans. The bits of fp16 span eight times their own."""
    exponents = words.flat[:: 1 + words.size // 2**16] >> 7 & 0xFF
    return float(np.ptp(np.percentile(exponents[exponents > 0], [25, 75]))) if exponents.any() else 0


def _type_of(name: str, value: Any, element: np.dtype, entries: Entries) -> np.dtype:
    if name in SCALES:
        return SCALE_TYPE
    if "seqlens" in name:
        return INT32
    if name not in _SAME_TYPE:
        return FLOAT32
    if element.itemsize > 1 or name in _INPUTS:
        return element
    # An 8-bit kernel's output is bf16 or float32.
    if isinstance(value, RawBytes):
        q = entries.get("q")
        count = len(q.data) * (1 + (element == FLOAT4)) if isinstance(q, RawBytes) else getattr(q, "size", 0)
        return FLOAT32 if len(value.data) == 4 * count else BF16
    if _is_wide(value):
        disguised = _form(entries.get("q")) != element.name
        return BF16 if disguised and _fits(value, BF16).all() else FLOAT32
    return {1: element, 2: BF16}.get(value.itemsize, FLOAT32) if _is_bits(value) else value.dtype


def _values(value: np.ndarray | TextValues) -> np.ndarray:
    return value.values if isinstance(value, TextValues) else value


def _fits(value: np.ndarray | TextValues, dtype: np.dtype) -> np.ndarray:
    """Which values were of this type before they were widened or printed."""
    wide = _values(value)
    with np.errstate(all="ignore"):
        back = wide.astype(dtype).astype(wide.dtype)
        same = (back == wide) | (np.isnan(wide) & (dtype != INT32))
        if isinstance(value, TextValues) and dtype != INT32:
            return same | (np.isfinite(wide) & (np.abs(back - wide) <= _TEXT_ERROR * np.abs(wide)))
        return same


def _convert(name: str, value: np.ndarray | RawBytes | TextValues, dtype: np.dtype) -> np.ndarray:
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
    if not _is_wide(value):
        raise BadInput(f"{name} is {_form(value)}, but it must be {dtype}{' (see --dtype)' * (name in _INPUTS)}")
    if dtype != FLOAT32 and not (fits := _fits(value, dtype)).all():
        raise BadInput(
            f"{name} is {_form(value)}, and {np.count_nonzero(~fits)} of its values (first: {array[~fits][0]:.9g}) "
            f"are no {dtype} values. Dump what the kernel read and wrote, unchanged, or give its type with --dtype"
        )
    with np.errstate(all="ignore"):
        return array.astype(dtype)  # to nearest: truncation would corrupt half of the values that were printed


def _looks_int64(data: np.ndarray) -> bool:
    """As int32, every second start would be 0, as only empty sequences would give."""
    return len(data) % 8 == 0 and len(data) >= 16 and not data.view(np.int32)[1::2].any()
