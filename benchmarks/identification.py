"""How often `verify` finds a spec for a random build of CK, given only the architecture.

Run as `python -m benchmarks.identification [FIRST STOP]`. It lists the misses, and exits with 1 if there is any.
"""

import random
import sys
import time
from dataclasses import replace
from typing import Any

from fmha_ref.backends.interface import Settings, kernel_of, run
from fmha_ref.families.spec import Spec
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import NoKernel, NotModelled
from fmha_ref.problem.generate import make_problem
from fmha_ref.verify.steps import verify_case
from fmha_ref.verify.verdict import Policy
from fmha_ref.workflows.recipe import Recipe

DRAWS = 120
ONE_THREAD = Settings(threads=1)
MASKS = ({}, {}, {"mask": "bottom_right"}, {"mask": "top_left"}, {"mask": "bottom_right", "window": (70, 9)})
FEATURES = (*[{}] * 6, {"bias": True}, {"alibi": True}, {"dropout_p": 0.2}, {"softcap": 5.0}, {"deterministic": True})
LEFT_OUT = ((), (), (), ("d", "dq_acc"), ("lse", "d", "dq_acc"))


def _problem(draw: random.Random) -> dict[str, Any]:
    def lengths(most: int, count: int) -> int | list[int]:
        return [draw.randint(1, most // 2) for _ in range(count)] if count else draw.randint(20, most)

    count, (heads, kv_heads) = draw.choice((0, 0, 0, 2, 3)), draw.choice(((1, 1), (2, 1), (2, 2), (4, 2)))
    sizes = {"heads": heads, "kv_heads": kv_heads, "seqlen_q": lengths(260, count), "seqlen_k": lengths(420, count)}
    types = {"hdim": draw.choice((32, 64, 64, 64, 72, 128, 128, 256)), "dtype": draw.choice(("bf16", "bf16", "fp16"))}
    return sizes | types | draw.choice(MASKS) | draw.choice(FEATURES)


def _fusing(draw: random.Random, case: Case) -> dict[str, Any]:
    """As a vectoriser leaves them: the rescale or any one register of the forward, and any run of the backward."""
    passes, options = kernel_of(case).passes, dict[str, Any]()
    if "forward" in passes:
        key = draw.randrange(passes["forward"].pipeline.tile.block_n)
        register = {"unfused_keys": tuple(sorted({key, key ^ draw.choice((4, 8))}))}
        options |= draw.choice(({}, {"rescale_fma": False}, {"unfused_keys": "23+31"}, register, register))
    if "backward" in passes:
        width, run_length = passes["backward"].pipeline.tile.block_n, draw.choice((16, 32, 64, 64))
        start = draw.randrange(0, width, run_length)
        options["unfused_keys_backward"] = draw.choice(((), tuple(range(start, min(start + run_length, width)))))
    return options


def random_dump(seed: int) -> Case:
    """Its kernel is the build that made it."""
    draw = random.Random(seed)
    while True:
        problem, arch = _problem(draw), draw.choice(("gfx942", "gfx942", "gfx950", "gfx1201"))
        pass_: Any = "forward" if "softcap" in problem else draw.choice(("forward", "backward", "both"))
        spec = Spec("ck_tile", arch).with_options(
            version=draw.choice((2025, 2025, 2026)),
            bf16_cast=draw.choice(("nearest_even", "nearest_even", "truncate", "nearest_away")),
            pipeline=draw.choice((None, None, "qr")),
            atomic_order=draw.choice(("ascending", seed)),
        )
        try:
            case = Recipe(make_problem(**problem), pass_, str(spec), seed).case()
            case = replace(case, kernel=str(spec.with_options(**_fusing(draw, case))))
            outputs, left_out = run(case, settings=ONE_THREAD).outputs, draw.choice(LEFT_OUT)
        except (NoKernel, NotModelled):
            continue
        return replace(case, tensors=case.inputs | {name: x for name, x in outputs.items() if name not in left_out})


def main() -> int:
    seeds = range(*map(int, sys.argv[1:] or [str(DRAWS)]))
    start = time.process_time()
    need_identify = misses = 0
    for seed in seeds:
        dump = random_dump(seed)
        stripped = replace(dump, kernel=Spec.parse(str(dump.kernel)).arch)
        if verify_case(stripped, ONE_THREAD).comparison.matches:
            continue
        found = verify_case(stripped, ONE_THREAD, Policy.of(identify=True))
        if found.comparison.matches:
            need_identify += 1
        else:
            misses += 1
            print(f"{seed}: {found.verdict}, {list(dump.outputs)}\n  {dump.kernel}\n  {found.kernel}", flush=True)
    print(
        f"{len(seeds) - misses} of {len(seeds)} identified, {need_identify} of them only with --identify, "
        f"in {time.process_time() - start:.0f} CPU seconds"
    )
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main())
