"""The emulator's instruction rate: `python -m benchmarks.emulator [BASELINE]`.

It runs AITER's gfx942 forward from the pinned wheel. BASELINE is a folder with another emulator as `emu.py` (classes
`Memory` and `Kernel`), which then runs the same launch in the same process.
"""

import importlib
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from fmha_ref.backends.interface import kernel_of
from fmha_ref.families.plans.owners import AttentionPlan
from fmha_ref.families.plans.planner import make_plan
from fmha_ref.families.plans.wheel import wheel_aiter
from fmha_ref.gpu.emulator.device import run_plan
from fmha_ref.gpu.emulator.settings import EmulatorSettings
from fmha_ref.problem.generate import make_problem
from fmha_ref.problem.tensors import Tensors
from fmha_ref.workflows.recipe import Recipe


def plan_of(heads: int, seqlen_k: int) -> AttentionPlan:
    problem = make_problem(heads=heads, seqlen_q=256, seqlen_k=seqlen_k, hdim=128)
    case = Recipe(problem, "forward", "aiter_v3:gfx942,version=2025").case()
    return make_plan(kernel_of(case), "forward", case)


def best(work: Callable[[], object], clock: Callable[[], float] = time.thread_time, repeats: int = 5) -> float:
    """Seconds, after one run that decodes and compiles."""
    times = []
    for _ in range(repeats + 1):
        start = clock()
        work()
        times.append(clock() - start)
    return min(times[1:])


def same(first: Tensors, second: Tensors) -> bool:
    return all(first[name].tobytes() == second[name].tobytes() for name in first)


def baseline_seconds(folder: Path, plan: AttentionPlan) -> float:
    sys.path.insert(0, str(folder))
    other, (launch,) = importlib.import_module("emu"), plan.launches
    memory = other.Memory()
    bases = {name: memory.alloc(name, tensor.allocation.data) for name, tensor in plan.memory.tensors.items()}
    (path,) = (wheel_aiter() / "hsa/gfx942/fmha_v3_fwd/MI300").glob(launch.code.label)
    kernel, arguments = other.Kernel(path), launch.arguments(bases)
    memory.bytes[bases["o"] - memory.BASE :][: plan.memory["o"].allocation.size] = 0
    seconds = best(lambda: kernel.launch(memory, arguments, launch.grid, launch.block[0]), repeats=2)
    assert np.array_equal(memory.read("o", np.uint8, -1), plan.memory["o"].allocation.data), "the two differ"
    return seconds


def main(baseline: str | None = None) -> None:
    plan = plan_of(heads=1, seqlen_k=512)
    count = run_plan(plan).runs["forward"].instructions
    reference = baseline_seconds(Path(baseline), plan) if baseline else None
    print(f"{plan.launches[0].code.label}, 256 x 512, {count} wave instructions, one thread, with the memory report")
    if reference:
        print(f"  {'baseline':<34}{count / reference / 1e6:6.3f} M/s")
    variants = {
        "lockstep, races checked": EmulatorSettings(threads=1),
        "to barrier, races not checked": EmulatorSettings(threads=1, waves="to_barrier", races=False),
    }
    for name, settings in variants.items():
        seconds = best(lambda settings=settings: run_plan(plan, settings))
        print(f"  {name:<34}{count / seconds / 1e6:6.3f} M/s" + (f"  {reference / seconds:5.1f}x" if reference else ""))

    plan, cores, times, results = plan_of(heads=16, seqlen_k=1024), len(os.sched_getaffinity(0)), [], []
    for threads in (1, max(cores, 2)):
        times.append(best(lambda n=threads: run_plan(plan, EmulatorSettings(threads=n)), time.perf_counter, 3))
        results.append({name: x.copy() for name, x in plan.results().items()})
    assert same(*results), "the result depends on the number of threads"
    print(f"16 workgroups on {max(cores, 2)} threads: {times[0] / times[1]:.2f}x one thread, with the same bits")


if __name__ == "__main__":
    main(*sys.argv[1:])
