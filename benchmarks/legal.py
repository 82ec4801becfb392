"""How small an error in dQ `legal` still catches, and whether it ever refuses a real order of the atomic adds.

Run as `python -m benchmarks.legal`. docs/reference/measurements.md sums up the tables that it prints.
"""

from bisect import bisect_left
from dataclasses import replace

import numpy as np

from benchmarks.atomic_orders import INPUTS, Recording, backward_case
from fmha_ref.backends.interface import run
from fmha_ref.problem.generate import make_problem
from fmha_ref.problem.problem import DType
from fmha_ref.verify.compare import compare
from fmha_ref.workflows.recipe import Recipe

KERNEL = "ck_tile:gfx942"
EXPONENTS = (-24, -22, -16, -14, -12, -10)
GFX942_16 = "aiter_v3:gfx942,atomic_bits=16"
GFX950_16 = "aiter_v3:gfx950,atomic_bits=16"
SIZES = (0.0001, 0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1)
RIGHT_RUNS = (
    (GFX942_16, make_problem(seqlen_q=1408, hdim=64, dtype="fp16")),
    (GFX942_16, make_problem(seqlen_q=1536, hdim=64, mask="top_left")),
    (GFX950_16, make_problem(seqlen_q=128, seqlen_k=2048, hdim=128)),
    (GFX950_16, make_problem(seqlen_q=1, seqlen_k=2048, heads=8, hdim=128)),
    (GFX950_16, make_problem(seqlen_q=32, seqlen_k=32768, hdim=128)),
    (KERNEL, make_problem(seqlen_q=256, seqlen_k=1024, heads=2, hdim=128)),
)


def caught(name: str, exponents: tuple[int, ...] = EXPONENTS) -> tuple[float, list[float]]:
    """The RMS of dQ at 32 key tiles, and the share of this output that fails when all of dq_acc is off by 2^e."""
    case = Recipe(make_problem(seqlen_q=64, seqlen_k=32 * 128, hdim=128), "backward", KERNEL).case()
    result = run(replace(case, kernel=f"{KERNEL},atomic_order=1"))
    total, shares = result.outputs["dq_acc"], []
    for exponent in exponents:
        off = total + np.float32(2.0**exponent)
        dump = {name: off if name == "dq_acc" else result.kernel.backward.finish_dq(off)}  # type: ignore[union-attr]
        check = compare(replace(case, tensors=case.inputs | dump)).tensors[name]
        shares.append(check.unexplained / check.elements)
    return float(np.sqrt(np.square(total).mean())), shares


def smallest_faults(seqlen: int, dtype: DType) -> list[float]:
    """With 16-bit atomics, the least of `SIZES` that fails for each kind of fault, relative to the RMS of dQ."""
    recording = Recording(backward_case(GFX942_16, make_problem(seqlen_q=seqlen, hdim=128, dtype=dtype)))
    right = next(total for name, total in recording.orders(seed=0) if name == "shuffled")
    rms = np.sqrt(np.square(right).mean())
    noise = np.random.default_rng(0).standard_normal(right.shape)
    first_rows = (np.arange(seqlen) < 16)[None, :, None, None]

    def smallest(error: np.ndarray) -> float:
        at = bisect_left(SIZES, True, key=lambda size: recording.unexplained(right + size * error) > 0)
        return [*SIZES, np.inf][at]

    return [smallest(error) for error in (right, rms, noise * rms, right * first_rows)]


def false_alarms() -> tuple[int, int]:
    """How many right dumps fail, of how many."""
    inputs = [(kind, "normal") for kind in INPUTS] + [("as drawn", x) for x in ("integers", "peaked", "extreme")]
    failures = []
    for kernel, problem in RIGHT_RUNS:
        for seed, (kind, values) in enumerate(inputs):
            recording = Recording(backward_case(kernel, problem, kind, values))
            failures += [recording.unexplained(total) > 0 for _, total in recording.orders(seed)]
    return sum(failures), len(failures)


def main() -> None:
    print(f"| The dump has | {' | '.join(f'2^{e}' for e in EXPONENTS)} |\n{'|---' * (1 + len(EXPONENTS))}|")
    for name in ("dq_acc", "dq"):
        rms, shares = caught(name)
        print(f"| `{name}` | {' | '.join(f'{share:.2%}' for share in shares)} |")
    print(f"\nThe RMS of dQ is {rms:.3f}.")
    print(f"\n| 16-bit atomics, h1 d128 | Gain | Offset | Noise | Gain in 16 rows |\n{'|---' * 5}|")
    for seqlen, dtype in ((2048, "bf16"), (8192, "bf16"), (2048, "fp16")):
        sizes = " | ".join(f"{100 * size:g}%" for size in smallest_faults(seqlen, dtype))
        print(f"| s{seqlen}, {dtype} | {sizes} |", flush=True)
    print("\n{} of {} right dumps fail.".format(*false_alarms()))


if __name__ == "__main__":
    main()
