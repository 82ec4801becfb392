"""What finding a described kernel costs, beside `verify` with its whole spec pinned. The dumps are the model's own.

python -m benchmarks.generic [SEQLEN]        exits with 1 if a ratio misses the target
"""

import sys
import time
from dataclasses import replace

from fmha_ref.backends.interface import run
from fmha_ref.problem.case import Case
from fmha_ref.problem.generate import make_problem
from fmha_ref.problem.problem import Pass
from fmha_ref.verify.steps import verify_case
from fmha_ref.workflows.recipe import Recipe

TARGET = 2.0
RUNS = 2  # of which the fastest counts
KERNELS = {
    "cuDNN": "generic:sm90,preset=cudnn",
    "Triton on sm90": "generic:sm90,block_n=32,log2e_at=exponent,ds_scale=ds,d_sum=64x4.chain.far",
    "Triton on gfx942": "generic:gfx942,block_n=128,walk=descending,qk_order=2x2x4,exponent_fma=none,"
    "row_sum=4x4.packed.far,lse_base=2",
}


def dump_of(kernel: str, pass_: Pass, seqlen: int, with_lse: bool) -> Case:
    """As a caller of SDPA saves it, with or without LSE."""
    problem = make_problem(batch=2, heads=8, seqlen_q=seqlen, hdim=128)
    case = run(Recipe(problem, pass_, kernel).case(), "model").to_case()
    left_out = {"d", "dq_acc", *(() if with_lse else ("lse",))}
    return replace(case, tensors={name: x for name, x in case.tensors.items() if name not in left_out})


def seconds(case: Case) -> float:
    """Of `verify`, with its report."""
    start = time.perf_counter()
    verification = verify_case(case)
    assert verification.passed, str(verification)
    str(verification)
    return time.perf_counter() - start


def main(seqlen: int) -> int:
    """Print a row for each kernel and kind of dump."""
    ratios = []
    print("| Kernel | Pass | LSE | Pinned, s | Open, s | Ratio |\n|---|---|---|---|---|---|")
    for title, kernel in KERNELS.items():
        family = kernel.partition(",")[0]
        seconds(replace(dump_of(kernel, "both", 64, with_lse=True), kernel=family))  # loads the compiled code
        for pass_ in ("forward", "both"):
            for with_lse in (True, False):
                dump = dump_of(kernel, pass_, seqlen, with_lse)
                runs = [(seconds(dump), seconds(replace(dump, kernel=family))) for _ in range(RUNS)]
                pinned, found = map(min, zip(*runs, strict=True))
                ratios.append(found / pinned)
                cells = title, pass_, "yes" if with_lse else "no", f"{pinned:.1f}", f"{found:.1f}", f"{ratios[-1]:.2f}"
                print(f"| {' | '.join(cells)} |", flush=True)
    return int(max(ratios) > TARGET)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 2048))
