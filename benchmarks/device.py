"""The model on a GPU: `python -m benchmarks.device [speed] [verify] [agreement]`. It needs torch, Triton and a GPU.

It exits with 1 if a target is missed, or if any bit differs from the CPU's.
"""

import collections
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

import fmha_ref
from fmha_ref.backends.interface import Run, Settings, kernel_of, run
from fmha_ref.files.case_file import write_case
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import FmhaError
from fmha_ref.problem.generate import make_problem
from fmha_ref.problem.selection import Selection
from fmha_ref.problem.tensors import head_of
from fmha_ref.tiles.threads import thread_count
from fmha_ref.workflows.recipe import Recipe, usual_pass

SHAPE = {"batch": 2, "heads": 32, "seqlen_q": 8192, "hdim": 128}
CK = "ck_tile:gfx942"
ON_GPU = Settings(device="cuda")
PROBLEMS = 200
MOST_PROCESSES = 16  # each holds a context on the GPU
WIDE, NARROW = ("bf16", "fp16"), ("bf16", "fp16", "fp8")
KERNELS = (  # one that comes twice is drawn twice as often
    (CK, NARROW),
    (CK, NARROW),
    ("ck_tile:gfx950", (*NARROW, "mxfp8", "mxfp4")),
    ("ck_tile:gfx950", ("mxfp8",)),
    ("ck_tile:gfx90a", WIDE),
    ("ck_tile:gfx1100", WIDE),
    ("ck_tile:gfx1201", NARROW),
    ("aiter_v3:gfx942", NARROW),
    ("aiter_v3:gfx950", NARROW),
    ("aiter_v3:gfx1250", ("bf16",)),
    ("flash_attn_2:sm90", WIDE),
    ("flash_attn_2:sm90", WIDE),
    ("generic:sm90", NARROW),
    ("generic:sm90,preset=cudnn", WIDE),
    ("generic:sm90,preset=pytorch_efficient", WIDE),
    ("generic:gfx942,preset=aiter_triton", WIDE),
)
FEATURES = (
    {"bias": True},
    {"alibi": True},
    {"softcap": 5.0},
    {"dropout_p": 0.2},
    {"sink_logits": True},
    {"sink_tokens": 4},
)


def timed(job: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = job()
    return time.perf_counter() - start, result


def show(label: str, seconds: float, target: float | None = None) -> bool:
    met = target is None or seconds <= target
    goal = f"at most {target} s: {'met' if met else 'MISSED'}" if target else ""
    print(f"  {label:<64}{seconds:7.2f} s  {goal}", flush=True)
    return met


def same_bits(a: np.ndarray, b: np.ndarray) -> bool:
    return (a.shape, a.dtype) == (b.shape, b.dtype) and a.tobytes() == b.tobytes()


def speed(case: Case) -> bool:
    """One head of the last batch entry also runs on the CPU, for its bits and its time."""
    first, _ = timed(lambda: run(case, "model", ON_GPU))
    seconds, result = timed(lambda: run(case, "model", ON_GPU))
    for _ in range(2):
        seconds = min(seconds, timed(lambda: run(case, "model", ON_GPU))[0])
    print(*result.notes, sep="\n")
    show("forward and backward, the first time in this process", first)
    met = show("forward and backward, the best of the next three", seconds, 3)
    problem = case.problem
    at = problem.sequences[-1], problem.heads - 1
    one_head = replace(case, selection=Selection(batches=(at[0].batch,), heads=(at[1],)))
    run(one_head)
    on_cpu, expected = timed(lambda: run(one_head))
    show(f"one of its {problem.batch * problem.heads} heads on {thread_count()} threads of the CPU", on_cpu)
    pairs = (
        [head_of(problem, name, each.outputs[name], *at) for each in (result, expected)] for name in result.outputs
    )
    agrees = all(same_bits(*pair) for pair in pairs)
    print(f"  that head's bits are {'the same' if agrees else 'DIFFERENT'}")
    return met and agrees


def verify(case: Case) -> bool:
    """A real kernel adds to dQ in another order than the model, which is more work to judge."""
    met = True
    for label, kernel in (
        ("the model's own dump", CK),
        ("a dump with another order of atomics", f"{CK},atomic_order=descending"),
    ):
        dump = replace(run(replace(case, kernel=kernel), "model", ON_GPU).to_case(), kernel=CK)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "dump.safetensors"
            write_case(path, dump, False)
            del dump
            reading, _ = timed(lambda path=path: fmha_ref.load(path))
            seconds, verification = timed(lambda path=path: fmha_ref.check(path, device="cuda"))
            printing, _ = timed(verification.to_dict)
        show(f"read {label}", reading)
        met &= show(f"verify it, beyond reading it: {verification.verdict}", seconds + printing - reading, 10)
        met &= bool(verification)
    return met


def random_case(seed: int, longest: int = 1200) -> Case:
    """A problem that some kernel takes: any family and type, tails, GQA, group mode, masks, and each feature."""
    rng = np.random.default_rng(seed)
    kernel, dtypes = KERNELS[seed % len(KERNELS)]

    def pick(*choices: Any) -> Any:
        return choices[rng.integers(len(choices))]

    def length() -> int:
        drawn = max(1, int(pick(longest // 30, longest // 4, longest) * rng.random()))
        return pick(drawn, drawn + -drawn % pick(64, 128))

    while True:
        batch, kv_heads = pick(1, 2, 3), pick(1, 2)
        is_grouped = rng.random() < 0.25
        mask = pick("none", "none", "bottom_right", "bottom_right", "top_left")
        options = {
            "batch": batch,
            "heads": kv_heads * pick(1, 1, 2, 4),
            "kv_heads": kv_heads,
            "seqlen_q": [length() for _ in range(batch)] if is_grouped else length(),
            "seqlen_k": [length() for _ in range(batch)] if is_grouped else length(),
            "hdim": pick(64, 128, 128, 8 * int(rng.integers(1, 33))),
            "dtype": pick(*dtypes),
            "mask": mask,
            "window": (length(), pick(0, 20)) if mask != "none" and rng.random() < 0.3 else None,
            "deterministic": rng.random() < 0.15,
            **(pick(*FEATURES) if rng.random() < 0.35 else {}),
        }
        values = pick("normal", "normal", "normal", "uniform", "peaked", "peaked", "integers", "extreme")
        try:
            problem = make_problem(**options)
            recipe = Recipe(problem, usual_pass(problem), kernel, seed, values)
            kernel_of(recipe)
            return recipe.case()
        except FmhaError:
            continue


def differences(got: Run, expected: Run) -> list[str]:
    """The outputs that differ in any bit, and whether the counts of the cast of P or the memory report do."""
    names = [name for name, x in expected.outputs.items() if not same_bits(got.outputs[name], x)]
    return names + ["p_cast"] * (got.p_cast != expected.p_cast) + ["memory"] * (str(got.memory) != str(expected.memory))


def one_problem(seed: int) -> tuple[list[str], str]:
    """What differs, and how much of the work the GPU did."""
    case = random_case(seed)
    got = run(case, "model", replace(ON_GPU, threads=1))
    notes = " ".join(got.notes)
    share = "wholly on the GPU"
    if "left the rest" in notes:
        share = "started again on the CPU"
    elif "ran on the CPU" in notes:
        share = "with a pass on the CPU"
    elif "but on the CPU" in notes:
        share = "with a step on the CPU"
    return differences(got, run(case, "model", Settings(threads=1))), share


def agreement() -> bool:
    os.environ["OMP_NUM_THREADS"] = "1"  # or the idle threads of each process take every core
    seeds = sorted(range(PROBLEMS), key=lambda seed: seed % len(KERNELS))  # so that a process needs few kernels
    results = []
    with ProcessPoolExecutor(min(thread_count(), MOST_PROCESSES), get_context("spawn")) as pool:
        for seed, result in zip(
            seeds, pool.map(one_problem, seeds, chunksize=PROBLEMS // len(KERNELS) // 2), strict=True
        ):
            results.append(result)
            if result[0]:
                print(f"  random_case({seed}) differs in {', '.join(result[0])}", flush=True)
    wrong = [names for names, _ in results if names]
    shares = collections.Counter(share for _, share in results)
    print(f"  {PROBLEMS - len(wrong)} of {PROBLEMS} random problems equal the CPU in every bit")
    print(f"  {', '.join(f'{count} {share}' for share, count in shares.most_common())}")
    return not wrong


def main(sections: list[str]) -> int:
    results = []
    if {"speed", "verify"} & set(sections):
        print(f"{CK}, {SHAPE}")
        case = Recipe(make_problem(**SHAPE), "both", CK).case()
        results += [section(case) for section in (speed, verify) if section.__name__ in sections]
    if "agreement" in sections:
        results.append(agreement())
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["speed", "verify", "agreement"]))
