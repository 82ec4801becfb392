"""What a passing `verify` costs when the build is left open, beside the same dump under its full spec.

Run as `python -m benchmarks.resolve`. Times are CPU seconds on one thread, the least of three runs. It exits with 1 if
a ratio is above 1.5.
"""

import sys
import time
from dataclasses import replace
from typing import NamedTuple

from fmha_ref.backends.interface import Settings, run
from fmha_ref.problem.case import Case
from fmha_ref.problem.generate import make_problem
from fmha_ref.problem.problem import Pass, Problem
from fmha_ref.verify.steps import verify_case
from fmha_ref.workflows.recipe import Recipe

MOST = 1.5
ONE_THREAD = Settings(threads=1)
CLANG = "ck_tile:gfx942,version=2025,unfused_keys=23+31,unfused_keys_backward=64-127"
AS_A_USER = ("lse", "d", "dq_acc")  # flash_attn_func returns none of these


class Row(NamedTuple):
    title: str
    build: str
    stated: str
    pass_: Pass
    problem: Problem
    left_out: tuple[str, ...] = ()


LARGE = make_problem(heads=8, seqlen_q=2048, hdim=64)
CAUSAL = make_problem(heads=8, kv_heads=2, seqlen_q=2048, hdim=128, mask="bottom_right")
SMALL = make_problem(heads=4, seqlen_q=512, hdim=64)
ROWS = (
    Row("CK, the default build", "ck_tile:gfx942", "ck_tile:gfx942", "forward", LARGE),
    Row("CK 2025, as clang 22 fuses it", CLANG, "ck_tile:gfx942", "forward", LARGE),
    Row("the same, O alone", CLANG, "ck_tile:gfx942", "forward", LARGE, AS_A_USER),
    Row("the same, both passes", CLANG, "gfx942", "both", LARGE),
    Row("the same, without LSE", CLANG, "gfx942", "both", LARGE, AS_A_USER),
    Row(
        "CK's `qr`, truncating", "ck_tile:gfx942,version=2025,pipeline=qr,bf16_cast=truncate", "gfx942", "both", CAUSAL
    ),
    Row("AITER 2025, truncating", "aiter_v3:gfx942,version=2025,bf16_cast=truncate", "gfx942", "both", CAUSAL),
    Row("FlashAttention-2", "flash_attn_2:sm90", "sm90", "both", CAUSAL),
    Row("CK 2025, a small dump", CLANG, "ck_tile:gfx942", "both", SMALL),
)


def seconds(dump: Case) -> float:
    spent = []
    for _ in range(3):
        start = time.process_time()
        found = verify_case(dump, ONE_THREAD)
        str(found)  # with the memory report and the float64 verdict, as the command prints it
        spent.append(time.process_time() - start)
        assert found.passed, str(found)
    return min(spent)


def main() -> int:
    print("| Dump | Stated | Passes | Heads x rows x dim | Full spec | Open | Ratio |\n|---|---|---|---|---|---|---|")
    ratios = []
    for title, build, stated, pass_, problem, left_out in ROWS:
        made = run(Recipe(problem, pass_, build).case()).to_case()
        dump = replace(made, tensors={name: x for name, x in made.tensors.items() if name not in left_out})
        pinned = seconds(dump)
        left_open = seconds(replace(dump, kernel=stated))
        ratios.append(left_open / pinned)
        shape = f"{problem.heads} x {problem.max_seqlen_q} x {problem.hdim_q}"
        print(
            f"| {title} | `{stated}` | {pass_} | {shape} | {pinned:.2f} | {left_open:.2f} | {ratios[-1]:.2f} |",
            flush=True,
        )
    return int(max(ratios) > MOST)


if __name__ == "__main__":
    sys.exit(main())
