"""Runs every object that AITER has shipped, and lists their races and missing waits as known.

`python -m tests.regenerate hazards` needs FMHA_REF_AITER_TAGS, as in `aiter_tags.py`, and takes about 15 minutes.
"""

import hashlib
import re
import zlib
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import fmha_ref.families.aiter
from fmha_ref.backends.interface import Settings, kernel_of, run
from fmha_ref.families.aiter.checkout import HISTORY
from fmha_ref.families.aiter.plans.stages import own_stages
from fmha_ref.families.aiter.releases import RELEASES
from fmha_ref.families.plans.sources import Sources
from fmha_ref.families.plans.stages import PlanRequest
from fmha_ref.gpu.emulator.settings import EmulatorSettings
from fmha_ref.problem.errors import NoKernel, NotModelled
from fmha_ref.problem.generate import make_problem
from fmha_ref.verify.known import KnownFinding
from fmha_ref.workflows.recipe import Recipe
from tests.families import aiter_objects, aiter_tags

LIST = Path(fmha_ref.families.aiter.__file__).with_name("known_hazards.json")
# Upstream has mended these since, so they stay faults: its #3633 and #1663, and the MXFP8 object of 0.1.18.
MENDED = {
    r"gfx950/.*fwd_hd192_hd128_bf16": ("missing_wait", "LDS", "forward"),
    r"gfx942/.*fwd_hd192x128_bf16_causal": ("missing_wait", "arguments", "forward"),
    r"gfx1250/.*(?i:mxfp8)": ("missing_wait", "LDS", "forward"),
}
WHY = {
    "race": "one wave overwrites LDS that another may still use; only their timing keeps them apart",
    "missing_wait": "only the distance to its load covers a use",
    "global_race": "only their timing orders two accesses",
}
TWINS = re.compile(r"_?(bf16|fp16|rtn[ae]|rtz|MI30[08])")  # Objects that differ only in these share their hazards.
ONE_THREAD = EmulatorSettings(threads=1)


def sources_of(name):
    return Sources() if name == "2025" else Sources(aiter_root=aiter_tags.checkout_of(name))


def recipes_of(name):
    """Two problems for each object of a release, one long and one short. Twins get different ones."""
    for kernel in aiter_objects.objects_of(name):
        first = 2 * (zlib.crc32(aiter_objects.label(kernel).encode()) % 100)
        for seed in (first, first + 1):
            one_head = {"heads": 1, "kv_heads": 1} | ({} if kernel.group else {"batch": 1})
            problem = aiter_objects.problem_for(kernel, seed, **one_head)
            yield seed % 2, Recipe(problem, aiter_objects.pass_of(kernel), aiter_objects.spec_of(kernel))
    for mask in ("none", "bottom_right"):
        for pass_, dtype in (("forward", "bf16"), ("forward", "mxfp8"), ("backward", "bf16")):
            for rows, keys in ((1, 128), (128, 256), (300, 384), (384, 384), (600, 1152), (70, 700)):
                problem = make_problem(heads=1, hdim=128, dtype=dtype, mask=mask, seqlen_q=rows, seqlen_k=keys)
                yield (rows, keys), Recipe(problem, pass_, f"aiter_v3:gfx1250,version={name},dispatch=forced")


def objects_in(recipe, sources):
    """By stage: the digest of its object, and the name that it shares with its twins."""
    instance = kernel_of(recipe, sources).passes[recipe.pass_].instance
    stages = own_stages(PlanRequest(instance.arch, recipe.pass_, recipe.problem, {}, sources), instance)
    paths = {stage.name: Path(stage.binary.path) for stage in stages.stages}
    return {
        name: (hashlib.sha256(path.read_bytes()).hexdigest()[:16], f"{instance.arch}/{path.name}")
        for name, path in paths.items()
    }


def hazards_of(job):
    name, recipe = job
    case = recipe.case()
    if recipe.pass_ == "forward" or "gfx1250" in str(recipe.kernel):
        report = run(case, "emulator", Settings(sources=sources_of(name), emulator=ONE_THREAD)).memory
    else:
        d = np.zeros(case.tensors["q"].shape[:-1], np.float32).swapaxes(-1, -2)
        case.tensors.update(o=case.tensors["do"], lse=d + 5)
        report = aiter_objects.emulate(case, d, ONE_THREAD, sources_of(name))[1].report
    return {fault.key for fault in report.faults if fault.pairs}


def jobs():
    """A run for each set of objects that has a new one, with those objects."""
    seen = set()
    for name in ("2025", *(name for name in HISTORY if name in RELEASES)):
        for variant, recipe in recipes_of(name):
            try:
                objects = objects_in(recipe, sources_of(name))
            except (NoKernel, NotModelled):
                continue
            new = {(digest, variant) for digest, _ in objects.values()} - seen
            seen |= new
            if new:
                yield (name, recipe), objects


def survey():
    runs, objects_of_runs = zip(*jobs(), strict=True)
    with ProcessPoolExecutor() as pool:
        found = list(pool.map(hazards_of, runs, chunksize=8))
    of_twins = defaultdict(set)
    for (name, _), objects, keys in zip(runs, objects_of_runs, found, strict=True):
        for key in keys:
            of_twins[name, TWINS.sub("", objects[key[2]][1])].add(key)
    digests = defaultdict(set)
    for (name, _), objects in zip(runs, objects_of_runs, strict=True):
        for digest, path in objects.values():
            mended = {key for pattern, key in MENDED.items() if re.match(pattern, path)}
            for key in of_twins[name, TWINS.sub("", path)] - mended:
                digests[key, path.partition("/")[0]].add(digest)
    return tuple(
        KnownFinding(key, (f"{arch}/*",), tuple(sorted(listed)), why=WHY[key[0]])
        for (key, arch), listed in sorted(digests.items())
    )
