"""The named tensors of a problem: which exist, their logical shapes, and how one head of one sequence is indexed."""

from typing import TypeVar, get_args

import ml_dtypes
import numpy as np

from fmha_ref.problem.errors import BadInput, NotModelled
from fmha_ref.problem.paging import POOL_AXES, POOLS
from fmha_ref.problem.problem import DType, Pass, Problem, Sequence

Tensors = dict[str, np.ndarray]
Integers = TypeVar("Integers", int, np.ndarray)

MX_BLOCK = 32
ELEMENT_TYPES: dict[str, tuple[np.dtype, ...]] = {
    "bf16": (np.dtype(ml_dtypes.bfloat16),),
    "fp16": (np.dtype(np.float16),),
    "fp8": (np.dtype(ml_dtypes.float8_e4m3fnuz), np.dtype(ml_dtypes.float8_e4m3fn)),
    "mxfp8": (np.dtype(ml_dtypes.float8_e4m3fn),),
    "mxfp4": (np.dtype(ml_dtypes.float4_e2m1fn),),
}
SCALE_TYPE = np.dtype(ml_dtypes.float8_e8m0fnu)

SCALES = ("q_scale", "k_scale", "v_scale")
DESCALES = ("q_descale", "k_descale", "v_descale")
# Lengths and tables. They belong to the problem, and are not among a case's tensors.
INDEX_TENSORS = ("cu_seqlens_q", "cu_seqlens_k", "seqlens_q", "seqlens_k", "block_table", "cache_batch_idx")
FORWARD_OUTPUTS = ("o", "lse")
BACKWARD_OUTPUTS = ("d", "dv", "dk", "dbias", "dsink", "dq_acc", "dq")  # in the order in which they are computed
SECOND_RUN = {"dq_alt": "dq", "dq_acc_alt": "dq_acc"}  # the same outputs from another run of the real kernel
ROW_STATISTICS = ("lse", "d")
KEY_SIDE = ("k", "v", "dk", "dv", "k_scale", "v_scale")
_FLOAT32 = ("lse", "d", "dq_acc", "dq_acc_alt", "alibi_slopes", "sink", "dsink", *DESCALES)


def ceil_div(a: Integers, b: int) -> Integers:
    """a / b, rounded up."""
    return -(-a // b)


def round_up(a: Integers, b: int) -> Integers:
    """The least multiple of b that is not below a."""
    return ceil_div(a, b) * b


def input_names(problem: Problem, pass_: Pass) -> tuple[str, ...]:
    """The tensors whose values a pass reads. Sequence lengths belong to the problem."""
    names = ["q", "k", "v"]
    if problem.dtype.startswith("mx"):
        names += SCALES
    elif problem.dtype == "fp8":
        names += DESCALES
    optional = {"bias": problem.bias, "alibi_slopes": problem.alibi, "sink": problem.sink_logits}
    names += [name for name, present in optional.items() if present]
    names += {"forward": (), "backward": ("o", "lse", "do"), "both": ("do",)}[pass_]
    return tuple(names)


def output_names(problem: Problem, pass_: Pass) -> tuple[str, ...]:
    """The tensors that a pass can give. A kernel without an accumulator leaves out `dq_acc`."""
    absent = {"dbias": not problem.bias, "dsink": not problem.sink_logits, "dq_acc": problem.deterministic}
    backward = tuple(name for name in BACKWARD_OUTPUTS if not absent.get(name))
    return {"forward": FORWARD_OUTPUTS, "backward": backward, "both": FORWARD_OUTPUTS + backward}[pass_]


def logical_shapes(problem: Problem) -> dict[str, tuple[int, ...]]:
    """The shape of every tensor that the problem can have."""
    p = problem
    rows = (p.starts_q[-1],) if p.starts_q else (p.batch, p.max_seqlen_q)
    keys = (p.starts_k[-1],) if p.starts_k else (p.batch, p.max_seqlen_k)
    if p.paging:
        keys = (p.paging.pages, p.paging.page_size)
    key_blocks = [ceil_div(n, MX_BLOCK) for n in p.seqlens_k]
    blocks = (sum(key_blocks),) if p.varlen else (p.batch, key_blocks[0])
    bias_batch, bias_heads = p.bias or (1, 1)
    groups = {
        ("q", "dq", "dq_acc", *SECOND_RUN): (*rows, p.heads, p.hdim_q),
        ("o", "do"): (*rows, p.heads, p.hdim_v),
        ("k", "dk"): (*keys, p.kv_heads, p.hdim_q),
        ("v", "dv"): (*keys, p.kv_heads, p.hdim_v),
        ROW_STATISTICS: (*rows[:-1], p.heads, rows[-1]),
        ("bias", "dbias"): (*(() if p.varlen else (bias_batch,)), bias_heads, rows[-1], p.max_seqlen_k),
        ("alibi_slopes",): (*(p.alibi or (1,)), p.heads),
        ("sink", "dsink"): (p.heads,),
        ("q_scale",): (*rows, p.heads, ceil_div(p.hdim_q, MX_BLOCK)),
        ("k_scale",): (*keys, p.kv_heads, ceil_div(p.hdim_q, MX_BLOCK)),
        ("v_scale",): (*blocks, p.kv_heads, p.hdim_v),
        DESCALES: (1,),
    }
    return {name: shape for names, shape in groups.items() for name in names}


def check_tensors(problem: Problem, tensors: Tensors) -> None:
    """Raise BadInput unless each of attention's tensors has the shape and the type that the problem calls for."""
    shapes = logical_shapes(problem)
    element = tensors["q"].dtype
    float32 = np.dtype(np.float32)
    types = {"q": ELEMENT_TYPES[problem.dtype], **dict.fromkeys(SCALES, (SCALE_TYPE,))}
    types |= dict.fromkeys(_FLOAT32, (float32,))
    if element.itemsize == 1:
        types["o"] = types["bias"] = (float32, *ELEMENT_TYPES["bf16"], element)
    for name, x in tensors.items():
        if name in shapes and x.shape != shapes[name]:
            axes = "" if name in DESCALES else f" ({', '.join(axes_of(problem, name))})"
            raise BadInput(f"{name} has shape {list(x.shape)}, but q, k and v call for {list(shapes[name])}{axes}")
        allowed = types.get(name, (element,))
        if name in shapes and x.dtype not in allowed:
            raise BadInput(f"{name} is {x.dtype}; with {problem.dtype} inputs it must be {allowed[0]}")


def dtype_name(dtype: np.dtype, scaled: bool) -> DType:
    """The dtype of a problem whose q has this type. `scaled` says whether it has block scales."""
    for name in get_args(DType):
        if dtype in ELEMENT_TYPES[name] and name.startswith("mx") == scaled:
            return name
    if scaled:
        raise BadInput(f"q is {dtype}, but block scales go with float8_e4m3fn or float4_e2m1fn elements")
    raise NotModelled(f"q is {dtype}: such inputs are not modelled. Give bfloat16, float16, or 8-bit with scales")


def axis_names(name: str, varlen: bool) -> tuple[str, ...]:
    """What each axis of a tensor counts. Group mode has no batch axis."""
    axes: tuple[str, ...]
    if name in ("sink", "dsink"):
        return ("head",)
    if name == "alibi_slopes":
        return ("batch", "head")
    if name in ROW_STATISTICS:
        axes = ("batch", "head", "row")
    elif name in ("bias", "dbias"):
        axes = ("batch", "head", "row", "column")
    else:
        axes = ("batch", "row", "head", "column")
    return axes[1:] if varlen else axes


def is_pool(problem: Problem, name: str) -> bool:
    """Whether a tensor is a pool of pages."""
    return problem.paging is not None and name in POOLS


def axes_of(problem: Problem, name: str) -> tuple[str, ...]:
    """As `axis_names`, for any tensor of any problem, pools included."""
    return POOL_AXES if is_pool(problem, name) else axis_names(name, problem.varlen)


def row_range(problem: Problem, name: str, sequence: Sequence) -> slice:
    """The part of a tensor's row axis that belongs to one sequence."""
    if name == "v_scale":
        start = sum(ceil_div(n, MX_BLOCK) for n in problem.seqlens_k[: sequence.batch]) if problem.varlen else 0
        return slice(start, start + ceil_div(sequence.seqlen_k, MX_BLOCK))
    if name in KEY_SIDE:
        return slice(sequence.start_k, sequence.start_k + sequence.seqlen_k)
    return slice(sequence.start_q, sequence.start_q + sequence.seqlen_q)


def head_of(problem: Problem, name: str, tensor: np.ndarray, sequence: Sequence, head: int) -> np.ndarray:
    """A view of what query head `head` of one sequence has in a tensor: [rows, columns], or [rows] for lse and d.

    Of a pool it is a copy.
    """
    if problem.paging and name in POOLS:
        keys = np.arange(sequence.seqlen_k)
        return problem.paging.gather(name, tensor, sequence.batch, keys, head // problem.group)
    axes = axis_names(name, problem.varlen)
    extent = dict(zip(axes, tensor.shape, strict=True))
    index = {
        "batch": sequence.batch % extent.get("batch", 1),
        "head": head * extent["head"] // problem.heads,
        "row": row_range(problem, name, sequence),
        "column": slice(sequence.seqlen_k) if name in ("bias", "dbias") else slice(None),
    }
    return tensor[tuple(index[axis] for axis in axes)]


def row_index(tensor: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, ...]:
    """The index of some rows of a tensor, which are numbered over all its axes but the last."""
    return np.unravel_index(rows, tensor.shape[:-1])


def length_tensors(problem: Problem) -> Tensors:
    """Group mode's starts and, where they leave gaps, its lengths. Paged keys have their lengths and their table."""
    given: dict[str, object] = {"cu_seqlens_q": problem.starts_q, "cu_seqlens_k": problem.starts_k}
    if "padded_varlen" in problem.features:
        given |= {"seqlens_q": problem.seqlens_q, "seqlens_k": problem.seqlens_k}
    if problem.paging:
        table = problem.paging.table
        given["seqlens_k"] = problem.seqlens_k
        given |= {"cache_batch_idx": table[:, 0]} if problem.paging.is_dense else {"block_table": table}
    return {name: np.array(value, np.int32) for name, value in given.items() if value is not None}
