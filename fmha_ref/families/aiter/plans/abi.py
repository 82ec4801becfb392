"""The argument structs of AITER's kernels, as data.

A field is `*q`, the address of an allocation or null if the run has none; `q.row`, a stride in bytes; or the name of
a scalar. Sources: AITER's csrc/include/mha_{fwd,bwd}.h and csrc/py_itfs_cu/asm_fmha_fwd_*.cu (e4048607a5), and the
codegen.py files under hsa/ in the wheel.
"""

import struct
from collections.abc import Mapping
from dataclasses import dataclass

from fmha_ref.gpu.plan import Bases
from fmha_ref.tiles.tensors import AttentionMemory


@dataclass(frozen=True)
class Abi:
    """One argument struct. `fields` names them in order, with spaces between."""

    fields: str
    slot: int = 16  # each field starts a slot of this many bytes; 0 packs them
    slack: int = 0  # what upstream's host passes beyond the size in the objects' metadata

    def pack(self, memory: AttentionMemory, scalars: Mapping[str, int | float], bases: Bases) -> bytes:
        """The struct's bytes, for allocations at these addresses."""
        return b"".join(_encode(field, memory, scalars, bases).ljust(self.slot, b"\0") for field in self.fields.split())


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
FORWARD = Abi(_FORWARD)
FORWARD_WITH_DESCALES = Abi(f"{_FORWARD} {_DESCALES}", slack=144)
FORWARD_GFX1250 = Abi(
    f"""*o *q *k *v *lse scale seqlen_q q.row q_tile_stride q.head q.batch group {_forward_strides("k")}
    option store_lse seqlen_k heads {_forward_strides("v", "o")} lse.head *sink""",
    slot=0,
)
FORWARD_GFX1250_MXFP8 = Abi(
    f"""*o *q *k *v *lse scale seqlen_q {_forward_strides("q")} group {_forward_strides("k")} seqlen_k heads
    {_forward_strides("v")} *q_scale *k_scale *v_scale q_tile_stride option store_lse {_forward_strides("o")}
    lse.head""",
    slot=0,
)

_ODO = f"*o *do *d {_backward_strides('o', 'do', 'd')} seqlen_q hdim_q *cu_lengths_q *cu_seqlens_q"
ODO = Abi(_ODO)
ODO_SHARED_STRIDES = Abi(
    f"*o *do *d {_backward_strides('o', 'd')} seqlen_q hdim_q *cu_lengths_q *cu_seqlens_q"  # dO takes those of O
)
ODO_GFX1250 = Abi(_ODO, slot=0)

_MAIN = "*dq_acc *dk *dv *q *k *v *do *lse *d scale log2e"
_UNPADDED = f"{_MAIN} seqlen_q k_tile_stride {_backward_strides('q')} group {_backward_strides('k')} dk.row"
# Without `one_backward_struct`, each design of gfx942's has its own.
MAIN_UNPADDED = Abi(_UNPADDED, slack=-16)
MAIN_PADDED_HDIM = Abi(f"{_UNPADDED} hdim_q")
_PADDED = f"{_MAIN} group seqlen_q seqlen_k hdim_q heads {_backward_strides('q', 'k', 'v', 'do', 'dk', 'dv')}"
MAIN_PADDED = Abi(_PADDED, slot=8)
MAIN_WINDOW = Abi(f"{_PADDED} mask_x mask_y", slot=8)
MAIN_GROUP = Abi(
    """*dq_acc *dk *dv *q *k *v *do *lse *d *cu_lengths_q *cu_lengths_k *cu_seqlens_q *cu_seqlens_k scale log2e group
    lse.head seqlen_k q.head q.row k.head k.row v.head v.row do.head do.row dk.head dk.row dv.head dv.row hdim_q""",
    slot=8,
)
MAIN = Abi(
    f"""{_UNPADDED} seqlen_k hdim_q hdim_v heads {_backward_strides("v", "do")} dk.head dk.batch
    {_backward_strides("dv")} lse.head *cu_lengths_q *cu_lengths_k *cu_seqlens_q *cu_seqlens_k
    max_seqlen_dq mask_x mask_y"""
)

CONVERT = Abi(
    f"""*dq_acc *dq dq_acc.head dq_acc_batch_stride dq_acc.row {_backward_strides("dq")} seqlen_q hdim_q
    *cu_lengths_q *cu_seqlens_q""",
    slack=-16,  # Some objects declare one more argument, and do not use it.
)
SHUFFLE = Abi(
    f"""*dq_acc *dq dq_tile_stride {_backward_strides("dq_acc", "dq")} seqlen_q hdim_q *cu_lengths_q *cu_seqlens_q
    max_seqlen_dq"""
)
