"""Running attention on arrays."""

from dataclasses import replace
from typing import Any, Literal, Unpack

from fmha_ref.api.arrays import converter_like
from fmha_ref.api.options import Options, make_case
from fmha_ref.api.result import Result
from fmha_ref.backends.interface import Settings, run
from fmha_ref.mx.cases import quantise_case
from fmha_ref.problem.placement import Placement


def forward(
    q: Any,
    k: Any,
    v: Any,
    *,
    kernel: str | None = None,
    backend: str = "model",
    quantise: Literal["mxfp8", "mxfp4"] | None = None,
    threads: int | None = None,
    **options: Unpack[Options],
) -> Result:
    """`o` and `lse`, as the kernel that the spec names gives them.

    Arrays are numpy or torch, `[batch, seqlen, heads, dim]`, with any strides. `quantise` first turns 16-bit inputs
    into block-scaled ones.
    """
    original = make_case("forward", {"q": q, "k": k, "v": v}, kernel, options)
    case = original
    if quantise:  # the arrays' own strides were those of the 16-bit tensors
        case = quantise_case(original, quantise)
        bystanders = {name: original.tensors[name] for name in options.get("bystanders") or ()}
        placement = Placement.parse(options.get("memory") or {})
        case = replace(case, tensors=case.tensors | bystanders, kernel=original.kernel, placement=placement)
    return Result(run(case, backend, Settings(threads=threads)), converter_like(q), original if quantise else None)


def backward(
    do: Any,
    q: Any,
    k: Any,
    v: Any,
    o: Any,
    lse: Any,
    *,
    kernel: str | None = None,
    backend: str = "model",
    threads: int | None = None,
    **options: Unpack[Options],
) -> Result:
    """`dq`, `dk`, `dv`, `d` and, where the kernel has them, `dq_acc` and `dbias`."""
    arrays = {"q": q, "k": k, "v": v, "o": o, "lse": lse, "do": do}
    case = make_case("backward", arrays, kernel, options, narrow=backend == "float64")
    return Result(run(case, backend, Settings(threads=threads)), converter_like(q))
