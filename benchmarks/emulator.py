"""The emulator's rate, with every check on and on one thread: `python -m benchmarks.emulator`.

It runs AITER's gfx942 forward from the pinned wheel, and a Triton forward and backward. The target is a ratio to the
exact matrix products of the same tiles, which the emulator cannot beat.
"""

import os
import sys
import time
from collections.abc import Callable
from unittest.mock import patch

import numpy as np

import fmha_ref
from fmha_ref.arith.formats import BF16
from fmha_ref.arith.matrix.cores import CORES
from fmha_ref.arith.matrix.gemm import Gemm
from fmha_ref.backends.interface import kernel_of
from fmha_ref.families.plans.owners import AttentionPlan
from fmha_ref.families.plans.planner import make_plan
from fmha_ref.gpu import launch
from fmha_ref.gpu.emulator.device import run_plan
from fmha_ref.gpu.emulator.settings import EmulatorSettings
from fmha_ref.gpu.plan import Plan
from fmha_ref.problem.generate import make_problem
from fmha_ref.problem.tensors import Tensors
from fmha_ref.workflows.recipe import Recipe

MOST_TIMES_THE_PRODUCTS = 6  # for AITER's forward
ONE_THREAD = EmulatorSettings(threads=1)


def plan_of(heads: int, seqlen_k: int) -> AttentionPlan:
    problem = make_problem(heads=heads, seqlen_q=256, seqlen_k=seqlen_k, hdim=128)
    case = Recipe(problem, "forward", "aiter_v3:gfx942,version=2025").case()
    return make_plan(kernel_of(case), "forward", case)


def triton_plans(arch: str, heads: int, seqlen: int, hdim: int, block: int) -> list[Plan]:
    """The forward and the backward of the tests' attention."""
    with fmha_ref.emulate(arch), patch.object(launch, "run_plan", wraps=run_plan) as spy:
        from tests.emulation.attention import Attention, inputs

        q, k, v, do = inputs(heads, seqlen, hdim)
        Attention.apply(q, k, v, block).backward(do)
    return [call.args[0] for call in spy.call_args_list]


def best(work: Callable[[], object], clock: Callable[[], float] = time.thread_time, repeats: int = 30) -> float:
    """Seconds, after one run that decodes and compiles."""
    times = []
    for _ in range(repeats + 1):
        start = clock()
        work()
        times.append(clock() - start)
    return min(times[1:])


def same(first: Tensors, second: Tensors) -> bool:
    return all(first[name].tobytes() == second[name].tobytes() for name in first)


def products_seconds(rows: int, keys: int, hdim: int) -> float:
    """Q K^T and P V, with their packing."""
    gemm = Gemm(CORES["cdna3"], BF16)
    q, k, p = (np.ones(shape, np.float32) for shape in ((rows, hdim), (keys, hdim), (rows, keys)))
    return best(lambda: (gemm.multiply(gemm.left(q), gemm.right(k.T)), gemm.multiply(gemm.left(p), gemm.right(k))))


def show_rate(title: str, plan: Plan) -> float:
    (run,) = run_plan(plan, ONE_THREAD).runs.values()
    seconds = best(lambda: run_plan(plan, ONE_THREAD))
    print(f"{title:<44}{run.instructions:>8} wave instructions{run.instructions / seconds / 1e6:7.2f} M/s")
    return seconds


def main() -> int:
    ratio = show_rate("AITER's forward, 256 x 512, d128", plan_of(heads=1, seqlen_k=512))
    ratio /= products_seconds(256, 512, 128)
    for plan in triton_plans("gfx942", heads=2, seqlen=512, hdim=64, block=64):
        show_rate(f"Triton's {plan.launches[0].stage}, h2 s512 d64 causal", plan)
    is_met = ratio <= MOST_TIMES_THE_PRODUCTS
    verdict = "met" if is_met else "MISSED"
    print(f"AITER's forward: {ratio:.1f}x its products; at most {MOST_TIMES_THE_PRODUCTS}: {verdict}")

    plan = plan_of(heads=16, seqlen_k=1024)
    cores = max(len(os.sched_getaffinity(0)), 2)
    times = []
    results = []
    for threads in (1, cores):
        times.append(best(lambda n=threads: run_plan(plan, EmulatorSettings(threads=n)), time.perf_counter, 3))
        results.append({name: x.copy() for name, x in plan.results().items()})
    assert same(*results), "the result depends on the number of threads"
    print(f"16 workgroups on {cores} threads: {times[0] / times[1]:.2f}x one thread, with the same bits")
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
