"""`torch.save` files, read without torch. Each tensor is a view with the strides that it had on the GPU."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from fmha_ref.files.archive import Archive, read_member
from fmha_ref.files.numpy_file import NUMPY_GLOBALS
from fmha_ref.files.safe_pickle import Builder, Unpickled, read_pickle
from fmha_ref.files.tensor_bytes import FLOAT4, TYPE_OF_STORAGE, TYPE_OF_TORCH, check_shape, unpack_float4
from fmha_ref.problem.errors import BadInput

MAX_EXPANDED_BYTES = 2**30  # of a view that is larger than its storage, as `expand` makes


@dataclass(frozen=True)
class _Storage:
    data: np.ndarray  # uint8
    dtype: np.dtype


def pickle_member(archive: Archive) -> str | None:
    """The member that marks an archive as torch's."""
    return next((name for name in archive.namelist() if name.endswith("/data.pkl") and name.count("/") == 1), None)


def read_torch(archive: Archive, member: str) -> object:
    """The saved object, with arrays for tensors. A storage's device does not matter: its bytes are in the file."""
    folder = member.removesuffix("data.pkl")
    order = f"{folder}byteorder"
    if order in archive.namelist() and read_member(archive, order).tobytes() != b"little":
        raise BadInput("it was saved on a big-endian machine, which is not supported")
    storage_bytes = functools.cache(lambda key: read_member(archive, f"{folder}data/{key}"))

    def storage(reference: Unpickled) -> _Storage:
        _, dtype, key, _device, _count = reference
        if not isinstance(dtype, np.dtype) or not isinstance(key, str):
            raise ValueError("a storage has no type or no name")
        return _Storage(storage_bytes(key), dtype)

    return read_pickle(read_member(archive, member).tobytes(), _GLOBALS, storage)


def _tensor_v3(
    storage: _Storage,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    _requires_grad: bool,
    _hooks: object,
    dtype: object,
    flags: dict[str, bool] | None = None,
) -> np.ndarray:
    if not isinstance(dtype, np.dtype):
        raise ValueError("a tensor has no type")
    check_shape(shape)
    for number in (offset, *strides):
        check_shape((number,))
    if flags and any(flags.values()):
        raise BadInput("a tensor has torch's lazy negation or conjugation set: save tensor.resolve_neg()")
    size = math.prod(shape) * dtype.itemsize
    held = len(storage.data)
    if size == 0:
        return np.empty(shape, dtype)
    end = (offset + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True)) + 1) * dtype.itemsize
    if end > held:
        raise BadInput(f"it is damaged: a tensor of shape {list(shape)} needs {end} bytes of a storage that has {held}")
    if size > max(held, MAX_EXPANDED_BYTES):
        raise BadInput(
            f"a view of shape {list(shape)} claims {size} bytes from a storage of {held}; "
            f"the limit for an expanded view is {MAX_EXPANDED_BYTES}"
        )
    view = np.ndarray(shape, dtype, storage.data, offset * dtype.itemsize, [s * dtype.itemsize for s in strides])
    return unpack_float4(view) if dtype == FLOAT4 else view


def _tensor_v2(storage: _Storage, *rest: Unpickled) -> np.ndarray:
    """The older form takes the type from the storage."""
    offset, shape, strides, requires_grad, hooks, *flags = rest
    return _tensor_v3(storage, offset, shape, strides, requires_grad, hooks, storage.dtype, *flags)


_FIRST_ARGUMENT = Builder(lambda first, *_: first)
_GLOBALS: dict[str, object] = {
    **NUMPY_GLOBALS,
    **{f"torch.{name}": dtype for name, dtype in (TYPE_OF_TORCH | TYPE_OF_STORAGE).items()},
    "torch.storage.UntypedStorage": np.dtype(np.uint8),
    "torch._utils._rebuild_tensor_v2": Builder(_tensor_v2),
    "torch._utils._rebuild_tensor_v3": Builder(_tensor_v3),
    "torch._utils._rebuild_parameter": _FIRST_ARGUMENT,
    "torch._utils._rebuild_parameter_with_state": _FIRST_ARGUMENT,
    # A tensor with attributes of its own.
    "torch._tensor._rebuild_from_type_v2": Builder(lambda builder, _type, arguments, _state: builder.build(*arguments)),
    "torch.Tensor": "Tensor",
    "torch.Size": _FIRST_ARGUMENT,
    "torch.device": _FIRST_ARGUMENT,
    "torch.torch_version.TorchVersion": _FIRST_ARGUMENT,
    "collections.OrderedDict": Builder(lambda: {}),
}
