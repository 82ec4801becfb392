"""Every paged object of a release of AITER, with a call that reaches it, and the list of their hazards.

`python -m tests.regenerate paged_hazards` needs FMHA_REF_AITER_TAGS, as in `aiter_tags.py`. It takes about 10 minutes.
"""

import hashlib
import re
from collections import defaultdict

from fmha_ref.backends.interface import Settings, run
from fmha_ref.families.aiter.checkout import HISTORY
from fmha_ref.families.aiter.paged.change import calls_of
from fmha_ref.families.aiter.paged.dispatch import lacks_plan
from fmha_ref.families.aiter.paged.objects import ARCHS, FOLDERS, rows_in, usual_rows
from fmha_ref.families.plans.wheel import wheel_aiter
from fmha_ref.families.registry import dispatch
from fmha_ref.gpu.emulator.errors import KernelStopped
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.generate import make_problem
from fmha_ref.verify.known import KnownFinding
from fmha_ref.workflows.recipe import Recipe
from tests.families.aiter_hazards import LIST as OTHER_LIST
from tests.families.aiter_hazards import WHY, sources_of

LIST = OTHER_LIST.with_name("known_paged_hazards.json")
# These start to load an operand before the product that needs its old value. On the emulator that changes O.
HARMFUL = r"a8w8_qh16_qseqlen4_gqaratio16_.*v3_ps", ("missing_wait", "LDS", "forward")


def objects_of(sources):
    """Each object's path, with its row. That is None if no table names it."""
    root = sources.aiter_root or wheel_aiter()
    for arch in ARCHS:
        for folder in FOLDERS:
            rows = {row.file: row for row in rows_in(root, arch, folder) or usual_rows(arch, folder, "wheel")}
            yield from ((path, rows.get(path.name)) for path in sorted((root / "hsa" / arch / folder).glob("*.co")))


def recipes_of(path, row, sources, seqlen_k, splits):
    """The calls that AITER sends to an object, the usual one first."""
    if row is None or lacks_plan(row):
        return
    spec = f"aiter:{path.parts[-3]},object={path.name}"
    spec += ",version=2025" * (sources.aiter_root is None)
    spec += f",num_splits={splits}" * (row.folder != "pa" and not row.says("prefill"))
    for options in calls_of(row.folder, row):
        problem = make_problem(**options, seqlen_k=seqlen_k)
        if dispatch(spec, problem, "forward", sources=sources)["forward"].instance:
            yield Recipe(problem, "forward", spec)


def hazards_of(path, row, sources):
    """Whole sequences, splits and many query tokens each have code of their own."""
    recipes = list(recipes_of(path, row, sources, (530, 37), splits=1))[:1]
    recipes += sorted(recipes_of(path, row, sources, 290, splits=2), key=lambda each: -each.problem.max_seqlen_q)[:1]
    if row.folder != "pa":
        recipes += list(recipes_of(path, row, sources, (300, 290), splits=2))[:1]
        recipes += list(recipes_of(path, row, sources, (100, 70), splits=0))[:1]
    found = set()
    for recipe in recipes:
        try:
            faults = run(recipe.case(), "emulator", Settings(sources=sources, threads=1)).memory.faults
        except KernelStopped as error:
            faults = error.findings
        except BadInput:  # An object of 0.1.14.post1 asks for more LDS than its GPU has.
            continue
        found |= {fault.key for fault in faults if fault.pairs}
    return found - {HARMFUL[1]} if re.search(HARMFUL[0], path.name) else found


def survey():
    seen = set()
    digests = defaultdict(set)
    for name in ("2025", *reversed(HISTORY)):
        sources = sources_of(name)
        for path, row in objects_of(sources):
            digest = hashlib.sha256(path.read_bytes()).hexdigest()[:16]
            if digest in seen or not any(recipes_of(path, row, sources, 90, splits=1)):
                continue
            seen.add(digest)
            for key in hazards_of(path, row, sources):
                digests[key, path.parts[-3]].add(digest)
    return tuple(
        KnownFinding(key, (f"{arch}/*",), tuple(sorted(listed)), why=WHY[key[0]])
        for (key, arch), listed in sorted(digests.items())
    )
