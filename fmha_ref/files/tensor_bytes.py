"""Tensors as the bytes in a file: what each format calls the element types, and checked conversions both ways."""

import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from fmha_ref.files.entries import describe
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.tensors import ceil_div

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
TYPE_OF_TORCH = {f"{dtype}_x2" if dtype == FLOAT4 else dtype.name: dtype for dtype in TYPE_OF_TAG.values()}


def tag_of(name: str, dtype: np.dtype) -> str:
    """safetensors' tag for the type of the tensor `name`."""
    for tag, known in TYPE_OF_TAG.items():
        if known == dtype:
            return tag
    raise BadInput(f"{name} is {dtype}, which a case file cannot hold")


def to_bytes(tensor: np.ndarray) -> np.ndarray:
    """The row-major bytes. 4-bit elements go in pairs, the first in the low half."""
    data = np.ascontiguousarray(tensor).reshape(-1).view(np.uint8)
    if tensor.dtype != FLOAT4:
        return data
    if len(data) % 2:
        raise BadInput(f"a 4-bit tensor of shape {list(tensor.shape)} does not fill whole bytes")
    return data[0::2] & 0xF | data[1::2] << 4


def byte_count(dtype: np.dtype, shape: Sequence[int]) -> int:
    """The bytes that such a tensor takes in a file."""
    return ceil_div(math.prod(shape), 2) if dtype == FLOAT4 else math.prod(shape) * dtype.itemsize


def from_bytes(data: np.ndarray, dtype: np.dtype, shape: Sequence[int]) -> np.ndarray:
    """The inverse of `to_bytes`, for a shape that a file claims."""
    check_shape(shape)
    if len(data) != byte_count(dtype, shape):
        raise BadInput(
            f"{dtype} {list(shape)} takes {byte_count(dtype, shape)} bytes, but there are {len(data)}: "
            "the file is truncated, or its shape or type is wrong"
        )
    flat = unpack_float4(data)[: math.prod(shape)] if dtype == FLOAT4 else data.view(dtype)
    return flat.reshape(shape)


def unpack_float4(pairs: np.ndarray) -> np.ndarray:
    """Split each byte into two 4-bit elements, which doubles the last axis."""
    pairs = np.atleast_1d(pairs.view(np.uint8))
    halves = np.stack([pairs & 0xF, pairs >> 4], axis=-1)
    return halves.reshape(*pairs.shape[:-1], 2 * pairs.shape[-1]).view(FLOAT4)


def check_shape(shape: object) -> None:
    """Refuse anything but a few whole numbers whose product numpy can index."""
    if isinstance(shape, tuple | list) and len(shape) <= MAX_AXES:
        are_extents = all(type(n) is int and n >= 0 for n in shape)
        if are_extents and math.prod(n or 1 for n in shape) < 2**59:
            return
    raise BadInput(f"{describe(shape)} is no tensor's shape or strides")
