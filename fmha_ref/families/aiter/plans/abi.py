"""The argument structs of AITER's kernels, as data.

A field is `*q`, the address of an allocation or null if the run has none; `q.row`, a stride in bytes; or the name of
a scalar. Sources: AITER's csrc/include/mha_{fwd,bwd}.h and csrc/py_itfs_cu/asm_fmha_fwd_*.cu (e4048607a5), and the
codegen.py files under hsa/ in the wheel.
"""

import struct
from collections.abc import Mapping
from dataclasses import dataclass, field

from fmha_ref.families.aiter.plans import argument_names as names
from fmha_ref.gpu.arguments import PADDING
from fmha_ref.gpu.code_object import CodeObject, KernelInfo
from fmha_ref.gpu.plan import Bases
from fmha_ref.tiles.memory import AttentionMemory

_FEWEST_BYTES = 64  # of arguments: four slots. An object with fewer is no attention kernel


@dataclass(frozen=True)
class Arguments:
    """Where one kernel takes each field."""

    fields: Mapping[int, str]  # by offset
    size: int
    slack: int = 0  # how many bytes more that is than the object's metadata declares
    notes: tuple[str, ...] = ()

    def pack(self, memory: AttentionMemory, scalars: Mapping[str, int | float], bases: Bases) -> bytes:
        """The struct's bytes, for allocations at these addresses."""
        packed = bytearray(self.size)
        for offset, name in self.fields.items():
            value = _encode(name, memory, scalars, bases)
            packed[offset : offset + len(value)] = value
        return bytes(packed)


@dataclass(frozen=True)
class Abi:
    """One argument struct of AITER's host. `fields` names them in order, with spaces between."""

    fields: str
    names: Mapping[str, str] = field(compare=False)  # from the names in an object's metadata to fields
    slot: int = 16  # each field starts a slot of this many bytes; 0 packs them
    slack: int = 0  # what upstream's host passes beyond the size in the objects' metadata
    other_slot: int | None = None  # that of an earlier host, whose objects are told by their size

    def for_kernel(self, code: CodeObject, symbol: str) -> Arguments:
        """By the object's metadata, if that tells its arguments apart by name. Otherwise in the host's order."""
        kernel = code.kernel(symbol)
        named = [each for each in kernel.explicit if not PADDING.fullmatch(each.name)]
        given = [each.name for each in named]
        if not given or "" in given or len(set(given)) < len(given):
            return self._in_order(code, kernel)
        fields = {each.offset: self.names[each.name] for each in named if each.name in self.names}
        # The host does not read names, so one that is new to us gets what the host has in that place.
        usual = self._laid_out(self.slot).fields
        unknown = [each for each in named if each.name not in self.names]
        fields |= {each.offset: usual[each.offset] for each in unknown if each.offset in usual}
        notes = [
            f"{code.label} names an argument {each.name}, which is not known. It gets {fields.get(each.offset, 0)}."
            for each in unknown
        ]
        return Arguments(fields, kernel.explicit_bytes, notes=tuple(notes))

    def _in_order(self, code: CodeObject, kernel: KernelInfo) -> Arguments:
        declared = kernel.explicit_bytes
        if self.other_slot is not None and (earlier := self._laid_out(self.other_slot)).size == declared:
            return earlier
        usual = self._laid_out(self.slot)
        if _FEWEST_BYTES <= declared < usual.size - self.slack:
            note = f"{code.label} declares {declared} bytes of arguments, and gets the {usual.size} that AITER passes."
            return Arguments(usual.fields, usual.size, usual.size - declared, (note,))
        return usual

    def _laid_out(self, slot: int) -> Arguments:
        fields = {}
        offset = 0
        for name in self.fields.split():
            fields[offset] = name
            offset += max(slot, 8 if name.startswith("*") else 4)
        return Arguments(fields, offset, self.slack)


def byte_stride(memory: AttentionMemory, name: str, axis: str) -> int:
    """A tensor's stride in bytes, or 0 if the run has no such tensor."""
    return memory[name].layout.stride(axis) * memory[name].itemsize if name in memory else 0


def _encode(field: str, memory: AttentionMemory, scalars: Mapping[str, int | float], bases: Bases) -> bytes:
    if field.startswith("*"):
        return struct.pack("<Q", bases.get(field[1:], 0))
    value = scalars[field] if field in scalars else byte_stride(memory, *field.split("."))
    # A stride of 4 GiB or more wraps here, as it does in upstream's host.
    return struct.pack("<f", value) if isinstance(value, float) else struct.pack("<I", value % 2**32)


def _forward_strides(*names: str) -> str:
    return " ".join(f"{name}.row {name}.head {name}.batch" for name in names)


def _backward_strides(*names: str) -> str:
    return " ".join(f"{name}.head {name}.batch {name}.row" for name in names)


# In group mode cu_lengths is the running sum of the sequences' lengths, and cu_seqlens has their first rows.
_FORWARD = f"""*o *q *k *v *lse scale seqlen_q q.row q_tile_stride q.head q.batch group {_forward_strides("k")}
    option store_lse seqlen_k hdim_q hdim_v heads {_forward_strides("v", "o")}
    *cu_lengths_q *cu_lengths_k lse.head *cu_seqlens_q *cu_seqlens_k"""
_DESCALES = """*q_descale *k_descale *v_descale
    q_descale.batch q_descale.head k_descale.batch k_descale.head v_descale.batch v_descale.head"""
FORWARD = Abi(_FORWARD, names.FORWARD)
FORWARD_WITH_DESCALES = Abi(f"{_FORWARD} {_DESCALES}", names.FORWARD, slack=144)
FORWARD_GFX1250 = Abi(
    f"""*o *q *k *v *lse scale seqlen_q q.row q_tile_stride q.head q.batch group {_forward_strides("k")}
    option store_lse seqlen_k heads {_forward_strides("v", "o")} lse.head *sink""",
    names.FORWARD,
    slot=0,
)
FORWARD_GFX1250_GROUP = Abi(
    "*o *q *k *v *lse *cu_seqlens_q *cu_seqlens_k scale group heads option store_lse max_seqlen_q *sink",
    names.FORWARD,
    slot=0,
)
FORWARD_GFX1250_MXFP8 = Abi(
    f"""*o *q *k *v *lse scale seqlen_q {_forward_strides("q")} group {_forward_strides("k")} seqlen_k heads
    {_forward_strides("v")} *q_scale *k_scale *v_scale q_tile_stride option store_lse {_forward_strides("o")}
    lse.head""",
    names.FORWARD,
    slot=0,
)

_ODO = f"*o *do *d {_backward_strides('o', 'do', 'd')} seqlen_q hdim_q *cu_lengths_q *cu_seqlens_q"
ODO = Abi(_ODO, names.ODO)
ODO_SHARED_STRIDES = Abi(
    f"*o *do *d {_backward_strides('o', 'd')} seqlen_q hdim_q *cu_lengths_q *cu_seqlens_q",  # dO takes those of O
    names.ODO,
)
ODO_GFX1250 = Abi(_ODO, names.ODO, slot=0, other_slot=16)

_MAIN = "*dq_acc *dk *dv *q *k *v *do *lse *d scale log2e"
_UNPADDED = f"{_MAIN} seqlen_q k_tile_stride {_backward_strides('q')} group {_backward_strides('k')} dk.row"
# Without `one_backward_struct`, each design of gfx942's has its own.
MAIN_UNPADDED = Abi(_UNPADDED, names.MAIN, slack=-16)
MAIN_PADDED_HDIM = Abi(f"{_UNPADDED} hdim_q", names.MAIN)
_PADDED = f"{_MAIN} group seqlen_q seqlen_k hdim_q heads {_backward_strides('q', 'k', 'v', 'do', 'dk', 'dv')}"
MAIN_PADDED = Abi(_PADDED, names.MAIN, slot=8)
MAIN_WINDOW = Abi(f"{_PADDED} mask_x mask_y", names.MAIN, slot=8)
MAIN_GROUP = Abi(
    """*dq_acc *dk *dv *q *k *v *do *lse *d *cu_lengths_q *cu_lengths_k *cu_seqlens_q *cu_seqlens_k scale log2e group
    lse.head seqlen_k q.head q.row k.head k.row v.head v.row do.head do.row dk.head dk.row dv.head dv.row hdim_q""",
    names.MAIN,
    slot=8,
)
MAIN = Abi(
    f"""{_UNPADDED} seqlen_k hdim_q hdim_v heads {_backward_strides("v", "do")} dk.head dk.batch
    {_backward_strides("dv")} lse.head *cu_lengths_q *cu_lengths_k *cu_seqlens_q *cu_seqlens_k
    max_seqlen_dq mask_x mask_y""",
    names.MAIN,
)

CONVERT = Abi(
    f"""*dq_acc *dq dq_acc.head dq_acc_batch_stride dq_acc.row {_backward_strides("dq")} seqlen_q hdim_q
    *cu_lengths_q *cu_seqlens_q""",
    names.CONVERT,
    slack=-16,  # Some objects declare one more argument, and do not use it.
)
SHUFFLE = Abi(
    f"""*dq_acc *dq dq_tile_stride {_backward_strides("dq_acc", "dq")} seqlen_q hdim_q *cu_lengths_q *cu_seqlens_q
    max_seqlen_dq""",
    names.CONVERT,
)
