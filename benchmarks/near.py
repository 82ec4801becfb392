"""The limits of `near`: how many float32 roundings other last bits need, and how many would let a fault through.

Run as `python -m benchmarks.near`. docs/reference/measurements.md sums up the tables that it prints.
"""

from bisect import bisect_left
from dataclasses import replace
from itertools import product
from typing import Any

from fmha_ref.backends.interface import Settings, kernel_of, run
from fmha_ref.problem.case import Case
from fmha_ref.problem.generate import make_problem
from fmha_ref.problem.problem import Problem
from fmha_ref.verify.compare import compare
from fmha_ref.verify.near.check import judge
from fmha_ref.workflows.recipe import Recipe
from tests.faults import blind_faults, known_faults
from tests.faults.injection import Rig

LADDER = [0.25, 0.5, 1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096]
EXACT = "matrix=exact,functions=exact"
FUNCTIONS = "functions=exact"  # the exact core takes no block scales
UNFUSED = "unfused_keys=0-127,unfused_keys_backward=0-191,rescale_fma=false"
CONTROLS = (
    ("ck_tile:gfx942", "bf16", UNFUSED),
    ("ck_tile:gfx942", "bf16", EXACT),
    ("ck_tile:gfx942,version=2025", "fp16", EXACT),
    ("ck_tile:gfx90a", "bf16", EXACT),
    ("ck_tile:gfx950", "bf16", EXACT),
    ("ck_tile:gfx1100", "bf16", EXACT),
    ("ck_tile:gfx1201", "bf16", EXACT),
    ("aiter_v3:gfx942", "bf16", EXACT),
    ("aiter_v3:gfx1250,dispatch=forced,addressing=repaired", "bf16", EXACT),
    ("flash_attn_2:sm90", "bf16", EXACT),
    ("ck_tile:gfx942", "fp8", EXACT),
    ("ck_tile:gfx950", "mxfp8", FUNCTIONS),
    ("aiter_v3:gfx1250", "mxfp8", FUNCTIONS),
)
SHAPES: tuple[dict[str, Any], ...] = (
    {"heads": 2, "kv_heads": 1, "seqlen_q": 200, "seqlen_k": 384, "hdim": 128},
    {"heads": 1, "seqlen_q": 640, "hdim": 128, "mask": "bottom_right"},
)


def roundings_needed(dump: Case) -> float:
    """The least on the ladder with which every output is near."""
    found = compare(dump, Settings(threads=1))

    def near(roundings: float) -> bool:
        return all(beyond is None for beyond in judge(found, True, roundings).beyond.values())

    return [*LADDER, float("inf")][bisect_left(LADDER, True, key=near)]


def drawn(problem: Problem, pass_: Any, spec: str, values: Any) -> Case:
    """`positive` values lie in [0, 1), as in CK's tests. No errors cancel in their sums."""
    case = Recipe(problem, pass_, spec, values="uniform" if values == "positive" else values).case()
    return replace(case, tensors={name: abs(x) for name, x in case.tensors.items()}) if values == "positive" else case


def control(spec: str, dtype: Any, change: str, shape: dict[str, Any], values: Any) -> Case:
    """A run under other last bits, as a dump that claims to be of `spec`."""
    pass_: Any = "both" if dtype in ("bf16", "fp16") else "forward"
    case = drawn(make_problem(dtype=dtype, **shape), pass_, f"{spec},{change}", values)
    return replace(run(case, settings=Settings(threads=1)).to_case(), kernel=spec)


def main() -> None:
    kinds = ("normal", "positive", "uniform", "peaked")
    print(f"| Kernel | Type | Run with | {' | '.join(kinds)} |\n{'|---' * 7}|")
    for spec, dtype, change in CONTROLS:
        needs = [max(roundings_needed(control(spec, dtype, change, shape, kind)) for shape in SHAPES) for kind in kinds]
        other = {EXACT: "exact sums and functions", UNFUSED: "nothing fused"}.get(change, "exact functions")
        print(f"| `{spec.split(',')[0]}` | {dtype} | {other} | {' | '.join(f'{n:g}' for n in needs)} |", flush=True)
    print("\n| Logic fault | Roundings at which it would first be near |\n|---|---|")
    for fault in (fault for fault in known_faults.FAULTS + blind_faults.FAULTS if fault.logic):
        needs = []
        for mask, kind in product(fault.masks, kinds[:2]):
            problem = make_problem(heads=2, seqlen_q=333, hdim=128, mask=mask)
            case = drawn(problem, "both", "ck_tile:gfx942,version=2025", kind)
            needs.append(roundings_needed(fault.inject(Rig(kernel_of(case), case))[0].dump()))
        print(f"| {fault.name} | {min(needs):g} |".replace("inf", f"over {LADDER[-1]}"), flush=True)


if __name__ == "__main__":
    main()
