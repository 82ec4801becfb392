"""What the drop-ins all do around a kernel: padding, windows, dropout's state and bytes, and autograd."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fmha_ref.api import attention
from fmha_ref.api.result import Result
from fmha_ref.arith.philox import dropout_bytes
from fmha_ref.compat.target import Target, current
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import BadInput, FaultyKernel, NotModelled, missing_extra
from fmha_ref.problem.masks import UNBOUNDED, resolve_mask
from fmha_ref.verify.faults import assess

try:
    import torch
    from torch import Tensor
    from torch.autograd.function import FunctionCtx
except ImportError as error:
    raise ModuleNotFoundError(str(missing_extra("torch", "A drop-in function")), name="torch") from error

Keywords = dict[str, Any]  # of fmha_ref.forward and fmha_ref.backward
Outputs = Tensor | tuple[Tensor, ...]  # `out`, alone or with what else the caller asked for
HDIM_MULTIPLE = 8


@dataclass(frozen=True)
class Call:
    """One call of an attention function, without the tensors that get a gradient."""

    spec: Spec
    options: Keywords
    forward_options: Keywords = field(default_factory=dict)  # for the forward alone; they override `options`
    lost: tuple[str, ...] = ()  # arguments that upstream does not pass on to its backward
    target: Target = field(default_factory=current)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """`out` and `lse`. Head dims are padded with zeros to a multiple of 8, so a kernel sees the padded ones."""
        out, lse = _Attention.apply(self, _padded(q), _padded(k), _padded(v), bias)
        return out[..., : v.shape[-1]], lse

    def forward(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """Run the model's forward on padded tensors."""
        options = {**self.options, **self.forward_options}
        result = self._checked(attention.forward(q, k, v, kernel=str(self.spec), bias=bias, **options))
        return result.o, result.tensors.get("lse")

    def backward(
        self, do: Tensor, q: Tensor, k: Tensor, v: Tensor, o: Tensor, lse: Tensor, bias: Tensor | None
    ) -> Result:
        """Run the model's backward on padded tensors."""
        if self.lost:
            lost = " or ".join(self.lost)
            raise NotModelled(f"upstream's backward is not given {lost}, so its gradients are not those of this call")
        # Upstream allocates each gradient with `empty_like`, and dispatchers compare strides. Under GQA the kernel
        # writes dk and dv to other buffers, which are summed later.
        likes = {"dq": q, "dk": k, "dv": v} if q.shape[-2] == k.shape[-2] else {"dq": q}
        empties = {name: torch.empty_like(x, device="meta") for name, x in likes.items() if x.stride(-1) == 1}
        memory = {name: {"strides": x.stride()} for name, x in empties.items() if not x.is_contiguous()}
        options = {**self.options, "bias": bias, "memory": memory}
        return self._checked(attention.backward(do, q, k, v, o, lse, kernel=str(self.spec), **options))

    def _checked(self, result: Result) -> Result:
        if self.target.calls is not None:
            self.target.calls.append(result)
        faults = None if self.target.accepts_faulty else assess(result._run)
        if faults:
            reasons = "\n".join(replace(faults, warnings=(), known=()).lines())
            raise FaultyKernel(
                f"{result.kernel} is wrong on this call, so a GPU would be too.\n{reasons}\n"
                'To get its bits all the same, make the call inside modelling(accept="faulty").'
            )
        return result

    def dropout_bytes(self, q: Tensor, seqlen_k: int) -> Tensor:
        """What CK returns as `S_dmask`: its random bytes. Without dropout, nothing."""
        if not self.options["dropout_p"]:
            return q.new_empty(0)
        state = (self.options["dropout_seed"], self.options["dropout_offset"])
        heads = q.shape[-2]
        if q.ndim == 4:
            drawn = np.zeros((len(q), heads, q.shape[1], seqlen_k), np.uint8)
            sequences = list(drawn)
        else:
            drawn = np.zeros((heads, len(q), seqlen_k), np.uint8)
            sequences = np.split(drawn, self.options["cu_seqlens_q"].tolist()[1:-1], axis=1)
        for batch, sequence in enumerate(sequences):
            for head, rows in enumerate(sequence):
                rows[:] = dropout_bytes(*state, batch * heads + head, 0, len(rows), 0, seqlen_k).T
        return torch.from_numpy(drawn).to(q.device)


class FoldingCall(Call):
    """A call in which the host makes the heads of a GQA group the rows of one head, if there is a single query row."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """Run the model's forward on the rows that the kernel gets."""
        heads = q.shape[-2]
        kv_heads = k.shape[-2]
        options = self.options | self.forward_options
        plain = options["window"] == UNBOUNDED and not options["dropout_p"] and options["alibi_slopes"] is None
        one_row_of_gqa = q.ndim == 4 and q.shape[1] == 1 and heads > kv_heads
        if not (plain and one_row_of_gqa and bias is None):
            return super().forward(q, k, v, bias)
        if options.get("sink") is not None:
            raise NotModelled("sink_ptr with one query row and GQA is modelled only in flash_attn_func")
        rows = q.reshape(len(q), kv_heads, heads // kv_heads, -1).transpose(1, 2)  # a group's heads become query rows
        out, lse = super().forward(rows, k, v, bias)
        return out.transpose(1, 2).reshape(len(q), 1, heads, -1), lse.reshape(len(q), heads, 1)


class CkCall(FoldingCall):
    """A call of one of the hosts around CK's forward. They launch no kernel if there are no keys."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """Run the model's forward, unless there are no keys."""
        if self.options.get("max_seqlen_k", k.shape[-3]):
            return super().forward(q, k, v, bias)
        hdim_v = v.shape[-2 if v.ndim == 5 else -1]  # a vectorised pool has five axes
        lse = q.float().new_full((*q.shape[:-3], q.shape[-2], q.shape[-3]), math.inf)
        return q.new_zeros(*q.shape[:-1], hdim_v), lse


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: FunctionCtx, call: Call, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        out, lse = call.forward(q, k, v, bias)
        ctx.call = call
        ctx.save_for_backward(q, k, v, out, lse, bias)
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: FunctionCtx, do: Tensor, dlse: Tensor) -> tuple[Tensor | None, ...]:
        """As upstream, this takes no gradient through `lse`."""
        grads = ctx.call.backward(do, *ctx.saved_tensors)
        return None, grads.dq, grads.dk, grads.dv, grads.tensors.get("dbias")


def _padded(x: Tensor) -> Tensor:
    padding = -x.shape[-1] % HDIM_MULTIPLE
    return torch.nn.functional.pad(x, (0, padding)) if padding else x


def common_options(
    q: Tensor, dropout_p: float, softmax_scale: float | None, alibi_slopes: Tensor | None, deterministic: bool
) -> Keywords:
    """The arguments that every function has. The default scale is that of the head dim before padding."""
    options: Keywords = {
        "softmax_scale": q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale,
        "alibi_slopes": alibi_slopes,
        "deterministic": deterministic,
        "dropout_p": dropout_p,
    }
    if dropout_p:
        state = current().rng_state
        if state is None:  # The CPU's generator, like a GPU's, repeats after manual_seed and moves on with each call.
            state = (torch.initial_seed(), 4 * torch.randint(2**40, (), device="cpu"))
        seed, offset = state
        options |= {"dropout_seed": int(seed) % 2**64, "dropout_offset": int(offset) % 2**64}
    return options


def window_of(window_size: Sequence[int], causal: bool, seqlen_k: int) -> tuple[int, int]:
    """The window that upstream's host passes on. It drops a side that reaches `seqlen_k`, even one that hides keys."""
    sides = [-1 if int(side) >= seqlen_k else int(side) for side in (window_size[0], window_size[1])]
    return resolve_mask(window=sides, causal=causal).window


def group_options(side: str, cu_seqlens: Tensor, max_seqlen: int, cu_seqlens_padded: Tensor | None = None) -> Keywords:
    """A varlen function's arguments for the side `q` or `k`."""
    for name, starts in ((f"cu_seqlens_{side}", cu_seqlens), (f"cu_seqlens_{side}_padded", cu_seqlens_padded)):
        if starts is not None and (starts.dtype != torch.int32 or starts.ndim != 1 or not starts.is_contiguous()):
            raise BadInput(f"upstream takes {name} only as a contiguous int32 tensor of batch + 1 elements")
    lengths = cu_seqlens.diff()
    if len(lengths) and int(lengths.max()) > max_seqlen:
        raise BadInput(
            f"max_seqlen_{side} is {max_seqlen}, but cu_seqlens_{side} has a sequence of {int(lengths.max())}"
        )
    options: Keywords = {f"max_seqlen_{side}": int(max_seqlen), f"cu_seqlens_{side}": cu_seqlens}
    if cu_seqlens_padded is not None:
        options |= {f"cu_seqlens_{side}": cu_seqlens_padded, f"seqlens_{side}": lengths}
    return options
