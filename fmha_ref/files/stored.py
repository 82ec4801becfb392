"""What the readers of every format share: element types by name, checked views of bytes, and untyped contents."""

import math
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from fmha_ref.problem.case import Digits
from fmha_ref.problem.errors import BadInput

Entries = dict[str, Any]  # what a file holds, by the user's names: arrays, RawBytes, TextValues and plain values

MAX_AXES = 8
FLOAT4 = np.dtype(ml_dtypes.float4_e2m1fn)  # one element to a byte in memory; two in every file

_TYPES = (  # safetensors' tag, torch's storage class, and the type, whose name is torch's too
    ("BOOL", "Bool", np.bool_),
    ("U8", "Byte", np.uint8),
    ("I8", "Char", np.int8),
    ("U16", None, np.uint16),
    ("I16", "Short", np.int16),
    ("U32", None, np.uint32),
    ("I32", "Int", np.int32),
    ("U64", None, np.uint64),
    ("I64", "Long", np.int64),
    ("F16", "Half", np.float16),
    ("BF16", "BFloat16", ml_dtypes.bfloat16),
    ("F32", "Float", np.float32),
    ("F64", "Double", np.float64),
    ("C64", "ComplexFloat", np.complex64),
    ("F8_E4M3", None, ml_dtypes.float8_e4m3fn),
    ("F8_E4M3FNUZ", None, ml_dtypes.float8_e4m3fnuz),
    ("F8_E5M2", None, ml_dtypes.float8_e5m2),
    ("F8_E5M2FNUZ", None, ml_dtypes.float8_e5m2fnuz),
    ("F8_E8M0", None, ml_dtypes.float8_e8m0fnu),
    ("F4", None, ml_dtypes.float4_e2m1fn),
)
TYPE_OF_TAG = {tag: np.dtype(scalar) for tag, _, scalar in _TYPES}
TYPE_OF_STORAGE = {f"{storage}Storage": np.dtype(scalar) for _, storage, scalar in _TYPES if storage}
TYPE_OF_TORCH = {dtype.name + "_x2" * (dtype == FLOAT4): dtype for dtype in TYPE_OF_TAG.values()}


@dataclass(frozen=True)
class RawBytes:
    """A file with neither shape nor type."""

    data: np.ndarray  # uint8


@dataclass(frozen=True)
class TextValues:
    """Numbers read from text, which has no shape and may have lost digits."""

    values: np.ndarray  # float64
    digits: Digits


@dataclass(frozen=True)
class Skipped:
    """Something that was not read: an object of a foreign class in a pickle, or a file of no known format."""

    what: str
    may_be_tensor: bool
    size: int | None = None  # a file's bytes
    settings: tuple[tuple[str, str], ...] = ()  # a text file's lines of the form `name: value`


def tag_of(name: str, dtype: np.dtype) -> str:
    for tag, known in TYPE_OF_TAG.items():
        if known == dtype:
            return tag
    raise BadInput(f"{name} is {dtype}, which a case file cannot hold")


def to_bytes(tensor: np.ndarray) -> np.ndarray:
    """Row-major bytes; 4-bit elements in pairs, the first in the low half."""
    data = np.ascontiguousarray(tensor).reshape(-1).view(np.uint8)
    if tensor.dtype != FLOAT4:
        return data
    if len(data) % 2:
        raise BadInput(f"a 4-bit tensor of shape {list(tensor.shape)} does not fill whole bytes")
    return data[0::2] & 0xF | data[1::2] << 4


def byte_count(dtype: np.dtype, shape: Sequence[int]) -> int:
    return -(-math.prod(shape) // 2) if dtype == FLOAT4 else math.prod(shape) * dtype.itemsize


def from_bytes(data: np.ndarray, dtype: np.dtype, shape: Sequence[int]) -> np.ndarray:
    """The inverse of `to_bytes`, for a shape that a file claims."""
    check_shape(shape)
    if len(data) != byte_count(dtype, shape):
        raise BadInput(
            f"{dtype} {list(shape)} takes {byte_count(dtype, shape)} bytes, but there are {len(data)}: "
            "the file is truncated, or its shape or type is wrong"
        )
    return (unpack_float4(data)[: math.prod(shape)] if dtype == FLOAT4 else data.view(dtype)).reshape(shape)


def unpack_float4(pairs: np.ndarray) -> np.ndarray:
    """Doubles the last axis."""
    pairs = np.atleast_1d(pairs.view(np.uint8))
    return np.stack([pairs & 0xF, pairs >> 4], axis=-1).reshape(*pairs.shape[:-1], 2 * pairs.shape[-1]).view(FLOAT4)


def check_shape(shape: Any) -> None:
    whole = isinstance(shape, tuple | list) and all(type(n) is int and 0 <= n < 2**60 for n in shape)
    if not whole or len(shape) > MAX_AXES or math.prod(n or 1 for n in shape) >= 2**59:
        raise BadInput(f"{describe(shape)} is no tensor's shape or strides")


def is_tensor(value: Any) -> bool:
    return isinstance(value, RawBytes | TextValues) or (isinstance(value, np.ndarray) and value.ndim > 0)


def element_counts(value: object) -> list[float]:
    """How many floating-point values the entry may hold. Untyped bytes may be 16-bit ones, or float32."""
    if isinstance(value, TextValues):
        return [len(value.values)]
    if isinstance(value, list) and any(isinstance(item, float) for item in value):
        return [len(value)]
    if isinstance(value, RawBytes):
        return [len(value.data) / 2, len(value.data) / 4]
    if isinstance(value, Skipped) and value.size is not None and value.may_be_tensor:
        return [value.size / 2, value.size / 4]
    if not isinstance(value, np.ndarray) or value.dtype.kind in "bUS" or value.dtype == np.int64:
        return []
    return [value.size, value.size / 2, value.size / 4] if value.dtype == np.uint8 else [value.size]


def describe(value: Any) -> str:
    """A few words for anything that a file can hold, however large or deep."""
    if isinstance(value, np.ndarray) and value.ndim == 0 and value.dtype.kind in "biufU":
        return describe(value.item())
    if isinstance(value, np.ndarray):
        return f"{value.dtype} {list(value.shape)}"
    if isinstance(value, RawBytes):
        return f"{len(value.data)} bytes"
    if isinstance(value, TextValues):
        return f"{len(value.values)} numbers"
    if isinstance(value, Skipped):
        return value.what
    short = reprlib.Repr()
    short.maxlevel, short.maxstring = 2, 60
    return short.repr(value)
