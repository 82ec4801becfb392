"""Whole passes against torch's math SDPA and against each other: `python -m benchmarks.attention [SECTION...]`.

Every figure is a ratio of wall times from one run. The jobs of a section take turns, and the best turn of each counts.
"""

import math
import sys
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fmha_ref.arith.casts import Cast
from fmha_ref.arith.formats import BF16
from fmha_ref.arith.matrix import isa
from fmha_ref.arith.matrix.gemm import Gemm
from fmha_ref.backends.interface import Settings, kernel_of, run
from fmha_ref.problem.generate import make_problem
from fmha_ref.problem.problem import Pass
from fmha_ref.tiles.threads import in_order, thread_count
from fmha_ref.workflows.recipe import Recipe

SHAPE = {"batch": 1, "heads": 8, "seqlen_q": 2048, "hdim": 128}
CK, SM90 = "ck_tile:gfx942", "flash_attn_2:sm90"
THREADS = thread_count()
Job = Callable[[], Any]


def best_times(jobs: dict[str, Job], turns: int = 5) -> dict[str, float]:
    best = dict.fromkeys(jobs, math.inf)
    for _ in range(turns):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            best[name] = min(best[name], time.perf_counter() - start)
    return best


def show(label: str, seconds: float, ratio: float, target: float | None = None, at_least: bool = False) -> None:
    met = target is None or (ratio >= target if at_least else ratio <= target)
    goal = f"{'at least' if at_least else 'at most'} {target}: {'met' if met else 'MISSED'}" if target else ""
    print(f"  {label:<52}{seconds:7.3f} s {ratio:6.2f}x  {goal}", flush=True)


def model(kernel: str, pass_: Pass = "both", threads: int = THREADS, report: bool = False, **options: Any) -> Job:
    case = Recipe(make_problem(**SHAPE | options), pass_, kernel).case()

    def job() -> Any:
        result = run(case, "model", Settings(threads=threads))
        return result.memory if report else result

    return job


def sdpa(dtype: str, causal: bool) -> Job:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    torch.set_num_threads(THREADS)
    q, k, v, do = (torch.randn(*SHAPE.values(), dtype=getattr(torch, dtype)).requires_grad_() for _ in range(4))

    def job() -> Any:
        with sdpa_kernel(SDPBackend.MATH):
            o = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)
        return torch.autograd.grad(o, (q, k, v), do)

    return job


def against_torch() -> None:
    """Forward plus backward, against torch's math SDPA with autograd."""
    float32, float64, causal = (1.5, 0.8, 1.0) if isa.AVX512 else (3.0, 1.5, 1.8)
    for mask, targets in (("none", {"float32": float32, "float64": float64}), ("bottom_right", {"float32": causal})):
        jobs = {kernel: model(kernel, mask=mask) for kernel in (CK, SM90)}
        times = best_times(jobs | {dtype: sdpa(dtype, mask != "none") for dtype in targets})
        for dtype, target in targets.items():
            for kernel in jobs:
                label = f"{kernel}, mask {mask} / {dtype} {times[dtype]:.2f} s"
                show(label, times[kernel], times[kernel] / times[dtype], target)


def threads() -> None:
    """The speed-up of all threads over one."""
    target = 10 if THREADS >= 16 else 0.85 * THREADS if THREADS <= 2 else None
    for kernel in (CK, SM90):
        for label, shape in {"8 heads": {}, "1 head of s8192": {"heads": 1, "seqlen_q": 8192}}.items():
            one = best_times({"": model(kernel, threads=1, **shape)}, 2)[""]
            every = best_times({"": model(kernel, **shape)}, 3 if THREADS <= 2 else 10)[""]
            show(f"{kernel}, {label}", every, one / every, target, at_least=True)


def seven_products(kernel: str, packed: bool) -> Job:
    """Only the exact products of forward plus backward, tile by tile, on float32 operands or on `packed` ones."""
    passes = kernel_of(Recipe(make_problem(**SHAPE), "both", kernel))
    forward, backward = passes.forward, passes.backward
    rng = np.random.default_rng(0)
    rows, keys, hdim = 256, 128, SHAPE["hdim"]
    shapes = [
        (forward.gemm_qk, keys, hdim, rows),
        (forward.gemm_pv, hdim, keys, rows),
        *[(backward.gemm_qk, keys, hdim, rows)] * 2,
        (backward.gemm_dq, rows, keys, hdim),
        *[(backward.gemm_dkv.gemm, keys, rows, hdim)] * 2,
    ]
    tiles = SHAPE["seqlen_q"] ** 2 // (rows * keys) // 16  # of a 16th of a head

    def operand(*shape: int) -> np.ndarray:
        return Cast(BF16).round(rng.standard_normal(shape, np.float32))

    def product(gemm: Gemm, m: int, k: int, n: int) -> Job:
        a, b = operand(tiles, m, k), operand(tiles, k, n)
        if packed:
            return partial(gemm.multiply, gemm.left(a), gemm.right(b))
        return lambda: gemm.multiply(gemm.left(a), gemm.right(b))

    products = [product(*each) for each in shapes] * 16 * SHAPE["heads"]
    return lambda: deque(in_order(products, THREADS), maxlen=0)


def against_products() -> None:
    """Forward plus backward against its seven exact products alone; and causal against no mask."""
    for kernel in (CK, SM90):
        jobs = {"none": model(kernel), "causal": model(kernel, mask="bottom_right")}
        times = best_times(jobs | {"products": seven_products(kernel, False), "packed": seven_products(kernel, True)})
        for name, target in (("products", 1.1), ("packed", None)):
            show(f"{kernel} / {name} {times[name]:.2f} s", times["none"], times["none"] / times[name], target)
        show(f"{kernel}, causal / no mask", times["causal"], times["causal"] / times["none"], 0.58)


def small_heads() -> None:
    """Many small heads with their memory report, against one head of s4096."""
    decode = {"batch": 64, "heads": 64, "kv_heads": 8, "seqlen_q": 1, "seqlen_k": 256}
    for kernel in (CK, SM90):
        one_head = model(kernel, "forward", report=True, heads=1, seqlen_q=4096)
        relative(
            one_head, {f"{kernel}, decode b64 h64 on 8, 256 keys": (model(kernel, "forward", report=True, **decode), 3)}
        )
        tiny = model(kernel, report=True, batch=256, heads=64, seqlen_q=4)
        seconds = best_times({"": tiny}, 2)[""]
        show(f"{kernel}, b256 h64 s4, both passes / 5 s", seconds, seconds / 5, 1)


def relative(base: Job, others: dict[str, tuple[Job, float | None]]) -> None:
    times = best_times({"": base} | {label: job for label, (job, _) in others.items()}, 3)
    for label, (_, target) in others.items():
        show(label, times[label], times[label] / times[""], target)


def memory_report() -> None:
    """A run with its memory report, against one that never asks for it; seqlen 2000 has tails."""
    for rows in (2048, 2000):
        relative(model(CK, seqlen_q=rows), {f"seqlen {rows}": (model(CK, seqlen_q=rows, report=True), 1.1)})


def architectures() -> None:
    """Forward plus backward against CK on gfx942; then the backward alone."""
    targets = {f"ck_tile:{arch}": None for arch in ("gfx90a", "gfx950", "gfx1100", "gfx1201", "gfx1250")}
    targets |= {"aiter_v3:gfx942": 1.2, "aiter_v3:gfx950": 1.2, "aiter_v3:gfx1250": None}  # type: ignore[dict-item]
    relative(model(CK), {kernel: (model(kernel), target) for kernel, target in targets.items()})
    backward = {"ck_tile:gfx1201": 3.0, "ck_tile:gfx1100": 6.0}
    relative(model(CK, "backward"), {f"{k}, backward": (model(k, "backward"), t) for k, t in backward.items()})


def features() -> None:
    """Forward plus backward on gfx942 with one feature, against none."""
    options: dict[str, dict[str, Any]] = {
        "dropout": {"dropout_p": 0.1},
        "bias and dbias": {"bias": True},
        "ALiBi": {"alibi": True},
        "window 1024,1024": {"mask": "bottom_right", "window": (1024, 1024)},
    }
    relative(model(CK), {label: (model(CK, **option), 1.5) for label, option in options.items()})


def mxfp8() -> None:
    """The MXFP8 forward against the bf16 one of the same family."""
    for kernel in ("ck_tile:gfx950", "aiter_v3:gfx1250"):
        relative(model(kernel, "forward"), {kernel: (model(kernel, "forward", dtype="mxfp8"), 1.5)})


SECTIONS = {
    f.__name__: f
    for f in (against_torch, against_products, threads, small_heads, memory_report, architectures, features, mxfp8)
}

if __name__ == "__main__":
    print(f"b1 h8 s2048 d128 bf16, {THREADS} threads; the {'AVX-512' if isa.AVX512 else 'AVX2'} targets apply")
    for section in sys.argv[1:] or SECTIONS:
        print(f"{section}: {SECTIONS[section].__doc__}")
        SECTIONS[section]()
