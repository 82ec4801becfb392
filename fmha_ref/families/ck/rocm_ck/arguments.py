"""rocm_ck's `Args`: one struct of numbered slots, which its own objects take in place of CK's arguments.

The layout is that of args.hpp at 12d65a82cb. The slots of dq_dk_dv are those of dqdkdv_spec.hpp at 056e93dbbb, as
dqdkdv_dev.hpp reads them at 09abae9333.
"""

import numpy as np

from fmha_ref.families.ck.plans.arguments import backward_fields
from fmha_ref.gpu.plan import Bases
from fmha_ref.problem.errors import NotModelled
from fmha_ref.tiles.elementwise import LOG2E_64
from fmha_ref.tiles.memory import AttentionMemory

_SLOTS = 16
_TENSOR = np.dtype([("address", "<u8"), ("lengths", "<i4", 6), ("strides", "<i8", 6)])
_SCALAR = np.dtype({"names": ["real", "integer"], "formats": ["<f4", "<i4"], "offsets": [0, 0], "itemsize": 8})
# The last 144 bytes are for batched matrix products, and stay zero.
ARGS = np.dtype({"names": ["tensors", "scalars"], "formats": [(_TENSOR, _SLOTS), (_SCALAR, _SLOTS)], "itemsize": 1552})

# In the order of their slots, by CK's names.
_TENSORS = (
    *("q", "k", "v", "lse", "do", "d", "dq_acc", "dk", "dv", "bias", "dbias", "randval"),
    *("seqstart_q", "seqstart_k", "seqlen_q", "seqlen_k"),
)
_LENGTHS = {"q": ("seqlen_q", "hdim_q"), "k": ("seqlen_k", "hdim_q"), "v": ("seqlen_k", "hdim_v")}
_INTEGER_SLOTS = {"nhead_q": 2, "group": 3, "window_size_left": 8, "window_size_right": 9, "mask_type": 10, "batch": 11}


def pack_dq_dk_dv(memory: AttentionMemory, bases: Bases) -> bytes:
    """The arguments of rocm_ck's own dq_dk_dv."""
    problem = memory.problem
    if problem.dropout_p:
        raise NotModelled("rocm_ck's own objects cannot run with dropout: its revisions read those slots differently")
    fields = {**backward_fields(memory, bases, ()), "group": problem.group}
    args = np.zeros((), ARGS)
    for slot, name in zip(args["tensors"], _TENSORS, strict=True):
        slot["address"] = fields.get(f"{name}_ptr", 0)
        for axis, length in enumerate(_LENGTHS.get(name, ())):
            slot["lengths"][axis] = fields[length]
        for axis, stride in enumerate(_stride_names(name)):
            slot["strides"][axis] = fields.get(stride, 0)
    scalars = args["scalars"]
    scalars["real"][:2] = problem.softmax_scale, problem.softmax_scale * LOG2E_64
    for name, index in _INTEGER_SLOTS.items():
        scalars["integer"][index] = fields[name]
    return args.tobytes()


def _stride_names(tensor: str) -> tuple[str, ...]:
    if tensor in ("lse", "d"):
        return "nhead_stride_lsed", "batch_stride_lsed"
    return f"stride_{tensor}", f"nhead_stride_{tensor}", f"batch_stride_{tensor}", f"split_stride_{tensor}"
