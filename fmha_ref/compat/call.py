"""What both upstreams do around their kernels: padding, windows, dropout's state and its bytes, and autograd."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fmha_ref.api import attention
from fmha_ref.api.result import Result
from fmha_ref.arith.philox import dropout_bytes
from fmha_ref.compat.target import Target, current
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import BadInput, FaultyKernel, NotModelled, missing_extra
from fmha_ref.verify.faults import assess

try:
    import torch
except ImportError as error:
    raise ModuleNotFoundError(str(missing_extra("torch", "A drop-in function")), name="torch") from error

Tensor = Any  # torch's
HDIM_MULTIPLE = 8


@dataclass(frozen=True)
class Call:
    """One call of an attention function, but for the tensors that get a gradient."""

    spec: Spec
    options: Mapping[str, Any]  # of fmha_ref.forward and fmha_ref.backward
    forward_options: Mapping[str, Any] = field(default_factory=dict)  # what the forward is given otherwise
    lost: tuple[str, ...] = ()  # arguments that upstream does not pass on to its backward
    target: Target = field(default_factory=current)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor = None) -> tuple[Tensor, Tensor]:
        """`out` and `lse`. Head dims are padded with zeros to a multiple of 8, so a kernel sees the padded ones."""
        padded = (torch.nn.functional.pad(x, (0, n)) if (n := -x.shape[-1] % HDIM_MULTIPLE) else x for x in (q, k, v))
        out, lse = _Attention.apply(self, *padded, bias)
        return out[..., : v.shape[-1]], lse

    def forward(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        options = {**self.options, **self.forward_options}
        result = self._kept(attention.forward(q, k, v, kernel=str(self.spec), bias=bias, **options))
        return result.o, result.tensors.get("lse")

    def backward(self, do: Tensor, q: Tensor, k: Tensor, v: Tensor, o: Tensor, lse: Tensor, bias: Tensor) -> Result:
        if lost := " or ".join(self.lost):
            raise NotModelled(f"upstream's backward is not given {lost}, so its gradients are not those of this call")
        # Upstream's gradients are `empty_like` their inputs, and dispatchers compare strides. GQA's are summed later.
        likes = {"dq": q} | ({"dk": k, "dv": v} if q.shape[-2] == k.shape[-2] else {})
        empties = {name: torch.empty_like(x, device="meta") for name, x in likes.items() if x.stride(-1) == 1}
        memory = {name: {"strides": x.stride()} for name, x in empties.items() if not x.is_contiguous()}
        options = {**self.options, "bias": bias, "memory": memory}
        return self._kept(attention.backward(do, q, k, v, o, lse, kernel=str(self.spec), **options))

    def _kept(self, result: Result) -> Result:
        if self.target.calls is not None:
            self.target.calls.append(result)
        if not self.target.accepts_faulty and (faults := assess(result._run)):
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
        state, heads = (self.options["dropout_seed"], self.options["dropout_offset"]), q.shape[-2]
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


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = call.forward(q, k, v, bias)
        ctx.call = call
        ctx.save_for_backward(q, k, v, out, lse, bias)
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, do: Tensor, dlse: Tensor) -> tuple[Tensor, ...]:
        """As upstream, this takes no gradient through `lse`."""
        grads = ctx.call.backward(do, *ctx.saved_tensors)
        return None, grads.dq, grads.dk, grads.dv, grads.tensors.get("dbias")


def common_options(
    q: Tensor, dropout_p: float, softmax_scale: float | None, alibi_slopes: Tensor, deterministic: bool
) -> dict[str, Any]:
    """The default scale is that of the head dim before padding."""
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    options = {"softmax_scale": scale, "alibi_slopes": alibi_slopes, "deterministic": deterministic}
    if dropout_p:
        # A GPU's generator cannot be asked here. The CPU's, too, repeats after manual_seed and moves on with each call.
        fixed = current().rng_state
        seed, offset = (torch.initial_seed(), 4 * torch.randint(2**40, (), device="cpu")) if fixed is None else fixed
        options |= {"dropout_seed": int(seed) % 2**64, "dropout_offset": int(offset) % 2**64}
    return options | {"dropout_p": dropout_p}


def window_of(window_size: Any, causal: bool, seqlen_k: int) -> tuple[int, int]:
    """A side that reaches `seqlen_k` counts as unbounded, even where more query rows than keys make that differ."""
    left, right = (-1 if int(side) >= seqlen_k else int(side) for side in (window_size[0], window_size[1]))
    return left, 0 if causal else right


def group_options(
    side: str, cu_seqlens: Tensor, max_seqlen: int, cu_seqlens_padded: Tensor = None
) -> dict[str, Tensor]:
    lengths = cu_seqlens.diff()
    if len(lengths) and (longest := int(lengths.max())) > max_seqlen:
        raise BadInput(f"max_seqlen_{side} is {max_seqlen}, but cu_seqlens_{side} has a sequence of {longest}")
    if cu_seqlens_padded is None:
        return {f"cu_seqlens_{side}": cu_seqlens}
    return {f"cu_seqlens_{side}": cu_seqlens_padded, f"seqlens_{side}": lengths}


def refuse_paging(block_table: Tensor) -> None:
    if block_table is not None:
        raise NotModelled("block_table asks for paged KV, which is not modelled")
