"""How small an error in dQ the bound on the order of atomic adds still catches.

Run as `python -m benchmarks.legal`. It prints a table of docs/verify.md.
"""

from dataclasses import replace

import numpy as np

from fmha_ref.backends.interface import run
from fmha_ref.problem.generate import make_problem
from fmha_ref.verify.compare import compare
from fmha_ref.workflows.recipe import Recipe

KERNEL = "ck_tile:gfx942"
EXPONENTS = (-24, -22, -16, -14, -12, -10)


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


def main() -> None:
    print(f"| The dump has | {' | '.join(f'2^{e}' for e in EXPONENTS)} |\n{'|---' * (1 + len(EXPONENTS))}|")
    for name in ("dq_acc", "dq"):
        rms, shares = caught(name)
        print(f"| `{name}` | {' | '.join(f'{share:.2%}' for share in shares)} |")
    print(f"\nThe RMS of dQ is {rms:.3f}.")


if __name__ == "__main__":
    main()
