"""Runs `fmha-ref diff --backend torch` on seeded random problems, forward and backward, and counts the verdicts.

python -m benchmarks.gpu_agreement [COUNT]        needs a GPU; exits with 1 unless every verdict passes
"""

import collections
import contextlib
import io
import json
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import numpy as np

from fmha_ref.cli.app import main as fmha_ref
from fmha_ref.tiles.threads import thread_count

MOST_PROCESSES = 8  # each holds a context on the GPU


def random_flags(seed: int) -> list[str]:
    """Both types, every head dim that is a multiple of 8, tails, GQA, causal masks, group mode, determinism."""
    rng = np.random.default_rng(seed)
    batch, kv_heads, grouped = rng.integers(1, 4), rng.integers(1, 4), rng.random() < 0.3

    def lengths() -> str:
        drawn = [max(1, int(rng.choice([40, 300, 1200]) * rng.random())) for _ in range(batch)]
        return ",".join(map(str, drawn)) + "," if grouped else str(drawn[0])

    flags = {
        "seed": seed,
        "pass": "both",
        "dtype": rng.choice(["bf16", "fp16"]),
        "hdim": rng.choice([64, 128, 8 * rng.integers(1, 33), 8 * rng.integers(1, 33)]),
        "heads": kv_heads * rng.choice([1, 1, 2, 4]),
        "kv-heads": kv_heads,
        "seqlen-q": lengths(),
        "seqlen-k": lengths(),
        "mask": rng.choice(["none", "bottom_right"]),
        "values": rng.choice(["normal", "normal", "uniform", "peaked"]),
        **({} if grouped else {"batch": batch}),
    }
    return [*(f"--{name}={value}" for name, value in flags.items()), *["--deterministic"] * (rng.random() < 0.25)]


def diff(flags: list[str]) -> dict[str, Any]:
    """The command's JSON. An error is a verdict of its own."""
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        fmha_ref(["diff", "--backend=torch", "--json", *flags])
    return json.loads(printed.getvalue() or '{"verdict": "error", "tensors": {}}')


def main(count: int) -> int:
    verdicts, elements, differing = (collections.Counter[str]() for _ in range(3))
    problems = [random_flags(seed) for seed in range(count)]
    os.environ["OMP_NUM_THREADS"] = "1"  # or the idle threads of each process's BLAS take every core
    with ProcessPoolExecutor(min(thread_count(), MOST_PROCESSES), get_context("spawn")) as pool:
        results = list(pool.map(diff, ([*flags, "--threads=2"] for flags in problems)))
    for flags, found in zip(problems, results, strict=True):
        verdicts[found["verdict"]] += 1
        for name, tensor in found["tensors"].items():
            elements[name] += tensor["elements"]
            differing[name] += tensor["differing"]
        if found["verdict"] not in ("identical", "legal"):
            wrong = {name: tensor["unexplained"] for name, tensor in found["tensors"].items() if tensor["unexplained"]}
            print(found["verdict"], wrong, "from: fmha-ref diff --backend=torch", *flags, flush=True)
    print(f"{count} problems:", ", ".join(f"{n} {verdict}" for verdict, n in verdicts.most_common()))
    for name, total in elements.items():
        print(f"  {name:<4}{total:>12} elements, {differing[name]} with other bits than the model's")
    return int(bool(verdicts.keys() - {"identical", "legal"}))


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if len(sys.argv) > 1 else 600))
