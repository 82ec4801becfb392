"""`.npy` and `.npz` files, and the numpy values inside pickles.

`np.load` is not used: it rejects the `<f1` that ml_dtypes writes, and reads `scale=None` only by running a pickle.
"""

import ast
import re
import warnings

import ml_dtypes
import numpy as np

from fmha_ref.files.archive import Archive, read_member
from fmha_ref.files.entries import Entries, Skipped, describe
from fmha_ref.files.safe_pickle import Builder, Foreign, Unfinished, Unpickled, read_pickle
from fmha_ref.files.tensor_bytes import FLOAT4, TYPE_OF_TAG, check_shape, from_bytes
from fmha_ref.problem.errors import BadInput

MAGIC = b"\x93NUMPY"
_MAX_HEADER = 10_000  # numpy's own limit


def read_npz(archive: Archive) -> Entries:
    """The values that `np.savez` wrote, by name."""
    others = [name for name in archive.namelist() if not name.endswith(".npy")]
    if others:
        raise BadInput(f"it is a zip archive of {describe(others)}, not from torch.save or np.savez: unpack it")
    return {name.removesuffix(".npy"): parse_npy(read_member(archive, name)) for name in archive.namelist()}


def parse_npy(data: np.ndarray) -> object:
    """An array, or the Python value that an object array holds."""
    start = len(MAGIC) + 2
    lead = data[: start + 4].tobytes()
    if not lead.startswith(MAGIC) or len(lead) < start + 4:
        raise BadInput("it is truncated, or no .npy file")
    width = 2 if lead[len(MAGIC)] == 1 else 4
    length = int.from_bytes(lead[start : start + width], "little")
    body = data[start + width + length :]
    try:
        with warnings.catch_warnings(action="ignore"):
            header = ast.literal_eval(data[start + width :][: min(length, _MAX_HEADER)].tobytes().decode())
        code, fortran_order, shape = header["descr"], header["fortran_order"], header["shape"]
    except (ValueError, SyntaxError, TypeError, LookupError, RecursionError) as error:
        raise BadInput("its .npy header is truncated or damaged") from error
    if code == "|O":
        return read_pickle(body.tobytes(), NUMPY_GLOBALS)
    return _array(body, _dtype(code), shape, fortran_order)


def _dtype(code: object) -> np.dtype | Skipped:
    if code in ("<f1", "|f1"):
        return np.dtype(ml_dtypes.float8_e5m2)
    if not isinstance(code, str) or not re.fullmatch(r"[<>|=]?(b1|[iu][1248]|f[248]|V[12]|[US][1-9][0-9]{0,3})", code):
        return Skipped(f"an array of type {describe(code)}, which no attention kernel takes", may_be_tensor=True)
    return np.dtype(code)


def _array(data: np.ndarray, dtype: np.dtype | Skipped, shape: list[int], fortran_order: bool) -> np.ndarray | Skipped:
    if isinstance(dtype, Skipped):
        return dtype
    check_shape(shape)
    as_stored = np.dtype(np.uint8) if dtype == FLOAT4 else dtype  # numpy does not pack 4-bit elements
    array = from_bytes(data, as_stored, shape[::-1]).T if fortran_order else from_bytes(data, as_stored, shape)
    array = array.view(dtype)
    if dtype.kind == "U" and data.view(f"{dtype.byteorder}u4").max(initial=0) > 0x10FFFF:
        raise BadInput("it holds a damaged string")
    return array if dtype.isnative else array.astype(dtype.newbyteorder("="))


def _pickled_dtype(code: Unpickled, *_: object) -> Unfinished:
    if isinstance(code, np.dtype | Foreign):  # a class of ml_dtypes
        return Unfinished(lambda _: code if isinstance(code, np.dtype) else _dtype(code.name))
    return Unfinished(lambda state: object if code == "O8" else _dtype(state[1] + code))


def _pickled_array(state: Unpickled) -> object:
    _, shape, dtype, fortran_order, data = state
    if dtype is object:
        return data[0] if shape == () else data
    if isinstance(dtype, Skipped):
        return dtype
    return _array(np.frombuffer(data, np.uint8).copy(), dtype, shape, fortran_order)


def _array_from_buffer(data: bytes, dtype: np.dtype | Skipped, shape: object, order: str) -> object:
    return _pickled_array((1, shape, dtype, order == "F", data))


NUMPY_GLOBALS: dict[str, object] = {
    "_codecs.encode": Builder(lambda text, _: str.encode(text, "latin1")),  # how protocol 2 writes bytes
    "numpy.dtype": Builder(_pickled_dtype),
    "__builtin__.bytes": Builder(lambda: b""),  # and an empty array's
    "numpy.ndarray": "ndarray",
    **{f"ml_dtypes.{dtype.name}": dtype for dtype in TYPE_OF_TAG.values() if hasattr(ml_dtypes, dtype.name)},
}
for _core in ("numpy.core", "numpy._core"):  # numpy 1 and 2
    NUMPY_GLOBALS[f"{_core}.numeric._frombuffer"] = Builder(_array_from_buffer)  # protocol 5
    NUMPY_GLOBALS[f"{_core}.multiarray._reconstruct"] = Builder(lambda *_: Unfinished(_pickled_array))
    NUMPY_GLOBALS[f"{_core}.multiarray.scalar"] = Builder(lambda dtype, data: _array_from_buffer(data, dtype, (), "C"))
