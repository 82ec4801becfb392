"""Running attention on arrays."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fmha_ref.api.keywords import KEYWORDS, make_case, takes_keywords
from fmha_ref.api.result import Result
from fmha_ref.arith.from_float64 import round_once
from fmha_ref.backends.interface import RUN_OBJECTS, Settings, run
from fmha_ref.backends.own_tensors import with_lent_pools, with_own_inputs
from fmha_ref.backends.packed_pools import PackedPools
from fmha_ref.families.plans.sources import Sources
from fmha_ref.files.plain_files import FilePath
from fmha_ref.problem.arrays import Array, converter_like, to_numpy
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.placement import Placement
from fmha_ref.tiles.threads import thread_count
from fmha_ref.verify.quantisation import Quantised, quantised


@takes_keywords(KEYWORDS)
def forward(
    q: Array,
    k: Array,
    v: Array = None,
    *,
    kernel: str | None = None,
    backend: str = "model",
    quantise: Quantised | None = None,
    threads: int | None = None,
    device: str = "cpu",
    ck_root: str | Path | None = None,
    aiter_root: str | Path | None = None,
    **options: Any,
) -> Result:
    """Compute `o` and `lse` with the bits that a kernel gives.

    Arrays are numpy or torch, `[batch, seqlen, heads, dim]`, with any strides. `kernel` is a spec such as
    "ck_tile:gfx942". `backend` is model, float64, emulator, hip or torch. `quantise` first turns 16-bit inputs into
    fp8, mxfp8 or mxfp4. With `device="cuda"` a GPU computes the model. Neither that nor the number of `threads`
    changes a bit. `ck_root` and `aiter_root` name your checkouts, for the emulator and hip backends.

    With a table of pages, `k` and `v` are pools, of which only the pages in use are read. A decode's `q` may be
    `[batch, heads, dim]`, and then so is `o`. Leave out `v` if `k` holds both, or give MLA's as a view of `k`.
    """
    settings = Settings(threads=threads, device=device, sources=sources_for(backend, ck_root, aiter_root))
    original = make_case("forward", {"q": q, "k": k, "v": v}, kernel, options)
    lent = None if quantise else with_lent_pools(original, backend, settings)
    original = lent or with_own_inputs(original, None if quantise else backend, settings)
    case = original
    if quantise:
        placement = Placement.parse(options.get("memory") or {})  # without the strides of the 16-bit arrays
        case = quantised(original, quantise, placement)
        bystanders = {name: original.tensors[name] for name in options.get("bystanders") or ()}
        case = replace(case, tensors=case.tensors | bystanders)
    is_decode = not case.problem.varlen and np.ndim(q) == 3
    packed = PackedPools(lent, thread_count(threads)) if lent else None
    done = run(case, backend, settings)
    if packed:
        packed.replace_in(done.case)
    return Result(done, converter_like(q), thread_count(threads), original if quantise else None, is_decode, packed)


@takes_keywords(KEYWORDS)
def backward(
    do: Array,
    q: Array,
    k: Array,
    v: Array,
    o: Array,
    lse: Array,
    *,
    kernel: str | None = None,
    backend: str = "model",
    threads: int | None = None,
    device: str = "cpu",
    ck_root: str | Path | None = None,
    aiter_root: str | Path | None = None,
    **options: Any,
) -> Result:
    """Compute `dq`, `dk`, `dv`, `d` and, where the kernel has them, `dq_acc`, `dbias` and `dsink`.

    `o` and `lse` are the forward's outputs, and `do` is the gradient of `o`. The rest is as in `forward`.
    """
    if backend == "float64":  # it computes its own o and lse, so it takes them in any type
        o = round_once(to_numpy("o", o), to_numpy("q", q).dtype)
        lse = to_numpy("lse", lse).astype("float32")
    case = make_case("backward", {"q": q, "k": k, "v": v, "o": o, "lse": lse, "do": do}, kernel, options)
    settings = Settings(threads=threads, device=device, sources=sources_for(backend, ck_root, aiter_root))
    case = with_own_inputs(case, backend, settings)
    return Result(run(case, backend, settings), converter_like(q), thread_count(threads))


def sources_for(backend: str, ck_root: FilePath | None, aiter_root: FilePath | None) -> Sources:
    """The checkouts, which only a backend that runs real kernels takes."""
    if (ck_root or aiter_root) and backend not in RUN_OBJECTS:
        raise BadInput(f"{'ck_root' if ck_root else 'aiter_root'} is for the emulator and hip backends, not {backend}")
    return Sources(Path(aiter_root) if aiter_root else None, Path(ck_root) if ck_root else None)
