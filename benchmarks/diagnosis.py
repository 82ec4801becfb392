"""What a failed `verify --strict` costs beside a passing one, in CPU time on one thread.

Run as `python -m benchmarks.diagnosis`. It exits with 1 if any costs more than three times as much.
"""

import sys
import time
from collections.abc import Iterator
from dataclasses import replace

from fmha_ref.backends.interface import Settings, kernel_of, run
from fmha_ref.problem.case import Case
from fmha_ref.problem.generate import make_problem
from fmha_ref.problem.problem import Pass
from fmha_ref.verify.steps import verify_case
from fmha_ref.verify.verdict import Policy
from fmha_ref.workflows.recipe import Recipe
from tests.faults import known_faults
from tests.faults.injection import Rig

KERNEL = "ck_tile:gfx942"
GATE = Policy.of(strict=True)  # under which another build fails
MOST = 3
ONE_THREAD = Settings(threads=1)


def dumps(case: Case) -> Iterator[tuple[str, Case]]:
    def made(options: str, **problem: object) -> Case:
        other = replace(case, kernel=KERNEL + options, problem=replace(case.problem, **problem))  # type: ignore[arg-type]
        return replace(case, tensors=case.tensors | run(other).outputs)

    yield "passing", made("")
    yield "another version, cast and fusing", made(",version=2025,unfused_keys=23+31,unfused_keys_backward=64-127")
    yield "other last bits in exp2 and log2", made(",functions=exact")
    yield "another scale", made("", softmax_scale=0.1)
    rig = Rig(kernel_of(case), case)
    if case.pass_ == "both":
        yield "one dQ tile lost", known_faults.dq_tile_lost(rig)[0].dump()
    yield "last key dropped", known_faults.last_key_dropped(rig)[0].dump()


def ratios(pass_: Pass, hdim: int) -> Iterator[float]:
    for _, dump in dumps(Recipe(make_problem(heads=2, seqlen_q=300, hdim=hdim), pass_, KERNEL).case()):
        verify_case(dump, ONE_THREAD, GATE)  # so that nothing is compiled or loaded later
    passing = 0.0
    for title, dump in dumps(Recipe(make_problem(2, 8, seqlen_q=2048, hdim=hdim), pass_, KERNEL).case()):
        start = time.process_time()
        found = verify_case(dump, ONE_THREAD, GATE)
        str(found)  # with the memory report
        spent = time.process_time() - start
        passing = passing or spent
        print(f"| {pass_}, d{hdim} | {title} | {found.verdict} | {spent:.1f} | {spent / passing:.2f} |", flush=True)
        yield spent / passing


def main() -> int:
    print("| b2 h8 s2048 | Dump | Verdict | Seconds | Times a pass |\n|---|---|---|---|---|")
    return int(max(*ratios("forward", 64), *ratios("both", 128)) > MOST)


if __name__ == "__main__":
    sys.exit(main())
