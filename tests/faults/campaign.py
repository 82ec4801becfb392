"""Twenty injected faults: what `verify` says of each, beside the pass rules of three upstream test suites.

`python -m tests.faults.campaign [ROUNDS]` prints the table of the docs, and exits with 1 if a target is missed. In a
round, each shape runs with and without a mask, each time on a new seed. test_faults.py holds `verify` to the same runs.
"""

import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from fmha_ref.backends.float64 import attention
from fmha_ref.backends.interface import Settings, kernel_of, rounded
from fmha_ref.problem.case import Case
from fmha_ref.problem.generate import make_problem
from fmha_ref.problem.tensors import KEY_SIDE
from fmha_ref.verify.accuracy import Float64Reference
from fmha_ref.verify.bits import differs
from fmha_ref.verify.compare import compare
from fmha_ref.verify.diagnose.location import Location
from fmha_ref.verify.steps import verify_case
from fmha_ref.workflows.recipe import Recipe
from tests.faults import blind_faults, known_faults
from tests.faults.injection import Fault, Rig, Site

# The cast is stated, since a truncating one is a real build too.
KERNEL = "ck_tile:gfx942,version=2025,bf16_cast=nearest_even"
SHAPES: tuple[dict[str, Any], ...] = (
    {"batch": 2, "heads": 2, "seqlen_q": 333, "hdim": 64},
    {"batch": 1, "heads": 4, "kv_heads": 2, "seqlen_q": 543, "hdim": 128},
    {"batch": 1, "heads": 2, "seqlen_q": 1000, "hdim": 128},
)
MOST_TIMES_LARGER = 4
ONE_THREAD = Settings(threads=1)
Suites = Callable[[Case, Callable[[Rig], Rig]], dict[str, bool | None]]


def rig_for(shape: dict[str, Any], mask: str, seed: int, kernel: str = KERNEL) -> Rig:
    """With the atomics in a random order, as on a GPU."""
    case = Recipe(make_problem(**shape, mask=mask), "both", kernel, seed).case()
    return Rig(kernel_of(replace(case, kernel=f"{kernel},atomic_order={seed + 1}")), case)


def as_ck_tests(rig: Rig) -> Rig:
    """CK's runners draw from [0, 1), and give the backward the reference's O and LSE."""
    drawn = Recipe(rig.problem, "both", seed=int(rig.kernel.atomic_order), values="uniform").case()
    case = replace(rig.case, tensors={name: abs(x) for name, x in drawn.tensors.items()})
    forward = replace(case, pass_="forward")
    reference = rounded(forward, attention(forward))
    return replace(rig, case=case, between=lambda outputs: outputs | reference)


def suites(rig: Rig) -> Suites:
    """What each suite's rule says of every element, on that suite's own kind of input."""
    ck_rig = as_ck_tests(rig)
    usual, ck = (Float64Reference(each.case, whole=True).measure for each in (rig, ck_rig))

    def passes(dump: Case, alter: Callable[[Rig], Rig]) -> dict[str, bool | None]:
        said, said_by_ck = usual(dump.outputs), ck(alter(ck_rig).dump().outputs)
        assert said and said_by_ck
        return said.rules | {"CK": said_by_ck.rules["CK"]}

    return passes


def located(location: Location | None, site: Site, dump: Case, clean: Case) -> bool:
    """The right stage, and a region that holds every element which the fault changed and is not much larger than it."""
    if location is None or location.region is None or location.stage != site.stage:
        return False
    problem, name, region = dump.problem, site.stage, location.region
    changed = differs(dump.tensors[name], clean.tensors[name])
    changed = changed[..., None] if changed.ndim == 3 else changed.transpose(0, 2, 1, 3)
    inside = np.zeros_like(changed)
    inside[np.ix_(region.batches, region.heads, region.rows, region.columns)] = True
    heads = problem.kv_heads if name in KEY_SIDE else problem.heads
    extents = (problem.batch, heads, *changed.shape[2:])
    size = math.prod(len(part) if part else whole for part, whole in zip(site[1:5], extents, strict=True))
    return not (changed & ~inside).any() and inside.sum() <= MOST_TIMES_LARGER * size


def terms_named(location: Location | None, site: Site) -> bool:
    """The same for the keys, or query rows, of the sum."""
    terms = location and location.terms
    return bool(
        terms and site.terms and set(site.terms) <= set(terms) and len(terms) <= MOST_TIMES_LARGER * len(site.terms)
    )


def outcomes(fault: Fault, rig: Rig, passes: Suites, clean: Case) -> Iterator[str]:
    """The columns of the table to which one run adds."""
    faulty, site = fault.inject(rig)
    dump = faulty.dump()
    found = verify_case(dump, ONE_THREAD)
    location = found.diagnosis and found.diagnosis.location
    said = passes(dump, lambda other: fault.inject(other)[0])
    facts = {
        "runs": True,
        "fails": not found.passed,
        "near": found.verdict == "near",
        "located": located(location, site, dump, clean),
        "has terms": site.terms is not None,
        "terms": terms_named(location, site),
        **{rule: not passed for rule, passed in said.items()},
    }
    return (name for name, holds in facts.items() if holds)


def row(title: str, counts: Counter[str]) -> str:
    terms = f"{counts['terms']} of {counts['has terms']}" if counts["has terms"] else "-"
    cells = [*(counts[name] for name in ("runs", "flash-attention", "AITER", "CK", "fails", "near", "located")), terms]
    return f"| {title} | {' | '.join(map(str, cells))} |"


def main() -> int:
    groups = {"The first ten": known_faults.FAULTS, "The second ten": blind_faults.FAULTS}
    counts = {fault: Counter[str]() for faults in groups.values() for fault in faults}
    faultless = Counter[str]()
    rounds = range(int(sys.argv[1]) if sys.argv[1:] else 1)
    for seed, (_, shape, mask) in enumerate(product(rounds, SHAPES, ("none", "bottom_right"))):
        rig = rig_for(shape, mask, seed)
        passes, clean = suites(rig), rig.dump()
        said = passes(clean, lambda other: other) | {"fails": compare(clean, ONE_THREAD).matches}
        faultless.update(["runs", *(name for name, passed in said.items() if not passed)])
        for fault in (fault for fault in counts if mask in fault.masks):
            counts[fault].update(facts := list(outcomes(fault, rig, passes, clean)))
            if "located" not in facts or ("has terms" in facts) != ("terms" in facts):
                print(f"{fault.name}: only {', '.join(facts)}", file=sys.stderr)
        print(f"done: {shape}, mask {mask}, seed {seed}", file=sys.stderr, flush=True)

    print("| Fault | Runs | flash-attention | AITER | CK | `verify` | `near` | Located | Terms named |")
    print("|---" * 9 + "|")
    for title, faults in groups.items():
        print(*(row(fault.name + " (*)" * (not fault.logic), counts[fault]) for fault in faults), sep="\n")
        print(row(f"**{title}**", sum((counts[fault] for fault in faults), Counter[str]())))
    print(row("No fault", faultless))
    total = sum(counts.values(), Counter[str]())
    excused = any(counts[fault]["near"] for fault in counts if fault.logic)
    return int(
        total["fails"] < total["runs"] or excused or total["located"] < 0.9 * total["runs"] or faultless["fails"] > 0
    )


if __name__ == "__main__":
    sys.exit(main())
