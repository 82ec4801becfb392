"""A caller's values as a kernel's arguments: arrays become pointers, and the rest is packed."""

import gc
import re
import struct
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from fmha_ref.atomics.host_arrays import HostArray, bytes_of
from fmha_ref.atomics.space import align
from fmha_ref.gpu.code_object import Argument, CodeObject, KernelInfo
from fmha_ref.gpu.source_lines import WordPointer, parameter_types
from fmha_ref.problem.arrays import Array, is_torch
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.printing import first_of, shortened

PADDING = re.compile(r"_?p(ad)?_?\d*")  # the names that hand-written metadata gives to the gaps of a struct
_POINTER = 8  # bytes
_HOST_ADDRESSES = range(2**32, 2**48)
_LARGEST_TABLE = 2**20  # entries of an array in which addresses are looked for


@dataclass(frozen=True)
class Out:
    """Marks an array that the kernel must write whole, and must not read before it has written it."""

    array: Array


class Field(NamedTuple):
    """One value in the argument segment."""

    offset: int
    value: bytes | HostArray


def packed(fields: Sequence[Field], size: int, addresses: Mapping[HostArray, int]) -> bytes:
    """The argument segment, with each array at its address."""
    segment = bytearray(size)
    for offset, value in fields:
        data = value if isinstance(value, bytes) else addresses[value].to_bytes(_POINTER, "little")
        segment[offset : offset + len(data)] = data
    return bytes(segment)


def fields_of(code: CodeObject, kernel: KernelInfo, values: Sequence[object] | Mapping[str, object]) -> list[Field]:
    """Place values by the kernel's metadata. Where that has only one struct, they are its members."""
    slots = kernel.explicit
    kinds = dict(zip(slots, parameter_types(code, kernel), strict=False))
    unpadded = [slot for slot in slots if slot.kind != "by_value" or not PADDING.fullmatch(slot.name)]
    if isinstance(values, Mapping):
        _check_names(kernel, values, unpadded)
        given = [(slot, values[_plain(slot)]) for slot in slots if _plain(slot) in values]
    elif isinstance(values, str | bytes) or not isinstance(values, Sequence):
        raise BadInput(f"args is a list or a dict, not {shortened(values)}")
    elif len(values) in (len(slots), len(unpadded)):
        given = list(zip(slots if len(values) == len(slots) else unpadded, values, strict=True))
    elif kernel.explicit_bytes and [slot.kind for slot in slots] in ([], ["by_value"]):
        given = [(Argument("by_value", 0, kernel.explicit_bytes), values)]
    else:
        names = first_of([_plain(slot) for slot in unpadded if slot.name], 40)
        raise BadInput(f"{kernel.name} takes {len(unpadded)} arguments, but {len(values)} are given. {names}".strip())
    fields = []
    for number, (slot, value) in enumerate(given):
        fields += _fields_in(slot, _plain(slot) or f"argument {number}", value, kinds.get(slot))
    return fields


def _plain(slot: Argument) -> str:
    """clang adds a suffix to the name of a pointer."""
    return slot.name.partition(".")[0]


def _check_names(kernel: KernelInfo, values: Mapping[str, object], required: Sequence[Argument]) -> None:
    names = list(dict.fromkeys(map(_plain, required)))
    if "" in names or (values and not names):
        raise BadInput(f"the metadata of {kernel.name} does not name its arguments; give args as a list")
    if unknown := [str(name) for name in values if name not in map(_plain, kernel.explicit)]:
        raise BadInput(f"{kernel.name} has no argument {first_of(unknown, 5)}. It takes {', '.join(names)}")
    if missing := [name for name in names if name not in values]:
        raise BadInput(f"args lacks {', '.join(missing)}, which {kernel.name} takes")


def _fields_in(slot: Argument, name: str, value: object, kind: type | None) -> list[Field]:
    """`kind` is int, float or WordPointer, where the object's debug information says which the kernel takes."""
    if isinstance(value, list | tuple):
        members, size, alignment = _struct(name, value)
        if not size <= slot.size < align(size, alignment) + 16:
            raise BadInput(f"{name} is a struct of {slot.size} bytes, but its values take {size}")
        return [Field(slot.offset + offset, member) for offset, member in members]
    is_float = isinstance(value, float | np.floating)
    if slot.kind == "global_buffer" and (is_float or (isinstance(value, np.integer) and value.itemsize < _POINTER)):
        raise BadInput(f"{name} is a pointer; give an array or None, not {value!r}")
    if (kind is int and is_float) or (kind is float and isinstance(value, np.integer)):
        raise BadInput(f"{name} is {'an integer' if kind is int else 'a float'}, not {value!r}")
    if type(value) in (int, float, bool):
        value = _number(name, value, float if is_float or kind is float else int, slot.size)
    encoded = _encoded(name, value)
    size = len(encoded) if isinstance(encoded, bytes) else _POINTER
    if kind is WordPointer and isinstance(encoded, HostArray) and encoded.itemsize == 8:
        raise BadInput(f"{name} points to 32-bit numbers, but the array has 64-bit ones. Convert it to 32 bits")
    if kind in (int, float) and not isinstance(encoded, bytes):
        raise BadInput(f"{name} is a number, but an array is given")
    if size > slot.size or size < slot.size <= _POINTER:  # a larger one is padded
        raise BadInput(f"{name} has {slot.size} bytes, but {type(value).__name__} has {size}")
    return [Field(slot.offset, encoded)]


def _number(name: str, value: object, kind: type, size: int) -> bytes:
    """A Python number has no size of its own, so it takes that of its argument."""
    if size not in ((4, 8) if kind is float else (1, 2, 4, 8)):
        raise BadInput(f"give {name} a type, as in np.int32({value}): its size does not tell one")
    try:
        if kind is float:
            return struct.pack("<f" if size == 4 else "<d", value)
        assert isinstance(value, int)
        return value.to_bytes(size, "little", signed=value < 0)
    except OverflowError as error:
        raise BadInput(f"{name} has {size} bytes, in which {value} does not fit") from error


def _struct(name: str, values: Sequence[object]) -> tuple[list[Field], int, int]:
    """The members as C lays them out, the end of the last, and the struct's alignment."""
    fields = []
    end = 0
    widest = 1
    for number, value in enumerate(values):
        member = f"{name}.{number}"
        if isinstance(value, list | tuple):
            inner, size, alignment = _struct(member, value)
            size = align(size, alignment)
        elif type(value) in (int, float):
            raise BadInput(f"give {member} a type, as in np.int32({value}): the members of a struct have no sizes")
        else:
            encoded = _encoded(member, value)
            inner, size = [Field(0, encoded)], len(encoded) if isinstance(encoded, bytes) else _POINTER
            alignment = 1 if isinstance(value, bytes) else min(size & -size, _POINTER)
        start = align(end, alignment)
        fields += [Field(start + offset, each) for offset, each in inner]
        end = start + size
        widest = max(widest, alignment)
    return fields, end, widest


def _encoded(name: str, value: object) -> bytes | HostArray:
    if isinstance(value, HostArray | bytes):
        return value
    if value is None:
        return bytes(_POINTER)
    if isinstance(value, np.generic | bool):
        return np.asarray(value).tobytes()
    if isinstance(value, Out):
        return replace(host_array(name, value.array), is_output=True)
    return host_array(name, value)


def _is_dense_on_the_cpu(tensor: Array) -> bool:
    return tensor.is_cpu and tensor.layout == sys.modules["torch"].strided and not tensor.is_nested


def host_array(name: str, x: Array) -> HostArray:
    """A numpy array or a torch tensor, where it lies."""
    if is_torch(x):
        if not _is_dense_on_the_cpu(x):
            raise BadInput(f"{name} must be a dense tensor on the CPU; a backend for a GPU makes its own copy")
        storage = x.untyped_storage()
        addresses = range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())
        size = x.element_size()
        strides = tuple(size * stride for stride in x.stride())
        return HostArray(name, x, addresses, addresses.start + size * x.storage_offset(), tuple(x.shape), strides, size)
    if not isinstance(x, np.ndarray) or x.dtype.hasobject or not x.dtype.isnative:
        raise BadInput(f"{name} must be an array, a number, bytes or None, not {shortened(repr(x))}")
    strides = tuple(stride if extent > 1 else abs(stride) for stride, extent in zip(x.strides, x.shape, strict=True))
    if min(strides, default=0) < 0:
        raise BadInput(f"{name} has a negative stride, which no tensor on a GPU has; pass a copy")
    whole = x
    holder: object = x
    while (holder := getattr(holder, "base", None)) is not None:
        whole = holder if isinstance(holder, np.ndarray) else whole
    low, high = zip(byte_bounds(x), byte_bounds(whole), strict=True)
    storage = range(min(low), max(high)) if whole.size else range(x.ctypes.data, x.ctypes.data)
    return HostArray(name, x, storage, x.ctypes.data, x.shape, strides, x.itemsize, whole.flags.writeable)


def pointed_to(arrays: Sequence[HostArray], numbers: Sequence[int]) -> Iterator[HostArray]:
    """The storages of which these arrays, or these integer arguments, hold addresses. Each is named by the first."""
    storages: dict[range, HostArray] | None = None
    tables = [(f"address {number:#x}", np.array([number], np.uint64)) for number in numbers]
    tables += _tables_in(arrays)
    for name, table in tables:  # It grows, as a table may point to another.
        places = np.flatnonzero((table >= _HOST_ADDRESSES.start) & (table < _HOST_ADDRESSES.stop))
        if not len(places):
            continue
        storages = _live_storages(arrays) if storages is None else storages
        for addresses in list(storages):
            hits = places[(table[places] >= addresses.start) & (table[places] < addresses.stop)]
            if len(hits):
                known = storages.pop(addresses)
                label = name if name.startswith("address ") else f"*{name}[{hits[0]}]"
                shape = (len(addresses) // known.itemsize,)
                found = replace(known, name=label, address=addresses.start, shape=shape, strides=(known.itemsize,))
                tables += _tables_in([found])
                yield replace(found, is_output=False, keeps_address=True)


def _tables_in(arrays: Sequence[HostArray]) -> list[tuple[str, np.ndarray]]:
    tables = (each for each in arrays if each.itemsize % _POINTER == 0 and len(each.hull) <= _POINTER * _LARGEST_TABLE)
    return [(each.name, bytes_of(each.hull[: len(each.hull) & -_POINTER]).view(np.uint64)) for each in tables]


def _live_storages(arrays: Sequence[HostArray]) -> dict[range, HostArray]:
    """Those of the arguments, and of every torch tensor in the process."""
    torch = sys.modules.get("torch")
    kinds = (torch.Tensor, torch.nn.Parameter) if torch else ()
    tensors = [each for each in gc.get_objects() if type(each) in kinds]
    others = [host_array("", each) for each in tensors if _is_dense_on_the_cpu(each)]
    return {each.storage: each for each in (*others, *arrays) if each.storage}
