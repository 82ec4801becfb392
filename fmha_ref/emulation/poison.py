"""What `torch.empty` gives is poisoned. Bytes count as unwritten for as long as they hold the poison.

So torch's own writes need no tracking. What is known of a storage is kept on it, and goes when it does.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch

from fmha_ref.atomics.host_arrays import POISON, ArrayMemory, bytes_of, is_poison
from fmha_ref.atomics.report import Finding
from fmha_ref.gpu.arguments import host_array

_ATTRIBUTE = "_fmha_ref_poison"
_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64


@dataclass
class _Poisoned:
    unit: int  # bytes that are compared at once
    hole: Finding | None = None  # what the last kernel left unwritten


def _of(tensor: torch.Tensor) -> _Poisoned | None:
    return getattr(tensor.untyped_storage(), _ATTRIBUTE, None)


def fill(tensor: torch.Tensor) -> None:
    """Poison a new tensor."""
    data = bytes_of(host_array("", tensor).storage)
    pattern = POISON.view(np.uint8)
    data[0::2], data[1::2] = pattern[:2]
    setattr(tensor.untyped_storage(), _ATTRIBUTE, _Poisoned(_unit_for(tensor)))


def carry(source: torch.Tensor, result: torch.Tensor) -> None:
    """torch has made `result` from `source`. A copy has its poison, and a float has NaNs, which become poison."""
    poisoned = _of(source)
    if not poisoned or _of(result) or not _is_unwritten(source):
        return
    if result.dtype in _FLOATS:
        data = bytes_of(host_array("", result).storage)
        is_nan = torch.empty(0, dtype=result.dtype).set_(result.untyped_storage()).isnan().numpy()
        data.view(POISON.dtype).reshape(-1, result.element_size() // 2)[is_nan] = POISON[0]
    elif result.dtype != source.dtype:
        return
    setattr(result.untyped_storage(), _ATTRIBUTE, _Poisoned(_unit_for(result), poisoned.hole))


def _unit_for(tensor: torch.Tensor) -> int:
    """Only in a 16-bit float is half of the pattern sure to be no value of the user's."""
    return 2 if tensor.dtype in (torch.float16, torch.bfloat16) else 4


def _is_unwritten(tensor: torch.Tensor) -> bool:
    """Whether any of its own elements is."""
    unit = unit_of(tensor)
    if not unit:
        return False
    array = host_array("", tensor)
    flags = np.zeros(len(array.storage), bool)
    unwritten = np.repeat(is_poison(bytes_of(array.storage), unit), unit)
    flags[: len(unwritten)] = unwritten
    return bool(array.within(flags, array.storage.start).any())


def unit_of(tensor: torch.Tensor) -> int:
    """`HostArray.poison_unit`. A storage with no poison left is not looked at again."""
    poisoned = _of(tensor)
    if poisoned and not is_poison(bytes_of(host_array("", tensor).storage), poisoned.unit).any():
        delattr(tensor.untyped_storage(), _ATTRIBUTE)
        return 0
    return poisoned.unit if poisoned else 0


def note_holes(memory: ArrayMemory, holes: list[Finding], stage: str) -> None:
    """A kernel need not fill a workspace. So what it leaves unwritten is no fault until that is used."""
    for hole in holes:
        for array in memory.tensors[hole.tensor].arrays:
            poisoned = _of(array.owner) if array.poison_unit else None
            if poisoned and (hole.instruction or not poisoned.hole):
                poisoned.hole = replace(hole, stage=stage)


def hole_in(tensor: torch.Tensor) -> Finding | None:
    """The finding, if a kernel has left some of these elements unwritten."""
    poisoned = _of(tensor)
    if not poisoned or not poisoned.hole or not _is_unwritten(tensor):
        return None
    return replace(poisoned.hole, fix="The program then used them. Check the grid, and the mask of the store.")
