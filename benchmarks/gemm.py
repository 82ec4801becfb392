"""A 128 x 128 x 128 GEMM on every matrix core: `python -m benchmarks.gemm`.

Jobs take turns on one thread, and the best turn of each counts. `NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=` gives the
AVX2 code. The comparison with MMA-Sim needs the `bench` extra.
"""

import math
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import numba
import numpy as np

from fmha_ref.arith.formats import FORMATS, Format
from fmha_ref.arith.matrix import isa
from fmha_ref.arith.matrix.cores import CORES
from fmha_ref.arith.matrix.gemm import Gemm, empty_tile
from fmha_ref.arith.vector import Array, Vec, fold, traced

SIDE, ROUNDS, CHAINS = 128, 10_000, 12
CASES = [(name, core.formats[0]) for name, core in CORES.items()] + [("cdna4_narrow", "e2m1")]
MMASIM_TARGET = 500
# Vector instructions in the inner loop for one step of four rows, without loads: (AVX-512, AVX2).
OPERATIONS = {"cdna3": (217, 233), "sm90": (338, 356)}
Job = Callable[[], object]


@traced
def _independent_operations(words: Array, rounds: Vec) -> None:
    *start, y = (words.load(i * isa.LANES, isa.LANES) for i in range(CHAINS + 1))

    def once(_: Vec, *chains: Vec) -> list[Vec]:
        return [x ^ y for x in [x + y for x in chains]]

    for i, x in enumerate(fold(0, rounds, 1, once, start)):
        words.store(i * isa.LANES, x)


@numba.njit
def saturate_the_vector_unit(words: np.ndarray, rounds: int) -> None:
    _independent_operations(words, rounds)


def operands(number_format: Format) -> np.ndarray:
    values = np.random.default_rng(0).standard_normal((2, SIDE, SIDE))
    return values.astype(number_format.dtype).astype(np.float32)


def gemm_jobs(name: str, format_name: str) -> dict[str, Job]:
    gemm, out = Gemm(CORES[name], FORMATS[format_name]), empty_tile(1, SIDE, SIDE)[0]
    a, b = operands(gemm.format)
    scales = np.random.default_rng(1).integers(120, 134, (SIDE // 32, SIDE), np.uint8) if gemm.core.scaled else None
    left, right = partial(gemm.left, a, None if scales is None else scales.T), partial(gemm.right, b, scales)
    packed = left(), right()
    return {
        "packed": lambda: gemm.multiply(*packed, out),
        "packing too": lambda: gemm.multiply(left(), right(), out),
        "definition": lambda: gemm.multiply(*packed, out, fast=False),
    }


def mmasim_jobs() -> dict[str, Job]:
    if find_spec("mmasim") is None:
        return {}
    import torch
    from mmasim.amd import MFMA
    from mmasim.nv_ptx import MMA

    torch.set_num_threads(1)
    a, b = torch.tensor(operands(FORMATS["bf16"])).bfloat16()
    units = {"cdna3": MFMA("CDNA3", "f32_32x32x8_bf16"), "sm90": MMA("Hopper", "m16n8k16.f32.bf16.bf16.f32")}
    return {name: partial(unit, a, b, torch.zeros(SIDE, SIDE)) for name, unit in units.items()}


def best_seconds(jobs: dict[tuple[str, ...], Job], turns: int = 25) -> dict[tuple[str, ...], float]:
    """Thread CPU time. Within a turn a short job repeats for 5 ms."""
    best = dict.fromkeys(jobs, math.inf)
    for _ in range(turns):
        for key, job in jobs.items():
            until = time.thread_time() + 0.005
            while (start := time.thread_time()) < until:
                job()
                best[key] = min(best[key], time.thread_time() - start)
    return best


def main() -> None:
    jobs: dict[tuple[str, ...], Job] = {(*case, how): job for case in CASES for how, job in gemm_jobs(*case).items()}
    jobs |= {("mmasim", name): job for name, job in mmasim_jobs().items()}
    jobs["limit",] = partial(saturate_the_vector_unit, np.ones((CHAINS + 1) * isa.LANES, np.uint32), ROUNDS)
    seconds = best_seconds(jobs)
    rate = {key: SIDE**3 / spent / 1e9 for key, spent in seconds.items()}
    limit = 2 * CHAINS * ROUNDS / seconds["limit",] / 1e9

    print(f"{isa.NAME}: {limit:.1f} G vector operations a second, of {isa.LANES} lanes")
    print(f"{'GMAC/s':<20}{'packed':>8}{'packing too':>13}{'definition':>12}{'time / cdna3':>14}")
    for case in CASES:
        packed, whole, defined = (rate[(*case, how)] for how in ("packed", "packing too", "definition"))
        ratio = rate["cdna3", "bf16", "packing too"] / whole
        print(f"{' '.join(case):<20}{packed:8.1f}{whole:13.1f}{defined:12.1f}{ratio:14.2f}")
    for name, counts in OPERATIONS.items():
        if isa.AVX2:
            ceiling = limit * 4 * isa.LANES * CORES[name].step / counts[not isa.AVX512]
            print(f"{name}: {rate[name, 'bf16', 'packed'] / ceiling:.0%} of its issue limit, {ceiling:.1f} GMAC/s")
        if ("mmasim", name) in rate:
            ratio = rate[name, "bf16", "packing too"] / rate["mmasim", name]
            verdict = "met" if ratio >= MMASIM_TARGET else "MISSED"
            print(f"{name}: {ratio:.0f}x MMA-Sim, packing included; at least {MMASIM_TARGET}: {verdict}")


if __name__ == "__main__":
    main()
