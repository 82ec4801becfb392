"""Runs one of AITER's objects on the emulator, with a seeded problem that the dispatcher sends to it."""

import hashlib
import json
import os
import random
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
import pytest

from fmha_ref.arith.from_float64 import round_once
from fmha_ref.atomics.layout import Role
from fmha_ref.backends.interface import kernel_of, run
from fmha_ref.families.aiter.plans.stages import hsa_folder, own_stages
from fmha_ref.families.aiter.releases import RELEASES
from fmha_ref.families.aiter.v3 import objects
from fmha_ref.families.aiter.v3.objects import ARCHS, BackwardObject, ForwardObject
from fmha_ref.families.plans.sources import Sources
from fmha_ref.families.plans.stages import PlanRequest
from fmha_ref.problem.case import Case
from fmha_ref.problem.generate import generate, make_problem
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.selection import Selection
from fmha_ref.problem.tensors import head_of
from tests.recordings.digests import make_sums_cancel
from tests.support import GOLDEN, words

DIGESTS = GOLDEN / "aiter-2026-digests.json"
SEEDS = (0, 1)  # an odd seed has long sequences, and values that cancel
# By release, the objects under hsa/ that have no model.
UNMODELLED = {
    "2025": {
        f"gfx942/fmha_v3_fwd/*/fwd_hd128_bf16{kind}.co": "no dispatcher loads it"
        for kind in ("", "_causal", "_group", "_causal_group")
    },
    "2026": {
        "gfx950/fmha_v3_bwd/bwd_hd192_dq_shuffle_group.co": "no main kernel writes the workspace that it reads",
        "gfx950/fmha_v3_fwd/fwd_hd256_fp8*.co": "a wave votes on whether a key tile gets exp2 or an approximation",
        "gfx9*/fmha_v4_fwd/*.co": "it belongs to another API, mha_v4, which takes inputs quantised by AITER",
    },
}


def why_unmodelled(version, path):
    return next((reason for pattern, reason in UNMODELLED[str(version)].items() if fnmatch(path, pattern)), None)


def objects_of(version):
    release = RELEASES[str(version)]
    kinds = (ForwardObject, BackwardObject)
    return [each for arch in ARCHS for kind in kinds for each in objects.objects_of(kind, arch, release)]


def label(kernel):
    return f"{kernel.release.name}/{kernel.arch}/{kernel.name.split('/', 1)[1].removesuffix('.co')}"


def find(name):
    return next(each for each in objects_of(int(name[:4])) if label(each) == name)


def sources_of(version):
    if str(version) == "2025":
        return Sources()
    if not (root := os.environ.get("FMHA_REF_AITER_ROOT")):
        pytest.skip("the 2026 objects are in no package; set FMHA_REF_AITER_ROOT to a checkout of ROCm/aiter")
    return Sources(aiter_root=Path(root))


def hsa_of(version):
    return hsa_folder(sources_of(version), RELEASES[str(version)])


def spec_of(kernel):
    options = {"version": kernel.release.name, "bf16_cast": kernel.rounding}
    options |= {name: getattr(kernel, name, None) for name in ("device", "atomic_bits")}
    options["dispatch"] = getattr(kernel, "lacks_a_row", False) and "forced"
    return ",".join([f"aiter_v3:{kernel.arch}", *(f"{name}={value}" for name, value in options.items() if value)])


def problem_for(kernel, seed, **fixed):
    """Lengths reach three tiles, so that a masked workgroup has a second pass and the order of atomics shows."""
    rng, forward = random.Random(f"{label(kernel)} {seed}"), isinstance(kernel, ForwardObject)
    most_q, most_k = (3 * kernel.rows, 450) if forward else (260, min(3 * kernel.keys + 20, 600))
    count = rng.choice((2, 3)) if kernel.group else 1
    lengths = [[rng.randint(1 + seed % 2 * most // 2, most) for _ in range(count)] for most in (most_q, most_k)]
    options = {"hdim": kernel.hdim_q, "hdim_v": kernel.hdim_v, "dtype": kernel.dtype, "mask": kernel.mask}
    if kernel.group:
        options |= {"seqlen_q": lengths[0], "seqlen_k": lengths[1]}
        if rng.random() < 0.5:
            gapped = ([0, *np.cumsum([n + rng.randint(0, 20) for n in side]).tolist()] for side in lengths)
            options |= dict(zip(("starts_q", "starts_k"), map(tuple, gapped), strict=True))
    else:
        options |= {"batch": rng.choice((1, 1, 2)), "seqlen_q": lengths[0][0], "seqlen_k": lengths[1][0]}
    options["heads"], options["kv_heads"] = rng.choice(((1, 1), (1, 1), (2, 1), (2, 2)))
    if not forward:
        options |= _backward_options(kernel, rng, options)
    if rng.random() < 0.3:
        options["softmax_scale"] = rng.choice((0.03, 0.25))
    return make_problem(**options | fixed)


def _backward_options(kernel, rng, options):
    found = {}
    if not kernel.pads_lengths:
        multiple = 192 if (kernel.release.name, kernel.atomic_bits) == ("2026", 32) else 64
        found["seqlen_q"] = found["seqlen_k"] = multiple * rng.randint(1, 448 // multiple)
    elif not kernel.group and options["seqlen_q"] == options["seqlen_k"]:
        found["seqlen_q"] = options["seqlen_q"] + 1
    only_narrower = kernel.padding == "pddv" or (kernel.group and (kernel.arch, kernel.hdim_q) == ("gfx942", 128))
    if kernel.pads_hdim and (only_narrower or rng.random() < 0.5):
        found["hdim"] = found["hdim_v"] = kernel.hdim_q - 8 * rng.randint(1, 7)
    if kernel.mask == "window":
        found["mask"] = rng.choice(("top_left", "bottom_right"))
        found["window"] = rng.choice((-1, 1, rng.randint(1, 300))), rng.choice((1, rng.randint(1, 300)))
        found["window"] = rng.choice((found["window"], (rng.randint(1, 200), rng.choice((0, -1)))))
    return found


def pass_of(kernel):
    return "forward" if isinstance(kernel, ForwardObject) else "backward"


def case_for(kernel, problem, seed=0, placement=None, values="normal"):
    pass_ = pass_of(kernel)
    tensors = generate(problem, pass_, seed, values, fp8="fnuz" if kernel.arch == "gfx942" else "ocp")
    if pass_ == "backward":
        true = run(Case(problem, "forward", tensors), "float64").outputs
        tensors |= {"o": round_once(true["o"], tensors["q"].dtype), "lse": true["lse"].astype(np.float32)}
    if seed % 2:
        make_sums_cancel(problem, tensors)
    return Case(problem, pass_, tensors, spec_of(kernel), placement or Placement())


def emulate(case, d=None, settings=None, sources=None):
    """AITER's own objects only. In 2025 CK's kernels would have to be built for d and dq, so `d` is given."""
    from fmha_ref.families.plans.planner import bind
    from fmha_ref.gpu.emulator.device import run_plan

    pass_kernel = kernel_of(case, sources).passes[case.pass_]
    instance, pipeline = pass_kernel.instance, pass_kernel.pipeline
    request = PlanRequest(instance.arch, case.pass_, case.problem, {}, sources or sources_of(instance.release.name))
    stages = own_stages(request, instance)
    absent = set()
    if case.pass_ == "backward" and instance.dot_do_o is None:
        absent = {"d", "dq"} if instance.atomic_bits == 32 else {"d"}
        layouts = (replace(x, role=Role.INPUT) if x.name == "d" else x for x in pipeline.layouts)
        pipeline = replace(pipeline, layouts=tuple(x for x in layouts if x.name not in absent - {"d"}))
    plan = bind(pipeline, stages, case, {"d": d} if absent else {})
    emulated = run_plan(plan, settings)
    return plan.results(), emulated


def differences(case, model, machine):
    """By tensor, how many elements of real rows differ. A NaN equals a NaN."""
    counts = {}
    for name, x in machine.items():
        differs = (words(x) != words(model[name])) & ~((x != x) & (model[name] != model[name]))
        count = sum(head_of(case.problem, name, differs, s, h).sum() for s, h in slices(case))
        counts |= {name: int(count)} if count else {}
    return counts


def digest(case, outputs):
    """Of the real rows of every output."""
    parts = (head_of(case.problem, name, outputs[name], *each) for name in sorted(outputs) for each in slices(case))
    return hashlib.sha256(b"".join(words(part).tobytes() for part in parts)).hexdigest()[:16]


def slices(case):
    return Selection().slices(case.problem)


def seeded_case(kernel, seed):
    return case_for(kernel, problem_for(kernel, seed), seed)


def modelled(version):
    return [each for each in objects_of(version) if not why_unmodelled(version, f"{each.arch}/{each.name}")]


def digests_of_2026(golden=GOLDEN):
    """Each recorded object of 2026, with a seed and the digest of what it gave on the emulator."""
    by_label = {label(kernel): kernel for kernel in objects_of(2026)}
    recorded = json.loads((golden / DIGESTS.name).read_text())
    return [
        (by_label[name], seed, each)
        for name, digests in recorded.items()
        for seed, each in zip(SEEDS, digests.split(), strict=True)
    ]


if __name__ == "__main__":  # records DIGESTS: FMHA_REF_AITER_ROOT=... python -m tests.families.aiter_objects
    recorded = {}
    for each in modelled(2026):
        cases = (seeded_case(each, seed) for seed in SEEDS)
        recorded[label(each)] = " ".join(digest(case, emulate(case)[0]) for case in cases)
    DIGESTS.write_text(json.dumps(recorded, indent=0) + "\n")
